"""What a jitted function shares with the Python around it: containers, statics and captures."""

import collections
import copy
import dataclasses
import decimal
import enum
import functools
import random
import threading
import types
import warnings
import weakref
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal, assert_equal

import tensorsched as ts

pytestmark = pytest.mark.filterwarnings("error")
X = np.arange(3, dtype="float32")


def descend(state, g):
    state["w"] = state["w"] - g
    state["step"] += 1


def nested(state, g):
    state["layers"][1]["b"] = state["layers"][1]["b"] * g
    state["pair"][0].append(state["w"].sum())
    return state["step"]


def restructure(state, g):
    state["old"] = state.pop("w")
    state["w"] = {"mean": g.mean(), "flag": True, "n": 7, "none": None}["mean"] + state["old"]
    state.update(flag=False, count=7, extra=[g * 2, None])
    state["layers"].reverse()


def in_place_and_rebound(state, g):
    state["w"] += g
    state["step"] = state["step"] * 2 + 1
    return state


@pytest.mark.parametrize("function", [descend, nested, restructure, in_place_and_rebound])
@pytest.mark.parametrize("kind", [dict, collections.OrderedDict])
def test_containers_change_as_in_plain_python(function, kind):
    ours = kind(w=X + 1, step=0, layers=[{"b": X + 2}, {"b": X + 3}], pair=([], 1.5))
    theirs, jitted = copy.deepcopy(ours), ts.jit(function)
    for _ in range(3):
        assert_equal(jitted(ours, g=X), function(theirs, g=X))
        assert repr(ours) == repr(theirs)


def test_objects_keep_their_identity():
    def f(state, buffers):
        buffers[0], buffers[1] = buffers[1], buffers[0]
        state["a"] = state["b"] = state["a"] + 1
        return state, state["a"]

    first, second, old, kept = X + 1, X + 2, X + 3, []
    state, buffers = {"a": old, "b": old, "kept": kept}, [first, second]
    returned, new = ts.jit(f)(state, buffers)
    assert returned is state and state["a"] is state["b"] is new and state["kept"] is kept
    assert buffers[0] is second and buffers[1] is first
    assert_array_equal([old, new], [X + 3, X + 4])


def test_a_failed_call_changes_nothing():
    def f(state, at):
        state["picked"] = state["w"][at]
        state["w"] += 1

    state = {"w": X.copy()}
    with pytest.raises(IndexError):
        ts.jit(f)(state, np.array([9]))
    assert_equal(state, {"w": X})


def test_a_changed_container_may_stand_only_once():
    f, items = ts.jit(lambda a, b: a.append(b[0] + 1)), [X]
    with pytest.raises(ValueError, match="changes a list that stands twice"):
        f(items, items)
    assert len(items) == 1


def test_an_export_gives_what_is_left_in_containers(tmp_path):
    def returning(state, g):
        descend(state, g)
        return state

    for function in descend, returning:
        ts.jit(function).export(tmp_path / function.__name__, {"w": X, "step": 0}, X)
        found = ts.load(tmp_path / function.__name__)(X + 1, np.array(4), X)
        assert_equal(found, (np.ones(3), 5))


@dataclasses.dataclass(frozen=True)
class Options:
    scale: object


@dataclasses.dataclass(frozen=True, slots=True)
class Hidden:
    scale: object = dataclasses.field(compare=False)


class Custom:
    def __init__(self, scale):
        self.scale, self.itself = scale, self

    def __eq__(self, other):
        return self.scale == other.scale

    def __hash__(self):
        return hash(self.scale)


Named = collections.namedtuple("Named", "scale")
WRAPPERS = [
    (lambda v: v, lambda c: c),
    *((kind, lambda c: c.scale) for kind in (Options, Hidden, Custom, Named)),
    (lambda v: Options((Options(v),)), lambda c: c.scale[0].scale),
    (lambda v: frozenset([v]), lambda c: next(iter(c))),
]


@pytest.mark.parametrize(("wrap", "unwrap"), WRAPPERS)
def test_equal_statics_that_differ_compile_apart(wrap, unwrap):
    traces = []
    f = ts.jit(lambda x, c: traces.append(0) or x * unwrap(c), static="c")
    values = [2, 2.0, np.float32(2), 0.0, -0.0, np.float32(0.0), np.float32(-0.0), 1, True]
    x = np.int8([1, 100])
    for value in values * 2:
        assert repr(f(x, wrap(value))) == repr(x * value)
    assert len(traces) == len(values)


def test_a_static_nan_or_enum_is_traced_once():
    Mode, traces = enum.IntEnum("Mode", "a b"), []
    f = ts.jit(lambda x, c: traces.append(0) or x + float(c), static="c")
    for _ in range(2):
        assert np.isnan(f(X, float("nan"))).all()
        assert_array_equal([f(X, Mode.a), f(X, Mode.b)], [X + 1, X + 2])
    assert len(traces) == 3


def test_equal_keys_that_differ_compile_apart():
    f = ts.jit(lambda terms: {k: x * k for k, x in terms.items()})
    for key in 1, 1.0, True:
        assert repr(f({key: np.int8([3])})) == repr({key: np.int8([3]) * key})


GENERATOR, LEGACY, PYTHON = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)


def helper_noise():
    return GENERATOR.uniform(size=3)


@pytest.mark.parametrize(
    "noise",
    [
        lambda: np.random.normal(size=3),
        lambda: np.random.default_rng().random(3),
        lambda: LEGACY.rand(3) * 2,
        lambda: random.gauss(0, 1),
        lambda: PYTHON.random(),
        helper_noise,
        functools.partial(np.random.rand, 3),
        GENERATOR.random,
    ],
)
def test_random_numbers_are_never_frozen(noise):
    f = ts.jit(lambda x: x + noise())
    for _ in range(2):
        with pytest.raises(ts.ComputeError, match=r"draws random numbers.*as an argument"):
            f(X)


def test_a_toss_that_falls_alike_twice_is_still_noticed():
    with pytest.warns(RuntimeWarning, match="random numbers were drawn"):
        ts.jit(lambda x: x * 2 if GENERATOR.random() < 2 else x)(X)


def test_seeded_numbers_are_constants():
    def own(x):
        return x + np.random.default_rng(1).normal(size=3)

    def reseeded(x):
        np.random.seed(1)
        return x + np.random.normal(size=3)

    for function in own, reseeded:
        assert_array_equal(ts.jit(function)(X), function(X))


def test_another_thread_may_draw_meanwhile():
    other = threading.Thread(target=np.random.rand)

    def f(x):
        if not other.ident:
            other.start(), other.join()
        return x + 1

    assert_array_equal(ts.jit(f)(X), X + 1)


TABLE = np.ones(3)


def uses_table(x):
    return x.sum() * (TABLE * 2)


@pytest.mark.parametrize("in_place", [True, False])
def test_a_changed_global_gives_one_warning(monkeypatch, in_place):
    monkeypatch.setitem(globals(), "TABLE", np.ones(3))
    f = ts.jit(lambda x: uses_table(x) + 1)
    f(X), f(X[:2])
    if in_place:
        TABLE[1] = 5
    else:
        globals()["TABLE"] = TABLE + 1
    with pytest.warns(RuntimeWarning, match="TABLE changed since <lambda> was last traced") as seen:
        assert_array_equal(f(X[2:]), TABLE * 4 + 1)
    assert seen[0].filename == __file__
    f(np.ones(4, "float32"))


def test_changes_are_found_in_closures_containers_and_attributes():
    class Layer:
        def __init__(self):
            self.params, self.unused = {"w": [np.ones(2)]}, np.ones(2)

        @ts.jit(static="self")
        def __call__(self, x):
            return x.sum() * self.params["w"][0] * scale * config.gain

    scale, config, layer = 2.0, types.SimpleNamespace(gain=np.float32(1)), Layer()
    layer(X)
    other = Layer()
    other.params["w"][0] += 1
    layer.unused += 1
    other(X), layer(X[:2])
    scale, config.gain, layer.params["w"][0][0] = 3.0, np.float32(2), 7
    with pytest.warns(RuntimeWarning) as seen:
        assert_array_equal(layer(X[1:2]), [42, 6])
    assert all(x in str(seen[0].message) for x in ("scale", "config.gain", "self.params['w'][0]"))


def test_a_count_of_traces_is_no_change():
    count = 0

    def f(x):
        nonlocal count
        count += 1
        return x + 1

    jitted = ts.jit(f, dynamic=False)
    with warnings.catch_warnings(action="error"):
        jitted(X), jitted(X[:1]), jitted(X[:2])
    assert count == 3


def test_state_outside_the_arguments_is_refused_and_kept():
    state = {"total": np.zeros(3)}

    def add(x):
        state["total"] = state["total"] + x

    class Mean:
        value = None

        @ts.jit(static="self")
        def update(self, x):
            self.value = self.value * 0.9 + x

    (mean := Mean()).value = 1.0
    with pytest.raises(ts.ComputeError, match=r"stores a traced value in state\['total'\]"):
        ts.jit(add)(X)
    with pytest.raises(ts.ComputeError, match=r"stores a traced value in self\.value"):
        mean.update(X)
    assert type(state["total"]) is np.ndarray and mean.value == 1.0


def test_a_traced_value_left_outside_gives_a_warning():
    moments, holder = {}, types.SimpleNamespace(sum=None)

    def step(x):
        moments["w"] = 0.9 * moments.get("w", 0) + x
        holder.sum = x if holder.sum is None else holder.sum + x
        return x + 1

    with pytest.warns(RuntimeWarning, match="step writes to .*in no later call") as seen:
        ts.jit(step)(X)
    assert all(place in str(seen[0].message) for place in ("moments['w']", "holder.sum"))
    assert seen[0].filename == __file__


def test_a_step_count_that_the_result_uses_gives_a_warning():
    optimiser = types.SimpleNamespace(t=0)

    def step(x):
        optimiser.t += 1
        return x / (1 - 0.9**optimiser.t)

    with pytest.warns(RuntimeWarning, match=r"writes to optimiser\.t"):
        ts.jit(step)(X)


class Base:
    def __getitem__(self, key):
        return self.table[key]


class Settings(Base):
    def __init__(self):
        self.mode, self.bias, self.act, self.helper = "a", None, np.sin, lambda: 1
        self.terms, self.table = collections.deque([1.0]), [1.0]

    def __getitem__(self, key):
        return super().__getitem__(key)


@pytest.mark.parametrize(
    "change",
    [
        {"mode": "b"},
        {"bias": 5.0},
        {"act": np.exp},
        {"helper": lambda: 2},
        {"terms": collections.deque([1.0, 1.0])},
        {"table": [2.0]},
    ],
)
def test_changes_to_other_kinds_of_values_are_found(change):
    c = Settings()
    f = ts.jit(lambda x: c.act(x) + (c.mode == "a") + (c.bias or c.helper()) + sum(c.terms) + c[0])
    f(X)
    vars(c).update(change)
    with pytest.warns(RuntimeWarning, match=rf"c\.{next(iter(change))}\S* changed"):
        f(X[:2])


def test_closures_of_one_function_are_told_apart():
    def layer(w):
        return lambda x: x * w

    first, second = layer(np.ones(1)), layer(w := np.ones(1))
    f = ts.jit(lambda x: second(first(x)))
    f(X)
    w += 1
    with pytest.warns(RuntimeWarning, match="w changed"):
        f(X[:2])


def test_an_attribute_is_not_taken_for_a_global(monkeypatch):
    f = ts.jit(lambda x: x / x.size)
    for n in 2, 3:
        monkeypatch.setitem(globals(), "size", n)
        assert_array_equal(f(X[:n]), X[:n] / n)


def test_objects_that_raise_when_looked_at_are_passed_over():
    class Proxy:
        __slots__ = ("empty",)

        def __getattribute__(self, name):
            raise LookupError(name)

        def __call__(self):
            return 2

    unused = Proxy(), weakref.proxy(Base()), mock.Mock(spec=dict)
    assert_array_equal(ts.jit(lambda x: x * unused[0]())(X), X * 2)


def test_a_cache_inside_a_static_object_makes_no_other_program():
    traces, options = [], Custom(2)
    f = ts.jit(lambda x, c: traces.append(0) or x * c.scale, static="c")
    for options.calls in range(3):
        assert_array_equal(f(X, options), X * 2)
    options.scale = 3
    assert_array_equal(f(X, options), X * 3)
    assert len(traces) == 2


def test_statics_of_built_in_types_keep_their_sign():
    f = ts.jit(lambda x, c: x * float(c), static="c")
    signs = [np.signbit(f(X, decimal.Decimal(text))[1]) for text in ("0", "-0")]
    assert signs == [False, True]


def test_an_argument_that_is_changed_and_returned_is_the_callers_own():
    def f(state):
        state["w"] -= 1
        return state, state["w"], state["n"] > 1

    state = {"w": X.copy(), "n": 2}
    returned, w, is_done = ts.jit(f)(state)
    assert returned is state and w is state["w"] and is_done is True
    assert_array_equal(w, X - 1)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("rows", [384, 4097])
def test_flat_columns_are_standardised_to_zero(dtype, rows):
    def standardised(a):
        return (a - a.mean(0)) / (a.std(0, keepdims=True) + 1e-4)

    a = np.tile(np.array([3.3, 20.1, 1000.1], dtype), (rows, 1))
    assert not ts.jit(lambda a: standardised(standardised(a) + a))(a).any()
