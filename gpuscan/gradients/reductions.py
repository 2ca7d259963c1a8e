"""Lines a reduction's tensors up with its derived operator, which has a result for each element."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..auxiliary import scalars
from ..calls.request import replace
from .autograd_call import Derivative, ReverseCall
from .backward import Backward, Shape, Tensors, recomputed_states


def gradients(
    call: ReverseCall, derivative: Derivative, tensors: Tensors, shapes: Sequence[Shape]
) -> Tensors:
    back = Backward(call, tensors, shapes)
    if back.offsets is None:
        kept = [1 if dim in back.dims else size for dim, size in enumerate(back.shape)]
        for key, tensor in back.of_kind("result", "grad"):
            tensors[key] = tensor.reshape((*kept, *call.trailing[key]))
    if call.rescans or derivative.reads_position:
        return _along_one_dim(back, derivative)
    # Where it reads no element, it works out one gradient for all of them.
    found = back.run(derivative, tensors, None if back.offsets is None else back.shape)
    return {s: gradient.expand(back.shape + call.trailing[s]) for s, gradient in found.items()}


def _along_one_dim(back: Backward, derivative: Derivative) -> Tensors:
    """Several reduced dims are flattened into one, and the gradient is unflattened again."""
    call, tensors, shape, dims = back.call, back.tensors, back.shape, back.dims
    together = tuple(range(dims[-1] + 1 - len(dims), dims[-1] + 1))
    sizes = [shape[dim] for dim in dims]
    if len(dims) > 1:
        for key, tensor in back.of_kind("inputs", "mask", "result", "grad"):
            if key.kind in ("inputs", "mask"):
                tensor = scalars.to_device(tensor, back.device).expand(
                    shape + call.trailing.get(key, ())
                )
            tensors[key] = tensor.movedim(dims, together).flatten(together[0], together[-1])
        others, back.dim = [n for dim, n in enumerate(shape) if dim not in dims], together[0]
        back.shape = (*others[: back.dim], math.prod(sizes), *others[back.dim :])
    if call.rescans and call.states:
        forward = replace(derivative.request_along(back.dim), reverse=call.request.reverse)
        tensors |= recomputed_states(call, tensors, forward)
    found = back.run(derivative, tensors, back.shape)
    if len(dims) == 1:
        return found
    return {
        s: gradient.unflatten(back.dim, sizes).movedim(together, dims)
        for s, gradient in found.items()
    }
