"""An arranged call in the terms of the cost model."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from ...calls.problem import Problem
from ..access import COLUMNS, POSITIONS, ROWS, SECTOR_BYTES, VECTOR_BYTES, Access, alignment
from ..view import View, lead_of
from .arithmetic import Arithmetic, arithmetic_of
from .tiles import Shape

_MOST_WEIGHED_BYTES = 8  # of one element's inputs
_PADDED_CHUNK_BYTES = 64

# By aligned vectors; by those that cover a misaligned run, which may then be slid into place; or
# by elements, to and from registers or shared memory.
Move = Literal["vector", "covering", "slid", "flat", "direct", "staged"]


class Traffic(NamedTuple):
    """How one operand moves."""

    itemsize: int
    share: float  # its elements for each of the call's
    run_sides: tuple[int, ...]  # those of a tile that follow one another in its memory
    longest_run: float  # in elements
    is_aligned: bool  # every run of memory starts on a sector
    is_written: bool
    move: Move
    packed_move: Move
    fastest_side: int
    covered_bytes: int  # of the shortest run that has room for the vectors that cover it

    def run_bytes(self, shape: Shape, extent: Shape) -> float:
        run = self.itemsize
        for side in self.run_sides:
            run *= min(shape[side], extent[side])
            if shape[side] < extent[side]:
                break
        return min(run, self.longest_run * self.itemsize)


class Region(NamedTuple):
    batches: int
    extent: Shape  # of one batch
    scans: bool
    segments: int  # if it reduces by offsets
    arithmetic: Arithmetic
    traffic: tuple[Traffic, ...]
    lead: Traffic | None  # the last input's
    input_bytes: int  # what one element counts for, when scratch is weighed against the inputs
    itemsize: int  # of the last input
    is_aligned: bool  # the last input is
    reads_directly: bool  # some operand goes straight into registers
    is_flat: bool  # so a tile must hold whole lines
    can_pack: bool  # positions follow one another in memory with no gap

    @property
    def elements(self) -> int:
        return self.batches * math.prod(self.extent)


def _run_sides(view: View, n: int, order: Sequence[int]) -> tuple[int, ...]:
    axes = view.line_axes + view.positions * (POSITIONS in order)
    sides, step = [], min([axis.strides[n] for axis in axes if axis.strides[n]], default=0)
    for side in order:
        axis = view.sides[side]
        if axis.size != 1 and axis.strides[n]:
            if axis.strides[n] != step:
                break
            sides.append(side)
            is_joined = side == COLUMNS and not view.is_even(n)
            step = 0 if is_joined else axis.size * axis.strides[n]
    return tuple(sides)


def _move(view: View, n: int, how: Access, starts_at: int, reduces: bool) -> Move:
    operand = view.operands[n]
    if not how.is_staged:
        return "direct"
    if how.skewed and how.order[0] != POSITIONS:
        return "covering"
    if how.dense and starts_at % VECTOR_BYTES == 0:
        return "flat" if how.layout == "flat" else "vector"
    is_slid = how.dense and how.layout in ("along", "shared") and not how.folded
    is_narrow = operand.itemsize < 4 or reduces
    return "slid" if is_slid and is_narrow and operand.role != "outputs" else "staged"


def _traffic(problem: Problem, view: View, n: int, how: Access) -> Traffic:
    operand, reduces, order, share = view.operands[n], problem.request.reduce, how.order, 1.0
    if operand.role == "outputs" and reduces:
        share, order = problem.result_length / max(view.length, 1), (COLUMNS, ROWS)
        if view.has("offsets"):
            order = (COLUMNS, POSITIONS, ROWS) if view.columns.size > 1 else (POSITIONS, ROWS)
    elif how.layout == "per_line":
        share, order = 1 / max(view.length, 1), (COLUMNS, ROWS)
    elif how.layout == "shared":
        share = 1 / max(view.columns.size, 1)
    starts_at, sides = alignment(view, n, how), _run_sides(view, n, order)
    if how.layout == "direct" and operand.role != "outputs" and not view.columns.strides[n]:
        starts_at, sides = 0, (COLUMNS,)  # neighbouring lanes read the same element
    move = _move(view, n, how, starts_at, reduces)
    packs = (
        how.layout == "across" and not how.skewed and view.batch_alignment(n) % VECTOR_BYTES == 0
    )
    return Traffic(
        itemsize=operand.itemsize,
        share=share,
        run_sides=sides or (POSITIONS,) * (how.folded or view.length < 2),
        longest_run=math.inf
        if view.is_even(n) or not view.columns.strides[n]
        else view.column_axes[0].size,
        is_aligned=starts_at % SECTOR_BYTES == 0,
        is_written=operand.role == "outputs",
        move=move,
        packed_move="vector" if packs else move,
        fastest_side=how.order[0],
        covered_bytes=VECTOR_BYTES if how.skewed else _PADDED_CHUNK_BYTES,
    )


def region_of(problem: Problem, view: View, accesses: Sequence[Access]) -> Region:
    lead, positions = lead_of(view.operands), view.length + problem.request.include_initial
    pairs, reduces = list(zip(view.operands, accesses)), problem.request.reduce
    across = [n for n, how in enumerate(accesses) if how.layout == "across"]
    are_runs = [
        accesses[n]._replace(skewed=False) == Access("across", dense=True)
        and view.positions[0].strides[n] == view.columns.size
        for n in across
    ]
    itemsize = view.operands[lead].itemsize
    whole = [each.itemsize for each, how in pairs[:lead] if how.layout == accesses[lead].layout]
    traffic = {
        n: _traffic(problem, view, n, how)
        for n, (each, how) in enumerate(pairs)
        if how.layout != "per_line"
        or (each.reach == "own" and any(a.strides[n] for a in view.axes))
    }
    return Region(
        batches=max(view.batches, 1),
        extent=Shape(max(view.rows.size, 1), max(positions, 1), max(view.columns.size, 1)),
        scans=not reduces,
        segments=problem.segments * reduces,
        arithmetic=arithmetic_of(problem.formula, view, reduces),
        traffic=tuple(traffic.values()),
        lead=traffic.get(lead),
        input_bytes=max(itemsize, min(itemsize + sum(whole), _MOST_WEIGHED_BYTES)),
        itemsize=itemsize,
        is_aligned=alignment(view, lead, accesses[lead]) % SECTOR_BYTES == 0,
        reads_directly=any(
            each.move == "direct" and not each.is_written for each in traffic.values()
        ),
        is_flat=any(how.layout == "flat" for how in accesses),
        can_pack=bool(across) and all(are_runs) and not view.has("static_mask"),
    )
