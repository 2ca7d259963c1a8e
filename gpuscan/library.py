"""`torch.ops.gpuscan.run`: every call as one operator, for torch.compile, vmap and subclasses."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_type_hints

import torch
from torch import Tensor

from . import _torch, backends, gradients
from .calls.problem import describe, lacks_dims
from .calls.request import (
    PLURAL_ROLES,
    SEGMENT_ROLES,
    Operands,
    Request,
    Results,
    flatten,
    replace,
    resolved_dims,
    roles_of,
    unflatten,
)
from .jit.source import digest_of, read_text
from .operators import TensorSpec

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
# gpuscan 0.1 passed its one scalar as `if_empty`, or in its first release as the text `empty`.
# `revision` is not read. It keeps torch's compile cache from serving another version's gradients.
# Nor is `mapped_like`. torch's dispatcher does not look into optional lists, so it would miss a
# vmap over `initial` alone.
_OTHER_TYPES = {"empty": str, "if_empty": Tensor | None, "revision": str | None}
_OTHER_TYPES["mapped_like"] = Tensor | None
_TYPES = get_type_hints(Operands) | get_type_hints(Request) | _OTHER_TYPES
_OPTIONAL = {"if_empty": "=None", "revision": "=None", "return_carry": "=False", "scalars": "=None"}
_OPTIONAL |= {"mapped_like": "=None", "order": "=None", "transform": "=False"}
_PARAMETERS = (*[name for name in _TYPES if name not in _OPTIONAL], *_OPTIONAL)
_SCHEMA = "({}) -> Tensor[]".format(
    ", ".join(
        f"{_SCHEMA_TYPES[_TYPES[name]]} {name}{_OPTIONAL.get(name, '')}" for name in _PARAMETERS
    ).replace("? inputs", " inputs")
)

_DERIVING = [Path(__file__).with_name(name) for name in ("expressions", "operators", "gradients")]
_REVISION = digest_of([read_text(p) for folder in _DERIVING for p in sorted(folder.glob("*.py"))])[
    :8
]


def arguments(request: Request, operands: Operands) -> tuple[Any, ...]:
    mapped_like = None
    if len(operands.initial) > 0 and _torch.is_transforming():
        mapped_like = torch.stack([x.new_zeros((), dtype=torch.bool) for x in operands.initial])
    values = (*operands, *request, "nan", None, _REVISION, mapped_like)
    named: dict[str, Any] = dict(zip(_TYPES, values))
    return tuple([list(named[n]) if n in PLURAL_ROLES else named[n] for n in _PARAMETERS])


def _named(arguments: Sequence[Any]) -> dict[str, Any]:
    values = [tuple(argument) if isinstance(argument, list) else argument for argument in arguments]
    return dict(zip(_PARAMETERS, values))


def _call(*arguments: Any) -> tuple[Request, Operands]:
    named = _named(arguments)
    named |= {name: named.get(name) or () for name in ("dims", "initial", "scalars")}
    named = {"return_carry": False, "transform": False, "order": None} | named
    if named["empty"] != "nan":
        named["scalars"] = (torch.tensor(float(named["empty"]), dtype=torch.float64, device="cpu"),)
    elif named.get("if_empty") is not None:
        named["scalars"] = (named["if_empty"],)
    request = Request(**{name: named[name] for name in Request._fields})
    return request, Operands(**{name: named[name] for name in Operands._fields})


def _for_each_tensor(roles: Sequence[str], by_argument: Sequence[Any]) -> list[Any]:
    """From a value for each argument of the schema, such as vmap's dims, to one for each tensor."""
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
    return list(backends.runner_for(request, operands)(operands, eager=False))


def _fake(*arguments: Any) -> list[Tensor]:
    request, operands = _call(*arguments)
    return list(describe(request, operands).new_results(operands.inputs[-1].new_empty))


def _with_derivatives(keys: Any, *given: Any) -> list[Tensor]:
    """The autograd kernel. Under torch.func it runs once for each level, as torch's own do."""
    request, operands = _call(*given)
    call = gradients.prepare(request, operands, run)
    forward = _torch.after_autograd(keys), *arguments(call.forward_request, operands)
    with _torch.below_autograd():
        results = tuple(torch.ops.gpuscan.run.default.redispatch(*forward))
    with _torch.one_level_of_autograd():
        return list(gradients.attacher(call, is_eager=False)(results, *flatten(operands)))


def _batched(
    request: Request, operands: Operands, dims: Sequence[int | None], *, size: int
) -> Results:
    """Each tensor's mapped dim, if it has one, becomes one more batch dim, in front."""
    roles = roles_of(operands)
    batched_tensors = list(zip(roles, flatten(operands), dims))

    def member(n: int) -> Operands:
        return unflatten(
            roles, [t if dim is None else t.select(dim, n) for _, t, dim in batched_tensors]
        )

    # One kernel call shares its offsets among all lines.
    if any(role in SEGMENT_ROLES and dim is not None for role, _, dim in batched_tensors):
        return tuple(map(torch.stack, zip(*[run(request, member(n)) for n in range(size)])))

    def meta(tensor: Tensor, dim: int | None) -> Tensor:
        shape = [size for n, size in enumerate(tensor.shape) if n != dim]
        return torch.empty(shape, dtype=tensor.dtype, device="meta")

    problem = describe(request, unflatten(roles, [meta(t, dim) for _, t, dim in batched_tensors]))
    rank, specs = len(problem.shape), problem.formula.specs_of(roles)

    def in_front(role: str, tensor: Tensor, dim: int | None, spec: TensorSpec) -> Tensor:
        if dim is None:
            return tensor
        own_rank = rank - len(problem.dims) * lacks_dims(role, spec) + len(spec.shape)
        return tensor.movedim(dim, 0)[(slice(None), *[None] * (own_rank + 1 - tensor.ndim))]

    batched = unflatten(
        roles, [in_front(*triple, spec) for triple, spec in zip(batched_tensors, specs)]
    )
    *others, last_input = batched.inputs
    whole = (*problem.shape, *problem.formula.inputs[-1].shape)
    if problem.formula.body:  # a loop's constants must stay small, and so their gradients
        whole = (*[1] * len(whole), *last_input.shape)[-len(whole) :]
    last_input = last_input.expand(size, *whole)
    shifted = tuple(dim + 1 for dim in resolved_dims(request.dims, rank))
    results = run(replace(request, dims=shifted), batched._replace(inputs=(*others, last_input)))
    kinds = zip(results, problem.result_shapes, problem.result_dtypes)
    return tuple([result.reshape(size, *shape).to(dtype) for result, shape, dtype in kinds])


def _vmap(info: Any, in_dims: tuple[Any, ...], *arguments: Any) -> tuple[list[Tensor], list[int]]:
    request, operands = _call(*arguments)
    dims = _for_each_tensor(roles_of(operands), in_dims)
    results = _batched(request, operands, dims, size=info.batch_size)
    return list(results), [0] * len(results)


def _old_vmap(*arguments: Any) -> list[Tensor]:
    """A tensor that is not mapped at this level comes with a new dim of size 1."""
    request, operands = _call(*arguments)
    level = max(map(_torch.old_vmap_level, flatten(operands)))
    tensors = [_torch.remove_old_batch_dim(tensor, level, 1, 0) for tensor in flatten(operands)]
    size = next((len(tensor) for tensor in tensors if len(tensor) != 1), 1)
    dims = [None if len(tensor) == 1 else 0 for tensor in tensors]
    tensors = [tensor[0] if len(tensor) == 1 else tensor for tensor in tensors]
    results = _batched(request, unflatten(roles_of(operands), tensors), dims, size=size)
    return [_torch.add_old_batch_dim(result, 0, level) for result in results]


_library = torch.library.Library("gpuscan", "DEF")
_library.define(f"run{_SCHEMA}", tags=[torch.Tag.pt2_compliant_tag])
_library.impl("run", _execute, "CompositeExplicitAutograd")
_library.impl("run", _with_derivatives, "Autograd", with_keyset=True)
_library.impl("run", _old_vmap, "Batched")
torch.library.register_fake("gpuscan::run", _fake, lib=_library)
torch.library.register_vmap("gpuscan::run", _vmap, lib=_library)
