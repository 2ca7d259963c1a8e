"""The shape of a tile, chosen by a model of what it costs. The weights are fitted on Hopper."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

WARP = 32
MOST_PACKED_COLUMNS = 128
SECTOR_BYTES = 32
_CACHE_LINE_BYTES = 128
_VECTOR_BYTES = 16
_SLOT_WORD_BYTES = 8  # 4 of a total, beside 4 of the call's tag
_LONGEST_SIDE_BITS = 16

# Each run of memory costs as much as this many more bytes.
_ALIGNED_RUN_BYTES = 1
_PART_OF_A_CACHE_LINE_BYTES = 16  # on top, for a run shorter than a cache line
_MISALIGNED_RUN_BYTES = 64

# What a tile's unused elements cost, as shares of a used one's time.
_PADDING_WEIGHT = 0.1
_WAITING_PADDING_WEIGHT = 0.4  # a tile that waits for others holds its shared memory meanwhile
_PACKED_RELIEF = 0.75  # an exponent: packing leaves threads idle, but no memory

_INSTRUCTIONS_A_BYTE = 7  # as many take as long as moving it
_CHUNK_INSTRUCTIONS = 60
_TOLERATED_PADDING = 1.1
_SHORTEST_PART = 8
_OVERLAP = 4  # memory and arithmetic add as this power

# What waiting for the earlier tiles of a line adds.
_WAITING = 1.08
_FREE_LEVELS = 3
_EACH_FURTHER_LEVEL = 0.03
_EACH_DOUBLING_OF_ROWS = 0.02  # each row waits on its own

_MOST_SCRATCH = 0.04  # of the inputs
_EXCESS_SCRATCH_WEIGHT = 1000  # so that nothing outweighs it


class Shape(NamedTuple):
    rows: int
    positions: int
    columns: int

    def counts(self, extent: Shape) -> Shape:
        """How many such tiles cover each side of `extent`."""
        return Shape(*[-(-whole // part) for whole, part in zip(extent, self)])

    def chunk(self, threads: int) -> int:
        return min(self.positions, math.prod(self) // threads)

    def team(self, threads: int) -> int:
        """The lanes that join the tiles of one line."""
        return max(min(WARP, threads // (self.rows * self.columns)), 1)

    def levels(self, threads: int, steps: int) -> int:
        """Of the tree above the tiles, for a line of so many."""
        bits_a_level = max(self.team(threads).bit_length() - 1, 1)
        return -(-(steps - 1).bit_length() // bits_a_level)

    def slot_bytes(self, state_words: int, packed: int) -> int:
        """The most scratch in which a tile publishes its totals: whole cache lines."""
        size = (packed or self.rows * self.columns) * state_words * _SLOT_WORD_BYTES
        return -(-size // _CACHE_LINE_BYTES) * _CACHE_LINE_BYTES


class Traffic(NamedTuple):
    """How one operand moves."""

    itemsize: int
    share: float  # its elements for each of the call's
    run_sides: tuple[int, ...]  # those of a tile that follow one another in its memory
    is_aligned: bool  # every run of memory starts on a 32-byte sector
    instructions: float  # for each element
    is_staged: bool
    packs: bool

    def run_bytes(self, shape: Shape, extent: Shape) -> int:
        run = self.itemsize
        for side in self.run_sides:
            run *= min(shape[side], extent[side])
            if shape[side] < extent[side]:
                break
        return run

    def bytes_paid(self, shape: Shape, extent: Shape) -> float:
        run = self.run_bytes(shape, extent)
        aligned = _ALIGNED_RUN_BYTES + _PART_OF_A_CACHE_LINE_BYTES * (run < _CACHE_LINE_BYTES)
        extra = aligned if self.is_aligned else _MISALIGNED_RUN_BYTES
        return self.itemsize * self.share * (1 + extra / run)


class Region(NamedTuple):
    """What the tiles of one batch must cover."""

    extent: Shape
    itemsize: int  # of the last input
    input_bytes: int  # what one element counts for, when scratch is weighed against the inputs
    state_words: int
    is_aligned: bool  # the last input is
    can_pack: bool  # positions follow one another in memory with no gap
    traffic: tuple[Traffic, ...]
    arithmetic: int  # instructions for each element
    narrowest_result: int  # in bytes
    fewest_columns: int  # of a tile

    def packed_columns(self, shape: Shape, threads: int) -> int:
        """The real number of columns if the tile is one run of memory and that helps; else 0."""
        columns = self.extent.columns
        is_run = self.can_pack and shape.rows == 1 and columns <= shape.columns < threads
        helps = 1 < columns < max(shape.columns, _VECTOR_BYTES / self.itemsize)
        return columns if is_run and helps and columns <= MOST_PACKED_COLUMNS else 0

    def part(self, shape: Shape) -> int:
        """The positions after which a thread looks whether its line has ended; 0 for never."""
        covered = math.prod(shape.counts(self.extent)[1:]) * shape.positions * shape.columns
        if covered <= _TOLERATED_PADDING * self.extent.positions * self.extent.columns:
            return 0
        return max(_SHORTEST_PART, _VECTOR_BYTES // self.narrowest_result)

    def _instructions(self, shape: Shape, threads: int, packed: int, part: int) -> float:
        """For each element."""
        extent, chunk, counts = self.extent, shape.chunk(threads), shape.counts(self.extent)
        padding = worked = math.prod(counts) * math.prod(shape) / math.prod(extent)
        if part:
            lanes = min(shape.columns, WARP)
            stop = chunk if shape.positions > chunk and lanes < WARP else part
            stop = min(stop * (WARP // lanes if stop == chunk else 1), shape.positions)
            worked = math.prod(Shape(1, stop, lanes).counts(extent)) * stop * lanes / math.prod(extent)
        total = (self.arithmetic + _CHUNK_INSTRUCTIONS / chunk) * worked
        for each in self.traffic:
            moves = 1 if packed and each.packs else each.instructions
            total += moves * each.share * (padding if each.is_staged else worked)
        return total

    def slowdown(self, shape: Shape, threads: int, packed: int, part: int) -> float:
        """Time relative to a copy, roughly."""
        counts = shape.counts(self.extent)
        padding = math.prod(counts) * math.prod(shape) / math.prod(self.extent)
        if packed:
            padding *= (packed / shape.columns) ** _PACKED_RELIEF
        weight = _WAITING_PADDING_WEIGHT if counts.positions > 1 else _PADDING_WEIGHT
        memory = sum(each.bytes_paid(shape, self.extent) for each in self.traffic)
        memory *= 1 - weight + weight * padding
        issue = self._instructions(shape, threads, packed, part) / _INSTRUCTIONS_A_BYTE
        time = (memory**_OVERLAP + issue**_OVERLAP) ** (1 / _OVERLAP)
        time /= sum(each.itemsize * each.share for each in self.traffic) or 1
        if counts.positions == 1:
            return time
        further_levels = max(shape.levels(threads, counts.positions) - _FREE_LEVELS, 0)
        waiting = _WAITING + _EACH_FURTHER_LEVEL * further_levels
        waiting += _EACH_DOUBLING_OF_ROWS * math.log2(shape.rows)
        return time * waiting

    def cost(self, shape: Shape, threads: int) -> float:
        """The slowdown, and a penalty for needing much scratch."""
        counts, packed = shape.counts(self.extent), self.packed_columns(shape, threads)
        slots = math.prod(counts) * (counts.positions > 1)
        scratch = slots * shape.slot_bytes(self.state_words, packed)
        excess = max(scratch / (math.prod(self.extent) * self.input_bytes) - _MOST_SCRATCH, 0)
        return self.slowdown(shape, threads, packed, self.part(shape)) + _EXCESS_SCRATCH_WEIGHT * excess


def candidates(extent: Shape, block_size: int, threads: int, is_small: bool) -> Iterator[Shape]:
    """Small problems choose among few shapes, because there a build costs more than it saves."""
    if is_small:
        widths = [1 if extent.columns == 1 else min(threads // 4, WARP)]
        lengths = [min(WARP, block_size // widths[0]), block_size // widths[0]]
    else:
        lengths = [1 << n for n in range(_LONGEST_SIDE_BITS + 1)]
        widths = [each for each in lengths[extent.columns > 1 :] if each < 2 * extent.columns]
    for columns in widths:
        for positions in lengths:
            shape = Shape(block_size // (positions * columns), positions, columns)
            if shape.rows >= 1 and (positions >= extent.positions or shape.team(threads) > 1):
                yield shape
