"""Makes each distinct call's plan once, and again when a quicker kernel has been built."""

from __future__ import annotations

from typing import Any

import torch

from ..calls.problem import Problem, describe
from ..calls.request import Operands, Request, Results, flat, roles_of
from ..jit import background, warm_list
from ..jit.source import Target
from . import pool, serialise
from .cpu import runtime
from .cuda.cards import Card, card_at
from .plan import Plan
from .stages import routes

_MOST_PLANS = 4096

_plans: dict[tuple[object, ...], Plan] = {}
# What the native path has learnt from those plans. It is forgotten with them.
native_table: dict[Any, Any] = {}


def card_of(device: torch.device) -> Card | None:
    return card_at(device.index) if device.type == "cuda" else None


def _make_plan(request: Request, operands: Operands, outputs: Results) -> Plan:
    problem, card = describe(request, operands), card_of(operands.inputs[-1].device)
    ways = routes(problem, operands, outputs, card)
    if card is None:
        runtime.build_early()
    choice = None if 0 in problem.result_shape else pool.choose(ways, card)
    plan = Plan(problem, operands, choice, card)
    warm_list.note(
        (request, len(problem.shape), *[stage.kernel for stage in ways[0].stages]),
        lambda: serialise.encode(request, operands, outputs, card.target if card else Target()),
    )
    return plan


def _key(request: Request, operands: Operands, outputs: Results) -> tuple[object, ...]:
    kinds = [(t.shape, t.stride(), t.dtype, t.device) for t in (*flat(operands), *outputs)]
    return request, roles_of(operands), *kinds


def problem_for(request: Request, operands: Operands, outputs: Results) -> Problem:
    """`describe`, but quick for a call that has a plan."""
    plan = _plans.get(_key(request, operands, outputs))
    return plan.problem if plan else describe(request, operands)


def plan_for(request: Request, operands: Operands, outputs: Results = ()) -> Plan:
    """For one call, which is counted against the plan if it runs on a stand-in."""
    key = _key(request, operands, outputs)
    plan = _plans.get(key)
    if plan is None or plan.count_call():
        if len(_plans) >= _MOST_PLANS or len(native_table) >= 4 * _MOST_PLANS:
            forget_plans()
        plan = _plans[key] = _make_plan(request, operands, outputs)
        plan.count_call()
    return plan


def forget_plans() -> None:
    """Later calls plan afresh, as they must after tuning."""
    _plans.clear()
    native_table.clear()


def wait_for_builds(timeout: float | None = None) -> bool:
    """Waits for background builds, and for the kernel that each call did without most recently.

    Until then a call may run on a slower kernel, with the same bits. So to time a call, make it
    once and then call this. Returns False if builds still run after `timeout` seconds.

    >>> _ = gpuscan.cumsum(torch.ones(3))
    >>> gpuscan.wait_for_builds()
    True
    """
    pool.grant_latest_wishes()
    is_done = background.wait(timeout)
    forget_plans()
    return is_done
