"""Exports that serve any size."""

import ctypes
import json
import pickle
import shutil

import numpy as np
import pytest

import tensorsched as ts
from tensorsched.runtime.export.statuses import STATUSES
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


def outer_product(folder, arch):
    compiler(arch)
    m, n = ts.size("int"), ts.size(examples.AWKWARD_NAME, most=5_000_000)
    x, y = ts.placeholder(m), ts.placeholder(n)
    products = ts.compute((m, n), lambda i, j: x[i] * y[j])
    z = ts.compute((m, n), lambda i, j: products[i, j] + 1)
    s = ts.Schedule(z)
    s[products].parallel(s[products].axes[0])
    ts.build([x, y], z, schedule=s, target=BASELINE[arch]).export(folder, name="outer")
    compiled(arch, folder / "growth", f"-I{folder}", HERE / "growth.c", folder / "outer.o")
    return folder


@pytest.fixture(scope="module")
def outer(tmp_path_factory):
    return outer_product(tmp_path_factory.mktemp("outer"), HOST)


@pytest.mark.parametrize("part", ["callers", "memory"])
def test_the_arena_follows_the_calls(outer, part):
    assert output(outer, "./growth", part) == ""


def test_bad_sizes_are_statuses_with_messages_on_both_architectures(outer, tmp_path):
    out_of_range, too_large = (said := output(outer, "./growth", "statuses")).splitlines()
    assert out_of_range.endswith(f"{examples.AWKWARD_NAME!r} from 0 to 5000000")
    assert "more than 1,099,511,627,776 elements" in too_large
    emulated = start(BASELINE[OTHER])
    assert output(outer_product(tmp_path, OTHER), *emulated, "./growth", "statuses") == said


@pytest.mark.parametrize(("tool", "standard"), [("cc", "c99"), ("c++", "c++11")])
def test_the_header_is_standard_whatever_the_sizes_names(tmp_path, tool, standard):
    names = [examples.AWKWARD_NAME, "class", "*", "/", "??/", "\ud800", "a\r#error"]
    given = [ts.placeholder(ts.size(name)) for name in names]

    def flattened(a, b, *others):
        assert a.shape[0] + 1 >= b.shape[0]
        return (a[:, None] * b).ravel()

    ts.jit(flattened).export(tmp_path, *given)
    (tmp_path / "use.c").write_text(
        '#include "model.h"\n#include "model.h"\n'
        "int main(void) { return model_shapes(0, 0, 0, 0) != MODEL_BAD_ARGUMENT; }\n"
    )
    options = *STRICT, "-pedantic", f"-std={standard}", "use.c", "model.o", "-lm", "-pthread"
    output(tmp_path, need(shutil.which(tool), tool), *options, "-o", "use")
    assert output(tmp_path, "./use") == ""
    assert "sizes[1]: class from 0" in (tmp_path / "model.h").read_text("utf-8")
    assert ts.load(tmp_path)(*[np.ones(3, "float32")] * len(names)).tolist() == [1] * 9


def test_an_object_shows_only_its_own_names(outer):
    need(shutil.which("nm"), "nm")
    shown = output(outer, "nm", "-D", "--defined-only", "libouter.so").split()[2::3]
    assert shown == [f"outer_{x}" for x in ("close", "message", "open", "run", "shapes")]


def test_a_loaded_kernel_takes_any_size(outer):
    kernel = pickle.loads(pickle.dumps(ts.load(outer)))
    for m, n in (3, 5), (0, 4), (1, 1), (2, 0), (300, 301):
        x, y = np.arange(m, dtype="float32"), np.arange(n, dtype="float32")[::-1]
        np.testing.assert_array_equal(kernel(x, y), np.outer(x, y) + 1, strict=True)
    with pytest.raises(ValueError, match=r"größe.* is 5000001.* from 0 to 5000000"):
        kernel(x, np.zeros(5_000_001, "float32"))


def test_only_sizes_make_version_2(outer, tmp_path):
    examples.lookup("cpu").export(tmp_path)
    paths = tmp_path / "kernel.tensorsched.json", outer / "outer.tensorsched.json"
    fixed, sized = (json.loads(path.read_bytes()) for path in paths)
    assert (fixed["version"], sized["version"]) == (1, 2)
    assert sized.keys() - fixed.keys() == {"sizes", "condition"}


def test_sizes_that_take_another_branch_are_refused(tmp_path):
    compiler(HOST)

    @ts.jit
    def longer(x, y):
        return x * 2 if x.shape[0] >= y.shape[0] else y

    longer.export(tmp_path, *(ts.placeholder(ts.size(x, typical=8)) for x in "mn"))
    short, long = np.ones(2, "float32"), np.ones(3, "float32")
    assert call(tmp_path, "model", "cpu", long, short, out=[long * 0])[0].tolist() == [2, 2, 2]
    with pytest.raises(Failed, match=r"traced under: m .*n"):
        call(tmp_path, "model", "cpu", short, long, out=[long * 0])
    with pytest.raises(ValueError, match=r"m = 2, n = 3 breaks .*traced under: m .*n"):
        ts.load(tmp_path)(short, long)


@pytest.mark.parametrize(
    "test", [lambda n: n**0.3 > 2, lambda n: n % 2.5 < 1.6, lambda n: n / 3 // 1.5 != 1]
)
def test_a_condition_may_use_any_of_pythons_arithmetic(tmp_path, test):
    given = ts.placeholder(ts.size("n", typical=64))
    ts.jit(lambda x: -x if test(x.shape[0]) else x).export(tmp_path, given)
    kernel = ts.load(tmp_path)
    for n in range(14):
        x = np.ones(n, "float32")
        if test(n):
            np.testing.assert_array_equal(kernel(x), -x)
        else:
            with pytest.raises(ValueError, match="breaks the condition"):
                kernel(x)


@pytest.mark.parametrize(
    ("extent", "sizes", "status"),
    [
        (lambda m, n: m * n, (2**20, 2**20), "OK"),
        (lambda m, n: m * n, (2**20, 2**20 + 1), "TOO_LARGE"),
        (lambda m, n: m * n, (2**32, 2**32), "TOO_LARGE"),
        (lambda m, n: (m * n + 1) // 2, (2**32, 2**32), "TOO_LARGE"),
        (lambda m, n: m * 2**30 + n, (2**34, 1), "TOO_LARGE"),
        (lambda m, n: m // n, (5, 0), "OK"),
    ],
)
def test_no_extent_wraps_around_or_traps(tmp_path, extent, sizes, status):
    compiler(HOST)
    m, n = ts.size("m", typical=1), ts.size("n", typical=1)
    ones = ts.compute(extent(m, n), lambda i: 1.0)
    ts.build([ts.placeholder(m), ts.placeholder(n)], ones).export(tmp_path)
    library, model = ctypes.CDLL(tmp_path / "libkernel.so"), ctypes.c_void_p()
    assert library.kernel_open(ctypes.byref(model), None, 1) == 0
    given = (ctypes.c_int64 * 2)(*sizes)
    assert library.kernel_shapes(model, given, None, None) == STATUSES[status]
    library.kernel_close(model)


@pytest.mark.parametrize("target", ["cpu", BASELINE[OTHER]])
@pytest.mark.long
def test_one_encoder_serves_every_batch_and_length(tmp_path, target):
    encode = examples.encoder()
    tokens = ts.placeholder((ts.size("batch"), ts.size("length", most=64)), "int64")
    ts.jit(encode, target=target).export(tmp_path, tokens, tokens, tokens)
    rng = np.random.default_rng(0)
    for shape in (1, 1), (3, 17), (0, 5), (2, 64):
        given = rng.integers(0, 100, shape), np.ones(shape, int), rng.integers(0, 2, shape)
        given[1][1:, -5:] = 0
        wanted = encode(*given)
        (got,) = call(tmp_path, "model", target, *given, out=[np.empty_like(wanted)])
        np.testing.assert_allclose(got, wanted, atol=1e-5)


@pytest.mark.long
def test_the_manuals_program_embeds_sentences_of_any_length(tmp_path):
    encode, (_, source) = examples.encoder(), blocks_of_the_manual("c")
    tokens = ts.placeholder((ts.size("batch"), ts.size("length", most=64)), "int64")
    ts.jit(encode).graph(tokens, tokens, tokens).export(tmp_path / "exported", name="minilm")
    (tmp_path / "embed.c").write_text(source)
    compiled(HOST, tmp_path / "embed", tmp_path / "embed.c", tmp_path / "exported/minilm.o")
    for length in 1, 7, 64:
        ids = np.arange(length)[None] * 7 % 100
        printed = output(tmp_path, "./embed", *map(str, ids[0]))
        wanted = encode(ids, ids * 0 + 1, ids * 0)[0].mean(axis=0)
        np.testing.assert_allclose([*map(float, printed.split())], wanted, atol=1e-5)
    with pytest.raises(AssertionError, match=r"out of range.* length from \d to 64"):
        output(tmp_path, "./embed", *"1" * 65)
