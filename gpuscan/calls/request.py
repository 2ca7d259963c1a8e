"""A call as two plain values: what is asked, and the tensors it is asked of."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor


class Request(NamedTuple):
    """Warm-up lists store these names, and `torch.ops.gpuscan.run` takes them in this order."""

    operator: str  # a built-in's name, or Operator.text
    dims: tuple[int, ...]  # none means all
    reduce: bool = False
    keepdim: bool = False
    exclusive: bool = False
    reverse: bool = False
    include_initial: bool = False
    dtype: torch.dtype | None = None
    accumulate: torch.dtype | None = None
    static_mask: str | None = None  # StaticMask.text
    strategy: str | None = None
    block_size: int | None = None
    warps: int | None = None
    return_carry: bool = False  # each line's last state follows the results
    transform: bool = False  # each result is from its element and its line's or segment's total


class Operands(NamedTuple):
    """Every list of a call's tensors has this order, from autograd down to the kernel.

    A field's name is its tensors' role. The call runs on the last input's device.
    """

    inputs: tuple[Tensor, ...]
    mask: Tensor | None = None
    resets: Tensor | None = None
    offsets: Tensor | None = None
    order: Tensor | None = None  # with groups: the positions, in the order that `offsets` divide
    initial: tuple[Tensor, ...] = ()
    scalars: tuple[Tensor, ...] = ()  # 0-d and float64, for `finish`: `empty=` or `correction=`


Results = tuple[Tensor, ...]
Run = Callable[[Request, Operands], Results]

PLURAL_ROLES = ("inputs", "initial", "scalars")
SEGMENT_ROLES = ("offsets", "order")  # 1-D, and shared by all lines
DIFFERENTIABLE_ROLES = ("inputs", "initial")


def flatten(operands: Operands) -> list[Tensor]:
    """The tensors that are present."""
    found: list[Any] = []
    for field in operands:
        if isinstance(field, tuple):
            found += field
        elif field is not None:
            found.append(field)
    return found


def roles_of(operands: Operands) -> tuple[str, ...]:
    """One for each tensor of `flatten`."""
    found: tuple[str, ...] = ()
    for role, field in zip(Operands._fields, operands):
        if field is not None:
            found += (role,) * (len(field) if isinstance(field, tuple) else 1)
    return found


def with_roles(operands: Operands) -> list[tuple[str, Tensor]]:
    return list(zip(roles_of(operands), flatten(operands)))


def unflatten(roles: Sequence[str], tensors: Sequence[Any]) -> Operands:
    """The inverse of `roles_of` and `flatten`."""
    fields: dict[str, Any] = {}
    for role, tensor in zip(roles, tensors):
        fields[role] = (*fields.get(role, ()), tensor) if role in PLURAL_ROLES else tensor
    return Operands(**fields)


def map_operands(operands: Operands, change: Callable[[str, Tensor], Any]) -> Operands:
    return unflatten(
        roles_of(operands), [change(role, tensor) for role, tensor in with_roles(operands)]
    )


_Value = TypeVar("_Value", Request, Operands)


def replace(value: _Value, **fields: Any) -> _Value:
    """`_replace`, in a form that torch.compile traces."""
    kind: Any = type(value)
    found: _Value = kind(*[fields.get(name, old) for name, old in zip(kind._fields, value)])
    return found


def kind_of(request: Any) -> str:
    """Of a `Request`, or of anything with its `reduce` and `transform`."""
    return "reduce" if request.reduce else "transform" if request.transform else "scan"


def is_cpu_scalar(tensor: Tensor) -> bool:
    """As in torch, such a tensor may go with tensors on any device."""
    return tensor.ndim == 0 and tensor.is_cpu


def resolved_dims(dims: Sequence[int], rank: int) -> tuple[int, ...]:
    """Sorted and non-negative. Like torch, treats a 0-d tensor as having one dim."""
    rank = rank or 1
    for dim in dims:
        if not -rank <= dim < rank:
            raise IndexError(
                f"Dimension out of range (expected to be in range of [{-rank}, {rank - 1}], "
                f"but got {dim})"
            )
    resolved = sorted([dim % rank for dim in dims])
    if len(set(resolved)) < len(resolved):
        raise RuntimeError(f"a dim appears multiple times in {tuple(dims)}; name each once")
    return tuple(resolved or range(rank))
