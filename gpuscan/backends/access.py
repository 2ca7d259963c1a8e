"""What a kernel assumes of each operand's strides."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from ..calls.problem import Problem
from ..operators.formula import TABLES
from .view import Operand, View

ROWS, POSITIONS, COLUMNS = range(3)  # the sides of a tile
VECTOR_BYTES, SECTOR_BYTES, CACHE_LINE_BYTES = 16, 32, 128

Layout = Literal["along", "across", "down", "flat", "shared", "direct", "per_line"]
_FASTEST_SIDES = {"down": ROWS, "across": COLUMNS, "flat": COLUMNS, "direct": COLUMNS}


class Access(NamedTuple):
    """`include/view.h` explains each field."""

    layout: Layout
    dense: bool = False
    folded: bool = False
    swapped: bool = False
    skewed: bool = False

    @property
    def is_staged(self) -> bool:
        return self.layout not in ("direct", "per_line")

    @property
    def order(self) -> tuple[int, ...]:
        """The sides of a tile as threads move them, fastest first."""
        fastest = _FASTEST_SIDES.get(self.layout, POSITIONS)
        others = [side for side in (POSITIONS, COLUMNS, ROWS) if side != fastest]
        return fastest, *(others[::-1] if self.swapped else others)


def _is_always_per_line(problem: Problem, view: View, n: int) -> bool:
    role, _, is_number, _, reach = view.operands[n]
    if reach in (*TABLES, "last"):
        return True
    if role == "outputs":
        return problem.request.reduce
    return is_number or role in ("offsets", "initial")


def _is_constant_along_lines(view: View, n: int) -> bool:
    is_read = view.operands[n].role not in ("outputs", "static_mask")
    return is_read and view.positions[0].size > 1 and not any(a.strides[n] for a in view.positions)


def _is_dense(view: View, n: int, layout: Layout) -> bool:
    fastest = view.sides[Access(layout).order[0]]
    return fastest.strides[n] == 1 or (fastest.strides[n] == 0 and fastest.size <= 1)


def best_access(problem: Problem, view: View, n: int, in_any_order: bool) -> Access:
    """The most that can be assumed of operand n. Unless `in_any_order`, rows move last."""
    if _is_always_per_line(problem, view, n) or _is_constant_along_lines(view, n):
        return Access("per_line")
    if not view.is_even(n):
        return Access("direct")
    steps = [side.strides[n] or math.inf for side in view.sides]
    layout: Layout
    if in_any_order and steps[ROWS] < min(steps[POSITIONS], steps[COLUMNS]) < math.inf:
        layout = "down"
    elif view.columns.size == 1 or steps[POSITIONS] < steps[COLUMNS] < math.inf:
        layout = "along"
    else:
        layout = "across" if view.columns.strides[n] else "shared"
    access = Access(layout, _is_dense(view, n, layout), len(view.runs(n)) > 1)
    _, second, third = access.order
    return access._replace(swapped=in_any_order and steps[third] < steps[second] < math.inf)


def any_access(problem: Problem, view: View, n: int, across: bool, folded: bool) -> Access:
    """One that takes any strides."""
    if _is_always_per_line(problem, view, n):
        return Access("per_line")
    return Access("across" if across else "along", False, folded)


def is_flat(problem: Problem, view: View, n: int) -> bool:
    """Whether the operand's columns, positions and rows follow one another with no gap."""
    rows, positions, columns = view.sides
    follow = _is_dense(view, n, "flat") and positions.strides[n] == columns.size
    follow = follow and rows.strides[n] == view.length * columns.size
    return follow and view.operands[n].reach == "own" and not problem.request.include_initial


def allows(problem: Problem, view: View, n: int, access: Access) -> bool:
    """Whether what `access` assumes is true of operand n."""
    layout, columns = access.layout, view.columns
    if layout == "per_line":
        return _is_always_per_line(problem, view, n) or _is_constant_along_lines(view, n)
    return (
        (not access.dense or _is_dense(view, n, layout))
        and (access.folded or len(view.runs(n)) == 1)
        and (layout == "direct" or view.is_even(n))
        and (layout != "flat" or is_flat(problem, view, n))
        and (layout != "shared" or (columns.size > 1 and columns.strides[n] == 0))
    )


def alignment(view: View, n: int, access: Access) -> int:
    """Each run of the operand's memory starts at a multiple of this many bytes from its first."""
    first, *later = view.runs(n)
    steps = [side.strides[n] for side in view.sides]
    starts = [steps[side] for side in access.order[1:] if access.layout != "flat"]
    starts += [axis.strides[n] for axis in view.batch] + [run.strides[0] for run in later]
    if later and access.order[0] == POSITIONS:
        starts.append(first.size)
    return math.gcd(*starts) * view.operands[n].itemsize


def homes(operands: Sequence[Operand], accesses: Sequence[Access]) -> list[int]:
    """For each operand, the one whose shared memory it uses: itself, or an input it overwrites."""
    kinds = [
        (each.dtype, each.entries, how.layout, how.swapped, how.skewed)
        for each, how in zip(operands, accesses)
    ]
    # A shifted plane is read across the chunks of other threads.
    free = [n for n, each in enumerate(operands) if (each.role, each.reach) == ("inputs", "own")]
    found = list(range(len(operands)))
    for n, each in enumerate(operands):
        twins = [m for m in free if kinds[m] == kinds[n]]
        if each.role == "outputs" and twins:
            found[n] = twins[0]
            free.remove(twins[0])
    return found
