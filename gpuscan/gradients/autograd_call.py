"""What a call's forward pass must compute and save, so that it can be differentiated."""

from __future__ import annotations

import functools

import torch

from .. import dtypes
from ..calls import three_pass
from ..calls.request import (
    Request,
    Run,
    kind_of,
    replace,
)
from ..operators import Formula, rewrites, texts, transforms
from . import reverse
from .reverse import Derived, Key, Options


def check_is_differentiable(formula: Formula) -> None:
    if formula.has_cxx():
        raise RuntimeError(
            "an Operator in C++ has no gradient; write it in Python, or .detach() its inputs"
        )


class Derivative:
    """A derived operator, and its request: a transform, or an exclusive scan the other way."""

    def __init__(self, derived: Derived, forward: Request) -> None:
        self.derived, self.is_copy = derived, derived.is_copy()
        self.reads_scalars = derived.formula.reads("scalar")
        self.reads_position = derived.formula.results_read("index")
        self._requests: dict[int, Request] = {}
        self.request = Request(
            derived.formula.to_text(),
            forward.dims,
            exclusive=not derived.is_transform,
            reverse=not (derived.is_transform or forward.reverse),
            transform=derived.is_transform,
            strategy=three_pass.replaced(forward).strategy,
            block_size=forward.block_size,
            warps=forward.warps,
        )

    def request_along(self, dim: int) -> Request:
        if dim not in self._requests:
            self._requests[dim] = self.request._replace(dims=(dim,))
        return self._requests[dim]


class AutogradCall:
    """It holds no tensors. This base class serves forward mode, which saves nothing."""

    def __init__(self, request: Request, roles: tuple[str, ...], run: Run) -> None:
        self.request, self.roles, self.run = request, roles, run
        self.forward_request = request
        self.saved_keys: list[Key] = []
        self.float_accumulate: torch.dtype | None = None  # for the sums of broadcast gradients
        self.visible: int | None = None  # how many of its results the caller gets; None for all


class ReverseCall(AutogradCall):
    """For reverse mode. The forward pass also writes the state's fields that the VJP reads."""

    def __init__(
        self,
        request: Request,
        roles: tuple[str, ...],
        run: Run,
        *,
        formula: Formula,
        options: Options,
    ) -> None:
        super().__init__(request, roles, run)
        check_is_differentiable(formula)
        self.backward_name = f"{texts.function_name(request.operator, kind_of(request))}_backward"
        self.options, self._derivatives = options, dict[tuple[int, ...], Derivative]()
        self.formula, read = _with_states_read(formula, options)
        self.states = [key.number for key in read if key.kind == "result"]
        self.places = {Key(role, roles[:n].count(role)): n for n, role in enumerate(roles)}
        self.last_input, self.grads = (
            len(formula.inputs) - 1,
            [Key("grad", n) for n in range(len(self.formula.outputs))],
        )
        kinds = {"inputs": formula.inputs, "initial": formula.initials}
        kinds |= dict.fromkeys(("result", "grad"), self.formula.outputs)
        self.trailing = {Key(k, n): p.shape for k in kinds for n, p in enumerate(kinds[k])}
        is_float = request.accumulate is not None and dtypes.is_inexact(request.accumulate)
        self.float_accumulate = request.accumulate if is_float else None

        # A reduction and `three_pass` cannot write the states, so backward recomputes them.
        self.rescans = request.reduce and not reverse.needs_no_scan(formula)
        has_no_room = three_pass.is_used(request) and self.formula != formula
        self.recomputes_states = self.rescans or has_no_room
        if self.formula != formula and not self.recomputes_states:
            self.forward_request = replace(request, operator=self.formula.to_text())
            self.visible = len(formula.outputs)

        # A result that the user changes in place can be recomputed, if the inputs are saved anyway.
        inputs = {key for key in self.places if key.kind == "inputs"}
        reads_a_result = any(n < len(formula.outputs) for n in self.states)
        self.can_recompute = reads_a_result and inputs <= set(read) and kind_of(request) == "scan"
        self.can_recompute &= not self.recomputes_states
        # A transform whose gradient needs a scan reduces its inputs again in the backward pass.
        reduces_again = request.transform and not reverse.needs_no_scan(formula)
        saves_all = self.recomputes_states or reduces_again
        self.saved = [
            key for key in self.places if key in read or key.kind != "inputs" or saves_all
        ]
        self.saved_keys = self.saved + [Key("result", n) for n in self.states]
        # In a simple call, the saved tensors can go to the derived operator as they are.
        self.is_simple = all(p.indexing == "own" for p in formula.inputs + formula.outputs)
        self.is_simple &= not (request.include_initial or request.static_mask or formula.initials)
        self.is_simple &= "scalars" not in roles

    @functools.cached_property
    def only_states(self) -> str:
        return rewrites.with_outputs(self.formula, self.states).to_text()

    def derivative(self, given: tuple[int, ...]) -> Derivative:
        """The VJP, when only these outputs have cotangents."""
        if given not in self._derivatives:
            derived = reverse.derived(self.formula, self.options._replace(given=given))
            self._derivatives[given] = Derivative(derived, self.request)
        return self._derivatives[given]


def inexact_outputs(formula: Formula) -> tuple[int, ...]:
    return tuple([n for n, p in enumerate(formula.outputs) if dtypes.is_inexact(p.torch_dtype)])


def _with_states_read(formula: Formula, options: Options) -> tuple[Formula, tuple[Key, ...]]:
    """The formula with an output for each field that its VJP reads, and all that the VJP reads."""
    while True:
        read = reverse.derived(formula, options._replace(given=inexact_outputs(formula))).keys
        if not (fields := [key.number for key in read if key.kind == "field"]):
            return formula, read
        if options.transform:
            formula = transforms.with_totals(formula, fields, options.has_offsets)
        else:
            formula = rewrites.with_state_outputs(formula, fields)
