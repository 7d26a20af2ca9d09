"""Random sequences of scheduling steps: mostly plausible ones, consumers first, then any at all."""

import math

import tensorsched as ts
from tensorsched.ir.expr import is_op
from tensorsched.ir.extents import evaluated, is_fixed, most
from tensorsched.ir.operators import MATH_FUNCTIONS
from tensorsched.ir.walk import postorder
from tensorsched.language.sizes import extent_of
from tensorsched.lowering.vectors import lanes_for
from tensorsched.schedule.custom_instruction import operands_in, runs_on
from tensorsched.schedule.instruction_set import built_in
from tensorsched.schedule.operands import STORED_TYPES, find_part
from tensorsched.schedule.regions import infer
from tests.fuzz.check import PAIRS
from tests.fuzz.script import LineFailed

FACTORS = (2, 4, 8, 3, 1, 4, 5, 7, 8, 16, 16, 20, 32)
# Recomputing and unrolling multiply, so a case could take for ever to run or to compile.
MOST_WORK = 30_000_000
MOST_CODE = {250: 9, 1_200: 1}  # beyond what plain loops need, by the share of cases
_NODES_A_FUNCTION = 25
SINK = "t.reorder(*(each for each in t.loops if each not in both), *both)"
PRIMITIVES = (
    *("split", "tile", "fuse", "reorder", "vectorize", "unroll", "parallel", "tensorize"),
    *("prefetch", "stream", "inline", "compute_at", "store_at", "compute_root"),
    *("cache_read", "cache_operand", "cache_write", "rfactor", "expand"),
)
_MULTIPLYING = ("inline", "compute_at", "compute_root", "unroll", "vectorize", "tensorize")
_MULTIPLYING += ("expand",)


class TooCostly(Exception):
    pass


class Steps:
    """Each primitive's method writes one call on stage `t`, or None if it has nothing to act on."""

    primitives = PRIMITIVES
    scopes = ("local", "global")

    def __init__(self, script, target, tried):
        self.script, self.dice, self.target = script, script.dice, target
        self.most_code = self.dice.weighted(MOST_CODE)
        self.tried = tried  # (primitive, whether it was accepted)
        self.wild = False
        script.run("s = ts.Schedule(outputs)")
        self.s = script.names["s"]
        self.plain_code = _cost(self.s._state, target)[1]

    def schedule(self):
        """With sizes, a part of the steps may go to a version of the schedule."""
        whole, sizes = self.s, self.s._state.sizes
        for _ in range(self.dice.pick((0, 0, 1, 2)) if sizes else 0):
            size = self.dice.pick(sizes).name
            condition = self.dice.pick(("{} == 1", "{} <= 8", "{} > 16", "({0} > 1) & ({0} < 9)"))
            self.script.run(f"whole, s = s, s.specialize({condition.format(size)})")
            self.s = self.script.names["s"]
            self._all_stages()
            self.script.run("s = whole")
            self.s, self.wild = whole, False
        self._all_stages()

    def _all_stages(self):
        dice, done = self.dice, set()
        while waiting := [stage for stage in self.s.stages if stage not in done]:
            done.add(waiting[-1])
            self._plausible(waiting[-1], len(done))
        self.wild = True
        for _ in range(dice.between(1, 5) if dice.chance(22) else 0):
            self.take(dice.pick(self.primitives), dice.pick(self.s.stages))

    def _odds(self, growing):
        dice = self.dice
        return [
            *[("inline", 20), ("cache_write", 10 * growing), ("cache_read", 14 * growing)],
            *[("cache_operand", 30 * growing)] * 2,
            *[("compute_at", 70), ("store_at", 60), ("tensorize", 50), ("registers", 15)],
            ("tile", 15),
            *[(dice.pick(("split", "split", "fuse", "reorder")), 55) for _ in range(3)],
            *[("rfactor", 15 * growing), ("reorder", 30), ("vectorize", 60), ("unroll", 30)],
            *[("unroll", 15), ("parallel", 25), ("prefetch", 4), ("stream", 8)],
        ]

    def _plausible(self, stage, count):
        for primitive, percent in self._odds(growing=count < 6):
            if not self.dice.chance(percent) or stage not in self.s.stages:
                continue
            if primitive == "registers":
                self._tile_of_registers(stage)
            else:
                self.take(primitive, stage)

    def _tile_of_registers(self, stage):
        """Unrolled rows of vectors, innermost, which steps taken at random seldom arrive at."""
        dice, places = self.dice, self._loops(stage, _is_free)
        if len(places) < 2 or stage._plan.vector_loop:
            return
        x, y = dice.shuffled(places)[:2]
        rows, lanes = dice.pick((4, 2, 3, 4, 6, 8, 16)), dice.pick((8, 4, 8, 12, 16, 16))
        steps = {
            "tile": f"both = t.tile(t.loops[{x}], t.loops[{y}], {rows}, {lanes})[2:]; {SINK}",
            "vectorize": "t.vectorize(t.loops[-1])",
            "unroll": "t.unroll(t.loops[-2])",
        }
        for primitive, call in steps.items():
            self.take(primitive, stage, call)

    def take(self, primitive, stage, call=None):
        call = call or getattr(self, primitive)(stage)
        if call is None:
            return
        try:
            with self.s._state.all_or_nothing():
                accepted = self._is_accepted(f"t = s[{stage.name!r}]; {call}")
                self._refuse_if_costly(primitive)
            self.tried.append((primitive, accepted))
        except TooCostly:
            self.script.lines.pop()

    def _is_accepted(self, line):
        try:
            self.script.run(line)
        except LineFailed as failure:
            if not isinstance(failure.__cause__, ts.ScheduleError):
                raise
            self.script.lines[-1] = f"with suppress(ts.ScheduleError): {line}"
            return False
        return True

    def _refuse_if_costly(self, primitive):
        if primitive not in _MULTIPLYING:
            return
        work, code = _cost(self.s._state, self.target)
        if work > MOST_WORK or code > self.plain_code + self.most_code:
            raise TooCostly

    def _loops(self, stage, fits=lambda loop: True):
        """The places of the unmarked loops that fit; in a wild step, of all."""
        plan = stage._plan
        taken = {*plan.kinds, *(each.loop for each in plan.lookaheads)}
        loops = enumerate(stage.loops)
        return [n for n, loop in loops if self.wild or (loop._loop not in taken and fits(loop))]

    def _on_loop(self, stage, call, fits=lambda loop: True, favourite=None):
        places = self._loops(stage, fits)
        if not places:
            return None
        usual = favourite is not None and self.dice.chance(65)
        return call.format(f"t.loops[{places[favourite] if usual else self.dice.pick(places)}]")

    def _is_new(self, name):
        return name not in self.s._state.stage_names

    def _may_move(self, stage):
        state, number = self.s._state, stage._number
        return self.wild or not (state.is_output(number) or state.is_written_in_place(number))

    def split(self, stage):
        size = f"{'parts=' * self.dice.chance(20)}{self.dice.pick(FACTORS)}"
        return self._on_loop(stage, f"t.split({{}}, {size})")

    def tile(self, stage):
        places = self._loops(stage)
        if len(places) < 2:
            return None
        x, y = (f"t.loops[{n}]" for n in self.dice.shuffled(places)[:2])
        return f"t.tile({x}, {y}, {self.dice.pick(FACTORS)}, {self.dice.pick(FACTORS)})"

    def fuse(self, stage):
        places, kinds = self._loops(stage), [loop.is_reduction for loop in stage.loops]
        firsts = [n for n in places if n + 1 in places and (self.wild or kinds[n] == kinds[n + 1])]
        if not firsts:
            return None
        first = self.dice.pick(firsts)
        return f"t.fuse(*t.loops[{first}:{first + 2 + self.dice.chance(10)}])"

    def reorder(self, stage):
        places = self._loops(stage)
        order = self.dice.shuffled(places)[::-1]
        return f"t.reorder(*(t.loops[n] for n in {order}))" if len(order) > 1 else None

    def vectorize(self, stage):
        if stage._plan.vector_loop and not self.wild:
            return None
        return self._on_loop(stage, "t.vectorize({})", _is_free, favourite=-1)

    def unroll(self, stage):
        return self._on_loop(
            stage, "t.unroll({})", lambda loop: most(extent_of(loop.extent)) < 9, favourite=-1
        )

    def parallel(self, stage):
        return self._on_loop(
            stage, "t.parallel({})", lambda loop: _is_free(loop) and not loop.is_reduction, 0
        )

    def tensorize(self, stage):
        """Mostly with an instruction that fits, after the steps that make room for it."""
        dice, known = self.dice, {**built_in(), PAIRS.name: PAIRS}
        fitting = [x for x in known.values() if operands_in(stage._plan.definition, x)]
        if not fitting or (self.wild and dice.chance(50)):
            call = f"t.tensorize({{}}, {dice.pick(list(known))!r})"
            return self._on_loop(stage, call, favourite=-1) if self.wild else None
        results = self._loops(stage, lambda loop: not loop.is_reduction)
        terms = self._loops(stage, lambda loop: loop.is_reduction)
        if not results or not terms:
            return None
        # One that the target lacks is replaced by plain code.
        usable = [x for x in fitting if runs_on(x, self.target)]
        chosen = dice.pick(usable if usable and dice.chance(85) else fitting)
        lanes = dice.between(1, chosen.lanes) if dice.chance(20) else chosen.lanes
        return (
            f"x, k = t.loops[{dice.pick(results)}], t.loops[{dice.pick(terms)}]; "
            f"both = t.split(x, {lanes})[1], t.split(k, {chosen.group})[1]; "
            f"{SINK}; t.tensorize(both[0], {chosen.name!r})"
        )

    def prefetch(self, stage):
        if not stage.inputs:
            return None
        tensor, distance = self.dice.below(len(stage.inputs)), self.dice.between(1, 9)
        return self._on_loop(stage, f"t.prefetch(t.inputs[{tensor}], {{}}, {distance})")

    def stream(self, stage):
        return "t.stream()"

    def inline(self, stage):
        definition = stage._plan.definition
        hard = definition.scan_var or (definition.reduction and self.dice.chance(50))
        return "t.inline()" if self.wild or (self._may_move(stage) and not hard) else None

    def expand(self, stage):
        definition = stage._plan.definition
        extents = [axis.extent for axis in definition.reduce_axes]
        is_short = all(isinstance(x, int) for x in extents) and math.prod(extents) <= 40
        return "t.expand()" if is_short and (self.wild or definition.reduction) else None

    def compute_at(self, stage):
        state = self.s._state
        if self.wild:
            return self._at("compute_at", self.dice.pick(self.s.stages)._plan.loops)
        if not self._may_move(stage):
            return None
        nests = [
            [*state.enclosing(n), *state.plans[n].order] for n in state.consumers(stage._number)
        ]
        shared = [loop for loop in nests[0] if all(loop in nest for nest in nests)]
        return self._at(
            "compute_at", [x for x in shared if x is not state.plans[x.stage].vector_loop]
        )

    def store_at(self, stage):
        state = self.s._state
        around = state.enclosing(stage._number)
        threaded = [n for n, x in enumerate(around) if state.plans[x.stage].kind(x) == "parallel"]
        return self._at("store_at", around if self.wild else around[max([0, *threaded]) : -1])

    def _at(self, primitive, loops):
        if not loops:
            return None
        loop = self.dice.pick(loops)
        host = self.s._state.plans[loop.stage]
        return f"u = s[{host.name!r}]; t.{primitive}(u, u.loops[{host.loops.index(loop)}])"

    def compute_root(self, stage):
        return "t.compute_root()"

    def cache_read(self, stage):
        dice = self.dice
        if not stage.inputs:
            return None
        number, scope = dice.below(len(stage.inputs)), dice.pick(self.scopes)
        tensor = stage.inputs[number]
        if not self._is_new(f"{tensor.name}.{scope}"):
            return None
        call = f"s.cache_read(t.inputs[{number}], scope={scope!r}"
        if tensor.ndim and dice.chance(60):
            axes, n = [f"i{n}" for n in range(tensor.ndim)], dice.pick(FACTORS)
            cut, *digits = dice.shuffled(axes)
            digits += [f"{cut} // {n}", f"{cut} % {n}"] if dice.chance(70) else [cut]
            call += f", layout=lambda {', '.join(axes)}: ({', '.join(dice.shuffled(digits))})"
        if (stage.axes or stage.reduce_axes) and dice.chance(15):
            at = dice.below(len(stage.axes) + len(stage.reduce_axes))
            return f"{call}, readers=[(*t.axes, *t.reduce_axes)[{at}]])"
        return f"{call}, readers=[t])" if dice.chance(70) else f"{call})"

    def cache_operand(self, stage):
        dice, definition = self.dice, stage._plan.definition
        if not stage.inputs or not (self.wild or definition.reduction):
            return None
        numbers = dice.shuffled(range(len(stage.inputs)))[: dice.pick((1, 1, 2))]
        arrays = [stage.inputs[n]._array for n in numbers]
        types = dice.shuffled([None, "uint4", "uint4", "int8", "uint8", "int16", "float16"])
        parts = ((x, find_part(definition, arrays, STORED_TYPES.get(x))) for x in types)
        dtype, part = next(((x, part) for x, part in parts if part), (types[0], None))
        call = f"s.cache_operand(t, [t.inputs[n] for n in {numbers}], dtype={dtype!r}"
        if part is None or not part.axes:
            return f"{call})" if self.wild else None
        if not self._is_new(part.array.name) or not self._is_new(f"{stage.name}.excess"):
            return None
        axes, n = [f"i{n}" for n in range(len(part.axes))], dice.pick(FACTORS)
        cut, *digits = dice.shuffled(axes)
        word = dice.pick((2, 4, 8)) if dtype == "uint4" else 1
        digits = dice.shuffled([*digits, f"{cut} // {n * word}", f"{cut} % {n}"])
        digits += [f"{cut} // {n} % {word}"] * (word > 1)
        return f"{call}, layout=lambda {', '.join(axes)}: ({', '.join(digits)}))"

    def cache_write(self, stage):
        return "s.cache_write(t)" if self._is_new(f"{stage.name}.local") else None

    def rfactor(self, stage):
        if not self._is_new(f"{stage.name}.partial"):
            return None
        update = stage._plan.definition.update
        combines = bool(update and update.monoid)
        call = "s.rfactor(t, [{}])" if self.dice.chance(30) else "s.rfactor(t, {})"
        return self._on_loop(stage, call, lambda loop: combines or loop.is_reduction)


def _is_free(axis):
    return axis._loop not in axis._state.plans[axis._loop.stage].sequential


def _cost(state, target):
    """About how many operations run, and how many are written out."""
    work = code = 0
    for root in {state.root_of(stage) for stage in state.plans}:
        geometries = infer(state, root)
        for stage, geometry in geometries.items():
            loops = [*state.enclosing(stage), *geometry.plan.loops]
            sizes = [(state.plans[x.stage].kind(x), geometries[x.stage].extents[x]) for x in loops]
            found = postorder(geometry.plan.definition.expressions)
            nodes = sum(_NODES_A_FUNCTION if is_op(x, *MATH_FUNCTIONS) else 1 for x in found)
            work += nodes * math.prod(_at_most(size) for _, size in sizes)
            sizes = [(kind, most(n)) for kind, n in sizes]
            lanes = lanes_for(geometry.plan.definition, target)
            vectors = [-(-n // lanes) for kind, n in sizes if kind == "vectorized"]
            copies = [n for kind, n in sizes if kind == "unrolled"]
            code += nodes * math.prod(copies + [n if n <= 16 else 4 for n in vectors])
    return work, code


def _at_most(extent):
    """At the largest sizes that a case is called with. Data gives no longer range than this."""
    if is_fixed(extent):
        return extent if extent < 2**30 else max(extent * 50 >> 40, 1)
    return evaluated(extent, dict.fromkeys(extent.sizes, 41))
