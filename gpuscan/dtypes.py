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


BY_NAME = {name(dtype): dtype for dtype in CXX_NAMES}


def check(dtype: object, what: str) -> None:
    if dtype not in CXX_NAMES:
        raise TypeError(f"{what} cannot be {dtype}; convert to one of {', '.join(BY_NAME)}")


def widened(dtype: torch.dtype) -> torch.dtype:
    """The default dtype of the running state."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def integer_range(dtype: torch.dtype) -> tuple[int, int]:
    return (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def literal(text: str, dtype: torch.dtype, may_wrap: bool) -> str:
    """A Python number's text as C++. An infinity is the end of an integer type's range."""
    text = {"True": "1", "False": "0"}.get(text, text)
    try:
        number = float(text)
    except ValueError:
        return text  # already C++
    if dtype.is_floating_point:
        special = {"inf": "infinity()", "-inf": "-infinity()", "nan": "not_a_number()"}
        return special.get(repr(number), repr(number))
    lowest, highest = integer_range(dtype)
    if math.isinf(number):
        whole = highest if number > 0 else lowest
    elif number.is_integer():
        whole = int(text) if text.lstrip("-").isdigit() else int(number)
    else:
        raise ValueError(f"the identity {text} is not an {name(dtype)}; pass a floating dtype")
    if not (lowest <= whole <= highest or may_wrap):
        raise ValueError(
            f"the identity {text[:40]} is outside {name(dtype)}, which holds {lowest} to "
            f"{highest}; write math.inf or -math.inf for the ends of any dtype's range"
        )
    return f"{whole % 2**64}ull"
