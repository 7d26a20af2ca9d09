"""Where a softmax only weights a sum, divides the sum instead of each weight.

That takes fewer divisions, and it is the form that the GPU's rules can compute in one pass. With `e
= exp(s - max(s))`:

    sum(e[i, k] / total[i] * v[k, j])       sum(e[i, k] * v[k, j]) / total[i]

The pass leaves a softmax alone if anything else reads its weights, or if no maximum is subtracted.
"""

from dataclasses import replace

from tensorsched.graph.ir import Editor, Graph
from tensorsched.graph.structure import array_of, as_defined, factors_of, is_sum
from tensorsched.ir import make
from tensorsched.ir.expr import Expr, Read, is_op
from tensorsched.ir.walk import reads_in, substitute
from tensorsched.language.definition import Definition


def divide_late(graph: Graph) -> Graph:
    editor = Editor(graph)
    for old in graph.definitions:
        stage = editor.current(old)
        for before, read in zip(factors_of(old) or (), factors_of(stage) or (), strict=True):
            if graph.uses[array_of(before)] == 1 and (late := _divided_late(stage, read)):
                editor.replace(old, late.outputs)
                break
    return editor.finish()


def _divided_late(stage: Definition, weight: Read) -> Definition | None:
    assert stage.reduction is not None
    quotient, (term,), (total,) = as_defined(weight), stage.reduction.terms, stage.reduction.state
    if not is_op(quotient, "div") or term.args.count(weight) > 1:
        return None
    exponential, divisor = quotient.args
    if not sums_exponentials(divisor, exponential) or not divisor.vars <= set(stage.axes):
        return None
    terms = (make.op("mul", *(exponential if each is weight else each for each in term.args)),)
    results = substitute(stage.results, {total: make.op("div", total, divisor)})
    reduction = replace(stage.reduction, terms=terms)
    return replace(stage, results=results, kind=reduction).with_new_outputs()


def sums_exponentials(divisor: Expr, exponential: Expr) -> bool:
    """Whether `divisor` is the sum of `exponential`, and that has a maximum subtracted.

    Such exponentials are at most 1. Any others could make the undivided sum overflow.
    """
    if not (isinstance(divisor, Read) and isinstance(exponential, Read)):
        return False
    source, formula = array_of(divisor).producer, as_defined(exponential)
    is_shifted = is_op(formula, "exp") and _subtracts_maximum(as_defined(formula.args[0]))
    return bool(is_shifted and source and is_sum(source) and source.inputs == (exponential.buffer,))


def _subtracts_maximum(exponent: Expr) -> bool:
    shifts = reads_in([as_defined(exponent.args[1])]) if is_op(exponent, "sub") else []
    stages = filter(None, (array_of(read).producer for read in shifts))
    return any(s.reduction and is_op(s.reduction.monoid.combined[0], "max") for s in stages)
