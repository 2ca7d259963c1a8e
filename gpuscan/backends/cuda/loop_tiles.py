"""A loop's tiles on a GPU: how long they are, and how many are fetched ahead into shared memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ...operators import Formula
from .. import loop_code
from ..view import Layout, Operand
from .cards import KB, Card
from .tiles import WARP

_CHUNKS = (16, 8, 4)  # positions; the longest that can be unrolled, unless checkpoints decide
_MAX_UNROLLED_STATEMENTS = 2400  # more would overflow the instruction cache
_MAX_HELD_BYTES = 640  # of a chunk's elements and replayed states, in a thread's registers

_ROW_BYTES, _MAX_ROW_POSITIONS = 256, 128  # memory is a tenth slower with rows of half as much
# Where no operand is in rows. The warps of a block are neighbours in memory, and keep in step.
_COLUMN_POSITIONS, _COLUMN_STAGES, _COLUMN_WARPS = (32, 64), 3, 4
_MAX_POSITIONS_AHEAD = 128  # the latency of memory is some 50 steps of a short loop
ENOUGH_WARPS = 8  # on a multiprocessor, to keep memory busy

_MAX_WARP_BYTES = 47 * KB  # of shared memory
_RESERVED_BYTES = KB  # for each block, by the driver
_ROW_TABLE_BYTES = 16 * WARP  # see `Row` in include/loops/gpu/rows.cuh


class LoopTiling(NamedTuple):
    """A variant's settings, which are the parameters of `loop.cu.j2`."""

    positions: int  # in a tile
    chunk: int  # the positions between checkpoints, and those that are unrolled
    unrolls: bool
    stages: int = 2  # tiles of each input in shared memory: the one in use, and those being fetched
    warps: int = 1  # in a block
    long_strides: bool = False  # strides along the line may reach 2^31


def _alignment(size: int) -> int:
    return min(size & -size, 16)


def _pitch(operand: Operand, layout: Layout, positions: int) -> int:
    """The bytes between lanes in shared memory: an odd multiple, to spread them over banks."""
    size = operand.itemsize
    if layout == "along_positions":
        return ((positions * size // 16 + 1) | 1) * 16
    if layout != "along_columns":
        return 0
    # Copies move aligned words, so there must be room for any that an element can touch.
    unit = max(_alignment(size), 4)
    return (-(-(size + unit - _alignment(size)) // unit) | 1) * unit


def shared_memory(
    operands: Sequence[Operand], layouts: Sequence[Layout], tiling: LoopTiling
) -> tuple[list[dict[str, int]], int]:
    """Each operand's place and pitch in a warp's shared memory, and the size of that."""
    places, size = [], _ROW_TABLE_BYTES * ("along_positions" in layouts)
    for operand, layout in zip(operands, layouts):
        pitch = _pitch(operand, layout, tiling.positions)
        places.append({"at": size, "pitch": pitch})
        per_lane = 1 if layout == "along_positions" else tiling.positions
        per_lane //= tiling.chunk if operand.indexing == "checkpoint" else 1
        size += pitch * WARP * per_lane * (1 if operand.role == "outputs" else tiling.stages)
    return places, size


class LoopTiler:
    """Where shared memory cannot hold all the operands, it changes some `layouts` to direct."""

    def __init__(
        self, formula: Formula, operands: Sequence[Operand], layouts: Sequence[Layout]
    ) -> None:
        self.formula, self.operands, self.layouts = formula, operands, list(layouts)
        staged = [n for n, layout in enumerate(layouts) if layout.startswith("along")]
        for n in sorted(
            staged, key=lambda n: (operands[n].indexing != "own", -operands[n].itemsize)
        ):
            if self._bytes(self._smallest()) > _MAX_WARP_BYTES:
                self.layouts[n] = "direct"

    def _sizes(self, *layouts: Layout) -> list[int]:
        """Of the elements that move in these layouts at every step."""
        pairs = zip(self.operands, self.layouts)
        return [o.itemsize for o, layout in pairs if layout in layouts and o.indexing == "own"]

    def _bytes(self, tiling: LoopTiling) -> int:
        return shared_memory(self.operands, self.layouts, tiling)[1]

    def _chunk(self) -> tuple[int, bool]:
        """Its positions, and whether they are unrolled."""
        body = self.formula.body
        assert body is not None
        held = sum(self._sizes("along_positions", "along_columns"))
        held += sum(8 if node.dtype.endswith("64") else 4 for node in body.restore)
        statements = loop_code.statements_in_a_step(self.formula)
        chunks = (body.interval,) if body.interval else _CHUNKS
        for chunk in chunks:
            if chunk * statements <= _MAX_UNROLLED_STATEMENTS and chunk * held <= _MAX_HELD_BYTES:
                return chunk, True
        return chunks[-1], False

    def _smallest(self) -> LoopTiling:
        """A row must be whole vectors of 16 bytes."""
        chunk, unrolls = self._chunk()
        whole_vectors = [16 // _alignment(size) for size in self._sizes("along_positions")]
        return LoopTiling(positions=max([chunk, *whole_vectors]), chunk=chunk, unrolls=unrolls)

    def tiling(self, card: Card, *, resident: int, length: int) -> LoopTiling:
        """With as much fetched ahead as lets `resident` warps share a multiprocessor."""

        def fits(tiling: LoopTiling, warps: int) -> bool:
            room = min(card.shared_bytes // warps - _RESERVED_BYTES, _MAX_WARP_BYTES)
            return self._bytes(tiling) <= room

        tiling, rows = self._smallest(), self._sizes("along_positions")
        if rows:  # long rows matter more than many warps
            while tiling.positions < min(_ROW_BYTES // max(rows), _MAX_ROW_POSITIONS, length):
                longer = tiling._replace(positions=2 * tiling.positions)
                if not fits(longer, min(resident, ENOUGH_WARPS)):
                    break
                tiling = longer
        else:
            for positions in _COLUMN_POSITIONS:
                longer = tiling._replace(positions=positions, stages=_COLUMN_STAGES)
                tiling = longer if fits(longer, resident) else tiling
        while tiling.stages * tiling.positions <= _MAX_POSITIONS_AHEAD:
            deeper = tiling._replace(stages=tiling.stages + 1)
            if not fits(deeper, resident):
                break
            tiling = deeper
        if not rows and fits(tiling, 2 * _COLUMN_WARPS):
            tiling = tiling._replace(warps=_COLUMN_WARPS)
        return tiling
