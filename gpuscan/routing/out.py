"""torch's rules for `out=`."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import backends
from ..calls.request import Operands, Request, Results, flat
from ..context import is_plain
from ..memory import check_is_allocated, spanned_bytes


def _check(out: Results, dtypes: Sequence[torch.dtype], device: torch.device) -> None:
    if len(out) != len(dtypes):
        raise TypeError(f"out must be {len(dtypes)} tensors, not {len(out)}")
    for each, dtype in zip(out, dtypes):
        if each.dtype != dtype or each.device != device:
            raise RuntimeError(
                f"out must be {dtype} on {device}, not {each.dtype} on {each.device}"
            )


def _resize(out: Tensor, shape: tuple[int, ...]) -> None:
    if out.numel():
        message = f"out has shape {tuple(out.shape)} and was resized to {shape}"
        warnings.warn(message, UserWarning, stacklevel=6)
    out.resize_(shape)


def _steps(tensor: Tensor) -> list[tuple[int, int]]:
    return sorted((step, size) for size, step in zip(tensor.shape, tensor.stride()) if size > 1)


def _memory(tensor: Tensor) -> range:
    first = tensor.data_ptr()
    return range(first, first + spanned_bytes(tensor))


def _is_entangled(out: Tensor, other: Tensor, may_coincide: bool) -> bool:
    """Whether writing `out` could change `other` before it is read. Raises if it surely would."""
    ours, theirs = _memory(out), _memory(other)
    if max(ours.start, theirs.start) >= min(ours.stop, theirs.stop):
        return False
    if may_coincide and (ours, out.shape, out.stride()) == (theirs, other.shape, other.stride()):
        return False
    if len(ours) == out.nbytes and len(theirs) == other.nbytes:
        raise RuntimeError("out partly overlaps another argument; pass the same view, or .clone()")
    return True


def _repeats_itself(out: Tensor) -> bool:
    steps = [] if out.is_contiguous() else [(1, 1), *_steps(out)]
    return any(
        step < inner_step * inner_size and step % max(inner_step, 1) == 0
        for (inner_step, inner_size), (step, _) in itertools.pairwise(steps)
    )


def copy(results: Results, out: Results) -> Results:
    """For results that could not be written in place."""
    _check(out, [each.dtype for each in results], results[0].device)
    for each, result in zip(out, results):
        if each.shape != result.shape:
            _resize(each, tuple(result.shape))
        if is_plain([each]):
            check_is_allocated(each, "out")
        each.copy_(result)
    return out


def can_write_directly(request: Request, operands: Operands, out: Results) -> bool:
    """Otherwise the results are made apart, and copied."""
    problem = backends.problem_for(request, operands, out)
    shape = problem.result_shape
    _check(out, problem.result_dtypes, operands.inputs[-1].device)
    is_safe = True
    for number, each in enumerate(out):
        if _repeats_itself(each):
            raise RuntimeError("several elements of out share one memory location; .clone() it")
        if each.is_inference() and not torch.is_inference_mode_enabled():
            raise RuntimeError("out is an inference tensor; write to it inside inference_mode")
        for other in flat(operands):
            in_step = not request.reduce and each.shape == shape and other is not operands.offsets
            is_safe &= not _is_entangled(each, other, in_step)
        for other in out[:number]:
            is_safe &= not _is_entangled(each, other, False)
    return is_safe and all(each.shape == shape for each in out)
