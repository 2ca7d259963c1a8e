"""The shapes of tile that are worth costing, and the settings that follow from a shape."""

from __future__ import annotations

from collections.abc import Iterator

from ..view import COLUMNS, ROWS
from .layouts import VECTOR_BYTES
from .tiles import WARP, Shape, Size
from .workload import Workload

_MAX_PACKED_COLUMNS = 128
_MAX_ROWS_WHEN_LINES_SPAN_TILES = 4
_TOLERATED_PADDING = 1.1  # if tiles cover more than this many times the tensor, threads exit early
_MIN_EARLY_EXIT_STEP = 8
_SCAN_TEAM = 8  # lanes. On an H200, 4 columns then took 0.4 of their time with 32


def _next_power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _powers_of_two(least: int, most: int) -> list[int]:
    return [1 << n for n in range(least.bit_length() - 1, most.bit_length())]


def _widths(load: Workload, block_size: int) -> list[int]:
    rows, positions, columns = map(_next_power_of_two, load.extent)
    widest = min(columns, block_size)
    # If every operand is contiguous along the columns, a tile spans at least a vector of them.
    all_along_columns = all(traffic.fastest_side == COLUMNS for traffic in load.traffic)
    one_vector = VECTOR_BYTES // load.itemsize if all_along_columns else 0
    to_fill_the_tile = block_size // rows // positions
    return _powers_of_two(min(max(one_vector, to_fill_the_tile, 2), widest), widest)


def _has_a_kernel(load: Workload, shape: Shape, threads: int) -> bool:
    counts = shape.counts(load.extent)
    if not load.is_flat:  # a look-back needs at least two lanes for each line
        return counts.positions == 1 or shape.largest_team(threads) > 1
    # A flat tile is copied by vectors only if every tile begins on one.
    elements = shape.rows * load.extent.positions * load.extent.columns
    itemsizes = [traffic.itemsize for traffic in load.traffic if traffic.copy == "flat"]
    is_aligned = all(elements * itemsize % VECTOR_BYTES == 0 for itemsize in itemsizes)
    return counts.positions == counts.columns == 1 and is_aligned


def _for_small_calls(load: Workload, block_size: int, threads: int) -> Iterator[Shape]:
    """Only two, because there another build costs more than it could save."""
    columns = 1 if load.extent.columns == 1 else min(threads // 4, WARP)
    for positions in (min(WARP, block_size // columns), block_size // columns):
        yield Shape(block_size // (positions * columns), positions, columns)


def _for_large_calls(load: Workload, block_size: int) -> Iterator[Shape]:
    """Either whole lines, or as much of a few lines as fits."""
    rows, positions, _ = map(_next_power_of_two, load.extent)
    is_along_rows = any(ROWS in traffic.run_sides[:1] for traffic in load.traffic)
    max_rows = min(rows, block_size if is_along_rows else _MAX_ROWS_WHEN_LINES_SPAN_TILES)
    for columns in _widths(load, block_size):
        room = block_size // columns
        longest = min(room, max(positions, room // rows))
        for length in _powers_of_two(min(max(room // max_rows, 1), longest), longest):
            yield Shape(room // length, length, columns)


def of_size(load: Workload, size: Size, is_small: bool) -> list[Shape]:
    block_size, threads = size.block_size, WARP * size.warps
    if load.extent.lines == 1:
        return [Shape(1, block_size, 1)]
    if is_small:
        shapes = _for_small_calls(load, block_size, threads)
    else:
        shapes = _for_large_calls(load, block_size)
    return [shape for shape in shapes if _has_a_kernel(load, shape, threads)]


def scaled(load: Workload, shape: Shape, factor: float, threads: int) -> list[Shape]:
    """With one side multiplied by `factor`. No side grows to twice what it has to cover."""
    shapes = {
        shape._replace(**{side: length})
        for side, old, whole in zip(Shape._fields, shape, load.extent)
        if 1 <= (length := int(old * factor)) < max(2 * whole, old + 1)
    }
    keeps_columns = [shape for shape in shapes if (shape.columns > 1) == (load.extent.columns > 1)]
    return [shape for shape in sorted(keeps_columns) if _has_a_kernel(load, shape, threads)]


def team(load: Workload, shape: Shape, threads: int) -> int:
    """See `Tiling.team`. In a scan every tile polls half a team of slots for each line and level.

    So a tile of several lines has smaller teams, and a taller tree with fewer polls in all.
    """
    largest = shape.largest_team(threads)
    if not load.scans or shape.counts(load.extent).positions == 1:
        return largest
    return min(largest, max(_SCAN_TEAM, shape.groups_per_line(threads), WARP // shape.lines))


def packed_columns(load: Workload, shape: Shape, threads: int) -> int:
    """See `Tiling.packed`. It helps if a tile would have empty columns, or rows under a vector."""
    columns = load.extent.columns
    is_contiguous = load.can_pack and shape.rows == 1 and columns <= shape.columns < threads
    helps = 1 < columns < max(shape.columns, VECTOR_BYTES / load.itemsize)
    return columns if is_contiguous and helps and columns <= _MAX_PACKED_COLUMNS else 0


def early_exit_step(load: Workload, shape: Shape) -> int:
    counts = shape.counts(load.extent)
    covered = counts.positions * shape.positions * counts.columns * shape.columns
    if covered <= _TOLERATED_PADDING * load.extent.positions * load.extent.columns:
        return 0
    # A thread stores its results by whole vectors.
    per_vector = [
        VECTOR_BYTES // traffic.itemsize for traffic in load.traffic if traffic.is_written
    ]
    return max([_MIN_EARLY_EXIT_STEP, *per_vector])
