"""`cdf`: a reduction that finds each line's scale, and then a scan of the scaled weights."""

from __future__ import annotations

import torch
from torch import Tensor

from .. import dtypes
from ..calls.request import Operands, Request, Run, replace


def cdf(
    request: Request, operands: Operands, run: Run, *, dtype: torch.dtype | None = None
) -> Tensor:
    """`request` is that of the reduction, and `dtype` the result's."""
    scales, operator = run(request, operands), "cdf"
    if dtype is not None and dtype != operands.inputs[0].dtype:
        operator = f"cdf_as_{dtypes.name(dtype)}"
    scan = replace(request, operator=operator, reduce=False, keepdim=False)
    return run(scan, replace(operands, inputs=(*scales, *operands.inputs)))[0]
