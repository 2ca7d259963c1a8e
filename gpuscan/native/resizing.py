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
from ..operators.formula import TABLES


class Product(NamedTuple):
    """`constant + prod(values[n] for n in factors)`, where no factors give 0 and not 1.

    `values` has each tensor's sizes and strides, and then the results of the earlier products.
    """

    constant: int
    factors: tuple[int, ...] = ()


def packed(products: Sequence[Product]) -> bytes:
    words = [word for constant, factors in products for word in (constant, len(factors), *factors)]
    return array.array("q", words).tobytes()


def can_resize(launch: Launch, outputs: Sequence[Tensor]) -> bool:
    """Only small calls can. For a large one the tile matters, and the time to plan it does not."""
    problem, view, kernel = launch.plan
    largest = math.prod(1 << (size - 1).bit_length() for size in problem.shape)
    specs = problem.formula.inputs + problem.formula.outputs
    # A pattern says which sizes are equal, but not which differ by one. So it cannot check an `out`
    # whose length is one more than the input's, or one less than that of the offsets.
    has_own_length = problem.request.include_initial or (
        problem.request.reduce and problem.segments
    )
    return (
        largest <= size_classes.MAX_SMALL
        and view.is_all_in_memory
        and not any(spec.shape or spec.indexing in (*TABLES, "last") for spec in specs)
        and not kernel.backend.assumes_sizes(kernel.variant)
        and not (outputs and has_own_length)
        and all(output.is_contiguous() for output in outputs)
    )


def for_any_sizes(launch: Launch, tensors: Sequence[Tensor]) -> list[Product]:
    """The results' sizes, their strides, and the Geometry. `tensors` are the operands and `out`."""
    problem, view, _ = launch.plan
    request, rank = problem.request, len(problem.result_shape)
    *starts, results_at = itertools.accumulate([2 * tensor.ndim for tensor in tensors], initial=0)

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
        first = starts[n] + tensors[n].ndim if n < len(tensors) else results_at + rank
        return Product(0, (first + view.own_dims[n][axis.dims[0]],))

    segments, length = Product(0), Product(1)
    for start, operand in zip(starts, view.operands):
        if operand.role == "offsets":
            segments = length = Product(-1, (start,))
    if not request.reduce:
        length = size(problem.dims)
        length = length._replace(constant=length.constant + request.include_initial)
    result_sizes = [
        length if dim in problem.dims else size([dim])
        for dim in range(len(problem.shape))
        if rank == len(problem.shape) or (rank and dim not in problem.dims)
    ]
    inner = [tuple(range(results_at + dim + 1, results_at + rank)) for dim in range(rank)]
    geometry = launch.geometry_struct.in_order(
        results=length,
        segments=segments,
        **{name: Product(value) for name, value in launch.machine.items()},
        sizes=[size(axis.dims) for axis in view.axes],
        strides=[stride(n, axis) for n in range(len(view.operands)) for axis in view.axes],
    )
    return [*result_sizes, *[Product(0 if factors else 1, factors) for factors in inner], *geometry]
