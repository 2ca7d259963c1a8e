"""C++ libraries that Python calls directly, to save time on small calls. None is ever required."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from .. import _torch
from ..context import PLAIN_TYPES, WATCHERS_IN_CXX
from . import background, loader
from .errors import BuildError, CacheMiss
from .rendering import BundledSource
from .source import Source, Target

_FOR_ALL = {
    "dlpack": getattr(torch.Tensor, "__dlpack_c_exchange_api__", None),
    "tensor_types": PLAIN_TYPES,
    "watchers": WATCHERS_IN_CXX,
    "requires_grad": "requires_grad",
    "is_neg": torch.Tensor.is_neg,
    "is_conj": torch.Tensor.is_conj,
    "storage_offset": torch.Tensor.storage_offset,
    "is_grad_enabled": torch.is_grad_enabled,
    "is_inference_mode": torch.is_inference_mode_enabled,
    "increment_version": _torch.increment_version,
}


def obstacle() -> str | None:
    if _FOR_ALL["dlpack"] is None:
        return f"torch {torch.__version__} lacks DLPack's exchange table, which came with 2.10"
    if sys.implementation.name != "cpython" or "t" in sys.abiflags:
        return "it needs CPython, with the GIL"
    if not hasattr(ctypes.pythonapi, "Py_IncRef"):
        return "this program does not export Python's own functions"
    return None


class Extension:
    """`shared` is what its C++ needs of Python, and `install` is given its functions."""

    def __init__(
        self,
        name: str,
        template: str,
        *,
        shared: dict[str, Any],
        install: Callable[..., None],
        **parameters: Any,
    ) -> None:
        self._name, self._template, self._install = name, template, install
        self._shared = _FOR_ALL | shared
        tuples = parameters.get("tuples", {}) | {"Shared": list(self._shared)}
        self._parameters = {"constants": {}, "structs": [], **parameters, "tuples": tuples}
        self._is_loaded = False
        self._is_settled = False  # loaded, or known not to load

    @functools.cached_property
    def source(self) -> Source:
        return BundledSource(self._name, self._template, self._parameters)

    def _start(self, library: ctypes.CDLL) -> str | None:
        start = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(("start", library))
        if (functions := start(tuple(self._shared.values()))) is None:
            return f"torch {torch.__version__} has a later DLPack than this gpuscan knows"
        self._install(*functions)
        self._is_loaded = True
        return None

    def load(self) -> str | None:
        """Waits for it. Returns why it cannot be had, or None."""
        self._is_settled = True
        try:
            return obstacle() or self._start(loader.load_library(self.source, Target(), True))
        except (BuildError, CacheMiss, ValueError) as error:  # the last: an unknown kind of table
            return str(error)

    def is_ready(self) -> bool:
        """Loads it if that needs no wait, and otherwise has it built."""
        build = self.source, Target()
        if not self._is_settled and not background.is_pending(*build):
            if obstacle() or not background.is_enabled() or loader.try_load(*build):
                self.load()
            elif not background.submit(*build, quietly=True):
                # Another thread may have just asked for it. Otherwise its build has failed.
                self._is_settled = not (background.is_pending(*build) or loader.try_load(*build))
        return self._is_loaded
