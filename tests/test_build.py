"""`ts.build` and `ts.lower`: where a schedule comes from, what is cached, and what can be seen."""

import sys
from unittest.mock import patch

import numpy as np
import pytest

import tensorsched as ts
from tensorsched import records
from tensorsched.language.serial import to_json
from tensorsched.language.tensor import computation_of
from tensorsched.target import resolve_target

VALUES = np.arange(35, dtype="float32")


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """Counts what is compiled, starting from an empty cache."""
    monkeypatch.setenv("TENSORSCHED_CACHE_DIR", str(tmp_path / "cache"))
    module = sys.modules["tensorsched.builder"]
    with patch.object(module, "compile_module", wraps=module.compile_module) as spy:
        yield spy


def scaled(factor=2.0, name="y"):
    x = ts.placeholder(35, name="x")
    return x, ts.compute(35, lambda i: x[i] * factor, name=name)


def split_by(y, factor):
    s = ts.Schedule(y)
    s[y].split(s[y].axes[0], factor)
    return s


def log_of(path, x, y, *traces):
    """The first trace is the fastest."""
    computation, here = to_json(computation_of([x], y)), resolve_target("cpu")
    for seconds, trace in enumerate(traces, 1):
        record = records.Record.on(here, computation=computation, trace=trace, times=[seconds])
        records.append(path, [record])
    return path


def test_the_best_record_is_used_unless_told_otherwise(tmp_path, monkeypatch):
    x, y = scaled()
    default = ts.lower([x], y)
    fives, sevens = (ts.lower([x], y, schedule=split_by(y, n)) for n in (5, 7))
    log = log_of(tmp_path / "log.jsonl", x, y, split_by(y, 5).trace, split_by(y, 7).trace)
    kernel = ts.build([x], y, log=log)
    assert kernel.source("loops") == ts.lower([x], y, log=log) == fives != default
    assert (kernel(VALUES) == 2 * VALUES).all()
    monkeypatch.setenv("TENSORSCHED_LOG", str(log))
    assert ts.lower([x], y) == fives
    assert ts.lower([x], y, log=False) == default
    assert ts.lower([x], y, schedule=split_by(y, 7)) == sevens


def test_a_record_that_does_not_replay_gives_way_to_the_next(tmp_path):
    x, y = scaled()
    log = log_of(tmp_path / "log.jsonl", x, y, [["split", [0, 9], 4]], split_by(y, 7).trace)
    with pytest.warns(records.LogWarning, match="left out"):
        kernel = ts.build([x], y, log=log)
    assert kernel.source("loops") == ts.lower([x], y, schedule=split_by(y, 7))


def test_the_cache_serves_the_same_kernel_and_no_other(compiler):
    def built(factor=2.0, name="y", split=None, **options):
        x, y = scaled(factor, name)
        before = compiler.call_count
        kernel = ts.build([x], y, schedule=split and split_by(y, split), **options)
        assert (kernel(VALUES) == factor * VALUES).all()
        return compiler.call_count > before

    kinds = [{}, {"factor": 3.0}, {"name": "z"}, {"split": 5}, {"split": 7}, {"checked": True}]
    assert all(built(**kind) for kind in kinds)
    assert not any(built(**kind) for kind in kinds)


def test_other_constants_share_the_code_but_not_their_values(compiler):
    def built(weights):
        x, w = ts.placeholder(35), ts.constant(weights)
        squares = ts.compute(35, lambda i: w[i] * abs(w[i]))
        return ts.build([x], ts.compute(35, lambda i: x[i] + squares[i]))

    for weights in (VALUES, -VALUES):
        assert (built(weights)(VALUES) == VALUES + weights * VALUES).all()
    assert compiler.call_count == 1


def test_a_kernel_keeps_the_schedule_as_it_was_when_built():
    x, y = scaled()
    s = split_by(y, 5)
    kernel, loops = ts.build([x], y, schedule=s), ts.lower([x], y, schedule=s)
    s[y].unroll(s[y].loops[1])
    assert kernel.source("loops") == loops != ts.lower([x], y, schedule=s)


def test_a_schedule_of_other_tensors_is_refused():
    (x, y), (_, other) = scaled(), scaled()
    for function in (ts.build, ts.lower):
        with pytest.raises(ts.ScheduleError, match="made for other outputs"):
            function([x], y, schedule=ts.Schedule(other))


def test_each_kind_of_source():
    kernel = ts.build(*scaled())
    assert "x[" in kernel.source("loops")
    assert "fmul" in kernel.source("llvm")
    assert "ts_run:" in kernel.source("asm")
    with pytest.raises(ValueError, match=r"'c'.*\"loops\", \"llvm\" or \"asm\""):
        kernel.source("c")


def test_every_pass_is_dumped_even_for_a_cached_kernel(tmp_path, monkeypatch):
    x, y = scaled(name="../y")
    ts.build([x], y)
    monkeypatch.setenv("TENSORSCHED_DUMP", str(tmp_path / "dump"))
    ts.build([x], y)
    (folder,) = (tmp_path / "dump").iterdir()
    files = sorted(folder.iterdir())
    names = [file.name[3:] for file in files]
    assert names[:2] == ["schedule.txt", "nests.txt"]
    assert names[-3:] == ["emitted.ll", "optimized.ll", "assembly.s"]
    assert "unroll.txt" in names and all(file.read_text().strip() for file in files)


def test_a_dump_folder_that_cannot_be_made(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TENSORSCHED_DUMP", str(tmp_path / "file" / "dump"))
    with pytest.raises(ts.Error, match="Set TENSORSCHED_DUMP to a writable folder"):
        ts.build(*scaled())


@pytest.mark.parametrize("checked", [False, True])
@pytest.mark.parametrize("name", ['a "b" \\ %c\n@ts_run', "重み", "\udc80\0"], ids=ascii)
def test_any_name_will_do(name, checked, tmp_path, monkeypatch):
    x, at = ts.placeholder(35, name=name), ts.placeholder(2, "int8", name=name)
    k = ts.reduce_axis(2, name=name)
    y = ts.compute((), lambda: ts.sum(x[at[k]], axis=k), name=name)
    if checked:
        monkeypatch.setenv("TENSORSCHED_DUMP", str(tmp_path))
    kernel = ts.build([x, at], y, checked=checked)
    assert kernel(VALUES, np.int8([3, -1])) == 37
    with pytest.raises(IndexError, match="index 35 ") as raised:
        kernel(VALUES, np.int8([3, 35]))
    assert name in str(raised.value) or repr(name) in str(raised.value)


@pytest.mark.parametrize(
    ("target", "multiply"),
    [("cpu:x86-64", "\tmulps"), ("cpu:znver5", "%zmm"), ("cpu:armv8-a", "fmul")],
)
def test_any_target_builds_and_runs_only_where_it_can(target, multiply):
    kernel = ts.build(*scaled(3.0), target=target)
    assert multiply in kernel.source("asm")
    if resolve_target(target).runs_here:
        assert (kernel(VALUES) == 3 * VALUES).all()
    else:
        with pytest.raises(ts.Error, match="cannot run on this machine"):
            kernel(VALUES)
