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
from ..work import Variant, Work, general_variant, has_long_lines
from . import adapt, arithmetic, cost, tiling, vectors
from .cards import Card
from .launch import CudaLaunch
from .layouts import shared_owners
from .loops import CudaLoops
from .tiles import Shape, Tiling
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
        widths = vectors.best_widths(problem, view)
        as_run, settings = tiling.choose(
            *vectors.widened(problem, view, widths), self.card, may_rearrange=not widths
        )
        view = view._replace(accesses=as_run.accesses) if widths else as_run
        return view, variant_of(view, settings._replace(widths=widths))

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
        plans = [adapt.on_kernel(best, view, kernel) for view in views]
        return min(filter(None, plans), key=self.estimate, default=None)

    def estimate(self, plan: Plan) -> float:
        load = workload_of(*vectors.as_run(plan)[:2])
        return cost.microseconds(load, plan.kernel.variant.settings, self.card)

    def assumes_sizes(self, variant: Variant) -> bool:
        is_flat = any(access.layout == "flat" for access in variant.accesses)
        return is_flat or bool(variant.settings.packed or variant.settings.widths)

    def chain_for(self, plan: Plan) -> Chain | None:
        problem = plan.problem
        if three_pass.is_used(problem.request) and problem.result_dtypes != problem.field_dtypes:
            return _widened(problem)
        return super().chain_for(plan)

    def render(self, work: Work, variant: Variant) -> Source:
        work = vectors.widened_work(work, variant.settings.widths)
        parameters = render.parameters(
            work, variant, shared_owners(work.operands, variant.accesses)
        )
        parameters["outlines_combine"] |= arithmetic.outlines_combine(work.formula)
        return self.source(work.name, "scan.cu.j2", parameters | variant.settings._asdict())

    def parse_settings(self, stored: Any) -> Tiling:
        settings = Tiling(*stored)
        return settings._replace(shape=Shape(*settings.shape), widths=tuple(settings.widths))

    def launch(self, plan: Plan, operands: Operands) -> Launch:
        machine = {"multiprocessors": self.card.multiprocessors, "l2_bytes": self.card.l2_bytes}
        return CudaLaunch(vectors.as_launched(plan), operands, machine)

    def to_record(self) -> dict[str, Any]:
        return super().to_record() | {"card": self.card.to_record()}
