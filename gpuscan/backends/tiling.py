"""Chooses how a call is cut into tiles and launched, from the call and the GPU alone."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..config import Config
from ..problem import Problem
from ..view import View
from . import gpus, kernel, shapes, tuning
from .gpus import KB, Gpu, Settings
from .shapes import Shape, Terrain


class Tiling(NamedTuple):
    """The template parameters of `scan.cu.j2`; `gpu/tile.cuh` explains them."""

    strategy: str
    shape: Shape
    packed: int
    warps: int
    team: int
    levels: int
    blocks_per_sm: int
    state_words: int


def extents(problem: Problem, view: View) -> Shape:
    positions = view.length + problem.request.include_initial
    return Shape(view.rows.size, max(positions, 1), view.columns.size)


def _size(problem: Problem) -> str:
    return gpus.size_of(math.prod(problem.shape))


def kind(problem: Problem, view: View) -> str:
    """The name under which tuning results are stored."""
    extras = sorted({each.role.lower() for each in view.operands} & {"mask", "resets"})
    extras += ["offsets"] * (view.offset_dtype is not None)
    direction = "columns" if view.columns.size > 1 else "rows"
    return " ".join([kernel.name(problem), *extras, direction, _size(problem)])


def _state_words(problem: Problem, view: View) -> int:
    """sizeof(State) in 4-byte words, by C's rules of alignment."""
    sizes = [dtype.itemsize for dtype in problem.field_dtypes]
    end = 0
    for size in sizes:
        end += -end % size + size
    end += -end % max(sizes)
    if view.offset_dtype or any(each.role == "Resets" for each in view.operands):
        end += -end % 4 + max(4, *sizes)
    return -(-end // 4)


def _terrain(problem: Problem, view: View) -> Terrain:
    lead = [each for each in view.operands if each.role == "Input"][-1]
    can_pack = problem.request.static_mask is None and all(
        each.dense and not each.folded and stride == view.columns.size
        for each, stride in zip(view.operands, view.positions[0].strides)
        if each.layout == "across"
    )
    itemsize = lead.dtype.itemsize
    is_aligned = lead.grain * itemsize % 32 == 0
    extent, words = extents(problem, view), _state_words(problem, view)
    return Terrain(extent, itemsize, words, is_aligned, can_pack)


def _staged_bytes(view: View, layouts: tuple[str, ...] = ("along", "across", "shared")) -> int:
    """Shared memory for one element of a tile."""
    return sum(
        each.dtype.itemsize
        for n, (each, home) in enumerate(zip(view.operands, kernel.homes(view)))
        if home == n and each.layout in layouts
    )


def _from_table(problem: Problem, view: View, terrain: Terrain, table: Settings) -> tuple[int, int]:
    """Block size and warps. The table is for plain float32 scans; this adapts it."""
    is_total = problem.request.reduce and view.offset_dtype is None
    staged, (_, positions, columns) = _staged_bytes(view), terrain.extent
    # Misaligned narrow results leave a row one by one, and then shorter chunks serve better.
    fewest_bytes = 2 if terrain.is_aligned or is_total or columns > 1 else 4
    block_size = (
        1 << max(3 * table.tile_bytes // (2 * max(staged, fewest_bytes)), 32).bit_length() - 1
    )
    if _size(problem) == "small":
        return block_size, table.warps
    if terrain.is_aligned:
        return block_size * (2 if is_total else 1), table.warps

    # Misaligned runs must be long, and a tile that spans all the columns must not be flat.
    is_tall = terrain.can_pack and 32 < columns <= shapes.MOST_PACKED_COLUMNS and positions > 4096
    if is_tall or staged > 6:
        block_size *= 2
    # Short lines wait for no other tile, so they can spare bytes for more threads.
    if not is_total and terrain.itemsize >= 4 and 3 * positions * min(columns, 128) <= block_size:
        return block_size // 2, 2 * table.warps
    return block_size, table.warps * (2 if columns > 32 else 1)


def _config(problem: Problem, view: View, terrain: Terrain, gpu: Gpu) -> tuple[str, int, int]:
    """Strategy, block size and warps: as asked, else as tuned, else from the table."""

    def shared_bytes(block_size: int, warps: int) -> int:
        """At most: planes with their padding, a span a thread, and the driver's share."""
        return int(1.25 * block_size * _staged_bytes(view)) + warps * 256 * terrain.state_words + KB

    asked, table = problem.request, getattr(gpus.row_for(gpu), _size(problem))
    tuned = tuning.winners(gpu.target).get(kind(problem, view), Config())
    block_size, warps = _from_table(problem, view, terrain, table)
    block_size, warps = tuned.block_size or block_size, tuned.warps or warps
    while block_size > 32 and shared_bytes(block_size, warps) > gpu.shared_bytes:
        block_size //= 2
    if asked.warps:
        warps = asked.warps
        block_size = asked.block_size or min(max(block_size, 32 * warps), 2048 * warps)
    else:  # keep a thread's chunk between 4 and 64 elements, where the tile allows
        block_size = asked.block_size or block_size
        warps = max(min(warps, block_size // 128), block_size // 2048, 1)
    if shared_bytes(block_size, warps) > gpu.shared_bytes:
        raise ValueError(
            f"block_size={block_size} needs up to {shared_bytes(block_size, warps) // KB} KB of "
            f"shared memory here, and this GPU has {gpu.shared_bytes // KB}; choose a smaller one"
        )
    return asked.strategy or tuned.strategy or table.strategy, block_size, warps


def choose(problem: Problem, view: View, gpu: Gpu) -> Tiling:
    request, size, terrain = problem.request, _size(problem), _terrain(problem, view)
    extent, words, staged = terrain.extent, terrain.state_words, _staged_bytes(view)
    strategy, block_size, warps = _config(problem, view, terrain, gpu)
    threads = 32 * warps
    if extent.rows == extent.columns == 1:
        shape = Shape(1, block_size, 1)
        # One kernel for every length of a size class.
        steps = gpus.SMALL // block_size if size == "small" else 2**15
    else:
        options = shapes.candidates(extent, block_size, threads, size == "small")
        shape, steps = min(options, key=lambda shape: terrain.cost(shape, threads)), 1
    levels = shape.levels(threads, max(steps, shape.counts(extent).positions))
    packed = 0 if size == "small" else terrain.packed_columns(shape, threads)

    if strategy == "three_pass" and request.reduce:
        strategy = "two_pass"  # there are no results to add a carry to
    if strategy.endswith("_pass") and levels == 0:
        strategy = "lookback"  # a tile holds whole lines, so there are no totals to scan

    # The compiler is asked to fit so many blocks, with registers enough that it does not spill.
    held = staged - _staged_bytes(view, ("across",)) * (1 - packed / shape.columns if packed else 0)
    registers = 32 + 8 * max(words, staged // 4) + 2 * words * max(levels - 3, 0)
    registers += 8 * (strategy == "persistent" or problem.formula.name == "logsumexp")
    registers += 16 * (len(view.positions) > 1)
    registers += 40 * (view.offset_dtype is not None and block_size > 32 * threads)
    blocks = min(
        gpu.shared_bytes // int(1.125 * block_size * held + 1.5 * KB),
        gpu.threads // threads,
        65536 // (min(registers, 255) * threads),
        16,
    )
    return Tiling(
        strategy, shape, packed, warps, shape.team(threads), levels, max(blocks, 1), words
    )
