"""The built-in functions by name, as calls that can be planned without any data."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from .. import dtypes
from ..calls.request import Operands, Request
from ..masks import StaticMask

_SCANS = {
    "cumsum": "sum",
    "cumprod": "prod",
    "cummax": "cummax",
    "cummin": "cummin",
    "logcumsumexp": "logsumexp",
    "linear_recurrence": "recurrence",
}
_REDUCTIONS = ("sum", "prod", "mean", "amax", "amin", "argmax", "argmin", "logsumexp")
NAMES = (*_SCANS, *_REDUCTIONS, "masked_sum")

# One length from each size class.
LENGTHS = (2**18, 2**22, 2**26, 2**28)
# The mask of the quick start.
EXAMPLE_MASK = StaticMask.from_lengths([8, 12, 10, 18], width=20)


def dtype_named(name: str | torch.dtype) -> torch.dtype:
    text = str(name).removeprefix("torch.")
    if text not in dtypes.BY_NAME:
        raise ValueError(f"unknown dtype {text!r}; choose from {', '.join(dtypes.BY_NAME)}")
    return dtypes.BY_NAME[text]


def call(
    name: str, dtype: torch.dtype, shape: Sequence[int], dim: int = 0
) -> tuple[Request, Operands]:
    """`gpuscan.<name>` of contiguous tensors, which are on the meta device."""
    if name not in NAMES:
        raise ValueError(f"unknown operation {name!r}; choose from {', '.join(NAMES)}")
    input = torch.empty(tuple(shape), dtype=dtype, device="meta")
    if name == "masked_sum" and input.shape == EXAMPLE_MASK.shape:
        return Request("sum", (dim,), True, static_mask=EXAMPLE_MASK.text), Operands((input,))
    if name == "masked_sum":
        return Request("sum", (dim,), True), Operands((input,), input.bool())
    inputs = (input, input) if name == "linear_recurrence" else (input,)
    return Request(_SCANS.get(name, name), (dim,), name not in _SCANS), Operands(inputs)
