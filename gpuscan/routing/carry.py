"""Scans whose lines begin otherwise than their segments do, or that hand their state on."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _torch, dtypes
from ..calls import segments
from ..calls.arguments import mask_as_tensor
from ..calls.problem import check_line_operands, formula_of, input_shape, surely
from ..calls.request import Operands, Request, Results, Run, changed, resolved_dims
from ..operators import rewrites, texts
from ..operators.segmented import Flags, segmented

Kinds = tuple[tuple[int, torch.dtype], ...]  # ranks and dtypes: all that a formula depends on


def kinds_of(tensors: Results) -> Kinds:
    return tuple([(each.ndim, each.dtype) for each in tensors])


def blanks(kinds: Kinds) -> Results:
    return tuple([torch.empty((1,) * rank, dtype=dtype, device="meta") for rank, dtype in kinds])


def flag_dtypes(flags: tuple[Tensor | None, ...]) -> tuple[str | None, ...]:
    return tuple([None if each is None else dtypes.name(each.dtype) for each in flags])


def with_dim(request: Request, initial: Results, dim: int, rank: int) -> Results:
    """Initial values, shaped to broadcast with the inputs."""
    pairs = zip(initial, texts.trailing_dims(request.operator)[1])
    return tuple(
        [
            x[(None,) * (rank - 1 + len(own) - x.ndim)].unsqueeze(dim) if x.ndim else x
            for x, own in pairs
        ]
    )


@_torch.constant_under_compile
@_torch.cached
def _text(
    fields: tuple[Any, ...],
    flags: tuple[Any, ...],
    inputs: Kinds,
    fresh: Kinds,
    front: Kinds,
    has_own_front: bool,
) -> str:
    request = Request(*fields)
    later, whole = (
        formula_of(request, Operands(blanks(inputs), initial=blanks(each)))
        for each in (fresh, front)
    )
    first = None if has_own_front else "is_highest" if request.reverse else "is_lowest"
    formula = segmented(whole, Flags(*flags), later, request.exclusive, first)
    if request.include_initial:  # its last result comes after the last element
        outputs = tuple([each._replace(reach="own") for each in formula.outputs])
        formula = formula._replace(outputs=outputs)
    return rewrites.simplified(formula).to_text()


def _marks(
    request: Request, offsets: Tensor, length: int, has_own_front: bool, run: Run
) -> tuple[Tensor, Tensor]:
    """As `Flags` describes them. An empty first segment uses up a line's own front."""
    zeros = torch.zeros((), dtype=torch.uint8, device=offsets.device).expand(length)
    starts = Request("prod", (0,), exclusive=True, reverse=request.reverse, dtype=torch.uint8)
    (marks,) = run(starts, Operands((zeros,), offsets=offsets))
    first, last = (-1, 0) if request.reverse else (0, -1)
    is_empty = offsets[1:] == offsets[:-1]
    if has_own_front:
        marks[first] -= (~is_empty[first]).to(torch.uint8)
    return marks, is_empty[last]


def scan(
    request: Request,
    operands: Operands,
    run: Run,
    front: Results | None,
    fresh: Results | None = None,
) -> Results:
    """Lines begin from `front`, and later segments from `fresh`, which broadcasts with the inputs.

    For either, None means `operands.initial`. A carry that is asked for keeps `dim`, of size 1.
    """
    inputs, mask, resets, offsets, initial, _ = operands
    shape = input_shape(request.operator, inputs)
    (dim,) = resolved_dims(request.dims, len(shape))
    for each in (initial, front or ()):
        check_line_operands(request, changed(operands, initial=each), shape, (dim,))
    rank, length = len(shape) or 1, shape[dim] if shape else 1
    start = initial if front is None else front
    if request.return_carry and not request.include_initial and surely(length == 0):
        if offsets is not None and offsets.shape[0] > 2:  # a later segment begins afresh
            start = initial
        count = len(texts.trailing_dims(request.operator)[1])
        nothing = changed(request, include_initial=True, exclusive=False, static_mask=None)
        kept = scan(nothing, Operands(inputs, initial=start), run, None)[-count:]
        return run(changed(request, return_carry=False), operands) + kept

    marks = ends_empty = None
    if offsets is not None and not surely(length == 0):
        marks, ends_empty = _marks(request, offsets, length, front is not None, run)
        marks = segments.along(marks, dim, rank)
    if request.static_mask is not None:
        mask = mask_as_tensor(request.static_mask, inputs[-1].device, run)
    flags = (mask, resets, marks, ends_empty if request.return_carry else None)
    if resets is None and marks is None:
        fresh = ()
    elif fresh is None:
        fresh = with_dim(request, initial, dim, rank)
    request = changed(request, static_mask=None)
    kinds = kinds_of(inputs), kinds_of(fresh), kinds_of(start)
    text = _text(tuple(request), flag_dtypes(flags), *kinds, front is not None)
    given = (*[each for each in flags if each is not None], *fresh, *inputs)
    results = run(changed(request, operator=text), Operands(given, initial=start))
    if not (request.include_initial and request.return_carry):
        return results
    count, end = len(texts.trailing_dims(request.operator)[1]), 0 if request.reverse else length
    return results[:-count] + tuple([each.narrow(dim, end, 1).clone() for each in results[-count:]])
