"""An arranged call in the terms of the cost model."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...calls.problem import Problem
from ..access import COLUMNS, POSITIONS, ROWS, VECTOR_BYTES, Access, alignment
from ..view import View, lead_of
from . import footprint
from .cost import SECTOR_BYTES, Region, Shape, Traffic

_MOST_WEIGHED_BYTES = 8  # of one element's inputs

# Instructions to move an element on its own, and to move a vector.
_DIRECT_MOVE, _STAGED_MOVE = 3, 7
_ALIGNED_VECTOR, _SKEWED_VECTOR, _REALIGNED_VECTOR = 4, 24, 40


def _run_sides(view: View, n: int, order: Sequence[int]) -> tuple[int, ...]:
    sides, step = [], 0
    for side in order:
        axis = view.sides[side]
        if axis.size != 1 and axis.strides[n]:
            if sides and axis.strides[n] != step:
                break
            sides.append(side)
            step = axis.size * axis.strides[n]
    return tuple(sides)


def _instructions(problem: Problem, view: View, n: int, how: Access) -> float:
    operand, vectors = view.operands[n], min(view.operands[n].itemsize / VECTOR_BYTES, 1)
    if not how.is_staged:
        return _DIRECT_MOVE
    if how.skewed and how.layout == "across":
        return _SKEWED_VECTOR * vectors
    if how.dense and alignment(view, n, how) % VECTOR_BYTES == 0:
        return _ALIGNED_VECTOR * vectors
    realigns = how.dense and how.order[0] == POSITIONS and operand.role != "outputs"
    return min(_REALIGNED_VECTOR * vectors, _STAGED_MOVE) if realigns else _STAGED_MOVE


def _traffic(problem: Problem, view: View, n: int, how: Access) -> Traffic:
    order, share = how.order, 1.0
    if view.operands[n].role == "outputs" and problem.request.reduce:
        # Lanes take neighbouring columns, then segments, then rows.
        share = problem.result_length / max(view.length, 1)
        order = (COLUMNS, ROWS)
    elif how.layout == "shared":
        share = 1 / view.columns.size
    elif not view.is_even(n):
        share = 1 / math.prod(axis.size for axis in view.column_axes if not axis.strides[n])
    sides = _run_sides(view, n, order)
    steps = [axis.strides[n] for axis in (*view.line_axes, *view.positions) if axis.strides[n]]
    is_scattered = bool(sides) and view.sides[sides[0]].strides[n] > min(steps)
    if view.operands[n].role == "outputs" and problem.request.reduce:
        is_scattered = bool(sides) and view.sides[sides[0]].strides[n] > min(a.strides[n] for a in view.line_axes)
    return Traffic(
        itemsize=view.operands[n].itemsize,
        share=share,
        run_sides=() if is_scattered and len(view.positions) == 1 else sides,
        is_aligned=alignment(view, n, how) % SECTOR_BYTES == 0 and not is_scattered,
        instructions=_instructions(problem, view, n, how),
        is_staged=how.is_staged,
        packs=how.layout == "across",
    )


def region_of(problem: Problem, view: View, accesses: Sequence[Access], words: int) -> Region:
    lead, positions = lead_of(view.operands), view.length + problem.request.include_initial
    pairs, reduces = list(zip(view.operands, accesses)), problem.request.reduce
    across = [n for n, how in enumerate(accesses) if how.layout == "across"]
    can_pack = not view.has("static_mask") and bool(across) and all(
        accesses[n] == Access("across", dense=True)
        and view.positions[0].strides[n] == view.columns.size
        for n in across
    )
    itemsize = view.operands[lead].itemsize
    whole = [each.itemsize for each, how in pairs[:lead] if how.layout == accesses[lead].layout]
    skewed = [view.operands[n].itemsize for n in across if accesses[n].skewed]
    return Region(
        extent=Shape(max(view.rows.size, 1), max(positions, 1), max(view.columns.size, 1)),
        itemsize=itemsize,
        input_bytes=max(itemsize, min(itemsize + sum(whole), _MOST_WEIGHED_BYTES)),
        state_words=words,
        is_aligned=alignment(view, lead, accesses[lead]) % SECTOR_BYTES == 0,
        can_pack=can_pack,
        traffic=tuple([
            _traffic(problem, view, n, how)
            for n, (each, how) in enumerate(pairs)
            if how.layout != "per_line" or (reduces and each.role == "outputs")
        ]),
        arithmetic=footprint.element_instructions(problem.formula, view, reduces),
        narrowest_result=min(each.itemsize for each in view.operands if each.role == "outputs"),
        fewest_columns=VECTOR_BYTES // min(skewed, default=VECTOR_BYTES),
    )
