"""Makes each distinct call's plan once."""

from __future__ import annotations

import torch

from ..calls.problem import describe
from ..calls.request import Operands, Request, Results, labelled
from ..jit import warm_list
from . import serialise
from .cuda.cards import Card, card_at
from .plan import Plan
from .routes import routes

_MOST_PLANS = 4096

_plans: dict[tuple[object, ...], Plan] = {}


def card_of(device: torch.device) -> Card | None:
    return card_at(device.index) if device.type == "cuda" else None


def _make_plan(request: Request, operands: Operands, outputs: Results) -> Plan:
    problem, card = describe(request, operands), card_of(operands.inputs[-1].device)
    route = routes(problem, operands, outputs, card)[0]
    plan = Plan(problem, operands, route, card)
    for stage in route.stages:
        target = stage.kernel.target
        warm_list.note(stage.kernel, lambda: serialise.encode(request, operands, outputs, target))  # noqa: B023
    return plan


def plan_for(request: Request, operands: Operands, outputs: Results = ()) -> Plan:
    tensors = labelled(operands) + [("outputs", each) for each in outputs]
    key = request, *[(role, t.shape, t.stride(), t.dtype, t.device) for role, t in tensors]
    plan = _plans.get(key)
    if plan is None:
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        plan = _plans[key] = _make_plan(request, operands, outputs)
    return plan


def forget_plans() -> None:
    """Later calls plan afresh, as they must after tuning."""
    _plans.clear()
