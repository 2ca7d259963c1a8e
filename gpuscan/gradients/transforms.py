"""Lines a transform's tensors up with its derived operator, which is a transform too."""

from __future__ import annotations

from collections.abc import Sequence

from ..calls.request import replace
from ..operators import rewrites, transforms
from . import reductions
from .autograd_call import Derivative, ReverseCall
from .backward import Backward, Shape, Tensors
from .reverse import Key


def gradients(
    call: ReverseCall, derivative: Derivative, tensors: Tensors, shapes: Sequence[Shape]
) -> Tensors:
    back = Backward(call, dict(tensors), shapes)
    found = back.run(derivative, back.tensors, back.shape)
    of_totals = {key: found.pop(key) for key in list(found) if key.kind == "grad"}
    if of_totals:
        for key, gradient in _through_totals(call, of_totals, tensors, shapes).items():
            found[key] = found[key] + gradient
    return {key: back.at_own_positions(key, gradient) for key, gradient in found.items()}


def _through_totals(
    call: ReverseCall, cotangents: Tensors, tensors: Tensors, shapes: Sequence[Shape]
) -> Tensors:
    """The gradient of the reduction that gives the totals, for an operator that needs a scan."""
    formula, given = call.formula, tuple([key.number for key in cotangents])
    for n in transforms.totals_of(formula):  # they have cotangents of their own at higher orders
        field = Key("grad", formula.state("a").index(formula.results[n][0]))
        if Key("grad", n) in tensors:
            cotangents[field] = cotangents[field] + tensors[Key("grad", n)]
    states = rewrites.giving_states(formula)
    request = replace(
        call.request, operator=states.to_text(), transform=False, reduce=True, keepdim=True
    )
    options = call.options._replace(transform=False, reduce=True)
    reduction = ReverseCall(request, call.roles, call.run, formula=states, options=options)
    operands = {key: tensor for key, tensor in tensors.items() if key in call.places}
    derivative = reduction.derivative(given)
    return reductions.gradients(reduction, derivative, operands | cotangents, shapes)
