"""What a tile takes of a multiprocessor: shared memory and registers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..access import POSITIONS, VECTOR_BYTES, Access, homes
from ..view import View
from .arithmetic import Arithmetic
from .cards import KB, Card
from .tiles import WARP, Shape, Tiling

# Planes are padded so that a warp's chunks fall in different banks.
_MOST_PADDING = 1.25
_USUAL_PADDING = 1.125
_DRIVER_BYTES = KB  # that the driver keeps in each block's shared memory
_USUAL_SPAN_BYTES = KB // 2
_ELEMENTS_A_KEPT_NODE = 4

# Registers a thread needs, fitted so that nvcc does not spill.
_BASE_REGISTERS = 32
_REGISTERS_A_WORD = 8  # of the state, or of one element's operands if they are wider
_LEVELS_IN_BASE = 3
_REGISTERS_A_WORD_A_LEVEL = 2
_PERSISTENT_REGISTERS = 8
_SHORT_COMBINE, _LONG_COMBINE_REGISTERS = 3, 8
_DERIVATIVE_REGISTERS = 16
_ADDRESS_REGISTERS = 16  # where a plane is folded, or moves in an unusual order
_DIRECT_REGISTERS = 4  # for each such operand, beside the elements that it holds
_SKEW_REGISTERS = 8
_TABLE_REGISTERS = 32  # for the loads in flight from a table that positions look up
_KEPT_TOTALS = 7
_LONG_FLAG_REGISTERS = 40  # where a chunk's offset flags need more than one word
_FEWEST_TO_STREAM = 56

_REGISTER_FILE = 65536
_MOST_REGISTERS = 255
_MOST_BLOCKS = 16


class Footprint(NamedTuple):
    element_bytes: int  # of shared memory, for one element of every plane
    across_bytes: int  # the part of that in planes that can be packed
    node_bytes: float  # of shared memory too, where a reduction by offsets keeps its nodes
    skewed_sides: tuple[int, ...]  # for each plane with a spare vector a run, the side of its runs
    held_words: int  # of registers, for one element of every direct input
    operand_registers: int
    state_words: int  # sizeof(State) in 4-byte words
    has_flags: bool

    def _other_bytes(self, shape: Shape, warps: int) -> int:
        size = math.prod(shape)
        chunks = size // shape.chunk(WARP * warps)
        runs = [chunks if side == POSITIONS else size // shape[side] for side in self.skewed_sides]
        return sum(runs) * VECTOR_BYTES + int(size * self.node_bytes) + _DRIVER_BYTES

    def most_shared_bytes(self, shape: Shape, warps: int) -> int:
        """The planes, and room for every thread to leave a span, which is two states."""
        spans = warps * WARP * 2 * 4 * self.state_words
        planes = int(_MOST_PADDING * math.prod(shape) * self.element_bytes)
        return planes + spans + self._other_bytes(shape, warps)

    def _registers(self, tiles: Tiling, arithmetic: Arithmetic) -> int:
        words, chunk = self.state_words, tiles.shape.chunk(WARP * tiles.warps)
        extra = max(
            _DERIVATIVE_REGISTERS * arithmetic.has_guards,
            _LONG_COMBINE_REGISTERS * (arithmetic.bare_combine > _SHORT_COMBINE),
            _PERSISTENT_REGISTERS * (tiles.strategy == "persistent"),
        )
        registers = _BASE_REGISTERS + extra + self.operand_registers + self.held_words * chunk
        registers += _REGISTERS_A_WORD * max(words, self.element_bytes // 4)
        registers += _REGISTERS_A_WORD_A_LEVEL * words * max(tiles.levels - _LEVELS_IN_BASE, 0)
        registers += _KEPT_TOTALS * words * tiles.keeps_totals
        registers += _LONG_FLAG_REGISTERS * (self.has_flags and chunk > 32)
        return min(max(registers, _FEWEST_TO_STREAM * tiles.streams), _MOST_REGISTERS)

    def resident_blocks(self, card: Card, tiles: Tiling, arithmetic: Arithmetic) -> int:
        """How many blocks the compiler is asked to fit on a multiprocessor."""
        shape, threads = tiles.shape, WARP * tiles.warps
        unused = self.across_bytes * (1 - tiles.packed / shape.columns) * bool(tiles.packed)
        shared = int(_USUAL_PADDING * math.prod(shape) * (self.element_bytes - unused))
        shared += _USUAL_SPAN_BYTES + self._other_bytes(shape, tiles.warps)
        by_registers = _REGISTER_FILE // (self._registers(tiles, arithmetic) * threads)
        blocks = min(card.shared_bytes // shared, card.threads // threads, by_registers)
        return max(min(blocks, _MOST_BLOCKS), 1)


def _state_words(fields: Sequence[torch.dtype], is_segmented: bool) -> int:
    """By C's rules of alignment."""
    sizes = [dtype.itemsize for dtype in fields] or [1]
    end = 0
    for size in sizes:
        end += -end % size + size
    end += -end % max(sizes)
    if is_segmented:
        end += -end % 4 + max(4, *sizes)
    return -(-end // 4)


def measure(
    view: View, accesses: Sequence[Access], fields: Sequence[torch.dtype], reduces: bool
) -> Footprint:
    places = enumerate(zip(view.operands, accesses, homes(view.operands, accesses)))
    planes = [
        (how, each.itemsize) for n, (each, how, home) in places if home == n and how.is_staged
    ]
    direct = [each for each, how in zip(view.operands, accesses) if how.layout == "direct"]
    skewed = [how.order[0] for how, _ in planes if how.skewed]
    is_unusual = any(how.folded or how.swapped or how.layout == "down" for how in accesses)
    registers = _DIRECT_REGISTERS * len(direct) + _ADDRESS_REGISTERS * is_unusual
    registers += _SKEW_REGISTERS * sum(side != POSITIONS for side in skewed)
    registers += _TABLE_REGISTERS * any(each.reach == "position" for each in view.operands)
    keeps_nodes = reduces and view.has("offsets")
    return Footprint(
        element_bytes=sum(size for _, size in planes),
        across_bytes=sum(size for how, size in planes if how.layout == "across"),
        node_bytes=keeps_nodes * 4 * _state_words(fields, False) / _ELEMENTS_A_KEPT_NODE,
        skewed_sides=tuple(skewed),
        held_words=sum(-(-each.itemsize // 4) for each in direct if each.role != "outputs"),
        operand_registers=registers,
        state_words=_state_words(fields, view.has("offsets") or view.has("resets")),
        has_flags=view.has("offsets") and not reduces,
    )
