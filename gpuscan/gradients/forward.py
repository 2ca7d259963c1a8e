"""A forward call as the backward formulas see it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import dtypes, masks
from ..calls.request import Operands, Request, Run, resolved_dims


def at_least_1d(tensor: Tensor) -> Tensor:
    """torch's own takes microseconds to do nothing."""
    return tensor if tensor.ndim else tensor.unsqueeze(0)


class Forward:
    """Its inputs are broadcast and at least 1-D, and its mask is a bool tensor or None."""

    def __init__(
        self,
        request: Request,
        operands: Operands,
        result: Tensor | None,
        result_dtype: torch.dtype,
        run: Run,
    ) -> None:
        self.request, self.operands, self._run = request, operands, run
        dtype = request.dtype
        inputs = [at_least_1d(each.to(dtype) if dtype else each) for each in operands.inputs]
        self.inputs = torch.broadcast_tensors(*inputs) if len(inputs) > 1 else inputs
        self.shape, self.device = self.inputs[0].shape, self.inputs[0].device
        self.dims = resolved_dims(request.dims, len(self.shape))
        self.result = None if result is None else at_least_1d(result)
        self.wide = dtypes.widened(result_dtype)
        self.mask = None if operands.mask is None else operands.mask.bool()
        if request.static_mask is not None:
            # Made by a kernel, since a copy from the host would sync.
            shape = masks.parse(request.static_mask)[0]
            ones = torch.ones((1, *shape), dtype=torch.bool, device=self.device)
            as_tensor = Request("amax", (0,), True, static_mask=request.static_mask)
            self.mask = run(as_tensor, Operands((ones,)))[0]

    def run(self, operator: str, operands: Operands, **options: Any) -> Tensor:
        """Another call along the same dims. Returns its last result."""
        options.setdefault("accumulate", self.request.accumulate)
        return self._run(Request(operator, options.pop("dims", self.dims), **options), operands)[-1]

    def kept(self, tensor: Tensor, otherwise: float = 0) -> Tensor:
        return tensor if self.mask is None else torch.where(self.mask, tensor, otherwise)


def softmax_weight(term: Tensor, total: Tensor) -> Tensor:
    """exp(term - total), and 0 where both are -inf."""
    return (term - total.masked_fill(total == -torch.inf, 0)).exp()
