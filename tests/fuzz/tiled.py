"""Random products on tensor cores, each with a tiled schedule whose every choice is random.

Steps taken one by one seldom meet the preconditions of `wgmma`, of a bulk copy or of results that
stay in a warp. These schedules have the right outline, and any tiles, orders, layouts and depths.
"""

import math
from contextlib import suppress

import tensorsched as ts
from tensorsched.lowering.program import nest_for
from tensorsched.lowering.unroll import unrolled_size
from tensorsched.schedule.instruction_set import tensor_cores
from tensorsched.schedule.online import find_softmax
from tensorsched.schedule.products import product_in
from tensorsched.target import resolve_target
from tests.fuzz.dice import Dice
from tests.fuzz.values import Value

_SIZES = (64, 16, 32, 48, 64, 72, 80, 96, 100, 128, 128, 136, 192, 37)
_TYPES = {"float16": 6, "bfloat16": 3, "tf32": 1, "int8": 1, "uint8": 1}
_MOST_NODES, _TRIES = 30_000, 40


def program(script):
    """Gives whether the result is exact."""
    return script.dice.weighted({_product: 5, _attention: 4, _two_products: 1})(script)


def _sizes(dice, count):
    return [dice.pick(_SIZES) for _ in range(count)]


def _factor(script, axes, kind, bound=3):
    order = list(axes)
    if script.dice.chance(40):
        order[-2:] = order[:-3:-1]
    x = script.given([axes[name] for name in order], kind.replace("tf32", "float32"), bound, 10)
    element = f"{x.name}[{', '.join(order)}]"
    wide = "int32" if "int" in kind else "float32"
    return f"ts.tf32({element})" if kind == "tf32" else f"{element}.astype({wide!r})"


def _product(script):
    dice = script.dice
    kind, (rows, columns, terms) = dice.weighted(_TYPES), _sizes(dice, 3)
    batch = {"b": 2} if dice.chance(15) else {}
    inner = script.reduce_axes([terms * dice.pick((1, 1, 2, 3))])
    other = dice.pick(("int8", "uint8")) if "int" in kind else kind
    bound = 255 if "int" in kind else 4095 if kind == "tf32" else 3
    a = _factor(script, batch | {"i": rows} | inner, kind, bound)
    b = _factor(script, batch | inner | {"j": columns}, other, 3 if kind == "tf32" else bound)
    text = f"ts.sum({a} * {b}, axis=[{', '.join(inner)}])"
    if dice.chance(40):
        text = f"({text} + {script.given([columns], 'int8').name}[j]).astype({other!r})"
    script.compute(batch | {"i": rows, "j": columns}, Value(text.replace("'tf32'", "'f'"), "", 0))
    return True


def _two_products(script):
    dice = script.dice
    kind, (rows, middle, columns, terms) = dice.pick(("float16", "bfloat16")), _sizes(dice, 4)
    first, second = script.reduce_axes([terms]), script.reduce_axes([middle])
    a, b = (_factor(script, axes, kind, 1) for axes in ({"i": rows} | first, first | {"j": middle}))
    text = f"ts.maximum(ts.sum({a} * {b}, axis=[{', '.join(first)}]), -2).astype({kind!r})"
    hidden = script.compute({"i": rows, "j": middle}, Value(text, kind, 0))
    (k,), c = second, _factor(script, second | {"j": columns}, kind, 1)
    text = f"ts.sum({hidden.name}[i, {k}].astype('float32') * {c}, axis={k})"
    script.compute({"i": rows, "j": columns}, Value(text, "float32", 0))
    return True


def _attention(script):
    dice = script.dice
    queries, keys = _sizes(dice, 2)
    width, values = (dice.pick((64, 16, 32, 32, 48, 24)) for _ in "qv")
    dtype, batch = dice.pick(("float16", "bfloat16")), [2] * dice.chance(15)
    shapes = [(queries, width), (keys, width), (keys, values)]
    arguments = [script.given([*batch, *each], dtype, 3, constant=5).name for each in shapes]
    if dice.chance(25):
        mask = script.given((dice.pick((queries, 1)), keys), dice.pick(("bool", dtype)))
        arguments.append(f"attn_mask={mask.name}")
    arguments.append(f"is_causal={dice.chance(40)}, scale={dice.pick((0.0625, 0.0625, 0.3, 2.0))}")
    script.declare("ops.attention", ", ".join(arguments), 0)
    return False


def tiled_schedule(outputs, target, *, seed):
    """The first random schedule that the chip has room for and whose preconditions hold."""
    dice, chip = Dice.seeded(seed), resolve_target(target)
    for attempt in range(_TRIES):
        s = ts.Schedule(outputs)
        with suppress(ts.ScheduleError):
            wants_hopper = dice.chance(85 if chip.has("wgmma") else 3) and attempt < _TRIES // 2
            _Tiling(s, dice, wants_hopper).schedule()
            roots = {s._state.root_of(stage) for stage in s._state.plans}
            if all(unrolled_size(nest_for(s._state, x, chip)[1]) < _MOST_NODES for x in roots):
                return s
    raise AssertionError(f"none of {_TRIES} schedules was accepted")


class _Tiling:
    def __init__(self, s, dice, on_hopper):
        self.s, self.dice, self.on_hopper = s, dice, on_hopper

    def schedule(self):
        s, dice = self.s, self.dice
        for stage in s.stages:
            if stage.name.endswith((".products", ".reciprocal", ".weighted", ".shift")):
                stage.inline()
        weights = [stage for stage in s.stages if find_softmax(s._state, stage._number)]
        for stage in weights:
            stage.online_softmax()
        *earlier, root = s.stages
        if not earlier and dice.chance(20):
            parts, _ = root.split(root.reduce_axes[0], dice.pick((32, 64, 48, 80)))
            partial = s[s.rfactor(root, [parts])]
            self.spread(root, 64, [])
            root = partial
        self.instruction = self.instruction_for(root)
        rows_of_warp = self.instruction.rows * dice.pick((1, 1, 2))
        *batch, i, j = root.axes
        width = dice.pick((64, 16, 32, 128, 24, 48))
        io, jo, i, j = root.tile(i, j, rows_of_warp * dice.pick((1, 2, 2, 3)), width)
        # The loop over tiles of columns may stay a loop, so that the pipeline starts again.
        at = jo if dice.chance(20) else None
        blocks = root.fuse(*batch, io, *[jo] * (at is None))
        root.bind(blocks, "blockIdx.x")
        at, stage = at or blocks, root
        if dice.chance(45):
            stage = s[s.cache_write(root, scope="shared")]
            stage.compute_at(root, at)
            self.lay_out(stage, 50)
            self.spread(root, 128, [i, j])
            i, j = stage.axes[-2:]
        warp_rows, i = stage.split(i, rows_of_warp)
        warp_columns, j = stage.split(j, dice.pick((width, width, 16, 32, 64)))
        step, k = stage.split(
            stage.reduce_axes[0], self.instruction.group * dice.pick((2, 1, 4, 3))
        )
        self.tensorize(stage, [warp_rows, warp_columns, step], i, j, k)
        stage.bind(warp_rows, "threadIdx.y")
        stage.bind(warp_columns, "threadIdx.x")
        if dice.chance(8):
            stage.unroll(step)
        readers = [stage]
        for first in earlier:
            first.store_in("warp" if dice.chance(85) else "shared")
            first.compute_at(stage, step)
            self.tensorize(first, [], *first.axes[-2:], first.reduce_axes[0])
            readers.append(first)
        for reader in readers:
            for tensor in reader.inputs:
                is_given = tensor._array not in s._state.producers
                if is_given and tensor.ndim > 1 and dice.chance(92):
                    self.stage(tensor, reader, *(root, at) if dice.chance(20) else (stage, step))

    def instruction_for(self, stage):
        fitting = [x for x in tensor_cores().values() if product_in(stage._plan.definition, x)]
        return fitting[-1 if self.on_hopper else 0]

    def tensorize(self, stage, outer, i, j, k):
        dice, instruction = self.dice, self.instruction
        is_odd = dice.chance(5)
        sizes = instruction.rows - 3 * is_odd, instruction.lanes, instruction.group
        if instruction.lanes > 8:
            sizes = sizes[0], dice.pick((256, 256, 64, 32)), sizes[2]
        (io, i), (jo, j), (ko, k) = map(stage.split, (i, j, k), sizes)
        tiles = dice.shuffled([ko, io, jo])
        stage.reorder(*outer, *tiles, i, j, k)
        for loop in tiles:
            if not dice.chance(15 if loop == ko else 3):
                stage.unroll(loop)
        stage.tensorize(i, instruction)

    def stage(self, tensor, reader, host, at):
        dice = self.dice
        copy = self.s[self.s.cache_read(tensor, scope="shared", readers=[reader])]
        copy.compute_at(host, at)
        self.lay_out(copy, 95 if self.on_hopper else 55)
        self.spread(copy, dice.pick((128, 32, 64, 256)), copy.axes)
        if dice.chance(75):
            with suppress(ts.ScheduleError):
                copy.pipeline(dice.pick((3, 2, 2, 4, 5, 1)))
        if dice.chance(50):
            with suppress(ts.ScheduleError):
                copy.bulk_copy()

    def lay_out(self, stage, percent_swizzled):
        if self.dice.chance(percent_swizzled):
            stage.swizzle()
        if self.dice.chance(30 if percent_swizzled < 90 else 3):
            stage.pad_rows(self.dice.pick((8, 8, 4, 16, 1)))

    def spread(self, stage, threads, axes):
        """Shares loops among threads. With no `axes`, all of a root stage goes to blocks too."""
        *outer, last = axes or stage.axes
        runs, lanes = stage.split(last, math.gcd(last.extent, self.dice.pick((8, 8, 16, 4, 1))))
        turns, thread = stage.split(stage.fuse(*outer, runs), threads)
        stage.bind(thread, "threadIdx.x")
        if not axes:
            stage.bind(turns, "blockIdx.x")
        elif turns.extent <= 4:
            stage.unroll(turns)
        stage.vectorize(lanes)
