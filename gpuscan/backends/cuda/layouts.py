"""Which `Access` suits an operand's strides on a GPU, and which ones its strides allow."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...calls.problem import Problem
from ..view import COLUMNS, POSITIONS, ROWS, Access, Layout, Operand, View, is_always_per_line

VECTOR_BYTES, SECTOR_BYTES, CACHE_LINE_BYTES = 16, 32, 128


def _is_per_line(problem: Problem, view: View, n: int) -> bool:
    """It is also so for an operand in memory that is broadcast along the positions."""
    operand = view.operands[n]
    is_broadcast = view.positions[0].size > 1 and not any(a.strides[n] for a in view.positions)
    is_loaded = operand.role != "outputs" and operand.is_in_memory
    return is_always_per_line(problem, operand) or (is_loaded and is_broadcast)


def _is_dense(view: View, n: int, layout: Layout) -> bool:
    fastest = view.sides[Access(layout).order[0]]
    if layout in ("along_positions", "broadcast", "flat") and view.has("order"):
        return False
    return fastest.strides[n] == 1 or (fastest.strides[n] == 0 and fastest.size <= 1)


def _best_access(problem: Problem, view: View, n: int, in_any_order: bool) -> Access:
    if _is_per_line(problem, view, n):
        return Access("per_line")
    if not view.has_one_column_stride(n):
        return Access("direct")
    strides = [side.strides[n] or math.inf for side in view.sides]
    layout: Layout
    if in_any_order and strides[ROWS] < min(strides[POSITIONS], strides[COLUMNS]) < math.inf:
        layout = "along_rows"
    elif view.columns.size == 1 or strides[POSITIONS] < strides[COLUMNS] < math.inf:
        layout = "along_positions"
    else:
        layout = "along_columns" if view.columns.strides[n] else "broadcast"
    _, second, third = Access(layout).order
    return Access(
        layout,
        dense=_is_dense(view, n, layout),
        multi_stride=not view.has_one_position_stride(n),
        swapped=in_any_order and strides[third] < strides[second] < math.inf,
    )


def with_best_accesses(problem: Problem, view: View, in_any_order: bool = False) -> View:
    """They assume all that is true of each operand. Unless `in_any_order`, rows are copied last."""
    accesses = [_best_access(problem, view, n, in_any_order) for n in range(len(view.operands))]
    return view._replace(accesses=tuple(accesses))


def is_flat(problem: Problem, view: View, n: int) -> bool:
    """Whether the operand's columns, positions and rows follow one another with no gap."""
    rows, positions, columns = view.sides
    return (
        _is_dense(view, n, "flat")
        and positions.strides[n] == columns.size
        and rows.strides[n] == view.length * columns.size
        and view.operands[n].indexing == "own"
        and not problem.request.include_initial
    )


def is_allowed(problem: Problem, view: View, n: int) -> bool:
    """Whether what `view.accesses[n]` assumes is true."""
    access, columns = view.accesses[n], view.columns
    if access.layout == "per_line":
        return _is_per_line(problem, view, n)
    return (
        (not access.dense or _is_dense(view, n, access.layout))
        and (access.multi_stride or view.has_one_position_stride(n))
        and (access.layout == "direct" or view.has_one_column_stride(n))
        and (access.layout != "flat" or is_flat(problem, view, n))
        and (access.layout != "broadcast" or (columns.size > 1 and columns.strides[n] == 0))
    )


def alignment(view: View, n: int) -> int:
    """Each of the operand's contiguous runs starts at a multiple of this many bytes."""
    access, (first, *later) = view.accesses[n], view.position_axes(n)
    starts = [view.sides[side].strides[n] for side in access.order[1:] if access.layout != "flat"]
    starts += [axis.strides[n] for axis in view.batch] + [axis.strides[0] for axis in later]
    if later and access.order[0] == POSITIONS:
        starts.append(first.size)
    return math.gcd(*starts) * view.operands[n].itemsize


def shared_owners(operands: Sequence[Operand], accesses: Sequence[Access]) -> list[int]:
    """For each operand, whose shared memory it uses: its own, or an input's that it overwrites."""
    kinds = [
        (operand.dtype, operand.entries, access.layout, access.swapped, access.unaligned)
        for operand, access in zip(operands, accesses)
    ]
    # An input that is read at a neighbouring position is read by other threads too.
    free = [n for n, o in enumerate(operands) if (o.role, o.indexing) == ("inputs", "own")]
    owners = list(range(len(operands)))
    for n, operand in enumerate(operands):
        alike = [m for m in free if kinds[m] == kinds[n]]
        if operand.role == "outputs" and alike:
            owners[n] = alike[0]
            free.remove(alike[0])
    return owners
