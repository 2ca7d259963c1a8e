"""Python numbers among a call's arguments. Each becomes a 0-d tensor, passed by value."""

from __future__ import annotations

import numbers
from typing import Any

import torch
from torch import Tensor

from .. import dtypes, operators
from ..auxiliary.scalars import to_device
from ..calls.request import Request
from ..context import is_plain
from ..operators import texts

_INT64_RANGE = dtypes.integer_range(torch.int64)


def _tensor(value: Any, name: str, like: Tensor, dtype: torch.dtype) -> Tensor:
    if not isinstance(value, numbers.Complex):
        raise TypeError(f"{name} must be a number or a tensor, not {type(value).__name__}")
    if isinstance(value, numbers.Integral) and not _fits(value, _INT64_RANGE):
        limits = None if dtypes.is_inexact(dtype) else dtypes.integer_range(dtype)
        if not _fits(value, limits or (-(2**1023), 2**1023)):
            raise ValueError(f"{name} is too large for {dtypes.name(dtype)}; pass a smaller number")
        value = value if limits else float(value)
    # A traced program fills it on the GPU, since CUDA graphs take nothing from the host.
    device = "cpu" if is_plain([like]) else like.device
    return torch.full((), value, dtype=dtype, device=device)


def _fits(value: Any, limits: tuple[int, int]) -> bool:
    return limits[0] <= value <= limits[1]


def _initial_integer(value: int, operator: str, part: int, dtype: torch.dtype) -> int:
    """An `initial` outside the range of `dtype` must not wrap round and then win a comparison."""
    lowest, highest = dtypes.integer_range(dtype)
    if lowest <= value <= highest or operators.wraps(operator, part):
        return value
    loses = operators.traits_of(operator).always_loses
    if loses == ("low" if value < lowest else "high"):
        return lowest if value < lowest else highest
    raise ValueError(
        f"initial is outside {dtypes.name(dtype)}, which holds {lowest} to {highest}; "
        "choose a number in that range, or convert the input to a wider dtype"
    )


def initial(value: Any, request: Request, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """A tensor for each part of `initial=` or `carry=`."""
    operator = request.operator
    if value is None:
        return ()
    values = value if isinstance(value, (tuple, list)) else (value,)
    trailing, found = texts.trailing_dims(operator)[1], []
    if len(values) not in (0, len(trailing)):
        raise ValueError(f"initial or carry needs {len(trailing)} values, not {len(values)}")
    for part, start in enumerate(values):
        if isinstance(start, numbers.Integral):
            holder = request.dtype or inputs[-1].dtype
            if operators.traits_of(operator).is_custom:
                holder = request.accumulate or _part_dtype(operator, part, inputs)
            start = _of_integer(int(start), operator, part, like=inputs[-1], holder=holder)
        elif not isinstance(start, Tensor):
            exact = torch.float64 if isinstance(start, numbers.Real) else torch.complex128
            start = _tensor(start, "initial", inputs[-1], exact)
        if start.ndim == 0 and trailing[part]:
            start = to_device(start, inputs[-1].device).expand(trailing[part])
        found.append(start)
    return tuple(found)


def _part_dtype(operator: str, part: int, inputs: tuple[Tensor, ...]) -> torch.dtype:
    for input in inputs:
        dtypes.check(input.dtype, "input")
    names = tuple([dtypes.name(input.dtype) for input in inputs])
    return dtypes.BY_NAME[texts.part_dtype(operator, part, names)]


def _of_integer(
    value: int, operator: str, part: int, *, like: Tensor, holder: torch.dtype
) -> Tensor:
    dtypes.check(holder, "the scan's dtype")
    if dtypes.is_inexact(holder):
        exact = torch.int64 if _fits(value, _INT64_RANGE) else torch.float64
    else:
        value = _initial_integer(value, operator, part, holder)
        exact = holder if holder == torch.uint64 and value > 0 else torch.int64
    return _tensor(value, "initial", like, exact)


def multiplier(a: Any, b: Tensor, accumulate: torch.dtype | None) -> Tensor:
    """A number keeps the precision of the running state, even beside a 16-bit `b`."""
    if isinstance(a, Tensor):
        return a
    if dtypes.is_inexact(b.dtype):
        dtype = dtypes.real((accumulate or dtypes.widened(b.dtype)) if b.ndim else b.dtype)
    else:
        dtype = torch.int64 if isinstance(a, numbers.Integral) else torch.get_default_dtype()
    if isinstance(a, numbers.Complex) and not isinstance(a, numbers.Real):
        dtype = torch.complex128 if dtype == torch.float64 else torch.complex64
    return _tensor(a, "a", b, dtype)


def scalars(values: tuple[Any, ...], like: Tensor) -> tuple[Tensor, ...]:
    return tuple([_tensor(float(value), "a scalar", like, torch.float64) for value in values])


def check_empty_fits(value: Any, dtype: torch.dtype) -> None:
    """A kernel takes it as a float64."""
    if not isinstance(value, numbers.Real):
        raise TypeError(f"empty must be a number, not {type(value).__name__}")
    if dtype in dtypes.ALL and not dtypes.is_inexact(dtype):
        lowest, highest = dtypes.integer_range(dtype)
        if not (lowest <= value <= highest and int(float(value)) == value):  # type: ignore[operator]
            raise ValueError(
                f"empty={value} is not both a {dtypes.name(dtype)} and a float64; pass a whole "
                f"number from {max(lowest, -(2**53))} to {min(highest, 2**53)}"
            )
