"""A call that may be differentiated: what its forward pass must make and keep for that."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from .. import dtypes
from ..calls.problem import formula_of
from ..calls.request import (
    PLURAL_ROLES,
    Operands,
    Request,
    Run,
    changed,
    labelled,
    roles_of,
    strategy_of,
)
from ..operators import Formula, rewrites, texts
from . import reverse
from .reverse import Derived, Setting, Source


def check_is_differentiable(formula: Formula) -> None:
    if formula.has_cxx():
        raise RuntimeError(
            "an Operator in C++ has no gradient; write it in Python, or .detach() its inputs"
        )


def for_any_state(request: Request) -> Request:
    """`three_pass` takes only the narrowest states."""
    return changed(request, strategy="two_pass") if request.strategy == "three_pass" else request


class Derivative:
    """A derived operator, and its request: an exclusive scan in the other direction."""

    def __init__(self, derived: Derived, forward: Request) -> None:
        self.derived, self.is_copy = derived, derived.is_copy()
        self.reads_number = derived.formula.results_read("if_empty")
        self._requests: dict[int, Request] = {}
        self.request = Request(
            derived.formula.to_text(),
            forward.dims,
            exclusive=True,
            reverse=not forward.reverse,
            strategy=for_any_state(forward).strategy,
            block_size=forward.block_size,
            warps=forward.warps,
        )

    def request_along(self, dim: int) -> Request:
        if dim not in self._requests:
            self._requests[dim] = self.request._replace(dims=(dim,))
        return self._requests[dim]


class Call:
    """It holds no tensors. As it stands here it serves forward mode, which keeps nothing."""

    def __init__(self, request: Request, roles: tuple[str, ...], run: Run) -> None:
        self.request, self.roles, self.run = request, roles, run
        self.forward_request = request
        self.saved_sources: list[Source] = []
        self.visible: int | None = None  # how many of its results the caller gets; None for all


class ReverseCall(Call):
    """Its forward pass also writes those fields of the state that the backward pass will read."""

    def __init__(
        self, request: Request, roles: tuple[str, ...], run: Run, formula: Formula, setting: Setting
    ) -> None:
        super().__init__(request, roles, run)
        check_is_differentiable(formula)
        self.backward_name = f"{texts.function_name(request.operator, request.reduce)}_backward"
        self.setting, self._derivatives = setting, dict[tuple[int, ...], Derivative]()
        self.formula, read = _with_states_read(formula, setting)
        self.states = [each.number for each in read if each.kind == "result"]
        self.places = {Source(role, roles[:n].count(role)): n for n, role in enumerate(roles)}
        self.lead, self.grads = (
            len(formula.inputs) - 1,
            [Source("grad", n) for n in range(len(self.formula.outputs))],
        )
        kinds = {"inputs": formula.inputs, "initial": formula.initials}
        kinds |= dict.fromkeys(("result", "grad"), self.formula.outputs)
        self.trailing = {Source(k, n): p.shape for k in kinds for n, p in enumerate(kinds[k])}
        is_float = request.accumulate is not None and dtypes.is_inexact(request.accumulate)
        self.float_accumulate = request.accumulate if is_float else None

        # Some forward passes cannot write the states, and then the backward pass makes them.
        self.scans_again = request.reduce and not reverse.needs_no_scan(formula)
        has_no_room = strategy_of(request) == "three_pass" and self.formula != formula
        self.runs_again = self.scans_again or has_no_room
        if self.formula != formula and not self.runs_again:
            self.forward_request = changed(request, operator=self.formula.to_text())
            self.visible = len(formula.outputs)

        inputs = {each for each in self.places if each.kind == "inputs"}
        reads_a_result = any(n < len(formula.outputs) for n in self.states)
        self.can_run_again = reads_a_result and inputs <= set(read) and not request.reduce
        self.can_run_again &= not self.runs_again
        self.saved = [
            each for each in self.places if each in read or each.kind != "inputs" or self.runs_again
        ]
        self.saved_sources = self.saved + [Source("result", n) for n in self.states]
        # Then its tensors need no rearranging.
        self.is_simple = all(p.reach == "own" for p in formula.inputs + formula.outputs)
        self.is_simple &= not (request.include_initial or request.static_mask or formula.initials)
        self.is_simple &= "if_empty" not in roles

    @functools.cached_property
    def only_states(self) -> str:
        return rewrites.with_outputs(self.formula, self.states).to_text()

    def derivative(self, given: tuple[int, ...]) -> Derivative:
        """For gradients of these outputs."""
        if given not in self._derivatives:
            derived = reverse.derived(self.formula, self.setting._replace(given=given))
            self._derivatives[given] = Derivative(derived, self.request)
        return self._derivatives[given]


def _inexact_outputs(formula: Formula) -> tuple[int, ...]:
    return tuple([n for n, p in enumerate(formula.outputs) if dtypes.is_inexact(p.torch_dtype)])


def _with_states_read(formula: Formula, setting: Setting) -> tuple[Formula, tuple[Source, ...]]:
    """With an output for each field that its derivative reads; and all that this reads."""
    while True:
        read = reverse.derived(formula, setting._replace(given=_inexact_outputs(formula))).sources
        if not (fields := [each.number for each in read if each.kind == "field"]):
            return formula, read
        formula = rewrites.with_state_outputs(formula, fields)


@functools.lru_cache(maxsize=1024)
def _reverse_call(*arguments: object) -> ReverseCall:
    return ReverseCall(*arguments)  # type: ignore[arg-type]


def _dtype_name(flags: torch.Tensor | None) -> str | None:
    return None if flags is None else dtypes.name(flags.dtype)


def _wanted(operands: Operands, roles: Sequence[str]) -> tuple[Source, ...]:
    return tuple(
        [
            Source(role, roles[:n].count(role))
            for n, (role, each) in enumerate(labelled(operands))
            if each.requires_grad and role in PLURAL_ROLES
        ]
    )


def call_for(request: Request, operands: Operands, run: Run) -> Call:
    """`run` makes the calls of the derivatives."""
    roles = roles_of(operands)
    if not (torch.is_grad_enabled() and (wanted := _wanted(operands, roles))):
        return Call(request, roles, run)
    formula = formula_of(request, operands)
    if not (given := _inexact_outputs(formula)):
        return Call(request, roles, run)
    setting = Setting(
        wanted,
        given,
        request.reduce,
        request.reverse,
        request.exclusive,
        request.include_initial,
        mask="bool" if request.static_mask else _dtype_name(operands.mask),
        resets=_dtype_name(operands.resets),
        has_offsets=operands.offsets is not None,
    )
    return _reverse_call(request, roles, run, formula, setting)
