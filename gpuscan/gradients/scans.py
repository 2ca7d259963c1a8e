"""Lines a scan's tensors up with its derived operator, and that one's results with the inputs."""

from __future__ import annotations

from collections.abc import Sequence

from ..calls.request import Operands
from ..calls.shapes import with_length
from ..operators import rewrites
from . import reverse
from .autograd_call import Derivative, ReverseCall
from .backward import OFFSETS, ORDER, Backward, Shape, Tensors, summed_to
from .reverse import Key


def gradients(
    call: ReverseCall, derivative: Derivative, tensors: Tensors, shapes: Sequence[Shape]
) -> Tensors:
    keys, targets = derivative.derived.keys, derivative.derived.targets
    if (
        call.is_simple
        and keys
        and len(shapes[call.last_input]) > len(call.formula.inputs[-1].shape)
    ):
        inputs = tuple([tensors[key] for key in keys])
        operands = Operands(inputs, offsets=tensors.get(OFFSETS), order=tensors.get(ORDER))
        return dict(zip(targets, call.run(derivative.request, operands)))

    back = Backward(call, tensors, shapes)
    for key, tensor in back.of_kind("result", "grad", "initial"):
        missing = len(back.shape) + len(call.trailing[key]) - tensor.ndim
        if key.kind != "initial":
            tensors[key] = tensor[(None,) * missing] if missing else tensor
        elif tensor.ndim:
            tensors[key] = tensor[(None,) * (missing - 1)].unsqueeze(back.dim)
    of_first_result = _split_off_first_result(back) if call.request.include_initial else {}
    found = back.run(derivative, tensors, back.shape)
    for key, gradient in found.items():
        if key.kind == "inputs":
            found[key] = back.at_own_positions(key, gradient)
        else:
            gradient = gradient + of_first_result[key] if key in of_first_result else gradient
            lines = with_length(gradient.shape, back.dim, 1)
            found[key] = summed_to(gradient, lines, call).squeeze(back.dim)
    return found


def _split_off_first_result(back: Backward) -> Tensors:
    """For `include_initial`. Returns what the very first result sends to the initial values.

    Of the n + 1 results, the first n are the states before each element. The cotangents of the last
    n are those of a plain scan.
    """
    call, dim = back.call, back.dim
    length, is_reversed = back.shape[dim], call.request.reverse
    start = {Key("inputs", key.number): tensor for key, tensor in back.of_kind("initial")}
    for key, tensor in back.of_kind("result", "grad"):
        if key.kind == "grad":
            start[key] = tensor.narrow(dim, length if is_reversed else 0, 1)
        back.tensors[key] = tensor.narrow(dim, int((key.kind == "grad") != is_reversed), length)
    wanted = [Key("inputs", s.number) for s in call.options.wanted if s.kind == "initial"]
    if not wanted:
        return {}
    given = tuple([key.number for key, _ in back.of_kind("grad")])
    derived = reverse.derived(
        rewrites.of_initial_values(call.formula), reverse.Options(tuple(wanted), given)
    )
    found = back.run(Derivative(derived, call.request), start, with_length(back.shape, dim, 1))
    return {Key("initial", key.number): gradient for key, gradient in found.items()}
