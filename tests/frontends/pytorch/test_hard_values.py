"""Inputs on which a plain reading of an operator differs from what eager PyTorch gives."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from tests.frontends.pytorch.helpers import assert_same, check, compiled, left_to_pytorch, ours

EXACTLY = {"rtol": 0, "atol": 0}


def normalisations(x):
    """Each row of `x` is one row of each normalisation."""
    running = x.new_zeros(len(x)), x.new_ones(len(x))
    found = {
        "layer": F.layer_norm(x, x.shape[1:], eps=1e-12),
        "group": F.group_norm(x.view(1, 2 * len(x), -1), len(x), eps=1e-12).view_as(x),
        "instance": F.instance_norm(x[None], eps=1e-12)[0],
        "batch": F.batch_norm(x.T, *running, training=True, eps=1e-12).T,
    }
    statistics = {"var": x.var(1), "std": x.std(1), "both": torch.var_mean(x, 1, correction=0)}
    return found | statistics | {"rms": F.rms_norm(x, x.shape[1:], eps=1e-12), "running": running}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_normalisations_of_flat_rows_and_large_means(dtype):
    flat = torch.tensor([[3.3], [200.7]]).expand(2, 384)
    steps = torch.arange(384) % 2
    mean = 10000 if dtype is torch.float32 else 200
    x = torch.cat([flat, torch.stack([mean + steps, 400 * steps - 200])]).to(dtype)
    found = ours(compiled(normalisations), x)
    assert_same(found, normalisations(x.double()), check_dtype=False)
    for name in "layer", "group", "instance", "batch", "var", "std":
        assert found[name].dtype == dtype and not found[name][:2].any()


def test_a_deviation_whose_square_does_not_fit():
    x = torch.tensor([[1e25, -1e25, 3e25], [1e-30, 2e-30, 5e-30]])
    check(lambda x: torch.std_mean(x, 1), x, rtol=1e-6, atol=0)


def test_running_totals_are_kept_in_a_wider_type():
    def totals(x, y):
        return x.cumsum(0), y.cumprod(0), x[:5000].bfloat16().cumsum(0), x[:5000].half().cumsum(0)

    x, y = torch.full((480000,), 0.0576), torch.tensor([1e30, 1e30, 1e-30, 1e-30, *[1.0001] * 9999])
    check(totals, x, y, **EXACTLY)
    assert x.cumsum(0)[-1] == 27648


def test_scale_factors_that_keep_or_double_a_length():
    def resized(*images):
        others = {3: ["linear"], 4: ["nearest-exact", "bilinear", "bicubic"], 5: ["trilinear"]}
        kept = [(x, 1.2, mode) for x in images[:3] for mode in ["nearest", *others[x.ndim]]]
        doubled = [(x, 2 + 0.7 / x.shape[-1], "nearest") for x in images]
        return [
            F.interpolate(x, scale_factor=(1,) * (x.ndim - 3) + (scale,), mode=mode)
            for x, scale, mode in kept + doubled
        ]

    small = [torch.arange(3.0).view(*[1] * rank, 3) for rank in (2, 3, 4)]
    wide = [torch.randn(1, 1, 2, width) for width in (63, 64)]
    shapes = itertools.product([(1, 2, 130), (1, 2, 2, 3)], [3, 4])
    channels_last = [torch.randn(*shape, channels).movedim(-1, 1) for shape, channels in shapes]
    check(resized, *small, *wide, *channels_last)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_bytes_are_interpolated_by_pytorch(mode):
    x = torch.randint(255, (1, 3, 7, 8), dtype=torch.uint8)
    message, _ = left_to_pytorch(lambda x: F.interpolate(x, (9, 5), mode=mode) + 1, x)
    assert f"upsample_{mode}2d" in message


def with_a_number(x, n):
    return x - n, n - x, x * n, n * x, x / n, x // n, x % n, x == n, x < n, x.where(x > 0, n)


@pytest.mark.parametrize(("dtype", "n"), [(torch.bfloat16, 257), (torch.float16, 2049)], ids=str)
def test_which_numbers_are_rounded_to_16_bits(dtype, n):
    def function(x, single):
        return with_a_number(x, n), with_a_number(x, single), x.clamp(max=n)

    x = torch.tensor([n - 1, n + 1, 0.1, -3, 100.5], dtype=dtype)
    check(function, x, torch.tensor(float(n)), **EXACTLY)
    assert (x - n)[0] == 0


def test_a_float_that_varies_between_calls_is_rounded_alike():
    def function(x, n):  # Dynamo passes `n` to these operators as a tensor.
        return x - n, x * n, x / n, x == n

    model, x = compiled(function), torch.tensor([256, 260, 0.1, -3], dtype=torch.bfloat16)
    for n in 0.1, 257.0, 259.0:
        assert_same(model(x, n), function(x, n), **EXACTLY)


def test_integers_out_of_a_tensors_range_wrap():
    x = torch.tensor([100, 200, 44], dtype=torch.uint8)
    check(lambda x: (x + 300, x * -1, x // 300, x == 300, x < -1, x << 9), x)


REFUSED = {
    "a bound": lambda x: x.clamp(max=300),
    "a filling": lambda x: x.masked_fill(x > 5, 300),
    "a border": lambda x: F.pad(x, (1, 0), value=300),
    "a factor": lambda x: x.addcmul(x, x, value=300),
    "a negative power": lambda x: x**-1,
    "a division by the number 0": lambda x: x // 0,
    "a quotient": lambda x: 7 // x,
    "a truncated quotient": lambda x: x.div(x.flip(0), rounding_mode="trunc"),
    "a remainder": lambda x: x % x[1],
    "fmod": lambda x: x.fmod(x).sum(),
}


@pytest.mark.filterwarnings("ignore:tensorsched")
@pytest.mark.parametrize("name", REFUSED)
def test_integers_that_eager_refuses(name):
    x = torch.tensor([100, 0, -7], dtype=torch.int8)
    with pytest.raises(RuntimeError) as wanted:
        REFUSED[name](x)
    with pytest.raises(RuntimeError, match=str(wanted.value)):
        compiled(REFUSED[name])(x)


def test_a_buffer_whose_sign_is_a_lazy_flag():
    layer, z = torch.nn.Module(), torch.tensor([1 + 2j])
    layer.shift = torch.nn.Buffer(z.conj().imag)
    model = compiled(lambda x: x + layer.shift)
    for _ in range(2):
        assert_same(model(torch.ones(2)), 1 - z.imag.expand(2))
        z *= 2


@pytest.mark.filterwarnings("ignore:tensorsched")
def test_each_call_draws_fresh_noise():
    model, x = compiled(lambda x: (x + torch.randn(64), F.dropout(x + 1))), torch.zeros(64)
    assert not any(map(torch.equal, model(x), model(x)))


def test_an_infinite_pixel_reaches_only_its_neighbours():
    def resampled(x, grid):
        wider = F.interpolate(x, (4, 7), mode="bilinear")
        return wider, F.grid_sample(x, grid, align_corners=False)

    x = torch.randn(1, 2, 3, 4)
    x[0, 0, 0, 0] = torch.inf
    check(resampled, x, torch.randn(1, 5, 5, 2))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_functions_that_stay_whole_with_symbolic_sizes(mode):
    def function(x):
        resized = [F.interpolate(x, scale_factor=1.2, mode=how) for how in ("nearest", "bilinear")]
        return resized, F.rms_norm(x, x.shape[-1:])

    model = compiled(function, dynamic=True)
    with mode():
        for x in torch.randn(2, 2, 3, 7), torch.randn(2, 2, 6, 8):
            assert_same(ours(model, x), function(x))
