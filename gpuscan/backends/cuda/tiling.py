"""Chooses how a call is cut into tiles and launched, from the call and the GPU alone."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from ...calls.problem import Problem
from ...calls.request import strategy_of
from ...config import Config
from ..view import View, lead_of, usual
from . import cards, cost, footprint, shapes, sizes, winners
from .arrangements import Arrangement, other_arrangements
from .cards import Card
from .regions import region_of
from .sizes import size_class
from .tiles import WARP, Shape, Tiling

_STEPS_OF_A_LONG_LINE = 2**15  # three levels, so one kernel serves every large 1-D tensor
_STEPS_OF_ANY_LINE = 2**30
_GENERAL_ROWS, _GENERAL_COLUMNS = (Shape(4, 512, 1), 4), (Shape(1, 128, 32), 8)  # with their warps

# The table is measured and the model is not exact, so the table wins where they nearly agree.
_NEAR_A_COPY = 1.08
_WORTH_A_CHANGE = 0.96
_RESIZED_ARRANGEMENTS = 2
# Factors of block size and of warps, and the warps that may come of them.
_LARGER, _FEW_WARPS = ((2, 1), (2, 2)), (4, 8)
_OTHER_SIZES, _ANY_WARPS = (*_LARGER, (1, 0.5), (0.5, 0.5), (0.5, 1), (1, 2)), (4, 8, 16)

_MOST_KEPT_FIELDS = 2
_LIGHT_INSTRUCTIONS = 6
# Streaming gains most by sparing L2. Beyond this size it still serves long rows, and nothing else.
_ALWAYS_STREAMED_BYTES, _SHORTEST_STREAMED_ROW = 160e6, 16


def kind(problem: Problem, view: View) -> str:
    """The name under which tuning results are stored."""
    extras = ["mask"] * (view.has("mask") or view.has("static_mask"))
    extras += [role for role in ("resets", "offsets") if view.has(role)]
    direction = "columns" if usual(problem, view).columns.size > 1 else "rows"
    return " ".join([problem.name, *extras, direction, size_class(problem)])


def _tuned(problem: Problem, view: View, card: Card) -> Config:
    """Huge calls follow large ones, unless they have a result of their own."""
    stored, name = winners.stored(card.target), kind(problem, view)
    return stored.get(name) or stored.get(name.replace(" huge", " large"), Config())


class _Choice(NamedTuple):
    cost: float
    tiles: Tiling
    tiler: _Tiler


def _cheapest_first(choices: Iterable[_Choice]) -> list[_Choice]:
    return sorted(choices, key=lambda each: each.cost)


class _Tiler:
    """Makes and costs the tilings of one arrangement."""

    def __init__(
        self,
        problem: Problem,
        way: Arrangement,
        fields: Sequence[torch.dtype],
        card: Card,
        tuned: Config,
    ) -> None:
        self.problem, self.way, self.card, self.tuned = problem, way, card, tuned
        self.is_small = size_class(problem) == "small"
        self.needs = footprint.measure(*way, fields, problem.request.reduce)
        self.region = region_of(problem, *way)
        self.table = sizes.settings(problem, way.view, self.region, card)

    def _streams(self, packed: int) -> bool:
        region = self.region
        if region.scans or self.needs.node_bytes or self.is_small or not region.lead:
            return False
        lie_along = packed or self.way.accesses[lead_of(self.way.view.operands)].layout != "across"
        is_long = lie_along and region.extent.positions >= _SHORTEST_STREAMED_ROW
        move = region.lead.packed_move if packed else region.lead.move
        is_little = region.elements * region.input_bytes <= _ALWAYS_STREAMED_BYTES
        if move == "slid":  # it is short of instructions and registers as it is
            return is_little and region.arithmetic.an_element(scans=False) <= _LIGHT_INSTRUCTIONS
        return move in ("vector", "flat") and bool(is_long or is_little)

    def tiling(
        self, shape: Shape, warps: int, steps: int, packed: int = 0, part: int = 0
    ) -> Tiling:
        """For lines of up to `steps` tiles."""
        request, fields, threads = self.problem.request, self.problem.formula.fields, WARP * warps
        levels, arithmetic = shape.levels(threads, steps), self.region.arithmetic
        strategy = strategy_of(request) or self.tuned.strategy or self.table.strategy
        if strategy.endswith("_pass") and (levels == 0 or not fields):
            strategy = "lookback"  # there are no totals to scan
        passes_twice = self.region.scans and shape.chunk(threads) < shape.positions
        is_dear = arithmetic.has_exponentials and not arithmetic.has_guards
        tiles = Tiling(
            strategy=strategy,
            shape=shape,
            packed=packed,
            warps=warps,
            team=shape.team(threads),
            levels=levels,
            blocks_per_sm=0,
            state_words=self.needs.state_words,
            long_strides=self.way.view.longest_stride >= 2**31,
            batched=self.way.view.batches > 1,
            part=part,
            keeps_totals=passes_twice and is_dear and len(fields) <= _MOST_KEPT_FIELDS,
            streams=self._streams(packed),
        )
        blocks = self.needs.resident_blocks(self.card, tiles, arithmetic)
        return tiles._replace(blocks_per_sm=blocks)

    def _costed(self, shape: Shape, warps: int) -> _Choice:
        region, steps = self.region, shape.counts(self.region.extent).positions
        if region.extent.lines == 1:  # one kernel for every length of a size class
            longest = cards.SMALL // shape.positions if self.is_small else _STEPS_OF_A_LONG_LINE
            tiles = self.tiling(shape, warps, max(steps, longest))
        elif self.is_small:
            tiles = self.tiling(shape, warps, steps)
        else:
            packed = shapes.packed_columns(region, shape, WARP * warps)
            tiles = self.tiling(shape, warps, steps, packed, shapes.part(region, shape))
        return _Choice(cost.cost(region, tiles), tiles, self)

    def _fits(self, shape: Shape, warps: int) -> bool:
        return self.needs.most_shared_bytes(shape, warps) <= self.card.shared_bytes

    def best_of_its_size(self) -> list[_Choice]:
        """One, or none if this arrangement has no tile of the size that is asked or tuned."""
        block_size, warps = sizes.from_table(self.problem, self.region, self.needs, self.table)
        tuned = self.tuned.block_size or block_size, self.tuned.warps or warps
        block_size, warps = sizes.as_asked(self.problem, self.needs, self.card, *tuned)
        options = shapes.candidates(self.region, block_size, WARP * warps, self.is_small)
        costed = [self._costed(each, warps) for each in options if self._fits(each, warps)]
        return _cheapest_first(costed)[:1]

    def resized(self, tiles: Tiling) -> Iterator[_Choice]:
        """The table suits rows, and reductions of aligned columns, as it is."""
        region, longest = self.region, sizes.longest_chunk(self.region, self.needs)
        is_neat = region.is_aligned and not tiles.part
        if region.extent.columns == 1 or (is_neat and not region.scans and not region.segments):
            return
        factors, allowed = (_LARGER, _FEW_WARPS) if is_neat else (_OTHER_SIZES, _ANY_WARPS)
        for more_elements, more_warps in factors:
            warps = int(tiles.warps * more_warps)
            a_thread = math.prod(tiles.shape) * more_elements / (WARP * tiles.warps * more_warps)
            if warps in allowed and sizes.FEWEST_A_THREAD <= a_thread <= min(
                longest, sizes.MOST_A_THREAD
            ):
                options = shapes.scaled(region, tiles.shape, more_elements, WARP * warps)
                yield from (
                    self._costed(each, warps) for each in options if self._fits(each, warps)
                )


def choose(
    problem: Problem, way: Arrangement, fields: Sequence[torch.dtype], card: Card
) -> tuple[Arrangement, Tiling]:
    """As the call asks, else as tuned, else from the table, unless the model finds better."""
    asked, tuned = problem.request, _tuned(problem, way.view, card)
    first = _Tiler(problem, way, fields, card, tuned)
    (plain,) = first.best_of_its_size()
    if first.is_small or plain.cost < _NEAR_A_COPY * cost.copy_microseconds(first.region):
        return way, plain.tiles
    found = [plain]
    for other in other_arrangements(problem, way):
        with contextlib.suppress(ValueError):  # the block_size asked for does not fit this way
            found += _Tiler(problem, other, fields, card, tuned).best_of_its_size()
    if not (asked.block_size or asked.warps or tuned.block_size or tuned.warps):
        for each in _cheapest_first(found)[:_RESIZED_ARRANGEMENTS]:
            found += each.tiler.resized(each.tiles)
    best = _cheapest_first([plain._replace(cost=_WORTH_A_CHANGE * plain.cost), *found])[0]
    return best.tiler.way, best.tiles


def general(problem: Problem, way: Arrangement, card: Card) -> Tiling:
    """For any sizes and strides. It has columns unless lines run along the last dim."""
    tiler = _Tiler(problem, way, problem.field_dtypes, card, Config("lookback"))
    shape, warps = _GENERAL_ROWS if len(problem.shape) - 1 in problem.dims else _GENERAL_COLUMNS
    block_size, fitting_warps = sizes.as_asked(problem, tiler.needs, card, math.prod(shape), warps)
    if (block_size, fitting_warps) != (math.prod(shape), warps):
        shape, warps = Shape(1, block_size, 1), fitting_warps
    return tiler.tiling(shape, warps, _STEPS_OF_ANY_LINE)._replace(long_strides=True, batched=True)
