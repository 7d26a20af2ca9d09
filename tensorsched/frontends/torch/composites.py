"""Steps in where PyTorch takes a function apart before any table of decompositions is asked.

Its decompositions of interpolation do not always give what its kernels give, and that of `rms_norm`
would hide the normalisation from us.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode, redispatch_function

aten = torch.ops.aten

RMS_NORM = "tensorsched.rms_norm"
_NEAREST = "upsample_nearest2d", "upsample_nearest3d"
_LINEAR = "upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"
_BICUBIC = "upsample_bicubic2d"
# PyTorch's CPU code picks its channels-last kernel for images with so many channels, and for any
# result whose height and width add up to no more than this.
_MANY_CHANNELS, _SMALL_IMAGE = 4, 128


def _rms_norm(x: Any, shape: Sequence[int], weight: Any, eps: float | None) -> Any:
    return torch.rms_norm(x, shape, weight, eps)


_whole_rms_norm = torch.library.custom_op(
    RMS_NORM.replace(".", "::"),
    _rms_norm,
    mutates_args=(),
    schema="(Tensor x, SymInt[] shape, Tensor? weight, float? eps) -> Tensor",
)
_whole_rms_norm.register_fake(_rms_norm)


class AsInEager(TorchFunctionMode):  # type: ignore[misc]
    """Active while AOTAutograd runs Dynamo's graph."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in (functional.interpolate, functional.rms_norm):
            with self:  # These only check their arguments, and call the functions below.
                return redispatch_function(function, types, args, kwargs)
        name = getattr(function, "__name__", "").partition(".")[0]
        if name in (*_NEAREST, *_LINEAR, _BICUBIC) and not kwargs and args[0].is_cpu:
            return _interpolated(name, function, *args)
        if name == "rms_norm" and not kwargs and _is_for_inference(args):
            return _whole_rms_norm(*args, *[None] * (4 - len(args)))
        return function(*args, **kwargs)


def _is_for_inference(args: Sequence[Any]) -> bool:
    tensors = [each for each in args if isinstance(each, torch.Tensor)]
    needs_gradients = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
    return args[0].is_cpu and not needs_gradients


def _interpolated(name: str, function: Callable[..., Any], x: Any, size: Any, *rest: Any) -> Any:
    """Either `size` is None and the last argument lists the scales, or the scales come singly."""
    count = 0 if name in _NEAREST else 1  # of arguments before the scales: align_corners
    options, scales = rest[:count], list(rest[count:])
    lengths = x.shape[2:]
    if size is None:
        (scales,) = scales
        size = [torch.sym_int(n * scale) for n, scale in zip(lengths, scales, strict=True)]
    elif not any(scales) and x.is_floating_point():
        return function(x, size, *rest)
    scales = [*scales, *[None] * (len(lengths) - len(scales))]
    for axis, scale in enumerate(scales):
        if scale is not None and scale != int(scale):
            for factor in _factors_that_override(name, x, size):
                if size[axis] == factor * lengths[axis]:
                    scales[axis] = float(factor)
    operator = getattr(aten, name).default
    if x.is_floating_point() or name in _NEAREST:
        return operator(x, size, *options, *scales)
    # The kernels round bytes after each axis. They stay whole if autograd does not see them.
    with torch._C._AutoDispatchBelowAutograd():
        return operator(x, size, *options, *scales)


def _factors_that_override(name: str, x: Any, size: Sequence[int]) -> Sequence[int]:
    """Where an axis grows by exactly one of these, PyTorch's kernel ignores the given scale."""
    if name not in _NEAREST:
        return [1] if name in _LINEAR else []
    layout = torch.channels_last if x.ndim == 4 else torch.channels_last_3d
    is_channels_last = x.shape[1] >= _MANY_CHANNELS and x.is_contiguous(memory_format=layout)
    return [1, 2] if is_channels_last or (x.ndim == 4 and sum(size) <= _SMALL_IMAGE) else []
