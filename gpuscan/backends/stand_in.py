"""Whether a kernel built for other sizes can run a stage, and how long it would take.

Bits never depend on the variant, so any kernel for the same work will do if what it assumes holds.
"""

from __future__ import annotations

import math

from ..calls.request import Request, strategy_of
from ..expressions.nodes import INDEX
from .access import allows
from .cuda import cost
from .cuda.regions import Region, region_of
from .cuda.tiles import Tiling
from .kernel import Kernel, Variant
from .stages import Stage
from .view import View, usual

_ALWAYS_FINE_SCRATCH_BYTES = 16 << 20

# Beside the model in cuda/cost.py, for small calls on Hopper and for one CPU core.
_LAUNCH_MICROSECONDS = 3
_BLOCK_BYTES_A_MICROSECOND = 12e3  # a call takes at least as long as one tile
_CPU_ELEMENTS_A_MICROSECOND = 1000

# The factor by which each way of differing from the best variant slows a kernel.
_EACH_SPARE_AXIS = 1.25
_LONG_INDICES = 1.25
_OTHER_STRATEGY = 1.3
_OTHER_INSTRUCTIONS = 1.5
_OTHER_SHAPE = 1.01
_EACH_DOUBLING_OF_TILE_OR_WARPS = 1.06
_EACH_SPARE_LEVEL = 1.007


def _rearranged(view: View, variant: Variant) -> View | None:
    """With as many axes as the kernel has."""
    unit, rows, columns = view.unit_axis, view.rows, view.columns
    batch = [axis for axis in view.batch if axis.size != 1]
    if len(view.column_axes) != variant.column_rank:
        return None
    if variant.tiling and variant.tiling.shape.columns == 1 and columns.size != 1:
        batch, rows, columns = [rows] * (rows.size != 1) + batch, columns, unit
    if len(batch) > variant.batch_rank or len(view.positions) > variant.length_rank:
        return None
    view = view._replace(rows=rows, columns=columns, batch=batch)
    return view.padded(variant.batch_rank, variant.length_rank)


def _obeys(request: Request, tiles: Tiling) -> bool:
    return (
        tiles.strategy != "three_pass"
        and strategy_of(request) in (None, tiles.strategy)
        and request.block_size in (None, math.prod(tiles.shape))
        and request.warps in (None, tiles.warps)
    )


def _region(stage: Stage) -> Region:
    return region_of(stage.problem, stage.view, stage.kernel.variant.accesses)


def scratch_bytes(stage: Stage) -> int:
    tiles = stage.kernel.variant.tiling
    assert tiles is not None
    return cost.scratch_bytes(_region(stage), tiles)


def _tiles_cover(stage: Stage, tiles: Tiling, best: Stage) -> bool:
    view, region = stage.view, _region(stage)
    counts = tiles.shape.counts(region.extent)
    whole_states = 4 * tiles.state_words * math.prod(stage.problem.shape)
    return (
        counts.positions <= tiles.team**tiles.levels
        and (counts.columns == 1 or not region.is_flat)
        and view.batches * math.prod(counts) < 2**31
        and (tiles.batched or view.batches == 1)
        and (tiles.long_strides or view.longest_stride < 2**31)
        and (not tiles.packed or (region.can_pack and tiles.packed == view.columns.size))
        and scratch_bytes(stage)
        <= max(_ALWAYS_FINE_SCRATCH_BYTES, whole_states, scratch_bytes(best))
    )


def keeps_bits_with_any_tile(request: Request) -> bool:
    return strategy_of(request) != "three_pass"


def _fitted(best: Stage, arranged: View, kernel: Kernel) -> Stage | None:
    variant, view = kernel.variant, _rearranged(arranged, kernel.variant)
    if view is None or (view.length >= 2**31 and not variant.long_lines):
        return None
    if not all(allows(best.problem, view, *each) for each in enumerate(variant.accesses)):
        return None
    stage, tiles, request = (
        best._replace(view=view, kernel=kernel),
        variant.tiling,
        best.problem.request,
    )
    if tiles is None:
        return stage
    is_allowed = keeps_bits_with_any_tile(request) and _obeys(request, tiles)
    return stage if is_allowed and _tiles_cover(stage, tiles, best) else None


def fitted(best: Stage, kernel: Kernel) -> Stage | None:
    """The stage with another kernel for the same work, if that can run it."""
    plain = usual(best.problem, best.view)
    if plain == best.view:
        return _fitted(best, plain, kernel)
    stages = [_fitted(best, each, kernel) for each in (best.view, plain)]
    return min(filter(None, stages), key=lambda each: microseconds(each, best), default=None)


def _handicap(own: Tiling, best: Tiling) -> float:
    doublings = abs(math.log2(math.prod(own.shape) / math.prod(best.shape)))
    doublings += abs(math.log2(own.warps / best.warps))
    return (
        _EACH_DOUBLING_OF_TILE_OR_WARPS**doublings
        * _OTHER_STRATEGY ** (own.strategy != best.strategy)
        * _OTHER_SHAPE ** (own.shape != best.shape)
        * _EACH_SPARE_LEVEL ** max(own.levels - best.levels, 0)
    )


def microseconds(stage: Stage, best: Stage) -> float:
    """Only the difference between two such times means anything."""
    own, ideal, elements = stage.kernel.variant, best.kernel.variant, math.prod(best.problem.shape)
    has_indices = INDEX in best.problem.formula.fields
    factor = _LONG_INDICES ** (has_indices and own.long_lines and not ideal.long_lines)
    if own.tiling is None or ideal.tiling is None:
        factor *= _OTHER_INSTRUCTIONS ** (own.instructions != ideal.instructions)
        return elements / _CPU_ELEMENTS_A_MICROSECOND * factor

    time = max(
        cost.microseconds(_region(stage), own.tiling),
        cost.microseconds(_region(best), ideal.tiling),
    )
    spare_axes = own.length_rank - ideal.length_rank
    factor *= _handicap(own.tiling, ideal.tiling) * _EACH_SPARE_AXIS**spare_axes
    moved = zip(best.view.operands, ideal.accesses)
    element_bytes = sum(each.itemsize for each, how in moved if how.layout != "per_line")
    tile_bytes = math.prod(own.tiling.shape) * element_bytes
    return max(time * factor, _LAUNCH_MICROSECONDS + tile_bytes / _BLOCK_BYTES_A_MICROSECOND)
