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


class Operands(NamedTuple):
    """Every list of a call's tensors has this order, from autograd down to the kernel.

    A field's name is its tensors' role. The last input leads: the call runs on its device.
    """

    inputs: tuple[Tensor, ...]
    mask: Tensor | None = None
    resets: Tensor | None = None
    offsets: Tensor | None = None
    initial: tuple[Tensor, ...] = ()
    if_empty: Tensor | None = None  # the result of nothing, or a variance's correction


Results = tuple[Tensor, ...]
Run = Callable[[Request, Operands], Results]

PLURAL_ROLES = ("inputs", "initial")


def flat(operands: Operands) -> list[Tensor]:
    """The tensors that are present."""
    found: list[Any] = []
    for field in operands:
        if isinstance(field, tuple):
            found += field
        elif field is not None:
            found.append(field)
    return found


def roles_of(operands: Operands) -> tuple[str, ...]:
    """One for each of `flat`."""
    found: tuple[str, ...] = ()
    for role, field in zip(Operands._fields, operands):
        if field is not None:
            found += (role,) * (len(field) if isinstance(field, tuple) else 1)
    return found


def labelled(operands: Operands) -> list[tuple[str, Tensor]]:
    return list(zip(roles_of(operands), flat(operands)))


def gathered(roles: Sequence[str], tensors: Sequence[Any]) -> Operands:
    """The reverse of `labelled`."""
    fields: dict[str, Any] = {}
    for role, each in zip(roles, tensors):
        fields[role] = (*fields.get(role, ()), each) if role in PLURAL_ROLES else each
    return Operands(**fields)


def mapped(operands: Operands, change: Callable[[str, Tensor], Any]) -> Operands:
    return gathered(roles_of(operands), [change(role, each) for role, each in labelled(operands)])


_Value = TypeVar("_Value", Request, Operands)


def changed(value: _Value, **fields: Any) -> _Value:
    """`_replace`, in a form that torch.compile traces."""
    kind: Any = type(value)
    found: _Value = kind(*[fields.get(name, old) for name, old in zip(kind._fields, value)])
    return found


def kind_of(request: Request) -> str:
    return "reduce" if request.reduce else "scan"


def strategy_of(request: Request) -> str | None:
    """A reduction has no results to add a carry to, so it runs `three_pass` as `two_pass`."""
    return "two_pass" if request.reduce and request.strategy == "three_pass" else request.strategy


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
