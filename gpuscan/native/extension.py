"""Builds and starts the C++ side, which is in `include/native`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .. import _torch
from ..backends.launch import Scratch, raise_launch_error
from ..backends.runner import Allocation
from ..backends.structs import Struct
from ..caches import CACHES
from ..config import Config
from ..jit.extension import Extension
from ..masks import StaticMask

# Calls beyond these limits stay in Python.
MAX_ITEMS = 12  # operands and outputs
MAX_DIMS = 8
MAX_VALUES = 512  # sizes and strides, with the products that are made of them

# `include/native/repeat.h` explains the fields.
LAUNCH_PARAMS = Struct(
    "LaunchParams",
    run=1,
    scratch_bytes_for=1,
    scratch_bytes=1,
    gpu=1,
    lowest_integer=1,
    highest_integer=1,
    as_float32=1,
    as_float64=1,
    by_value=1,
    may_be_overwritten=1,
    alignments=MAX_ITEMS,
    fallback_calls=1,
    max_fallback_calls=1,
)


class CachedLaunch(NamedTuple):
    """All that the C++ needs to repeat a call."""

    params: bytes  # a packed `LaunchParams`
    geometry: bytes
    results: tuple[Allocation, ...]
    products: bytes  # they give the geometry and the results at other sizes; see `resizing.py`
    reasons_to_decline: tuple[Callable[[], Any], ...]
    allocate: Callable[..., torch.Tensor]
    take_scratch: Callable[[int, int], Scratch]
    attach_gradient: Callable[..., Any] | None
    owner: object  # keeps alive what `params` points to


def _decline(caller: str, operands: Any, out: Any, options: Any) -> Any:
    return None


# Once the library is loaded, `repeat` returns a cached call's results, and `identify` its keys.
repeat = identify = _decline


def _install(*functions: Any) -> None:
    global repeat, identify
    repeat, identify = functions


library = Extension(
    "native_path",
    "native.cpp.j2",
    shared={
        "table": CACHES.native,
        "value_types": (str, torch.dtype, StaticMask, Config, type),
        "forward_mode_level": _torch.forward_mode_level,
        "is_inference": torch.Tensor.is_inference,
        "raise_launch_error": raise_launch_error,
    },
    install=_install,
    constants={"kMaxItems": MAX_ITEMS, "kMaxDims": MAX_DIMS, "kMaxValues": MAX_VALUES},
    tuples={"CachedLaunch": CachedLaunch._fields},
    structs=[LAUNCH_PARAMS.layout()],
)
load, is_ready = library.load, library.is_ready
