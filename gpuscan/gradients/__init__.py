"""Backward formulas, written as scans: no division by an input, no sync, linear memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import operators
from ..call import Operands, Request, Results, Run
from . import reductions, scans
from .forward import Forward


def save(ctx: Any, request: Request, operands: Operands, results: Results) -> None:
    """Keeps only what the formula reads, so the rest can be freed or changed in place."""
    operator, inputs = request.operator, list(operands.inputs)
    reads_last_input = operator not in ("sum", "mean") and (
        request.reduce or operator != "recurrence"
    )
    if not reads_last_input:
        inputs[-1] = inputs[-1].new_empty(()).expand(inputs[-1].shape)
    reads_result = operator in ("amax", "amin", "cummax", "cummin", "recurrence")
    ctx.request, ctx.inputs, ctx.result_dtype = request, len(inputs), results[0].dtype
    kept = operands._replace(inputs=tuple(inputs)).flat()
    ctx.save_for_backward(results[-1] if reads_result else None, *kept)


def backward(ctx: Any, grad: Tensor, wanted: Sequence[bool], run: Run) -> tuple[Tensor | None, ...]:
    """The gradients of the inputs, then of `initial`."""
    result, *flat = ctx.saved_tensors
    operands = Operands.from_flat(flat, ctx.inputs)
    if not operators.is_built_in(ctx.request.operator):
        raise RuntimeError("a custom Operator has no gradient; .detach() its inputs")
    forward = Forward(ctx.request, operands, result, ctx.result_dtype, run)
    formulas = reductions if ctx.request.reduce else scans
    found = formulas.backward(forward, torch.atleast_1d(grad), wanted)
    return tuple(
        each.sum_to_size(tensor.shape).to(tensor.dtype) if is_wanted and each is not None else None
        for each, tensor, is_wanted in zip(found, (*operands.inputs, *operands.initial), wanted)
    )
