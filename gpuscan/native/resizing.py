"""A plan's sizes and strides as products of those of the call's tensors.

The native path evaluates them to run sizes that Python has never seen. They hold for all calls that
share a `Signature::pattern_key`.
"""

from __future__ import annotations

import array
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ..backends import size_classes
from ..backends.launch import Launch
from ..backends.view import Axis


class Product(NamedTuple):
    """`constant + prod(values[n] for n in factors) / divisor`, where no factors give 0 and not 1.

    `values` has each tensor's sizes and strides, and then the results of the earlier products. If
    the division leaves a remainder, the native path declines the call.
    """

    constant: int
    factors: tuple[int, ...] = ()
    divisor: int = 1


class Products(NamedTuple):
    # Places in `values`, and what must stand there: the sizes and strides of the trailing dims.
    required: list[tuple[int, int]]
    results: list[Product]  # each result's sizes, and then its strides
    geometry: list[Product]

    def packed(self) -> bytes:
        words = [len(self.required), *itertools.chain(*self.required), len(self.results)]
        for constant, factors, divisor in self.results + self.geometry:
            words += [constant, divisor, len(factors), *factors]
        return array.array("q", words).tobytes()


def can_resize(launch: Launch, tensors: Sequence[Tensor], outputs: Sequence[Tensor]) -> bool:
    """Only small calls can. For a large one the tile matters, and the time to plan it does not."""
    problem, view, kernel = launch.plan
    largest = math.prod(1 << (size - 1).bit_length() for size in problem.shape)
    specs = problem.formula.inputs + problem.formula.initials + problem.formula.outputs
    # A pattern says which sizes are equal, but not which differ by one. So it cannot check an `out`
    # whose length is one more than the input's, or one less than that of the offsets.
    has_own_length = problem.request.include_initial or (
        problem.request.reduce and problem.segments
    )
    has_long_strides = any(stride >= 2**31 for tensor in tensors for stride in tensor.stride())
    return (
        largest <= size_classes.MAX_SMALL
        and view.is_all_in_memory
        and not any(spec.indexing in ("segment", "checkpoint", "partial_sum") for spec in specs)
        # A pattern says which strides need 64 bits, but not whether they do in whole elements.
        and not (has_long_strides and any(spec.shape for spec in specs))
        and not kernel.backend.assumes_sizes(kernel.variant)
        and not (outputs and has_own_length)
        and all(output.is_contiguous() for output in outputs)
    )


def for_any_sizes(launch: Launch, tensors: Sequence[Tensor]) -> Products:
    """`tensors` are the operands and `out`."""
    problem, view, _ = launch.plan
    request, rank = problem.request, len(problem.result_shape)
    specs = problem.formula.specs_of([operand.role for operand in view.operands])
    # `values` has the given tensors, and then the results, which take the place of a missing `out`.
    ranks = [tensor.ndim for tensor in tensors] + [len(shape) for shape in problem.result_shapes]
    starts = list(itertools.accumulate([2 * rank for rank in ranks], initial=0))

    def size_index(dim: int) -> int:
        """Where `values` has the size of this dim: in an input that does not broadcast along it."""
        owns = [
            (n, dims[dim])
            for n, dims in enumerate(view.own_dims)
            if n < len(problem.formula.inputs)
        ]
        return next(starts[n] + own for n, own in owns if own is not None)

    def size(dims: Sequence[int]) -> Product:
        factors = tuple([size_index(dim) for dim in dims if problem.shape[dim] != 1])
        return Product(0 if factors else 1, factors)

    def stride(n: int, axis: Axis) -> Product:
        if axis.strides[n] == 0:
            return Product(0)
        place = starts[n] + ranks[n] + view.own_dims[n][axis.dims[0]]
        return Product(0, (place,), divisor=view.operands[n].entries)

    segments, length = Product(problem.segments), Product(1)
    for start, operand in zip(starts, view.operands):
        if operand.role == "offsets":
            segments = length = Product(-1, (start,))
    if not request.reduce:
        length = size(problem.dims)
        length = length._replace(constant=length.constant + request.include_initial)
    results: list[Product] = []
    for spec, start in zip(problem.formula.outputs, starts[len(tensors) :]):
        is_carry = spec.indexing == "last"
        keeps_dims = rank == len(problem.shape) and spec.indexing != "line"
        sizes = [
            size([dim]) if dim not in problem.dims else Product(1) if is_carry else length
            for dim in range(len(problem.shape))
            if is_carry or keeps_dims or (rank and dim not in problem.dims)
        ]
        sizes += map(Product, spec.shape)
        inner = [tuple(range(start + dim + 1, start + len(sizes))) for dim in range(len(sizes))]
        results += sizes + [Product(0 if factors else 1, factors) for factors in inner]
    required = [
        pair
        for tensor, spec, start in zip(tensors, specs, starts)
        for dim in range(tensor.ndim - len(spec.shape), tensor.ndim)
        for pair in (
            (start + dim, tensor.size(dim)),
            (start + tensor.ndim + dim, tensor.stride(dim)),
        )
    ]
    geometry = launch.geometry_struct.in_order(
        results=length,
        segments=segments,
        **{name: Product(value) for name, value in launch.machine.items()},
        sizes=[size(axis.dims) for axis in view.axes],
        strides=[stride(n, axis) for n in range(len(view.operands)) for axis in view.axes],
    )
    return Products(required, results, geometry)
