"""Whole models on the GPU's simulator, and CUDA tensors on the stand-in driver."""

import shutil

import torch
from torch import nn

from tensorsched.frontends.inspection import calls_of
from tests.frontends.pytorch.helpers import assert_same, compiled, ours
from tests.gpu.conftest import need, stand_in  # noqa: F401
from tests.gpu.test_driver import run_tests


def simulated(net, *args, **options):
    """Gives the kernels of a call, each as the names of its operators."""
    model = compiled(net, options={"target": "cuda-sim"})
    assert_same(ours(model, *args), net(*args), **options)
    (call,) = calls_of(model, args, {})
    return [[label.split()[0] for label in kernel] for kernel in call.graph.kernels]


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(20, 32)
        self.layer = nn.TransformerEncoderLayer(32, 2, 32, batch_first=True)

    def forward(self, tokens):
        return self.layer(self.table(tokens), src_key_padding_mask=tokens == 0)


def test_a_transformer_in_float16():
    tokens = torch.randint(1, 20, (2, 16))
    tokens[1, 11:] = 0
    kernels = simulated(Transformer().eval().half(), tokens, atol=1e-2, rtol=1e-2)
    (attention,) = [each for each in kernels if any(name.endswith(".exp") for name in each)]
    assert attention.count("matmul") == 2


def test_a_convolutional_network():
    net = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 8, 3, 1, 1, groups=8), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
    )
    net[1].running_var.uniform_(0.5, 2)
    assert len(simulated(net.eval(), torch.randn(2, 3, 12, 12))) <= 4


def test_cuda_tensors_on_the_stand_in(need, stand_in):  # noqa: F811
    need(shutil.which("c++"), "there is no C++ compiler to give PyTorch a stand-in device")
    run_tests("tests/gpu/on_device_models.py", "-k", "change_to or once or decoder", **stand_in)
