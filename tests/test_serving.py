"""Inside a long-lived process: threads, forks, memory and pickles."""

import copy
import gc
import multiprocessing
import os
import pickle
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tensorsched as ts
from tensorsched import limits, pickling
from tensorsched.ir.expr import Const, Op
from tensorsched.ir.types import FLOAT64
from tensorsched.language import snapshots
from tensorsched.runtime import weights

ROOT = Path(__file__).parents[1]
X = np.arange(6, dtype="float32").reshape(2, 3)


def run(*arguments, cache=None):
    settings = {"TENSORSCHED_CACHE_DIR": str(cache)} if cache else {}
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **settings}
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


def test_nothing_waits_for_an_unrelated_compilation(tmp_path):
    assert "32 first calls" in run("-m", "tests.serving", "--rounds", "1", cache=tmp_path)


def test_threads_get_one_node_for_one_expression():
    def build(_):
        return [Op("neg", FLOAT64, (Const(n + 0.125, FLOAT64),)) for n in range(3000)]

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(8) as pool:
            first, *others = pool.map(build, range(8))
    finally:
        sys.setswitchinterval(interval)
    assert all(each == first for each in others)


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def test_a_weight_is_held_once_and_freed_at_once(no_collector):
    weight = np.random.default_rng(7).standard_normal((200, 300), "float32") / 16
    before = {id(each) for held in (snapshots._held, weights._held) for each in held.values()}

    def held(pool):
        return [weakref.ref(each) for each in pool.values() if id(each) not in before]

    functions = [ts.jit(lambda x: np.tanh(x @ weight) + (x @ weight).sum()) for _ in range(2)]
    for rows in 40, 41, 64:
        x = np.ones((rows, 200), "float32")
        assert_allclose(*(each(x) for each in functions))
    copies, packed = held(snapshots._held), held(weights._held)
    assert len(copies) == 1 and 1 <= len(packed) <= 2  # one for each width of tile
    del functions
    assert all(each() is None for each in copies + packed)


def test_a_kernel_frees_its_constants_at_once(no_collector):
    table, x = ts.constant(np.arange(50_000.0)), ts.placeholder(50_000, "float64")
    kernel = ts.build([x], ts.compute(50_000, lambda i, table=table: x[i] + table[i]))
    data = weakref.ref(table._array.data)
    del table, kernel
    assert data() is None


def test_constants_that_only_look_alike_stay_apart():
    first = np.zeros(100_000, "float32")
    second = first.copy()
    second[1] = -0.0
    held = [ts.constant(each)._array.data for each in (first, second, second[::-1][::-1], first)]
    assert held[0] is held[3] and held[1] is held[2] and np.signbit(held[1][1])


def test_too_many_operators_are_refused_as_the_limit_is_passed(monkeypatch):
    monkeypatch.setattr(limits, "STAGES", 200)
    trips = []

    def chain(x):
        for n in range(100_000):
            trips.append(n)
            x = x + 1

    line = chain.__code__.co_firstlineno + 3
    with pytest.raises(ts.ComputeError, match=f"test_serving.py:{line}: .* 200 operators"):
        ts.jit(chain)(X)
    assert len(trips) == 201
    # Operators that are dropped do not count.
    assert_array_equal(ts.jit(lambda x: [(x + n).ndim for n in range(300)] and x + 1)(X), X + 1)


def kernels(folder):
    a, k = ts.placeholder((2, 3), name="a"), ts.reduce_axis(3)
    table = ts.constant(X.T)
    product = ts.compute((2, 2), lambda i, j: ts.sum(a[i, k] * table[k, j], k))
    schedule = ts.Schedule(product)
    schedule[product].unroll(schedule[product].axes[0])
    by_hand = ts.build([a], product, schedule=schedule)
    by_hand.export(folder)
    others = ts.build([a], [product], checked=True), ts.build([a], product, target="cuda-sim")
    return by_hand, *others, ts.load(folder)


@ts.jit(static="power")
def decorated(x, power=2, *, shift=1):
    return x**power + shift


def plain(x):
    return x * 2


class Scaler:
    def __init__(self):
        self.scale, self.jitted = 2.0, ts.jit(self.times)

    def times(self, x):
        return x * self.scale

    @ts.jit(static="self")
    def plus(self, x):
        return x + self.scale


@pytest.mark.parametrize(
    "copied", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_copies_and_pickles_work(tmp_path, copied):
    for each in *kernels(tmp_path), decorated, ts.jit(plain), Scaler().jitted, Scaler().plus:
        assert repr(copied(each)(X)) == repr(each(X))
    by_hand = kernels(tmp_path)[0]
    assert copied(by_hand).source("loops") == by_hand.source("loops")


def test_a_copied_object_s_method_reads_the_copy():
    copied = copy.deepcopy(Scaler())
    copied.scale = 5.0
    assert_array_equal(copied.jitted(X), X * 5)


def test_a_forked_pool_takes_them(tmp_path):
    with multiprocessing.get_context("fork").Pool(2) as pool:
        for each in kernels(tmp_path)[0], decorated, ts.jit(plain):
            assert_array_equal(pool.map(each, [X, X + 1]), [each(X), each(X + 1)])


SCRIPT = """
import multiprocessing, joblib, numpy as np, tensorsched as ts

@ts.jit
def shifted(x):
    return x + 1

if __name__ == "__main__":
    x = ts.placeholder(2, "float64")
    kernel, rows = ts.build([x], ts.compute(2, lambda i: x[i] + 1)), list(np.eye(2))
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        found = [pool.map(each, rows) for each in (shifted, kernel)]
    for each in shifted, kernel, ts.jit(lambda x: x + 1):
        found.append(joblib.Parallel(2)(map(joblib.delayed(each), rows)))
    print(np.array_equal(found, [np.eye(2) + 1] * 5))
"""


def test_fresh_processes_take_them_from_a_script(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    assert run(tmp_path / "script.py") == "True\n"


def test_another_release_refuses_a_pickle(tmp_path, monkeypatch):
    pickles = [pickle.dumps(each) for each in (*kernels(tmp_path), decorated)]
    monkeypatch.setattr(pickling, "_release", lambda: "9.9")
    for data in pickles:
        # Its internal names may all have changed.
        renamed = data.replace(b"tensorsched.builder", b"tensorsched.missing")
        with pytest.raises(ts.Error, match=r"pickled by another release.*ts\.load"):
            pickle.loads(renamed)


def test_a_pickle_of_an_export_notices_a_change(tmp_path):
    data = pickle.dumps(kernels(tmp_path)[-1])
    x = ts.placeholder(1)
    ts.build([x], x).export(tmp_path)
    with pytest.raises(ts.Error, match="has changed since"):
        pickle.loads(data)
