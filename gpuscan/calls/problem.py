"""Checks a call and works out its results' shape and dtypes. It reads no tensor's elements."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from .. import dtypes, masks, operators
from ..operators import Formula, TensorSpec, Traits, limits, lowering, rewrites, texts, transforms
from ..operators.built_in import Form
from . import three_pass
from .request import (
    SEGMENT_ROLES,
    Operands,
    Request,
    is_cpu_scalar,
    kind_of,
    replace,
    resolved_dims,
    roles_of,
    with_roles,
)
from .shapes import (
    broadcast,
    check_broadcasts,
    check_index_length,
    guard_or_false,
    leading,
    with_length,
)


@dataclass(frozen=True)
class Problem:
    """A checked call. Its shapes leave out the trailing dims, which belong to one element."""

    request: Request
    formula: Formula  # without what only derivatives read
    input_dtype: torch.dtype  # the last input's, after any `dtype=`
    shape: tuple[int, ...]  # of the inputs, broadcast; (1,) for a 0-d tensor
    dims: tuple[int, ...]
    result_shape: tuple[int, ...]
    result_length: int  # results along a line
    segments: int  # without offsets it is 0, but 1 in a loop
    has_offsets: bool

    @property
    def name(self) -> str:
        """Of its kernels. Tuning results are stored under it."""
        # A loop's last input is often a constant, or only gives a gradient its shape.
        dtype = self.result_dtypes[0] if self.formula.body else self.input_dtype
        return f"{kind_of(self.request)}_{self.formula.name}_{dtypes.name(dtype)}"

    @property
    def is_scan(self) -> bool:
        return kind_of(self.request) == "scan"

    @property
    def needs_totals(self) -> bool:
        """Whether its results are from whole lines' or segments' totals."""
        is_transform = self.request.transform and not transforms.is_elementwise(self.formula)
        return self.request.reduce or is_transform

    @property
    def field_dtypes(self) -> tuple[torch.dtype, ...]:
        specs = self.formula.state_specs(range(len(self.formula.fields)))
        return tuple([spec.torch_dtype for spec in specs])

    @property
    def result_dtypes(self) -> tuple[torch.dtype, ...]:
        return tuple([output.torch_dtype for output in self.formula.outputs])

    @property
    def result_shapes(self) -> tuple[tuple[int, ...], ...]:
        """With their trailing dims."""
        return tuple([self.shape_of(spec) + spec.shape for spec in self.formula.outputs])

    @property
    def is_empty(self) -> bool:
        """Whether it needs no kernel. A loop writes its last state even after no steps."""
        if self.formula.body:
            return self.segments == 0 or all(0 in shape for shape in self.result_shapes)
        return 0 in self.result_shape

    def shape_of(self, spec: TensorSpec) -> tuple[int, ...]:
        """That of an output, without its trailing dims. A loop's operands broadcast to theirs."""
        shape, dim, body = self.shape, self.dims[0], self.formula.body
        if spec.indexing == "last":
            return tuple([1 if dim in self.dims else size for dim, size in enumerate(shape)])
        if spec.indexing == "segment":
            return with_length(shape, dim, self.segments)
        if spec.indexing == "line":
            return shape[:dim] + shape[dim + 1 :]
        if body and spec.indexing == "checkpoint":  # a segment's are moved up by its number
            return with_length(shape, dim, shape[dim] // body.interval + self.segments)
        if body and spec.indexing == "partial_sum":
            dim, lines = body.summed_dim + len(shape), body.summed_lines
            return with_length(shape, dim, (shape[dim] + lines - 1) // lines)
        return self.result_shape

    def new_results(self, empty: Callable[..., torch.Tensor]) -> tuple[torch.Tensor, ...]:
        """Dense tensors like the results. `empty` takes a shape and `dtype=`."""
        results = []
        for spec, shape in zip(self.formula.outputs, self.result_shapes):
            if spec.indexing == "checkpoint":  # neighbouring lines write theirs at the same time
                dim = self.dims[0]
                moved = empty((shape[dim], *shape[:dim], *shape[dim + 1 :]), dtype=spec.torch_dtype)
                first, *others = moved.stride()
                strides = (*others[:dim], first, *others[dim:])
                results.append(moved.new_empty_strided(shape, strides))
            else:
                results.append(empty(shape, dtype=spec.torch_dtype))
        return tuple(results)

    def meta_results(self) -> tuple[torch.Tensor, ...]:
        return self.new_results(functools.partial(torch.empty, device="meta"))


def formula_of(request: Request, operands: Operands, form: Form = "full") -> Formula:
    """With what only derivatives read, which `describe` leaves out."""
    traits = operators.traits_of(request.operator)
    _check_operands(request, operands)
    given = _dtypes(request, traits, operands)
    form = "bare" if three_pass.is_used(request) else form
    formula = operators.formula_for(request.operator, given, form)
    if request.transform and not texts.is_formula(request.operator):
        return transforms.with_masked_results(formula, traits.masked_result)
    return formula


def lacks_dims(role: str, spec: TensorSpec) -> bool:
    """Whether such a tensor has only the dims that number the lines."""
    return spec.indexing == "line" or (role == "initial" and spec.indexing == "own")


def leading_shape(shapes: Sequence[Sequence[int]], specs: Sequence[TensorSpec]) -> tuple[int, ...]:
    """The inputs' shapes without their trailing dims, broadcast together."""
    if len(specs) == 1 and not specs[0].shape:
        return tuple(shapes[0])
    pairs = [
        pair for pair in zip(shapes, specs) if pair[1].indexing not in ("segment", "checkpoint")
    ]
    return broadcast([leading("an input", shape, spec.shape) for shape, spec in pairs])


def input_shape(operator: str, inputs: Sequence[torch.Tensor]) -> tuple[int, ...]:
    """The same for a call that users make, in a form that torch.compile traces."""
    pairs = zip(inputs, texts.trailing_dims(operator)[0])
    return broadcast([leading("an input", input.shape, own) for input, own in pairs])


def _formula_for_kernel(request: Request, operands: Operands) -> Formula:
    formula = rewrites.for_kernel(formula_of(request, operands, "forward"), len(operands.scalars))
    takes_all = set(roles_of(operands)) <= {"inputs", "scalars"} and not request.static_mask
    return rewrites.with_counts_as_length(formula) if request.reduce and takes_all else formula


def describe(request: Request, operands: Operands) -> Problem:
    """Raises if the call is wrong."""
    formula = _formula_for_kernel(request, operands)
    given_shape = leading_shape([input.shape for input in operands.inputs], formula.inputs)
    dims = resolved_dims(request.dims, len(given_shape))
    by_line = replace(operands, initial=()) if formula.body else operands
    check_line_operands(request, by_line, given_shape, dims)
    if request.include_initial and (formula.results_read("x") or formula.results_read("index")):
        raise ValueError(
            "include_initial makes a result with no element, and finish reads the inputs or the "
            "position; use exclusive=True, or a finish that takes only the state"
        )
    shape = given_shape or (1,)

    segments = int(formula.body is not None)
    if operands.offsets is not None:
        segments = operands.offsets.shape[0] - 1
    if operands.offsets is not None and request.reduce:
        length = segments
    else:
        length = 1 if request.reduce else shape[dims[0]] + int(request.include_initial)
    collapses = request.reduce and operands.offsets is None
    traits = operators.traits_of(formula.name)
    if collapses and traits.needs_elements and any(guard_or_false(shape[dim] == 0) for dim in dims):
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
    if three_pass.is_used(request):
        three_pass.check(formula, operands)
    else:
        request = three_pass.replaced(request)
    problem = Problem(
        request=request,
        formula=formula,
        input_dtype=request.dtype or operands.inputs[-1].dtype,
        shape=shape,
        dims=dims,
        result_shape=result_shape,
        result_length=length,
        segments=segments,
        has_offsets=operands.offsets is not None,
    )
    if request.transform and guard_or_false(segments > limits.MAX_TRANSFORMED_SEGMENTS):
        raise ValueError(
            f"a transform takes at most {limits.MAX_TRANSFORMED_SEGMENTS:,} segments; split it"
        )
    if formula.body:
        _check_loop(problem, operands)
    return problem


def _check_loop(problem: Problem, operands: Operands) -> None:
    formula, length = problem.formula, problem.result_length
    if guard_or_false(length > limits.MAX_LOOP_LENGTH):
        raise ValueError(
            f"a loop takes at most {limits.MAX_LOOP_LENGTH:,} steps in one call, not {length:,}; "
            "run it in chunks with carry= and return_carry=True"
        )
    names = {
        "line": "initial or carry (which leaves out dim)",
        "segment": "a carry for each segment",
    }
    for tensor, spec in zip(operands.inputs + operands.initial, formula.inputs + formula.initials):
        name = names.get(spec.indexing, "an input")
        check_broadcasts(name, leading(name, tensor.shape, spec.shape), problem.shape_of(spec))


def _check_operands(request: Request, operands: Operands) -> None:
    inputs, initials = map(len, texts.trailing_dims(request.operator))
    if len(operands.inputs) != inputs:
        raise ValueError(f"the operator takes {inputs} inputs, not {len(operands.inputs)}")
    if len(operands.initial) not in (0, initials):
        raise ValueError(f"initial or carry needs {initials} values, not {len(operands.initial)}")
    device = operands.inputs[-1].device
    if device.type not in ("cpu", "cuda", "meta") or (device.type == "cuda" and torch.version.hip):
        raise RuntimeError(f"gpuscan runs on NVIDIA GPUs and CPUs, not {device}; use .cpu()")
    for role, tensor in with_roles(operands):
        is_of_groups = operands.order is not None and role in SEGMENT_ROLES
        name = "input" if role == "inputs" else "groups" if is_of_groups else role
        dtypes.check(tensor.dtype, name)
        if tensor.device != device and not is_cpu_scalar(tensor):
            raise RuntimeError(f"{name} is on {tensor.device}; move it to {device}")


def check_line_operands(
    request: Request, operands: Operands, shape: tuple[int, ...], dims: tuple[int, ...]
) -> None:
    """Checks the mask, resets, offsets and initial values against the inputs' `shape`."""
    mask, resets, offsets = operands.mask, operands.resets, operands.offsets
    if request.include_initial and (request.exclusive or resets is not None or offsets is not None):
        raise ValueError(
            "include_initial does not go with exclusive, resets or offsets, nor groups; drop one"
        )
    if request.static_mask is not None:
        check_broadcasts("the StaticMask", masks.parse(request.static_mask)[0], shape)
    for name, flags in (("mask", mask), ("resets", resets)):
        if flags is not None:
            check_broadcasts(name, flags.shape, shape)
    line_shape = [size for dim, size in enumerate(shape) if dim not in dims]
    for start, own in zip(operands.initial, texts.trailing_dims(request.operator)[1]):
        found = leading("initial or carry", start.shape, own)
        check_broadcasts("initial or carry (which leaves out dim)", found, line_shape)
    if offsets is not None:
        if offsets.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"offsets must be int32 or int64, not {offsets.dtype}")
        if offsets.ndim != 1 or guard_or_false(offsets.shape[0] == 0):
            raise ValueError("offsets must be 1-D, and run from 0 to at most the length of dim")
        if len(dims) != 1:
            raise ValueError("offsets divide one dim, as groups do; say which with dim=")
    if (order := operands.order) is not None:
        if offsets is None or order.dtype != torch.int32 or order.ndim != 1:
            raise TypeError("the order of groups must be 1-D and int32; make them with Groups")
        check_index_length(order.shape[0], shape[dims[0]] if shape else 1)


def _dtypes(request: Request, traits: Traits, operands: Operands) -> operators.Dtypes:
    for name, dtype in (("dtype", request.dtype), ("accumulate", request.accumulate)):
        if dtype is not None:
            dtypes.check(dtype, name)
    inputs, common = operands.inputs, None
    if not traits.is_custom:
        dtype = request.dtype or (torch.result_type(*inputs) if inputs[1:] else inputs[0].dtype)
        common = lowering.common_of(traits, dtypes.name(dtype), request.dtype is not None)
    return operators.Dtypes(
        inputs=tuple([dtypes.name(input.dtype) for input in inputs]),
        initials=tuple([dtypes.name(start.dtype) for start in operands.initial]),
        accumulate=dtypes.name(request.accumulate) if request.accumulate else None,
        cast=dtypes.name(request.dtype) if request.dtype else None,
        common=common,
        has_carry=request.return_carry,
    )
