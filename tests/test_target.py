import os

import pytest

from tensorsched import Error, system
from tensorsched.codegen.native import assembly
from tensorsched.target import _NAMED, resolve_target


def test_the_host():
    host = resolve_target("cpu")
    assert host.runs_here and host.chip and host.arch == system.architecture()
    assert 0 < host.l1_bytes <= host.l2_bytes


@pytest.mark.parametrize(("setting", "threads"), [("", 4), ("2", 2), ("9", 4)])
def test_threads_keep_to_the_smallest_limit(monkeypatch, setting, threads):
    monkeypatch.setattr(system, "usable_cores", lambda: 4)
    monkeypatch.setenv("TENSORSCHED_NUM_THREADS", setting)
    assert resolve_target("cpu").threads == threads


def test_only_this_architecture_runs_here():
    baselines = [resolve_target(name) for name in ("cpu:x86-64", "cpu:armv8-a")]
    assert [target.arch for target in baselines if target.runs_here] == [system.architecture()]


@pytest.mark.parametrize("cpu", _NAMED)
def test_llvm_knows_each_named_target_and_uses_its_vector_width(cpu, capfd):
    target = resolve_target(f"cpu:{cpu}")
    vector = f"<{target.vector_bytes // 4} x float>"
    text = assembly(
        f"""define void @f(ptr %p) {{
          %x = load {vector}, ptr %p
          %y = fmul {vector} %x, %x
          store {vector} %y, ptr %p
          ret void
        }}""",
        target,
    )
    register = {16: "xmm", 32: "ymm", 64: "zmm"}[target.vector_bytes]
    assert (".4s" if target.arch == "aarch64" else register) in text
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("name", ["", "gpu", "cpu:", "cpu:z80", None])
def test_an_unknown_target_lists_the_known_ones(name):
    with pytest.raises(Error, match=r"unknown target.*cpu:x86-64-v3"):
        resolve_target(name)


@pytest.mark.skipif(system.architecture() != "aarch64", reason="needs AArch64, as .ci/arm64 gives")
def test_an_arm_host_has_the_features_of_the_chip_that_is_emulated():
    emulated = f"cpu:{os.environ.get('QEMU_CPU')}"
    if emulated[4:] in _NAMED:
        assert resolve_target("cpu").features == resolve_target(emulated).features
    assert resolve_target("cpu:armv8-a").runs_here
