"""What a kernel's accesses would cost a GPU's memory, from the simulator's log of them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tensorsched.codegen.module import Launch
from tensorsched.schedule.threads import WARP

SECTOR_BYTES, BANKS, BANK_BYTES = 32, 32, 4
# Blocks are alike but for the edges, so a few are counted, each up to this many accesses.
SAMPLED_BLOCKS, LOGGED_ACCESSES = 16, 1 << 22

_Numbers = NDArray[np.int64]


@dataclass(frozen=True)
class Traffic:
    """One kernel's counts. `sectors` and `bank_conflicts` are scaled up from a sample of blocks."""

    name: str
    blocks: int
    threads: int
    shared_bytes: int
    sectors: int
    """Pieces of 32 bytes of global memory that the warps' loads and stores touch."""
    sector_use: float
    """The share of those bytes that they asked for."""
    bank_conflicts: int
    """Extra turns that shared memory takes because lanes want different words of one bank."""


class Counter:
    def __init__(self, launch: Launch) -> None:
        self._launch, self.log = launch, np.empty((LOGGED_ACCESSES, 4), np.int64)
        # Steps of the golden ratio fall evenly on the rows and columns of any grid.
        spread = (int(n * 0.6180339887 % 1 * launch.blocks) for n in range(SAMPLED_BLOCKS))
        self.blocks = set(spread if launch.blocks > SAMPLED_BLOCKS else range(launch.blocks))
        self._widths = np.array([site.width for site in launch.sites])
        self._spaces = np.array([site.space for site in launch.sites])
        self._sectors = self._used = self._conflicts = 0

    def add(self, count: int, bulk_bytes: int) -> None:
        """One block's log. A warp's request is its lanes' nth access at a site in an epoch."""
        self._sectors += -(-bulk_bytes // SECTOR_BYTES)
        self._used += bulk_bytes
        if not count:
            return
        epoch, site, thread, offset = self.log[:count].T
        place = epoch * len(self._widths) + site
        turn = _occurrence(place * self._launch.threads + thread)
        request = _numbered(_numbered(place * WARP + thread // WARP) * count + turn)
        width = self._widths[site]

        far = (self._spaces == "global")[site]
        self._sectors += len(_distinct(request[far], offset[far] // SECTOR_BYTES))
        self._used += int(width[far][_distinct(request[far], offset[far])].sum())

        # Wide accesses go as many lanes at a time as fill the banks, each on a run of them.
        near = (self._spaces == "shared")[site]
        word = np.maximum(width[near], BANK_BYTES)
        together = BANKS * BANK_BYTES // word
        phase = request[near] * WARP + thread[near] % WARP // together
        kept = _distinct(phase, offset[near] // word)
        banks, loads = np.unique(
            (phase * BANKS + offset[near] // word % together)[kept], return_counts=True
        )
        if len(banks):
            starts = np.unique(banks // BANKS, return_index=True)[1]
            self._conflicts += int((np.maximum.reduceat(loads, starts) - 1).sum())

    def traffic(self) -> Traffic:
        launch, scale = self._launch, self._launch.blocks / len(self.blocks)
        return Traffic(
            launch.name,
            launch.blocks,
            launch.threads,
            launch.shared_bytes,
            sectors=round(self._sectors * scale),
            sector_use=self._used / (self._sectors * SECTOR_BYTES) if self._sectors else 1.0,
            bank_conflicts=round(self._conflicts * scale),
        )


def _numbered(keys: _Numbers) -> _Numbers:
    return np.unique(keys, return_inverse=True)[1]


def _occurrence(keys: _Numbers) -> _Numbers:
    """How many times each key has come before."""
    order, found = np.argsort(keys, kind="stable"), np.empty_like(keys)
    found[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return found


def _distinct(major: _Numbers, minor: _Numbers) -> _Numbers:
    """Where each different pair first stands."""
    return np.unique(major * (minor.max(initial=0) + 1) + minor, return_index=True)[1]
