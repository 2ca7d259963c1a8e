"""Checks what users pass, and turns it into a `Request` and `Operands`."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _torch, dtypes
from ..calls.request import Operands, Request
from ..calls.shapes import check_broadcasts
from ..config import Config
from ..context import records_gradients
from ..groups import Groups
from ..masks import StaticMask
from ..operators import traits_of
from . import numbers

Dims = int | Sequence[int] | None
Mask = Tensor | StaticMask | None
Initial = Tensor | complex | None


class Options(NamedTuple):
    """A public function's arguments that are not tensors, unchecked."""

    operator: str
    reduce: bool = False
    dim: Any = None
    axis: Any = None
    keepdim: Any = False
    keepdims: Any = None
    dtype: Any = None
    exclusive: Any = False
    reverse: Any = False
    include_initial: Any = False
    accumulate: Any = None
    config: Any = None
    return_carry: Any = False
    transform: bool = False


def parse(given: Operands, options: Options, has_out: bool = False) -> tuple[Request, Operands]:
    """`given` holds the user's own values, which need not be tensors."""
    inputs = _inputs(options.operator, given.inputs, options.accumulate)
    cast, traits = dtype(options.dtype), traits_of(options.operator)
    has_no_float = cast is None and not has_out and not dtypes.is_inexact(inputs[-1].dtype)
    if options.reduce and traits.reduces_integers_as_floats and has_no_float:
        cast = torch.get_default_dtype()
    mask, static_mask = _mask(given.mask)
    dim = _aliased(("dim", options.dim), ("axis", options.axis), None if options.reduce else -1)
    keepdim = _aliased(("keepdim", options.keepdim), ("keepdims", options.keepdims), False)
    request = Request(
        operator=options.operator,
        dims=dims(dim) if options.reduce else (one_dim(dim),),
        reduce=options.reduce,
        keepdim=bool(keepdim),
        exclusive=bool(options.exclusive),
        reverse=bool(options.reverse),
        include_initial=bool(options.include_initial),
        dtype=cast,
        accumulate=options.accumulate,
        static_mask=static_mask,
        return_carry=bool(options.return_carry),
        transform=options.transform,
        **_config(options.config),
    )
    operands = Operands(
        inputs=inputs,
        mask=mask,
        resets=optional_tensor(given.resets, "resets"),
        offsets=optional_tensor(given.offsets, "offsets"),
        order=given.order,
        initial=numbers.initial(given.initial, request, inputs),
        scalars=numbers.scalars(given.scalars or (), like=inputs[-1]),
    )
    return request, operands


def grouped(groups: Any, offsets: Any) -> tuple[Tensor, Tensor]:
    """The offsets and the order of `groups=`."""
    if not isinstance(groups, Groups):
        raise TypeError(
            f"groups must be a gpuscan.Groups, not {type(groups).__name__}; "
            "make one with Groups(index, count)"
        )
    if offsets is not None:
        raise ValueError("groups and offsets both divide dim; pass only one of them")
    return groups.offsets, groups.order


def tensor(value: Any, name: str) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}; see torch.as_tensor")
    return value


def optional_tensor(value: Any, name: str) -> Tensor | None:
    return None if value is None else tensor(value, name)


def tensors(value: Any, name: str) -> tuple[Tensor, ...]:
    """From one tensor, or a sequence of them."""
    values = value if isinstance(value, (tuple, list)) and value else (value,)
    return tuple([tensor(item, name) for item in values])


def _inputs(operator: str, given: Any, accumulate: torch.dtype | None) -> tuple[Tensor, ...]:
    """A built-in's come as a tuple. The first of two is weights, or a factor or number."""
    traits = traits_of(operator)
    if traits.is_custom:
        return tensors(given, "input")
    if len(given) == 1:
        return (tensor(given[0], "input"),)
    if not traits.has_weights:
        return numbers.multiplier(given[0], tensor(given[1], "b"), accumulate), given[1]
    weights, input = tensor(given[0], "weights"), tensor(given[1], "input")
    if not input.is_nested:
        check_broadcasts("weights", weights.shape, input.shape)
    return weights, input


def _aliased(argument: tuple[str, Any], alias: tuple[str, Any], default: Any) -> Any:
    """For an argument that torch also takes under NumPy's name. Each is a name and its value."""
    (name, value), (other_name, other_value) = argument, alias
    if other_value is None:
        return value
    if value != default:
        raise TypeError(f"{other_name} is another name for {name}; pass only one of them")
    return other_value


def dtype(value: Any) -> torch.dtype | None:
    """Like torch, it takes Python's own types too."""
    if value is float or value is complex:
        return torch.float64 if value is float else torch.complex128
    if value is int or value is bool:
        return torch.int64 if value is int else torch.bool
    return value


def is_by_segment(return_carry: Any, has_segments: bool) -> bool:
    """Whether it asks for a carry for each segment."""
    if not isinstance(return_carry, str):
        return False
    if return_carry != "segments":
        raise ValueError(f'return_carry must be True, False or "segments", not {return_carry!r}')
    if not has_segments:
        raise ValueError(
            'return_carry="segments" needs offsets= or groups=; for one carry a line, pass True'
        )
    return True


def one_dim(value: Any) -> int:
    if type(value) is int:
        return value
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"dim must be an int, not {type(value).__name__}")
    return operator.index(value)


def dims(value: Dims) -> tuple[int, ...]:
    if isinstance(value, (tuple, list)):
        return tuple([one_dim(dim) for dim in value])
    return () if value is None else (one_dim(value),)


def _mask(value: Any) -> tuple[Tensor | None, str | None]:
    """As a tensor, or as the text of a `StaticMask`."""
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
    warnings.warn(message, UserWarning, stacklevel=8)


def _config(value: Any) -> dict[str, Any]:
    """As fields of a `Request`."""
    if value is None:
        return {}
    if not isinstance(value, Config):
        raise TypeError(f"config must be a gpuscan.Config, not {type(value).__name__}")
    return {"strategy": value.strategy, "block_size": value.block_size, "warps": value.warps}
