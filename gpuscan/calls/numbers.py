"""Numbers among a call's operands. Each becomes a 0-d tensor, which a kernel takes by value."""

from __future__ import annotations

import numbers
from typing import Any

import torch
from torch import Tensor

from .. import dtypes, operators
from ..context import is_plain
from ..operators import texts
from .request import Operands, mapped

_INT64_RANGE = dtypes.integer_range(torch.int64)


def is_on_host(tensor: Tensor) -> bool:
    """Whether it is a number that may go with tensors on any device, as in torch."""
    return tensor.ndim == 0 and tensor.is_cpu


def on_one_device(operands: Operands) -> Operands:
    """For code that hands operands to torch."""
    device = operands.inputs[-1].device
    return mapped(operands, lambda role, tensor: moved(tensor, device))


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """Unlike a copy, a product reads the number at once."""
    if device.type == "cpu" or not is_on_host(tensor):
        return tensor
    return torch.ones((), dtype=tensor.dtype, device=device) * tensor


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


def initial(
    value: Any,
    operator: str,
    inputs: tuple[Tensor, ...],
    dtype: torch.dtype | None,
    accumulate: torch.dtype | None,
) -> tuple[Tensor, ...]:
    if value is None:
        return ()
    values = value if isinstance(value, (tuple, list)) else (value,)
    trailing, found = texts.trailing_dims(operator)[1], []
    for part, each in enumerate(values):
        if isinstance(each, numbers.Integral):
            holder = dtype or inputs[-1].dtype
            if operators.traits_of(operator).is_custom:
                holder = accumulate or _part_dtype(operator, part, inputs)
            each = _of_integer(int(each), operator, part, inputs[-1], holder)
        elif not isinstance(each, Tensor):
            exact = torch.float64 if isinstance(each, numbers.Real) else torch.complex128
            each = _tensor(each, "initial", inputs[-1], exact)
        if each.ndim == 0 and part < len(trailing) and trailing[part]:
            each = moved(each, inputs[-1].device).expand(trailing[part])
        found.append(each)
    return tuple(found)


def _part_dtype(operator: str, part: int, inputs: tuple[Tensor, ...]) -> torch.dtype:
    for each in inputs:
        dtypes.check(each.dtype, "input")
    names = tuple([dtypes.name(each.dtype) for each in inputs])
    return dtypes.BY_NAME[texts.part_dtype(operator, part, names)]


def _of_integer(value: int, operator: str, part: int, like: Tensor, holder: torch.dtype) -> Tensor:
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


def if_empty(value: Any, like: Tensor) -> Tensor | None:
    return None if value is None else _tensor(float(value), "empty", like, torch.float64)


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
