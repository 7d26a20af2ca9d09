"""Rules that derive a space of schedules, and a good default in it, from a computation."""

from collections.abc import Callable, Sequence

from tensorsched.language.tensor import Tensor
from tensorsched.schedule import Schedule
from tensorsched.sketch.context import Context
from tensorsched.sketch.cpu import cpu_rules
from tensorsched.sketch.knobs import Knob, Knobs, Option, asked
from tensorsched.sketch.sizes import sized_rules
from tensorsched.target import Target

__all__ = ["Knob", "Knobs", "Option", "Sketch", "derive"]

Sketch = Callable[[Schedule, Knobs], None]


def derive(
    outputs: Tensor | Sequence[Tensor],
    target: Target,
    choose: Callable[[Knob], Option] | None = None,
    sketch: Sketch | None = None,
) -> tuple[Schedule, list[Knob]]:
    """A schedule from `sketch` or else the built-in rules, and the knobs that led to it."""
    schedule, knobs = Schedule(outputs), Knobs(choose)
    if sketch:
        sketch(schedule, knobs)
    elif target.gpu:
        from tensorsched.sketch.gpu import gpu_rules

        gpu_rules(Context(schedule, knobs, target))
    elif schedule._state.sizes:
        sized_rules(schedule, knobs, target)
    else:
        cpu_rules(Context(schedule, knobs, target))
    return schedule, asked(knobs)
