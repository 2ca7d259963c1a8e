"""Chooses how a call is cut into tiles and launched, from the call and the GPU alone."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from ...calls.problem import Problem
from ...config import Config
from ...operators import texts
from ..view import View, usual
from . import cards, cost, footprint, shapes, winners
from .arithmetic import Arithmetic
from .arrangements import Arrangement, arrangements
from .cards import KB, Card, Settings
from .footprint import Footprint
from .regions import Region, region_of
from .tiles import WARP, Shape, Tiling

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

# Where the table's tile is far from the speed of a copy, the model tries others.
_NEAR_A_COPY = 1.12
_WORTH_A_CHANGE = 0.96
_OTHER_SIZES = ((2, 1), (2, 2), (1, 0.5), (0.5, 0.5), (0.5, 1), (1, 2))  # factors of size and warps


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
        is_doubled = is_total and needs.element_bytes in (4, 8)
        return block_size * (2 if is_doubled else 1), table.warps

    # Misaligned runs must be long, and a tile that spans all the columns must not be flat.
    spans_columns = region.can_pack and WARP < columns <= shapes.MOST_PACKED_COLUMNS
    if (spans_columns and positions > _TALL_POSITIONS) or needs.element_bytes > _WIDE_ELEMENT_BYTES:
        block_size *= 2
    # Short lines wait for no other tile, so they can spare bytes for more threads.
    line_elements = positions * min(columns, shapes.MOST_PACKED_COLUMNS)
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


class _Builder(NamedTuple):
    """Completes tilings for one arrangement."""

    problem: Problem
    card: Card
    strategy: str
    needs: Footprint
    arithmetic: Arithmetic
    long_strides: bool = True
    batched: bool = True
    note: str = ""
    streams: bool = False

    def tiling(
        self, shape: Shape, warps: int, steps: int, packed: int = 0, part: int = 0
    ) -> Tiling:
        """For lines of up to `steps` tiles."""
        threads, words, strategy = WARP * warps, self.needs.state_words, self.strategy
        levels, reduces = shape.levels(threads, steps), self.problem.request.reduce
        if strategy == "three_pass" and reduces:
            strategy = "two_pass"  # there are no results to add a carry to
        if strategy.endswith("_pass") and (levels == 0 or not self.problem.formula.fields):
            strategy = "lookback"  # there are no totals to scan
        passes_twice = not reduces and shape.chunk(threads) < shape.positions
        keeps = passes_twice and self.arithmetic.has_exponentials and len(self.problem.formula.fields) <= 2 and not self.arithmetic.has_guards
        spares = _SPARE and reduces and self.streams and not self.needs.node_bytes and size_class(self.problem) != "small"
        tiles = Tiling(
            strategy, shape, packed, warps, shape.team(threads), levels, 0, words,
            self.long_strides, self.batched, part, keeps, spares, self.note
        )  # fmt: skip
        blocks = self.needs.resident_blocks(self.card, tiles, self.arithmetic)
        return tiles._replace(blocks_per_sm=blocks)


class _Options:
    """The tilings of one arrangement."""

    def __init__(
        self, problem: Problem, way: Arrangement, fields: Sequence[torch.dtype], card: Card, tuned: Config
    ) -> None:
        self.way, self.card, self.is_small = way, card, size_class(problem) == "small"
        self.needs = needs = footprint.measure(way.view, way.accesses, fields, problem.request.reduce)
        self.region = region = region_of(problem, way.view, way.accesses)
        table = getattr(cards.row_for(card), size_class(problem))
        strategy = problem.request.strategy or tuned.strategy or table.strategy
        addressing = way.view.longest_stride >= 2**31, way.view.batches > 1
        self.builder = _Builder(problem, card, strategy, needs, region.arithmetic, *addressing, way.note, any(each.move in ('vector', 'flat') or each.packed_move == 'vector' for each in region.traffic))

        self.longest = min(region.arithmetic.longest_chunk(region.scans), _MOST_A_THREAD)
        if needs.held_words:
            self.longest = min(self.longest, max(_MOST_HELD_WORDS // needs.held_words, _FEWEST_A_THREAD))
        block_size, warps = _from_table(problem, region, needs, table)
        while self.longest < _MOST_A_THREAD and block_size > WARP * warps * self.longest:
            block_size //= 2
        self.size = _as_asked(problem, needs, card, tuned.block_size or block_size, tuned.warps or warps)

    def _fitting(self, options: Iterator[Shape], warps: int) -> Iterator[Tiling]:
        region = self.region
        for shape in options:
            if self.needs.most_shared_bytes(shape, warps) <= self.card.shared_bytes:
                steps, packed = shape.counts(region.extent).positions, shapes.packed_columns(region, shape, WARP * warps)
                yield self.builder.tiling(shape, warps, steps, packed, shapes.part(region, shape))

    def sized(self, block_size: int, warps: int) -> Iterator[Tiling]:
        extent, threads = self.region.extent, WARP * warps
        if extent.lines == 1:
            # One kernel for every length of a size class.
            steps = cards.SMALL // block_size if self.is_small else _STEPS_OF_A_LONG_LINE
            shape = Shape(1, block_size, 1)
            if self.needs.most_shared_bytes(shape, warps) <= self.card.shared_bytes:
                yield self.builder.tiling(shape, warps, max(steps, shape.counts(extent).positions))
        elif self.is_small:
            for shape in shapes.for_small_calls(extent, block_size, threads):
                yield self.builder.tiling(shape, warps, shape.counts(extent).positions)
        else:
            yield from self._fitting(shapes.for_large_calls(self.region, block_size, threads), warps)

    def resized(self) -> Iterator[Tiling]:
        for more_elements, more_warps in _OTHER_SIZES:
            block_size, warps = int(self.size[0] * more_elements), int(self.size[1] * more_warps)
            if 4 <= warps <= 16 and _FEWEST_A_THREAD <= block_size // (WARP * warps) <= self.longest:
                yield from self.sized(block_size, warps)

    def costed(self, tilings: Iterator[Tiling]) -> list[tuple[float, Tiling, _Options]]:
        return [(cost.cost(self.region, each), each, self) for each in tilings]


_SPARE, _FORCE = True, None


def choose(
    problem: Problem, view: View, fields: Sequence[torch.dtype], card: Card
) -> tuple[Arrangement, Tiling]:
    """As the call asks, else as tuned, else from the table, unless the model knows better."""
    asked, tuned = problem.request, winners.stored(card.target).get(kind(problem, view), Config())
    is_small = size_class(problem) == "small"
    is_free = not (is_small or asked.strategy or asked.block_size or asked.warps or tuned != Config())
    ways = arrangements(problem, view, is_small)
    if _FORCE:
        note, shape, warps = _FORCE
        each = _Options(problem, next(w for w in ways if w.note == note), fields, card, tuned)
        if each.region.extent.lines == 1:
            return each.way, next(each.sized(math.prod(shape), warps))
        return each.way, next(each._fitting([Shape(*shape)], warps))
    first = _Options(problem, ways[0], fields, card, tuned)
    time, tiles, best = min(first.costed(first.sized(*first.size)), key=lambda each: each[0])
    is_usual = first.region.extent.columns == 1 and first.region.is_aligned and not tiles.part
    if not (is_usual and len(ways) == 1) and time > _NEAR_A_COPY * cost.copy_microseconds(first.region):
        others = [_Options(problem, way, fields, card, tuned) for way in ways[1:]]
        found = [each for way in others for each in way.costed(way.sized(*way.size))]
        for way in (first, *others) * is_free:
            found += way.costed(way.resized())
        found.append((_WORTH_A_CHANGE * time, tiles, best))
        _, tiles, best = min(found, key=lambda each: each[0])
    return best.way, tiles


def general(problem: Problem, needs: Footprint, arithmetic: Arithmetic, card: Card) -> Tiling:
    """For any sizes and strides. It has columns unless lines run along the last dim."""
    shape, warps = _GENERAL_ROWS if len(problem.shape) - 1 in problem.dims else _GENERAL_COLUMNS
    block_size, fitting_warps = _as_asked(problem, needs, card, math.prod(shape), warps)
    if (block_size, fitting_warps) != (math.prod(shape), warps):
        shape, warps = Shape(1, block_size, 1), fitting_warps
    builder = _Builder(problem, card, problem.request.strategy or "lookback", needs, arithmetic)
    return builder.tiling(shape, warps, _STEPS_OF_ANY_LINE)._replace(streams=False)
