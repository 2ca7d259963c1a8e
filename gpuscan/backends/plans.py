"""Makes each distinct call's plan once."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import torch

from ..call import Operands, Request, Results
from ..problem import Problem, describe
from . import recorded, staged
from .cpu import CpuPlan
from .gpu import GpuPlan
from .gpus import Gpu, gpu_at
from .plan import Plan

_MOST_PLANS = 4096

_plans: dict[tuple[object, ...], Plan] = {}


def _with_short_indices(problem: Problem) -> Problem:
    """Indices and counts travel as int32 where they fit, which halves such a state."""
    if math.prod(problem.shape[dim] for dim in problem.dims) >= 2**31:
        return problem
    fields = list(problem.field_dtypes)
    for field in problem.formula.index_fields:
        fields[field] = torch.int32
    return dataclasses.replace(problem, field_dtypes=tuple(fields))


def make_plan(request: Request, operands: Operands, outputs: Results, gpu: Gpu | None) -> Plan:
    """The plan for a GPU, or with None for the CPU. The tensors may be on the meta device."""
    problem = _with_short_indices(describe(request, operands))
    three_pass = request.strategy == "three_pass" and not request.reduce
    if three_pass and (
        len(problem.field_dtypes) > 1 or operands.resets is not None or operands.offsets is not None
    ):
        raise ValueError(
            "three_pass keeps its state in the output, so it takes neither segments nor an "
            "operator whose state is a tuple; choose another strategy"
        )
    plan: Plan
    if gpu is None:
        plan = CpuPlan(problem, operands, outputs)
    elif three_pass and problem.result_dtypes != problem.field_dtypes:
        plan = staged.WideThreePass(problem, operands, gpu)
    else:
        plan = GpuPlan(problem, operands, outputs, gpu)
        if staged.reads_against_memory(plan, operands):
            plan = staged.Regrouped(problem, operands, gpu, plan_for)
    plan.record = recorded.encode(request, operands, outputs, plan.target)
    return plan


def plan_for(request: Request, operands: Operands, outputs: Results = ()) -> Plan:
    inputs, mask, resets, offsets, initial = operands
    parts: list[object] = [request, len(inputs), len(initial)]
    for tensor in (mask, resets, offsets, *inputs, *initial, *outputs):
        parts.append(
            None if tensor is None else (tensor.shape, tensor.stride(), tensor.dtype, tensor.device)
        )
    key = tuple(parts)
    plan = _plans.get(key)
    if plan is None:
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        gpu = gpu_at(inputs[-1].device.index) if inputs and inputs[-1].is_cuda else None
        plan = _plans[key] = make_plan(request, operands, outputs, gpu)
    return plan


def execute(request: Request, operands: Operands) -> Results:
    return plan_for(request, operands)(operands)


def execute_on(input: torch.Tensor, fields: tuple[Any, ...]) -> Results:
    """`execute` for a lone tensor and the fields of a Request, with half the work on the host."""
    key = fields, input.shape, input.stride(), input.dtype, input.device
    plan = _plans.get(key)
    if plan is None:
        plan = _plans[key] = plan_for(Request(*fields), Operands((input,)))
    return plan.on(input)


def forget_plans() -> None:
    """Later calls plan afresh, as they must after tuning."""
    _plans.clear()
