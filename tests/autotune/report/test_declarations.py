import ml_dtypes
import numpy as np
import pytest

import tensorsched as ts
from autotune.report.declarations import declarations
from tensorsched import ops
from tensorsched.language.serial import from_json, key_of, to_json
from tensorsched.language.tensor import computation_of
from tests.programs import PROGRAMS, matmul


def operator(function, *shapes, dtype="float32", **options):
    def declare():
        inputs = [ts.placeholder(shape, dtype) for shape in shapes]
        return computation_of(inputs, function(*inputs, **options))

    return declare


def elementwise(body, dtype="float32"):
    return operator(lambda x: ts.compute(8, lambda i: body(x, i)), 8, dtype=dtype)


def squared_often(x, i):
    value = x[i]
    for _ in range(500):
        value = value * value - 1
    return value


OTHERS = [
    operator(ops.matmul, (2, 3, 4), (4, 5), dtype="int8", out_dtype="int32"),
    operator(ops.matmul, (3, 4), (4, 5), dtype="bfloat16"),
    operator(ops.conv, (1, 4, 7, 7), (4, 2, 3, 3), 4, padding=1, stride=2, groups=2),
    operator(ops.conv_transpose, (1, 2, 5), (2, 2, 3), stride=2, padding=1),
    operator(ops.avg_pool, (1, 2, 5, 5), kernel_size=3, padding=1),
    operator(ops.attention, (2, 4, 3), (2, 4, 3), (2, 4, 3), is_causal=True),
    operator(ops.layer_norm, (3, 5), normalized_shape=5, dtype="float16"),
    operator(ops.gelu, 5, approximate="tanh"),
    operator(ops.pad, (3, 4), pad_width=5, mode="reflect"),
    operator(ops.reshape, (3, 4, 2), shape=(8, 3)),
    elementwise(lambda x, i: x[7 - i // 2] - (x[i] - i) / -(x[0] ** -2.5) + ts.sqrt(i)),
    elementwise(lambda x, i: x[-2 * (i % 3) + 6] + x[(i + 1) * (i % 2) % 8] + x[7 - i * i // 7]),
    elementwise(lambda x, i: (x[i] < i) & ~(x[i] == 3) | (i * 99 > x[0]), "int8"),
    elementwise(lambda x, i: ts.where(x[i] > 0, i, 2) + ts.where(i > 2, 1.0, 0.1), "uint8"),
    elementwise(lambda x, i: ts.maximum(np.int8(3), 1) * x[x[x[i]]] >> 1, "int16"),
    elementwise(lambda x, i: (ts.exp(1) + 2) * x[i] + i.astype("float16")),
    elementwise(squared_often),
]


def sparse_product():
    rows, count = ts.size("rows"), ts.size("count")
    y, values = ts.placeholder(rows), ts.placeholder(count)
    starts, columns = ts.placeholder(rows + 1, "int32"), ts.placeholder(count, "int32")

    def row(i):
        k = ts.reduce_axis(starts[i + 1] - starts[i], starts[i])
        return ts.sum(values[k] * y[columns[k]], axis=k)

    return computation_of([y, values, starts, columns], ts.compute(rows, row))


def triangle(x):
    def row(i):
        k = ts.reduce_axis(i + 1)
        return ts.sum(x[i, k], axis=k) / N

    return ts.compute(N, row)


N, M = ts.size("n", typical=32, most=512), ts.size("lambda m")
WITH_SIZES = [
    operator(ops.matmul, (N, M), (M, 8)),
    operator(ops.conv, (N, 2, M, 7), (4, 2, 3, 3), stride=2),
    operator(ops.attention, (2, N, 3), (2, M, 3), (2, M, 3), is_causal=True),
    operator(ops.reshape, (N, M, 2), shape=(N * M, 2)),
    operator(lambda x: ts.scan(N, lambda total, i: total + x[i], init=0.0), N),
    operator(triangle, (N, N)),
    sparse_product,
]


def scatter(x, **options):
    return ts.update(x, x.shape[0], lambda i: ((x[i, 0], 1), x[i, 1] * 2), **options)


UPDATES = [
    operator(scatter, (4, 2), dtype="int32"),
    operator(scatter, (N, 2), dtype="int8", combine="max"),
    operator(scatter, (4, 2), dtype="int64", combine=ts.reducer(lambda a, b: a ^ b, 0)),
    operator(lambda x: ts.update(x, 3, lambda i: (2 * i + 1, 0.5)), 8),
]


def redeclared(computation):
    lines, names, _ = declarations(computation)
    namespace = {"ts": ts, "np": np, "ml_dtypes": ml_dtypes}
    exec("\n".join(lines), namespace)
    sides = computation.inputs, computation.outputs
    return computation_of(*([namespace[names[array]] for array in side] for side in sides))


@pytest.mark.parametrize("program", [*PROGRAMS, *OTHERS, *WITH_SIZES, *UPDATES])
def test_declarations_give_the_same_computation(program):
    computation = from_json(to_json(program()))
    assert key_of(redeclared(computation)) == key_of(computation)


@pytest.mark.parametrize(
    "name", ["ts", "s", "i", "_0", "lambda", "1", "名", "a\n\"')#\\", "\ud800"]
)
def test_any_name_stays_a_name(name):
    again = redeclared(matmul(name=name))
    assert again.outputs[0].name == name and key_of(again) == key_of(matmul())
