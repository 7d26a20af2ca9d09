"""Each operator against eager PyTorch. A case holds many, since a capture costs more than one."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F

from tests.frontends.pytorch.helpers import check, compiled

aten, prims = torch.ops.aten, torch.ops.prims
generator = torch.Generator().manual_seed(0)
randn = functools.partial(torch.randn, generator=generator)

EDGES = torch.tensor([-math.inf, -7.5, -2, -0.5, -0.0, 0, 0.3, 0.5, 1, 2.5, 9, math.inf, math.nan])
INTS = torch.tensor([-7, -6, -1, 0, 1, 5, 6, 127], dtype=torch.int32)
DIVISORS = torch.tensor([[-3], [2], [1]])
CUBE, IMAGE, VOLUME = randn(2, 3, 4), randn(2, 4, 7, 6), randn(1, 2, 4, 5, 4)
UNARY = """
    abs acos acosh asin asinh atan atanh ceil cos cosh erf exp exp2 expm1 floor isinf isnan log
    log10 log1p log2 logical_not neg reciprocal relu round rsqrt sigmoid sign sin sinh sqrt
    square tan tanh trunc
"""
BINARY = """
    add copysign div eq fmax fmin ge gt le logaddexp logical_and logical_or logical_xor lt max
    maximum min minimum mul ne pow sub
"""

CASES = {}


def case(*args, **tolerance):
    def enter(function):
        CASES[function.__name__] = function, args, tolerance

    return enter


@case(EDGES)
def unary(x):
    return {name: getattr(torch, name)(x) for name in UNARY.split()}


@case(torch.tensor([[2, math.nan, -1, math.nan], [3, 0, 3, 1]]))
def sorting(x):
    ordered = x.sort(descending=True, stable=True), x.argsort(0), x.topk(1, 0, largest=False)
    return *ordered, x[1].median(), x[:, :3].median(1), x[0, 0].sort()


@case(EDGES, EDGES[:, None])
def binary(x, y):
    return {name: getattr(torch, name)(x, y) for name in BINARY.split()}


@case(EDGES[1:-2])
def activations(x):
    plain = F.gelu, F.silu, F.elu, F.relu6, F.hardswish, F.softplus, F.mish, F.logsigmoid
    return [f(x) for f in plain], F.gelu(x, approximate="tanh"), F.leaky_relu(x, 0.2)


@case(EDGES)
def with_numbers(x):
    powers = [x**n for n in (-2, -1, -0.5, 0, 0.5, 1, 2, 3, 1.5)]
    clamps = x.clamp(-1, 1), x.clamp(max=x.flip(0)), x.clamp_min(0.4), x.clamp_max(0.4)
    powers += [x.addcmul(x, x, value=2), x.lerp(x.flip(0).clamp(-9, 9), 0.25)[1:-2]]
    others = 2 - x, 2**x, x.add(x, alpha=3), x.sub(1, alpha=2), x.round(decimals=1), x == 0.3
    return powers, clamps, others, x.where(x > 0, 4), x.masked_fill(x < 0, -math.inf)


@case(INTS, DIVISORS, torch.tensor([-7.5, -6, 0.5, 6, 1e9]))
def division(n, d, x):
    return [
        (a / b, a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc"))
        for a, b in ((n, d), (n, -3), (x, d))
    ]


@case(INTS, INTS > 0, INTS.to(torch.uint8))
def integers_and_bools(n, b, u):
    bits = n & 3, n | u, n ^ n.flip(0), ~n, n << 2, n >> 1
    shifts = torch.bitwise_left_shift(u, 1), torch.bitwise_right_shift(u, 1)
    logic = b + b.flip(0), b * b.flip(0), ~b, b & True, b.sum(), b + 1, b.sign(), b.max()
    return bits, shifts, logic, u + 200, u - 1, -u, n**2, n.sign(), n.floor(), n.relu(), n.sqrt()


@case(INTS, EDGES[1:9], torch.tensor(0.3, dtype=torch.float64), torch.tensor(2**24 + 1))
def promotion(n, x, scalar, big):
    mixed = n * 0.5, n + x, x * scalar, n * scalar, n + big, x.half() + x.bfloat16(), n.long() + x
    tests = x == scalar, n < 0.5, big == big.float(), n.to(torch.uint8) > n.to(torch.int8)
    casts = x.int(), x.bool(), (x * 40).to(torch.int8), n.to(torch.uint8), x.double()
    return mixed, tests, casts, torch.where(n > 0, n, x), torch.cat([n, x])


@case(CUBE.bfloat16(), CUBE.half(), rtol=0.02, atol=0.02)
def narrow_floats(*both):
    return [
        (x * 0.1 + 1, x.sum(1), x.var(2), x.cumsum(2), x.softmax(1), F.linear(x, x[0], x[1, :, 0]))
        for x in both
    ]


@case(CUBE)
def making(x):
    ranges = torch.arange(5), torch.arange(9, 1, -3), torch.arange(0.5, 2, 0.4), torch.eye(3)
    filled = torch.full((2,), 7), torch.zeros_like(x), x.new_ones(2, dtype=torch.bool)
    changed = x.clone().fill_(2), torch.empty(3).fill_(x[0, 0, 0]), x.new_empty(4).copy_(x[0, 0])
    return ranges, filled, changed, torch.tensor([1.0, 2, 3, 4]) + x, torch.linspace(0, 1, 4)


@case(CUBE, torch.tensor([[1, 5, 5], [math.nan, 0, 2]]), INTS)
def reductions(x, ties, n):
    totals = x.sum(), x.sum((0, -1), keepdim=True), x.prod(1), x.mean(-1), n.sum(), n.prod()
    extremes = x.amax(1), x.amin((0, 2)), x.max(), x.min(), *ties.max(1), *ties.min(0, True)
    places = ties.argmax(), ties.argmin(1, keepdim=True)
    logic = (x > 1).any(), (x > -1).all(1), n.to(torch.uint8).any(), x.any(dim=())
    return totals, extremes, places, logic, x[0, 0, 0].sum(0), x.sum(1, dtype=torch.float64)


@case(CUBE, INTS)
def statistics(x, n):
    spread = x.var(), x.std(1, correction=0), *torch.var_mean(x, 2, keepdim=True)
    running = x.cumsum(1), x.cumprod(-1), n.cumsum(0), x[0, 0, 0].cumsum(0)
    return spread, running, x.logsumexp(1), F.normalize(x, dim=2), x.norm(1)


@case(CUBE)
def views(x):
    found = [x.view(4, -1), x.permute(2, 0, 1), x[0].t(), x.transpose(-1, 0), x.mT.reshape(-1)]
    found += [x[:, :1].expand(5, -1, 2, -1), x[:1].squeeze(), x.squeeze(1), x[:1].squeeze((0, 1))]
    found += [x.unsqueeze(-2), x[:, -2:, ::3], x[-1, :, -2], x[:, 5:], x.diagonal(1, 1, 2)]
    found += [*x.split(3, -1), *x.unbind(0), x.unfold(2, 2, 2), x.detach(), aten.alias(x)]
    found += [x.as_strided((3, 3), (2, 1)), (-x.mT).as_strided((2, 2), (5, 1), 3)]
    return [each + 1 for each in found]  # A view alone would be no work of ours.


@case(CUBE)
def joining(x):
    moved = x.flip(0, 2), x.roll(1, 2), x.roll(5), x.repeat(2, 1, 2, 1), x.tril(1), x.triu(-1)
    joined = torch.cat([x, x[:, :1], torch.empty(0)], 1), torch.stack([x, -x], -1)
    return moved, joined, x.repeat_interleave(2, 1), F.pad(x, (1, -2, 0, 1), value=3)


@case(CUBE, IMAGE[:1, :1], VOLUME[:, :1])
def borders(*tensors):
    modes = "reflect", "replicate"
    padded = [F.pad(x, (2, 1) * (x.ndim - 2), mode) for x in tensors for mode in modes]
    return padded, F.pad(tensors[0], (1, 2), "circular")


@case(CUBE, torch.tensor([[2, 0], [1, 1]]), torch.tensor([-1, 0]))
def picking(x, at, back):
    indexed = x[back], x[:, at], x[back, :, at], x[:, at, back], x[:, torch.tensor([2, -3])]
    return indexed, F.embedding(at, x[0]), x.index_select(-1, at[0]), x.gather(2, at[None])


@case(CUBE)
def writing(x):
    y = x * 2
    y[0, 1:] = 5
    y[:, :, ::2] += x[:, :, 1::2]
    y[y < 0] = -1
    y.mT[1, 0].mul_(3)
    return y, x.select_scatter(x[:, 0], 1, -1)


@case(CUBE, randn(5, 4), randn(5))
def products(x, w, b):
    linear = F.linear(x, w, b), F.linear(x, w), F.linear(x[0], w, b), x[None] @ x.mT, x[0] @ w.T
    scaled = torch.addmm(b, x[0], w.T, beta=2, alpha=3), torch.addmm(b / 0, x[0], w.T, beta=0)
    others = torch.baddbmm(b[:3], x, x.mT, alpha=2), w @ x[0, 0], b @ b
    return linear, scaled, others, torch.einsum("abc,dc->da", x, w)


@case(IMAGE, VOLUME, randn(4, 2, 3, 3), randn(4))
def convolutions(x, volume, w, b):
    return (
        F.conv2d(x, w, b, stride=(2, 1), padding=(1, 2), dilation=(1, 2), groups=2),
        F.conv1d(x[0, :, :2], w[..., 0], padding="same"),
        F.conv3d(volume, w[..., None]),
        F.conv_transpose2d(x, w, b[:2], stride=2, padding=1, output_padding=1),
    )


@case(IMAGE, VOLUME)
def pools(x, volume):
    greatest = (
        F.max_pool2d(x, 3, 2, 1),
        F.max_pool2d(x[0], 2, ceil_mode=True),
        F.max_pool1d(x[0], 2),
    )
    means = F.avg_pool2d(x, 3, 2, 1, count_include_pad=False), F.avg_pool3d(volume, 2)
    adaptive = F.adaptive_avg_pool2d(x, 1), F.adaptive_avg_pool2d(x, (3, 2))
    return greatest, means, adaptive, F.max_pool3d(volume, 2, 1, dilation=2)


@case(IMAGE[:1])
def resampling(x):
    return [
        F.interpolate(x, scale_factor=2),
        F.interpolate(x, (5, 9), mode="bilinear"),
        F.pixel_shuffle(x, 2),
    ]


@case(IMAGE, randn(4), randn(6))
def norms(x, c, w):
    batch = F.batch_norm(x, c, c.abs(), c + 1, c - 1), F.batch_norm(x[:, :, 0, 0], c, c.abs())
    layer = F.layer_norm(x, (6,), w, -w), F.layer_norm(x, (7, 6), eps=0.1)
    others = F.group_norm(x, 2, c, c), F.instance_norm(x), F.rms_norm(x, (6,), w)
    return batch, layer, others, x.softmax(1), x.log_softmax(-1)


@case(randn(1, 4, 5, 8), randn(1, 4, 6, 8), (randn(5, 6) > 0) & (torch.arange(5) > 0)[:, None])
def attention(q, k, mask):
    attend = F.scaled_dot_product_attention
    return (
        attend(q, k, -k, mask),
        attend(q, k, -k, is_causal=True, scale=0.2),
        attend(q, k[:, :2], k[:, 2:], enable_gqa=True),
        attend(q[0], k[0], k[0, ..., :3], mask),
    )


@case(CUBE)
def writing_at_indices(x):
    at = x.argmax(1, keepdim=True)
    rows = at[0, 0] % x.shape[0]
    return (
        x.scatter(1, at, 7.0),
        x.scatter_add(1, at, x * 2),
        x.scatter_reduce(1, at, -x, "amin"),
        x.index_put((rows,), x[0], accumulate=True),
        x.index_copy(0, rows[:1], x[:1] + 1),
    )


@case(CUBE)
def primitives(x):
    steps = prims.iota(3, start=1, step=2, dtype=torch.int32, device=x.device, requires_grad=False)
    blank = torch.empty_strided((2, 3), (1, 2)), torch.empty_permuted((2, 3), (1, 0))
    return steps, prims.convert_element_type(x, torch.float64), [b.fill_(1) for b in blank]


@pytest.mark.parametrize("name", CASES)
def test_operators_agree_with_eager(name):
    function, args, tolerance = CASES[name]
    check(function, *args, **tolerance)


@pytest.mark.parametrize("index", [-1, 3])
def test_only_indexing_counts_from_the_end(index):
    def pick(x, at):
        return F.embedding(at, x)

    with pytest.raises(IndexError, match="out of range in self"):
        compiled(pick)(CUBE[0], torch.tensor([0, index]))
