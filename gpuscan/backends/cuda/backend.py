"""The CUDA backend. Its kernels are specialised for each operand's layout and for a tile."""

from __future__ import annotations

import dataclasses
from typing import Any

from ...calls import three_pass
from ...calls.problem import Problem
from ...calls.request import Operands, Results, replace
from ...jit.source import Source, Target
from ...operators import rewrites
from .. import render
from ..backend import Backend, Kernel, Plan
from ..launch import Launch
from ..runner import Chain, RunInto
from ..view import View, with_default_sides
from ..work import Variant, Work, general_variant, has_long_lines, view_for
from . import adapt, arithmetic, cost, tiling, walks
from .cards import Card
from .launch import CudaLaunch
from .layouts import shared_owners
from .loops import CudaLoops
from .tiles import Shape, Tiling
from .walks import Walk
from .wide_loops import CudaWideLoops
from .workload import workload_of


def variant_of(view: View, settings: Tiling) -> Variant:
    """One that assumes all that the view's accesses and ranks say."""
    return Variant(
        accesses=view.accesses,
        column_rank=len(view.column_axes),
        batch_rank=len(view.batch),
        length_rank=len(view.positions),
        long_lines=has_long_lines(view),
        settings=settings,
    )


def _widened(problem: Problem) -> Chain:
    """`three_pass` keeps states in its output. For a narrower output, it scans and then casts."""
    request = replace(problem.request, operator=rewrites.giving_states(problem.formula).to_text())

    def chain(operands: Operands, outputs: Results, run: RunInto) -> None:
        outputs[0].copy_(run(request, operands, ())[0])

    return chain


@dataclasses.dataclass(frozen=True)
class CudaBackend(Backend):
    card: Card

    @property
    def target(self) -> Target:
        return self.card.target

    def for_loops(self, is_wide: bool) -> Backend:
        return (CudaWideLoops if is_wide else CudaLoops)(self, self.card)

    def choose(self, problem: Problem, view: View) -> tuple[View, Variant]:
        if walks.is_suitable(problem, view):
            variant = walks.variant_for(problem, view)
            padded = view_for(variant, view)
            assert padded is not None
            return padded, variant
        view, settings = tiling.choose(problem, view, self.card)
        return view, variant_of(view, settings)

    def general(self, problem: Problem, view: View) -> Variant | None:
        if three_pass.is_used(problem.request):  # another tile would give other bits
            return None
        length_rank = len(problem.dims)
        accesses = general_variant(problem, view, length_rank, has_columns=False).accesses
        try:
            settings = tiling.general(problem, view._replace(accesses=accesses), self.card)
        except ValueError:  # it stages every operand, and so may not fit the block_size asked for
            return None
        variant = general_variant(problem, view, length_rank, settings.shape.columns > 1)
        return variant._replace(settings=settings)

    def adapt(self, best: Plan, kernel: Kernel) -> Plan | None:
        views = best.view, with_default_sides(best.problem, best.view)
        if isinstance(kernel.variant.settings, Walk):
            view = view_for(kernel.variant, views[1])
            can_run = view and walks.can_run(best.problem, view, kernel.variant)
            return Plan(best.problem, view, kernel) if view and can_run else None
        plans = [adapt.on_kernel(best, view, kernel) for view in views]
        return min(filter(None, plans), key=self.estimate, default=None)

    def estimate(self, plan: Plan) -> float:
        if isinstance(plan.kernel.variant.settings, Walk):
            return walks.microseconds(plan.problem, plan.view, self.card)
        load = workload_of(plan.problem, plan.view)
        return cost.microseconds(load, plan.kernel.variant.settings, self.card)

    def assumes_sizes(self, variant: Variant) -> bool:
        if isinstance(variant.settings, Walk):
            return True
        return bool(variant.settings.packed) or any(a.layout == "flat" for a in variant.accesses)

    def chain_for(self, plan: Plan) -> Chain | None:
        problem = plan.problem
        if three_pass.is_used(problem.request) and problem.result_dtypes != problem.field_dtypes:
            return _widened(problem)
        return super().chain_for(plan)

    def render(self, work: Work, variant: Variant) -> Source:
        parameters = render.parameters(
            work, variant, shared_owners(work.operands, variant.accesses)
        )
        parameters["outlines_combine"] |= arithmetic.outlines_combine(work.formula)
        template = "walk.cu.j2" if isinstance(variant.settings, Walk) else "scan.cu.j2"
        return self.source(work.name, template, parameters | variant.settings._asdict())

    def parse_settings(self, stored: Any) -> Tiling | Walk:
        if len(stored) == len(Walk._fields):
            return Walk(*stored)
        settings = Tiling(*stored)
        return settings._replace(shape=Shape(*settings.shape))

    def launch(self, plan: Plan, operands: Operands) -> Launch:
        machine = {"multiprocessors": self.card.multiprocessors, "l2_bytes": self.card.l2_bytes}
        return CudaLaunch(plan, operands, machine)

    def to_record(self) -> dict[str, Any]:
        return super().to_record() | {"card": self.card.to_record()}
