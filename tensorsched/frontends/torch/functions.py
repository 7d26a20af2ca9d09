"""`ts.to_torch`: a function of arrays as a differentiable function of PyTorch's tensors."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from tensorsched.errors import ComputeError
from tensorsched.frontends.entries import Entries
from tensorsched.frontends.jit import Jitted, jit
from tensorsched.frontends.python.calls import called
from tensorsched.frontends.torch.tensors import (
    TYPE_NAMES,
    ReadOnly,
    as_array,
    on_device,
    tensor_from,
)
from tensorsched.frontends.transforms.gradients import vjp
from tensorsched.frontends.transforms.values import leaves_in, with_leaves
from tensorsched.language.arguments import is_on_a_gpu


class Differentiable:
    """A jitted function that autograd can call. Each of its pullbacks is a `Differentiable` too, so
    it has derivatives of every order."""

    def __init__(self, jitted: Jitted) -> None:
        self.jitted, self._pullbacks = jitted, dict[Any, Differentiable]()
        self._on_gpus: dict[str, Jitted] = {}

    def jitted_for(self, device: Any) -> Jitted:
        """Tensors on a GPU are computed there, whatever the target is."""
        if device.type == "cpu":
            return self.jitted
        if (target := str(device)) not in self._on_gpus:
            own = self._on_gpus[target] = copy.copy(self.jitted)
            own._options, own._entries = own._options._replace(target=target), Entries()
        return self._on_gpus[target]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = _Call(self, args, kwargs)
        tensors = iter(_Node.apply(call, *call.tensors))
        return with_leaves(call.returned, lambda x: next(tensors) if x is _TENSOR else x)

    def pullback(self, wanted: tuple[bool, ...]) -> "Differentiable":
        """A function of the results' cotangents and of the arguments. It gives a cotangent for each
        leaf of the arguments whose flag in `wanted` is set."""

        def run(cotangents: Sequence[Any], /, *args: Any, **kwargs: Any) -> Any:
            def forward(*primals: Any) -> list[Any]:
                rest, flags = iter(primals), iter(wanted)
                own, named = with_leaves((args, kwargs), lambda x: next(rest) if next(flags) else x)
                results = leaves_in(called(self.jitted, *own, **named))
                return [x for x, g in zip(results, cotangents, strict=True) if g is not None]

            leaves = zip(leaves_in((args, kwargs)), wanted, strict=True)
            _, back = vjp(forward, *(x for x, is_wanted in leaves if is_wanted))
            return back([each for each in cotangents if each is not None])

        if wanted not in self._pullbacks:
            self._pullbacks[wanted] = Differentiable(own := Jitted(run, (), self.jitted._options))
            own._static = {x + 1 if isinstance(x, int) else x for x in self.jitted._static}
        return self._pullbacks[wanted]


_TENSOR = object()


class _Call:
    """One call's arguments and results, with a mark in the place of each tensor."""

    def __init__(self, function: Differentiable, args: Any, kwargs: Any) -> None:
        self.function, self.returned = function, None
        self.tensors = [x for x in leaves_in((args, kwargs)) if isinstance(x, torch.Tensor)]
        self.given = with_leaves((args, kwargs), _marked_or_copied)
        self.device = next((x.device for x in self.tensors if x.is_cuda), torch.device("cpu"))
        for x in self.tensors:
            if (
                not (x.is_cpu or x.device == self.device)
                or x.layout != torch.strided
                or x.dtype not in TYPE_NAMES
            ):
                raise TypeError(
                    f"a tensor holds {x.dtype} on {x.device}, as {x.layout}. Give dense tensors of "
                    "bools, integers or real floats, on the CPU or on one GPU"
                )

    def arguments(self, values: Sequence[Any]) -> Any:
        rest = iter(values)
        return with_leaves(self.given, lambda x: next(rest) if x is _TENSOR else x)


def _marked_or_copied(leaf: Any) -> Any:
    """Autograd would not notice if one of NumPy's arrays changed before the backward pass."""
    if isinstance(leaf, np.ndarray):
        (leaf := leaf.copy()).flags.writeable = False
    return _TENSOR if torch.is_tensor(leaf) else leaf


class _Node(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, call: _Call, *tensors: Any) -> tuple[Any, ...]:
        context.call, call.tensors = call, []
        context.save_for_backward(*tensors)
        context.set_materialize_grads(False)
        args, kwargs = call.arguments([*map(_read_only, tensors)])
        jitted = call.function.jitted_for(call.device)
        returned, results = _without_outer_parameters(jitted, args, kwargs), []

        def marked(leaf: Any) -> Any:
            if not isinstance(leaf, np.ndarray | np.generic) and not is_on_a_gpu(leaf):
                return leaf
            result = np.asarray(leaf) if isinstance(leaf, np.generic) else leaf
            results.append(tensor_from(result, None, call.device))
            return _TENSOR

        call.returned = with_leaves(returned, marked)
        context.mark_non_differentiable(*(x for x in results if not x.is_floating_point()))
        return tuple(results)

    @staticmethod
    def backward(context: Any, *cotangents: Any) -> tuple[Any, ...]:
        call, needs = context.call, context.needs_input_grad[1:]
        flags, given = iter(needs), iter(cotangents)
        wanted = tuple(x is _TENSOR and next(flags) for x in leaves_in(call.given))
        seeds = [next(given) if x is _TENSOR else None for x in leaves_in(call.returned)]
        args, kwargs = call.arguments(context.saved_tensors)
        found = iter(call.function.pullback(wanted)(seeds, *args, **kwargs))
        return None, *(next(found) if is_needed else None for is_needed in needs)


def _without_outer_parameters(jitted: Jitted, args: Any, kwargs: Any) -> Any:
    """Only in grad mode does PyTorch refuse to make an array of a tensor that needs gradients."""
    try:
        with torch.enable_grad():
            return jitted(*args, **kwargs)
    except RuntimeError as error:
        if "requires grad" not in str(error):
            raise
        raise ComputeError(
            "the function takes a tensor that needs gradients from outside its arguments, and "
            "would freeze it. Pass it as an argument."
        ) from error


def _read_only(tensor: Any) -> Any:
    """The function may not write to it, since autograd would not know of the write."""
    if tensor.is_cuda:
        return ReadOnly(on_device(tensor, None), None)
    array = as_array(tensor.detach())
    array.flags.writeable = False
    return array


def for_tensors(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo leaves the result alone, since it could not trace compiled code."""
    differentiable = Differentiable(function if isinstance(function, Jitted) else jit(function))

    @functools.wraps(function, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return differentiable(*args, **kwargs)

    hidden: Callable[..., Any] = torch.compiler.disable(wrapper)
    return hidden
