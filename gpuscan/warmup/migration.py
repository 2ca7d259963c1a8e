"""Reads warm-up lists of version 1."""

from __future__ import annotations

import itertools
import re
from typing import Any

import torch

from .. import gradients, operators
from ..calls.request import PLURAL_ROLES, Operands, Request, Results, gathered, labelled, roles_of
from .catalog import Recorder

Call = tuple[Request, Operands, Results]


def template_in(line: dict[str, Any]) -> dict[str, Any] | None:
    """Such a list holds a user's template inside the wrapping that it was built with."""
    if "source" not in line:
        return None
    source = line["source"]
    wrapping = r'#line 1 "template"\n(.*)\n#include "([^"]+)"\n(?:GPUSCAN_WRAP\(\w+\)\n)+'
    if match := re.fullmatch(wrapping, source["text"], re.DOTALL):
        headers = {name: text for name, text in source["headers"].items() if name != match[2]}
        return {**source, "text": match[1], "headers": headers}
    return dict(source)


@torch.inference_mode(False)
@torch.enable_grad()
def calls_of_gradients(request: Request, operands: Operands, outputs: Results) -> list[Call]:
    """The calls that a forward and a backward pass make, found by running them without data.

    The backward calls that such a list names no longer exist. It does not say which gradients its
    job took, so the job is given all that it could have.
    """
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
