import array
import pickle
import sys

import numpy as np
import pytest

import tensorsched as ts
from tensorsched.ir.types import ELEMENT_TYPES
from tests.runtime.modules import copier, inspector, kernel

VALUES = np.arange(12, dtype="float32").reshape(3, 4)


class Foreign:
    """An array of another library, known only through DLPack."""

    def __init__(self, values):
        self.__dlpack__ = values.__dlpack__
        self.__dlpack_device__ = values.__dlpack_device__


def unaligned(values):
    view = np.zeros(values.nbytes + 1, "uint8")[1:].view(values.dtype).reshape(values.shape)
    view[...] = values
    return view


def read_only(values):
    values = values.copy()
    values.flags.writeable = False
    return values


WRITABLE_FORMS = {
    "plain": np.copy,
    "strided": lambda values: np.repeat(values, 2, axis=1)[:, ::2],
    "reversed": lambda values: values[::-1].copy()[::-1],
    "fortran": np.asfortranarray,
    "unaligned": unaligned,
    "byte-swapped": lambda values: values.astype(values.dtype.newbyteorder()),
    "unpickled": lambda values: pickle.loads(pickle.dumps(values)),
    "subclass": lambda values: values.copy().view(np.recarray),
    "buffer": lambda values: memoryview(values.copy()),
}
FORMS = WRITABLE_FORMS | {"read-only": read_only, "dlpack": Foreign}


@pytest.fixture(scope="module")
def copy():
    return kernel(copier((3, 4)))


@pytest.fixture(scope="module")
def copy_two():
    return kernel(copier((4,), count=2))


@pytest.mark.parametrize("form", FORMS)
def test_inputs_of_every_form(copy, form):
    np.testing.assert_array_equal(copy(FORMS[form](VALUES)), VALUES, strict=True)


@pytest.mark.parametrize("form", WRITABLE_FORMS)
def test_out_of_every_form(copy, form):
    out = FORMS[form](np.zeros_like(VALUES))
    assert copy(VALUES, out=out) is out
    np.testing.assert_array_equal(np.asarray(out), VALUES)


@pytest.mark.parametrize("dtype", ELEMENT_TYPES)
def test_every_type(dtype):
    values = np.arange(8).astype(ELEMENT_TYPES[dtype].numpy)
    copy = kernel(copier((4,), dtype))
    for given in values[:4], values[::2]:
        np.testing.assert_array_equal(copy(given), given, strict=True)


def test_contiguous_arrays_are_not_copied():
    inspect = kernel(inspector())
    values, out = np.zeros(5, "float32")[1:], np.zeros(3, "int64")
    for given in values, Foreign(values), memoryview(values), memoryview(values).toreadonly():
        inspect(given, out=out)
        assert list(out[:2]) == [values.ctypes.data, out.ctypes.data]
    plain = array.array("f", [0] * 4)
    assert inspect(plain)[0] == plain.buffer_info()[0]


def test_torch_tensors_bfloat16_included():
    torch = pytest.importorskip("torch")
    for dtype in "float32", "bfloat16":
        values = torch.arange(8, dtype=getattr(torch, dtype))
        out = torch.zeros_like(values[:4])
        copy = kernel(copier((4,), dtype))
        assert copy(values[::2]).tolist() == [0, 2, 4, 6]
        assert copy(values[4:], out=out) is out
        assert out.tolist() == [4, 5, 6, 7]
        with pytest.raises(TypeError, match="x0"):
            copy(out.requires_grad_())


def test_a_lazily_negated_torch_tensor_gives_its_values():
    torch = pytest.importorskip("torch")
    negated = torch.tensor([1 + 2j, 3 - 4j]).conj().imag
    for values in negated, negated.contiguous()[:2], torch._neg_view(-negated.bfloat16()):
        copy = kernel(copier((2,), str(values.dtype).removeprefix("torch.")))
        assert copy(values).tolist() == [-2, 4]
    x = ts.placeholder(2)
    assert ts.evaluate([x], x)(negated).tolist() == ts.jit(np.copy)(negated).tolist() == [-2, 4]
    with pytest.raises(ValueError, match="must be writeable"):
        ts.build([x], x)(np.zeros(2, "float32"), out=negated)
    with pytest.raises(ValueError, match="read-only"):
        ts.jit(lambda x: x.fill(0))(negated)


def test_plain_calls_run_no_python(copy, copy_two):
    row, outs = VALUES[0], [np.empty(4, "float32"), np.empty(4, "float32")]
    out, frames = np.empty_like(VALUES), []
    sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame))
    try:
        copy(VALUES), copy(VALUES, out=out), copy(VALUES, out=None), copy(VALUES, **{})
        copy_two(row, row), copy_two(row, row, out=outs), copy_two(row, row, out=tuple(outs))
    finally:
        sys.setprofile(None)
    assert frames == []


def test_numbers_for_scalars():
    real, whole = kernel(copier(())), kernel(copier((), "int8"))
    for given in 2, 2.0, np.float32(2), np.array(2, "float32"):
        np.testing.assert_array_equal(real(given), np.array(2, "float32"), strict=True)
    assert whole(-128) == -128
    with pytest.raises(ValueError, match=r"x0.*int8"):
        whole(128)
    with pytest.raises(TypeError, match=r"x0.*int8.*float"):
        whole(1.5)


def test_several_outputs(copy_two):
    first, second = copy_two(*VALUES[:2])
    assert [first.tolist(), second.tolist()] == VALUES[:2].tolist()
    for out in (second, first), [second, first], [second, memoryview(first)]:
        result = copy_two(*VALUES[1:], out=out)
        assert type(result) is tuple and result[0] is out[0] and result[1] is out[1]
        assert [second.tolist(), first.tolist()] == VALUES[1:].tolist()


def test_one_output_in_a_tuple(copy):
    assert type(kernel(copier((3, 4)), single=False)(VALUES)) is tuple
    out = np.empty_like(VALUES)
    assert copy(VALUES, out=(out,)) is out


def test_outs_that_overlap_inputs(copy_two):
    a, b = VALUES[:2].copy()
    copy_two(a, b, out=(b, a))
    assert [b.tolist(), a.tolist()] == VALUES[:2].tolist()
    line = np.arange(7, dtype="float32")
    _, second = copy_two(VALUES[2], line[:4], out=(line[3:], a))
    assert (second.tolist(), line.tolist()) == ([0, 1, 2, 3], [0, 1, 2, 8, 9, 10, 11])


def test_outs_may_interleave_but_not_overlap(copy_two):
    line = np.zeros(8, "float32")
    copy_two(*VALUES[:2], out=(line[::2], line[1::2]))
    assert line.tolist() == [0, 4, 1, 5, 2, 6, 3, 7]
    with pytest.raises(ValueError, match=r"y0.*y1.*overlap"):
        copy_two(*VALUES[:2], out=(line[:4], line[3:7]))
    with pytest.raises(ValueError, match=r"y1.*broadcast"):
        copy_two(*VALUES[:2], out=(line[:4], np.lib.stride_tricks.as_strided(line[4:], (4,), (0,))))


@pytest.mark.parametrize(
    ("inputs", "options", "error", "words"),
    [
        ((), {}, TypeError, r"1 argument.*x0.*0"),
        ((VALUES, VALUES), {}, TypeError, r"1 argument.*x0.*2"),
        ((VALUES.T.copy(),), {}, ValueError, r"x0.*\(3, 4\).*\(4, 3\)"),
        ((VALUES[None],), {}, ValueError, r"x0.*\(3, 4\).*\(1, 3, 4\)"),
        ((VALUES.astype("int32"),), {}, TypeError, r"x0.*float32.*int32"),
        ((VALUES.astype(object),), {}, TypeError, r"x0.*float32.*object"),
        ((VALUES.tolist(),), {}, TypeError, r"x0.*array.*list"),
        ((None,), {}, TypeError, r"x0.*array.*None"),
        ((VALUES,), {"out": read_only(VALUES)}, ValueError, r"out.*y0.*writeable.*read-only"),
        ((VALUES,), {"out": np.empty((3, 4))}, TypeError, r"out.*y0.*float32.*float64"),
        ((VALUES,), {"out": np.empty(12, "f")}, ValueError, r"out.*y0.*\(3, 4\).*\(12,\)"),
        ((VALUES,), {"out": [VALUES, VALUES]}, TypeError, r"out.*1.*2"),
        ((VALUES,), {"output": VALUES}, TypeError, "output"),
        ((VALUES,), {"out": None, "self": 1}, TypeError, "self"),
    ],
)
def test_bad_arguments_are_named(copy, inputs, options, error, words):
    with pytest.raises(error, match=words):
        copy(*inputs, **options)


def test_too_few_outs(copy_two):
    for out in (), [np.empty(4, "float32")], np.empty((2, 4), "float32"):
        with pytest.raises(TypeError, match=r"out.*2"):
            copy_two(*VALUES[:2], out=out)


def test_calls_leave_reference_counts_alone(copy_two):
    x, a, b = (np.zeros(4, "float32") for _ in range(3))
    pair = (a, b)

    def call_every_way():
        for out in None, pair, [a, b], (a, x):
            copy_two(x, x, out=out)
        for out in (a,), (a, a), (a, None):
            with pytest.raises((TypeError, ValueError)):
                copy_two(x, x, out=out)
        return [sys.getrefcount(each) for each in (x, a, b, pair, x.dtype)]

    assert call_every_way() == call_every_way()
