"""DTensors given to the ordinary functions. Plain tensors beside them count as replicated."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from .. import masks
from ..calls.problem import describe
from ..calls.request import Operands, Request, Results, Run, flatten, replace, roles_of, unflatten
from . import sharded


def is_among(tensors: Sequence[Tensor]) -> bool:
    return any(isinstance(tensor, DTensor) for tensor in tensors)


def run(request: Request, operands: Operands, run_locally: Run) -> Results:
    """The last DTensor input decides the sharding, and the other operands are redistributed."""
    problem = describe(request, operands)
    if problem.formula.body:
        raise TypeError("a Loop, or sequential=True, takes no DTensor; pass its .to_local()")
    model = next(t for t in (*operands.inputs[::-1], *flatten(operands)) if isinstance(t, DTensor))
    rank, dims = len(problem.shape), problem.dims
    mesh = model.device_mesh
    if request.static_mask is not None:  # each rank needs another part of it
        operands = operands._replace(mask=masks.to_tensor(request.static_mask, model.device))
        request = replace(request, static_mask=None)

    # For each axis of the mesh, the problem's dim that stays sharded over it, or None to gather.
    roles = roles_of(operands)
    trailing = [len(spec.shape) for spec in problem.formula.specs_of(roles)]
    model_rank = model.ndim - next(
        n for n, tensor in zip(trailing, flatten(operands)) if tensor is model
    )
    split = [
        placement.dim % model.ndim + rank - model_rank
        if type(placement) is Shard and placement.dim % model.ndim < model_rank
        else None
        for placement in (model.placements if any(model is t for t in operands.inputs) else ())
    ] or [None] * mesh.ndim
    # A scanned or reduced dim can stay sharded over one axis, if the operator allows.
    split_along_line = [axis for axis, dim in enumerate(split) if dim in dims]
    sharded_axis = (
        split_along_line[0] if split_along_line and sharded.can_shard(request, operands) else None
    )
    split = [
        None if axis in split_along_line and axis != sharded_axis else d
        for axis, d in enumerate(split)
    ]

    def placements(own_dims: list[int], shape: Sequence[int]) -> list[Placement]:
        """For a tensor whose dims are the last of `own_dims`."""
        own = dict(zip(own_dims[len(own_dims) - len(shape) :], enumerate(shape)))
        return [
            Shard(own[dim][0]) if dim in own and own[dim][1] == problem.shape[dim] else Replicate()
            for dim in split
        ]

    every_dim = list(range(rank))
    line_dims = [dim for dim in every_dim if dim not in dims]

    def local(role: str, tensor: Tensor, trailing_rank: int) -> Tensor:
        own_dims = {"offsets": [], "order": [], "initial": line_dims}.get(role, every_dim)
        if not isinstance(tensor, DTensor):
            tensor = DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim, run_check=False)
        wanted = placements(
            own_dims, tensor.shape[: tensor.ndim - trailing_rank] if own_dims else ()
        )
        # Every rank reads a replicated operand, so each has a partial sum of its gradient.
        grads = [
            Partial() if placement.is_replicate() and dim is not None else placement
            for placement, dim in zip(wanted, split)
        ]
        return tensor.redistribute(mesh, wanted).to_local(grad_placements=grads)

    inputs = operands.inputs
    if len(inputs) > 1:  # so that a size of 1 in one input cannot hide an empty shard
        pairs = zip(inputs, problem.formula.inputs)
        inputs = tuple(
            x.expand(problem.shape + spec.shape) if x.ndim and spec.indexing != "segment" else x
            for x, spec in pairs
        )
    whole = flatten(operands._replace(inputs=inputs))
    shards = unflatten(roles, [local(*triple) for triple in zip(roles, whole, trailing)])

    if sharded_axis is None:
        results = run_locally(request, shards)
    elif request.reduce:
        results = sharded.reduce(
            request, shards, mesh.get_group(sharded_axis), run_locally, is_replicated=True
        )
    else:
        results = sharded.scan(request, shards, mesh.get_group(sharded_axis), run_locally)

    shape = torch.Size(problem.result_shape)
    if request.reduce:
        split = [None if dim in dims else dim for dim in split]
    placed = placements(every_dim if len(shape) == rank else line_dims, shape)
    return tuple(
        DTensor.from_local(
            result, mesh, placed, run_check=False, shape=like.shape, stride=like.stride()
        )
        for result, like in zip(results, problem.meta_results())
    )
