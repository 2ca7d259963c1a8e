"""DTensors given to the ordinary functions. Plain tensors beside them count as replicated."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from .. import masks
from ..backends import elements, stages
from ..calls.problem import describe
from ..calls.request import Operands, Request, Results, Run, changed, flat, gathered, roles_of
from . import sharded


def is_among(tensors: Sequence[Tensor]) -> bool:
    return any(isinstance(each, DTensor) for each in tensors)


def run(request: Request, operands: Operands, run_locally: Run) -> Results:
    problem = describe(request, operands)
    lead = next(t for t in (*operands.inputs[::-1], *flat(operands)) if isinstance(t, DTensor))
    rank, dims = len(problem.shape), problem.dims
    mesh = lead.device_mesh
    if request.static_mask is not None:  # each rank needs another part of it
        operands = operands._replace(mask=masks.to_tensor(request.static_mask, lead.device))
        request = changed(request, static_mask=None)

    # For each dim of the mesh, the problem's dim that stays split over it; the rest are gathered.
    roles = roles_of(operands)
    trailing = [len(port.shape) for port in elements.ports(problem.formula, roles)]
    lead_rank = lead.ndim - next(n for n, each in zip(trailing, flat(operands)) if each is lead)
    split = [
        each.dim % lead.ndim + rank - lead_rank
        if type(each) is Shard and each.dim % lead.ndim < lead_rank
        else None
        for each in (lead.placements if any(lead is t for t in operands.inputs) else ())
    ] or [None] * mesh.ndim
    along = [axis for axis, dim in enumerate(split) if dim in dims]
    shared_axis = along[0] if along and sharded.can_shard(request, operands) else None
    split = [None if axis in along and axis != shared_axis else d for axis, d in enumerate(split)]

    def placements(own_dims: list[int], shape: Sequence[int]) -> list[Placement]:
        """For a tensor whose dims are the last of `own_dims`."""
        own = dict(zip(own_dims[len(own_dims) - len(shape) :], enumerate(shape)))
        return [
            Shard(own[dim][0]) if dim in own and own[dim][1] == problem.shape[dim] else Replicate()
            for dim in split
        ]

    every_dim = list(range(rank))
    line_dims = [dim for dim in every_dim if dim not in dims]

    def local(role: str, tensor: Tensor, own_rank: int) -> Tensor:
        own_dims = {"offsets": [], "initial": line_dims}.get(role, every_dim)
        if not isinstance(tensor, DTensor):
            tensor = DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim, run_check=False)
        wanted = placements(own_dims, tensor.shape[: tensor.ndim - own_rank] if own_dims else ())
        # What every rank reads gets a part of its gradient from each.
        grads = [
            Partial() if each.is_replicate() and dim is not None else each
            for each, dim in zip(wanted, split)
        ]
        return tensor.redistribute(mesh, wanted).to_local(grad_placements=grads)

    inputs = operands.inputs
    if len(inputs) > 1:  # so that a size of 1 in one input cannot hide an empty shard
        pairs = zip(inputs, problem.formula.inputs)
        inputs = tuple(
            x.expand(problem.shape + port.shape) if x.ndim and port.reach != "segment" else x
            for x, port in pairs
        )
    whole = flat(operands._replace(inputs=inputs))
    shards = gathered(roles, [local(*each) for each in zip(roles, whole, trailing)])

    if shared_axis is None:
        results = run_locally(request, shards)
    elif request.reduce:
        results = sharded.reduce(request, shards, mesh.get_group(shared_axis), run_locally, True)
    else:
        results = sharded.scan(request, shards, mesh.get_group(shared_axis), run_locally)

    shape = torch.Size(problem.result_shape)
    if request.reduce:
        split = [None if dim in dims else dim for dim in split]
    placed = placements(every_dim if len(shape) == rank else line_dims, shape)
    return tuple(
        DTensor.from_local(
            each, mesh, placed, run_check=False, shape=like.shape, stride=like.stride()
        )
        for each, like in zip(results, stages.blank_results(problem))
    )
