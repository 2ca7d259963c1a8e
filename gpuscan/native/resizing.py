"""A plan's sizes and strides as products of those of the call's tensors.

With them the native path runs sizes that Python has never seen. `Signature::pattern_key` decides
for which they hold.
"""

from __future__ import annotations

import array
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ..backends.cuda import cards
from ..backends.steps import Launch
from ..backends.view import Axis
from ..operators.formula import TABLES


class Product(NamedTuple):
    """A constant, plus the product of the values at some places if there are any.

    The values are each tensor's sizes and strides, and then those of the earlier products.
    """

    constant: int
    places: tuple[int, ...] = ()


def packed(products: Sequence[Product]) -> bytes:
    words = [word for constant, places in products for word in (constant, len(places), *places)]
    return array.array("q", words).tobytes()


def can_resize(launch: Launch, outputs: Sequence[Tensor]) -> bool:
    """Large calls are planned one by one: there the choice of tile matters, and time does not."""
    problem, tiles = launch.stage.problem, launch.stage.kernel.variant.tiling
    largest = math.prod(1 << (size - 1).bit_length() for size in problem.shape)
    ports = problem.formula.inputs + problem.formula.outputs
    # A pattern says which sizes are equal, but not which differ by one.
    has_own_length = problem.request.include_initial or (
        problem.request.reduce and problem.segments
    )
    return (
        largest <= cards.SMALL
        and problem.request.static_mask is None
        and not any(port.shape or port.reach in (*TABLES, "last") for port in ports)
        and not (tiles and tiles.packed)
        and not any(each.layout == "flat" for each in launch.stage.kernel.variant.accesses)
        and not (outputs and has_own_length)
        and all(each.is_contiguous() for each in outputs)
    )


def for_any_sizes(launch: Launch, tensors: Sequence[Tensor]) -> list[Product]:
    """The results' sizes, their strides, and the Geometry. `tensors` are the operands and `out`."""
    problem = launch.stage.problem
    view, request, rank = launch.stage.view, problem.request, len(problem.result_shape)
    *starts, results_at = itertools.accumulate([2 * each.ndim for each in tensors], initial=0)

    def size_place(dim: int) -> int:
        """In an input that does not repeat along it."""
        owns = [
            (n, each[dim])
            for n, each in enumerate(view.own_dims)
            if n < len(problem.formula.inputs)
        ]
        return next(starts[n] + own for n, own in owns if own is not None)

    def size(dims: Sequence[int]) -> Product:
        places = tuple([size_place(dim) for dim in dims if problem.shape[dim] != 1])
        return Product(0 if places else 1, places)

    def stride(n: int, axis: Axis) -> Product:
        if axis.strides[n] == 0:
            return Product(0)
        first = starts[n] + tensors[n].ndim if n < len(tensors) else results_at + rank
        return Product(0, (first + view.own_dims[n][axis.dims[0]],))  # type: ignore[operator]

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
    return [*result_sizes, *[Product(0 if each else 1, each) for each in inner], *geometry]
