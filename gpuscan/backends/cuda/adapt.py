"""Whether a kernel that was built for other sizes and strides can run a call."""

from __future__ import annotations

import math

from ...calls.request import Request
from ...config import TREE_ORDER_STRATEGIES
from ..backend import Kernel, Plan
from ..view import View
from ..work import view_for
from . import cost
from .layouts import is_allowed
from .tiles import Tiling
from .workload import workload_of

_ALWAYS_ALLOWED_SCRATCH_BYTES = 16 << 20


def scratch_bytes(plan: Plan) -> int:
    if not isinstance(plan.kernel.variant.settings, Tiling):
        return 0
    return cost.scratch_bytes(workload_of(plan.problem, plan.view), plan.kernel.variant.settings)


def _obeys(request: Request, tiling: Tiling) -> bool:
    """Whether it has the call's `Config`, and bits that do not depend on its tile."""
    return (
        tiling.strategy in TREE_ORDER_STRATEGIES
        and request.strategy in (None, tiling.strategy)
        and request.block_size in (None, tiling.size.block_size)
        and request.warps in (None, tiling.warps)
    )


def _tiles_cover(plan: Plan, best: Plan) -> bool:
    view, tiling = plan.view, plan.kernel.variant.settings
    load = workload_of(plan.problem, view)
    counts = tiling.shape.counts(load.extent)
    all_states_bytes = 4 * tiling.state_words * math.prod(plan.problem.shape)
    max_scratch = max(_ALWAYS_ALLOWED_SCRATCH_BYTES, all_states_bytes, scratch_bytes(best))
    return (
        counts.positions <= tiling.team**tiling.levels
        and (counts.columns == 1 or not load.is_flat)
        and view.batches * math.prod(counts) < 2**31
        and (tiling.batched or view.batches == 1)
        and (tiling.long_strides or view.longest_stride < 2**31)
        and (not tiling.packed or (load.can_pack and tiling.packed == view.columns.size))
        and cost.scratch_bytes(load, tiling) <= max_scratch
    )


def _without_columns(view: View) -> View:
    """The columns become the rows, and the rows part of the batch."""
    batch = [view.rows, *view.batch]
    return view._replace(rows=view.columns, columns=view.unit_axis, batch=batch)


def on_kernel(best: Plan, view: View, kernel: Kernel) -> Plan | None:
    """The call of `best`, with the sides of `view`, on `kernel`; None if that cannot run it."""
    problem, tiling = best.problem, kernel.variant.settings
    if tiling.shape.columns == 1 and view.columns.size != 1:
        view = _without_columns(view)
    padded = view_for(kernel.variant, view)
    if padded is None or not _obeys(problem.request, tiling):
        return None
    plan = Plan(problem, padded, kernel)
    strides_suit = all(is_allowed(problem, padded, n) for n in range(len(padded.operands)))
    return plan if strides_suit and _tiles_cover(plan, best) else None
