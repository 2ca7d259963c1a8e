"""Checks a call and works out its results' shape and dtypes. It reads no tensor's elements."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from .. import _torch, dtypes, masks, operators
from .numbers import is_on_host
from .request import Operands, Request, kind_of, labelled, resolved_dims


@dataclass(frozen=True)
class Problem:
    request: Request
    formula: operators.Formula
    shape: tuple[int, ...]  # of the inputs, broadcast; (1,) for a 0-d tensor
    dims: tuple[int, ...]
    result_shape: tuple[int, ...]
    result_length: int  # results along a line
    segments: int  # if there are offsets
    cast_dtypes: tuple[torch.dtype, ...]  # what each input becomes first
    field_dtypes: tuple[torch.dtype, ...]  # of the running state
    result_dtypes: tuple[torch.dtype, ...]

    @property
    def name(self) -> str:
        """Of its kernels. Tuning results are stored under it."""
        return f"{kind_of(self.request)}_{self.formula.name}_{dtypes.name(self.cast_dtypes[-1])}"


def describe(request: Request, operands: Operands) -> Problem:
    formula = operators.formula_of(request.operator)
    _check_operands(formula, operands)
    input_shape = _broadcast([each.shape for each in operands.inputs])
    dims = resolved_dims(request.dims, len(input_shape))
    _check_options(request, operands, input_shape, dims)
    shape = input_shape or (1,)

    segments = 0 if operands.offsets is None else operands.offsets.shape[0] - 1
    if operands.offsets is not None and request.reduce:
        length = segments
    else:
        length = 1 if request.reduce else shape[dims[0]] + int(request.include_initial)
    collapses = request.reduce and operands.offsets is None
    if collapses and formula.needs_elements and any(surely(shape[dim] == 0) for dim in dims):
        raise (IndexError if request.dims else RuntimeError)(
            f"{formula.name} of no elements is undefined; reduce over dims of non-zero size"
        )
    result_shape = tuple(
        length if dim in dims else size
        for dim, size in enumerate(shape)
        if dim not in dims or request.keepdim or not collapses
    )
    if not input_shape and not request.include_initial and operands.offsets is None:
        result_shape = ()
    types = _dtypes(request, formula, operands)
    return Problem(request, formula, shape, dims, result_shape, length, segments, *types)


def surely(condition: bool) -> bool:
    """False where it turns on sizes that a compiled program learns only as it runs."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # slow to import

    return guard_or_false(condition)


def _spreads(size: int, full: int) -> bool:
    if surely(size == 1) or surely(size == full):
        return True
    if surely(size != full):
        return False
    _torch.assume(size == full)  # as torch does of two sizes that it cannot know
    return True


def _broadcast(shapes: Sequence[torch.Size]) -> tuple[int, ...]:
    # torch.broadcast_shapes would import sympy, which takes longer than loading a kernel.
    rank = max(len(shape) for shape in shapes)
    result = [1] * rank
    for shape in shapes:
        for dim, size in enumerate(shape, start=rank - len(shape)):
            if surely(result[dim] == 1):
                result[dim] = size
            elif not _spreads(size, result[dim]):
                listed = " and ".join(str(tuple(shape)) for shape in shapes)
                raise RuntimeError(f"the inputs' shapes {listed} do not broadcast together")
    return tuple(result)


def _check_broadcasts(what: str, shape: Sequence[int], to: Sequence[int]) -> None:
    pairs = zip(reversed(shape), reversed(to))
    if len(shape) > len(to) or not all(_spreads(size, full) for size, full in pairs):
        raise RuntimeError(
            f"{what} has shape {tuple(shape)}, which does not broadcast to {tuple(to)}; "
            "dims are matched from the right, so unsqueeze it where it should repeat"
        )


def _check_operands(formula: operators.Formula, operands: Operands) -> None:
    if len(operands.inputs) != formula.inputs:
        raise ValueError(f"the operator takes {formula.inputs} inputs, not {len(operands.inputs)}")
    if len(operands.initial) not in (0, formula.initials):
        raise ValueError(f"initial needs {formula.initials} values, not {len(operands.initial)}")
    device = operands.inputs[-1].device
    if device.type not in ("cpu", "cuda", "meta") or (device.type == "cuda" and torch.version.hip):
        raise RuntimeError(f"gpuscan runs on NVIDIA GPUs and CPUs, not {device}; use .cpu()")
    for role, tensor in labelled(operands):
        name = "input" if role == "inputs" else role
        dtypes.check(tensor.dtype, name)
        if tensor.device != device and not is_on_host(tensor):
            raise RuntimeError(f"{name} is on {tensor.device}; move it to {device}")


def _check_options(
    request: Request, operands: Operands, shape: tuple[int, ...], dims: tuple[int, ...]
) -> None:
    mask, resets, offsets = operands.mask, operands.resets, operands.offsets
    if request.include_initial and (request.exclusive or resets is not None or offsets is not None):
        raise ValueError("include_initial does not go with exclusive, resets or offsets; drop one")
    if request.static_mask is not None:
        _check_broadcasts("the StaticMask", masks.parse(request.static_mask)[0], shape)
    for name, flags in (("mask", mask), ("resets", resets)):
        if flags is not None:
            _check_broadcasts(name, flags.shape, shape)
    for each in operands.initial:
        line_shape = [size for dim, size in enumerate(shape) if dim not in dims]
        _check_broadcasts("initial (which leaves out dim)", each.shape, line_shape)
    if offsets is not None:
        if offsets.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"offsets must be int32 or int64, not {offsets.dtype}")
        if offsets.ndim != 1 or surely(offsets.shape[0] == 0):
            raise ValueError("offsets must be 1-D, and run from 0 to the length of dim")
        if len(dims) != 1:
            raise ValueError("offsets divide one dim; say which with dim=")


def _dtypes(
    request: Request, formula: operators.Formula, operands: Operands
) -> tuple[tuple[torch.dtype, ...], tuple[torch.dtype, ...], tuple[torch.dtype, ...]]:
    for name, dtype in (("dtype", request.dtype), ("accumulate", request.accumulate)):
        if dtype is not None:
            dtypes.check(dtype, name)
    casts = tuple(request.dtype or each.dtype for each in operands.inputs)
    values = casts
    if not formula.is_custom:  # one dtype throughout
        value = casts[0]
        if len(casts) > 1 and request.dtype is None:
            value = torch.result_type(*operands.inputs)
        if not value.is_floating_point and formula.integers == "refuse":
            raise RuntimeError(f"{formula.name} needs a floating dtype, not {value}; pass dtype=")
        if not value.is_floating_point and formula.integers == "widen":
            value = request.dtype or torch.int64
        values = (value,) * len(formula.combine)

    fields, results = [], {}
    for field, value in enumerate(values):
        state = request.accumulate or dtypes.widened(value)
        if state.is_floating_point != value.is_floating_point or (state == torch.bool != value):
            raise TypeError(
                f"accumulate={state} cannot hold results of {value}; choose one of the same kind, "
                "or change the result with dtype="
            )
        is_index = field in formula.index_fields
        fields.append(torch.int64 if is_index else state)
        results[f"a{field}"] = torch.int64 if is_index else value
    for each, state in zip(operands.initial, fields):
        if each.dtype.is_floating_point and not state.is_floating_point:
            raise TypeError(
                f"initial is floating and the scan is in {state}; pass a floating dtype"
            )
    return casts, tuple(fields), tuple(results.get(each, values[0]) for each in formula.results)
