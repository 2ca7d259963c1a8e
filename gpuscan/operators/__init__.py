"""Operators: users' and built-in. Each is traced to a `Definition`, and typed to a `Formula`."""

from __future__ import annotations

import importlib
from typing import Any

from .definition import Traits
from .formula import Formula, TensorSpec
from .lowering import Dtypes
from .texts import formula_for, traits_of, wraps

__all__ = ["Dtypes", "Formula", "TensorSpec", "Traits", "formula_for", "traits_of", "wraps"]


def __getattr__(name: str) -> Any:
    """Pickles of gpuscan 0.1 look for `Operator` here."""
    if name != "Operator":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module("gpuscan.custom_operator").Operator
