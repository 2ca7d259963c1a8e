"""Builds and starts the C++ side, which is in `include/native`."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .. import _torch
from ..backends import planner, steps
from ..backends.plan import Blank
from ..backends.structs import Struct
from ..calls.context import PLAIN_TYPES
from ..calls.request import Operands
from ..config import Config
from ..jit import BuildError, CacheMiss, background, loader
from ..jit.rendering import BundledSource
from ..jit.source import Source, Target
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


class Shared(NamedTuple):
    """What all calls need of Python."""

    table: dict[Any, Any] = planner.native_table
    dlpack: object = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    tensor_types: tuple[type, ...] = PLAIN_TYPES
    value_types: tuple[type, ...] = (str, torch.dtype, StaticMask, Config, type)
    watchers: tuple[int, ...] = _torch.watchers_in_cxx()
    requires_grad: str = "requires_grad"
    is_neg: Any = torch.Tensor.is_neg
    is_conj: Any = torch.Tensor.is_conj
    is_inference: Any = torch.Tensor.is_inference
    is_inference_mode: Any = torch.is_inference_mode_enabled
    is_grad_enabled: Any = torch.is_grad_enabled
    increment_version: Any = _torch.increment_version
    raise_launch_error: Any = steps.raise_launch_error


def _decline(parser: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    return None


# The C++ functions take these places once they are loaded.
repeat = identify = _decline
_is_settled = False  # loaded, or known not to load


@functools.cache
def source() -> Source:
    constants = {
        "kOperandArguments": len(Operands._fields),
        "kMostItems": MOST_ITEMS,
        "kMostDims": MOST_DIMS,
        "kMostValues": MOST_VALUES,
    }
    tuples = {each.__name__: each._fields for each in (Lesson, Shared)}
    parameters = {"constants": constants, "tuples": tuples, "structs": [RECIPE.layout()]}
    return BundledSource("native_path", "native.cpp.j2", parameters)


def _obstacle() -> str | None:
    if Shared().dlpack is None:
        return f"torch {torch.__version__} lacks DLPack's exchange table, which 2.11 has"
    if sys.implementation.name != "cpython" or "t" in sys.abiflags:
        return "it needs CPython, with the GIL"
    if not hasattr(ctypes.pythonapi, "Py_IncRef"):
        return "this program does not export Python's own functions"
    return None


def _start(library: ctypes.CDLL) -> str | None:
    global repeat, identify
    start = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(("start", library))
    if (functions := start(Shared())) is None:
        return f"torch {torch.__version__} has a later DLPack than this gpuscan knows"
    repeat, identify = functions
    return None


def load() -> str | None:
    """Waits for it. Returns why it cannot be had, or None."""
    global _is_settled
    _is_settled = True
    try:
        return _obstacle() or _start(loader.load_library(source(), Target(), quietly=True))
    except (BuildError, CacheMiss, ValueError) as error:  # the last: an unknown kind of table
        return str(error)


def is_ready() -> bool:
    """Loads it if that needs no wait, and otherwise has it built."""
    global _is_settled
    if not _is_settled and not background.is_pending(source(), Target()):
        if _obstacle() or not background.is_enabled() or loader.try_load(source(), Target()):
            load()
        elif not background.submit(source(), Target(), quietly=True):
            # Another thread may have just asked for it. Otherwise its build has failed.
            is_coming = background.is_pending(source(), Target())
            _is_settled = not (is_coming or loader.try_load(source(), Target()))
    return repeat is not _decline
