"""`torch.ops.gpuscan.run`: every call as one operator, for torch.compile, vmap and subclasses."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import backends, gradients
from .call import Operands, Request, Results, changed, resolved_dims
from .problem import describe

# The fields of Operands, then those of Request.
_SCHEMA = (
    "(Tensor[] inputs, Tensor? mask, Tensor? resets, Tensor? offsets, Tensor[] initial, "
    "str operator, int[] dims, bool reduce, bool keepdim, bool exclusive, bool reverse, "
    "bool include_initial, ScalarType? dtype, ScalarType? accumulate, str? static_mask, "
    "str? strategy, int? block_size, int? warps, str empty) -> Tensor[]"
)


def arguments(request: Request, operands: Operands) -> tuple[Any, ...]:
    inputs, mask, resets, offsets, initial = operands
    return (list(inputs), mask, resets, offsets, list(initial), *request)


def _call(*arguments: Any) -> tuple[Request, Operands]:
    inputs, mask, resets, offsets, initial, operator, dims, *options = arguments
    operands = Operands(tuple(inputs), mask, resets, offsets, tuple(initial))
    return Request(operator, tuple(dims), *options), operands


def run(request: Request, operands: Operands) -> Results:
    return tuple(torch.ops.gpuscan.run(*arguments(request, operands)))


def _execute(*arguments: Any) -> list[Tensor]:
    request, operands = _call(*arguments)
    # Compiled code may be recording a CUDA graph's memory pool, so no scratch is kept.
    return list(backends.plan_for(request, operands)(operands, eager=False))


def _fake(*arguments: Any) -> list[Tensor]:
    request, operands = _call(*arguments)
    problem, like = describe(request, operands), operands.inputs[-1]
    return [like.new_empty(problem.result_shape, dtype=dtype) for dtype in problem.result_dtypes]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    gradients.save(ctx, *_call(*inputs), tuple(output))


def _backward(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    inputs, _, _, _, initial, *options = ctx.needs_input_grad
    found = list(gradients.backward(ctx, grads[0], (*inputs, *initial), run))
    unused: list[Any] = [[] if each == [] else None for each in options]
    return (found[: len(inputs)], None, None, None, found[len(inputs) :], *unused)


def _vmap(info: Any, in_dims: tuple[Any, ...], *arguments: Any) -> tuple[list[Tensor], list[int]]:
    """The mapped dim becomes one more batch dim, in front."""
    request, operands = _call(*arguments)
    inputs, mask, resets, offsets, initial = in_dims[:5]
    count = len(operands.inputs)
    mapped = (offsets, mask, resets, *(inputs or [None] * count))
    pairs = list(zip(operands.flat(), (*mapped, *(initial or [None] * len(operands.initial)))))

    def member(n: int) -> Operands:
        return Operands.from_flat([t if d is None else t.select(d, n) for t, d in pairs], count)  # type: ignore[union-attr]

    if offsets is not None:  # one kernel call shares its offsets among all lines
        each = [run(request, member(n)) for n in range(info.batch_size)]
        return [torch.stack(parts) for parts in zip(*each)], [0] * len(each[0])

    def blank(tensor: Tensor | None, dim: int | None) -> Tensor | None:
        if tensor is None:
            return None
        shape = [size for n, size in enumerate(tensor.shape) if n != dim]
        return torch.empty(shape, dtype=tensor.dtype, device="meta")

    problem = describe(request, Operands.from_flat([blank(*pair) for pair in pairs], count))
    rank = len(problem.shape)

    def in_front(place: int, tensor: Tensor | None, dim: int | None) -> Tensor | None:
        if tensor is None:
            return None
        if dim is not None:
            tensor = tensor.movedim(dim, 0)
            own_rank = rank - len(problem.dims) if place >= 3 + count else rank
            tensor = tensor[(slice(None), *[None] * (own_rank + 1 - tensor.ndim))]
        is_lead = place == 2 + count
        return tensor.expand(info.batch_size, *problem.shape) if is_lead else tensor

    batched = [in_front(place, *pair) for place, pair in enumerate(pairs)]
    dims = tuple(dim + 1 for dim in resolved_dims(request.dims, rank))
    results = run(changed(request, dims=dims), Operands.from_flat(batched, count))
    shape = (info.batch_size, *problem.result_shape)
    typed = [each.reshape(shape).to(dtype) for each, dtype in zip(results, problem.result_dtypes)]
    return typed, [0] * len(typed)


_operator = torch.library.custom_op("gpuscan::run", _execute, mutates_args=(), schema=_SCHEMA)
_operator.register_fake(_fake)
_operator.register_autograd(_backward, setup_context=_setup_context)
_operator.register_vmap(_vmap)
