"""Chooses how a call is cut into tiles and launched, from the call and the GPU alone."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ...calls.problem import Problem
from ...config import Config
from ...operators import texts
from ..view import View, usual
from . import cards, cost, footprint, winners
from .arrangements import Arrangement, arrangements
from .regions import region_of
from .cards import KB, Card, Settings
from .cost import WARP, Region, Shape
from .footprint import Footprint

_SMALLEST_TILE = 32
_FEWEST_A_THREAD, _MOST_A_THREAD = 4, 64  # elements, where the tile allows
_MOST_HELD_WORDS = 32  # of direct inputs, by a thread
_STEPS_OF_A_LONG_LINE = 2**15  # three levels, so one kernel serves every large 1-D tensor
_STEPS_OF_ANY_LINE = 2**30
_GENERAL_ROWS, _GENERAL_COLUMNS = (Shape(4, 512, 1), 4), (Shape(1, 128, 32), 8)  # with their warps

# How the table's tile is adapted; fitted on Hopper.
_TILE_SLACK = 1.5  # a block size is a power of two, and may pass the table's bytes by so much
_NARROWEST_BYTES = 2  # narrower elements get no more to a tile
_NARROWEST_MISALIGNED_BYTES = 4  # these leave a row one by one, where short chunks serve better
_WIDE_ELEMENT_BYTES = 6
_NARROW_ELEMENT_BYTES = 8
_MOST_DOUBLED_BYTES = 12
_TALL_POSITIONS = 4096
_SHORT_LINES_A_TILE = 3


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
    long_strides: bool
    batched: bool
    part: int = 0
    keeps_totals: bool = False
    spares_l2: bool = False
    note: str = ''


def size_class(problem: Problem) -> str:
    return cards.size_class(math.prod(problem.shape) * max(p.words for p in problem.formula.inputs))


def kind(problem: Problem, view: View) -> str:
    """The name under which tuning results are stored."""
    extras = ["mask"] * (view.has("mask") or view.has("static_mask"))
    extras += [role for role in ("resets", "offsets") if view.has(role)]
    direction = "columns" if usual(problem, view).columns.size > 1 else "rows"
    return " ".join([problem.name, *extras, direction, size_class(problem)])


def _from_table(
    problem: Problem, region: Region, needs: Footprint, table: Settings
) -> tuple[int, int]:
    """Block size and warps. The table is for plain float32 scans; this adapts it."""
    is_total = problem.request.reduce and not needs.node_bytes
    _, positions, columns = region.extent
    moves_by_vectors = region.is_aligned or problem.request.reduce or columns > 1
    narrowest = _NARROWEST_BYTES if moves_by_vectors else _NARROWEST_MISALIGNED_BYTES
    room = int(_TILE_SLACK * table.tile_bytes / max(needs.element_bytes + needs.node_bytes, narrowest))
    block_size = 1 << max(room, _SMALLEST_TILE).bit_length() - 1
    if size_class(problem) == "small":
        return block_size, table.warps
    # Totals of several fields are slow to exchange, so tiles that wait for many should be fewer.
    if len(problem.formula.fields) in (3, 4) and not is_total and region.is_aligned:
        if region.extent.rows == columns == 1 and needs.element_bytes <= _MOST_DOUBLED_BYTES:
            return 2 * block_size, 2 * table.warps
        if columns > 1 and positions > WARP and needs.element_bytes <= _NARROW_ELEMENT_BYTES:
            return 2 * block_size, table.warps
    if region.is_aligned:
        return block_size * (2 if is_total else 1), table.warps

    # Misaligned runs must be long, and a tile that spans all the columns must not be flat.
    spans_columns = region.can_pack and WARP < columns <= cost.MOST_PACKED_COLUMNS
    if (spans_columns and positions > _TALL_POSITIONS) or needs.element_bytes > _WIDE_ELEMENT_BYTES:
        block_size *= 2
    # Short lines wait for no other tile, so they can spare bytes for more threads.
    line_elements = positions * min(columns, cost.MOST_PACKED_COLUMNS)
    if not is_total and region.itemsize >= 4 and _SHORT_LINES_A_TILE * line_elements <= block_size:
        return block_size // 2, 2 * table.warps
    return block_size, table.warps * (2 if columns > WARP else 1)


def _as_asked(
    problem: Problem, needs: Footprint, card: Card, block_size: int, warps: int
) -> tuple[int, int]:
    """Block size and warps that obey the call's Config and fit the card."""
    asked = problem.request

    def needed(block_size: int, warps: int) -> int:
        return needs.most_shared_bytes(Shape(1, 1, block_size), warps)

    while block_size > _SMALLEST_TILE and needed(block_size, warps) > card.shared_bytes:
        block_size //= 2
    if asked.warps:
        warps, threads = asked.warps, WARP * asked.warps
        block_size = asked.block_size or min(max(block_size, threads), _MOST_A_THREAD * threads)
    else:
        block_size = asked.block_size or block_size
        warps = min(warps, block_size // (WARP * _FEWEST_A_THREAD))
        warps = max(warps, block_size // (WARP * _MOST_A_THREAD), 1)
    # A backward pass, or a reduction by offsets, needs more room than the plain call that the
    # Config was meant for.
    may_shrink = texts.is_formula(asked.operator) or needs.node_bytes
    while (size := needed(block_size, warps)) > card.shared_bytes:
        if not may_shrink or block_size == _SMALLEST_TILE:
            raise ValueError(
                f"block_size={block_size} needs up to {size // KB} KB of shared memory here, and "
                f"this GPU has {card.shared_bytes // KB}; choose a smaller one"
            )
        block_size //= 2
        warps = min(warps, block_size // WARP)
    return block_size, warps


def _completed(
    problem: Problem,
    needs: Footprint,
    card: Card,
    strategy: str,
    shape: Shape,
    packed: int,
    warps: int,
    steps: int,
    **fields: Any,
) -> Tiling:
    """For lines of up to `steps` tiles."""
    levels, words = shape.levels(WARP * warps, steps), needs.state_words
    if strategy == "three_pass" and problem.request.reduce:
        strategy = "two_pass"  # there are no results to add a carry to
    if strategy.endswith("_pass") and (levels == 0 or not problem.formula.fields):
        strategy = "lookback"  # there are no totals to scan
    registers = max(
        footprint.arithmetic_registers(problem.formula), footprint.strategy_registers(strategy)
    )
    passes_twice = not problem.request.reduce and shape.chunk(WARP * warps) < shape.positions
    if passes_twice and footprint.keeps_totals(problem.formula, words):
        fields["keeps_totals"] = True
        registers += footprint.kept_registers(words)
    blocks = needs.resident_blocks(card, shape, packed, warps, levels, registers)
    team = shape.team(WARP * warps)
    return Tiling(strategy, shape, packed, warps, team, levels, blocks, words, **fields)


def _tiled(
    problem: Problem, way: Arrangement, fields: Sequence[torch.dtype], card: Card, tuned: Config
) -> tuple[float, Tiling]:
    """The best tiles for one arrangement, after their cost."""
    view, is_small = way.view, size_class(problem) == "small"
    needs = footprint.measure(view, way.accesses, fields, problem.request.reduce)
    region = region_of(problem, view, way.accesses, needs.state_words)
    table = getattr(cards.row_for(card), size_class(problem))
    block_size, warps = _from_table(problem, region, needs, table)
    longest = footprint.longest_chunk(region.arithmetic)
    if needs.held_words:
        longest = min(longest, max(_MOST_HELD_WORDS // needs.held_words, _FEWEST_A_THREAD))
    while longest < _MOST_A_THREAD and block_size > WARP * warps * longest:
        block_size //= 2
    block_size, warps = tuned.block_size or block_size, tuned.warps or warps
    block_size, warps = _as_asked(problem, needs, card, *_tweak(block_size, warps))

    extent, threads = region.extent, WARP * warps
    if extent.rows == extent.columns == 1:
        shape, part = Shape(1, block_size, 1), 0
        # One kernel for every length of a size class.
        steps = cards.SMALL // block_size if is_small else _STEPS_OF_A_LONG_LINE
    else:
        options = [
            each
            for each in cost.candidates(extent, block_size, threads, is_small)
            if each.columns >= region.fewest_columns
            and needs.most_shared_bytes(each, warps) <= card.shared_bytes
        ]
        if not options:
            return math.inf, None
        shape, steps = _pick(options, lambda shape: region.cost(shape, threads)), 1
        part = 0 if is_small else region.part(shape)
    return region.cost(shape, threads), _completed(
        problem,
        needs,
        card,
        problem.request.strategy or tuned.strategy or table.strategy,
        shape,
        0 if is_small else region.packed_columns(shape, threads),
        warps,
        max(steps, shape.counts(extent).positions),
        long_strides=view.longest_stride >= 2**31,
        batched=view.batches > 1,
        part=part,
        spares_l2=problem.request.reduce and not is_small and _SPARE,
        note=way.note,
    )


_SPARE, _ONLY = True, None
def _tweak(b, w): return b, w
def _pick(options, key): return min(options, key=key)


def choose(
    problem: Problem, view: View, fields: Sequence[torch.dtype], card: Card
) -> tuple[Arrangement, Tiling]:
    """As the call asks, else as tuned, else from the table."""
    tuned = winners.stored(card.target).get(kind(problem, view), Config())
    ways = arrangements(problem, view, size_class(problem) == "small")
    ways = [each for each in ways if _ONLY in (None, each.note)] or ways
    costed = [(*_tiled(problem, way, fields, card, tuned), way) for way in ways]
    _, tiles, way = min(costed, key=lambda each: each[0])
    if tiles is None: raise ValueError
    return way, tiles


def general(problem: Problem, needs: Footprint, card: Card) -> Tiling:
    """For any sizes and strides. It has columns unless lines run along the last dim."""
    shape, warps = _GENERAL_ROWS if len(problem.shape) - 1 in problem.dims else _GENERAL_COLUMNS
    block_size, fitting_warps = _as_asked(problem, needs, card, math.prod(shape), warps)
    if (block_size, fitting_warps) != (math.prod(shape), warps):
        shape, warps = Shape(1, block_size, 1), fitting_warps
    return _completed(
        problem,
        needs,
        card,
        problem.request.strategy or "lookback",
        shape,
        0,
        warps,
        _STEPS_OF_ANY_LINE,
        long_strides=True,
        batched=True,
    )
