"""Searches for a call's quickest arrangement and tile, from the call and the card alone."""

from __future__ import annotations

import contextlib

from ...calls.problem import Problem
from ...config import Config
from ..view import View
from . import arrangements, cost, sizes, winners
from .cards import Card
from .layouts import with_best_accesses
from .tiler import Candidate, Tiler, best_first
from .tiles import Shape, Size, Tiling

_NEAR_A_COPY = 1.08
_WORTH_A_CHANGE = 0.96
_RESIZED_ARRANGEMENTS = 2
_LARGER = ((2, 1), (2, 2))
RESIZINGS: tuple[tuple[float, float], ...] = (*_LARGER, (1, 0.5), (0.5, 0.5), (0.5, 1), (1, 2))

_GENERAL_FOR_ROWS, _GENERAL_FOR_COLUMNS = (Shape(4, 512, 1), 4), (Shape(1, 128, 32), 8)  # and warps
_MAX_TILES_PER_LINE = 2**30


def _resized(candidate: Candidate) -> list[Candidate]:
    load, tiling = candidate.tiler.load, candidate.tiling
    is_neat = load.is_aligned and not tiling.early_exit_step
    if load.extent.columns == 1 or (is_neat and not load.scans and not load.segments):
        return []
    found = [
        c for f in (_LARGER if is_neat else RESIZINGS) for c in candidate.tiler.resized(tiling, *f)
    ]
    return [c for c in found if c.tiling.warps <= 8 or not is_neat]


def choose(problem: Problem, view: View, card: Card) -> tuple[View, Tiling]:
    """The default arrangement and size, unless the cost model finds a clearly quicker one."""
    asked, tuned = problem.request, winners.config_for(problem, view, card.target)
    tiler = Tiler(problem, with_best_accesses(problem, view), card, tuned=tuned)
    default = tiler.of_default_size()[0]
    is_near_a_copy = default.microseconds < _NEAR_A_COPY * cost.copy_microseconds(tiler.load, card)
    if tiler.size_class == "small" or (is_near_a_copy and not default.excess_scratch):
        return tiler.view, default.tiling

    found = [default]
    for other in arrangements.alternatives(problem, tiler.view).values():
        with contextlib.suppress(ValueError):  # the block_size asked for does not fit this way
            found += Tiler(problem, other, card, tuned=tuned).of_default_size()[:1]
    if not (asked.block_size or asked.warps or tuned.block_size or tuned.warps):
        for candidate in best_first(found)[:_RESIZED_ARRANGEMENTS]:
            found += _resized(candidate)
    favoured = default._replace(microseconds=_WORTH_A_CHANGE * default.microseconds)
    best = best_first([favoured, *found])[0]
    return best.tiler.view, best.tiling


def general(problem: Problem, view: View, card: Card) -> Tiling:
    """For any sizes and strides. It has columns unless the lines run along the last dim."""
    tiler = Tiler(problem, view, card, tuned=Config("lookback"), long_lines=True)
    is_along_last_dim = len(problem.shape) - 1 in problem.dims
    shape, warps = _GENERAL_FOR_ROWS if is_along_last_dim else _GENERAL_FOR_COLUMNS
    preferred = Size(shape.lines * shape.positions, warps)
    if (size := sizes.fitted(problem, tiler.needs, card, preferred)) != preferred:
        shape = Shape(1, size.block_size, 1)
    tiling = tiler.tiling(shape, size.warps, _MAX_TILES_PER_LINE, is_exact=False)
    return tiling._replace(long_strides=True, batched=True)
