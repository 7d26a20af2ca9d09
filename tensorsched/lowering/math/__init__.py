"""The math functions as plain arithmetic, so that they vectorise alike on every target.

Each is within 4 ulp whether or not `muladd` is fused; `benchmarks.accuracy` measures them.
"""

from collections.abc import Callable, Sequence
from functools import partial

from tensorsched.ir.expr import Expr, Op
from tensorsched.ir.walk import rewrite
from tensorsched.lowering.formula import Term
from tensorsched.lowering.math import exponential, logarithm, power, sigmoids, trigonometry
from tensorsched.target import Target


def expand_math(exprs: Sequence[Expr], target: Target) -> tuple[Expr, ...]:
    """Replace each math function of float32 or float64. Other types must be expanded already."""
    fused = target.has("fma") or target.arch == "aarch64"
    formulas: dict[str, Callable[..., Term]] = {
        "exp": exponential.exp,
        "expm1": exponential.expm1,
        "log": logarithm.log,
        "log1p": logarithm.log1p,
        "tanh": sigmoids.tanh,
        "erf": sigmoids.erf,
        "sin": partial(trigonometry.sin, fused=fused),
        "cos": partial(trigonometry.cos, fused=fused),
        "pow": partial(power.power, fused=fused),
    }

    def expand(node: Expr) -> Expr:
        formula = formulas.get(node.name) if isinstance(node, Op) else None
        return formula(*map(Term, node.args)).expr if formula else node

    return rewrite(exprs, expand)
