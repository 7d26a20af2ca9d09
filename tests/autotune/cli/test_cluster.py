"""`--cluster`, with a real scheduler and one real worker on 127.0.0.1."""

import contextlib
import importlib
import os
import sys

import pytest

from autotune.cli import speeds
from benchmarks.loopback import Loopback
from tensorsched import records


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    """The worker's kernels have one thread, which tells its records from this process's."""
    required = os.environ.get("TENSORSCHED_REQUIRE_TOOLS")
    distributed = (importlib.import_module if required else pytest.importorskip)("distributed")
    with contextlib.closing(Loopback(tmp_path_factory.mktemp("dask"))) as fleet:
        fleet.worker("--name", "board-3", TENSORSCHED_NUM_THREADS="1")
        with distributed.Client(fleet.address, set_as_default=False) as client:
            client.wait_for_workers(1, timeout=120)
        yield fleet.address


@pytest.fixture(autouse=True)
def no_timing_here(monkeypatch):
    monkeypatch.setattr(speeds, "benchmark", lambda *_: pytest.fail("timed on this machine"))


def test_devices_lists_the_workers(command, address):
    row = command("devices", "--cluster", address, "--json").json[0]
    assert (row["device"], row["threads"]) == ("/job:board/replica:0/task:3/device:CPU:0", 1)
    assert row["worker"] in command("devices", "--cluster", address).out


def test_a_kernel_is_tuned_for_the_worker_and_has_its_times(command, address):
    options = "--cluster", address, "--device", "/job:board", "--trials", 2
    result = command("tune", "matmul", "8x16", "16x8", *options, "--json").json
    finals = [record.seconds for record in records.read(result["log"]) if record.final]
    assert (result["threads"], result["trials"], result["numpy_seconds"]) == (1, 2, None)
    assert result["tuned_seconds"] == pytest.approx(min(finals), rel=0.2)


def test_a_range_of_sizes_is_tuned_on_the_worker(command, address):
    words = "relu", "nx16", "--dim", "n=1:8", "--cluster", address, "--trials", 1
    first, *_ = records.read(command("tune", *words, "--json").json["log"])
    assert (first.status, first.threads) == ("ok", 1) and {"n": 8} in first.probes


def test_a_model_is_tuned_for_the_worker(command, address, encoder):
    ran = command("tune", "encoder.onnx", "1x4", "--cluster", address, "--seconds", 1)
    assert ran.status == 0 and f"1 thread, at {address}" in ran.out
    assert {record.threads for record in records.read("usual.jsonl")} == {1}


def test_a_device_that_no_worker_has_is_refused(command, address):
    ran = command("tune", "relu", 8, "--cluster", address, "--device", "/job:gpu")
    assert ran.status == 1 and "/job:board/replica:0/task:3" in ran.err


def test_a_missing_extra_gives_its_install_command(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "autotune.cluster.link", None)
    ran = command("devices", "--cluster", "inproc://never-reached")
    assert ran.status == 1 and "tensorsched[cluster]" in ran.err
