"""What the cost model knows of a call, whatever the tile: its traffic and its arithmetic."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from ...calls.problem import Problem
from ..view import COLUMNS, POSITIONS, ROWS, Access, View
from .arithmetic import Arithmetic, arithmetic_of
from .layouts import SECTOR_BYTES, VECTOR_BYTES, alignment
from .tiles import Shape

_MAX_INPUT_BYTES = 8  # see `Workload.input_bytes`
_MIN_POSITIONS_TO_SLIDE_STORES = 256
_PADDED_CHUNK_BYTES = 64  # a chunk of this size is padded in shared memory; see shared_tile.cuh

# How an operand is copied: by aligned vectors; by the vectors that cover a misaligned run, which
# may then be slid into place; as one flat block; or by elements, to registers or shared memory.
Copy = Literal["vector", "covering", "slid", "flat", "direct", "single"]


class Traffic(NamedTuple):
    """One operand's loads or stores. A *run* is a contiguous range of global memory in one tile."""

    itemsize: int
    share: float  # its number of elements over the call's
    run_sides: tuple[int, ...]  # the sides of a tile that follow one another in its memory
    max_run: float  # in elements
    is_aligned: bool  # every run starts on a sector
    is_written: bool
    copy: Copy
    copy_if_packed: Copy
    fastest_side: int
    min_covered_bytes: int  # a shorter run has no room for the vectors that cover it
    extra_strides: int  # beyond the first, among which each of its positions must be divided

    def run_bytes(self, shape: Shape, extent: Shape) -> float:
        elements = 1
        for side in self.run_sides:
            elements *= min(shape[side], extent[side])
            if shape[side] < extent[side]:
                break
        return min(elements, self.max_run) * self.itemsize


class Workload(NamedTuple):
    batches: int
    extent: Shape  # of one batch
    scans: bool  # or is elementwise; else it needs only totals
    transforms_lines: bool  # it takes a second pass, unless tiles or clusters hold whole lines
    segments: int  # if it needs their totals; else 0
    arithmetic: Arithmetic
    traffic: tuple[Traffic, ...]
    last_input: Traffic | None
    itemsize: int  # of the last input
    is_aligned: bool  # the last input's runs start on sectors
    input_bytes: int  # of an element of the inputs that are as large as the last one, up to a limit
    reads_directly: bool  # some operand goes straight into registers
    is_flat: bool  # some operand is, so a tile must hold whole lines
    can_pack: bool  # positions follow one another in memory with no gap

    @property
    def elements(self) -> int:
        return self.batches * math.prod(self.extent)


def _run_sides(view: View, n: int, order: Sequence[int]) -> tuple[int, ...]:
    """The first sides in `order`, for as long as each continues the one before it in memory."""
    axes = view.line_axes + view.positions * (POSITIONS in order)
    is_gathered = view.accesses[n].multi_stride and view.has("order")
    sides, expected = [], min([axis.strides[n] for axis in axes if axis.strides[n]], default=0)
    for side in order:
        axis = view.sides[side]
        if axis.size != 1 and axis.strides[n]:
            if axis.strides[n] != expected or (side == POSITIONS and is_gathered):
                break
            sides.append(side)
            ends_the_run = side == COLUMNS and not view.has_one_column_stride(n)
            expected = 0 if ends_the_run else axis.size * axis.strides[n]
    return tuple(sides)


def _copy_of(view: View, n: int, aligned_to: int, reduces: bool) -> Copy:
    """As `kLoadPolicy` in transfer.cuh and `kSlidesToStore` in realign.cuh decide it."""
    operand, access = view.operands[n], view.accesses[n]
    if not access.is_staged:
        return "direct"
    if access.unaligned and access.order[0] != POSITIONS:
        return "covering"
    if access.dense and aligned_to % VECTOR_BYTES == 0:
        return "flat" if access.layout == "flat" else "vector"
    can_slide = access.dense and access.order[0] == POSITIONS and not access.multi_stride
    if operand.role == "outputs":
        gains = operand.itemsize < 4 and view.length >= _MIN_POSITIONS_TO_SLIDE_STORES
    else:
        gains = operand.itemsize < 4 or reduces
    return "slid" if can_slide and gains else "single"


def _traffic(problem: Problem, view: View, n: int) -> Traffic:
    operand, access, reduces = view.operands[n], view.accesses[n], problem.request.reduce
    order, share = access.order, 1.0
    if operand.role == "outputs" and reduces:
        share, order = problem.result_length / max(view.length, 1), (COLUMNS, ROWS)
        if view.has("offsets"):
            order = (COLUMNS, POSITIONS, ROWS) if view.columns.size > 1 else (POSITIONS, ROWS)
    elif access.layout == "per_line":
        share, order = 1 / max(view.length, 1), (COLUMNS, ROWS)
    elif access.layout == "broadcast":
        share = 1 / max(view.columns.size, 1)

    aligned_to, run_sides = alignment(view, n), _run_sides(view, n, order)
    if access.layout == "direct" and operand.role != "outputs" and not view.columns.strides[n]:
        aligned_to, run_sides = 0, (COLUMNS,)  # neighbouring lanes read the same element
    is_split = view.columns.strides[n] and not view.has_one_column_stride(n)
    copy = _copy_of(view, n, aligned_to, reduces)
    packs = access.layout == "along_columns" and not access.unaligned
    return Traffic(
        itemsize=operand.itemsize,
        share=share,
        run_sides=run_sides or (POSITIONS,) * (view.length < 2),
        max_run=view.column_axes[0].size if is_split else math.inf,
        is_aligned=aligned_to % SECTOR_BYTES == 0,
        is_written=operand.role == "outputs",
        copy=copy,
        copy_if_packed="vector" if packs and view.batch_alignment(n) % VECTOR_BYTES == 0 else copy,
        fastest_side=access.order[0],
        min_covered_bytes=VECTOR_BYTES if access.unaligned else _PADDED_CHUNK_BYTES,
        extra_strides=(len(view.positions) - 1 + view.has("order")) * access.multi_stride,
    )


def _can_pack(view: View) -> bool:
    along_columns = [
        n for n, access in enumerate(view.accesses) if access.layout == "along_columns"
    ]
    are_contiguous = [
        view.accesses[n]._replace(unaligned=False) == Access("along_columns", dense=True)
        and view.positions[0].strides[n] == view.columns.size
        for n in along_columns
    ]
    return bool(along_columns) and all(are_contiguous) and view.is_all_in_memory


def workload_of(problem: Problem, view: View) -> Workload:
    last, reduces = view.last_input, problem.needs_totals
    positions, itemsize = (
        view.length + problem.request.include_initial,
        view.operands[last].itemsize,
    )
    layouts = [access.layout for access in view.accesses]
    other_bytes = sum(view.operands[n].itemsize for n in range(last) if layouts[n] == layouts[last])
    traffic = {  # scalars and tables move too little to count
        n: _traffic(problem, view, n)
        for n, operand in enumerate(view.operands)
        if layouts[n] != "per_line"
        or (operand.indexing == "own" and any(axis.strides[n] for axis in view.axes))
    }
    return Workload(
        batches=max(view.batches, 1),
        extent=Shape(max(view.rows.size, 1), max(positions, 1), max(view.columns.size, 1)),
        scans=not reduces,
        transforms_lines=reduces and problem.request.transform and not problem.has_offsets,
        segments=problem.segments * reduces,
        arithmetic=arithmetic_of(problem, view),
        traffic=tuple(traffic.values()),
        last_input=traffic.get(last),
        itemsize=itemsize,
        is_aligned=alignment(view, last) % SECTOR_BYTES == 0,
        input_bytes=max(itemsize, min(itemsize + other_bytes, _MAX_INPUT_BYTES)),
        reads_directly=any(t.copy == "direct" and not t.is_written for t in traffic.values()),
        is_flat="flat" in layouts,
        can_pack=_can_pack(view),
    )
