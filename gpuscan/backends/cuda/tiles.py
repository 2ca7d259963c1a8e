"""How a call is cut into tiles. `include/gpu/tile.cuh` has the same arithmetic."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

from .layouts import CACHE_LINE_BYTES

WARP = 32
MAX_CLUSTER_SIZE = 8  # blocks
_SLOT_BYTES_PER_WORD = 8  # each 32-bit word of a published total lies beside the call's tag

# How vectors get to shared memory: by `cp.async`; by that with L2's evict-first policy; or through
# registers, with that policy unless the input is huge.
Loads = Literal["plain", "evict_first", "streaming"]


class Shape(NamedTuple):
    rows: int
    positions: int
    columns: int

    @property
    def lines(self) -> int:
        return self.rows * self.columns

    def counts(self, extent: Shape) -> Shape:
        """How many such tiles cover each side of `extent`."""
        return Shape(*[-(-whole // side) for whole, side in zip(extent, self)])

    def chunk(self, threads: int) -> int:
        """The consecutive positions that one thread takes."""
        return min(self.positions, math.prod(self) // threads)

    def groups_per_line(self, threads: int) -> int:
        """The warps that share one line."""
        return max(self.positions // self.chunk(threads) // max(WARP // self.columns, 1), 1)

    def largest_team(self, threads: int) -> int:
        """The most lanes that can do one line's look-back."""
        return max(min(WARP, threads // self.lines), 1)


def levels_of(team: int, tiles_per_line: int) -> int:
    """The height of the tree above the tiles. A node has a child for each lane of a team."""
    bits_per_level = max(team.bit_length() - 1, 1)
    return -(-(tiles_per_line - 1).bit_length() // bits_per_level)


class Size(NamedTuple):
    block_size: int  # elements in a tile
    warps: int


class Tiling(NamedTuple):
    """A CUDA variant's settings, which are the parameters of `scan.cu.j2`."""

    strategy: str
    shape: Shape
    packed: int  # the tensor's columns, if they are so few that a tile is contiguous; else 0
    warps: int
    team: int
    levels: int  # 0 if a tile holds whole lines
    blocks_per_sm: int  # how many blocks the compiler must fit on a multiprocessor
    state_words: int  # the size of a state in 32-bit words, at most
    long_strides: bool  # strides may reach 2^31
    batched: bool  # there may be several batches
    early_exit_step: int  # a thread checks this often whether its line has ended; 0 for never
    keeps_totals: bool  # a thread keeps its partial totals in registers, to compute them only once
    loads: Loads

    @property
    def size(self) -> Size:
        return Size(math.prod(self.shape), self.warps)

    @property
    def slot_bytes(self) -> int:
        """The scratch memory in which a tile publishes its totals, at most: whole cache lines."""
        size = (self.packed or self.shape.lines) * self.state_words * _SLOT_BYTES_PER_WORD
        return -(-size // CACHE_LINE_BYTES) * CACHE_LINE_BYTES
