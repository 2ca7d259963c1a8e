"""Lists of version 1 name the calls of backward passes that no longer exist.

They do not say which gradients their job took, so it is given all that it could have.
"""

from __future__ import annotations

import itertools

import torch

from .. import gradients, operators
from ..calls.request import PLURAL_ROLES, Operands, Request, Results, gathered, labelled, roles_of
from .catalog import Recorder

Call = tuple[Request, Operands, Results]


@torch.inference_mode(False)
@torch.enable_grad()
def calls_of_gradients(request: Request, operands: Operands, outputs: Results) -> list[Call]:
    """The calls that a forward and a backward pass make, found by running them without data."""
    calls = Recorder()
    if outputs or operators.traits_of(request.operator).is_custom:
        return []
    given = labelled(operands)
    floats = [
        n for n, (role, t) in enumerate(given) if role in PLURAL_ROLES and t.is_floating_point()
    ]
    for count in range(1, len(floats) + 1):
        for wanted in itertools.combinations(floats, count):
            tensors = [t.detach().requires_grad_(n in wanted) for n, (_, t) in enumerate(given)]
            leaves = gathered(roles_of(operands), tensors)
            call = gradients.call_for(request, leaves, calls.run)
            result, *_ = gradients.attacher(call, False)(
                calls.run(call.forward_request, leaves), *tensors
            )
            if result.requires_grad:
                result.backward(torch.empty_like(result))
    return [(*each, ()) for each in calls]
