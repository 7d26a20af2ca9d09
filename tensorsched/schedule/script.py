"""A schedule as the Python statements that make it."""

import keyword
import re
from collections.abc import Mapping
from typing import Any

from tensorsched.ir.expr import SizeVar
from tensorsched.language.definition import Array
from tensorsched.schedule.layout import Digit
from tensorsched.schedule.operands import AS_IT_IS, checked_part
from tensorsched.schedule.plan import Loop
from tensorsched.schedule.schedule import Schedule
from tensorsched.schedule.state import State
from tensorsched.schedule.trace import SPECIALIZE, decode_step, replay_step


def as_python(schedule: Schedule, names: Mapping[Array, str], sizes: Mapping[str, str] = {}) -> str:
    """Statements on a plain schedule `s`, given the variables that hold the declared tensors and,
    by their names, the sizes."""
    taken = {"s", "version", "ts", "np", "_", *names.values(), *sizes.values()}
    script = _Script("s", State(list(schedule._state.outputs)), names, taken)
    for step in schedule.trace:
        if step[0] != SPECIALIZE:
            script.add(step)
        elif script.add_version(step, sizes):
            break
    return "\n".join(script.lines)


class _Script:
    def __init__(
        self, handle: str, state: State, names: Mapping[Array, str], taken: set[str]
    ) -> None:
        self.lines: list[str] = []
        self._handle, self._state, self._taken = handle, state, taken
        self._names: dict[Array | Loop, str] = {**names}  # type: ignore[dict-item]

    def add_version(self, step: list[Any], sizes: Mapping[str, str]) -> bool:
        """Gives whether the version serves all sizes. Its steps are then the schedule's own.

        That, or a version that serves no size, comes from a record for other ranges.
        """
        _, ranges, steps = step
        limited = [(self._state.sizes[number], least, most) for number, least, most in ranges]
        if any(least > size.hi for size, least, _ in limited):
            return False
        tests = [test for size, *ends in limited for test in _tests(sizes[size.name], size, *ends)]
        script = self
        if tests:
            state = replay_step(self._state, [SPECIALIZE, ranges, []])
            tensors = {x: name for x, name in self._names.items() if isinstance(x, Array)}
            names = {state.resized_arrays.get(x, x): name for x, name in tensors.items()}
            script = _Script("version", state, names, {*self._taken})
        for each in steps:
            script.add(each)
        if tests:
            condition = " & ".join(f"({test})" for test in tests) if tests[1:] else tests[0]
            gap = [""] * (self.lines[-1:] != [""])
            self.lines += [*gap, f"version = s.specialize({condition})", *script.lines, ""]
        return not tests

    def add(self, step: list[Any]) -> None:
        primitive, arguments = decode_step(self._state, step)
        call = self._call(primitive, arguments)
        result = replay_step(self._state, step)
        made: tuple[Array | Loop, ...] = (result,) if isinstance(result, Loop) else result or ()
        if isinstance(result, int):
            made = self._state.plans[result].definition.outputs
        assigned = ", ".join(self._fresh(each) for each in made)
        assigned = f"({assigned},)" if isinstance(result, tuple) and len(made) == 1 else assigned
        self.lines.append(f"{assigned} = {call}" if made else call)

    def _call(self, primitive: str, arguments: list[Any]) -> str:
        first, rest = arguments[0], arguments[1:]
        if primitive == "cache_read":
            scope, digits, readers = rest
            layout = _layout(digits, len(first.shape))
            listed = ", ".join(
                self._loop(x) if isinstance(x, Loop) else self._stage(x) for x in readers
            )
            options = f"scope={scope!r}, layout={layout}" + f", readers=[{listed}]" * bool(readers)
            return f"{self._handle}.cache_read({self._tensor(first)}, {options})"
        if primitive == "cache_operand":
            tensors, dtype, digits = rest
            rank = len(checked_part(self._state.plans[first].definition, tensors, dtype).axes)
            listed = ", ".join(map(self._tensor, tensors))
            options = f"dtype={dtype!r}, " * (dtype != AS_IT_IS) + f"layout={_layout(digits, rank)}"
            return f"{self._handle}.cache_operand({self._key(first)}, [{listed}], {options})"
        if primitive == "cache_write":
            return f"{self._handle}.cache_write({self._key(first)}, scope={rest[0]!r})"
        if primitive == "rfactor" and isinstance(first, list):
            listed = ", ".join(map(self._loop, first))
            return f"{self._handle}.rfactor({self._key(first[0].stage)}, [{listed}])"
        if primitive == "rfactor":
            return f"{self._handle}.rfactor({self._key(first.stage)}, {self._loop(first)})"
        if primitive == "prefetch":
            given = f"{self._tensor(first)}, {self._loop(rest[0])}, {rest[1]}"
            return f"{self._stage(rest[0].stage)}.prefetch({given})"
        if primitive == "online_softmax_by_term":
            primitive = "online_softmax"
        if isinstance(first, int):
            at = [
                f"{self._stage(x.stage)}, {self._loop(x)}" if isinstance(x, Loop) else repr(x)
                for x in rest
            ]
            return f"{self._stage(first)}.{primitive}({''.join(at)})"
        loops = first if isinstance(first, list) else [first]
        parts = [self._loop(loop) for loop in loops]
        if primitive == "split_into":
            primitive, rest = "split", [f"parts={rest[0]}"]
        elif primitive == "tensorize":
            rest = [repr(rest[0].name)]
        elif primitive == "bind":
            rest = [repr(rest[0])]
        return f"{self._stage(loops[0].stage)}.{primitive}({', '.join(map(str, parts + rest))})"

    def _tensor(self, array: Array) -> str:
        """A step may make a second tensor, which has no variable."""
        return self._names.get(array) or f"{self._stage(self._state.producers[array])}.outputs[0]"

    def _key(self, stage: int) -> str:
        definition = self._state.plans[stage].definition
        return self._names.get(definition.outputs[0]) or repr(definition.name)

    def _stage(self, stage: int) -> str:
        return f"{self._handle}[{self._key(stage)}]"

    def _loop(self, loop: Loop) -> str:
        """An axis gets its variable when it is first used, along with its siblings."""
        if loop not in self._names:
            plan = self._state.plans[loop.stage]
            attribute = "reduce_axes" if loop.is_reduction else "axes"
            if loop not in getattr(plan, attribute):  # A version has inherited it.
                attribute = "loops"
            names = [
                self._names.get(each) or self._fresh(each) for each in getattr(plan, attribute)
            ]
            assigned = ", ".join(names) if len(names) > 1 else f"({names[0]},)"
            self.lines.append(f"{assigned} = {self._stage(loop.stage)}.{attribute}")
        return self._names[loop]

    def _fresh(self, thing: Array | Loop) -> str:
        base = re.sub(r"[^A-Za-z0-9_]+", "_", thing.name[:40])
        name = base = base if base.isidentifier() and not keyword.iskeyword(base) else f"x{base}"
        count = 1
        while name in self._taken:
            count += 1
            name = f"{base}_{count}"
        self._taken.add(name)
        self._names[thing] = name
        return name


def _tests(variable: str, size: SizeVar, least: int, most: int) -> list[str]:
    if least == most > 0:
        return [f"{variable} == {least}"]
    return [f"{variable} >= {least}"] * (least > 0) + [f"{variable} <= {most}"] * (most < size.hi)


def _layout(digits: list[Digit], rank: int) -> str:
    parts = [
        f"i{axis}" + f" // {divisor}" * (divisor > 1) + f" % {modulus}" * (modulus > 0)
        for axis, divisor, modulus in digits
    ]
    indices = ", ".join(f"i{axis}" for axis in range(rank))
    return f"lambda {indices}: ({', '.join(parts)}{',' * (len(parts) == 1)})"
