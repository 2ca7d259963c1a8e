"""Jagged nested tensors. A call runs on their packed values, with their offsets."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from ..auxiliary import scalars, segments
from ..calls.request import Operands, Request, Results, Run, map_operands, replace, resolved_dims
from ..calls.shapes import check_broadcasts, guard_or_false
from ..operators import texts, traits_of
from . import carry as carries
from . import loops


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

    def for_segments(self, name: str, tensor: Tensor, trailing: tuple[int, ...]) -> Tensor:
        """From a state for each sequence to one for each segment. The gaps get zeros."""
        lines = [
            size for dim, size in enumerate(self.like.shape[: self.rank]) if dim != self.ragged
        ]
        check_broadcasts(f"{name} (which leaves out dim)", tensor.shape, (*lines, *trailing))
        tensor = scalars.to_device(tensor, self.like.device)
        tensor = tensor[(None,) * (len(lines) + len(trailing) - tensor.ndim)]
        tensor = tensor.expand(lines[0], *tensor.shape[1:])
        segments = self.offsets.shape[0] - 1
        zeros = tensor.new_zeros((segments, *tensor.shape[1:]))
        return zeros.slice_scatter(tensor, 0, 1, segments - 1, self.step).movedim(
            0, self.ragged - 1
        )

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


def _on_values(
    request: Request,
    values: Operands,
    packing: Packing,
    *,
    run: Run,
    carry: Results,
    in_order: bool,
) -> Results:
    """Any states follow the results, with an entry for each segment."""
    initial, trailing = values.initial, texts.trailing_dims(request.operator)[1]

    def for_segments(name: str, states: Results) -> Results:
        return tuple([packing.for_segments(name, *pair) for pair in zip(states, trailing)])

    starts = for_segments("carry", carry)
    is_shared = all([x.ndim - len(own) < packing.rank - 1 for x, own in zip(initial, trailing)])
    if in_order:
        values = replace(values, initial=initial if is_shared else for_segments("initial", initial))
        return loops.scan(request, values, run, carry=starts, by_segment=True)
    if is_shared and len(carry) == 0 and not request.return_carry:
        return run(request, values)
    if is_shared:
        return carries.scan(request, values, run, carry=starts or None, by_segment=True)
    # Each sequence has its own `initial`, which a reset may need at any position.
    pairs = zip(carries.with_dim(request, initial, packing.ragged, packing.rank), trailing)
    restart = tuple([packing.values_of("initial", start, own) for start, own in pairs])
    if request.return_carry:  # an empty sequence returns it
        starts = starts or for_segments("initial", initial)
    values = replace(values, initial=())
    return carries.scan(request, values, run, carry=starts, by_segment=True, restart=restart)


def _along_sequences(
    request: Request, values: Operands, packing: Packing, **options: Any
) -> Results:
    """A scan along the ragged dim, or a loop's reduction. `options` are those of `_on_values`."""
    dim = packing.ragged - 1
    values = replace(values, offsets=packing.offsets)
    results = _on_values(replace(request, dims=(dim,)), values, packing, **options)
    parts = carries.count(request.operator) * (request.return_carry or request.reduce)
    shown, states = results[: len(results) - parts], results[len(results) - parts :]
    if traits_of(request.operator).returns_positions:
        shown = (shown[0], packing.from_starts(shown[1], False))
    states = tuple([packing.by_sequence(state, dim) for state in states])
    if request.keepdim:
        states = tuple([state.unsqueeze(packing.ragged) for state in states])
    return (*[packing.jagged(result) for result in shown], *states)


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
    if operands.offsets is not None or request.include_initial:
        raise ValueError(
            "offsets and include_initial do not go with a jagged tensor, nor do groups; "
            "pass its .values()"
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


def run(
    request: Request,
    operands: Operands,
    run_dense: Run,
    *,
    carry: Results = (),
    in_order: bool = False,
) -> Results:
    """A carry has an entry for each sequence, along dim 0, and lacks the ragged dim."""
    packing, values = unpacked(request, operands)
    dims = checked_dims(request, packing)
    if in_order:
        loops.one_dim_of(request, packing.rank)
    if packing.ragged in dims and texts.uses_position(request.operator):
        raise ValueError(
            "position() would count across a jagged tensor's sequences; pass its .values() and "
            "offsets= if you want that, or else pass each element's position as an input"
        )
    if packing.ragged in dims and request.reduce and not in_order:
        return _reduce(request, values, packing, dims, run_dense)
    values = replace(values, initial=operands.initial)
    if packing.ragged in dims:
        return _along_sequences(
            request, values, packing, run=run_dense, carry=carry, in_order=in_order
        )
    if len(carry) > 0 or request.return_carry or any([start.ndim for start in operands.initial]):
        raise ValueError(
            "unless dim is the ragged one, initial must be a number and there is no carry; "
            "pass .values()"
        )
    gone = [dim for dim in dims if dim < packing.ragged and request.reduce and not request.keepdim]
    request = replace(request, dims=tuple([dim - 1 for dim in dims]))
    results = loops.scan(request, values, run_dense) if in_order else run_dense(request, values)
    return tuple([packing.jagged(result, packing.ragged - len(gone)) for result in results])
