import errno
import os
import stat
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

from tensorsched import limits
from tensorsched.codegen.module import Module, Parameter
from tensorsched.runtime import cache
from tensorsched.runtime.cache import cached_module
from tests.runtime.modules import run_script

ODD = Parameter('a "b"\n\N{SNOWMAN}\ud800', (2, 0), "bfloat16")
MODULE = Module(bytes(range(256)) * 4, (ODD,), (ODD, ODD), (), (ODD,), 5, 6, ("x\n", "y"))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORSCHED_CACHE_DIR", str(tmp_path / "some" / "cache"))
    return tmp_path / "some" / "cache"


def is_rebuilt(key):
    made = []
    assert cached_module(key, lambda: made.append(key) or MODULE) == MODULE
    return bool(made)


def entries(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def assert_one_warning_and_no_cache(words):
    with pytest.warns(RuntimeWarning, match=words + ".*TENSORSCHED_CACHE_DIR") as caught:
        assert is_rebuilt("a") and is_rebuilt("a") and is_rebuilt("b")
    assert len(caught) == 1


def test_each_key_is_built_once():
    keys = ["a", "b", "../\0\ud800", "a", "b", "../\0\ud800"]
    assert [is_rebuilt(key) for key in keys] == [True] * 3 + [False] * 3


def test_errors_of_the_build_pass_through(folder):
    with pytest.raises(FileNotFoundError):
        cached_module("a", (folder / "absent").read_bytes)
    assert entries(folder) == []


def test_another_compiler_has_other_entries(tmp_path, monkeypatch):
    source = tmp_path / "emit.py"
    for text in "one", "another":
        source.write_text(text)
        monkeypatch.setattr(cache, "_FINGERPRINT", cache._fingerprint(tmp_path))
        assert is_rebuilt("a") and not is_rebuilt("a")


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda data: data[:-1], lambda data: data.replace(b"\xfe", b"\xfd", 1)],
    ids=["empty", "cut", "changed"],
)
def test_a_damaged_entry_is_rebuilt(folder, damage):
    is_rebuilt("a")
    (entry,) = entries(folder)
    entry.write_bytes(damage(entry.read_bytes()))
    assert is_rebuilt("a") and not is_rebuilt("a")


def test_an_entry_under_another_name_is_rebuilt(folder):
    is_rebuilt("a"), is_rebuilt("b")
    one, other = entries(folder)
    one.write_bytes(other.read_bytes())
    assert is_rebuilt("a") + is_rebuilt("b") == 1


def test_the_least_recently_used_entries_go(folder, monkeypatch):
    monkeypatch.setattr(limits, "CACHE_BYTES", 400_000)
    is_rebuilt("favourite")
    for n in range(600):
        assert is_rebuilt(str(n)) and not is_rebuilt("favourite")
    assert 200_000 < sum(path.stat().st_size for path in entries(folder)) <= 400_000


def test_it_is_private(folder):
    mask = os.umask(0)
    try:
        is_rebuilt("a")
    finally:
        os.umask(mask)
    assert {stat.S_IMODE(p.stat().st_mode) for p in [folder, *folder.rglob("*")]} == {0o700, 0o600}


def test_a_folder_that_others_can_write_is_not_trusted(folder):
    is_rebuilt("a")
    next(folder.iterdir()).chmod(0o777)
    assert_one_warning_and_no_cache("other users can write")


def test_a_link_to_another_folder_is_not_followed(folder):
    is_rebuilt("a")
    own = next(folder.iterdir())
    own.symlink_to(own.rename(folder / "elsewhere"))
    assert_one_warning_and_no_cache("cannot keep")


def test_a_folder_that_cannot_be_made(folder):
    folder.parent.write_text("a file")
    assert_one_warning_and_no_cache("Not a directory")


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk_serves_what_it_has(folder, monkeypatch, code):
    def fail(*arguments, **options):
        raise OSError(code, os.strerror(code))

    is_rebuilt("old")
    monkeypatch.setattr(os, "utime", fail)
    assert_one_warning_and_no_cache(os.strerror(code))
    assert not is_rebuilt("old") and len(entries(folder)) == 1


def test_writers_and_evicters_at_once(monkeypatch):
    monkeypatch.setattr(limits, "CACHE_BYTES", 1)
    with warnings.catch_warnings(action="error"), ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: is_rebuilt(str(n // 4 % 100)), range(1200)))


def test_a_second_process_compiles_nothing_and_nor_does_importing():
    script = """
        import llvmlite.binding as llvm
        emit, emitted = llvm.TargetMachine.emit_object, []
        llvm.TargetMachine.emit_object = lambda *given: emitted.append(1) or emit(*given)

        import tensorsched as ts
        assert not emitted
        x = ts.placeholder((4,))
        ts.build([x], ts.compute((4,), lambda i: x[i] + 1))
        print(len(emitted))
    """
    assert [int(run_script(script)) for _ in range(2)] == [2, 0]
