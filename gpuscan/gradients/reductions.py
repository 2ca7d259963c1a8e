"""Lines a reduction's tensors up with its derived operator, which has a result for each element."""

from __future__ import annotations

from collections.abc import Sequence

from ..calls import numbers, segments
from ..calls.request import changed
from .backward import Backward, Shape, Tensors, states_again
from .call import Derivative, ReverseCall
from .reverse import Source


def gradients(
    call: ReverseCall, derivative: Derivative, tensors: Tensors, shapes: Sequence[Shape]
) -> Tensors:
    back = Backward(call, tensors, shapes)
    if back.offsets is None:
        kept = [1 if dim in back.dims else size for dim, size in enumerate(back.shape)]
        for source, each in back.each("result", "grad"):
            tensors[source] = each.reshape((*kept, *call.trailing[source]))
    else:
        owners = segments.numbers(back.offsets, back.shape[back.dim])
        tensors[Source("segment")] = segments.along(owners, back.dim, len(back.shape))
    if call.scans_again:
        return _by_scans(back, derivative)
    # Where it reads no element, it works out one gradient for all of them.
    found = back.run(derivative, tensors, None if back.offsets is None else back.shape)
    return {s: each.expand(back.shape + call.trailing[s]) for s, each in found.items()}


def _by_scans(back: Backward, derivative: Derivative) -> Tensors:
    """Several reduced dims become one, which ends where the last of them did."""
    call, tensors, shape, dims = back.call, back.tensors, back.shape, back.dims
    together = tuple(range(dims[-1] + 1 - len(dims), dims[-1] + 1))
    if len(dims) > 1:
        for source, each in back.each("inputs", "mask", "grad"):
            if source.kind != "grad":
                each = numbers.moved(each, back.device).expand(
                    shape + call.trailing.get(source, ())
                )
            tensors[source] = each.movedim(dims, together).flatten(together[0], together[-1])
        lead = tensors[Source("inputs", call.lead)]
        back.shape, back.dim = tuple(lead.shape[: len(shape) + 1 - len(dims)]), together[0]
    if call.states:
        forward = changed(derivative.request_along(back.dim), reverse=call.request.reverse)
        tensors |= states_again(call, tensors, forward)
    found = back.run(derivative, tensors, back.shape)
    if len(dims) == 1:
        return found
    sizes = [shape[dim] for dim in dims]
    return {s: each.unflatten(back.dim, sizes).movedim(together, dims) for s, each in found.items()}
