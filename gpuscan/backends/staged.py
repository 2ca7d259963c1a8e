"""The calls that the GPU runs in two stages."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import torch

from ..call import Operands, Request, Results, changed
from ..problem import Problem
from ..view import Axis, View
from . import gpus
from .gpu import GpuPlan
from .plan import Plan

_SMALLEST_GROUP = 16


class _Staged(GpuPlan):
    def on(self, input: torch.Tensor) -> Results:
        return self(Operands((input,)))

    def finish(self, wide: torch.Tensor, outputs: Results) -> Results:
        return (outputs[0].copy_(wide) if outputs else wide.to(self.problem.result_dtypes[0]),)


class WideThreePass(_Staged):
    """`three_pass` parks states in its output; if that is narrower, it runs wide and then casts."""

    def __init__(self, problem: Problem, operands: Operands, gpu: gpus.Gpu) -> None:
        wide = dataclasses.replace(problem, result_dtypes=problem.field_dtypes)
        super().__init__(wide, operands, (), gpu)
        self.problem = problem

    def __call__(self, operands: Operands, outputs: Results = (), eager: bool = True) -> Results:
        return self.finish(super().__call__(operands, (), eager)[0], outputs)


def _group(view: View) -> int:
    """The largest node of the tree that never straddles two runs of the fastest reduced dim."""
    return view.positions[0].size & -view.positions[0].size


def reads_against_memory(plan: Plan, operands: Operands) -> bool:
    """Whether a reduction is worth regrouping, and keeps its bits that way."""
    problem, view = plan.problem, plan.view
    request, steps = problem.request, [axis.strides[-2] for axis in view.positions]
    return (
        request.reduce
        and request.operator in ("sum", "prod", "amax", "amin")  # their state is their result
        and request.static_mask is None
        and problem.cast_dtypes[0] in (operands.inputs[0].dtype, problem.field_dtypes[0])
        and steps[0] > 1
        and 1 in steps
        and _group(view) >= _SMALLEST_GROUP
        and gpus.size_of(operands.inputs[0].numel()) != "small"
    )


class Regrouped(_Staged):
    """A reduction over dims whose order is not memory's, such as all of a transposed matrix.

    Tiles that followed the tree would read one element of each sector. Totalling groups of the
    fastest dim first makes the other dims columns, and gives the same tree.
    """

    def __init__(
        self,
        problem: Problem,
        operands: Operands,
        gpu: gpus.Gpu,
        plan_for: Callable[[Request, Operands], Plan],
    ) -> None:
        super().__init__(problem, operands, (), gpu)
        self.plan_for, group = plan_for, _group(self.view)
        fastest, *slower = self.view.positions
        groups = Axis(fastest.size // group, tuple(group * each for each in fastest.strides))
        self.axes = [*reversed(slower), groups, Axis(group, fastest.strides)]
        self.kept = [dim for dim in range(len(problem.shape)) if dim not in problem.dims]
        state, last = problem.field_dtypes[0], len(self.kept) + len(self.axes) - 1
        self.stages = [
            changed(problem.request, dims=dims, keepdim=False, dtype=state, accumulate=state)
            for dims in ((last,), tuple(range(len(self.kept), last)))
        ]

    def _grouped(self, tensor: torch.Tensor, operand: int) -> torch.Tensor:
        whole = tensor.expand(self.problem.shape)
        sides = [(whole.shape[dim], whole.stride(dim)) for dim in self.kept]
        sides += [(axis.size, axis.strides[operand]) for axis in self.axes]
        return whole.as_strided([size for size, _ in sides], [stride for _, stride in sides])

    def __call__(self, operands: Operands, outputs: Results = (), eager: bool = True) -> Results:
        mask = None if operands.mask is None else self._grouped(operands.mask, 0)
        operands = Operands((self._grouped(operands.inputs[0], -2),), mask)
        for request in self.stages:
            operands = Operands(self.plan_for(request, operands)(operands, (), eager))
        totals = operands.inputs[0]
        return self.finish(totals.resize_(self.problem.result_shape), outputs)
