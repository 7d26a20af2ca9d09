"""The tensors that a program has taken as constants, and the test of whether they still are."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tensorsched.frontends.torch import report
from tensorsched.frontends.torch.tensors import Order, borrowed_array
from tensorsched.frontends.torch.tripwires import is_flagged, tripwire_of

# A weight of up to so many bytes is compared whole in each call. That covers the biases and norms
# of common networks, and leaves their storage untouched.
SMALL_BYTES = 1 << 14
# From this size, comparing a weight in each call is slow enough to tell the user.
_SLOW_BYTES = 1 << 20


class Weights:
    """Tensors are known by their positions among a call's values."""

    def __init__(self, values: Sequence[Any], orders: Mapping[int, Order]) -> None:
        tensors = {id(each): each for each in values if isinstance(each, torch.Tensor)}
        users = Counter(each.untyped_storage()._cdata for each in tensors.values())
        self._large = {
            n: _Large(values[n], order, users[values[n].untyped_storage()._cdata])
            for n, order in orders.items()
            if values[n].nbytes > SMALL_BYTES
        }
        # Only now, since watching a weight may have moved its storage.
        self.arrays = {n: borrowed_array(values[n], order) for n, order in orders.items()}
        self._addresses = self._addresses_of(values)
        # Those of the large weights tell one model from another.
        self.addresses = {values[n].const_data_ptr() for n in self._large}
        self._small = [n for n in orders if n not in self._large]
        self._memory = [_bytes_of(self.arrays[n]) for n in self._small]
        self._copies = [*map(bytearray, self._memory)]

    def changed(self, values: Sequence[Any]) -> list[int]:
        # First, since the memory of a tensor that has moved may not be read.
        if (addresses := self._addresses_of(values)) != self._addresses:
            return _differing([*self.arrays], addresses, self._addresses)
        changed = [n for n, weight in self._large.items() if not weight.is_same(values[n])]
        if self._copies != self._memory:  # A bytearray on the left compares by memcmp.
            changed += _differing(self._small, self._copies, self._memory)
        return changed

    def _addresses_of(self, values: Sequence[Any]) -> list[int]:
        return [values[n].const_data_ptr() for n in self.arrays]


class _Large:
    """A weight that is read again only when its tripwire says that it may have changed.

    Some reads trip it too, such as `torch.save`, so a digest of the contents has the last word.
    While no tripwire can be armed, each call compares the weight with a copy.
    """

    def __init__(self, tensor: Any, order: Order, known_users: int) -> None:
        self._wire, self._known_users = tripwire_of(tensor), known_users
        epoch = self._wire.arm(tensor, known_users)
        self._memory = _bytes_of(borrowed_array(tensor, order))
        self._digest = hashlib.sha256(self._memory).digest()
        self._copy: bytearray | None = None
        self._trust_from(epoch)

    def is_same(self, tensor: Any) -> bool:
        if is_flagged(tensor) and self._wire.epoch == self._epoch:
            return True
        epoch, copy = self._wire.arm(tensor, self._known_users), self._copy
        if copy is None:
            is_same = hashlib.sha256(self._memory).digest() == self._digest
        else:
            is_same = copy == self._memory
        if is_same:
            self._trust_from(epoch)
            if epoch is None and len(self._memory) >= _SLOW_BYTES:
                report.compared_weight()
        return is_same

    def _trust_from(self, epoch: int | None) -> None:
        self._epoch = epoch
        if epoch is not None:
            self._copy = None
        elif self._copy is None:
            self._copy = bytearray(self._memory)


def _bytes_of(array: NDArray[Any]) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _differing(positions: Sequence[int], new: Sequence[Any], old: Sequence[Any]) -> list[int]:
    return [n for n, a, b in zip(positions, new, old, strict=True) if a != b]
