"""The element types that kernels exist for."""

from __future__ import annotations

import math

import torch

CXX_NAMES = {
    torch.bool: "bool",
    torch.uint8: "uint8_t",
    torch.uint16: "uint16_t",
    torch.uint32: "uint32_t",
    torch.uint64: "uint64_t",
    torch.int8: "int8_t",
    torch.int16: "int16_t",
    torch.int32: "int32_t",
    torch.int64: "int64_t",
    torch.float16: "Half",
    torch.bfloat16: "BFloat16",
    torch.float32: "float",
    torch.float64: "double",
}


def name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


_PARTS = {torch.complex64: torch.float32, torch.complex128: torch.float64}
ALL = (*CXX_NAMES, *_PARTS)
FLOATING = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
BY_NAME = {name(dtype): dtype for dtype in ALL}


def check(dtype: object, what: str) -> None:
    if dtype not in ALL:
        raise TypeError(f"{what} cannot be {dtype}; convert to one of {', '.join(BY_NAME)}")


def widened(dtype: torch.dtype) -> torch.dtype:
    """The default dtype of the running state."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def integer_range(dtype: torch.dtype) -> tuple[int, int]:
    return (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def invalid_value(dtype: torch.dtype) -> float:
    """What a kernel writes where it would raise if it could: NaN, or an integer's top bit alone."""
    if is_inexact(dtype):
        return math.nan
    lowest, highest = integer_range(dtype)
    return lowest or highest // 2 + 1


def real(dtype: torch.dtype) -> torch.dtype:
    """Of a complex number's parts; any other dtype is its own."""
    return _PARTS.get(dtype, dtype)


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def number_in(text: str) -> float:
    """The number whose `str` this is."""
    if text in ("True", "False"):
        return text == "True"
    return int(text) if text.lstrip("-").isdigit() else float(text)


def identity(value: float, dtype: torch.dtype, may_wrap: bool) -> float:
    """An operator's identity in `dtype`. An infinity is the end of an integer type's range."""
    if dtype.is_floating_point:
        return value
    lowest, highest = integer_range(dtype)
    if isinstance(value, float) and math.isinf(value):
        return highest if value > 0 else lowest
    if isinstance(value, float) and not value.is_integer():
        raise ValueError(f"the identity {value} is not an {name(dtype)}; pass a floating dtype")
    if not (lowest <= value <= highest or may_wrap):
        raise ValueError(
            f"the identity {str(value)[:40]} is outside {name(dtype)}, which holds {lowest} to "
            f"{highest}; write math.inf or -math.inf for the ends of any dtype's range"
        )
    return (
        bool(value)
        if dtype == torch.bool
        else (int(value) - lowest) % (highest - lowest + 1) + lowest
    )
