"""`torch.ops.gpuscan.run`: every call as one operator, for torch.compile, vmap and subclasses."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_type_hints

import torch
from torch import Tensor

from . import _torch, backends, gradients
from .backends import elements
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
from .jit.source import digest_of, read_text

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
# `revision` is not read. It keeps torch's compile cache from serving another version's gradients.
_TYPES = get_type_hints(Operands) | get_type_hints(Request) | {"empty": str, "revision": str | None}
_OPTIONAL = {"if_empty": "=None", "revision": "=None", "return_carry": "=False"}
_PARAMETERS = (*[name for name in _TYPES if name not in _OPTIONAL], *_OPTIONAL)
_SCHEMA = "({}) -> Tensor[]".format(
    ", ".join(
        f"{_SCHEMA_TYPES[_TYPES[name]]} {name}{_OPTIONAL.get(name, '')}" for name in _PARAMETERS
    ).replace("? inputs", " inputs")
)

_DERIVING = [Path(__file__).with_name(each) for each in ("expressions", "operators", "gradients")]
_REVISION = digest_of([read_text(p) for each in _DERIVING for p in sorted(each.glob("*.py"))])[:8]


def arguments(request: Request, operands: Operands) -> tuple[Any, ...]:
    named: dict[str, Any] = dict(zip(_TYPES, (*operands, *request, "nan", _REVISION)))
    return tuple([list(named[n]) if n in PLURAL_ROLES else named[n] for n in _PARAMETERS])


def _named(arguments: Sequence[Any]) -> dict[str, Any]:
    values = [tuple(each) if isinstance(each, list) else each for each in arguments]
    return dict(zip(_PARAMETERS, values))


def _call(*arguments: Any) -> tuple[Request, Operands]:
    named = _named(arguments)
    named |= {name: named[name] or () for name in ("dims", "initial")}
    named.setdefault("return_carry", False)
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
    kinds = zip(problem.result_shapes, problem.result_dtypes)
    return [like.new_empty(shape, dtype=dtype) for shape, dtype in kinds]


def _with_derivatives(keys: Any, *given: Any) -> list[Tensor]:
    """It works at one level of torch.func at a time, as torch's own operators do."""
    request, operands = _call(*given)
    call = gradients.call_for(request, operands, run)
    forward = _torch.after_autograd(keys), *arguments(call.forward_request, operands)
    with _torch.below_autograd():
        results = tuple(torch.ops.gpuscan.run.default.redispatch(*forward))
    with _torch.one_level_of_autograd():
        return list(gradients.attacher(call, is_eager=False)(results, *flat(operands)))


def _batched(
    request: Request, operands: Operands, dims: Sequence[int | None], size: int
) -> Results:
    """Each tensor's mapped dim, if it has one, becomes one more batch dim, in front."""
    roles = roles_of(operands)
    mapped = list(zip(roles, flat(operands), dims))

    def member(n: int) -> Operands:
        return gathered(roles, [t if dim is None else t.select(dim, n) for _, t, dim in mapped])

    # One kernel call shares its offsets among all lines.
    if any(role == "offsets" and dim is not None for role, _, dim in mapped):
        return tuple(map(torch.stack, zip(*[run(request, member(n)) for n in range(size)])))

    def blank(tensor: Tensor, dim: int | None) -> Tensor:
        shape = [size for n, size in enumerate(tensor.shape) if n != dim]
        return torch.empty(shape, dtype=tensor.dtype, device="meta")

    problem = describe(request, gathered(roles, [blank(t, dim) for _, t, dim in mapped]))
    rank, ports = len(problem.shape), elements.ports(problem.formula, roles)

    def in_front(role: str, tensor: Tensor, dim: int | None, trailing: tuple[int, ...]) -> Tensor:
        if dim is None:
            return tensor
        own_rank = rank - len(problem.dims) * (role == "initial") + len(trailing)
        return tensor.movedim(dim, 0)[(slice(None), *[None] * (own_rank + 1 - tensor.ndim))]

    batched = gathered(roles, [in_front(*each, port.shape) for each, port in zip(mapped, ports)])
    *others, lead = batched.inputs
    lead = lead.expand(size, *problem.shape, *problem.formula.inputs[-1].shape)
    shifted = tuple(dim + 1 for dim in resolved_dims(request.dims, rank))
    results = run(changed(request, dims=shifted), batched._replace(inputs=(*others, lead)))
    kinds = zip(results, problem.result_shapes, problem.result_dtypes)
    return tuple([each.reshape(size, *shape).to(dtype) for each, shape, dtype in kinds])


def _vmap(info: Any, in_dims: tuple[Any, ...], *arguments: Any) -> tuple[list[Tensor], list[int]]:
    request, operands = _call(*arguments)
    dims = _for_each_tensor(roles_of(operands), in_dims)
    results = _batched(request, operands, dims, info.batch_size)
    return list(results), [0] * len(results)


def _old_vmap(*arguments: Any) -> list[Tensor]:
    """A tensor that is not mapped at this level comes with a new dim of size 1."""
    request, operands = _call(*arguments)
    level = max(map(_torch.old_vmap_level, flat(operands)))
    tensors = [_torch.remove_old_batch_dim(each, level, 1, 0) for each in flat(operands)]
    size = next((len(each) for each in tensors if len(each) != 1), 1)
    dims = [None if len(each) == 1 else 0 for each in tensors]
    tensors = [each[0] if len(each) == 1 else each for each in tensors]
    results = _batched(request, gathered(roles_of(operands), tensors), dims, size)
    return [_torch.add_old_batch_dim(each, 0, level) for each in results]


_library = torch.library.Library("gpuscan", "DEF")
_library.define(f"run{_SCHEMA}", tags=[torch.Tag.pt2_compliant_tag])
_library.impl("run", _execute, "CompositeExplicitAutograd")
_library.impl("run", _with_derivatives, "Autograd", with_keyset=True)
_library.impl("run", _old_vmap, "Batched")
torch.library.register_fake("gpuscan::run", _fake, lib=_library)
torch.library.register_vmap("gpuscan::run", _vmap, lib=_library)
