"""`torch.compile` with CUDA tensors. Name this file to pytest where there is a GPU.

`tests/frontends/pytorch/test_gpu.py` runs those of inference on the stand-in driver.
"""

import copy

import pytest

import tensorsched as ts
from tests.gpu.devices import calls_of, counts_calls
from tests.gpu.stand_in import IS_STAND_IN

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional

from tests.frontends.pytorch.conftest import inference  # noqa: E402, F401
from tests.frontends.pytorch.helpers import compiled, ours  # noqa: E402

if IS_STAND_IN:
    from tests.gpu.stand_in import cuda_tensors

    cuda_tensors.install()
elif not torch.cuda.is_available():
    pytest.skip("this PyTorch cannot use the GPU", allow_module_level=True)


def assert_close(found, wanted, tolerance=1e-4):
    assert found.is_cuda
    torch.testing.assert_close(found.cpu(), wanted, atol=tolerance, rtol=tolerance)


def convolutional():
    net = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()).eval()
    net[1].running_var.uniform_(0.5, 2)
    return net


class Decoder(nn.Module):
    """One step of attention, whose cache is large enough to be written in place."""

    def __init__(self):
        super().__init__()
        self.table, self.project = nn.Embedding(9, 16), nn.Linear(16, 16)
        self.register_buffer("cache", torch.zeros(1, 1, 1 << 16, 8, dtype=torch.float16))

    def forward(self, token, position):
        q = self.project(self.table(token)).half().view(1, 2, 1, 8)
        self.cache[:, :, position] = q[:, :1]
        keys, mask = self.cache[:, :, :8], torch.arange(8, device=token.device) <= position[:, None]
        return functional.scaled_dot_product_attention(q, keys, keys, mask, enable_gqa=True)


def test_a_change_to_a_weight_is_seen_whether_it_is_packed_or_not():
    net, x = convolutional(), torch.randn(2, 8, 5, 5)
    there = copy.deepcopy(net).cuda()
    model, given = compiled(there), x.to("cuda", memory_format=torch.channels_last)
    assert_close(ours(model, given), net(x))
    for name in "0.weight", "0.bias", "1.running_var":
        for each in net, there:
            each.state_dict()[name].mul_(2)
        assert_close(model(given), net(x))


@counts_calls
def test_weights_are_packed_once_for_all_shapes_and_never_leave_the_gpu():
    net = convolutional()
    model = compiled(copy.deepcopy(net).cuda(), dynamic=False)
    first, second = (torch.randn(n, 5, 5, 8).cuda().permute(0, 3, 1, 2) for n in (2, 3))
    cuda_tensors.transfers.clear()
    calls = [calls_of(lambda x=x: ours(model, x)) for x in (first, first, second)]
    assert [each["cuLaunchKernel"] + each["cuGraphLaunch"] for each in calls] == [4, 1, 1]
    assert not [x for each in calls for x in each if "toH" in x or "HtoD" in x]
    assert not cuda_tensors.transfers


@pytest.mark.skipif(IS_STAND_IN, reason="PyTorch's CPU build has no CUDA graphs")
def test_a_captured_call_sees_weights_that_changed_since():
    net, x, graph = convolutional().cuda(), torch.randn(2, 8, 5, 5).cuda(), torch.cuda.CUDAGraph()
    (model := compiled(net))(x)
    with torch.cuda.graph(graph):
        y = model(x)
    net[0].weight.mul_(2)
    graph.replay()
    assert_close(y, net.cpu()(x.cpu()))


@pytest.mark.skipif(IS_STAND_IN, reason="only a CUDA build of PyTorch picks cuDNN's operators")
@pytest.mark.parametrize("is_training", [False, True])
def test_nothing_of_a_network_in_float16_is_left_to_cudnn_or_flash_attention(is_training):
    layer = nn.TransformerEncoderLayer(64, 2, 64, dropout=0.0, batch_first=True)
    net = nn.Sequential(convolutional(), nn.Flatten(2), layer).train(is_training)
    x, there = torch.randn(4, 8, 8, 8), copy.deepcopy(net).cuda()
    with torch.enable_grad(), torch.autocast("cuda", torch.float16):
        y = ours(compiled(there), x.cuda())
        ours(y.square().mean().backward)
    assert_close(y.detach().float(), net(x), 3e-2)


def test_a_decoder_writes_its_cache_in_place():
    net = Decoder()
    there = copy.deepcopy(net).cuda()
    model = compiled(there)
    if IS_STAND_IN:
        cuda_tensors.copies.clear()
    for step in range(3):
        given = torch.tensor([step + 4]), torch.tensor([step])
        assert_close(ours(model, *(x.cuda() for x in given)), net(*given), 2e-3)
    assert_close(there.cache[:, :, :8], net.cache[:, :, :8], 2e-3)
    if IS_STAND_IN:
        assert there.cache.shape not in cuda_tensors.copies
    with pytest.raises(IndexError, match="index 9"):
        model(torch.tensor([9]).cuda(), torch.tensor([0]).cuda())


def test_a_training_step_through_attention():
    def loss(q, w):
        return functional.scaled_dot_product_attention(q, q * w, q, is_causal=True).square().sum()

    q, w = torch.randn(1, 1, 3, 4), torch.randn(4, requires_grad=True)
    there = w.detach().cuda().requires_grad_()
    with torch.enable_grad():
        ours(lambda: compiled(loss)(q.cuda(), there).backward())
        loss(q, w).backward()
    assert_close(there.grad, w.grad)


def test_your_own_kernels_take_cuda_tensors():
    x = torch.randn(5)
    there = x.cuda().requires_grad_()
    with torch.enable_grad():
        ts.to_torch(lambda a: (a * a).sum())(there).backward()
    assert_close(there.grad, 2 * x)
