"""From what users pass to the plain values of a call."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import dtypes
from ..config import Config
from ..masks import StaticMask
from ..operators import Operator

Dims = int | Sequence[int] | None
Mask = Tensor | StaticMask | None
Initial = Tensor | float | None


def tensor(value: Any, name: str) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}; see torch.as_tensor")
    return value


def optional_tensor(value: Any, name: str) -> Tensor | None:
    return None if value is None else tensor(value, name)


def tensors(value: Any, name: str) -> tuple[Tensor, ...]:
    values = value if isinstance(value, (tuple, list)) and value else (value,)
    return tuple([tensor(each, name) for each in values])


def dim(value: Any) -> int:
    if type(value) is int:
        return value
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"dim must be an int, not {type(value).__name__}")
    return operator.index(value)


def dims(value: Dims) -> tuple[int, ...]:
    if isinstance(value, (tuple, list)):
        return tuple([dim(each) for each in value])
    return () if value is None else (dim(value),)


def mask(value: Any) -> tuple[Tensor | None, str | None]:
    """A mask as a tensor or as static text."""
    if isinstance(value, StaticMask):
        return None, value.text
    if value is not None and not isinstance(value, Tensor):
        raise TypeError(f"mask must be a tensor or a StaticMask, not {type(value).__name__}")
    return value, None


def config(value: Any) -> dict[str, Any]:
    """As fields of a Request."""
    if value is None:
        return {}
    if not isinstance(value, Config):
        raise TypeError(f"config must be a gpuscan.Config, not {type(value).__name__}")
    return {"strategy": value.strategy, "block_size": value.block_size, "warps": value.warps}


def operator_text(value: Any) -> str:
    if not isinstance(value, Operator):
        kind = type(value).__name__
        raise TypeError(f"op must be a gpuscan.Operator such as Operator('a + b', 0), not {kind}")
    return value.text


def on_device(value: Any, name: str, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A number becomes a tensor by a fill, which needs neither a sync nor a kernel of its own."""
    if isinstance(value, Tensor):
        is_host_scalar = value.ndim == 0 and value.is_cpu and not like.is_cpu
        return value.to(like.device, non_blocking=True) if is_host_scalar else value
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number or a tensor, not {type(value).__name__}")
    exact = torch.int64 if isinstance(value, numbers.Integral) else torch.float64
    return torch.full((), value, dtype=dtype or exact, device=like.device)  # type: ignore[call-overload]


def initial(value: Any, like: Tensor) -> tuple[Tensor, ...]:
    values = value if isinstance(value, (tuple, list)) else () if value is None else (value,)
    return tuple([on_device(each, "initial", like) for each in values])


def multiplier(a: Any, b: Tensor, accumulate: torch.dtype | None) -> Tensor:
    """A number keeps the precision of the running state, even beside a 16-bit `b`."""
    if b.is_floating_point():
        dtype = (accumulate or dtypes.widened(b.dtype)) if b.ndim else b.dtype
    else:
        dtype = torch.int64 if isinstance(a, numbers.Integral) else torch.get_default_dtype()
    return on_device(a, "a", b, dtype)


def floating(input: Tensor, dtype: torch.dtype | None, out: Tensor | None) -> torch.dtype | None:
    """The dtype for operations that turn integers into the default float."""
    is_settled = dtype is not None or out is not None or input.is_floating_point()
    return dtype if is_settled else torch.get_default_dtype()
