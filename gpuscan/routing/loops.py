"""Calls that run in order: those of a `Loop`, and scans with `sequential=True`.

Each becomes one call of a loop's formula, which `operators/loops.py` makes.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _torch
from ..auxiliary import masks, scalars, segments
from ..calls.problem import check_line_operands, input_shape
from ..calls.request import Operands, Request, Results, Run, replace, resolved_dims
from ..calls.shapes import guard_or_false
from ..operators import loops, texts, traits_of
from .kinds import Kinds, flag_dtypes, formula_of_kinds, kinds_of


@_torch.constant_under_compile
@_torch.cached
def _loop_text(
    request_fields: tuple[Any, ...], kinds: tuple[Kinds, Kinds, Kinds], options: tuple[Any, ...]
) -> str:
    """`kinds` are those of the inputs, of `initial` and of the carry."""
    inputs, *starts = kinds
    # A built-in's bare form has nothing in its state that a carry lacks, so chunks keep the bits.
    formula, with_carry = (
        formula_of_kinds(request_fields, inputs, start, form="bare") for start in starts
    )
    return loops.pruned(loops.as_loop(formula, with_carry, loops.LoopOptions(*options))).to_text()


def indexings(operator: str, starts: Results, rank: int, offsets: Tensor | None) -> tuple[str, ...]:
    """For each part of a carry or of `initial`: by "segment" if it keeps `dim`, else by "line"."""
    pairs = zip(starts, texts.trailing_dims(operator)[1])
    ranks = [start.ndim - len(own) for start, own in pairs]
    return tuple(["segment" if offsets is not None and own == rank else "line" for own in ranks])


def without_elements(operator: str, inputs: Results, dim: int) -> Results:
    """Inputs of the same lines and dtypes, with no positions."""
    shape = input_shape(operator, inputs)
    pairs = zip(inputs, texts.trailing_dims(operator)[0])
    return tuple(
        [x.detach().expand(*shape, *own).narrow(dim, 0, 0) if x.ndim else x for x, own in pairs]
    )


def _check_options(request: Request) -> None:
    if request.strategy or request.block_size or request.warps:
        raise ValueError("config describes a tree's tiles, and this call runs in order; drop it")
    if texts.is_loop(request.operator) and (request.exclusive or request.include_initial):
        raise ValueError(
            "a Loop takes neither exclusive nor include_initial; to get the state before each "
            "step, let the step output the state that it was given"
        )


def one_dim_of(request: Request, rank: int) -> int:
    dims = resolved_dims(request.dims, rank)
    if len(dims) > 1 or rank == 0:
        raise ValueError(
            f"a loop runs along one dim, and its inputs have {rank} in front of their trailing "
            "dims; name one with dim=, or unsqueeze or flatten them"
        )
    return dims[0]


def _has_no_dims(request: Request, operands: Operands) -> bool:
    """As in torch, an operator takes a 0-d tensor as a line of one element. A Loop needs a dim."""
    rank = len(input_shape(request.operator, operands.inputs))
    return rank == 0 and not texts.is_loop(request.operator)


def _has_no_segment(operands: Operands) -> bool:
    return operands.offsets is not None and guard_or_false(operands.offsets.shape[0] == 1)


def is_one_call(request: Request, operands: Operands, out: Results) -> bool:
    if _has_no_segment(operands):
        return False
    has_more_results_than_out = request.return_carry and len(out) > 0
    return not (
        request.include_initial
        or operands.order is not None
        or has_more_results_than_out
        or _has_no_dims(request, operands)
    )


def as_one_call(
    request: Request,
    operands: Operands,
    run: Run,
    *,
    carry: Results,
    by_segment: bool,
    positions: Tensor | None = None,
) -> tuple[Request, Operands]:
    """Its last state lacks `dim`, unless `by_segment` asks for one for each segment.

    `positions` stands in for the elements' own.
    """
    _check_options(request)
    inputs, offsets, initial = operands.inputs, operands.offsets, operands.initial
    shape = input_shape(request.operator, inputs)
    dim = one_dim_of(request, len(shape))
    check_line_operands(request, replace(operands, initial=()), shape, (dim,))
    if request.reduce:
        by_segment = request.keepdim or offsets is not None
    elif offsets is not None and _has_no_segment(operands) and not by_segment:
        # With no segment, the line still has a last state: the one that it began with.
        carry = (
            () if "segment" in indexings(request.operator, carry, len(shape), offsets) else carry
        )
        offsets = offsets.expand(2)

    request, operands = masks.as_operand(request, operands, run)
    flags = operands.mask, operands.resets, positions
    options = (
        *flag_dtypes(flags),
        offsets is not None,
        request.reverse,
        request.exclusive,
        indexings(request.operator, initial, len(shape), offsets),
        indexings(request.operator, carry, len(shape), offsets),
        "segment" if by_segment else "line",
    )
    text = _loop_text(
        tuple(request), (kinds_of(inputs), kinds_of(initial), kinds_of(carry)), options
    )
    # The last input names the device, and a loop's last is often a constant such as a threshold.
    device = [input.device for input in inputs if input.ndim][-1]
    given = [flag.detach() if flag.requires_grad else flag for flag in flags if flag is not None]
    given += [*inputs[:-1], scalars.to_device(inputs[-1], device)]
    return (
        Request(text, (dim,), reverse=request.reverse),
        Operands(tuple(given), offsets=offsets, initial=(*initial, *carry)),
    )


def _by_groups(request: Request, operands: Operands, run: Run, **options: Any) -> Results:
    """A loop's kernels step through memory evenly, so the gather and scatter are done here."""
    shape, order = input_shape(request.operator, operands.inputs), operands.order
    dim = one_dim_of(request, len(shape))
    check_line_operands(request, replace(operands, initial=()), shape, (dim,))
    request, operands = masks.as_operand(request, operands, run)
    assert order is not None

    def gathered(tensor: Tensor, trailing: tuple[int, ...] = ()) -> Tensor:
        own_dim = dim + tensor.ndim - len(trailing) - len(shape)
        is_constant = own_dim < 0 or guard_or_false(tensor.shape[own_dim] == 1)
        return tensor if is_constant else tensor.index_select(own_dim, order)

    pairs = zip(operands.inputs, texts.trailing_dims(request.operator)[0])
    in_order = replace(
        operands,
        inputs=tuple([gathered(input, trailing) for input, trailing in pairs]),
        mask=None if operands.mask is None else gathered(operands.mask),
        resets=None if operands.resets is None else gathered(operands.resets),
        order=None,
    )
    if traits_of(request.operator).returns_positions or texts.uses_position(request.operator):
        options["positions"] = segments.along(order, dim, len(shape))
    results = run(*as_one_call(request, in_order, run, **options))
    states = len(texts.trailing_dims(request.operator)[1]) * request.return_carry
    shown = 0 if request.reduce else len(results) - states
    scattered = [torch.empty_like(y).index_copy(dim, order.long(), y) for y in results[:shown]]
    return (*scattered, *results[shown:])


def scan(
    request: Request, operands: Operands, run: Run, *, carry: Results = (), by_segment: bool = False
) -> Results:
    """A carry that is asked for follows the results."""
    if _has_no_dims(request, operands):
        line = replace(operands, inputs=(*operands.inputs[:-1], operands.inputs[-1][None]))
        results = scan(request, line, run, carry=carry, by_segment=by_segment)
        if request.include_initial or operands.offsets is not None:
            return results
        shown = len(results) - request.return_carry * len(texts.trailing_dims(request.operator)[1])
        return (*[result[0] for result in results[:shown]], *results[shown:])
    if operands.order is not None:
        return _by_groups(request, operands, run, carry=carry, by_segment=by_segment)
    results = run(*as_one_call(request, operands, run, carry=carry, by_segment=by_segment))
    if by_segment and _has_no_segment(operands) and not request.reduce:  # so no kernel has run
        of_tail = scan(replace(request, return_carry=False), operands, run)
        return (*of_tail, *results[len(of_tail) :])
    if not request.include_initial:
        return results
    # With no elements to bracket, tree order gives the same result for the initial value.
    dim = one_dim_of(request, len(input_shape(request.operator, operands.inputs)))
    nothing = without_elements(request.operator, operands.inputs, dim)
    in_front = run(
        replace(request, return_carry=False, static_mask=None),
        Operands(nothing, initial=carry or operands.initial),
    )
    order = -1 if request.reverse else 1
    joined = [torch.cat([*pair][::order], dim) for pair in zip(in_front, results)]
    return (*joined, *results[len(joined) :])
