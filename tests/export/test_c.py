"""Exports as C programs use them."""

import shutil
import sys

import numpy as np
import pytest

import tensorsched as ts
from tests.export import examples
from tests.export.toolchain import (
    BASELINE,
    HERE,
    HOST,
    OTHER,
    STRICT,
    Failed,
    blocks_of_the_manual,
    call,
    compiled,
    compiler,
    need,
    output,
    start,
)

AT = np.array([4, -1, 0])


def linked(folder, arch):
    compiler(arch)
    examples.product(BASELINE[arch]).export(folder, name="product")
    examples.lookup(BASELINE[arch]).export(folder, name="lookup")
    objects = folder / "product.o", folder / "lookup.o"
    compiled(arch, folder / "lifetime", f"-I{folder}", HERE / "lifetime.c", *objects)
    return folder


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    return linked(tmp_path_factory.mktemp("native"), HOST)


@pytest.mark.parametrize("part", ["callers", "threads", "memory", "forks"])
def test_the_life_of_a_model(both, part):
    assert output(both, "./lifetime", part) == ""


def test_errors_are_statuses_with_messages_on_both_architectures(both, tmp_path):
    said = output(both, "./lifetime", "statuses")
    assert said.startswith("an index ") and repr(examples.AWKWARD_NAME) in said
    emulated = start(BASELINE[OTHER])
    assert output(linked(tmp_path, OTHER), *emulated, "./lifetime", "statuses") == said


def test_an_object_needs_only_the_c_library_and_shows_only_its_own_names(both):
    only = "-nodefaultlibs", "-lc", "-Wl,-z,defs"
    compiled(HOST, both / "alone.so", "-shared", both / "product.o", *only)
    need(shutil.which("nm"), "nm")
    shown = output(both, "nm", "-D", "--defined-only", "libproduct.so").split()[2::3]
    assert shown == ["product_close", "product_message", "product_open", "product_run"]
    assert set(output(both, "nm", "-g", "--defined-only", "product.o").split()[2::3]) == {
        *shown,
        "product.entry",
    }


@pytest.mark.parametrize(("tool", "standard"), [("cc", "c99"), ("c++", "c++11")])
def test_headers_are_standard_whatever_the_names(both, tool, standard):
    (both / "use.c").write_text(
        '#include "lookup.h"\n#include "product.h"\n#include "lookup.h"\n'
        "int main(void) { return *lookup_message(LOOKUP_OK) != 'n'; }\n"
    )
    options = *STRICT, "-pedantic", f"-std={standard}", "use.c", "-L.", "-llookup", "-Wl,-rpath,."
    output(both, need(shutil.which(tool), tool), *options, "-o", "use")
    assert output(both, "./use") == ""
    assert "größe" in (both / "lookup.h").read_text("utf-8")


def test_a_process_can_fork_after_it_has_closed_a_library(both):
    script = """
import _ctypes, ctypes, os
library, model = ctypes.CDLL("./libproduct.so"), ctypes.c_void_p()
x, y = (ctypes.c_float * 4096)(), (ctypes.c_float * 4096)()
assert not library.product_open(ctypes.byref(model), b"product.weights", 0)
assert not library.product_run(model, x, y)
library.product_close(model)
_ctypes.dlclose(library._handle)
status = os.wait()[1] if os.fork() else os._exit(0)
print(status, y[0], "libproduct" in open("/proc/self/maps").read())
"""
    assert output(both, sys.executable, "-c", script) == "0 1.0 False\n"


def flipped(at):
    return lambda data: data[:at] + bytes([data[at] ^ 1]) + data[at:][1:]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: b"", "cut short or damaged"),
        (lambda data: data[:20], "cut short or damaged"),
        (lambda data: data[:-1], "cut short or damaged"),
        (lambda data: data + b"\n", "cut short or damaged"),
        (flipped(70), "cut short or damaged"),
        (flipped(-1), "cut short or damaged"),
        (flipped(30), "not the one that was exported"),
        (lambda data: b"version 1 of a pointer to a large file\n", "not the one that was exported"),
    ],
)
@pytest.mark.parametrize("name", ["lookup", "product"])
def test_damaged_weights_are_refused(both, tmp_path, name, change, message):
    shutil.copytree(both, tmp_path, dirs_exist_ok=True)
    path = tmp_path / f"{name}.weights"
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(Failed, match=message):
        call(tmp_path, name, "cpu")


def test_other_weights_for_the_same_code_are_refused(both, tmp_path):
    examples.lookup(BASELINE[HOST], scale=11).export(tmp_path, name="lookup")
    assert call(tmp_path, "lookup", "cpu", AT)[0].tolist() == [44, 44, 0]
    shutil.copy(both / "lookup.weights", tmp_path)
    with pytest.raises(Failed, match="not the one that was exported"):
        call(tmp_path, "lookup", "cpu", AT)


def test_a_call_with_no_room_for_its_temporaries_gives_a_status(tmp_path):
    compiler(HOST)
    x, k = ts.placeholder(1), ts.reduce_axis(2**40)
    vast = [ts.compute(2**40, lambda i, n=n: x[0].astype("float64") + i * n) for n in range(40)]
    total = ts.compute((), lambda: ts.sum(sum(each[k] for each in vast), axis=k))
    ts.build([x], total, schedule=ts.Schedule(total)).export(tmp_path)
    with pytest.raises(Failed, match="not enough memory"):
        call(tmp_path, "kernel", "cpu", np.ones(1, "float32"))


def test_a_network_gives_the_same_bits_as_in_python(tmp_path):
    compiler(HOST)
    classify, image, _ = examples.network("cpu")
    classify.graph(image).export(tmp_path, name="net")
    assert call(tmp_path, "net", "cpu", image)[0].tobytes() == classify(image).tobytes()
    assert ts.load(tmp_path)(image).tobytes() == classify(image).tobytes()


def test_the_manuals_program_prints_what_the_manual_says(tmp_path, monkeypatch):
    compiler(HOST)
    script, source, commands, printed = (
        blocks_of_the_manual(kind)[0] for kind in ("python", "c", "sh", "text")
    )
    monkeypatch.chdir(tmp_path)
    exec(script, {})
    (tmp_path / "main.c").write_text(source)
    assert output(tmp_path, "sh", "-ec", commands) == printed
