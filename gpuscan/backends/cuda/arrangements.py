"""The ways to lay a call's axes on a tile and to move its operands. `tiling.py` picks the quickest."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from ...calls.problem import Problem
from ..access import POSITIONS, SECTOR_BYTES, VECTOR_BYTES, Access, alignment, best_access, is_flat
from ..view import View, last_output_of, lead_of
from .tiles import WARP

_LONGEST_FLAT = 128
_LONG_SIDE = 512  # elements; along a longer one, padding and short runs cost little


class Arrangement(NamedTuple):
    view: View
    accesses: tuple[Access, ...]
    note: str = ""


def _accessed(problem: Problem, view: View, in_any_order: bool = False) -> Arrangement:
    places = range(len(view.operands))
    return Arrangement(view, tuple([best_access(problem, view, n, in_any_order) for n in places]))


def _is_plain(view: View, n: int, access: Access) -> bool:
    """One instruction moves an element, and one stride steps along a line."""
    return VECTOR_BYTES % view.operands[n].itemsize == 0 and not access.folded


def _can_be_direct(view: View, n: int) -> bool:
    is_one_move = VECTOR_BYTES % view.operands[n].itemsize == 0
    return is_one_move and view.operands[n].reach == "own" and len(view.runs(n)) == 1


def _crossed(problem: Problem, view: View) -> Iterator[Arrangement]:
    """Where input and output lie in different orders, a tile spans the nearest axes of both."""
    lines, output = view.line_axes, last_output_of(view.operands)
    by_output = sorted(lines, key=lambda axis: axis.strides[output] or math.inf)
    if len(lines) < 2 or by_output[:2] == lines[:2]:
        return
    pairs = [(by_output[0], lines[0]), (lines[0], by_output[0])]
    if by_output[0] == lines[0]:
        pairs = [(lines[0], lines[1]), (lines[0], by_output[1])]
    for columns, rows in pairs:
        yield _accessed(problem, view.with_sides([columns], rows), in_any_order=True)


def _widened(problem: Problem, view: View) -> Iterator[Arrangement]:
    """Few columns take in the axes that follow them in the input, whatever other operands do."""
    lead, lines = lead_of(view.operands), view.line_axes
    if 1 < view.columns.size < _LONG_SIDE and view.columns == lines[0]:
        for count in range(len(lines), 1, -1):
            if (wide := view.with_sides(lines[:count])).is_even(lead):
                yield _accessed(problem, wide)
                return


def _turned(problem: Problem, view: View) -> Iterator[Arrangement]:
    """With rows as columns, a warp takes the same positions of many lines, and stops when they do."""
    if view.columns.size == 1 and view.rows.size >= WARP and view.length < _LONG_SIDE and view.length.bit_count() > 1:
        yield _accessed(problem, view.with_sides([view.rows]))


def _flattened(problem: Problem, view: View) -> Iterator[Arrangement]:
    """Short rows that are no whole number of vectors move as one piece."""
    usual = _accessed(problem, view)

    def gains(n: int, how: Access) -> bool:
        is_ragged = view.length * view.operands[n].itemsize % VECTOR_BYTES != 0
        return how == Access("along", dense=True) and is_ragged and is_flat(problem, view, n) and _is_plain(view, n, how)

    accesses = tuple([how._replace(layout="flat") if gains(n, how) else how for n, how in enumerate(usual.accesses)])
    if view.length <= _LONGEST_FLAT and accesses != usual.accesses:
        yield Arrangement(view, accesses)


def _direct(problem: Problem, view: View) -> Iterator[Arrangement]:
    if view.columns.size > 1:
        flat = view.with_sides(view.line_axes)
        yield Arrangement(flat, tuple([Access("direct") if how.is_staged else how for how in _accessed(problem, flat).accesses]))


def _without_vector_stores(way: Arrangement) -> Arrangement:
    """Misaligned operands arrive by whole vectors, and columns of results leave from registers."""

    def changed(n: int, how: Access) -> Access:
        operand = way.view.operands[n]
        if not (how.dense and _is_plain(way.view, n, how)) or how.layout == "flat":
            return how
        side = how.order[0]
        is_wide = side != POSITIONS and way.view.sides[side].size * operand.itemsize >= SECTOR_BYTES
        if operand.role == "outputs":
            return Access("direct") if is_wide and how.layout == "across" else how
        is_misaligned = alignment(way.view, n, how) % VECTOR_BYTES != 0
        is_packed = how.layout == "across" and math.gcd(*[a.strides[n] for a in (way.view.rows, *way.view.batch)]) * operand.itemsize % VECTOR_BYTES != 0
        is_narrow = side == POSITIONS and operand.role != "inputs" and way.view.length >= WARP
        return how._replace(skewed=is_misaligned and (is_wide or is_narrow or is_packed))

    return way._replace(accesses=tuple([changed(*each) for each in enumerate(way.accesses)]), note=way.note + "s")


def arrangements(problem: Problem, view: View, is_small: bool) -> list[Arrangement]:
    """The usual one comes first. A small call has no other, as a build costs more than it saves."""
    ways = [_accessed(problem, view)]
    if is_small or view.has("static_mask") or problem.request.strategy == "three_pass":
        return ways
    for kind in (_crossed, _widened, _turned, _flattened, _direct):
        ways += [each._replace(note=kind.__name__[1] + str(n or "")) for n, each in enumerate(kind(problem, view))]
    ways += [other for way in ways if (other := _without_vector_stores(way)).accesses != way.accesses]
    return [
        way
        for way in ways
        if all(how.layout != "direct" or _can_be_direct(way.view, n) for n, how in enumerate(way.accesses))
    ]
