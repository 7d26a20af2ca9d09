"""What a loaded module keeps of its constants, and weights that are read from a mapping."""

import gc
import mmap
import weakref
from pathlib import Path

import numpy as np
import pytest

import tensorsched as ts
from tensorsched.language.tensor import borrowed_constant
from tensorsched.runtime import load, loader, weights
from tensorsched.runtime.mapped import Snapshot, mapping_of, snapshot

W = np.random.default_rng(0).standard_normal((256, 256), "float32")
X = np.random.default_rng(1).standard_normal((64, 256), "float32")
ROWS = np.array([5, -1, 0])


@pytest.fixture
def held(monkeypatch):
    """The large arrays that each load keeps, with no help from what other tests have left."""
    found = []

    def prepared(*arguments):
        arrays = weights.prepared(*arguments)
        found.append([weakref.ref(x) for x in arrays if x is not None and x.nbytes >= W.nbytes])
        return arrays

    monkeypatch.setattr(loader, "prepared", prepared)
    monkeypatch.setattr(weights, "_held", weakref.WeakValueDictionary())
    return found


def product(w, target="cpu"):
    return ts.jit(lambda x: ts.ops.matmul(x, borrowed_constant(w)), log=False, target=target)


def assert_multiplies(function, w, rows=64):
    np.testing.assert_allclose(function(X[:rows]), X[:rows] @ w, atol=1e-3)


def mapped(path, array, offset=0):
    path.write_bytes(bytes(offset) + array.tobytes())
    return np.frombuffer(snapshot(path), array.dtype, offset=offset).reshape(array.shape)


def resident_bytes(array):
    start = np.frombuffer(mapping_of(array), "uint8").ctypes.data
    after = Path("/proc/self/smaps").read_text().partition(f"\n{start:x}-")[2]
    return 1024 * int(after.partition("Rss:")[2].split()[0])


def table_of(size):
    return np.arange(size // 4, dtype="float32").reshape(-1, 64)


def lookup(table):
    at, rows = ts.placeholder(3, "int64"), borrowed_constant(table)
    return ts.build([at], ts.compute((3, 64), lambda i, j: rows[at[i], j]), log=False)


def test_a_weight_is_let_go_once_it_is_packed():
    (part,) = product(W).graph(X)._parts
    assert part.module.setup_only == (0,)
    own = W.copy()
    loaded = load(part.module, [own], part.target, single=True, source=str)
    gone = weakref.ref(own)
    del own
    assert gone() is None
    assert_multiplies(loaded, W)


def test_a_weight_that_is_also_read_as_it_is_stays():
    function = ts.jit(lambda x: (x @ W, x + W[:64]), log=False)
    packed, plain = function(X)
    np.testing.assert_allclose(packed, X @ W, atol=1e-3)
    np.testing.assert_array_equal(plain, X + W[:64])


def test_shapes_share_a_packed_weight_which_goes_with_the_last_of_them(held):
    first, second = product(W), product(W.copy())
    assert_multiplies(first, W)
    assert_multiplies(second, W, rows=48)
    (one,), (other,) = held
    assert one() is other() is not None
    del first
    gc.collect()
    assert_multiplies(second, W, rows=48)
    del second
    gc.collect()
    assert one() is None


def test_weights_that_differ_in_one_element_are_not_shared(held):
    other = W.copy()
    other[70, 70] += 100
    functions = [product(W), product(other)]
    for function, w in zip(functions, (W, other), strict=True):
        assert_multiplies(function, w)
    (one,), (two,) = held
    assert weights._sample(one()) == weights._sample(two()) and one() is not two()


def test_the_room_of_a_shared_weight_is_used_again_with_no_harm(held):
    first = product(W)
    assert_multiplies(first, W)
    other = W[::-1] / 16
    both = ts.jit(lambda x: np.tanh(x @ W) @ other, log=False)
    np.testing.assert_allclose(both(X), np.tanh(X @ W) @ other, atol=1e-3)
    assert sum(each() is held[0][0]() for each in held[1]) == 1
    assert_multiplies(first, W)


@pytest.mark.parametrize("offset", [0, 3])
def test_packing_leaves_none_of_a_file_in_memory_and_no_need_of_it(tmp_path, offset):
    path = tmp_path / "weights"
    function = product(w := mapped(path, W, offset))
    assert_multiplies(function, W)
    assert resident_bytes(w) == 0
    path.write_bytes(b"")
    assert_multiplies(function, W)


@pytest.mark.parametrize("target", ["cpu", "cuda-sim"])
def test_a_file_that_changes_between_tracing_and_loading_does_no_harm(tmp_path, target):
    path = tmp_path / "weights"
    function = product(mapped(path, W), target)
    function.graph(X)
    path.write_bytes(bytes(W.nbytes + 1))
    assert_multiplies(function, W)


def test_a_small_table_is_copied_from_its_file(tmp_path):
    path, table = tmp_path / "table", table_of(1 << 20)
    look_up = lookup(mapped(path, table))
    path.write_bytes(b"")
    np.testing.assert_array_equal(look_up(ROWS), table[ROWS])


@pytest.mark.parametrize("offset", [0, 3])
def test_a_large_table_stays_in_a_mapping_that_no_writer_reaches(tmp_path, held, offset):
    path, table = tmp_path / "table", table_of(8 << 20)
    look_up = lookup(mapped(path, table, offset))
    np.testing.assert_array_equal(look_up(ROWS), table[ROWS])
    assert isinstance(mapping_of(held[0][0]()), Snapshot)
    path.write_bytes(b"")
    np.testing.assert_array_equal(look_up(ROWS), table[ROWS])


def test_another_file_may_take_the_name(tmp_path):
    path, table = tmp_path / "table", table_of(8 << 20)
    look_up = lookup(mapped(path, table))
    (tmp_path / "newer").write_bytes(b"other")
    (tmp_path / "newer").replace(path)
    np.testing.assert_array_equal(look_up(ROWS), table[ROWS])


def test_private_pages_are_never_dropped(tmp_path):
    (tmp_path / "zeros").write_bytes(bytes(W.nbytes))
    with open(tmp_path / "zeros", "rb") as file:
        pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    w = np.frombuffer(pages, "float32").reshape(W.shape)
    w[...] = W
    w.flags.writeable = False
    assert_multiplies(product(w), W)
    np.testing.assert_array_equal(w, W)
