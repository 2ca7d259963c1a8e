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
from .arithmetic import arithmetic_of
from .cards import Card
from .layouts import SECTOR_BYTES, VECTOR_BYTES, with_best_accesses
from .workload import workload_of

_MIN_COLUMNS, _FEW_COLUMNS = 4, 16
_MIN_LENGTH = 16  # along shorter lines, a thread takes longer to set up than to walk
# Beyond these mean lengths many positions lie in leaves, and tiles are quicker. With few columns
# that comes sooner, since each thread then reads a stretch of memory far from its neighbours'.
_MAX_MEAN_LENGTH, _MAX_MEAN_LENGTH_IF_FEW = 256, 32
_MAX_INDEX = 2**31 - 1024  # positions, segments and strides in bytes are ints, and get rounded up
# For all of a thread's columns. It holds several states and eight positions in registers, and its
# code has about 30 copies of the formula.
_MAX_WIDTH, _MAX_STATE_WORDS, _MAX_INPUT_WORDS, _MAX_INSTRUCTIONS = 4, 8, 8, 256
_THREADS, _REGISTER_FILE, _MIN_REGISTERS = 128, 65536, 64


class Walk(NamedTuple):
    """A CUDA variant's settings, in place of a `Tiling`. They are parameters of `walk.cu.j2`."""

    width: int  # the columns that a thread takes, if its vectors are aligned
    blocks_per_sm: int  # how many blocks the compiler must fit on a multiprocessor
    batch: int  # the positions that a transform's thread loads before it stores any
    prefetches: bool  # a thread begins by asking L2 for its segment


class _Needs(NamedTuple):
    """Of a thread, for each of its columns."""

    state_words: float
    input_words: float  # at one position
    instructions: int  # for one position
    itemsize: int  # of the widest operand that differs from column to column

    def max_width(self) -> int:
        """0 if even one column is too much."""
        limits = _MAX_STATE_WORDS, _MAX_INPUT_WORDS, _MAX_INSTRUCTIONS
        return int(min(_MAX_WIDTH, *[limit / need for limit, need in zip(limits, self) if need]))


def _needs(problem: Problem, view: View) -> _Needs:
    moving = [
        operand
        for operand, access in zip(view.operands, _accesses(problem, view))
        if access == Access("direct", dense=True)
    ]
    arithmetic = arithmetic_of(problem, view)
    return _Needs(
        state_words=sum(dtype.itemsize for dtype in field_dtypes(problem.formula, False)) / 4,
        input_words=sum(operand.itemsize for operand in moving if operand.role != "outputs") / 4,
        instructions=arithmetic.per_element(scans=not problem.needs_totals),
        itemsize=max([operand.itemsize for operand in moving], default=1),
    )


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
    request, columns = problem.request, view.columns.size
    if problem.is_scan or not problem.has_offsets or not view.is_all_in_memory:
        return False
    needs = _needs(problem, view)
    strides = [s * o.itemsize for s, o in zip(view.positions[0].strides, view.operands)]
    mean_length = _MAX_MEAN_LENGTH if columns >= _FEW_COLUMNS else _MAX_MEAN_LENGTH_IF_FEW
    return (
        not (request.strategy or request.block_size or request.warps)  # those describe tiles
        and size_classes.of_problem(problem) != "small"
        and columns >= _MIN_COLUMNS
        and max(view.columns.strides) == 1
        and _MIN_LENGTH <= view.length <= mean_length * problem.segments
        and max(view.length, problem.segments, *strides) <= _MAX_INDEX
        and needs.max_width() > 0
        # With nothing to total, stores of less than a sector are all that it would do.
        and (problem.needs_totals or columns * needs.itemsize >= SECTOR_BYTES)
    )


def _settings(problem: Problem, view: View) -> Walk:
    """The figures are fitted to softmax, its gradient, `var` and `sum` on an H100."""
    needs, columns, transforms = _needs(problem, view), view.columns.size, problem.request.transform
    most = min(needs.max_width(), max(VECTOR_BYTES // needs.itemsize, 1))
    most = min(most, 2) if columns < _FEW_COLUMNS else most  # fewer segments then share a warp
    width = math.gcd(1 << most.bit_length() - 1, columns)
    registers = 32 + width * (4 * needs.state_words + 8 * needs.input_words) + 16 * transforms
    # Without it, a thread that loads whole vectors once has enough bytes on their way.
    gains_by_prefetching = transforms or width * needs.itemsize < VECTOR_BYTES
    return Walk(
        width=width,
        blocks_per_sm=int(_REGISTER_FILE / _THREADS / max(registers, _MIN_REGISTERS)),
        batch=8 if needs.itemsize >= 4 else 4,
        prefetches=gains_by_prefetching and not view.has("order"),
    )


def variant_for(problem: Problem, view: View) -> Variant:
    return Variant(
        accesses=_accesses(problem, view),
        column_rank=1,
        batch_rank=max(len(view.batch), GENERAL_RANK - 2),
        length_rank=1,
        long_lines=False,
        settings=_settings(problem, view),
    )


def microseconds(problem: Problem, view: View, card: Card) -> float:
    """Roughly. It only has to rank it before the tiles that could stand in for it."""
    return cost.copy_microseconds(workload_of(problem, with_best_accesses(problem, view)), card)
