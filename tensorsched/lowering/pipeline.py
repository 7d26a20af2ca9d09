"""The passes, in order."""

from collections.abc import Callable, Sequence

from tensorsched.ir.expr import Expr
from tensorsched.ir.stmt import Program, Stmt, map_expressions
from tensorsched.language.definition import Computation
from tensorsched.lowering.arithmetic import expand_arithmetic
from tensorsched.lowering.checks import add_checks
from tensorsched.lowering.fma import fuse_multiply_adds
from tensorsched.lowering.math import expand_math
from tensorsched.lowering.narrow_floats import widen_narrow_floats
from tensorsched.lowering.partition import partition, simplify
from tensorsched.lowering.program import program_for
from tensorsched.lowering.unroll import refuse_huge_unrolling, unroll
from tensorsched.schedule.schedule import Schedule, state_for
from tensorsched.target import Target

Pass = Callable[[Program], Program]


def loop_nests(
    computation: Computation, schedule: Schedule, target: Target, checked: bool = False
) -> Program:
    """The loop IR as the schedule gives it, with guards on its tails and nothing written out."""
    program = program_for(computation, state_for(computation, schedule), target, checked)
    for nest in (*program.setup, *program.nests):
        refuse_huge_unrolling(nest.body)
    return program


def lower_program(
    computation: Computation,
    schedule: Schedule,
    target: Target,
    checked: bool = False,
    observe: Callable[[str, Program], None] = lambda name, program: None,
) -> Program:
    """The loop IR that the emitter takes. `observe` sees it after each pass."""

    def on_statements(change: Callable[[Stmt], Stmt]) -> Pass:
        return lambda program: program.map_nests(change)

    def on_expressions(change: Callable[[Sequence[Expr], Target], Sequence[Expr]]) -> Pass:
        return on_statements(lambda stmt: map_expressions(stmt, lambda es: change(es, target)))

    passes: dict[str, Pass] = {
        # A GPU keeps its masks, which cost it little, and has one version of each tile.
        **({} if target.gpu else {"partition": on_statements(partition)}),
        "unroll": on_statements(unroll),
        **({"simplify": on_statements(simplify)} if target.gpu else {}),
        **({"checks": add_checks} if checked and not target.gpu else {}),
        "fma": on_statements(fuse_multiply_adds),
        "narrow_floats": on_expressions(widen_narrow_floats),
        "arithmetic": on_expressions(expand_arithmetic),
        "math": on_expressions(expand_math),
    }
    program = loop_nests(computation, schedule, target, checked)
    observe("nests", program)
    for name, change in passes.items():
        program = change(program)
        observe(name, program)
    return program
