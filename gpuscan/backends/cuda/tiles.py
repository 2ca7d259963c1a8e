"""How a call is cut into tiles. `gpu/tile.cuh` has the same arithmetic."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..access import CACHE_LINE_BYTES

WARP = 32
_SLOT_WORD_BYTES = 8  # 4 of a total, beside 4 of the call's tag


class Shape(NamedTuple):
    rows: int
    positions: int
    columns: int

    @property
    def lines(self) -> int:
        return self.rows * self.columns

    def counts(self, extent: Shape) -> Shape:
        """How many such tiles cover each side of `extent`."""
        return Shape(*[-(-whole // part) for whole, part in zip(extent, self)])

    def chunk(self, threads: int) -> int:
        return min(self.positions, math.prod(self) // threads)

    def team(self, threads: int) -> int:
        """The lanes that join the tiles of one line."""
        return max(min(WARP, threads // self.lines), 1)

    def levels(self, threads: int, steps: int) -> int:
        """Of the tree above the tiles, for a line of so many."""
        bits_a_level = max(self.team(threads).bit_length() - 1, 1)
        return -(-(steps - 1).bit_length() // bits_a_level)


class Tiling(NamedTuple):
    """The template parameters of `scan.cu.j2`, which explains them."""

    strategy: str
    shape: Shape
    packed: int
    warps: int
    team: int
    levels: int
    blocks_per_sm: int
    state_words: int
    long_strides: bool
    batched: bool
    part: int
    keeps_totals: bool
    streams: bool

    @property
    def slot_bytes(self) -> int:
        """The most scratch in which a tile publishes its totals: whole cache lines."""
        size = (self.packed or self.shape.lines) * self.state_words * _SLOT_WORD_BYTES
        return -(-size // CACHE_LINE_BYTES) * CACHE_LINE_BYTES
