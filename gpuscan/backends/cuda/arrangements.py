"""The ways to map a call's axes to a tile's sides, and to copy its operands. Each is a `View`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from ...calls import three_pass
from ...calls.problem import Problem
from ..view import POSITIONS, Access, View
from .layouts import SECTOR_BYTES, VECTOR_BYTES, alignment, is_flat, with_best_accesses
from .tiles import WARP

_MAX_FLAT_LENGTH, _MAX_FLAT_COLUMNS = 128, 16  # more columns are as quick to read directly
_LONG_SIDE = 512  # elements; along a longer side, padding and short runs cost little
_MIN_BYTES_TO_SCAN_DIRECTLY = 4  # narrower elements would waste most of each register

Named = tuple[str, View]


def _with_accesses(view: View, change: Callable[[int, Access], Access]) -> View:
    return view._replace(accesses=tuple([change(*pair) for pair in enumerate(view.accesses)]))


def _is_simple(view: View, n: int) -> bool:
    """One instruction moves an element, and one stride steps along a line."""
    return VECTOR_BYTES % view.operands[n].itemsize == 0 and view.has_one_position_stride(n)


def _transposing(problem: Problem, view: View) -> Iterator[Named]:
    """Where input and output lie in different orders, a tile spans the fastest axes of both."""
    by_input = view.line_axes
    by_output = sorted(by_input, key=lambda axis: axis.strides[view.last_output] or math.inf)
    if by_output[:2] != by_input[:2]:
        pairs = [(by_output[0], by_input[0]), (by_input[0], by_output[0])]
        if by_output[0] == by_input[0]:
            pairs = [(by_input[0], by_input[1]), (by_input[0], by_output[1])]
        for number, (columns, rows) in enumerate(pairs, start=1):
            turned = view.with_sides([columns], rows)
            yield f"transposing {number}", with_best_accesses(problem, turned, in_any_order=True)


def _with_more_columns(problem: Problem, view: View) -> Iterator[Named]:
    """Few columns take in the axes that follow them in the last input's memory."""
    lines = view.line_axes
    if 1 < view.columns.size < _LONG_SIDE and view.columns == lines[0]:
        for count in range(len(lines), 1, -1):
            wider = view.with_sides(lines[:count])
            if wider.has_one_column_stride(view.last_input):
                yield "more columns", with_best_accesses(problem, wider)
                return


def _rows_as_columns(problem: Problem, view: View) -> Iterator[Named]:
    """A warp then takes the same positions of many short lines, and can stop where they end."""
    is_short_and_uneven = view.length < _LONG_SIDE and view.length.bit_count() > 1
    if view.columns.size == 1 and view.rows.size >= WARP and is_short_and_uneven:
        yield "rows as columns", with_best_accesses(problem, view.with_sides([view.rows]))


def _flat(problem: Problem, view: View) -> Iterator[Named]:
    """Where short runs are no whole number of vectors, a tile is copied as one contiguous block."""

    def change(n: int, access: Access) -> Access:
        run_bytes = view.sides[access.order[0]].size * view.operands[n].itemsize
        can_be_flat = access.dense and is_flat(problem, view, n) and _is_simple(view, n)
        return Access("flat", dense=True) if can_be_flat and run_bytes % VECTOR_BYTES else access

    # A flat tile has no padding, so the rows in a warp must not all start in the same banks.
    has_bank_conflicts = view.columns.size > 1 and view.length % 8 == 0
    is_small = view.length <= _MAX_FLAT_LENGTH and view.columns.size <= _MAX_FLAT_COLUMNS
    if is_small and not has_bank_conflicts and (flat := _with_accesses(view, change)) != view:
        yield "flat", flat


def _direct(problem: Problem, view: View) -> Iterator[Named]:
    """Nothing goes through shared memory, so all lines can be columns, and every tile is full."""
    is_narrow = view.operands[view.last_input].itemsize < _MIN_BYTES_TO_SCAN_DIRECTLY
    if view.columns.size > 1 and (problem.request.reduce or not is_narrow):
        wide = with_best_accesses(problem, view.with_sides(view.line_axes))
        yield (
            "direct",
            _with_accesses(wide, lambda n, old: Access("direct") if old.is_staged else old),
        )


def _unaligned(view: View) -> View:
    """Misaligned operands are loaded by whole vectors, and wide results are stored directly."""

    def change(n: int, access: Access) -> Access:
        operand, side = view.operands[n], access.order[0]
        if not (access.dense and _is_simple(view, n)) or access.layout == "flat":
            return access
        is_wide = view.sides[side].size * operand.itemsize >= SECTOR_BYTES
        if operand.role == "outputs":
            return Access("direct") if is_wide and access.layout == "along_columns" else access
        if side == POSITIONS:  # an input's chunks are padded, and so have the room anyway
            gains = operand.role != "inputs" and view.length >= WARP
        else:  # few columns are packed, and then all that matters is where each batch starts
            gains = is_wide or view.batch_alignment(n) % VECTOR_BYTES != 0
        return access._replace(unaligned=gains and alignment(view, n) % VECTOR_BYTES != 0)

    return _with_accesses(view, change)


def _has_a_kernel(view: View) -> bool:
    direct = [n for n, access in enumerate(view.accesses) if access.layout == "direct"]
    return all(_is_simple(view, n) and view.operands[n].indexing == "own" for n in direct)


def alternatives(problem: Problem, default: View) -> dict[str, View]:
    """The other arrangements that are worth costing, by name."""
    if not default.is_all_in_memory or three_pass.is_used(problem.request):
        return {}
    named = [*_flat(problem, default)] or [*_rows_as_columns(problem, default)]
    for arrange in (_transposing, _with_more_columns, _direct):
        named += arrange(problem, default)
    named += [
        (f"{name}, unaligned", _unaligned(view)) for name, view in [("default", default), *named]
    ]
    found: dict[str, View] = {}
    for name, view in named:
        if view != default and view not in found.values() and _has_a_kernel(view):
            found[name] = view
    return found
