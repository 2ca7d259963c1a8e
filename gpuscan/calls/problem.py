"""Checks a call and works out its results' shape and dtypes. It reads no tensor's elements."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from .. import _torch, dtypes, masks, operators
from ..operators import Formula, Port, Traits, lowering, rewrites, texts
from .numbers import is_on_host
from .request import Operands, Request, kind_of, labelled, resolved_dims, strategy_of


@dataclass(frozen=True)
class Problem:
    """Its shapes leave out the trailing dims that belong to an operator's parts."""

    request: Request
    formula: Formula  # with no more than a kernel needs
    lead_dtype: torch.dtype  # what the last input becomes first
    shape: tuple[int, ...]  # of the inputs, broadcast; (1,) for a 0-d tensor
    dims: tuple[int, ...]
    result_shape: tuple[int, ...]
    result_length: int  # results along a line
    segments: int  # if there are offsets

    @property
    def name(self) -> str:
        """Of its kernels. Tuning results are stored under it."""
        return f"{kind_of(self.request)}_{self.formula.name}_{dtypes.name(self.lead_dtype)}"

    @property
    def field_dtypes(self) -> tuple[torch.dtype, ...]:
        ports = self.formula.state_ports(range(len(self.formula.fields)))
        return tuple([each.torch_dtype for each in ports])

    @property
    def result_dtypes(self) -> tuple[torch.dtype, ...]:
        return tuple([each.torch_dtype for each in self.formula.outputs])

    @property
    def result_shapes(self) -> tuple[tuple[int, ...], ...]:
        """With their trailing dims."""
        once = tuple([1 if dim in self.dims else size for dim, size in enumerate(self.shape)])
        return tuple(
            [
                (once if p.reach == "last" else self.result_shape) + p.shape
                for p in self.formula.outputs
            ]
        )


def formula_of(request: Request, operands: Operands) -> Formula:
    """Whole, with what only derivatives read."""
    traits = operators.traits_of(request.operator)
    _check_operands(request, operands)
    must_be_narrow = strategy_of(request) == "three_pass"
    return operators.formula_for(
        request.operator, _dtypes(request, traits, operands), must_be_narrow
    )


def leading_shape(shapes: Sequence[Sequence[int]], ports: Sequence[Port]) -> tuple[int, ...]:
    """Of the inputs, broadcast."""
    if len(ports) == 1 and not ports[0].shape:
        return tuple(shapes[0])
    pairs = [pair for pair in zip(shapes, ports) if pair[1].reach != "segment"]
    return broadcast([leading("an input", shape, port.shape) for shape, port in pairs])


def input_shape(operator: str, inputs: Sequence[torch.Tensor]) -> tuple[int, ...]:
    """The same for a call that users make, in a form that torch.compile traces."""
    pairs = zip(inputs, texts.trailing_dims(operator)[0])
    return broadcast([leading("an input", each.shape, own) for each, own in pairs])


def describe(request: Request, operands: Operands) -> Problem:
    formula = rewrites.for_kernel(formula_of(request, operands))
    given_shape = leading_shape([each.shape for each in operands.inputs], formula.inputs)
    dims = resolved_dims(request.dims, len(given_shape))
    check_line_operands(request, operands, given_shape, dims)
    if request.include_initial and formula.results_read("x"):
        raise ValueError(
            "include_initial makes a result with no element, and finish reads the inputs; "
            "use exclusive=True, or a finish that takes only the state"
        )
    shape = given_shape or (1,)

    segments = 0 if operands.offsets is None else operands.offsets.shape[0] - 1
    if operands.offsets is not None and request.reduce:
        length = segments
    else:
        length = 1 if request.reduce else shape[dims[0]] + int(request.include_initial)
    collapses = request.reduce and operands.offsets is None
    traits = operators.traits_of(formula.name)
    if collapses and traits.needs_elements and any(surely(shape[dim] == 0) for dim in dims):
        raise (IndexError if request.dims else RuntimeError)(
            f"{traits.name} of no elements is undefined; reduce over dims of non-zero size"
        )
    result_shape = tuple(
        length if dim in dims else size
        for dim, size in enumerate(shape)
        if dim not in dims or request.keepdim or not collapses
    )
    if not given_shape and not request.include_initial and operands.offsets is None:
        result_shape = ()
    lead_dtype = request.dtype or operands.inputs[-1].dtype
    return Problem(request, formula, lead_dtype, shape, dims, result_shape, length, segments)


def leading(what: str, shape: Sequence[int], trailing: tuple[int, ...]) -> tuple[int, ...]:
    """The dims in front of a part's own."""
    cut = len(shape) - len(trailing)
    if cut < 0 or [*shape[cut:]] != [*trailing]:  # torch 2.11 cannot compile it with tuples
        raise ValueError(
            f"{what} has shape {tuple(shape)}, which must end in {trailing} as its part of the "
            "Operator's identity does; expand it, or move those dims to the end"
        )
    return tuple(shape[:cut])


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


def broadcast(shapes: Sequence[Sequence[int]]) -> tuple[int, ...]:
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


def check_broadcasts(what: str, shape: Sequence[int], to: Sequence[int]) -> None:
    pairs = zip(reversed(shape), reversed(to))
    if len(shape) > len(to) or not all(_spreads(size, full) for size, full in pairs):
        raise RuntimeError(
            f"{what} has shape {tuple(shape)}, which does not broadcast to {tuple(to)}; "
            "dims are matched from the right, so unsqueeze it where it should repeat"
        )


def _check_operands(request: Request, operands: Operands) -> None:
    inputs, initials = map(len, texts.trailing_dims(request.operator))
    if len(operands.inputs) != inputs:
        raise ValueError(f"the operator takes {inputs} inputs, not {len(operands.inputs)}")
    if len(operands.initial) not in (0, initials):
        raise ValueError(f"initial or carry needs {initials} values, not {len(operands.initial)}")
    device = operands.inputs[-1].device
    if device.type not in ("cpu", "cuda", "meta") or (device.type == "cuda" and torch.version.hip):
        raise RuntimeError(f"gpuscan runs on NVIDIA GPUs and CPUs, not {device}; use .cpu()")
    for role, tensor in labelled(operands):
        name = "input" if role == "inputs" else role
        dtypes.check(tensor.dtype, name)
        if tensor.device != device and not is_on_host(tensor):
            raise RuntimeError(f"{name} is on {tensor.device}; move it to {device}")


def check_line_operands(
    request: Request, operands: Operands, shape: tuple[int, ...], dims: tuple[int, ...]
) -> None:
    """Those other than the inputs, which have this shape."""
    mask, resets, offsets = operands.mask, operands.resets, operands.offsets
    if request.include_initial and (request.exclusive or resets is not None or offsets is not None):
        raise ValueError("include_initial does not go with exclusive, resets or offsets; drop one")
    if request.static_mask is not None:
        check_broadcasts("the StaticMask", masks.parse(request.static_mask)[0], shape)
    for name, flags in (("mask", mask), ("resets", resets)):
        if flags is not None:
            check_broadcasts(name, flags.shape, shape)
    line_shape = [size for dim, size in enumerate(shape) if dim not in dims]
    for each, own in zip(operands.initial, texts.trailing_dims(request.operator)[1]):
        found = leading("initial or carry", each.shape, own)
        check_broadcasts("initial or carry (which leaves out dim)", found, line_shape)
    if offsets is not None:
        if offsets.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"offsets must be int32 or int64, not {offsets.dtype}")
        if offsets.ndim != 1 or surely(offsets.shape[0] == 0):
            raise ValueError("offsets must be 1-D, and run from 0 to the length of dim")
        if len(dims) != 1:
            raise ValueError("offsets divide one dim; say which with dim=")


def _dtypes(request: Request, traits: Traits, operands: Operands) -> operators.Dtypes:
    for name, dtype in (("dtype", request.dtype), ("accumulate", request.accumulate)):
        if dtype is not None:
            dtypes.check(dtype, name)
    inputs, common = operands.inputs, None
    if not traits.is_custom:
        dtype = request.dtype or (torch.result_type(*inputs) if inputs[1:] else inputs[0].dtype)
        common = lowering.common_of(traits, dtypes.name(dtype), request.dtype is not None)
    return operators.Dtypes(
        inputs=tuple([dtypes.name(each.dtype) for each in inputs]),
        initials=tuple([dtypes.name(each.dtype) for each in operands.initial]),
        accumulate=dtypes.name(request.accumulate) if request.accumulate else None,
        cast=dtypes.name(request.dtype) if request.dtype else None,
        common=common,
        has_carry=request.return_carry,
    )
