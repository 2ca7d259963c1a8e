"""Scans that continue from a carry, or that return one.

A kernel starts every segment from one initial value. Where a line must start from another, or its
carry is not simply its last state, the operator is rewritten by `operators/segmented.py`.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _torch, dtypes
from ..auxiliary import masks, segments
from ..calls.problem import check_line_operands, formula_of, input_shape
from ..calls.request import Operands, Request, Results, Run, replace, resolved_dims
from ..calls.shapes import guard_or_false
from ..operators import rewrites, texts
from ..operators.segmented import Flags, segmented

Kinds = tuple[tuple[int, torch.dtype], ...]  # ranks and dtypes: all that a formula depends on


def kinds_of(tensors: Results) -> Kinds:
    return tuple([(tensor.ndim, tensor.dtype) for tensor in tensors])


def meta_tensors(kinds: Kinds) -> Results:
    return tuple([torch.empty((1,) * rank, dtype=dtype, device="meta") for rank, dtype in kinds])


def flag_dtypes(flags: tuple[Tensor | None, ...]) -> tuple[str | None, ...]:
    return tuple([None if tensor is None else dtypes.name(tensor.dtype) for tensor in flags])


def count(operator: str) -> int:
    """How many tensors its carry has."""
    return len(texts.trailing_dims(operator)[1])


def refuse_jagged(inputs: Any) -> None:
    """`inputs` is unchecked."""
    last = inputs[-1] if isinstance(inputs, (tuple, list)) and inputs else inputs
    if isinstance(last, Tensor) and last.is_nested:
        raise ValueError("carry does not go with a jagged tensor; pass its .values() and offsets=")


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


def split_off(results: Results, operator: str, dim: int) -> tuple[Any, ...]:
    """The last results are the carries. They become one tuple, and lose `dim`, which has size 1."""
    trailing = texts.trailing_dims(operator)[1]
    shown = len(results) - len(trailing)
    carries = [x.squeeze(dim - len(own) * (dim < 0)) for x, own in zip(results[shown:], trailing)]
    return (*results[:shown], tuple(carries))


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
def _segmented_text(
    request_fields: tuple[Any, ...],
    flags: tuple[Any, ...],
    kinds: tuple[Kinds, Kinds, Kinds],
    has_line_start: bool,
) -> str:
    """`kinds` are those of the inputs, the segments' start and the line's start."""
    request, (inputs, *starts) = Request(*request_fields), kinds
    of_segments, of_line = (
        formula_of(request, Operands(meta_tensors(inputs), initial=meta_tensors(start)))
        for start in starts
    )
    first = None if has_line_start else "is_highest" if request.reverse else "is_lowest"
    formula = segmented(
        of_line, Flags(*flags), of_segments, exclusive=request.exclusive, first=first
    )
    if request.include_initial:  # its last result comes after the last element
        outputs = tuple([spec._replace(indexing="own") for spec in formula.outputs])
        formula = formula._replace(outputs=outputs)
    return rewrites.simplified(formula).to_text()


def _offset_flags(
    request: Request, offsets: Tensor, length: int, *, has_line_start: bool, run: Run
) -> tuple[Tensor, Tensor]:
    """`Flags.starts` and `Flags.ends_empty`."""
    # An exclusive product of zeros is 1 where a segment begins, and 0 elsewhere.
    zeros = torch.zeros((), dtype=torch.uint8, device=offsets.device).expand(length)
    product = Request("prod", (0,), exclusive=True, reverse=request.reverse, dtype=torch.uint8)
    (starts,) = run(product, Operands((zeros,), offsets=offsets))
    first, last = (-1, 0) if request.reverse else (0, -1)
    is_empty = offsets[1:] == offsets[:-1]
    if has_line_start:  # the first segment continues from it, unless that segment is empty
        starts[first] -= (~is_empty[first]).to(torch.uint8)
    return starts, is_empty[last]


def _of_no_elements(request: Request, operands: Operands, start: Results, run: Run) -> Results:
    """The carry is then the initial value, which `include_initial` gives in the right form."""
    if operands.offsets is not None and operands.offsets.shape[0] > 2:  # a later segment restarts
        start = operands.initial
    with_initial = replace(request, include_initial=True, exclusive=False, static_mask=None)
    carries = scan(with_initial, Operands(operands.inputs, initial=start), run)
    return run(replace(request, return_carry=False), operands) + carries[-count(request.operator) :]


def scan(
    request: Request,
    operands: Operands,
    run: Run,
    *,
    line_start: Results | None = None,
    segment_start: Results | None = None,
) -> Results:
    """Lines begin from `line_start`, and later segments from `segment_start`.

    Both default to `operands.initial`, but `segment_start` broadcasts with the inputs. A carry that
    is asked for follows the results, and keeps `dim` with size 1.
    """
    inputs, resets, offsets = operands.inputs, operands.resets, operands.offsets
    shape = input_shape(request.operator, inputs)
    (dim,) = resolved_dims(request.dims, len(shape))
    for initial in (operands.initial, line_start or ()):
        check_line_operands(request, replace(operands, initial=initial), shape, (dim,))
    rank, length = len(shape) or 1, shape[dim] if shape else 1
    has_line_start = line_start is not None
    start = operands.initial if line_start is None else line_start
    if request.return_carry and not request.include_initial and guard_or_false(length == 0):
        return _of_no_elements(request, operands, start, run)

    starts = ends_empty = None
    if offsets is not None and not guard_or_false(length == 0):
        starts, ends_empty = _offset_flags(
            request, offsets, length, has_line_start=has_line_start, run=run
        )
        starts = segments.along(starts, dim, rank)
    request, operands = masks.as_operand(request, operands, run)
    flags = (operands.mask, resets, starts, ends_empty if request.return_carry else None)
    if resets is None and starts is None:
        segment_start = ()
    elif segment_start is None:
        segment_start = with_dim(request, operands.initial, dim, rank)

    kinds = kinds_of(inputs), kinds_of(segment_start), kinds_of(start)
    text = _segmented_text(tuple(request), flag_dtypes(flags), kinds, has_line_start)
    all_inputs = (*[tensor for tensor in flags if tensor is not None], *segment_start, *inputs)
    results = run(replace(request, operator=text), Operands(all_inputs, initial=start))
    if not (request.include_initial and request.return_carry):
        return results
    shown, end = len(results) - count(request.operator), 0 if request.reverse else length
    return results[:shown] + tuple(
        [states.narrow(dim, end, 1).clone() for states in results[shown:]]
    )
