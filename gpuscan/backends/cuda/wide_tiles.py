"""A wide loop's tile on a GPU: a block's lines, the threads that share each, and its positions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ... import dtypes
from ...operators import Formula
from ...operators.loops import wide_nodes
from ..view import Layout, Operand
from . import wide_phases
from .cards import KB, Card
from .tiles import WARP
from .wide_phases import Phases, size_of

_BLOCK_THREADS = 128
_MAX_ENTRIES = 8  # of a wide value, in one thread
# Times on an H100, where 1 is a block's share of a busy multiprocessor's time.
_COST_WITH_TWICE_THE_LANES = 0.55  # such a block has half the lines
_COST_OF_A_BLOCK_ALONE = 1.35  # nothing hides its latencies
_POSITIONS, _MAX_CHUNK = 32, 16
_MAX_UNROLLED_STATEMENTS = 3200  # more would overflow the instruction cache
_MAX_REPLAYED_BYTES, _MAX_FETCHED_BYTES = 320, 160  # in a thread's registers
_FETCHED_BYTES_BESIDE_A_REPLAY = 96  # more would spill
_USUAL_SHARED_BYTES = 56 * KB  # of a block, so that several run at once
_RESERVED_BYTES = 2 * KB  # by the driver, and for padding


class WideTiling(NamedTuple):
    """A variant's settings, which are the parameters of `wide_loop.cu.j2`."""

    lines: int  # in a block
    lanes: int  # the threads that share a line
    positions: int  # in a tile
    chunk: int  # the positions between checkpoints, and those that are unrolled
    unrolls: bool
    splits: bool  # into the phases of `wide_phases.py`
    blocks: int  # that should fit a multiprocessor's registers
    fetches_late: bool  # after a tile's steps, so that those can have its registers
    batch: int  # the steps that store to shared memory together
    long_strides: bool = False  # strides along the line may reach 2^31


def padded(width: int) -> int:
    return 1 << (width - 1).bit_length()


def _rounded_up(count: int, step: int) -> int:
    return -(-count // step) * step


def phases_of(formula: Formula, layouts: Sequence[Layout], splits: bool) -> Phases:
    constant = [n for n in range(len(formula.inputs)) if layouts[n] == "per_line"]
    return (
        wide_phases.split(formula, frozenset(constant)) if splits else wide_phases.unsplit(formula)
    )


def _held_bytes(operand: Operand) -> int:
    """In shared memory, where 16-bit floats are widened."""
    return dtypes.widened(operand.dtype).itemsize * operand.entries


class WideTiler:
    """Where a block cannot hold the operands' tiles, it changes their `layouts` to direct."""

    def __init__(
        self, formula: Formula, operands: Sequence[Operand], layouts: Sequence[Layout], card: Card
    ) -> None:
        assert formula.body is not None
        self.formula, self.body, self.card = formula, formula.body, card
        self.operands, self.layouts = operands, list(layouts)

    def _load(self, threads: int) -> int:
        """The blocks of the usual size that the busiest multiprocessor gets."""
        return max(-(-threads // (_BLOCK_THREADS * self.card.multiprocessors)), 1)

    def _lines_and_lanes(self, rows: int, all_lines: int) -> tuple[int, int]:
        width = padded(self.body.width)
        most = min(width, WARP)
        if self.body.summed_dim:  # a block takes the lines of one partial sum
            lines = self.body.summed_lines
            return lines, min(max(_BLOCK_THREADS // lines, width // _MAX_ENTRIES), most)
        lanes = self._usual_lanes()
        usual, doubled = (self._load(all_lines * lanes * factor) for factor in (1, 2))
        doubles = doubled * _COST_WITH_TWICE_THE_LANES < max(usual, _COST_OF_A_BLOCK_ALONE)
        lanes = min(lanes * (1 + doubles), most)
        lines = max(min(_BLOCK_THREADS // lanes, padded(rows)), WARP // most)
        return lines, max(lanes, WARP // lines)

    def _usual_lanes(self) -> int:
        width = padded(self.body.width)
        return width // (_MAX_ENTRIES // 2 if width <= WARP else _MAX_ENTRIES)

    def _chunk(self, phases: Phases, lanes: int) -> tuple[int, bool]:
        """Its positions, and whether they are unrolled."""
        body, wide = self.body, wide_nodes(self.formula)
        entries = padded(body.width) // lanes
        statements = sum(entries if node in wide else 1 for node in phases.serial if node.args)
        held = [size_of(node) * entries**w for node, w in zip(body.restore, body.wide_replayed)]
        chunks = (body.interval,) if body.interval else (_MAX_CHUNK, 8, 4, 2, 1)
        for chunk in chunks:
            if (
                chunk * statements <= _MAX_UNROLLED_STATEMENTS
                and chunk * sum(held) <= _MAX_REPLAYED_BYTES
            ):
                return chunk, True
        return chunks[-1], False

    def shared_bytes(self, tiling: WideTiling) -> int:
        """At least `kSharedBytes` in include/loops/wide/kernel.cuh."""
        phases = phases_of(self.formula, self.layouts, tiling.splits)
        threads, positions = tiling.lines * tiling.lanes, tiling.positions
        size = tiling.lines * (positions * wide_phases.prepared_bytes(phases) + 32)
        size += sum(threads * (positions * size_of(node) + 32) for node in phases.deferred)
        for operand, layout in zip(self.operands, self.layouts):
            copies = threads // WARP if operand.indexing == "partial_sum" else layout == "broadcast"
            size += copies * positions * _held_bytes(operand)
        return size

    def _fetched_bytes(self, tiling: WideTiling) -> int:
        """Of registers, for what a thread holds of the next tile."""
        sharing = {"broadcast": tiling.lines * tiling.lanes}
        sharing |= dict.fromkeys(("along_positions", "along_columns"), tiling.lanes)
        size = 0
        for operand, layout in zip(self.operands, self.layouts):
            if layout in sharing and operand.role == "inputs":
                itemsize = max(operand.itemsize, 4 if layout == "along_columns" else 1)
                size += -(-tiling.positions * itemsize // sharing[layout])
        return size

    def _fitted(self, tiling: WideTiling, *, shared: int, fetched: int) -> WideTiling | None:
        """With as many of its positions as fit in so many bytes."""
        while self.shared_bytes(tiling) > shared or self._fetched_bytes(tiling) > fetched:
            if tiling.positions == (self.body.interval or 1):
                return None
            positions = tiling.positions // 2
            tiling = tiling._replace(positions=positions, chunk=min(tiling.chunk, positions))
        return tiling

    def _resident_blocks(self, threads: int) -> int:
        """For a call with so many threads in all. A gradient's registers suit two blocks.

        Three do as much in the same time, so they pay only where two would leave one over.
        """
        if not self.body.replay:
            return 3
        load = self._load(threads)
        return 3 if _rounded_up(load, 3) * 1.05 < _rounded_up(load, 2) else min(load, 2)

    def _tiling(self, *, rows: int, all_lines: int, splits: bool) -> WideTiling | None:
        lines, lanes = self._lines_and_lanes(rows, all_lines)
        chunk, unrolls = self._chunk(phases_of(self.formula, self.layouts, splits), lanes)
        resident = self._resident_blocks(all_lines * lanes)
        fetches_late = bool(self.body.replay) and resident == 3
        if self.body.replay:
            positions, batch = (chunk, 2) if fetches_late else (2 * chunk, 4)
            shared = self.card.shared_bytes // resident - _RESERVED_BYTES
            fetched = _FETCHED_BYTES_BESIDE_A_REPLAY
        else:
            # More lanes share the work between steps, so the tile can be longer.
            positions, batch = _POSITIONS * (2 if lanes > self._usual_lanes() else 1), chunk
            shared, fetched = _USUAL_SHARED_BYTES, _MAX_FETCHED_BYTES
        tiling = WideTiling(
            lines=lines,
            lanes=lanes,
            positions=positions,
            chunk=chunk,
            unrolls=unrolls,
            splits=splits,
            blocks=min(max(resident * _BLOCK_THREADS // (lines * lanes), 1), 3),
            fetches_late=fetches_late,
            batch=batch,
        )
        return self._fitted(tiling, shared=shared, fetched=fetched) or self._fitted(
            tiling._replace(positions=chunk),
            shared=self.card.shared_bytes - _RESERVED_BYTES,
            fetched=_MAX_FETCHED_BYTES,
        )

    def tiling(self, *, rows: int, lines: int) -> WideTiling:
        """For a call with so many lines in all, of which a block may take any of `rows`."""
        if tiling := self._tiling(rows=rows, all_lines=lines, splits=True):
            return tiling
        self.layouts = [layout if layout == "per_line" else "direct" for layout in self.layouts]
        if tiling := self._tiling(rows=rows, all_lines=lines, splits=False):
            return tiling
        raise ValueError(
            "the gradients of this Loop's shared inputs do not fit this GPU's shared memory; use "
            "a narrower state or dtype, or expand those inputs to their full size"
        )
