"""Searches for a call's quickest arrangement and tile, from the call and the card alone."""

from __future__ import annotations

import contextlib

from ...calls.problem import Problem
from ...config import Config
from ..view import View
from . import arrangements, cost, sizes, winners
from .cards import Card
from .layouts import with_best_accesses
from .tiler import Tiler, best_first
from .tiles import Shape, Size, Tiling

_NEAR_A_COPY = 1.08  # times a copy's time. Below that, a search is not worth the host's time
_WORTH_A_CHANGE = 0.96  # of the default's time. Similar calls then tend to share one kernel
_RESIZED_ARRANGEMENTS = 2  # the quickest ones
# The factors by which the search multiplies a tile's elements, and its warps.
RESIZINGS = ((2.0, 1.0), (2.0, 2.0), (1.0, 2.0), (1.0, 0.5), (0.5, 1.0), (0.5, 0.5))

_GENERAL_FOR_ROWS, _GENERAL_FOR_COLUMNS = (Shape(4, 512, 1), 4), (Shape(1, 128, 32), 8)  # and warps
_MAX_TILES_PER_LINE = 2**30
_MAX_GENERAL_WARPS = 40  # on a multiprocessor; with more, its addresses and tall tree would spill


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
    is_size_given = asked.block_size or asked.warps or tuned.block_size or tuned.warps
    # A single line keeps its default size, so that one kernel serves all lengths of a size class.
    # So does a transform, whose sizes the model was not fitted to.
    if not (is_size_given or asked.transform) and tiler.load.extent.lines > 1:
        for start in best_first(found)[:_RESIZED_ARRANGEMENTS]:
            for factors in RESIZINGS:
                found += start.tiler.resized(start.tiling, *factors)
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
    blocks = min(tiling.blocks_per_sm, max(_MAX_GENERAL_WARPS // size.warps, 1))
    return tiling._replace(long_strides=True, batched=True, loads="plain", blocks_per_sm=blocks)
