"""The tensors that a program has taken as constants, and a quick test of whether they still are."""

from collections.abc import Mapping, Sequence
from typing import Any

from tensorsched.frontends.torch.tensors import Order, as_array

# Each costs a cache miss in every call.
_SAMPLES = 8


class Weights:
    """Tensors are known by their positions among a call's values.

    PyTorch counts the writes to a tensor, but not those through `.data` or NumPy, nor any to a
    tensor made in inference mode. A few elements of each show most of these.
    """

    def __init__(self, values: Sequence[Any], orders: Mapping[int, Order]) -> None:
        self.arrays = {n: as_array(values[n], order) for n, order in orders.items()}
        self._counted = [n for n in orders if not values[n].is_inference()]
        flat = [array.reshape(-1) for array in self.arrays.values()]
        self._samples = [each[::-1][:: max(-(-each.size // _SAMPLES), 1)] for each in flat]
        self._addresses, self._versions = self._addresses_of(values), self._versions_of(values)
        self._contents = self._sampled()

    def changed(self, values: Sequence[Any]) -> list[int]:
        # First, since the memory of a tensor that has moved may not be read.
        if (addresses := self._addresses_of(values)) != self._addresses:
            return _differing([*self.arrays], addresses, self._addresses)
        if (versions := self._versions_of(values)) != self._versions:
            return _differing(self._counted, versions, self._versions)
        if (contents := self._sampled()) != self._contents:
            return _differing([*self.arrays], contents, self._contents)
        return []

    def _addresses_of(self, values: Sequence[Any]) -> list[int]:
        return [values[n].data_ptr() for n in self.arrays]

    def _versions_of(self, values: Sequence[Any]) -> list[int]:
        return [values[n]._version for n in self._counted]

    def _sampled(self) -> list[bytes]:
        return [each.tobytes() for each in self._samples]


def _differing(positions: Sequence[int], new: Sequence[Any], old: Sequence[Any]) -> list[int]:
    return [n for n, a, b in zip(positions, new, old, strict=True) if a != b]
