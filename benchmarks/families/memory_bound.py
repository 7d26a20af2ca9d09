"""Work on one matrix that does little arithmetic for each element."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from benchmarks.families.base import Array, Case, Shapes, Way, Ways


@dataclass(frozen=True)
class Matrix(Case):
    rows: int
    columns: int

    flops_per_element: ClassVar[int]

    @property
    def shapes(self) -> Shapes:
        return {"x": (self.rows, self.columns)}

    @property
    def result_shape(self) -> tuple[int, ...]:
        return (self.rows, self.columns)

    @property
    def flops(self) -> int:
        return self.flops_per_element * self.rows * self.columns


class Softmax(Matrix):
    flops_per_element = 5

    def define(self, x: Any) -> Any:
        from tensorsched import ops

        return ops.softmax(x)

    def numpy(self, x: Array) -> Ways:
        def softmax(x: Array) -> Array:
            y: Array = x - x.max(-1, keepdims=True)
            np.exp(y, out=y)
            y *= 1 / y.sum(-1, keepdims=True)
            return y

        yield Way("in place", softmax, [x])

    def torch(self, x: Array) -> Ways:
        yield Way("softmax", lambda x: x.softmax(-1), [x])

    def jax(self, x: Array) -> Ways:
        from jax.nn import softmax

        yield Way("softmax", softmax, [x])

    def onnx(self, x: Array) -> Ways:
        yield Way("Softmax", "y = Softmax(x0)", [x])

    def tvm(self, x: Any) -> Any:
        from tvm import topi

        return topi.nn.softmax(x)


class AddLayerNorm(Matrix):
    flops_per_element = 8
    EPSILON = 1e-5

    @property
    def shapes(self) -> Shapes:
        matrix, row = self.result_shape, (self.columns,)
        return {"x": matrix, "residual": matrix, "weight": row, "bias": row}

    def define(self, x: Any, residual: Any, weight: Any, bias: Any) -> Any:
        import tensorsched as ts
        from tensorsched import ops

        added = ts.compute(x.shape, lambda i, j: x[i, j] + residual[i, j], name="added")
        return ops.layer_norm(added, (self.columns,), weight, bias, eps=self.EPSILON)

    def numpy(self, *arrays: Array) -> Ways:
        def normalise(x: Array, residual: Array, weight: Array, bias: Array) -> Array:
            y: Array = x + residual
            y -= y.mean(-1, keepdims=True)
            y *= 1 / np.sqrt(np.vecdot(y, y) / self.columns + self.EPSILON)[:, None]
            y *= weight
            y += bias
            return y

        yield Way("in place", normalise, arrays)

    def torch(self, *arrays: Array) -> Ways:
        import torch

        def normalise(x: Any, residual: Any, weight: Any, bias: Any) -> Any:
            return torch.layer_norm(x + residual, (self.columns,), weight, bias, self.EPSILON)

        yield Way("layer_norm", normalise, arrays)

    def jax(self, *arrays: Array) -> Ways:
        from jax import lax, nn

        def centred(x: Any, residual: Any, weight: Any, bias: Any) -> Any:
            y = x + residual
            y -= y.mean(-1, keepdims=True)
            return y * lax.rsqrt((y * y).mean(-1, keepdims=True) + self.EPSILON) * weight + bias

        def standardize(x: Any, residual: Any, weight: Any, bias: Any) -> Any:
            return nn.standardize(x + residual, epsilon=self.EPSILON) * weight + bias

        yield Way("centred variance", centred, arrays)
        yield Way("standardize", standardize, arrays)

    def onnx(self, x: Array, residual: Array, weight: Array, bias: Array) -> Ways:
        epsilon = f"<epsilon={self.EPSILON:f}>"
        yield Way(
            "LayerNormalization",
            f"s = Add(x0, x1) \n y = LayerNormalization{epsilon}(s, x2, x3)",
            [x, residual, weight, bias],
        )
        yield Way(
            "SkipLayerNormalization",
            f"y = com.microsoft.SkipLayerNormalization{epsilon}(x0, x1, x2, x3)",
            [x, residual, weight, bias],
        )

    def tvm(self, x: Any, residual: Any, weight: Any, bias: Any) -> Any:
        from tvm import topi

        return topi.nn.layer_norm(x + residual, weight, bias, [1], self.EPSILON)


class FrobeniusNorm(Matrix):
    flops_per_element = 2

    @property
    def result_shape(self) -> tuple[int, ...]:
        return ()

    def define(self, x: Any) -> Any:
        import tensorsched as ts

        i, j = ts.reduce_axis(self.rows, name="i"), ts.reduce_axis(self.columns, name="j")
        return ts.compute((), lambda: ts.sqrt(ts.sum(x[i, j] * x[i, j], axis=[i, j])), name="norm")

    def numpy(self, x: Array) -> Ways:
        yield Way("linalg.norm", np.linalg.norm, [x])
        yield Way("rows first", lambda x: np.sqrt(np.vecdot(x, x).sum()), [x])

    def torch(self, x: Array) -> Ways:
        from torch.linalg import vector_norm

        yield Way("vector_norm", vector_norm, [x])
        yield Way("rows first", lambda x: vector_norm(vector_norm(x, dim=1)), [x])
        yield Way("dot", lambda x: x.dot(x).sqrt(), [x.ravel()], eager_only=True)

    def jax(self, x: Array) -> Ways:
        import jax.numpy as jnp

        yield Way("linalg.norm", jnp.linalg.norm, [x])
        yield Way("rows first", lambda x: jnp.sqrt(jnp.vecdot(x, x).sum()), [x])

    def onnx(self, x: Array) -> Ways:
        yield Way("ReduceL2", "y = ReduceL2<keepdims=0>(x0)", [x])
        rows_first = "r = ReduceL2(x0, x1) \n y = ReduceL2<keepdims=0>(r)"
        yield Way("rows first", rows_first, [x], [np.array([1])])

    def tvm(self, x: Any) -> Any:
        from tvm import topi

        return topi.sqrt(topi.sum(x * x))


class Transpose(Matrix):
    flops_per_element = 0

    @property
    def result_shape(self) -> tuple[int, ...]:
        return (self.columns, self.rows)

    def define(self, x: Any) -> Any:
        from tensorsched import ops

        return ops.transpose(x)

    def numpy(self, x: Array) -> Ways:
        yield Way("copy", lambda x: x.T.copy(), [x])

    def torch(self, x: Array) -> Ways:
        yield Way("contiguous", lambda x: x.T.contiguous(), [x])

    def jax(self, x: Array) -> Ways:
        yield Way("transpose", lambda x: x.T, [x])

    def onnx(self, x: Array) -> Ways:
        yield Way("Transpose", "y = Transpose(x0)", [x])

    def tvm(self, x: Any) -> Any:
        from tvm import topi

        return topi.transpose(x)


class Blur(Matrix):
    """The mean of each whole 3 by 3 window, along rows and then along columns."""

    flops_per_element = 6

    @property
    def result_shape(self) -> tuple[int, ...]:
        return (self.rows - 2, self.columns - 2)

    def define(self, x: Any) -> Any:
        import tensorsched as ts

        return self.stages(x, ts.compute)

    def tvm(self, x: Any) -> Any:
        from tvm import te

        return self.stages(x, te.compute)

    def stages(self, x: Any, compute: Any) -> Any:
        across = compute(
            (self.rows, self.columns - 2),
            lambda i, j: (x[i, j] + x[i, j + 1] + x[i, j + 2]) * (1 / 3),
            name="across",
        )
        return compute(
            self.result_shape,
            lambda i, j: (across[i, j] + across[i + 1, j] + across[i + 2, j]) * (1 / 3),
            name="blur",
        )

    @staticmethod
    def sliced(x: Any) -> Any:
        across = (x[:, :-2] + x[:, 1:-1] + x[:, 2:]) * (1 / 3)
        return (across[:-2] + across[1:-1] + across[2:]) * (1 / 3)

    @staticmethod
    def in_place(x: Any) -> Any:
        across = x[:, :-2] + x[:, 1:-1]
        across += x[:, 2:]
        y = across[:-2] + across[1:-1]
        y += across[2:]
        y *= 1 / 9
        return y

    def numpy(self, x: Array) -> Ways:
        yield Way("in place", self.in_place, [x])

    def torch(self, x: Array) -> Ways:
        yield Way("slices", self.sliced, [x])
        yield Way("in place", self.in_place, [x], eager_only=True)

    def jax(self, x: Array) -> Ways:
        yield Way("slices", self.sliced, [x])

    def onnx(self, x: Array) -> Ways:
        image = [x.reshape(1, 1, *x.shape)]
        mean = np.full((1, 1, 3, 3), 1 / 9, np.float32)
        yield Way("AveragePool", "y = AveragePool<kernel_shape=[3, 3]>(x0)", image, (), np.squeeze)
        yield Way("Conv", "y = Conv(x0, x1)", image, [mean], np.squeeze)
