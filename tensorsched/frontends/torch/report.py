"""Tells the user, once, what stays with PyTorch or makes calls slow."""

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


def compared_weight() -> None:
    _tell_once(
        "A large weight may be written to without PyTorch knowing, so tensorsched compares all of "
        "it in each call, which is slow. It lies in shared memory or NumPy's, or a NumPy array or "
        "a loaded state dict still refers to it. Drop that reference, or give the weight memory "
        "of its own with p.data = p.data.clone()."
    )


def _tell_once(message: str) -> None:
    if message not in _told:
        _told.add(message)
        warnings.warn(message, stacklevel=1)


def forget() -> None:
    _told.clear()
