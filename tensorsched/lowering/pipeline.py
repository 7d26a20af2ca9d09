"""The passes in order, each with the forms that it promises to remove."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from tensorsched.ir.expr import TRUE, Expr, Op
from tensorsched.ir.operators import MATH_FUNCTIONS
from tensorsched.ir.stmt import For, Program, Stmt, map_expressions
from tensorsched.ir.types import INDEX
from tensorsched.ir.verify import Form, Verifier
from tensorsched.ir.walk import replace_nodes
from tensorsched.language.definition import Computation
from tensorsched.lowering.arithmetic import expand_arithmetic
from tensorsched.lowering.checks import add_checks
from tensorsched.lowering.data_indices import share_data_indices
from tensorsched.lowering.fma import fuse_multiply_adds
from tensorsched.lowering.math import expand_math
from tensorsched.lowering.narrow_floats import computes_in_16_bits, widen_narrow_floats
from tensorsched.lowering.narrow_integers import narrow_integers
from tensorsched.lowering.partition import partition, simplify
from tensorsched.lowering.program import program_for
from tensorsched.lowering.unroll import refuse_huge_unrolling, unroll
from tensorsched.schedule.schedule import Schedule, state_for
from tensorsched.target import Target

# The tests set this, to run the verifier after every pass. Users do not pay for it.
VERIFY = False

Change = Callable[[Program], Program]


@dataclass(frozen=True)
class Pass:
    """No later pass may bring back what this one `removes`."""

    name: str
    run: Change
    removes: Mapping[str, Form] = field(default_factory=dict)


def _is_unrolled_loop(part: Expr | Stmt) -> bool:
    return isinstance(part, For) and part.kind == "unrolled"


def _is_numpy_arithmetic(part: Expr | Stmt) -> bool:
    if not isinstance(part, Op) or part.dtype is INDEX:
        return False
    return part.name in ("floordiv", "mod") or (part.name == "pow" and part.dtype.is_integer)


def _is_math_function(part: Expr | Stmt) -> bool:
    return isinstance(part, Op) and part.name in MATH_FUNCTIONS


def passes_for(target: Target, checked: bool) -> list[Pass]:
    def on_statements(change: Callable[[Stmt], Stmt]) -> Change:
        return lambda program: program.map_nests(change)

    def on_expressions(change: Callable[[Sequence[Expr], Target], Sequence[Expr]]) -> Change:
        return on_statements(lambda stmt: map_expressions(stmt, lambda es: change(es, target)))

    unrolling = Pass("unroll", on_statements(unroll), {"unrolled loop": _is_unrolled_loop})
    if target.gpu:
        # Masks cost a GPU little, so it keeps them and has one version of each tile.
        on_loops = [unrolling, Pass("simplify", on_statements(simplify))]
    else:
        on_loops = [
            Pass("data_indices", on_expressions(lambda es, _: share_data_indices(es))),
            Pass("narrow_integers", on_expressions(lambda es, _: narrow_integers(es))),
            Pass("partition", on_statements(partition)),
            unrolling,
        ]
        on_loops += [Pass("checks", add_checks)] if checked else []
    return [
        *on_loops,
        Pass("fma", on_statements(fuse_multiply_adds)),
        Pass(
            "narrow_floats",
            on_expressions(widen_narrow_floats),
            {"arithmetic on 16-bit floats": computes_in_16_bits},
        ),
        Pass(
            "arithmetic",
            on_expressions(expand_arithmetic),
            {"floor division, modulo or integer power of elements": _is_numpy_arithmetic},
        ),
        Pass("math", on_expressions(expand_math), {"math function": _is_math_function}),
    ]


def loop_nests(
    computation: Computation,
    schedule: Schedule,
    target: Target,
    checked: bool = False,
    overwrites: bool = False,
) -> Program:
    """The loop IR as the schedule gives it: edge tiles are masked, and no loop is unrolled yet."""
    program = program_for(
        computation, state_for(computation, schedule), target, checked, overwrites
    )
    for nest in program.all_nests:
        refuse_huge_unrolling(nest.body)
    if VERIFY:
        Verifier().check(program, "nests", {})
    return program


def lower_program(
    computation: Computation,
    schedule: Schedule,
    target: Target,
    checked: bool = False,
    observe: Callable[[str, Program], None] = lambda name, program: None,
    facts: Collection[Expr] = (),
    overwrites: bool = False,
) -> Program:
    """The loop IR that the emitter takes. `observe` sees it after each pass.

    `facts` are tests of sizes that the caller vouches for, so no mask needs them. `overwrites` says
    that an output may have the memory of an input.
    """
    program = loop_nests(computation, schedule, target, checked, overwrites)
    if known := dict.fromkeys(facts, TRUE):
        program = program.map_nests(
            lambda x: map_expressions(x, lambda es: replace_nodes(es, known))
        )
    observe("nests", program)
    verifier, removed = Verifier(), dict[str, Form]()
    for each in passes_for(target, checked):
        program = each.run(program)
        observe(each.name, program)
        if VERIFY:
            removed |= each.removes
            verifier.check(program, each.name, removed)
    return program
