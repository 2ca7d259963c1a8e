"""Makes whole tilings for one arrangement of a call, and costs them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from ...calls.problem import Problem
from ...config import Config
from .. import size_classes
from ..view import View
from ..work import field_dtypes, has_long_lines
from . import cards, cost, shapes, sizes
from .cards import Card
from .footprint import footprint_of
from .tiles import WARP, Loads, Shape, Size, Tiling, levels_of
from .workload import workload_of

_MAX_TILES_OF_ONE_LINE = 2**15  # three levels, so that one kernel serves every large 1-D tensor
_MAX_SCRATCH_SHARE = 0.048  # of the inputs' bytes
_MAX_FIELDS_TO_KEEP_TOTALS = 2
# Evict-first loads spare a reduction the write-back of what was in L2. That gains most for inputs
# of up to the first size. Up to the second it pays unless neighbouring tiles share their sectors.
_LITTLE_BYTES, _MAX_BYTES_TO_EVICT_FIRST = 160e6, 360e6
_MIN_FILL_TO_STREAM = 0.6
_MIN_LONG_LINE = 16  # positions; shorter lines write so many results that they evict L2 anyway


class Candidate(NamedTuple):
    excess_scratch: float  # beyond the allowed share. Candidates are ranked by this, and then time
    microseconds: float
    tiling: Tiling
    tiler: Tiler


def best_first(candidates: Iterable[Candidate]) -> list[Candidate]:
    return sorted(candidates, key=lambda candidate: candidate[:2])


class Tiler:
    def __init__(
        self, problem: Problem, view: View, card: Card, *, tuned: Config, long_lines: bool = False
    ) -> None:
        """`tuned` has what `gpuscan tune` found, which the call's own `Config` overrides."""
        self.problem, self.view, self.card, self.tuned = problem, view, card, tuned
        self.size_class = size_classes.of_problem(problem)
        if self.size_class == "small" and sizes.wants_whole_lines(problem):
            self.size_class = "medium"  # small calls share two shapes, which suit few lengths
        fields = field_dtypes(problem.formula, long_lines or has_long_lines(view))
        self.needs = footprint_of(problem, view, fields)
        self.load = workload_of(problem, view)

    def _strategy(self, levels: int) -> str:
        by_card = "lookback"
        if self.size_class in ("large", "huge"):
            by_card = cards.data_sheet(self.card.arch, self.card.name).strategy
        strategy = self.problem.request.strategy or self.tuned.strategy or by_card
        has_totals_to_scan = levels > 0 and self.problem.formula.fields
        return "lookback" if strategy.endswith("_pass") and not has_totals_to_scan else strategy

    def _loads(self, shape: Shape, packed: int) -> Loads:
        load, problem = self.load, self.problem
        if not problem.request.reduce or self.size_class == "small" or not load.last_input:
            return "plain"
        copy = load.last_input.copy_if_packed if packed else load.last_input.copy
        read_bytes = load.elements * load.input_bytes
        is_little, is_long = read_bytes <= _LITTLE_BYTES, load.extent.positions >= _MIN_LONG_LINE
        has_rows = packed or self.view.accesses[self.view.last_input].layout != "along_columns"
        may_stream = copy in ("vector", "flat") and not problem.has_offsets
        may_stream &= is_little or bool(has_rows and is_long)
        reads = [traffic for traffic in load.traffic if not traffic.is_written]
        shares_sectors = not has_rows and not all(traffic.is_aligned for traffic in reads)
        may_evict = is_long and read_bytes <= _MAX_BYTES_TO_EVICT_FIRST
        may_evict &= is_little or not shares_sectors
        # Registers are up to 12% quicker. But they take one operand at a time, a half-empty tile
        # has too few loads in flight, and a log-sum needs them for itself.
        operands = sum(access.layout != "per_line" for access in self.view.accesses)
        fills_tile = load.extent.positions >= _MIN_FILL_TO_STREAM * shape.positions
        is_light = operands == 1 and fills_tile and not load.arithmetic.combine_has_exponentials
        if may_stream and (is_light or not may_evict):
            return "streaming"
        return "evict_first" if may_evict else "plain"

    def tiling(self, shape: Shape, warps: int, tiles_per_line: int, is_exact: bool) -> Tiling:
        """If it `is_exact`, it is specialised for these very sizes, and serves fewer others."""
        load, threads, arithmetic = self.load, WARP * warps, self.load.arithmetic
        team = shapes.team(load, shape, threads) if is_exact else shape.largest_team(threads)
        levels = levels_of(team, tiles_per_line)
        packed = shapes.packed_columns(load, shape, threads) if is_exact else 0
        sweeps_twice = load.scans and shape.chunk(threads) < shape.positions
        combine_is_expensive = arithmetic.combine_has_exponentials and not arithmetic.is_derivative
        has_few_fields = len(self.problem.formula.fields) <= _MAX_FIELDS_TO_KEEP_TOTALS
        tiling = Tiling(
            strategy=self._strategy(levels),
            shape=shape,
            packed=packed,
            warps=warps,
            team=team,
            levels=levels,
            blocks_per_sm=0,
            state_words=self.needs.state_words,
            long_strides=self.view.longest_stride >= 2**31,
            batched=self.view.batches > 1,
            early_exit_step=shapes.early_exit_step(load, shape) if is_exact else 0,
            keeps_totals=sweeps_twice and combine_is_expensive and has_few_fields,
            loads=self._loads(shape, packed),
        )
        return tiling._replace(
            blocks_per_sm=self.needs.blocks_per_sm(self.card, tiling, arithmetic)
        )

    def candidate(self, shape: Shape, warps: int) -> Candidate:
        load, is_small = self.load, self.size_class == "small"
        tiles_per_line, is_one_line = shape.counts(load.extent).positions, load.extent.lines == 1
        if is_one_line and (tiles_per_line > 1 or not sizes.wants_whole_lines(self.problem)):
            # One kernel for every length of its size class.
            most = size_classes.MAX_SMALL // shape.positions if is_small else _MAX_TILES_OF_ONE_LINE
            tiles_per_line = max(tiles_per_line, most)
        tiling = self.tiling(shape, warps, tiles_per_line, is_exact=not (is_small or is_one_line))
        scratch_share = cost.scratch_bytes(load, tiling) / (load.elements * load.input_bytes)
        return Candidate(
            excess_scratch=max(scratch_share - _MAX_SCRATCH_SHARE, 0),
            microseconds=cost.microseconds(load, tiling, self.card),
            tiling=tiling,
            tiler=self,
        )

    def _those_that_fit(self, options: Iterable[Shape], warps: int) -> list[Candidate]:
        room = self.card.shared_bytes
        fitting = [shape for shape in options if self.needs.max_shared_bytes(shape, warps) <= room]
        return best_first([self.candidate(shape, warps) for shape in fitting])

    def of_default_size(self) -> list[Candidate]:
        """Best first. A size that the call asks for, or a tuned one, replaces the default."""
        size = sizes.default(self.problem, self.view, self.load, needs=self.needs, card=self.card)
        size = Size(self.tuned.block_size or size.block_size, self.tuned.warps or size.warps)
        size = sizes.fitted(self.problem, self.needs, self.card, size)
        options = shapes.of_size(self.load, size, is_small=self.size_class == "small")
        return self._those_that_fit(options, size.warps)

    def resized(self, tiling: Tiling, more_elements: float, more_warps: float) -> list[Candidate]:
        """Best first, with the tile's elements and warps multiplied by these factors."""
        warps = int(tiling.warps * more_warps)
        per_thread = tiling.size.block_size * more_elements / (WARP * max(warps, 1))
        most = min(sizes.max_per_thread(self.load, self.needs), sizes.MAX_PER_THREAD)
        if not (4 <= warps <= 16 and sizes.MIN_PER_THREAD <= per_thread <= most):
            return []
        options = shapes.scaled(self.load, tiling.shape, more_elements, WARP * warps)
        return self._those_that_fit(options, warps)
