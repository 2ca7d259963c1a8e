"""An exported function's parameters, as `include/own/arguments.h` gives them, and their checks."""

from __future__ import annotations

import ctypes
import numbers
import operator
from collections.abc import Iterator
from ctypes import POINTER, Structure, c_char_p, c_double, c_long, c_void_p
from typing import Any

import torch

from ...context import records_gradients
from ...memory import check_is_allocated

UNSUPPORTED, NOTHING, NUMBER, POINTER_TO, TENSOR, STREAM = range(6)
_DTYPES = {0: "int{}", 1: "uint{}", 2: "float{}", 3: "void", 4: "bfloat{}", 5: "complex{}"}
_DTYPES |= {6: "bool", 10: "float8_e4m3fn", 12: "float8_e5m2"}
USE_AS_OP = "make it an operator with .as_op(), and call that"


class Argument(Structure):
    _fields_ = (
        ("address", c_void_p),
        ("shape", POINTER(c_long)),
        ("strides", POINTER(c_long)),
        ("whole", c_long),
        ("real", c_double),
        ("imaginary", c_double),
    )


class Parameter(Structure):
    _fields_ = tuple(
        (name, c_long)
        for name in ("form", "code", "bits", "lanes", "alignment", "rank", "is_written")
    )

    @property
    def dtype(self) -> str:
        return _DTYPES[self.code].format(self.bits)

    @property
    def family(self) -> str:
        return _DTYPES[self.code].format("")

    def __str__(self) -> str:
        element = "const " * (not self.is_written) + self.dtype
        return {
            NOTHING: "void",
            NUMBER: self.dtype,
            POINTER_TO: f"{element}{f'x{self.lanes}' * (self.lanes > 1)}*",
            TENSOR: f"Tensor<{element}, {self.rank}>",
        }.get(self.form, "?")

    def pack(self, value: Any, device: torch.device, what: str) -> Argument:
        if self.form == NUMBER:
            return self._number(value, what)
        if value is None:
            return Argument()
        self._check_kind(value, device, what)
        self._check_memory(value, what)
        longs = c_long * value.ndim
        return Argument(value.data_ptr(), longs(*value.shape), longs(*value.stride()))

    def unpack(self, result: Argument) -> Any:
        if self.form == NOTHING:
            return None
        return {
            "float": result.real,
            "complex": complex(result.real, result.imaginary),
            "bool": bool(result.whole),
            "uint": result.whole % 2**64,
            "int": result.whole,
        }[self.family]

    def _number(self, value: Any, what: str) -> Argument:
        kinds = {"float": numbers.Real, "complex": numbers.Complex}
        kind: Any = kinds.get(self.family, numbers.Integral)
        if not isinstance(value, kind):
            found = type(value).__name__
            raise TypeError(f"{what} must be a number of type {self.dtype}, not {found}")
        if kind is not numbers.Integral:
            return Argument(real=complex(value).real, imaginary=complex(value).imag)
        whole = operator.index(value)
        if self.dtype == "bool":
            return Argument(whole=bool(whole))
        limits = torch.iinfo(getattr(torch, self.dtype))
        if not limits.min <= whole <= limits.max:
            raise OverflowError(f"{what} is {value}, which does not fit in {self.dtype}")
        return Argument(whole=whole)

    def _check_kind(self, value: Any, device: torch.device, what: str) -> None:
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"{what} must be a tensor or None, not {type(value).__name__}")
        # float2 and double2 are also CUDA's complex numbers.
        found = value.dtype.to_real() if self.lanes > 1 else value.dtype
        if self.dtype != "void" and found != getattr(torch, self.dtype):
            raise TypeError(
                f"{what} must be {self.dtype}, not {value.dtype}; convert it with .to()"
            )
        if value.device != device:
            raise ValueError(f"{what} is on {value.device}; move it to {device}")
        if value.layout != torch.strided or value.is_nested:
            raise ValueError(f"{what} must be contiguous and dense; see .to_dense() or .values()")
        if self.form == TENSOR and value.ndim != self.rank:
            raise ValueError(
                f"{what} must have {self.rank} dims, not shape {tuple(value.shape)}; reshape it"
            )

    def _check_memory(self, value: torch.Tensor, what: str) -> None:
        if not _has_memory(value):
            raise RuntimeError(f"{what} is being traced or transformed by torch; {USE_AS_OP}")
        check_is_allocated(value, what)
        if self.form == POINTER_TO and not value.is_contiguous():
            raise ValueError(f"{what} must be contiguous; call .contiguous()")
        repeats = (size > 1 and not stride for size, stride in zip(value.shape, value.stride()))
        if self.is_written and value.numel() and any(repeats):
            raise ValueError(f"{what} is written to, and repeats elements; call .contiguous()")
        if value.is_neg() or value.is_conj() or (value.numel() and not value.data_ptr()):
            raise ValueError(f"{what} is a lazy view whose memory is not its value; call .clone()")
        if value.data_ptr() % self.alignment:
            raise ValueError(f"{what} must be aligned to {self.alignment} bytes; call .clone()")
        if value.requires_grad and records_gradients():
            raise RuntimeError(
                f"{what} needs a gradient, which a raw kernel has not; .detach() it, or {USE_AS_OP}"
            )


def _has_memory(tensor: torch.Tensor) -> bool:
    try:
        return tensor.untyped_storage().device.type != "meta"
    except RuntimeError:  # under vmap and the like
        return False


class Export(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("call", ctypes.CFUNCTYPE(c_char_p, POINTER(Argument), POINTER(Argument))),
        ("parameters", POINTER(Parameter)),
        ("count", c_long),
    )


def exports_of(library: ctypes.CDLL) -> Iterator[Export]:
    table, place = ctypes.CFUNCTYPE(POINTER(Export))(("gpuscan_table", library))(), 0
    while table[place].name:
        yield table[place]
        place += 1
