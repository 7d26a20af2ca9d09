"""Judges a compiled function's results against eager PyTorch's.

An element is right if it is eager's, to within the default tolerance of `assert_close`. Sums that
cancel miss that in any order but eager's own, so a float may instead be close to the result in
float64. It is then allowed a few times the error that eager has there, and a few times the change
that rounding the inputs once more would make.
"""

import copy

import torch
from torch.testing._comparison import default_tolerances
from torch.utils import _pytree as pytree

MARGIN = 4
# The inputs are nudged so often, by a relative step that is tiny but far above float64's rounding.
NUDGES, STEP = 8, 2.0**-36


def is_float(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def in_float64(function, arguments, step=0.0):
    """The results, with each float of the inputs first moved up or down by a relative step."""

    def widened(value):
        if isinstance(value, torch.dtype) and value.is_floating_point:
            return torch.float64
        if not is_float(value):
            return copy.deepcopy(value)
        return value.double() * (1 + step * torch.randn(value.shape, dtype=torch.float64).sign())

    return pytree.tree_leaves(function(*pytree.tree_map(widened, arguments)))


def sensitivity(function, arguments, position, exact):
    """How far each element moves for a relative change of the inputs. A jump counts as nothing."""
    nudged = [in_float64(function, arguments, STEP)[position] for _ in range(NUDGES)]
    moves = (torch.stack(nudged) - exact).abs().nan_to_num(0, 0, 0)
    return moves.where(moves < STEP**0.5 * (1 + exact.abs()), 0).amax(0) / STEP


def differing(function, arguments, position, found, wanted):
    """The mask of the wrong elements of one result."""
    if not is_float(wanted):
        return found != wanted
    relative, absolute = default_tolerances(wanted.dtype)
    rounding = torch.finfo(wanted.dtype).eps
    found, wanted = found.double(), wanted.double()
    wrong = ~torch.isclose(found, wanted, relative, absolute, equal_nan=True)
    if not wrong.any():
        return wrong
    try:
        exact = in_float64(function, arguments)[position].double()
    except RuntimeError:  # Not every sample is valid in float64.
        return wrong
    own_error = (wanted - exact).abs().nan_to_num(0, 0, 0)
    slack = MARGIN * (own_error + rounding * sensitivity(function, arguments, position, exact))
    is_near = (found - exact).abs() <= absolute + relative * exact.abs() + slack
    return wrong & ~(is_near & exact.isfinite())


def mistake(function, arguments, found, wanted, *, has_values=True):
    """What is wrong with `found`, or None. Both it and `wanted` are `function(*arguments)`."""
    found, wanted = pytree.tree_leaves(found), pytree.tree_leaves(wanted)
    if len(found) != len(wanted):
        return f"{len(found)} results for {len(wanted)}"
    for position, (ours, theirs) in enumerate(zip(found, wanted, strict=True)):
        if not isinstance(theirs, torch.Tensor):
            if ours != theirs:
                return f"result {position} is {ours}, not {theirs}"
        elif (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
            kinds = [f"{each.dtype}{list(each.shape)}" for each in (ours, theirs)]
            return f"result {position} is {kinds[0]}, not {kinds[1]}"
        elif has_values and (wrong := differing(function, arguments, position, ours, theirs)).any():
            first = [each[wrong][:3].tolist() for each in (ours, theirs)]
            count = f"{int(wrong.sum())} of {wrong.numel()} elements"
            return f"result {position} differs in {count}: {first[0]}, not {first[1]}"
    return None
