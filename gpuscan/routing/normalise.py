"""`softmax` and `cdf`: a reduction, and then a pass that scales each element by its total."""

from __future__ import annotations

import torch
from torch import Tensor

from .. import _torch, dtypes
from ..calls import segments
from ..calls.arguments import mask_as_tensor
from ..calls.request import Operands, Request, Run, changed, flat, resolved_dims
from ..context import is_plain, needs_gradient
from ..expressions.nodes import INDEX, TRUE, apply, cast, leaf, number, select
from ..operators import Formula, Port
from ..operators.formula import Reach
from . import jagged
from .carry import flag_dtypes


@_torch.constant_under_compile
@_torch.cached
def _softmax_text(dtype: str, mask: str | None, owners: Reach | None) -> str:
    """Its inputs are the segments' numbers and the mask, if any, then peaks, scales and elements.

    `owners` is the reach of those numbers. As a table, they are read only where a segment begins.
    """
    wide = dtypes.name(dtypes.widened(dtypes.BY_NAME[dtype]))
    total = Port(wide, reach="segment" if owners else "own")
    ports = [Port("int32", reach=owners)] if owners else []
    ports += [*([Port(mask)] if mask else []), total, total, Port(dtype)]
    formula = Formula("softmax", tuple(ports), (), (Port(dtype),), (), (), (), (), (), ())
    start = None
    if owners == "position":  # the state is where the element's segment begins
        start, later = (leaf(letter, INDEX, 0) for letter in "ab")
        formula = formula._replace(
            fields=(INDEX,),
            identity=(number(0, INDEX),),
            lift=(select(leaf("is_lowest", "bool"), leaf("index", INDEX), 0),),
            combine=(apply("maximum", start, later),),
        )
    segment = ports[0].leaves("x", 0, start)[0] if owners else None
    last = len(ports) - 1
    (peak,), (scale,) = (total.leaves("x", n, segment) for n in (last - 2, last - 1))
    value = apply("quick_exp", ports[last].leaves("x", last)[0] - peak) * scale
    is_kept = cast(ports[last - 3].leaves("x", last - 3)[0], "bool") if mask else TRUE
    return formula._replace(results=((select(is_kept, value, 0),),)).to_text()


def softmax(request: Request, operands: Operands, run: Run) -> Tensor:
    """`request` is that of the reduction."""
    if jagged.is_among(flat(operands)):
        way, values = jagged.unpacked(request, operands)
        (dim,) = jagged.checked_dims(request, way)
        values = changed(values, offsets=way.offsets if dim == way.ragged else None)
        return way.jagged(softmax(changed(request, dims=(dim - 1,)), values, run))
    (input,), mask, offsets = operands.inputs, operands.mask, operands.offsets
    peak, scale = run(request, operands)
    if request.static_mask is not None:
        mask = mask_as_tensor(request.static_mask, input.device, run)
    given = [*([] if mask is None else [mask.detach()]), peak.detach(), scale, input]
    owners: Reach | None = None
    if offsets is not None:
        (dim,) = resolved_dims(request.dims, input.ndim)
        length = input.shape[dim] if input.ndim else 1
        # Derivatives cannot follow a look-up that the state steers.
        if is_plain([input, offsets]) and not needs_gradient([input]) and length < 2**31:
            owners, numbers = "position", segments.numbers_at_starts(offsets, length)
        else:
            owners, numbers = "own", segments.numbers(offsets, length)
        given.insert(0, segments.along(numbers, dim, input.ndim))
    text = _softmax_text(dtypes.name(input.dtype), flag_dtypes((mask,))[0], owners)
    return run(Request(text, request.dims), Operands(tuple(given), offsets=offsets))[0]


def cdf(request: Request, operands: Operands, run: Run, dtype: torch.dtype | None = None) -> Tensor:
    """`request` is that of the reduction, and `dtype` the result's."""
    scales, operator = run(request, operands), "cdf"
    if dtype is not None and dtype != operands.inputs[0].dtype:
        operator = f"cdf_as_{dtypes.name(dtype)}"
    scan = changed(request, operator=operator, reduce=False, keepdim=False)
    return run(scan, changed(operands, inputs=(*scales, *operands.inputs)))[0]
