"""`softmax` and `cdf`: a reduction, and then a pass that scales each element by its total."""

from __future__ import annotations

import torch
from torch import Tensor

from .. import _torch, dtypes
from ..auxiliary import masks, segments
from ..calls.request import Operands, Request, Run, flatten, replace, resolved_dims
from ..context import is_plain, needs_gradient
from ..expressions.nodes import INDEX, TRUE, apply, cast, leaf, number, select
from ..operators import Formula, TensorSpec
from ..operators.formula import Indexing
from . import jagged
from .kinds import flag_dtypes


@_torch.constant_under_compile
@_torch.cached
def _softmax_text(dtype: str, mask: str | None, id_indexing: Indexing | None) -> str:
    """Its inputs are the segment ids and the mask, if any, then the peaks, scales and elements.

    `id_indexing` is how the ids are read. By "position", they are read only where a segment begins.
    """
    wide = dtypes.name(dtypes.widened(dtypes.BY_NAME[dtype]))
    total = TensorSpec(wide, indexing="segment" if id_indexing else "own")
    specs = [TensorSpec("int32", indexing=id_indexing)] if id_indexing else []
    specs += [*([TensorSpec(mask)] if mask else []), total, total, TensorSpec(dtype)]
    formula = Formula("softmax", tuple(specs), outputs=(TensorSpec(dtype),))
    start = None
    if id_indexing == "position":  # the state is where the element's segment begins
        start, later = (leaf(letter, INDEX, 0) for letter in "ab")
        formula = formula._replace(
            fields=(INDEX,),
            identity=(number(0, INDEX),),
            lift=(select(leaf("is_lowest", "bool"), leaf("index", INDEX), 0),),
            combine=(apply("maximum", start, later),),
        )
    segment = specs[0].leaves("x", 0, start)[0] if id_indexing else None
    last = len(specs) - 1
    (peak,), (scale,) = (total.leaves("x", n, segment) for n in (last - 2, last - 1))
    value = apply("quick_exp", specs[last].leaves("x", last)[0] - peak) * scale
    is_kept = cast(specs[last - 3].leaves("x", last - 3)[0], "bool") if mask else TRUE
    return formula._replace(results=((select(is_kept, value, 0),),)).to_text()


def softmax(request: Request, operands: Operands, run: Run) -> Tensor:
    """`request` is that of the reduction."""
    if jagged.is_among(flatten(operands)):
        packing, values = jagged.unpacked(request, operands)
        (dim,) = jagged.checked_dims(request, packing)
        values = replace(values, offsets=packing.offsets if dim == packing.ragged else None)
        return packing.jagged(softmax(replace(request, dims=(dim - 1,)), values, run))
    peak, scale = run(request, operands)
    request, operands = masks.as_operand(request, operands, run)
    (input,), mask, offsets = operands.inputs, operands.mask, operands.offsets
    given = [*([] if mask is None else [mask.detach()]), peak.detach(), scale, input]
    id_indexing: Indexing | None = None
    if offsets is not None:
        (dim,) = resolved_dims(request.dims, input.ndim)
        length = input.shape[dim] if input.ndim else 1
        # A look-up whose index comes from the state has no derivative.
        if is_plain([input, offsets]) and not needs_gradient([input]) and length < 2**31:
            id_indexing, ids = "position", segments.segment_ids_at_starts(offsets, length)
        else:
            id_indexing, ids = "own", segments.segment_ids(offsets, length)
        given.insert(0, segments.along(ids, dim, input.ndim))
    text = _softmax_text(dtypes.name(input.dtype), flag_dtypes((mask,))[0], id_indexing)
    return run(Request(text, request.dims), Operands(tuple(given), offsets=offsets))[0]


def cdf(
    request: Request, operands: Operands, run: Run, *, dtype: torch.dtype | None = None
) -> Tensor:
    """`request` is that of the reduction, and `dtype` the result's."""
    scales, operator = run(request, operands), "cdf"
    if dtype is not None and dtype != operands.inputs[0].dtype:
        operator = f"cdf_as_{dtypes.name(dtype)}"
    scan = replace(request, operator=operator, reduce=False, keepdim=False)
    return run(scan, replace(operands, inputs=(*scales, *operands.inputs)))[0]
