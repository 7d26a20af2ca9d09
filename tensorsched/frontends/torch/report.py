"""Tells the user, once, what stays with PyTorch."""

import warnings
from collections.abc import Hashable, Mapping

from torch.fx import Node

from tensorsched.frontends.torch.nodes import line_of, name_of

_told: set[Hashable] = set()


def operators(reasons: Mapping[Node, str]) -> None:
    """A graph that is captured again, as for another shape, has nothing new to tell."""
    places = {(name_of(node), reason, line_of(node)): None for node, reason in reasons.items()}
    new = {place[:2]: place[2] for place in reversed(places) if place not in _told}
    _told.update(places)
    if new:
        lines = [
            f"  {name}{line and f' ({line})'}: {reason}"
            for (name, reason), line in sorted(new.items())
        ]
        warnings.warn("\n".join(["tensorsched leaves these to PyTorch:", *lines]), stacklevel=1)


def gradients() -> None:
    if gradients not in _told:
        _told.add(gradients)
        warnings.warn(
            "tensorsched leaves graphs that need gradients to PyTorch. For inference, call the "
            "model under torch.no_grad() or torch.inference_mode().",
            stacklevel=1,
        )


def forget() -> None:
    _told.clear()
