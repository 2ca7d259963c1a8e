"""Chooses a call's strategy and the shape of its tiles: a pure function of call and GPU."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from ..config import Config
from ..problem import Problem
from ..view import View
from . import gpus, kernel, tuning


TEAM = 32
REGS = 32


class Shape(NamedTuple):
    rows: int
    positions: int
    columns: int


class Tiling(NamedTuple):
    strategy: str
    shape: Shape
    warps: int
    team: int  # lanes that join the tiles of a line
    levels: int  # of the tree above the tiles
    blocks_per_sm: int
    state_words: int


def _power_above(n: float) -> int:
    return 1 << max(math.ceil(n) - 1, 0).bit_length()


def _power_below(n: float) -> int:
    return 1 << max(int(n), 1).bit_length() - 1


def extents(problem: Problem, view: View) -> Shape:
    """What the tiles must cover."""
    positions = view.length + problem.request.include_initial
    return Shape(view.rows.size, max(positions, 1), view.columns.size)


def tile_counts(extent: Shape, shape: Shape) -> Shape:
    return Shape(*(-(-whole // part) for whole, part in zip(extent, shape)))


def size_class(problem: Problem) -> str:
    return gpus.size_of(math.prod(problem.shape))


def kind(problem: Problem, view: View) -> str:
    """The name under which tuning results are stored."""
    roles = sorted({each.role.lower() for each in view.operands} & {"mask", "resets"})
    roles += ["offsets"] * (view.offset_dtype is not None)
    direction = "columns" if view.columns.size > 1 else "rows"
    return " ".join([kernel.name(problem), *roles, direction, size_class(problem)])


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


def _staged_bytes(view: View) -> int:
    """Shared memory for one element of a tile."""
    return sum(
        each.dtype.itemsize
        for n, (each, home) in enumerate(zip(view.operands, kernel.homes(view)))
        if home == n and each.layout != "per_line"
    )


def candidates(extent: Shape, block_size: int, threads: int, is_small: bool) -> Iterator[Shape]:
    """Small problems choose among few shapes, because there a build costs more than it saves."""
    chunk = block_size // threads
    if is_small:
        widths = [1] if extent.columns == 1 else [min(threads // 4, 32)]
        lengths = [min(32, block_size // widths[0]), block_size // widths[0]]
    else:
        widths = [1 << n for n in range(extent.columns > 1, 11) if 1 << n < 2 * extent.columns]
        lengths = [1 << n for n in range(17)]
    for columns in widths:
        for positions in lengths:
            rows = block_size // (positions * columns)
            # Joining tiles takes a team of lanes for each line, and a slot in the scratch.
            can_join = positions >= 2 * chunk and (positions >= 64 or rows == 1)
            if rows >= 1 and (positions >= extent.positions or can_join):
                yield Shape(rows, positions, columns)


def cost(extent: Shape, shape: Shape, itemsize: int) -> float:
    """Time relative to a copy, roughly."""
    counts = tile_counts(extent, shape)
    padding = math.prod(counts) * math.prod(shape) / math.prod(extent)
    if counts.columns > 1:
        run = shape.columns
    else:
        run = extent.columns * (shape.positions if counts.positions > 1 else math.prod(shape))
    return (
        max(1 + 0.1 * (padding - 1), 0.6 * padding)
        * (1 + 16 / (run * itemsize))
        * (1.15 if counts.positions > 1 else 1)
    )


def choose(problem: Problem, view: View, gpu: gpus.Gpu) -> Tiling:
    request, size = problem.request, size_class(problem)
    settings = getattr(gpus.row_for(gpu), size)
    asked = Config(request.strategy, request.block_size, request.warps)
    tuned = tuning.winners(gpu.target).get(kind(problem, view), Config())
    words, staged = _state_words(problem, view), _staged_bytes(view)

    def shared_bytes(block_size: int, warps: int) -> int:
        return int(1.25 * block_size * staged) + warps * 32 * 8 * words + gpus.KB

    sized = asked if asked.block_size or asked.warps else tuned
    if sized is tuned and shared_bytes(tuned.block_size or 0, tuned.warps or 8) > gpu.shared_bytes:
        sized = Config()  # tuned on a call with fewer operands
    fitting = _power_below(1.5 * settings.tile_bytes / max(staged, 2))
    if request.reduce and size != "small" and view.offset_dtype is None:
        fitting *= 2
    warps = sized.warps or settings.warps
    block_size = sized.block_size or min(max(fitting, 32 * warps), 2048 * warps)
    if not sized.warps:
        warps = max(min(warps, block_size // 512), block_size // 2048, 1)
    needed = shared_bytes(block_size, warps)
    if needed > gpu.shared_bytes:
        raise ValueError(
            f"block_size={block_size} needs up to {needed // gpus.KB} KB of shared memory for "
            f"these dtypes, and this GPU has {gpu.shared_bytes // gpus.KB}; choose a smaller one"
        )

    extent, threads = extents(problem, view), 32 * warps
    itemsize = max(each.dtype.itemsize for each in view.operands if each.layout != "per_line" or 1)
    if extent.rows == extent.columns == 1:
        shape = Shape(1, block_size, 1)
    else:
        shapes = candidates(extent, block_size, threads, size == "small")
        shape = min(shapes, key=lambda shape: cost(extent, shape, itemsize))

    strategy = asked.strategy or tuned.strategy or settings.strategy
    if strategy == "three_pass" and request.reduce:
        strategy = "two_pass"  # there are no results to add a carry to
    if strategy.endswith("_pass") and shape.positions <= block_size // threads:
        strategy = "lookback"  # whole lines to a thread leave no totals to scan
    registers = min(REGS + 8 * max(words, staged // 4) + 8 * (strategy == "persistent"), 255)
    held = gpu.shared_bytes // int(1.125 * block_size * staged + 1.5 * gpus.KB)
    blocks = min(held, gpu.threads // threads, 65536 // (registers * threads), 16)
    lines = shape.rows * shape.columns
    team = max(min(32, threads // lines), 1)
    if lines >= 4:
        team = min(team, max(TEAM, warps))
    steps = tile_counts(extent, shape).positions
    if extent.rows == extent.columns == 1:  # one kernel for every length of a size class
        steps = gpus.SMALL // block_size if size == "small" else max(steps, 2**15)
    levels = next(n for n in range(32) if team**n >= steps)
    return Tiling(strategy, shape, warps, team, levels, max(blocks, 1), words)
