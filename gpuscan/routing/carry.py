"""Scans in tree order that continue from a carry, or that return one.

A kernel starts every segment from one initial value. Where a line or a segment must start from
another, or a carry is not simply the last state, `operators/segmented.py` rewrites the operator.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _torch
from ..auxiliary import masks, segments
from ..calls.problem import check_line_operands, input_shape
from ..calls.request import Operands, Request, Results, Run, replace, resolved_dims
from ..calls.shapes import check_broadcasts, guard_or_false, leading, with_length
from ..operators import rewrites, texts
from ..operators.segmented import Flags, Segmenting, segmented
from . import loops
from .kinds import Kinds, flag_dtypes, formula_of_kinds, kinds_of


@_torch.constant_under_compile
@_torch.cached
def count(operator: str) -> int:
    """How many tensors its carry has."""
    return len(texts.trailing_dims(operator)[1])


def is_last_state(request: Request, operands: Operands, out: Results) -> bool:
    """Whether any carry that is asked for is simply the state at a line's last element."""
    if not request.return_carry:
        return True
    has_segments = operands.resets is not None or operands.offsets is not None
    is_shifted = request.exclusive or request.include_initial
    return not (
        len(out) > 0
        or has_segments
        or is_shifted
        or guard_or_false(operands.inputs[-1].numel() == 0)
    )


def split_off(results: Results, operator: str, dim: int | None) -> tuple[Any, ...]:
    """The last results are the carries. They become one tuple, and lose `dim` if that is given."""
    shown = len(results) - count(operator)
    if dim is None:
        return (*results[:shown], results[shown:])
    trailing = texts.trailing_dims(operator)[1]
    carries = [x.squeeze(dim - len(own) * (dim < 0)) for x, own in zip(results[shown:], trailing)]
    return (*results[:shown], tuple(carries))


def with_dim(request: Request, initial: Results, dim: int, rank: int) -> Results:
    """Initial values, shaped to broadcast with the inputs. One that keeps `dim` stays as it is."""
    pairs = zip(initial, texts.trailing_dims(request.operator)[1])
    return tuple(
        [
            x[(None,) * (rank - 1 + len(own) - x.ndim)].unsqueeze(dim)
            if 0 < x.ndim < rank + len(own)
            else x
            for x, own in pairs
        ]
    )


@_torch.constant_under_compile
@_torch.cached
def _segmented_text(
    request_fields: tuple[Any, ...],
    kinds: tuple[Kinds, ...],
    options: tuple[Any, ...],
    indexings: tuple[Any, ...],
) -> str:
    """`kinds` are those of the inputs, and of what the line, restarts and segments begin from.

    `indexings` has that of the carry that is returned, and then of each part of the segments' own.
    """
    request, (inputs, *starts), (returned, *given) = Request(*request_fields), kinds, indexings
    of_line, of_restarts, of_carries = (
        formula_of_kinds(request_fields, inputs, start) for start in starts
    )
    outputs = [
        s._replace(indexing=returned) if s.indexing == "last" else s for s in of_line.outputs
    ]
    carries = [
        spec._replace(indexing="segment") if indexing == "segment" else spec
        for spec, indexing in zip(of_carries.initials, given)
    ]
    flags, has_offsets, has_order, begins_alike = options
    formula = segmented(
        of_line._replace(outputs=tuple(outputs)),
        Segmenting(
            flags=Flags(*flags),
            exclusive=request.exclusive,
            reverse=request.reverse,
            has_offsets=has_offsets,
            has_tail=has_offsets and not has_order,
            begins_alike=begins_alike,
        ),
        of_restarts=of_restarts,
        of_carries=of_carries._replace(initials=tuple(carries)) if carries else None,
    )
    return rewrites.simplified(formula).to_text()


def _in_order(request: Request, operands: Operands, run: Run, **options: Any) -> Results:
    """For calls without elements, where order does not matter. A loop writes their carries."""
    plain = replace(request, strategy=None, block_size=None, warps=None)
    return loops.scan(plain, operands, run, **options)


def _with_empty_segments(
    request: Request, operands: Operands, run: Run, *, carry: Results, ends: Results
) -> Results:
    """An empty segment has no element at which to write its carry. It ends as it began."""
    offsets, rank = operands.offsets, len(input_shape(request.operator, operands.inputs))
    (dim,) = resolved_dims(request.dims, rank)
    assert offsets is not None
    nothing = loops.without_elements(request.operator, operands.inputs, dim)
    starts = _in_order(
        replace(request, static_mask=None),
        Operands(nothing, offsets=torch.zeros_like(offsets), initial=operands.initial),
        run,
        carry=carry,
        by_segment=True,
    )
    is_empty = offsets[1:] == offsets[:-1]
    pairs = zip(starts[-len(ends) :], ends)
    return tuple([torch.where(segments.along(is_empty, dim, b.ndim), a, b) for a, b in pairs])


def _bounds(offsets: Tensor | None, *, is_highest: bool) -> tuple[Tensor | None, Tensor | None]:
    """Those of the lowest or the highest segment."""
    if offsets is None or guard_or_false(offsets.shape[0] == 1):
        return None, None
    return (offsets[-2], offsets[-1]) if is_highest else (offsets[0], offsets[1])


def _check_carries(
    request: Request, carry: Results, indexings: tuple[str, ...], by_segment: tuple[int, ...]
) -> None:
    """`by_segment` is the inputs' shape, with the number of segments along `dim`."""
    (dim,) = resolved_dims(request.dims, len(by_segment))
    by_line = (*by_segment[:dim], *by_segment[dim + 1 :])
    for part, own, indexing in zip(carry, texts.trailing_dims(request.operator)[1], indexings):
        shape = by_segment if indexing == "segment" else by_line
        check_broadcasts("a carry for each segment", leading("carry", part.shape, own), shape)


def scan(
    request: Request,
    operands: Operands,
    run: Run,
    *,
    carry: Results | None = None,
    by_segment: bool = False,
    restart: Results | None = None,
) -> Results:
    """Lines begin from `carry`, or segments if it keeps `dim`. All else begins from `restart`.

    Both default to `operands.initial`, but `restart` broadcasts with the inputs. A carry that is
    asked for follows the results. It keeps `dim`, with size 1 unless it is `by_segment`.
    """
    inputs, resets, offsets = operands.inputs, operands.resets, operands.offsets
    shape = input_shape(request.operator, inputs)
    (dim,) = resolved_dims(request.dims, len(shape))
    rank, length = len(shape) or 1, shape[dim] if shape else 1
    check_line_operands(request, operands, shape, (dim,))
    indexings = loops.indexings(request.operator, carry or (), rank, offsets)
    parts = count(request.operator) * request.return_carry
    if guard_or_false(length == 0):
        results = _in_order(request, operands, run, carry=carry or (), by_segment=by_segment)
        cut = len(results) - parts * (not by_segment)
        return (*results[:cut], *[last.unsqueeze(dim) for last in results[cut:]])

    line_start, segment_starts = operands.initial if carry is None else carry, ()
    if offsets is not None and "segment" in indexings:
        _check_carries(
            request, line_start, indexings, with_length(shape, dim, offsets.shape[0] - 1)
        )
        line_start, segment_starts = (), with_dim(request, line_start, dim, rank)  # type: ignore[assignment]
    check_line_operands(request, replace(operands, initial=line_start), shape, (dim,))
    writes_segments = request.return_carry and (by_segment or len(segment_starts) > 0)

    # A line's own carry depends on whether the segments at its ends are empty.
    continues, last = carry is not None and len(segment_starts) == 0, 0 if request.reverse else -1
    of_first = _bounds(offsets if continues else None, is_highest=request.reverse)
    returns_line = request.return_carry and not writes_segments
    # One segment alone continues from the carry, and so ends with that if it is empty.
    has_one = offsets is not None and guard_or_false(offsets.shape[0] == 2)
    of_last = _bounds(
        offsets if returns_line and not has_one else None, is_highest=not request.reverse
    )
    request, operands = masks.as_operand(request, operands, run)
    flags = operands.mask, resets, *of_first, *of_last
    if resets is None and offsets is None:
        restart = ()
    elif restart is None:
        restart = with_dim(request, operands.initial, dim, rank)

    # Under include_initial, the last result comes after the last element.
    returned = "segment" if writes_segments else "own" if request.include_initial else "last"
    text = _segmented_text(
        tuple(request),
        (kinds_of(inputs), kinds_of(line_start), kinds_of(restart), kinds_of(segment_starts)),
        (flag_dtypes(flags), offsets is not None, operands.order is not None, carry is None),
        (returned, *indexings),
    )
    given = (*[flag for flag in flags if flag is not None], *restart, *segment_starts, *inputs)
    results = run(
        replace(request, operator=text),
        Operands(given, offsets=offsets, order=operands.order, initial=line_start),
    )
    shown, ends = results[: len(results) - parts], results[len(results) - parts :]
    if writes_segments:
        ends = _with_empty_segments(request, operands, run, carry=carry or (), ends=ends)
    if returned != "last" and not by_segment:
        ends = tuple([states.select(dim, last).unsqueeze(dim).clone() for states in ends])
    return (*shown, *ends)
