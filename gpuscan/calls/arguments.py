"""From what users pass to the plain values of a call."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _torch, masks
from ..config import Config
from ..context import records_gradients
from ..masks import StaticMask
from ..operators import Operator, traits_of
from . import numbers
from .request import Operands, Request, Run

Dims = int | Sequence[int] | None
Mask = Tensor | StaticMask | None
Initial = Tensor | complex | None


def tensor(value: Any, name: str) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}; see torch.as_tensor")
    return value


def optional_tensor(value: Any, name: str) -> Tensor | None:
    return None if value is None else tensor(value, name)


def tensors(value: Any, name: str) -> tuple[Tensor, ...]:
    values = value if isinstance(value, (tuple, list)) and value else (value,)
    return tuple([tensor(each, name) for each in values])


def inputs(operator: str, given: Any, accumulate: torch.dtype | None) -> tuple[Tensor, ...]:
    """A built-in's come as a tuple, and the first of two may be a number."""
    if traits_of(operator).is_custom:
        return tensors(given, "input")
    if len(given) == 1:
        return (tensor(given[0], "input"),)
    a, b = given
    return numbers.multiplier(a, tensor(b, "b"), accumulate), b


def either(name: str, value: Any, default: Any, alias: str, aliased: Any) -> Any:
    """For the arguments that torch also takes under NumPy's name."""
    if aliased is None:
        return value
    if value != default:
        raise TypeError(f"{alias} is another name for {name}; pass only one of them")
    return aliased


def dtype(value: Any) -> torch.dtype | None:
    """Like torch, takes Python's own types too."""
    if value is float or value is complex:
        return torch.float64 if value is float else torch.complex128
    if value is int or value is bool:
        return torch.int64 if value is int else torch.bool
    return value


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
    if value is not None and value.requires_grad and records_gradients():
        _warn_of_unused_gradient()
    return value, None


@_torch.constant_under_compile
def _warn_of_unused_gradient() -> None:
    message = "mask only selects, and gets no gradient; to multiply by it, pass it as weights="
    warnings.warn(message, UserWarning, stacklevel=7)


@_torch.constant_under_compile
def _shape_of_mask(text: str) -> tuple[int, ...]:
    return masks.parse(text)[0]


def mask_as_tensor(text: str, device: torch.device, run: Run) -> Tensor:
    """A static mask. A kernel makes it, since a copy from the host would sync."""
    ones = torch.ones((1, *_shape_of_mask(text)), dtype=torch.bool, device=device)
    return run(Request("amax", (0,), True, static_mask=text), Operands((ones,)))[0]


def config(value: Any) -> dict[str, Any]:
    """As fields of a Request."""
    if value is None:
        return {}
    if not isinstance(value, Config):
        raise TypeError(f"config must be a gpuscan.Config, not {type(value).__name__}")
    return {"strategy": value.strategy, "block_size": value.block_size, "warps": value.warps}


def operator_form(op: Any, input: Any, reduce: bool) -> tuple[str, bool]:
    """The operator's text for this call, and whether the results are a tuple."""
    if not isinstance(op, Operator):
        raise TypeError(
            f"op must be a gpuscan.Operator such as Operator(torch.add, 0), not {type(op).__name__}"
        )
    is_tuple = isinstance(input, (tuple, list))
    if op.forms is None:
        return op.text, is_tuple
    count = len(input) if is_tuple else 1
    if (count, reduce) not in op.forms:
        counts = " or ".join([str(n) for n, reduces in op.forms if reduces])
        raise ValueError(f"the operator takes {counts} inputs, not {count}")
    form = op.forms[count, reduce]
    if isinstance(form, str):
        raise TypeError(form)
    return form
