"""Prefix scans, sums and masked sums for PyTorch.

Names are imported on first use, so importing this package loads neither torch nor jinja2.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from . import distributed, jit, nn
    from .config import Config
    from .custom_loop import Loop
    from .custom_operator import Operator
    from .distributions import cdf, log_softmax, softmax
    from .groups import Groups
    from .mamba import selective_scan
    from .masks import StaticMask
    from .operators.primitives import (
        position,
        quick_exp,
        quick_exp2,
        quick_log1p,
        quick_sigmoid,
        with_gradient_of,
    )
    from .patching import patch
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
        var,
        var_mean,
    )
    from .scans import cummax, cummin, cumprod, cumsum, linear_recurrence, logcumsumexp, scan
    from .transforms import transform
    from .warmup import wait_for_builds, warm

_SUBMODULES = ("distributed", "jit", "nn")
_NAMES_BY_MODULE = {
    "config": "Config",
    "custom_loop": "Loop",
    "custom_operator": "Operator",
    "distributions": "cdf log_softmax softmax",
    "groups": "Groups",
    "mamba": "selective_scan",
    "masks": "StaticMask",
    "operators.primitives": "position quick_exp quick_exp2 quick_log1p quick_sigmoid "
    "with_gradient_of",
    "patching": "patch",
    "reductions": "amax amin argmax argmin logsumexp masked_sum mean prod reduce sum var var_mean",
    "scans": "cummax cummin cumprod cumsum linear_recurrence logcumsumexp scan",
    "transforms": "transform",
    "warmup": "wait_for_builds warm",
}
_MODULE_OF = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}

__all__ = [
    "Config",
    "Groups",
    "Loop",
    "Operator",
    "StaticMask",
    "amax",
    "amin",
    "argmax",
    "argmin",
    "cdf",
    "cummax",
    "cummin",
    "cumprod",
    "cumsum",
    "distributed",
    "jit",
    "linear_recurrence",
    "log_softmax",
    "logcumsumexp",
    "logsumexp",
    "masked_sum",
    "mean",
    "nn",
    "patch",
    "position",
    "prod",
    "quick_exp",
    "quick_exp2",
    "quick_log1p",
    "quick_sigmoid",
    "reduce",
    "scan",
    "selective_scan",
    "softmax",
    "sum",
    "transform",
    "var",
    "var_mean",
    "wait_for_builds",
    "warm",
    "with_gradient_of",
]


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f".{name}", __name__)
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'gpuscan' has no attribute {name!r}")
    module = importlib.import_module(f".{_MODULE_OF[name]}", __name__)
    value = globals()[name] = getattr(module, name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
