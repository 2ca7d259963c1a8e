"""The element types that kernels exist for."""

from __future__ import annotations

import math

import torch

CXX_NAMES = {
    torch.bool: "bool",
    torch.uint8: "uint8_t",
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


def literal(text: str, dtype: torch.dtype) -> str:
    """A Python number's text as C++. An infinity is the end of an integer type's range."""
    text = {"True": "1", "False": "0"}.get(text, text)
    try:
        number = float(text)
    except ValueError:
        return text  # already C++
    if dtype.is_floating_point:
        special = {"inf": "infinity()", "-inf": "-infinity()", "nan": "not_a_number()"}
        return special.get(repr(number), repr(number))
    if math.isinf(number) and dtype == torch.bool:
        return str(int(number > 0))
    if math.isinf(number):
        whole = torch.iinfo(dtype).max if number > 0 else torch.iinfo(dtype).min
    elif number.is_integer():
        whole = int(text) if text.lstrip("-").isdigit() else int(number)
    else:
        raise ValueError(f"the identity {text} is not an {name(dtype)}; pass a floating dtype")
    return f"{whole % 2**64}ull"
