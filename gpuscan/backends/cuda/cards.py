"""What is known of a GPU, and the launch settings that follow from it."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ...jit.source import Target

KB = 1024

# Shared memory and resident threads of one multiprocessor, by architecture.
_LIMITS = {75: (64, 1024), 80: (164, 2048), 87: (164, 1536), 90: (228, 2048)}
_LIMITS |= {100: (228, 2048), 103: (228, 2048), 107: (228, 1024), 110: (228, 1536)}
_OTHER_LIMITS = (100, 1536)


@dataclass(frozen=True)
class Card:
    """Kernels depend on `arch` and `name` alone, so they can be built where the GPU is not."""

    arch: int
    name: str | None = None
    multiprocessors: int = 1
    l2_bytes: int = 0

    @property
    def target(self) -> Target:
        return Target(self.arch, self.name)

    @property
    def shared_bytes(self) -> int:
        return _LIMITS.get(self.arch, _OTHER_LIMITS)[0] * KB

    @property
    def threads(self) -> int:
        return _LIMITS.get(self.arch, _OTHER_LIMITS)[1]


@functools.cache
def card_at(index: int) -> Card:
    found = torch.cuda.get_device_properties(index)
    arch = found.major * 10 + found.minor
    if arch < 75:
        raise RuntimeError(f"gpuscan needs sm_75 or newer, and {found.name} is sm_{arch}")
    return Card(arch, found.name, found.multi_processor_count, found.L2_cache_size)


class Settings(NamedTuple):
    strategy: str
    tile_bytes: int  # of shared memory; the block size follows from the dtypes
    warps: int


SIZES = ("small", "medium", "large", "huge")
SMALL, MEDIUM, LARGE = 2**21, 2**23, 2**26  # the most elements


def size_class(elements: int) -> str:
    return SIZES[(elements > SMALL) + (elements > MEDIUM) + (elements > LARGE)]


class Row(NamedTuple):
    arch: int
    gigabytes_a_second: int
    multiprocessors: int
    strategy: str = "lookback"  # of large calls


# From the data sheets. The first row of an architecture also serves its other cards.
TABLE = {
    "T4": Row(75, 320, 40),
    "A100": Row(80, 2039, 108, strategy="persistent"),  # as in published contest entries
    "A10": Row(86, 600, 72),
    "L4": Row(89, 300, 58),
    "H100": Row(90, 3350, 132),
    "H200": Row(90, 4800, 132),
    "B200": Row(100, 8000, 148),
    "B300": Row(103, 8000, 160),
    "5090": Row(120, 1792, 170),
}
# Those that tiles were fitted on. A PCIe or NVL card, or a MIG slice, has another name.
MEASURED_NAMES = ("NVIDIA H100 80GB HBM3", "NVIDIA H200")

_WARPS = 4
_SMALL_TILE, _LEAST_TILE, _USUAL_TILE = 8 * KB, 16 * KB, 32 * KB
_FEWEST_RESIDENT_TILES = 3


def row_for(card: Card) -> Row:
    """The card's own row, else that of its architecture or of the nearest one."""
    for name, row in TABLE.items():
        if row.arch == card.arch and re.search(rf"\b{name}\b", card.name or ""):
            return row
    return min(TABLE.values(), key=lambda row: abs(row.arch - card.arch))


def is_measured(card: Card) -> bool:
    return card.name in MEASURED_NAMES and card.multiprocessors == row_for(card).multiprocessors


def settings_for(card: Card, size: str, has_long_rows: bool) -> Settings:
    """A tile holds what its multiprocessor moves in a microsecond.

    Beyond the usual size that pays only in huge scans of long rows, where tiles wait the longest.
    """
    if size == "small":
        return Settings("lookback", _SMALL_TILE, _WARPS)
    row = row_for(card)
    most = _USUAL_TILE
    if size == "huge" and has_long_rows:
        most = card.shared_bytes // _FEWEST_RESIDENT_TILES
    tile = _LEAST_TILE
    while tile < 1000 * row.gigabytes_a_second / row.multiprocessors and 2 * tile <= most:
        tile *= 2
    strategy = "lookback" if size == "medium" else row.strategy
    return Settings(strategy, tile, _WARPS * max(tile // _USUAL_TILE, 1))
