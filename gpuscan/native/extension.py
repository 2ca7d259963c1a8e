"""Builds and starts the C++ side, which is in `include/native`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..backends import planner, steps
from ..backends.plan import Blank
from ..backends.structs import Struct
from ..calls.request import Operands
from ..config import Config
from ..jit.extension import Extension
from ..masks import StaticMask

# Calls beyond these limits stay in Python.
MOST_ITEMS = 12  # operands and outputs
MOST_DIMS = 8
MOST_VALUES = 512

RECIPE = Struct(
    "Recipe",
    run=1,
    scratch_bytes_for=1,
    scratch_bytes=1,
    gpu=1,
    result_rank=1,
    lowest_integer=1,
    highest_integer=1,
    as_float32=1,
    as_float64=1,
    by_value=1,
    may_be_overwritten=1,
    uncounted_calls=1,
    most_uncounted=1,
)


class Lesson(NamedTuple):
    """All that the C++ needs to repeat a call."""

    recipe: bytes
    geometry: bytes
    results: tuple[Blank, ...]
    products: bytes  # for those two, at other sizes; then all results have one shape
    reasons_to_decline: tuple[Callable[[], Any], ...]
    allocate: Callable[..., torch.Tensor]
    take_scratch: Callable[[int, int], Any]
    attach_gradient: Callable[..., Any] | None
    plan: object  # owns what the recipe points to


def _decline(parser: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    return None


repeat = identify = _decline


def _install(*functions: Any) -> None:
    global repeat, identify
    repeat, identify = functions


library = Extension(
    "native_path",
    "native.cpp.j2",
    {
        "table": planner.native_table,
        "value_types": (str, torch.dtype, StaticMask, Config, type),
        "is_inference": torch.Tensor.is_inference,
        "raise_launch_error": steps.raise_launch_error,
    },
    _install,
    constants={
        "kOperandArguments": len(Operands._fields),
        "kMostItems": MOST_ITEMS,
        "kMostDims": MOST_DIMS,
        "kMostValues": MOST_VALUES,
    },
    tuples={"Lesson": Lesson._fields},
    structs=[RECIPE.layout()],
)
load, is_ready = library.load, library.is_ready
