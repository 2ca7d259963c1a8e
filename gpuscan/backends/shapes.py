"""The shape of a tile, chosen by a model of what it costs. The weights are fitted on Hopper."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

MOST_PACKED_COLUMNS = 128
_MOST_SCRATCH = 0.04  # of the input


class Shape(NamedTuple):
    rows: int
    positions: int
    columns: int

    def counts(self, extent: Shape) -> Shape:
        """How many such tiles cover each side of `extent`."""
        return Shape(*(-(-whole // part) for whole, part in zip(extent, self)))

    def team(self, threads: int) -> int:
        """The lanes that join the tiles of one line."""
        return max(min(32, threads // (self.rows * self.columns)), 1)

    def levels(self, threads: int, steps: int) -> int:
        """Of the tree above the tiles, for a line of so many."""
        bits_a_level = max(self.team(threads).bit_length() - 1, 1)
        return -(-(steps - 1).bit_length() // bits_a_level)

    def slot_bytes(self, state_words: int, packed: int) -> int:
        """The most scratch in which a tile publishes its totals: whole cache lines."""
        return -(-(packed or self.rows * self.columns) * state_words * 8 // 128) * 128


@dataclass(frozen=True)
class Terrain:
    """What the tiles must cover."""

    extent: Shape
    itemsize: int
    state_words: int
    is_aligned: bool  # every run of memory starts on a 32-byte sector
    can_pack: bool  # positions follow one another in memory with no gap

    def packed_columns(self, shape: Shape, threads: int) -> int:
        """The real number of columns if the tile is one run of memory and that helps; else 0."""
        columns = self.extent.columns
        is_run = self.can_pack and shape.rows == 1 and columns <= shape.columns < threads
        helps = 1 < columns < shape.columns or 1 < columns < 16 / self.itemsize
        return columns if is_run and helps and columns <= MOST_PACKED_COLUMNS else 0

    def cost(self, shape: Shape, threads: int) -> float:
        """Time relative to a copy, roughly."""
        extent, counts = self.extent, shape.counts(self.extent)
        tiles, elements = math.prod(counts), math.prod(extent)
        padding = tiles * math.prod(shape) / elements
        if packed := self.packed_columns(shape, threads):
            padding *= (packed / shape.columns) ** 0.75  # idle threads, but no idle memory
        if counts.columns > 1:
            run = shape.columns * self.itemsize
        else:
            run = extent.columns * shape.positions * self.itemsize
            run *= shape.rows if counts.positions == 1 else 1
        short_runs = 1 + (16 * (run < 128) + 1 if self.is_aligned else 64) / run
        if counts.positions == 1:
            return short_runs * max(0.9 + 0.1 * padding, 0.42 * padding)
        # A waiting tile holds its shared memory, so padding costs more.
        waiting = 1.08 + 0.03 * max(shape.levels(threads, counts.positions) - 3, 0)
        waiting += 0.02 * math.log2(shape.rows)  # each row waits on its own
        scratch = tiles * shape.slot_bytes(self.state_words, packed) / (elements * self.itemsize)
        return short_runs * (0.6 + 0.4 * padding) * waiting + 1000 * max(scratch - _MOST_SCRATCH, 0)


def candidates(extent: Shape, block_size: int, threads: int, is_small: bool) -> Iterator[Shape]:
    """Small problems choose among few shapes, because there a build costs more than it saves."""
    if is_small:
        widths = [1 if extent.columns == 1 else min(threads // 4, 32)]
        lengths = [min(32, block_size // widths[0]), block_size // widths[0]]
    else:
        widths = [1 << n for n in range(extent.columns > 1, 17) if 1 << n < 2 * extent.columns]
        lengths = [1 << n for n in range(17)]
    for columns in widths:
        for positions in lengths:
            shape = Shape(block_size // (positions * columns), positions, columns)
            if shape.rows >= 1 and (positions >= extent.positions or shape.team(threads) > 1):
                yield shape
