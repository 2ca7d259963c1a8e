"""Lines a scan's tensors up with its derived operator, and that one's results with the inputs."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from ..calls.request import Operands, Request
from ..operators import rewrites
from . import reverse
from .backward import OFFSETS, Backward, Shape, Tensors, summed_to, with_length
from .call import Derivative, ReverseCall
from .reverse import Source


def gradients(
    call: ReverseCall, derivative: Derivative, tensors: Tensors, shapes: Sequence[Shape]
) -> Tensors:
    _, sources, targets = derivative.derived
    if call.is_simple and sources and len(shapes[call.lead]) > len(call.formula.inputs[-1].shape):
        operands = Operands(
            tuple([tensors[each] for each in sources]), offsets=tensors.get(OFFSETS)
        )
        return dict(zip(targets, call.run(derivative.request, operands)))

    back = Backward(call, tensors, shapes)
    for source, each in back.each("result", "grad", "initial"):
        missing = len(back.shape) + len(call.trailing[source]) - each.ndim
        if source.kind != "initial":
            tensors[source] = each[(None,) * missing] if missing else each
        elif each.ndim:
            tensors[source] = each[(None,) * (missing - 1)].unsqueeze(back.dim)
    at_front = _split_off_front(back) if call.request.include_initial else {}
    found = back.run(derivative, tensors, back.shape)
    for source, each in found.items():
        if source.kind == "inputs":
            found[source] = _at_own_positions(back, each, call.formula.inputs[source.number].reach)
        else:
            each = each + at_front[source] if source in at_front else each
            lines = with_length(each.shape, back.dim, 1)
            found[source] = summed_to(each, lines, call).squeeze(back.dim)
    return found


def _split_off_front(back: Backward) -> Tensors:
    """Of n + 1 results, the first n are the states before each element, and the last n the usual
    results. Returns what the very first sends to the initial values."""
    call, dim = back.call, back.dim
    length, is_reversed = back.shape[dim], call.request.reverse
    front = {Source("inputs", source.number): each for source, each in back.each("initial")}
    for source, each in back.each("result", "grad"):
        if source.kind == "grad":
            front[source] = each.narrow(dim, length if is_reversed else 0, 1)
        back.tensors[source] = each.narrow(dim, int((source.kind == "grad") != is_reversed), length)
    wanted = [Source("inputs", s.number) for s in call.setting.wanted if s.kind == "initial"]
    if not wanted:
        return {}
    given = tuple([source.number for source, _ in back.each("grad")])
    derived = reverse.derived(
        rewrites.of_front(call.formula), reverse.Setting(tuple(wanted), given)
    )
    found = back.run(Derivative(derived, call.request), front, with_length(back.shape, dim, 1))
    return {Source("initial", source.number): each for source, each in found.items()}


def _at_own_positions(back: Backward, gradient: Tensor, reach: str) -> Tensor:
    """A derived operator's inputs may be read from other positions."""
    if reach == "segment":
        operands = Operands((gradient,), offsets=back.offsets)
        return back.call.run(Request("sum", (back.dim,), reduce=True), operands)[0]
    # What goes round is zero: nothing reads past the end of a line.
    return gradient if reach == "own" else gradient.roll(-1 if reach == "lower" else 1, back.dim)
