"""One backward pass: its tensors, and how it runs a derived operator on them."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..calls.arguments import mask_as_tensor
from ..calls.problem import leading_shape, surely
from ..calls.request import Operands, Request, changed, gathered, resolved_dims
from .call import Derivative, ReverseCall
from .reverse import Source

Tensors = dict[Source, Tensor]
Shape = tuple[int, ...]

OFFSETS = Source("offsets")


def states_again(call: ReverseCall, tensors: Tensors, request: Request) -> Tensors:
    """The results that the backward pass reads, made anew."""
    given = [(each.kind, t) for each, t in tensors.items() if each.kind in Operands._fields]
    results = call.run(changed(request, operator=call.only_states), gathered(*zip(*given)))
    return {Source("result", n): each for n, each in zip(call.states, results)}


def summed_to(gradient: Tensor, shape: Shape, call: ReverseCall) -> Tensor:
    """In tree order, so that it repeats."""
    if type(gradient) is Tensor and gradient.shape == shape:  # a traced one's sizes may be unknown
        return gradient
    extra, dims = gradient.ndim - len(shape), list[int]()
    for dim, (full, own) in enumerate(zip(gradient.shape, (1,) * extra + shape)):
        if surely(own == 1) and not surely(full == 1):
            dims.append(dim)
    if dims:
        request = Request("sum", tuple(dims), reduce=True, accumulate=call.float_accumulate)
        (gradient,) = call.run(request, Operands((gradient,)))
    return gradient.reshape(shape) if dims or extra else gradient


def with_length(shape: Shape, dim: int, length: int) -> Shape:
    return (*shape[:dim], length, *shape[dim + 1 :])


class Backward:
    """`tensors` has what was saved and the results' gradients; `shapes` are the operands'."""

    def __init__(self, call: ReverseCall, tensors: Tensors, shapes: Sequence[Shape]) -> None:
        self.call, self.tensors, self.offsets = call, tensors, tensors.get(OFFSETS)
        self.shape = leading_shape(shapes, call.formula.inputs) or (1,)
        self.dims = resolved_dims(call.request.dims, len(self.shape))
        self.dim, self.device = self.dims[-1], self.each("grad")[0][1].device
        if (text := call.request.static_mask) is not None:
            tensors[Source("mask")] = mask_as_tensor(text, self.device, call.run)

    def each(self, *kinds: str) -> list[tuple[Source, Tensor]]:
        return [pair for pair in self.tensors.items() if pair[0].kind in kinds]

    def run(self, derivative: Derivative, tensors: Tensors, shape: Shape | None) -> Tensors:
        """The last input is spread to `shape`, since those that are read may not give it."""
        formula, sources, targets = derivative.derived
        if not sources:
            zero, whole = torch.zeros((), device=self.device), shape or self.shape
            shapes = {"own": whole, "last": with_length(whole, self.dim, 1)}
            ports = zip(targets, formula.outputs)
            return {each: zero.expand(shapes[port.reach] + port.shape) for each, port in ports}
        *others, lead = [tensors[each] for each in sources]
        if derivative.is_copy:
            return {targets[0]: lead}
        if shape is not None:
            lead = lead.expand(shape + formula.inputs[-1].shape)
        operands = Operands((*others, lead), offsets=self.offsets)
        if derivative.reads_number:
            operands = operands._replace(if_empty=self.tensors.get(Source("if_empty")))
        return dict(zip(targets, self.call.run(derivative.request_along(self.dim), operands)))
