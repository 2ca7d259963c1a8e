"""What every device's backend for loops has in common."""

from __future__ import annotations

import abc
import dataclasses
from typing import Any

from ..calls.problem import Problem
from ..calls.request import Operands
from ..jit.source import Target
from .backend import Backend, Kernel, Plan
from .launch import Launch
from .runner import Chain
from .view import Access, Axis, Layout, Operand, View
from .work import GENERAL_RANK, Variant, view_for


def is_once_a_segment(operand: Operand) -> bool:
    """Whether, whatever its strides, it is read before the first step or written after the last."""
    return operand.is_scalar or operand.role == "offsets" or operand.indexing in ("line", "segment")


def is_constant(view: View, n: int) -> bool:
    operand = view.operands[n]
    is_input = operand.role == "inputs" and operand.indexing == "own"
    return is_once_a_segment(operand) or (is_input and view.positions[0].strides[n] == 0)


def line_axes(view: View) -> list[Axis]:
    """First the axis along which most of the bytes that move at each step are contiguous."""
    moving = [
        n
        for n, operand in enumerate(view.operands)
        if operand.indexing == "own" and not is_constant(view, n)
    ]

    def order(axis: Axis) -> tuple[int, ...]:
        contiguous = sum(view.operands[n].itemsize for n in moving if axis.strides[n] == 1)
        return -contiguous, sum(axis.strides[n] for n in moving), -axis.dims[0]

    return sorted(view.line_axes, key=order)


def are_wide(problem: Problem, view: View) -> list[bool]:
    roles = [operand.role for operand in view.operands]
    return [spec.is_wide for spec in problem.formula.specs_of(roles)]


def _moving_wide_inputs(problem: Problem, view: View) -> list[int]:
    specs = enumerate(problem.formula.inputs)
    return [n for n, s in specs if s.is_wide and s.indexing == "own" and not is_constant(view, n)]


def is_shared_by_rows(problem: Problem, view: View, n: int) -> bool:
    """Whether it is a wide input that a tile's rows can read as one, in the layout `broadcast`."""
    return view.rows.strides[n] == 0 and n in _moving_wide_inputs(problem, view)


def fullest_axis(problem: Problem, view: View, enough: int) -> Axis | None:
    """For a tile's rows: one with `enough` lines, and along which most wide inputs are shared."""
    wide = _moving_wide_inputs(problem, view)

    def merit(axis: Axis) -> int:
        return min(axis.size, enough) * (1 + sum(axis.strides[n] == 0 for n in wide))

    return max(line_axes(view), key=merit, default=None)


def summed_axis(problem: Problem, view: View) -> Axis | None:
    """That of the partial sums, which kernels take as their rows."""
    body = problem.formula.body
    if not (body and body.summed_dim):
        return None
    dims = (len(problem.shape) + body.summed_dim,)
    return next((axis for axis in view.line_axes if axis.dims == dims), view.unit_axis)


def variant_of(view: View, layouts: list[Layout], settings: Any) -> Variant:
    """Spare axes cost little beside a loop, so calls of different ranks share a kernel."""
    return Variant(
        accesses=tuple(map(Access, layouts)),
        column_rank=1,
        batch_rank=max(len(view.batch), GENERAL_RANK - 2),
        length_rank=1,
        long_lines=False,
        settings=settings,
    )


@dataclasses.dataclass(frozen=True)
class LoopBackend(Backend):
    """It plans loops for a device, whose own backend builds and launches them."""

    device: Backend

    @abc.abstractmethod
    def arranged(self, problem: Problem, view: View) -> View:
        """With the rows and columns that its kernels should have."""

    @abc.abstractmethod
    def best(self, problem: Problem, view: View) -> Variant:
        """The quickest variant for a view that is so arranged."""

    @property
    def target(self) -> Target:
        return self.device.target

    @property
    def checks_offsets_on_host(self) -> bool:  # type: ignore[override]
        return self.device.checks_offsets_on_host

    def for_loops(self, is_wide: bool) -> Backend:
        return self

    def choose(self, problem: Problem, view: View) -> tuple[View, Variant]:
        view = self.arranged(problem, view)
        variant = self.best(problem, view)
        padded = view_for(variant, view)
        assert padded is not None
        return padded, variant

    def adapt(self, best: Plan, kernel: Kernel) -> Plan | None:
        strides = best.view.positions[0].strides
        for n, access in enumerate(kernel.variant.accesses):
            if access.layout == "per_line" and not is_constant(best.view, n):
                return None
            if access.layout == "along_positions" and strides[n] != 1 and best.view.length > 1:
                return None
            if access.layout == "broadcast" and best.view.rows.strides[n] != 0:
                return None
        view = view_for(kernel.variant, best.view)
        return Plan(best.problem, view, kernel) if view else None

    def chain_for(self, plan: Plan) -> Chain | None:
        return None

    def launch(self, plan: Plan, operands: Operands) -> Launch:
        return self.device.launch(plan, operands)
