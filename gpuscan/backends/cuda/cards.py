"""What is known of a GPU, and the table of launch settings by GPU and size."""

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
_LIMITS |= {100: (228, 2048), 103: (228, 2048), 110: (228, 1536)}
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


SIZES = ("small", "medium", "large")
SMALL, MEDIUM = 2**21, 2**23  # the most elements


def size_class(elements: int) -> str:
    return SIZES[(elements > SMALL) + (elements > MEDIUM)]


class Row(NamedTuple):
    arch: int
    measured: bool
    small: Settings
    medium: Settings
    large: Settings


_SMALL = Settings("lookback", 8 * KB, 4)
_MEDIUM = Settings("lookback", 16 * KB, 4)
_LARGE = Settings("lookback", 32 * KB, 4)

TABLE = {
    "H100": Row(90, True, _SMALL, _LARGE, _LARGE),
    "H200": Row(90, True, _SMALL, _LARGE, _LARGE),
    # The rest are unmeasured, and follow published contest entries; `gpuscan tune` measures.
    "A100": Row(80, False, _SMALL, _LARGE, _LARGE._replace(strategy="persistent")),
    "B200": Row(100, False, _SMALL, _LARGE, _LARGE._replace(strategy="two_pass")),
    "L4": Row(89, False, _SMALL, _MEDIUM, _MEDIUM),
}


def row_for(card: Card) -> Row:
    """The card's own row, else that of its architecture, else one that suits its memory."""
    rows = {name: row for name, row in TABLE.items() if row.arch == card.arch}
    for name, row in rows.items():
        if re.search(rf"\b{name}\b", card.name or ""):
            return row
    if rows:
        return next(iter(rows.values()))._replace(measured=False)
    large = _LARGE if card.shared_bytes >= 160 * KB else _MEDIUM
    return Row(card.arch, False, _SMALL, large, large)
