"""Steps in where PyTorch takes a function apart before any table of decompositions is asked.

Its decompositions of interpolation do not always give what its kernels give, and that of `rms_norm`
would hide the normalisation from us.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode, redispatch_function

from tensorsched.frontends.torch.attention import attention_on_a_gpu

aten = torch.ops.aten

RMS_NORM = "tensorsched.rms_norm"
_NEAREST = "upsample_nearest2d", "upsample_nearest3d"
_SMOOTH = "upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"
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
        if function is functional.scaled_dot_product_attention:
            found = attention_on_a_gpu(*args, **kwargs)
            return function(*args, **kwargs) if found is None else found
        is_on_a_gpu = function is functional.multi_head_attention_forward and args[0].is_cuda
        if is_on_a_gpu or function in (functional.interpolate, functional.rms_norm):
            with self:  # These call the functions that we look for.
                return redispatch_function(function, types, args, kwargs)
        name = getattr(function, "__name__", "").partition(".")[0]
        if name not in (*_NEAREST, *_SMOOTH, "rms_norm") or kwargs or not _is_for_inference(args):
            return function(*args, **kwargs)
        if name == "rms_norm":
            return _whole_rms_norm(*args, *[None] * (4 - len(args)))
        if not args[0].is_cpu:  # What follows imitates PyTorch's kernels for a CPU.
            return function(*args)
        return (_nearest if name in _NEAREST else _smooth)(getattr(aten, name).default, *args)


def _is_for_inference(args: Sequence[Any]) -> bool:
    tensors = [each for each in args if isinstance(each, torch.Tensor)]
    needs_gradients = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
    return not needs_gradients and not (args[0].is_cuda and torch.is_autocast_enabled("cuda"))


def _size_and_scales(x: Any, size: Any, scales: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Either the scales come singly, or one argument lists them, and then `size` may be None."""
    if scales and isinstance(scales[0], list | tuple):
        scales = scales[0]
    if size is None:
        pairs = zip(x.shape[2:], scales, strict=True)
        size = [n * int(by) if by == int(by) else torch.sym_int(n * by) for n, by in pairs]
    return list(size), [*scales, *[None] * (len(size) - len(scales))]


def _smooth(operator: Any, x: Any, size: Any, align_corners: bool, *scales: Any) -> Any:
    """The operator stays whole if autograd does not see it."""
    size, each_scale = _size_and_scales(x, size, scales)
    with torch._C._AutoDispatchBelowAutograd():
        return operator(x, size, align_corners, *each_scale)


def _nearest(operator: Any, x: Any, size: Any, *scales: Any) -> Any:
    """The channels-last kernel ignores the scale of an axis that keeps or doubles its length."""
    size, each_scale = _size_and_scales(x, size, scales)
    for axis, scale in enumerate(each_scale):
        if scale is not None and scale != int(scale):
            for factor in 1, 2:
                if size[axis] == factor * x.shape[axis + 2] and _is_channels_last_kernel(x, size):
                    each_scale[axis] = float(factor)
    return operator(x, size, *each_scale)


def _is_channels_last_kernel(x: Any, size: Sequence[int]) -> bool:
    layout = torch.channels_last if x.ndim == 4 else torch.channels_last_3d
    is_channels_last = x.shape[1] >= _MANY_CHANNELS and x.is_contiguous(memory_format=layout)
    return bool(is_channels_last or (x.ndim == 4 and sum(size) <= _SMALL_IMAGE))
