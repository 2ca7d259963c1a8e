"""A call's mask as a tensor, for the code that is the same for a `StaticMask` and any other."""

from __future__ import annotations

import torch
from torch import Tensor

from .. import _torch, masks
from ..calls.request import Operands, Request, Run, replace


@_torch.constant_under_compile
def _shape(text: str) -> tuple[int, ...]:
    return masks.parse(text)[0]


def compiled_in(request: Request, device: torch.device, run: Run) -> Tensor | None:
    """The request's static mask, if any. A kernel writes it, as a copy from the host would sync."""
    if request.static_mask is None:
        return None
    ones = torch.ones((1, *_shape(request.static_mask)), dtype=torch.bool, device=device)
    of_kept_ones = Request("amax", (0,), reduce=True, static_mask=request.static_mask)
    return run(of_kept_ones, Operands((ones,)))[0]


def as_operand(request: Request, operands: Operands, run: Run) -> tuple[Request, Operands]:
    """The same call, with any mask among its operands."""
    if request.static_mask is None:
        return request, operands
    # A loop's last input may be a scalar on the CPU.
    shaped = [input for input in operands.inputs if input.ndim] or operands.inputs
    mask = compiled_in(request, shaped[-1].device, run)
    return replace(request, static_mask=None), replace(operands, mask=mask)
