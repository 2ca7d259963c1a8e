"""`torch.ops.gpuscan.run`: every call as one operator, for torch.compile, vmap and subclasses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, get_type_hints

import torch
from torch import Tensor

from . import backends, gradients
from .calls.problem import describe
from .calls.request import (
    PLURAL_ROLES,
    Operands,
    Request,
    Results,
    changed,
    flat,
    gathered,
    resolved_dims,
    roles_of,
)

# Lists are optional because AOTInductor passes None for an empty one.
_SCHEMA_TYPES = {
    tuple[Tensor, ...]: "Tensor[]?",
    Tensor | None: "Tensor?",
    tuple[int, ...]: "int[]?",
    torch.dtype | None: "ScalarType?",
    int | None: "int?",
    str | None: "str?",
    str: "str",
    bool: "bool",
}
# Exported programs hold calls to it, so it only ever gains optional parameters at the end.
# `empty` is the text of a number, which the first release passed in place of `if_empty`.
_TYPES = get_type_hints(Operands) | get_type_hints(Request) | {"empty": str}
_OPTIONAL = ("if_empty",)
_PARAMETERS = (*[name for name in _TYPES if name not in _OPTIONAL], *_OPTIONAL)
_SCHEMA = "({}) -> Tensor[]".format(
    ", ".join(
        f"{_SCHEMA_TYPES[_TYPES[name]]} {name}" + "=None" * (name in _OPTIONAL)
        for name in _PARAMETERS
    ).replace("? inputs", " inputs")
)


def arguments(request: Request, operands: Operands) -> tuple[Any, ...]:
    named: dict[str, Any] = dict(zip(_TYPES, (*operands, *request, "nan")))
    return tuple([list(named[n]) if n in PLURAL_ROLES else named[n] for n in _PARAMETERS])


def _named(arguments: Sequence[Any]) -> dict[str, Any]:
    values = [tuple(each) if isinstance(each, list) else each for each in arguments]
    return dict(zip(_PARAMETERS, values))


def _call(*arguments: Any) -> tuple[Request, Operands]:
    named = _named(arguments)
    named |= {name: named[name] or () for name in ("dims", "initial")}
    if named["empty"] != "nan":
        named["if_empty"] = torch.tensor(float(named["empty"]), dtype=torch.float64, device="cpu")
    return Request(*map(named.get, Request._fields)), Operands(*map(named.get, Operands._fields))  # type: ignore[arg-type]


def _for_each_tensor(roles: Sequence[str], by_argument: Sequence[Any]) -> list[Any]:
    """torch says some things once for each argument; this lists them in the tensors' order."""
    named: dict[str, Any] = dict.fromkeys(_OPTIONAL) | _named(by_argument)
    return [
        named[role][roles[:n].count(role)] if isinstance(named[role], tuple) else named[role]
        for n, role in enumerate(roles)
    ]


def run(request: Request, operands: Operands) -> Results:
    return tuple(torch.ops.gpuscan.run(*arguments(request, operands)))


def _execute(*arguments: Any) -> list[Tensor]:
    request, operands = _call(*arguments)
    # Compiled code may be recording a CUDA graph's memory pool, so no scratch is kept.
    return list(backends.plan_for(request, operands)(operands, eager=False))


def _fake(*arguments: Any) -> list[Tensor]:
    request, operands = _call(*arguments)
    problem, like = describe(request, operands), operands.inputs[-1]
    return [like.new_empty(problem.result_shape, dtype=dtype) for dtype in problem.result_dtypes]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    request, operands = _call(*inputs)
    gradients.Call(request, roles_of(operands), run).save(ctx, flat(operands), tuple(output))


def _backward(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    roles, needed = ctx.call.roles, ctx.needs_input_grad
    wanted = _for_each_tensor(roles, needed)
    found = gathered(roles, gradients.backward(ctx, grads[0], wanted))
    return tuple(
        list(getattr(found, name)) if name in PLURAL_ROLES else [] if flag == [] else None
        for name, flag in zip(_PARAMETERS, needed)
    )


def _vmap(info: Any, in_dims: tuple[Any, ...], *arguments: Any) -> tuple[list[Tensor], list[int]]:
    """The mapped dim becomes one more batch dim, in front."""
    request, operands = _call(*arguments)
    roles = roles_of(operands)
    mapped = list(zip(roles, flat(operands), _for_each_tensor(roles, in_dims)))

    def member(n: int) -> Operands:
        return gathered(roles, [t if dim is None else t.select(dim, n) for _, t, dim in mapped])

    # One kernel call shares its offsets among all lines.
    if any(role == "offsets" and dim is not None for role, _, dim in mapped):
        each = [run(request, member(n)) for n in range(info.batch_size)]
        return [torch.stack(parts) for parts in zip(*each)], [0] * len(each[0])

    def blank(tensor: Tensor, dim: int | None) -> Tensor:
        shape = [size for n, size in enumerate(tensor.shape) if n != dim]
        return torch.empty(shape, dtype=tensor.dtype, device="meta")

    problem = describe(request, gathered(roles, [blank(t, dim) for _, t, dim in mapped]))
    rank = len(problem.shape)

    def in_front(role: str, tensor: Tensor, dim: int | None) -> Tensor:
        if dim is None:
            return tensor
        own_rank = rank - len(problem.dims) if role == "initial" else rank
        return tensor.movedim(dim, 0)[(slice(None), *[None] * (own_rank + 1 - tensor.ndim))]

    batched = gathered(roles, [in_front(*each) for each in mapped])
    *others, lead = batched.inputs
    batched = batched._replace(inputs=(*others, lead.expand(info.batch_size, *problem.shape)))
    dims = tuple(dim + 1 for dim in resolved_dims(request.dims, rank))
    results = run(changed(request, dims=dims), batched)
    shape = (info.batch_size, *problem.result_shape)
    typed = [each.reshape(shape).to(dtype) for each, dtype in zip(results, problem.result_dtypes)]
    return typed, [0] * len(typed)


_operator = torch.library.custom_op("gpuscan::run", _execute, mutates_args=(), schema=_SCHEMA)
_operator.register_fake(_fake)
_operator.register_autograd(_backward, setup_context=_setup_context)
_operator.register_vmap(_vmap)
