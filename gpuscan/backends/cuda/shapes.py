"""The shapes of tile that are worth costing."""

from __future__ import annotations

from collections.abc import Iterator

from ..access import COLUMNS, VECTOR_BYTES
from .regions import Region
from .tiles import WARP, Shape

MOST_PACKED_COLUMNS = 128
_TOLERATED_PADDING = 1.1
_SHORTEST_PART = 8


def _covering(size: int) -> int:
    """The least power of two that does."""
    return 1 << (size - 1).bit_length()


def _powers_of_two(least: int, most: int) -> list[int]:
    return [1 << n for n in range(least.bit_length() - 1, most.bit_length())]


def _widths(region: Region, most: int) -> list[int]:
    """Where every operand lies across the columns, a tile spans at least a vector of them."""
    widest = min(_covering(region.extent.columns), most)
    lie_across = all(each.fastest_side == COLUMNS for each in region.traffic)
    narrowest = max(VECTOR_BYTES // region.itemsize * lie_across, 2)
    return _powers_of_two(min(narrowest, widest), widest)


def for_small_calls(extent: Shape, block_size: int, threads: int) -> Iterator[Shape]:
    """Few, because there a build costs more than it saves."""
    columns = 1 if extent.columns == 1 else min(threads // 4, WARP)
    for positions in (min(WARP, block_size // columns), block_size // columns):
        shape = Shape(block_size // (positions * columns), positions, columns)
        if positions >= extent.positions or shape.team(threads) > 1:
            yield shape


def for_large_calls(region: Region, block_size: int, threads: int) -> Iterator[Shape]:
    extent = region.extent
    for columns in _widths(region, block_size):
        room = block_size // columns
        longest = min(room, max(_covering(extent.positions), room // _covering(extent.rows)))
        for positions in _powers_of_two(1, longest):
            shape = Shape(room // positions, positions, columns)
            can_join = shape.team(threads) > 1 and shape.rows < 2 * extent.rows
            if positions >= extent.positions or (can_join and not region.is_flat):
                yield shape


def packed_columns(region: Region, shape: Shape, threads: int) -> int:
    """The real number of columns if the tile is one run of memory and that helps; else 0."""
    columns = region.extent.columns
    is_run = region.can_pack and shape.rows == 1 and columns <= shape.columns < threads
    helps = 1 < columns < max(shape.columns, VECTOR_BYTES / region.itemsize)
    return columns if is_run and helps and columns <= MOST_PACKED_COLUMNS else 0


def part(region: Region, shape: Shape) -> int:
    """The positions after which a thread looks whether its line has ended; 0 for never."""
    _, steps, across = shape.counts(region.extent)
    covered = steps * shape.positions * across * shape.columns
    if covered <= _TOLERATED_PADDING * region.extent.positions * region.extent.columns:
        return 0
    # Results leave a thread by whole vectors.
    written = [VECTOR_BYTES // each.itemsize for each in region.traffic if each.is_written]
    return max(_SHORTEST_PART, *written, 0)
