"""Jagged nested tensors. A call runs on their packed values, with their offsets."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .. import _torch
from ..calls import segments
from ..calls.problem import check_broadcasts, surely
from ..calls.request import Operands, Request, Results, Run, changed, mapped, resolved_dims
from ..operators import texts
from . import carry

_INDEXED = ("argmax", "argmin", "cummax", "cummin")  # their last result counts positions


def is_among(tensors: list[Tensor]) -> bool:
    return any([each.layout == torch.jagged for each in tensors])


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
        owners = segments.numbers(torch.cat([self.starts, self.starts[-1:]]), self.length)
        return by_sequence.index_select(0, owners)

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
        if surely(tensor.shape[0] == 1):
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
    for each, own in list(zip(inputs, texts.trailing_dims(operator)[0]))[::-1]:
        if each.layout == torch.jagged:
            return Packing(each, each.ndim - len(own))
    raise TypeError("an option is jagged and the input is not; pass its .values() and offsets=")


def _scan(request: Request, given: Operands, values: Operands, way: Packing, run: Run) -> Results:
    request = changed(request, dims=(way.ragged - 1,))
    values = changed(values, offsets=way.offsets)
    trailing = texts.trailing_dims(request.operator)[1]
    if all([each.ndim - len(own) < way.rank - 1 for each, own in zip(given.initial, trailing)]):
        results = run(request, changed(values, initial=given.initial))
    else:  # each sequence has its own
        pairs = zip(carry.with_dim(request, given.initial, way.ragged, way.rank), trailing)
        fresh = tuple([way.values_of("initial", each, own) for each, own in pairs])
        results = carry.scan(request, values, run, (), fresh)
    if request.operator in _INDEXED:
        results = (results[0], way.from_starts(results[1], False))
    return tuple([way.jagged(each) for each in results])


def _reduce(
    request: Request, values: Operands, way: Packing, dims: tuple[int, ...], run: Run
) -> Results:
    """Other reduced dims are flattened into the ragged one."""
    others = [dim - 1 for dim in dims if dim not in (0, way.ragged)]
    if request.operator in _INDEXED and len(dims) > 1:
        raise ValueError(f"{request.operator} of a jagged tensor takes one dim; name it with dim=")
    if 0 in dims:
        dropped = segments.numbers(way.offsets, way.length)
        is_inside = (dropped > 0) & (dropped < len(way.offsets) - 2)
        is_inside &= (dropped - 1) % way.step == 0
        mask = segments.along(is_inside, way.ragged - 1, way.rank - 1)
        mask = mask if values.mask is None else mask & values.mask.bool()
        found = run(
            changed(request, dims=tuple([dim - 1 for dim in dims[1:]])), changed(values, mask=mask)
        )
        return tuple([each[None] if request.keepdim else each for each in found])

    dim, offsets = way.ragged - 1, way.offsets
    if others:
        shape = way.like.values().shape[: way.rank - 1]
        trailing = iter(texts.trailing_dims(request.operator)[0])

        def flattened(role: str, tensor: Tensor) -> Tensor:
            own = next(trailing) if role == "inputs" else ()
            if tensor.ndim == 0:
                return tensor
            front = tuple(range(1 + len(others)))
            return tensor.expand(*shape, *own).movedim((dim, *others), front).flatten(0, front[-1])

        values = mapped(values, flattened)
        dim, offsets = 0, offsets * math.prod([shape[each] for each in others])
    results = []
    for each in run(changed(request, dims=(dim,)), changed(values, offsets=offsets)):
        each = way.by_sequence(each, dim)
        each = way.from_starts(each, True) if request.operator in _INDEXED else each
        for kept in dims if request.keepdim else ():
            each = each.unsqueeze(kept)
        results.append(each)
    return tuple(results)


def unpacked(request: Request, operands: Operands) -> tuple[Packing, Operands]:
    """Without the initial values."""
    if operands.offsets is not None or request.include_initial or request.return_carry:
        raise ValueError(
            "offsets, include_initial and carry do not go with a jagged tensor; pass its .values()"
        )
    way, trailing = packing_of(request.operator, operands.inputs), texts.trailing_dims
    pairs = zip(operands.inputs, trailing(request.operator)[0])
    inputs = tuple([way.values_of("an input", each, own) for each, own in pairs])
    mask, resets = [
        None if each is None else way.values_of(name, each)
        for name, each in (("mask", operands.mask), ("resets", operands.resets))
    ]
    return way, Operands(inputs, mask, resets, if_empty=operands.if_empty)


def checked_dims(request: Request, way: Packing) -> tuple[int, ...]:
    dims = resolved_dims(request.dims, way.rank)
    if 0 in dims and way.ragged not in dims:
        raise ValueError(
            f"a jagged tensor's sequences differ in length, so dim 0 can only be reduced together "
            f"with the ragged dim, {way.ragged}; name another dim, or see .to_padded_tensor()"
        )
    return dims


def run(request: Request, operands: Operands, run_dense: Run) -> Results:
    way, values = unpacked(request, operands)
    dims = checked_dims(request, way)
    if way.ragged in dims and request.reduce:
        return _reduce(request, values, way, dims, run_dense)
    if way.ragged in dims:
        return _scan(request, operands, values, way, run_dense)
    if any([each.ndim for each in operands.initial]):
        raise ValueError(
            "initial must be a number, unless dim is the ragged one; or pass .values()"
        )
    gone = [dim for dim in dims if dim < way.ragged and request.reduce and not request.keepdim]
    request = changed(request, dims=tuple([dim - 1 for dim in dims]))
    results = run_dense(request, changed(values, initial=operands.initial))
    return tuple([way.jagged(each, way.ragged - len(gone)) for each in results])
