"""The interface that each kind of device implements, and the two values that pass through it.

Only `Backend.launch` needs data or a device. So first use, `warm` and `tune` all plan alike.
"""

from __future__ import annotations

import abc
import ctypes
import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..calls.problem import Problem, describe
from ..calls.request import Operands, Request, Results, map_operands
from ..jit import BuildError, loader
from ..jit.rendering import BundledSource
from ..jit.source import Source, Target
from . import render
from .launch import Launch
from .regroup import regrouping
from .runner import Chain
from .view import View, view_of
from .work import Variant, Work, work_of


class Kernel(NamedTuple):
    """What to build. It is hashable, and loading it gives a library with one entry point."""

    work: Work
    variant: Variant
    backend: Backend

    def source(self) -> Source:
        return _source_of(self)

    def try_load(self) -> ctypes.CDLL | None:
        """Its library, if that needs no build."""
        return loader.try_load(self.source(), self.backend.target)

    def load(self) -> ctypes.CDLL:
        """Its library, built if need be."""
        try:
            return loader.load_library(self.source(), self.backend.target)
        except BuildError as error:
            raise render.blamed_on_operator(error, self.work.formula) from None


@functools.cache
def _source_of(kernel: Kernel) -> Source:
    source = kernel.backend.render(kernel.work, kernel.variant)
    # Stored with the cache entry, so that another process can find it as a fallback.
    source.metadata = {"work": render.digest_of_work(kernel.work), "variant": kernel.variant}
    return source


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


class Plan(NamedTuple):
    """A call, a kernel that can run it, and its sizes and strides as that kernel takes them."""

    problem: Problem
    view: View
    kernel: Kernel


class Backend(abc.ABC):
    """Subclasses are frozen dataclasses, since a backend is part of a kernel's identity."""

    @property
    @abc.abstractmethod
    def target(self) -> Target:
        """What its kernels are compiled for."""

    @abc.abstractmethod
    def for_loops(self, is_wide: bool) -> Backend:
        """The one that plans formulas that run in order, for the same device."""

    # Choosing a variant.

    @abc.abstractmethod
    def choose(self, problem: Problem, view: View) -> tuple[View, Variant]:
        """The quickest variant, and the view as that variant takes it."""

    @abc.abstractmethod
    def general(self, problem: Problem, view: View) -> Variant | None:
        """The variant that runs this call at any sizes and strides, if there can be one."""

    @abc.abstractmethod
    def adapt(self, best: Plan, kernel: Kernel) -> Plan | None:
        """The call of `best` on another kernel for the same work, if that kernel can run it."""

    @abc.abstractmethod
    def estimate(self, plan: Plan) -> float:
        """Its time, in microseconds."""

    def assumes_sizes(self, variant: Variant) -> bool:
        """Whether it needs some size to be exactly what it was chosen for."""
        return False

    def chain_for(self, plan: Plan) -> Chain | None:
        """Other calls that should be made in place of this one, if any."""
        return regrouping(plan.problem, plan.view)

    # Building and launching it.

    @abc.abstractmethod
    def render(self, work: Work, variant: Variant) -> Source: ...

    def source(
        self, name: str, template: str, parameters: dict[str, Any], flags: tuple[str, ...] = ()
    ) -> Source:
        """What `render` makes of one of the bundled templates."""
        return BundledSource(name, template, parameters, flags)

    @abc.abstractmethod
    def parse_settings(self, stored: Any) -> Any:
        """`Variant.settings` from its JSON. Raises ValueError if this device cannot run them."""

    @abc.abstractmethod
    def launch(self, plan: Plan, operands: Operands) -> Launch:
        """Loads the plan's kernel, for operands with these shapes, strides and device."""

    # Where this is False, kernels must detect bad offsets themselves.
    checks_offsets_on_host = False

    def prepare(self) -> None:  # noqa: B027 (it is optional)
        """Called before a call waits for its kernel, to start anything else that it will need."""

    def to_record(self) -> dict[str, Any]:
        """For a line of a warm-up list. `devices.from_record` reads it."""
        return {"target": vars(self.target)}

    # What follows from the methods above.

    def plan(self, request: Request, operands: Operands, outputs: Results = ()) -> Plan:
        """With the quickest kernel. `outputs` gives the results' strides, if they are not dense."""
        problem = describe(request, operands)
        view = view_of(problem, operands, outputs or problem.meta_results())
        body = problem.formula.body
        backend = self.for_loops(is_wide=body.width > 0) if body else self
        view, variant = backend.choose(problem, view)
        return Plan(problem, view, Kernel(work_of(problem, view), variant, backend))

    def chained_plans(self, plan: Plan, operands: Operands, outputs: Results = ()) -> list[Plan]:
        """Those of the calls in the plan's chain, if any, found by running it without data."""
        plans: list[Plan] = []

        def run(request: Request, operands: Operands, outputs: Results) -> Results:
            plans.append(self.plan(request, operands, outputs))
            return outputs or plans[-1].problem.meta_results()

        if chain := plan.kernel.backend.chain_for(plan):
            results = tuple(map(_on_meta, outputs)) or plan.problem.meta_results()
            chain(map_operands(operands, lambda role, tensor: _on_meta(tensor)), results, run)
        return plans

    def general_kernel(self, plan: Plan) -> Kernel | None:
        variant = plan.kernel.backend.general(plan.problem, plan.view)
        return plan.kernel._replace(variant=variant) if variant else None
