"""The shapes of tile that are worth costing."""

from __future__ import annotations

from collections.abc import Iterator

from ..access import COLUMNS, ROWS, VECTOR_BYTES
from .regions import Region
from .tiles import WARP, Shape

MOST_PACKED_COLUMNS = 128
_TOLERATED_PADDING = 1.1
_SHORTEST_PART = 8
_MOST_ROWS_THAT_GO_ON = 4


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
    narrowest = max(
        narrowest,
        min(widest, most // _covering(region.extent.rows) // _covering(region.extent.positions)),
    )
    return _powers_of_two(min(narrowest, widest), widest)


def _can_run(region: Region, shape: Shape, threads: int) -> bool:
    _, steps, across = shape.counts(region.extent)
    if not region.is_flat:
        return steps == 1 or shape.team(threads) > 1
    # A flat plane moves by vectors only if every tile begins on one.
    elements = shape.rows * region.extent.positions * region.extent.columns
    flat = [each.itemsize for each in region.traffic if each.move == "flat"]
    return steps == across == 1 and all(elements * each % VECTOR_BYTES == 0 for each in flat)


def _for_small_calls(region: Region, block_size: int, threads: int) -> Iterator[Shape]:
    """Few, because there a build costs more than it saves."""
    columns = 1 if region.extent.columns == 1 else min(threads // 4, WARP)
    for positions in (min(WARP, block_size // columns), block_size // columns):
        yield Shape(block_size // (positions * columns), positions, columns)


def _for_large_calls(region: Region, block_size: int) -> Iterator[Shape]:
    """Either whole lines, or as much of them as fits beside a few rows."""
    rows, positions, _ = region.extent
    rows_matter = any(ROWS in each.run_sides[:1] for each in region.traffic)
    most_rows = min(_covering(rows), block_size if rows_matter else _MOST_ROWS_THAT_GO_ON)
    for columns in _widths(region, block_size):
        room = block_size // columns
        longest = min(room, max(_covering(positions), room // _covering(rows)))
        for length in _powers_of_two(min(max(room // most_rows, 1), longest), longest):
            yield Shape(room // length, length, columns)


def candidates(region: Region, block_size: int, threads: int, is_small: bool) -> list[Shape]:
    if region.extent.lines == 1:
        return [Shape(1, block_size, 1)]
    options = (
        _for_small_calls(region, block_size, threads)
        if is_small
        else _for_large_calls(region, block_size)
    )
    return [each for each in options if _can_run(region, each, threads)]


def scaled(region: Region, shape: Shape, factor: float, threads: int) -> list[Shape]:
    """With one side longer or shorter, and no more than twice what it has to cover."""
    options = {
        shape._replace(**{side: length})
        for side, old, whole in zip(Shape._fields, shape, region.extent)
        if 1 <= (length := int(old * factor)) < max(2 * whole, old + 1)
    }
    return [
        each for each in sorted(options) if each.columns > 1 and _can_run(region, each, threads)
    ]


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
