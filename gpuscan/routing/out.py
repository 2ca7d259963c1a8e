"""torch's rules for `out=`."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import backends
from ..calls.request import SEGMENT_ROLES, Operands, Request, Results, with_roles
from ..context import is_plain
from ..memory import check_is_allocated, spanned_bytes


def _check(out: Results, dtypes: Sequence[torch.dtype], device: torch.device) -> None:
    if len(out) != len(dtypes):
        raise TypeError(f"out must be {len(dtypes)} tensors, not {len(out)}")
    for output, dtype in zip(out, dtypes):
        if output.dtype != dtype or output.device != device:
            raise RuntimeError(
                f"out must be {dtype} on {device}, not {output.dtype} on {output.device}"
            )


def _resize(out: Tensor, shape: tuple[int, ...]) -> None:
    if out.numel():
        message = f"out has shape {tuple(out.shape)} and was resized to {shape}"
        warnings.warn(message, UserWarning, stacklevel=8)
    out.resize_(shape)


def _strides_and_sizes(tensor: Tensor) -> list[tuple[int, int]]:
    """Of its dims that have more than one element, fastest first."""
    return sorted((stride, size) for size, stride in zip(tensor.shape, tensor.stride()) if size > 1)


def _address_range(tensor: Tensor) -> range:
    first = tensor.data_ptr()
    return range(first, first + spanned_bytes(tensor))


def _may_overlap(out: Tensor, other: Tensor, may_be_the_same_view: bool) -> bool:
    """Whether writing `out` could change `other` before it is read. Raises if it surely would."""
    ours, theirs = _address_range(out), _address_range(other)
    if max(ours.start, theirs.start) >= min(ours.stop, theirs.stop):
        return False
    is_the_same_view = (ours, out.shape, out.stride()) == (theirs, other.shape, other.stride())
    if may_be_the_same_view and is_the_same_view:
        return False
    # With gaps, their elements might interleave and never meet.
    if len(ours) == out.nbytes and len(theirs) == other.nbytes:
        raise RuntimeError("out partly overlaps another argument; pass the same view, or .clone()")
    return True


def _overlaps_itself(out: Tensor) -> bool:
    """Whether a dim's stride lands on an element of the next faster dim, as a stride of 0 does."""
    dims = [] if out.is_contiguous() else [(1, 1), *_strides_and_sizes(out)]
    return any(
        stride < inner_stride * inner_size and stride % max(inner_stride, 1) == 0
        for (inner_stride, inner_size), (stride, _) in itertools.pairwise(dims)
    )


def copy(results: Results, out: Results) -> Results:
    """For results that could not be written in place."""
    _check(out, [result.dtype for result in results], results[0].device)
    for output, result in zip(out, results):
        if output.shape != result.shape:
            _resize(output, tuple(result.shape))
        if is_plain([output]):
            check_is_allocated(output, "out")
        output.copy_(result)
    return out


def can_write_directly(request: Request, operands: Operands, out: Results) -> bool:
    """If not, the results must go to new tensors and be copied. Raises if `out` is wrong."""
    problem = backends.problem_for(request, operands, out)
    shape = problem.result_shape
    _check(out, problem.result_dtypes, operands.inputs[-1].device)
    is_safe = True
    for number, output in enumerate(out):
        if _overlaps_itself(output):
            raise RuntimeError("several elements of out share one memory location; .clone() it")
        if output.is_inference() and not torch.is_inference_mode_enabled():
            raise RuntimeError("out is an inference tensor; write to it inside inference_mode")
        for role, other in with_roles(operands):
            may_be_in_place = (
                not request.reduce and output.shape == shape and role not in SEGMENT_ROLES
            )
            is_safe &= not _may_overlap(output, other, may_be_in_place)
        for other in out[:number]:
            is_safe &= not _may_overlap(output, other, may_be_the_same_view=False)
    return is_safe and all(output.shape == shape for output in out)
