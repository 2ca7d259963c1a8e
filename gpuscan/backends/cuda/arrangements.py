"""The ways to lay a call's axes on a tile and to move its operands. `tiling.py` picks one."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ...calls.problem import Problem
from ..access import POSITIONS, SECTOR_BYTES, VECTOR_BYTES, Access, alignment, best_access, is_flat
from ..view import View, last_output_of, lead_of
from .tiles import WARP

_LONGEST_FLAT, _WIDEST_FLAT = 128, 16  # more columns are as quick to read directly
_LONG_SIDE = 512  # elements; along a longer one, padding and short runs cost little
_NARROWEST_SCANNED_DIRECTLY = 4  # bytes; narrower elements would fill the registers too soon


class Arrangement(NamedTuple):
    view: View
    accesses: tuple[Access, ...]

    def changed(self, change: Callable[[int, Access], Access]) -> Arrangement:
        return self._replace(accesses=tuple([change(*each) for each in enumerate(self.accesses)]))


def arranged(problem: Problem, view: View, in_any_order: bool = False) -> Arrangement:
    places = range(len(view.operands))
    return Arrangement(view, tuple([best_access(problem, view, n, in_any_order) for n in places]))


def _is_simple(view: View, n: int) -> bool:
    """One instruction moves an element, and one stride steps along a line."""
    return VECTOR_BYTES % view.operands[n].itemsize == 0 and len(view.runs(n)) == 1


def _crossed(problem: Problem, view: View) -> Iterator[Arrangement]:
    """Where input and output lie in different orders, a tile spans the nearest axes of both."""
    by_input, output = view.line_axes, last_output_of(view.operands)
    by_output = sorted(by_input, key=lambda axis: axis.strides[output] or math.inf)
    if by_output[:2] != by_input[:2]:
        pairs = [(by_output[0], by_input[0]), (by_input[0], by_output[0])]
        if by_output[0] == by_input[0]:
            pairs = [(by_input[0], by_input[1]), (by_input[0], by_output[1])]
        for columns, rows in pairs:
            yield arranged(problem, view.with_sides([columns], rows), in_any_order=True)


def _widened(problem: Problem, view: View) -> Iterator[Arrangement]:
    """Few columns take in the axes that follow them in the input, whatever other operands do."""
    lead, lines = lead_of(view.operands), view.line_axes
    if 1 < view.columns.size < _LONG_SIDE and view.columns == lines[0]:
        wider = [view.with_sides(lines[:count]) for count in range(len(lines), 1, -1)]
        yield from [arranged(problem, each) for each in wider if each.is_even(lead)][:1]


def _turned(problem: Problem, view: View) -> Iterator[Arrangement]:
    """With rows as columns, a warp takes the same part of many lines, and stops as they end."""
    is_short_and_ragged = view.length < _LONG_SIDE and view.length.bit_count() > 1
    if view.columns.size == 1 and view.rows.size >= WARP and is_short_and_ragged:
        yield arranged(problem, view.with_sides([view.rows]))


def _flattened(problem: Problem, way: Arrangement) -> Arrangement:
    """Short runs that are no whole number of vectors move as one piece."""
    view = way.view

    def change(n: int, how: Access) -> Access:
        is_ragged = view.sides[how.order[0]].size * view.operands[n].itemsize % VECTOR_BYTES != 0
        can_be = how.dense and is_flat(problem, view, n) and _is_simple(view, n)
        return Access("flat", dense=True) if is_ragged and can_be else how

    # A flat plane has no padding, so the rows in a warp must not all start in the same banks.
    shares_banks = view.columns.size > 1 and view.length % 8 == 0
    is_small = view.length <= _LONGEST_FLAT and view.columns.size <= _WIDEST_FLAT
    return way.changed(change) if is_small and not shares_banks else way


def _direct(problem: Problem, view: View) -> Iterator[Arrangement]:
    """Nothing is staged, so all lines can be columns, and no tile has room to spare."""
    is_narrow = view.operands[lead_of(view.operands)].itemsize < _NARROWEST_SCANNED_DIRECTLY
    if view.columns.size > 1 and (problem.request.reduce or not is_narrow):
        way = arranged(problem, view.with_sides(view.line_axes))
        yield way.changed(lambda _, how: Access("direct") if how.is_staged else how)


def _skewed(way: Arrangement) -> Arrangement:
    """Misaligned operands arrive by whole vectors, and columns of results leave from registers."""
    view = way.view

    def change(n: int, how: Access) -> Access:
        operand, side = view.operands[n], how.order[0]
        if not (how.dense and _is_simple(view, n)) or how.layout == "flat":
            return how
        is_wide = view.sides[side].size * operand.itemsize >= SECTOR_BYTES
        if operand.role == "outputs":
            return Access("direct") if is_wide and how.layout == "across" else how
        if side == POSITIONS:  # an input's chunks are long enough to have the room anyway
            gains = operand.role != "inputs" and view.length >= WARP
        else:  # few columns are packed, and then all that matters is where each batch starts
            gains = is_wide or view.batch_alignment(n) % VECTOR_BYTES != 0
        return how._replace(skewed=gains and alignment(view, n, how) % VECTOR_BYTES != 0)

    return way.changed(change)


def _is_possible(way: Arrangement) -> bool:
    direct = [n for n, how in enumerate(way.accesses) if how.layout == "direct"]
    return all(_is_simple(way.view, n) and way.view.operands[n].reach == "own" for n in direct)


def other_arrangements(problem: Problem, usual: Arrangement) -> list[Arrangement]:
    view = usual.view
    if view.has("static_mask") or problem.request.strategy == "three_pass":
        return []
    flat = _flattened(problem, usual)
    ways = [usual, flat] if flat != usual else [usual, *_turned(problem, view)]
    for kind in (_crossed, _widened, _direct):
        ways += kind(problem, view)
    ways += [_skewed(each) for each in ways]
    return [
        each for n, each in enumerate(ways) if n and each not in ways[:n] and _is_possible(each)
    ]
