"""Jagged nested tensors. A call runs on their packed values, with their offsets."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .. import _torch
from ..auxiliary import segments
from ..calls.request import Operands, Request, Results, Run, map_operands, replace, resolved_dims
from ..calls.shapes import check_broadcasts, guard_or_false
from ..operators import texts, traits_of
from . import carry


def is_among(tensors: list[Tensor]) -> bool:
    return any([tensor.layout == torch.jagged for tensor in tensors])


class Packing:
    """How a jagged tensor lies in its values, which lack its first dim.

    The values may have gaps before, between and after the sequences. Each is a segment too.
    """

    def __init__(self, like: Tensor, rank: int) -> None:
        self.like, self.rank = like, rank
        self.ragged = _torch.ragged_dim(like)
        self.length = like.values().shape[self.ragged - 1]
        bounds, lengths = like.offsets(), like.lengths()  # type: ignore[attr-defined]
        self.starts, self.step = bounds[:-1], 1 if lengths is None else 2
        if lengths is not None:
            bounds = torch.stack([self.starts, self.starts + lengths], 1).flatten()
        self.offsets = torch.cat([bounds.new_zeros(1), bounds, bounds.new_full((1,), self.length)])

    def _spread(self, by_sequence: Tensor) -> Tensor:
        """From one entry for each sequence, along dim 0, to one for each position."""
        sequence_ids = segments.segment_ids(torch.cat([self.starts, self.starts[-1:]]), self.length)
        return by_sequence.index_select(0, sequence_ids)

    def values_of(self, name: str, tensor: Tensor, trailing: tuple[int, ...] = ()) -> Tensor:
        like, ragged = self.like, self.ragged
        if tensor.layout == torch.jagged:
            is_alike = _torch.ragged_dim(tensor) == ragged
            if not (is_alike and tensor.shape[ragged] == like.shape[ragged]):
                raise ValueError(
                    f"{name} is ragged in another way than the input; make both with "
                    "torch.nested.nested_tensor_from_jagged, from the very same offsets"
                )
            if tensor.ndim != self.rank + len(trailing):
                raise ValueError(f"{name} is jagged, so it needs {self.rank} dims; unsqueeze it")
            return tensor.values()
        if tensor.ndim == len(trailing):
            return tensor
        each_line = [1 if dim == ragged else like.shape[dim] for dim in range(self.rank)]
        check_broadcasts(f"{name}, being dense,", tensor.shape, (*each_line, *trailing))
        tensor = tensor[(None,) * (self.rank + len(trailing) - tensor.ndim)]
        if guard_or_false(tensor.shape[0] == 1):
            return tensor[0]
        return self._spread(tensor.squeeze(ragged)).movedim(0, ragged - 1)

    def jagged(self, values: Tensor, ragged: int | None = None) -> Tensor:
        return _torch.jagged_like(self.like, values, ragged or self.ragged)

    def by_sequence(self, totals: Tensor, dim: int) -> Tensor:
        return totals.movedim(dim, 0)[1 : -1 : self.step]

    def from_starts(self, indices: Tensor, is_by_sequence: bool) -> Tensor:
        """Positions in the values become positions in each sequence."""
        if is_by_sequence:
            starts = segments.along(self.starts, 0, indices.ndim)
        else:
            starts = segments.along(self._spread(self.starts), self.ragged - 1, indices.ndim)
        return torch.where(indices < 0, indices, indices - starts)


def packing_of(operator: str, inputs: Results) -> Packing:
    for input, own in list(zip(inputs, texts.trailing_dims(operator)[0]))[::-1]:
        if input.layout == torch.jagged:
            return Packing(input, input.ndim - len(own))
    raise TypeError("an option is jagged and the input is not; pass its .values() and offsets=")


def _scan(
    request: Request, given: Operands, values: Operands, packing: Packing, run: Run
) -> Results:
    request = replace(request, dims=(packing.ragged - 1,))
    values = replace(values, offsets=packing.offsets)
    trailing = texts.trailing_dims(request.operator)[1]
    if all(
        [start.ndim - len(own) < packing.rank - 1 for start, own in zip(given.initial, trailing)]
    ):
        results = run(request, replace(values, initial=given.initial))
    else:  # each sequence has its own
        pairs = zip(carry.with_dim(request, given.initial, packing.ragged, packing.rank), trailing)
        starts = tuple([packing.values_of("initial", start, own) for start, own in pairs])
        results = carry.scan(request, values, run, line_start=(), segment_start=starts)
    if traits_of(request.operator).returns_positions:
        results = (results[0], packing.from_starts(results[1], False))
    return tuple([packing.jagged(result) for result in results])


def _reduce(
    request: Request, values: Operands, packing: Packing, dims: tuple[int, ...], run: Run
) -> Results:
    """Other reduced dims are flattened into the ragged one."""
    others = [dim - 1 for dim in dims if dim not in (0, packing.ragged)]
    if traits_of(request.operator).returns_positions and len(dims) > 1:
        raise ValueError(f"{request.operator} of a jagged tensor takes one dim; name it with dim=")
    if 0 in dims:
        ids = segments.segment_ids(packing.offsets, packing.length)
        is_inside = (ids > 0) & (ids < len(packing.offsets) - 2)
        is_inside &= (ids - 1) % packing.step == 0
        mask = segments.along(is_inside, packing.ragged - 1, packing.rank - 1)
        mask = mask if values.mask is None else mask & values.mask.bool()
        found = run(
            replace(request, dims=tuple([dim - 1 for dim in dims[1:]])), replace(values, mask=mask)
        )
        return tuple([result[None] if request.keepdim else result for result in found])

    dim, offsets = packing.ragged - 1, packing.offsets
    if others:
        shape = packing.like.values().shape[: packing.rank - 1]
        trailing = iter(texts.trailing_dims(request.operator)[0])

        def flattened(role: str, tensor: Tensor) -> Tensor:
            own = next(trailing) if role == "inputs" else ()
            if tensor.ndim == 0:
                return tensor
            front = tuple(range(1 + len(others)))
            return tensor.expand(*shape, *own).movedim((dim, *others), front).flatten(0, front[-1])

        values = map_operands(values, flattened)
        dim, offsets = 0, offsets * math.prod([shape[other] for other in others])
    results = []
    for total in run(replace(request, dims=(dim,)), replace(values, offsets=offsets)):
        total = packing.by_sequence(total, dim)
        total = (
            packing.from_starts(total, True)
            if traits_of(request.operator).returns_positions
            else total
        )
        for kept in dims if request.keepdim else ():
            total = total.unsqueeze(kept)
        results.append(total)
    return tuple(results)


def unpacked(request: Request, operands: Operands) -> tuple[Packing, Operands]:
    """The packing, and the operands as dense values. The initial values are left out."""
    if operands.offsets is not None or request.include_initial or request.return_carry:
        raise ValueError(
            "offsets, include_initial and carry do not go with a jagged tensor; pass its .values()"
        )
    packing, trailing = packing_of(request.operator, operands.inputs), texts.trailing_dims
    pairs = zip(operands.inputs, trailing(request.operator)[0])
    inputs = tuple([packing.values_of("an input", input, own) for input, own in pairs])
    mask, resets = [
        None if flags is None else packing.values_of(name, flags)
        for name, flags in (("mask", operands.mask), ("resets", operands.resets))
    ]
    return packing, Operands(inputs, mask, resets, scalars=operands.scalars)


def checked_dims(request: Request, packing: Packing) -> tuple[int, ...]:
    dims = resolved_dims(request.dims, packing.rank)
    if 0 in dims and packing.ragged not in dims:
        raise ValueError(
            f"a jagged tensor's sequences differ in length, so dim 0 can only be reduced together "
            f"with the ragged dim, {packing.ragged}; name another dim, or see .to_padded_tensor()"
        )
    return dims


def run(request: Request, operands: Operands, run_dense: Run) -> Results:
    packing, values = unpacked(request, operands)
    dims = checked_dims(request, packing)
    if packing.ragged in dims and texts.uses_position(request.operator):
        raise ValueError(
            "position() would count across a jagged tensor's sequences; pass its .values() and "
            "offsets= if you want that, or else pass each element's position as an input"
        )
    if packing.ragged in dims and request.reduce:
        return _reduce(request, values, packing, dims, run_dense)
    if packing.ragged in dims:
        return _scan(request, operands, values, packing, run_dense)
    if any([start.ndim for start in operands.initial]):
        raise ValueError(
            "initial must be a number, unless dim is the ragged one; or pass .values()"
        )
    gone = [dim for dim in dims if dim < packing.ragged and request.reduce and not request.keepdim]
    request = replace(request, dims=tuple([dim - 1 for dim in dims]))
    results = run_dense(request, replace(values, initial=operands.initial))
    return tuple([packing.jagged(result, packing.ragged - len(gone)) for result in results])
