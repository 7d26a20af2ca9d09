"""What a call through torch.compile keeps of PyTorch's ways: memory, sizes, and what is left."""

import gc
import importlib.metadata
import subprocess
import sys
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tensorsched as ts
from tensorsched import limits
from tensorsched.frontends.torch import backend, calls_of, programs
from tests.frontends.pytorch.helpers import assert_same, check, compiled, left_to_pytorch, ours


@pytest.fixture
def traces(monkeypatch):
    """For each time that a graph is traced, how many of its tensors were constants."""
    found, constants = [], []
    borrow, interpret = programs.borrowed_constant, programs.interpret

    def borrowed(array, name):
        constants.append(array)
        return borrow(array, name=name)

    def interpreted(*args):
        found.append(constants.copy())
        constants.clear()
        return interpret(*args)

    monkeypatch.setattr(programs, "borrowed_constant", borrowed)
    monkeypatch.setattr(programs, "interpret", interpreted)
    return found


def test_pytorch_finds_the_back_end_by_name():
    (entry,) = importlib.metadata.entry_points(group="torch_dynamo_backends", name="tensorsched")
    assert entry.load() is backend
    assert torch.compile(lambda x: x + 1, backend="tensorsched")(torch.ones(())) == 2


def test_without_pytorch_the_error_says_what_to_install():
    code = "import sys; sys.modules['torch'] = None; import tensorsched.frontends.torch"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert 'pip install "tensorsched[torch]"' in done.stderr


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"options": {"tuned": True}}, "no option 'tuned'"),
        ({"options": {"passes": {"folding": True}}}, "passes has 'folding'"),
        ({"options": {"target": "abacus"}}, "abacus"),
        ({"mode": "max-autotune"}, "no mode"),
    ],
)
def test_bad_options_are_refused(given, message):
    with pytest.raises(Exception, match=message):
        compiled(lambda x: x + 1, **given)(torch.ones(2))


def test_options_reach_the_compiler():
    model = compiled(lambda x: (x + 1) * 2, options={"passes": {"fusion": False}, "log": False})
    ((jitted, arguments),) = calls_of(model, [torch.ones(2)], {})
    assert len(jitted.graph(*arguments).kernels) == 2
    with pytest.raises(ts.Error, match="ran no code"):
        calls_of(nn.ReLU(), [torch.ones(2)], {})


def test_inputs_and_weights_are_not_copied(traces):
    layer = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
    x = torch.randn(2, 2, 4, 5).contiguous(memory_format=torch.channels_last)
    check(layer, x, check_stride=True)
    ((_, (array,)),) = calls_of(compiled(layer), [x], {})
    assert array.flags.c_contiguous and array.ctypes.data == x.data_ptr()
    assert {each.ctypes.data for each in traces[0]} == {p.data_ptr() for p in layer.parameters()}
    x.resize_(100)


def test_any_input_is_read_rightly():
    x = torch.randn(4, 6)
    odd = x[1:, ::2], x[0].expand(2, 6), x[:0], x[1, 1], torch.randn(3).cfloat().conj().imag
    check(lambda *all: [each * 2 for each in all], *odd, x.clone().requires_grad_())


def test_results_have_the_strides_and_aliases_of_eager_ones():
    def function(x):
        y = x.T * 2
        return y, y[1:, ::2], y.T.flatten(), x[1], x.clone(), y.sum(0).expand(2, -1), y.clone()

    x = torch.randn(3, 4)
    found = ours(compiled(function), x)
    assert_same(found, function(x), check_stride=True)
    homes = [each.untyped_storage().data_ptr() for each in (*found, x)]
    assert [*map(homes.index, homes)] == [0, 0, 0, 3, 4, 5, 6, 3]


def test_changes_to_inputs_reach_the_caller():
    def function(x, y):
        x[1:] += 1
        return x.mul_(2), y + 1

    model = compiled(function)
    for split in (lambda x: (x[:, :2], x.clone()), lambda x: (x[:2], x[1:])):
        mine, theirs = torch.arange(9.0).view(3, 3), torch.arange(9.0).view(3, 3)
        with warnings.catch_warnings(action="ignore"):  # of inputs that overlap
            found = model(*split(mine))
        assert_same((mine, found), (theirs, function(*split(theirs))))
        assert found[0].data_ptr() == mine.data_ptr()


def test_symbolic_sizes_share_one_trace(traces):
    layer = nn.Linear(4, 2)

    def function(x, n):
        y = layer(x)[:, n:].flatten(0, 1)
        return y.T / x.shape[1] ** 0.5 + torch.arange(len(y)), len(y) + n

    model = compiled(function, dynamic=True)
    for rows, n in (5, 2), (7, 3), (5, 3), (7, 3):
        x = torch.randn(2, rows, 4)
        assert_same(ours(model, x, n), function(x, n))
    assert len(traces) == 1


def test_modules_share_a_graph_but_not_weights_and_are_freed(traces):
    layers, x = [nn.Linear(8, 8) for _ in range(3)], torch.randn(3, 8)
    model = compiled(lambda layer, x: layer(x))
    assert_same([model(each, x) for each in layers * 2], [each(x) for each in layers * 2])
    assert len(traces) == 3
    borrowed = weakref.ref(traces[-1][0])
    del layers[-1], traces[-1]
    gc.collect()
    assert borrowed() is None


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.full((2,), 2.0))
        self.calls, self.last = nn.Buffer(torch.zeros(2)), torch.ones(2)

    def forward(self, x):
        self.calls.add_(1)
        self.last = self.last * self.scale + x
        return self.last + self.calls


def test_state_that_keeps_changing_becomes_an_argument(traces):
    model, eager, x = compiled(Stateful()), Stateful(), torch.ones(2)
    assert_same([ours(model, x) for _ in range(6)], [eager(x) for _ in range(6)])
    assert [*map(len, traces)] == [2, 2, 1]


def test_what_is_left_is_named_once_and_the_rest_is_ours(traces):
    layer = nn.Linear(4, 4)

    def function(x):
        values, places = layer(x).cummax(1)
        return layer(values.T.T).lgamma() + places, x.exp().cummax(1).values, torch.rand(2) + 1

    x = torch.randn(3, 4)
    message, model = left_to_pytorch(function, x)
    assert [line.split()[0] for line in message.splitlines()[1:]] == [
        *("aten.cummax", "aten.lgamma", "aten.rand")
    ]
    assert "(test_backend.py:" in message
    assert [*map(len, traces)] == [2, 2, 0]
    ours(model, torch.randn(5, 4))


LEFT = {
    "torch.complex64": lambda x: torch.fft.fft(x + 1).abs() * 2,
    "depends on data": lambda x: (x[x > 0] * 2).sum() + x,
    "result 1": lambda x: F.max_pool2d(x[None] * 2, 2, return_indices=True)[1] + 1,
    "a mean": lambda x: (x * 2).scatter_reduce(0, x.argmax(0, True), x, "mean") + 1,
    "aten.native_dropout": lambda x: F.dropout(x + 1) + torch.randn_like(x) * F.dropout(x),
    "where a tensor lies": lambda x: x[1:].as_strided((2,), (1,), 1) * 2,
    "bounds that are floats": lambda x: x + torch.arange(-0.9, 3, dtype=torch.int32),
}


@pytest.mark.parametrize("reason", LEFT)
def test_reasons_to_leave_an_operator(reason):
    message, model = left_to_pytorch(LEFT[reason], x := torch.randn(4, 4))
    assert reason in message
    assert calls_of(model, [x], {})


def test_other_devices_are_left():
    with pytest.warns(UserWarning, match="aten.add.*a tensor is on meta"):
        far, near = compiled(lambda a, b: (a + 1, b + 1))(
            torch.ones(2, device="meta"), torch.ones(2)
        )
    assert far.is_meta and near.tolist() == [2, 2]


def test_numbers_that_vary():
    model, x = compiled(lambda x, a, n: x * a + n), torch.randn(3)
    for a, n in (0.5, 2), (0.7, 3), (0.9, 4):
        assert_same(ours(model, x, a, n), x * a + n)


def test_a_graph_past_the_limits_is_left(monkeypatch):
    monkeypatch.setattr(limits, "STAGES", 2)
    message, _ = left_to_pytorch(lambda x: x.sin().cos().exp().tanh(), torch.ones(2))
    assert "aten.exp" in message and "limit" in message


def test_a_branch_and_a_loop_are_ours():
    def function(x, w):
        y = torch.cond(x.sum() > 0, lambda x: (x @ w).relu(), lambda x: x.sin(), (x,))
        start = y, torch.tensor(0)
        return torch.while_loop(
            lambda y, n: y.abs().max() > 0.1, lambda y, n: (y / 2, n + 1), start
        )

    w, mine = torch.randn(8, 8), compiled(function)
    with warnings.catch_warnings(action="error", category=RuntimeWarning), torch.no_grad():
        for x in torch.rand(3, 8), -torch.rand(3, 8):
            assert_same(mine(x, w), function(x, w))
    ((jitted, arguments),) = calls_of(mine, (x, w), {})
    assert all(word in jitted.graph(*arguments).source("traced") for word in (" = if ", " = for "))
