"""One backward pass: its tensors, and how it runs a derived operator on them."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..auxiliary import masks
from ..calls.problem import leading_shape
from ..calls.request import Operands, Request, replace, resolved_dims, unflatten
from ..calls.shapes import guard_or_false, with_length
from .autograd_call import AutogradCall, Derivative, ReverseCall
from .reverse import SHAPE, Key

Tensors = dict[Key, Tensor]
Shape = tuple[int, ...]

OFFSETS, ORDER, MASK = Key("offsets"), Key("order"), Key("mask")


def recomputed_states(call: ReverseCall, tensors: Tensors, request: Request) -> Tensors:
    """Runs the forward pass again, for the results that the backward pass reads."""
    given = [(key.kind, t) for key, t in tensors.items() if key.kind in Operands._fields]
    results = call.run(replace(request, operator=call.only_states), unflatten(*zip(*given)))
    return {Key("result", n): result for n, result in zip(call.states, results)}


def unread_input(like: Tensor) -> Tensor:
    """For the key `SHAPE`, to be expanded. Under vmap it is batched if `like` is."""
    return like.new_zeros((), dtype=torch.bool)


def summed_to(gradient: Tensor, shape: Shape, call: AutogradCall) -> Tensor:
    """Sums over the dims that were broadcast. It uses gpuscan's sum, so that the bits repeat."""
    if type(gradient) is Tensor and gradient.shape == shape:  # a traced one's sizes may be unknown
        return gradient
    extra, dims = gradient.ndim - len(shape), list[int]()
    for dim, (full, own) in enumerate(zip(gradient.shape, (1,) * extra + shape)):
        if guard_or_false(own == 1) and not guard_or_false(full == 1):
            dims.append(dim)
    if dims:
        request = Request("sum", tuple(dims), reduce=True, accumulate=call.float_accumulate)
        (gradient,) = call.run(request, Operands((gradient,)))
    return gradient.reshape(shape) if dims or extra else gradient


class Backward:
    """`tensors` has what was saved and the results' gradients; `shapes` are the operands'."""

    def __init__(self, call: ReverseCall, tensors: Tensors, shapes: Sequence[Shape]) -> None:
        self.call, self.tensors, self.offsets = call, tensors, tensors.get(OFFSETS)
        self.order = tensors.get(ORDER)
        self.shape = leading_shape(shapes, call.formula.inputs) or (1,)
        self.dims = resolved_dims(call.request.dims, len(self.shape))
        self.dim, self.device = self.dims[-1], self.of_kind("grad")[0][1].device
        if (mask := masks.compiled_in(call.request, self.device, call.run)) is not None:
            tensors[MASK] = mask

    def of_kind(self, *kinds: str) -> list[tuple[Key, Tensor]]:
        return [pair for pair in self.tensors.items() if pair[0].kind in kinds]

    def run(self, derivative: Derivative, tensors: Tensors, shape: Shape | None) -> Tensors:
        """The last input is expanded to `shape`, since those that are read may all be smaller."""
        formula, keys, targets, _ = derivative.derived
        if not keys:
            zero, whole = torch.zeros((), device=self.device), shape or self.shape
            shapes = {"own": whole, "last": with_length(whole, self.dim, 1)}
            specs = zip(targets, formula.outputs)
            return {key: zero.expand(shapes[spec.indexing] + spec.shape) for key, spec in specs}
        if SHAPE in keys:
            tensors = tensors | {SHAPE: unread_input(self.of_kind("grad")[0][1])}
        *others, last_input = [tensors[key] for key in keys]
        if derivative.is_copy:
            return {targets[0]: last_input}
        if shape is not None:
            last_input = last_input.expand(shape + formula.inputs[-1].shape)
        mask = tensors.get(MASK) if self.call.request.transform else None
        operands = Operands((*others, last_input), mask, offsets=self.offsets, order=self.order)
        if derivative.reads_scalars:
            operands = operands._replace(scalars=tuple([t for _, t in self.of_kind("scalars")]))
        return dict(zip(targets, self.call.run(derivative.request_along(self.dim), operands)))

    def at_own_positions(self, key: Key, gradient: Tensor) -> Tensor:
        """Moves each of an input's gradients to the position that its element was read from."""
        indexing, dim = self.call.formula.inputs[key.number].indexing, self.dim
        if indexing == "segment":
            operands = Operands((gradient,), offsets=self.offsets, order=self.order)
            return self.call.run(Request("sum", (dim,), reduce=True), operands)[0]
        if indexing == "own":
            return gradient
        # The entry that wraps round is zero, since nothing reads past the end of a line.
        shift = -1 if indexing == "lower" else 1
        if self.order is None:
            return gradient.roll(shift, dim)
        order = self.order.long()
        neighbours = torch.empty_like(order).index_copy(0, order, order.roll(shift))
        return gradient.index_select(dim, neighbours)
