"""The built-in functions by name, as calls that can be planned without any data."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from .. import dtypes
from ..calls.problem import describe
from ..calls.request import Operands, Request, Results
from ..masks import StaticMask
from ..operators.texts import BUILT_IN
from ..routing import cdf

Call = tuple[Request, Operands]

SCANS = {op.traits.scan_function: name for name, op in BUILT_IN.items() if op.traits.scan_function}
_REDUCTIONS = ("sum", "prod", "mean", "amax", "amin", "argmax", "argmin", "logsumexp")
_VARIANCES = ("var", "var_mean")
_TRANSFORMS = ("softmax", "log_softmax")
STATISTICS = (*_VARIANCES, *_TRANSFORMS, "cdf")
NAMES = (*SCANS, *_REDUCTIONS, "masked_sum", *STATISTICS)

# One length from each size class.
LENGTHS = (2**18, 2**22, 2**26, 2**28)
# The mask of the quick start.
EXAMPLE_MASK = StaticMask.from_lengths([8, 12, 10, 18], width=20)


def dtype_named(name: str | torch.dtype) -> torch.dtype:
    text = str(name).removeprefix("torch.")
    if text not in dtypes.BY_NAME:
        raise ValueError(f"unknown dtype {text!r}; choose from {', '.join(dtypes.BY_NAME)}")
    return dtypes.BY_NAME[text]


class Recorder(list[Call]):
    """Its `run` lists calls in place of making them."""

    def run(self, request: Request, operands: Operands) -> Results:
        self.append((request, operands))
        return describe(request, operands).meta_results()


def calls(name: str, dtype: torch.dtype, shape: Sequence[int], dim: int = 0) -> list[Call]:
    """All that `gpuscan.<name>` makes of contiguous tensors, which are on the meta device."""
    if name in (*_TRANSFORMS, "cdf") and not dtype.is_floating_point:
        raise ValueError(f"{name} has kernels only for floating dtypes; name one of those")
    if name != "cdf":
        return [call(name, dtype, shape, dim)]
    input, made = torch.empty(tuple(shape), dtype=dtype, device="meta"), Recorder()
    cdf.cdf(Request("cdf_total", (dim,), reduce=True, keepdim=True), Operands((input,)), made.run)
    return made


def call(name: str, dtype: torch.dtype, shape: Sequence[int], dim: int = 0) -> Call:
    """The last of `calls`."""
    if name == "cdf":
        return calls(name, dtype, shape, dim)[-1]
    if name not in NAMES:
        raise ValueError(f"unknown operation {name!r}; choose from {', '.join(NAMES)}")
    input = torch.empty(tuple(shape), dtype=dtype, device="meta")
    if name == "masked_sum" and input.shape == EXAMPLE_MASK.shape:
        return Request("sum", (dim,), reduce=True, static_mask=EXAMPLE_MASK.text), Operands(
            (input,)
        )
    if name == "masked_sum":
        return Request("sum", (dim,), reduce=True), Operands((input,), input.bool())
    if name in _TRANSFORMS:
        return Request(name, (dim,), transform=True), Operands((input,))
    if name in _VARIANCES:
        correction = torch.empty((), dtype=torch.float64, device="meta")
        return Request(name, (dim,), reduce=True), Operands((input,), scalars=(correction,))
    inputs = (input, input) if name == "linear_recurrence" else (input,)
    return Request(SCANS.get(name, name), (dim,), reduce=name not in SCANS), Operands(inputs)
