"""Matrix products and their relatives."""

import math
import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.families.base import Array, Case, Shapes, Way, Ways


@dataclass(frozen=True)
class Product(Case):
    """The sizes and cost of an m by k operand contracted with a k by n one."""

    m: int
    n: int
    k: int

    @property
    def shapes(self) -> Shapes:
        return {"a": (self.m, self.k), "b": (self.k, self.n)}

    @property
    def result_shape(self) -> tuple[int, ...]:
        return (self.m, self.n)

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k


class Matmul(Product):
    def define(self, a: Any, b: Any) -> Any:
        from tensorsched import ops

        return ops.matmul(a, b)

    def numpy(self, a: Array, b: Array) -> Ways:
        yield Way("a @ b", operator.matmul, [a, b])
        yield Way("b stored by columns", operator.matmul, [a, np.asfortranarray(b)])

    def torch(self, a: Array, b: Array) -> Ways:
        import torch

        yield Way("mm", torch.mm, [a, b])
        yield Way("b stored by columns", torch.mm, [a, np.asfortranarray(b)])

    def jax(self, a: Array, b: Array) -> Ways:
        yield Way("a @ b", lambda a, b: a @ b, [a, b])
        yield Way("b stored by columns", lambda a, b: a @ b.T, [a, b.T.copy()])

    def onnx(self, a: Array, b: Array) -> Ways:
        yield Way("MatMul", "y = MatMul(x0, x1)", [a, b])
        yield Way("b stored by columns", "y = Gemm<transB=1>(x0, x1)", [a, b.T.copy()])

    def tvm(self, a: Any, b: Any) -> Any:
        from tvm import topi

        return topi.matmul(a, b)


@dataclass(frozen=True)
class NarrowMatmul(Matmul):
    """Of 8- or 16-bit operands, with a 32-bit result. It is not run against peers."""

    types: tuple[str, str]

    @property
    def dtypes(self) -> dict[str, str]:
        return dict(zip(self.shapes, self.types, strict=True))

    @property
    def result_dtype(self) -> str:
        return "float32" if "float" in self.types[0] else "int32"

    def operands(self) -> dict[str, Array]:
        """float32 values that the narrow types hold exactly. Integers wrap over their range."""
        wide = super().operands()
        if self.result_dtype == "int32":
            wide = {name: (a * 100).astype(np.int32) for name, a in wide.items()}
        return {name: a.astype(self.dtypes[name]).astype(np.float32) for name, a in wide.items()}

    def define(self, a: Any, b: Any) -> Any:
        from tensorsched import ops

        return ops.matmul(a, b, out_dtype=self.result_dtype)


class DenseGelu(Product):
    @property
    def shapes(self) -> Shapes:
        return {**super().shapes, "bias": (self.n,)}

    def define(self, a: Any, b: Any, bias: Any) -> Any:
        import tensorsched as ts
        from tensorsched import ops

        product = ops.matmul(a, b)
        dense = ts.compute(product.shape, lambda i, j: product[i, j] + bias[j], name="dense")
        return ops.gelu(dense)

    def numpy(self, a: Array, b: Array, bias: Array) -> Ways:
        from scipy.special import ndtr

        def dense(a: Array, b: Array, bias: Array) -> Array:
            y: Array = a @ b
            y += bias
            y *= ndtr(y)
            return y

        yield Way("in place, SciPy's normal distribution", dense, [a, b, bias])

    def torch(self, a: Array, b: Array, bias: Array) -> Ways:
        import torch

        def dense(a: Any, b: Any, bias: Any) -> Any:
            return torch.nn.functional.gelu(torch.addmm(bias, a, b))

        yield Way("addmm", dense, [a, b, bias])
        yield Way("b stored by columns", dense, [a, np.asfortranarray(b), bias])

    def jax(self, a: Array, b: Array, bias: Array) -> Ways:
        from jax.nn import gelu
        from jax.scipy.special import erf

        def with_erf(a: Any, b: Any, bias: Any) -> Any:
            y = a @ b + bias
            return 0.5 * y * (1 + erf(y * math.sqrt(0.5)))

        yield Way("nn.gelu", lambda a, b, c: gelu(a @ b + c, approximate=False), [a, b, bias])
        yield Way("erf", with_erf, [a, b, bias])
        yield Way("b stored by columns", lambda a, b, c: with_erf(a, b.T, c), [a, b.T.copy(), bias])

    def onnx(self, a: Array, b: Array, bias: Array) -> Ways:
        yield Way("Gemm", "p = Gemm(x0, x1, x2) \n y = Gelu(p)", [a, b, bias])
        yield Way(
            "b stored by columns",
            "p = Gemm<transB=1>(x0, x1, x2) \n y = Gelu(p)",
            [a, b.T.copy(), bias],
        )
        yield Way(
            "BiasGelu", "p = MatMul(x0, x1) \n y = com.microsoft.BiasGelu(p, x2)", [a, b, bias]
        )

    def tvm(self, a: Any, b: Any, bias: Any) -> Any:
        from tvm import topi

        y = topi.matmul(a, b) + bias
        return 0.5 * y * (1.0 + topi.erf(y * math.sqrt(0.5)))


class MinPlus(Product):
    scored = False

    def define(self, a: Any, b: Any) -> Any:
        import tensorsched as ts

        k = ts.reduce_axis(self.k, name="k")
        return ts.compute(
            self.result_shape, lambda i, j: ts.min(a[i, k] + b[k, j], axis=k), name="minplus"
        )

    def numpy(self, a: Array, b: Array) -> Ways:
        yield Way("by rows", lambda a, b: np.stack([(r[:, None] + b).min(0) for r in a]), [a, b])

    def torch(self, a: Array, b: Array) -> Ways:
        import torch

        def by_rows(a: Any, b: Any) -> Any:
            return torch.cat([(rows[:, :, None] + b).amin(1) for rows in a.split(8)])

        yield Way("broadcast", lambda a, b: (a[:, :, None] + b).amin(1), [a, b])
        yield Way("b stored by columns", lambda a, b: (a[:, None] + b).amin(2), [a, b.T.copy()])
        yield Way("by rows", by_rows, [a, b], eager_only=True)

    def jax(self, a: Array, b: Array) -> Ways:
        yield Way("broadcast", lambda a, b: (a[:, :, None] + b).min(1), [a, b])
        yield Way("b stored by columns", lambda a, b: (a[:, None] + b).min(2), [a, b.T.copy()])

    def onnx(self, a: Array, b: Array) -> Ways:
        code = "s = Add(x0, x1) \n y = ReduceMin<keepdims=0>(s, x2)"
        yield Way("broadcast", code, [a[:, :, None].copy(), b], [np.array([1])])
        yield Way("b stored by columns", code, [a[:, None].copy(), b.T.copy()], [np.array([2])])

    def tvm(self, a: Any, b: Any) -> Any:
        from tvm import te

        k = te.reduce_axis((0, self.k))
        return te.compute(self.result_shape, lambda i, j: te.min(a[i, k] + b[k, j], axis=k))


@dataclass(frozen=True)
class Scores(Case):
    """Attention's first product, on operands whose heads are still interleaved."""

    tokens: int
    heads: int
    width: int

    EQUATION = "ihd,jhd->hij"

    @property
    def shapes(self) -> Shapes:
        return dict.fromkeys("qk", (self.tokens, self.heads, self.width))

    @property
    def result_shape(self) -> tuple[int, ...]:
        return (self.heads, self.tokens, self.tokens)

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.result_shape) * self.width

    def define(self, q: Any, k: Any) -> Any:
        from tensorsched import ops

        return ops.einsum(self.EQUATION, q, k)

    def numpy(self, q: Array, k: Array) -> Ways:
        yield Way("matmul", lambda q, k: q.transpose(1, 0, 2) @ k.transpose(1, 2, 0), [q, k])

    def torch(self, q: Array, k: Array) -> Ways:
        import torch

        yield Way("bmm", lambda q, k: torch.bmm(q.permute(1, 0, 2), k.permute(1, 2, 0)), [q, k])

    def jax(self, q: Array, k: Array) -> Ways:
        import jax.numpy as jnp

        yield Way("einsum", lambda q, k: jnp.einsum(self.EQUATION, q, k), [q, k])
        yield Way("matmul", lambda q, k: q.transpose(1, 0, 2) @ k.transpose(1, 2, 0), [q, k])

    def onnx(self, q: Array, k: Array) -> Ways:
        yield Way("Einsum", f'y = Einsum<equation="{self.EQUATION}">(x0, x1)', [q, k])
        code = """
            q = Transpose<perm=[1, 0, 2]>(x0)
            k = Transpose<perm=[1, 2, 0]>(x1)
            y = MatMul(q, k)
        """
        yield Way("MatMul", code, [q, k])

    def tvm(self, q: Any, k: Any) -> Any:
        from tvm import topi

        return topi.einsum(self.EQUATION, q, k)


@dataclass(frozen=True)
class Attention(Case):
    heads: int
    tokens: int
    width: int

    @property
    def shapes(self) -> Shapes:
        return dict.fromkeys("qkv", self.result_shape)

    @property
    def result_shape(self) -> tuple[int, ...]:
        return (1, self.heads, self.tokens, self.width)

    @property
    def flops(self) -> int:
        return 4 * self.heads * self.tokens**2 * self.width

    def define(self, q: Any, k: Any, v: Any) -> Any:
        from tensorsched import ops

        return ops.attention(q, k, v)

    def numpy(self, q: Array, k: Array, v: Array) -> Ways:
        def attend(q: Array, k: Array, v: Array) -> Array:
            weights = (q * self.width**-0.5) @ k.mT
            weights -= weights.max(-1, keepdims=True)
            np.exp(weights, out=weights)
            y: Array = weights @ v
            y /= weights.sum(-1, keepdims=True)
            return y

        def by_heads(q: Array, k: Array, v: Array) -> Array:
            return np.stack([attend(*head) for head in zip(q[0], k[0], v[0], strict=True)])[None]

        yield Way("in place", attend, [q, k, v])
        yield Way("by heads", by_heads, [q, k, v])

    def torch(self, q: Array, k: Array, v: Array) -> Ways:
        from torch.nn.functional import scaled_dot_product_attention

        def unfused(q: Any, k: Any, v: Any) -> Any:
            return ((q * self.width**-0.5) @ k.mT).softmax(-1) @ v

        yield Way("scaled_dot_product_attention", scaled_dot_product_attention, [q, k, v])
        yield Way("unfused", unfused, [q, k, v], eager_only=True)

    def jax(self, q: Array, k: Array, v: Array) -> Ways:
        from jax.nn import dot_product_attention, softmax

        def unfused(q: Any, k: Any, v: Any) -> Any:
            return softmax((q * self.width**-0.5) @ k.mT) @ v

        yield Way("unfused", unfused, [q, k, v])
        yield Way(
            "dot_product_attention",
            dot_product_attention,
            [a.swapaxes(1, 2).copy() for a in (q, k, v)],
            restore=lambda y: y.swapaxes(1, 2),
        )

    def onnx(self, q: Array, k: Array, v: Array) -> Ways:
        unfused = f"""
            s = com.microsoft.FusedMatMul<transB=1, alpha={self.width**-0.5}>(x0, x1)
            p = Softmax(s)
            y = MatMul(p, x2)
        """
        yield Way("unfused", unfused, [q, k, v])
        yield Way("Attention", "y = Attention(x0, x1, x2)", [q, k, v])
        yield Way(
            "MultiHeadAttention",
            f"y = com.microsoft.MultiHeadAttention<num_heads={self.heads}>(x0, x1, x2)",
            [a.swapaxes(1, 2).reshape(1, self.tokens, -1).copy() for a in (q, k, v)],
            restore=lambda y: y.reshape(1, self.tokens, self.heads, -1).swapaxes(1, 2),
        )

    def tvm(self, q: Any, k: Any, v: Any) -> Any:
        from tvm import topi

        scores = topi.einsum("bhid,bhjd->bhij", q, k) * self.width**-0.5
        return topi.einsum("bhij,bhjd->bhid", topi.nn.softmax(scores), v)
