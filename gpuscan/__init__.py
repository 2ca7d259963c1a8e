"""Prefix scans, sums and masked sums for PyTorch.

Names are imported on first use, so importing this package loads neither torch nor jinja2.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from . import distributed, jit, nn
    from .config import Config
    from .masks import StaticMask
    from .operators import Operator
    from .reductions import (
        amax,
        amin,
        argmax,
        argmin,
        logsumexp,
        masked_sum,
        mean,
        prod,
        reduce,
        sum,
    )
    from .scans import cummax, cummin, cumprod, cumsum, linear_recurrence, logcumsumexp, scan
    from .warmup import warm

__all__ = [
    "Config",
    "Operator",
    "StaticMask",
    "amax",
    "amin",
    "argmax",
    "argmin",
    "cummax",
    "cummin",
    "cumprod",
    "cumsum",
    "distributed",
    "jit",
    "linear_recurrence",
    "logcumsumexp",
    "logsumexp",
    "masked_sum",
    "mean",
    "nn",
    "prod",
    "reduce",
    "scan",
    "sum",
    "warm",
]

_SUBMODULES = ("distributed", "jit", "nn")
_HOMES = {"Config": "config", "Operator": "operators", "StaticMask": "masks", "warm": "warmup"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'gpuscan' has no attribute {name!r}")
    if name in _SUBMODULES:
        return importlib.import_module(f".{name}", __name__)
    is_scan = "cum" in name or name in ("scan", "linear_recurrence")
    home = _HOMES.get(name, "scans" if is_scan else "reductions")
    value = globals()[name] = getattr(importlib.import_module(f".{home}", __name__), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
