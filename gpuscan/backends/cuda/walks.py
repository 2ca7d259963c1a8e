"""Plans the kernel in `include/walk/`, in which a thread walks one segment of a few columns.

It serves reductions and transforms by offsets. Beside a tile it takes far fewer instructions, but
only columns that lie side by side make its loads coalesce.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from ...calls.problem import Problem
from .. import size_classes
from ..view import Access, View, is_always_per_line
from ..work import GENERAL_RANK, Variant, field_dtypes
from . import cost
from .cards import Card
from .layouts import VECTOR_BYTES, with_best_accesses
from .workload import workload_of

_MIN_COLUMNS = 4
# Beyond this, most elements lie in leaves, and a few threads are left to join long segments.
_MAX_MEAN_LENGTH = 256
_MAX_INDEX = 2**31 - 128  # positions, segments and strides in bytes are ints, and get rounded up
_MAX_STATE_BYTES = 32  # of all a thread's columns; it holds several such states in registers


class Walk(NamedTuple):
    """A CUDA variant's settings, in place of a `Tiling`. They are parameters of `walk.cu.j2`."""

    width: int  # the columns that a thread takes, if its vectors are aligned
    blocks_per_sm: int  # how many blocks the compiler must fit on a multiprocessor
    batch: int = 4
    prefetched: int = 32


def _accesses(problem: Problem, view: View) -> tuple[Access, ...]:
    return tuple(
        [
            Access(
                "per_line" if is_always_per_line(problem, operand) or not along else "direct",
                dense=across != 0,
            )
            for operand, along, across in zip(
                view.operands, view.positions[0].strides, view.columns.strides
            )
        ]
    )


def can_run(problem: Problem, view: View, variant: Variant) -> bool:
    """Whether it suits the call, and assumes nothing false of it."""
    return is_suitable(problem, view) and variant.accesses == _accesses(problem, view)


def is_suitable(problem: Problem, view: View) -> bool:
    request = problem.request
    if problem.is_scan or not problem.has_offsets or not view.is_all_in_memory:
        return False
    strides = [s * o.itemsize for s, o in zip(view.positions[0].strides, view.operands)]
    return (
        not (request.strategy or request.block_size or request.warps)  # those describe tiles
        and size_classes.of_problem(problem) != "small"
        and view.columns.size >= _MIN_COLUMNS
        and max(view.columns.strides) == 1
        and 1 < view.length <= _MAX_MEAN_LENGTH * problem.segments
        and max(view.length, problem.segments, *strides) <= _MAX_INDEX
    )


def _width(problem: Problem, view: View) -> int:
    pairs = zip(view.operands, view.columns.strides)
    widest = max([o.itemsize for o, stride in pairs if stride and o.indexing == "own"], default=1)
    state_bytes = sum(dtype.itemsize for dtype in field_dtypes(problem.formula, long_lines=False))
    most = min(VECTOR_BYTES // widest, _MAX_STATE_BYTES // max(state_bytes, 1))
    return math.gcd(1 << max(most, 1).bit_length() - 1, view.columns.size)


def variant_for(problem: Problem, view: View) -> Variant:
    return Variant(
        accesses=_accesses(problem, view),
        column_rank=1,
        batch_rank=max(len(view.batch), GENERAL_RANK - 2),
        length_rank=1,
        long_lines=False,
        settings=Walk(_width(problem, view), blocks_per_sm=5),
    )


def microseconds(problem: Problem, view: View, card: Card) -> float:
    """Roughly. It only has to rank it before the tiles that could stand in for it."""
    return cost.copy_microseconds(workload_of(problem, with_best_accesses(problem, view)), card)
