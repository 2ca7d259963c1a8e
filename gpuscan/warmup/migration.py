"""Reads warm-up lists whose lines name kernels that a job no longer runs."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from typing import Any

import torch

from .. import gradients, operators
from ..calls.problem import formula_of
from ..calls.request import (
    DIFFERENTIABLE_ROLES,
    Operands,
    Request,
    Results,
    replace,
    roles_of,
    unflatten,
    with_roles,
)
from ..expressions.nodes import topological_order
from ..expressions.storage import nodes_in
from ..operators import formula, texts
from ..routing import carry
from .catalog import Recorder

Call = tuple[Request, Operands, Results]

_MAX_ITEMS_FOR_SUBSETS = 4


def template_in(line: dict[str, Any]) -> dict[str, Any] | None:
    """A list of version 1 holds a user's template inside the wrapping that it was built with."""
    if "source" not in line:
        return None
    source = line["source"]
    wrapping = r'#line 1 "template"\n(.*)\n#include "([^"]+)"\n(?:GPUSCAN_WRAP\(\w+\)\n)+'
    if match := re.fullmatch(wrapping, source["text"], re.DOTALL):
        headers = {name: text for name, text in source["headers"].items() if name != match[2]}
        return {**source, "text": match[1], "headers": headers}
    return dict(source)


def calls_for(version: int, call: Call) -> list[Call]:
    """The calls that a job now makes, for one that a list of this version recorded."""
    request, operands, outputs = call
    if version == 1:
        is_built_in = not operators.traits_of(request.operator).is_custom
        return [call, *(_calls_of_gradients(*call) if is_built_in else [])]
    if version > 2:
        return [call]
    stored = formula.from_text(request.operator) if texts.is_formula(request.operator) else None
    name = stored.name if stored else request.operator
    if stored and any(spec.indexing == "position" for spec in stored.inputs):
        return []  # the second half of an eager softmax
    if name == "softmax_total":  # it is a formula only if the job took its gradient
        softmax = Request("softmax", request.dims, static_mask=request.static_mask, transform=True)
        now = _calls_of_gradients(softmax, operands, ()) if stored else [(softmax, operands, ())]
        return [call, *now]
    if _is_outdated_var_mean(request.operator):
        by_name = replace(request, operator="var_mean")
        return [call, *_calls_of_gradients(by_name, operands, outputs)]
    # Gradients with offsets now mask the tail, and so are other formulas.
    is_forward = not name.startswith("softmax") and "_backward" not in name
    calls = [call] * (operands.offsets is not None and is_forward)
    scans = _scans_with_offsets(request, operands)
    return [call, *scans, *[now for old in calls + scans for now in _calls_of_gradients(*old)]]


def _flag_of_offsets(stored: formula.Formula) -> int | None:
    """The input by which gpuscan 0.1 marked offsets for a carry. Above 1, it meant bad offsets."""
    for node in topological_order(nodes_in(stored.results)):
        if node.op == "lt" and node.args[0].value == 1 and node.args[1].dtype == "uint8":
            return node.args[1].detail[0] if node.args[1].op == "x" else None
    return None


def _scans_with_offsets(request: Request, operands: Operands) -> list[Call]:
    """For a built-in that gpuscan 0.1 ran with a carry and offsets: all the calls it may have been.

    Its inputs were a mask and resets if it had them, that flag, one more if it returned a carry,
    what its segments began from, and the operator's own.
    """
    if not texts.is_formula(request.operator):
        return []
    stored = formula.from_text(request.operator)
    name = stored.name.removesuffix("_segmented")
    if name == stored.name or name not in texts.BUILT_IN:
        return []
    if (flag := _flag_of_offsets(stored)) is None:
        return []
    given, first_own = operands.inputs, -len(texts.trailing_dims(name)[0])
    restart = given[flag + 1 + request.return_carry : first_own]
    # Only where segments had a value to begin from can the line's have been `initial` too.
    carries = [operands.initial, None] if restart else [operands.initial or None]
    calls = Recorder()
    bounds = [  # a single segment has a kernel of its own
        torch.empty(segments + 1, dtype=dtype, device="meta")
        for segments in (1, 2)
        for dtype in (torch.int32, torch.int64)
    ]
    flags = itertools.combinations(("mask", "resets"), flag)
    for roles, start, offsets in itertools.product(flags, carries, bounds):
        original = Operands(
            inputs=given[first_own:],
            offsets=offsets,
            initial=operands.initial if start is None else (),
            **dict(zip(roles, given)),  # type: ignore[arg-type]
        )
        scan = replace(request, operator=name)
        carry.scan(scan, original, calls.run, carry=start, restart=restart)
    return [(*call, ()) for call in calls]


def _is_outdated_var_mean(operator: str) -> bool:
    """Whether it is gpuscan 0.1's `var_mean`, whose state had no plain sum.

    A list holds that as a formula, and not by name, only if the job took its gradient.
    """
    if not texts.is_formula(operator):
        return False
    stored = formula.from_text(operator)
    components = stored.inputs[0].components
    return stored.name == "var_mean" and len(stored.fields) == 2 + 2 * components


def _subsets(items: Sequence[Any]) -> list[tuple[Any, ...]]:
    """All but the empty one; or of many items, where those would be too many, only the whole."""
    sizes = range(1, len(items) + 1) if len(items) <= _MAX_ITEMS_FOR_SUBSETS else [len(items)]
    return [subset for size in sizes for subset in itertools.combinations(items, size)]


@torch.inference_mode(False)
@torch.enable_grad()
def _calls_of_gradients(request: Request, operands: Operands, outputs: Results) -> list[Call]:
    """The calls that a forward and a backward pass make, found by running them without data.

    A list does not say which gradients its job took, so the job is given all that it could have.
    """
    calls = Recorder()
    if outputs or formula_of(request, operands).has_cxx():
        return []
    given = with_roles(operands)
    floats = [
        n
        for n, (role, t) in enumerate(given)
        if role in DIFFERENTIABLE_ROLES and t.is_floating_point()
    ]
    for wanted in _subsets(floats):
        tensors = [t.detach().requires_grad_(n in wanted) for n, (_, t) in enumerate(given)]
        leaves = unflatten(roles_of(operands), tensors)
        call = gradients.prepare(request, leaves, calls.run)
        results = gradients.attacher(call, is_eager=False)(
            calls.run(call.forward_request, leaves), *tensors
        )
        for used in _subsets([result for result in results if result.requires_grad]):
            torch.autograd.backward(used, list(map(torch.empty_like, used)), retain_graph=True)
    return [(*call, ()) for call in calls]
