"""A schedule as the Python statements that make it."""

import keyword
import re
from collections.abc import Mapping
from typing import Any

from tensorsched.language.definition import Array
from tensorsched.schedule.layout import Digit
from tensorsched.schedule.plan import Loop
from tensorsched.schedule.schedule import Schedule
from tensorsched.schedule.state import State
from tensorsched.schedule.trace import decode_step, replay_step


def as_python(schedule: Schedule, names: Mapping[Array, str]) -> str:
    """Statements on a plain schedule `s`, given the variables that hold the declared tensors."""
    script = _Script(State(list(schedule._state.outputs)), names)
    for step in schedule.trace:
        script.add(step)
    return "\n".join(script.lines)


class _Script:
    def __init__(self, state: State, names: Mapping[Array, str]) -> None:
        self.lines: list[str] = []
        self._state = state
        self._names: dict[Array | Loop, str] = {**names}  # type: ignore[dict-item]
        self._taken = {"s", "ts", "np", "_", *names.values()}

    def add(self, step: list[Any]) -> None:
        primitive, arguments = decode_step(self._state, step)
        call = self._call(primitive, arguments)
        result = replay_step(self._state, step)
        made: tuple[Array | Loop, ...] = (result,) if isinstance(result, Loop) else result or ()
        if isinstance(result, int):
            made = self._state.plans[result].definition.outputs
        assigned = ", ".join(self._fresh(each) for each in made)
        self.lines.append(f"{assigned} = {call}" if made else call)

    def _call(self, primitive: str, arguments: list[Any]) -> str:
        first, rest = arguments[0], arguments[1:]
        if primitive == "cache_read":
            scope, digits, readers = rest
            layout = _layout(digits, len(first.shape))
            listed = ", ".join(self._stage(reader) for reader in readers)
            options = f"scope={scope!r}, layout={layout}" + f", readers=[{listed}]" * bool(readers)
            return f"s.cache_read({self._names[first]}, {options})"
        if primitive == "cache_write":
            return f"s.cache_write({self._key(first)}, scope={rest[0]!r})"
        if primitive == "rfactor":
            return f"s.rfactor({self._key(first.stage)}, {self._loop(first)})"
        if primitive == "prefetch":
            given = f"{self._names[first]}, {self._loop(rest[0])}, {rest[1]}"
            return f"{self._stage(rest[0].stage)}.prefetch({given})"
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

    def _key(self, stage: int) -> str:
        definition = self._state.plans[stage].definition
        return self._names.get(definition.outputs[0]) or repr(definition.name)

    def _stage(self, stage: int) -> str:
        return f"s[{self._key(stage)}]"

    def _loop(self, loop: Loop) -> str:
        """An axis gets its variable when it is first used, along with its siblings."""
        if loop not in self._names:
            plan = self._state.plans[loop.stage]
            attribute = "reduce_axes" if loop.is_reduction else "axes"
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


def _layout(digits: list[Digit], rank: int) -> str:
    parts = [
        f"i{axis}" + f" // {divisor}" * (divisor > 1) + f" % {modulus}" * (modulus > 0)
        for axis, divisor, modulus in digits
    ]
    indices = ", ".join(f"i{axis}" for axis in range(rank))
    return f"lambda {indices}: ({', '.join(parts)}{',' * (len(parts) == 1)})"
