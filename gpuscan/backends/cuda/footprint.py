"""What a block takes of a multiprocessor: shared memory and registers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ...calls.problem import Problem
from ..view import POSITIONS, View
from .arithmetic import Arithmetic
from .cards import KB, Card
from .layouts import VECTOR_BYTES, shared_owners
from .tiles import WARP, Shape, Tiling

# Shared tiles are padded against bank conflicts, by these factors.
_MAX_PADDING, _USUAL_PADDING = 1.25, 1.125
_DRIVER_BYTES = KB  # that the driver keeps in each block's shared memory
_USUAL_PREFIX_BYTES = KB // 2  # in which warps exchange their totals and prefixes
_ELEMENTS_PER_KEPT_NODE = 4  # a reduction by offsets keeps the upper nodes of the tile's tree
_REGISTER_FILE, _MAX_REGISTERS, _MAX_BLOCKS = 65536, 255, 16  # the hardware's limits

# The registers that a thread needs, so that nvcc does not spill. `test_no_spills` checks them.
_BASE_REGISTERS = 32
_REGISTERS_PER_WORD = 8  # of the state, or of one element's operands if they are wider
_LEVELS_IN_BASE, _REGISTERS_PER_WORD_PER_LEVEL = 3, 2  # of the look-back's tree
_KEPT_TOTALS = 7  # states, under `keeps_totals`
_MIN_REGISTERS_TO_STREAM = 56
# Only the largest of these three counts.
_PERSISTENT_REGISTERS = 8
_SHORT_COMBINE, _LONG_COMBINE_REGISTERS = 3, 8
_DERIVATIVE_REGISTERS = 16
# For operands.
_ADDRESS_REGISTERS = 16  # if any has several strides, or is copied in an unusual order
_DIRECT_REGISTERS = 4  # for each direct one, beside the elements that it holds
_UNALIGNED_REGISTERS = 8  # for each that stays unaligned in shared memory
_LONG_FLAG_REGISTERS = 40  # if a chunk's flags for offsets need more than one word


class Footprint(NamedTuple):
    element_bytes: int  # of shared memory, for one element of every staged operand
    packable_bytes: int  # the part of that in operands that lie along the columns
    node_bytes: float  # of shared memory for each element, if a reduction by offsets keeps nodes
    unaligned_sides: tuple[int, ...]  # for each operand with a spare vector a run, its fastest side
    direct_words: int  # of registers, for one element of every direct input
    operand_registers: int
    state_words: int  # sizeof(State) in 32-bit words
    has_offset_flags: bool
    numbers_positions: bool  # shared memory holds each position's segment

    def _other_shared_bytes(self, shape: Shape, warps: int) -> int:
        size = math.prod(shape)
        chunks = size // shape.chunk(WARP * warps)
        runs = [
            chunks if side == POSITIONS else size // shape[side] for side in self.unaligned_sides
        ]
        numbers = 4 * (shape.positions + 4 * chunks // shape.lines) * self.numbers_positions
        return sum(runs) * VECTOR_BYTES + numbers + int(size * self.node_bytes) + _DRIVER_BYTES

    def max_shared_bytes(self, shape: Shape, warps: int) -> int:
        """An upper bound, with room for two states for every thread."""
        prefixes = warps * WARP * 2 * 4 * self.state_words
        operands = int(_MAX_PADDING * math.prod(shape) * self.element_bytes)
        return operands + prefixes + self._other_shared_bytes(shape, warps)

    def _registers(self, tiling: Tiling, arithmetic: Arithmetic) -> int:
        words, chunk = self.state_words, tiling.shape.chunk(WARP * tiling.warps)
        registers = _BASE_REGISTERS + self.operand_registers + self.direct_words * chunk
        registers += max(
            _DERIVATIVE_REGISTERS * arithmetic.is_derivative,
            _LONG_COMBINE_REGISTERS * (arithmetic.bare_combine > _SHORT_COMBINE),
            _PERSISTENT_REGISTERS * (tiling.strategy == "persistent"),
        )
        # With nodes kept for offsets, the look-back holds one level at a time, and has no way down.
        words, levels = (max(words // 2, 1), 0) if self.node_bytes else (words, tiling.levels)
        registers += _REGISTERS_PER_WORD * max(words, self.element_bytes // 4)
        registers += _REGISTERS_PER_WORD_PER_LEVEL * words * max(levels - _LEVELS_IN_BASE, 0)
        registers += _KEPT_TOTALS * words * tiling.keeps_totals
        registers += _LONG_FLAG_REGISTERS * (self.has_offset_flags and chunk > 32)
        return min(
            max(registers, _MIN_REGISTERS_TO_STREAM * (tiling.loads == "streaming")), _MAX_REGISTERS
        )

    def blocks_per_sm(self, card: Card, tiling: Tiling, arithmetic: Arithmetic) -> int:
        shape, threads = tiling.shape, WARP * tiling.warps
        saved = self.packable_bytes * (1 - tiling.packed / shape.columns) if tiling.packed else 0
        shared = int(_USUAL_PADDING * math.prod(shape) * (self.element_bytes - saved))
        shared += _USUAL_PREFIX_BYTES + self._other_shared_bytes(shape, tiling.warps)
        by_registers = _REGISTER_FILE // (self._registers(tiling, arithmetic) * threads)
        blocks = min(card.shared_bytes // shared, card.threads // threads, by_registers)
        return max(min(blocks, _MAX_BLOCKS), 1)


def _state_words(fields: Sequence[torch.dtype], is_segmented: bool) -> int:
    """By C's rules of alignment. A segmented state ends in an int that marks a restart."""
    sizes = [dtype.itemsize for dtype in fields] or [1]
    end = 0
    for size in sizes:
        end += -end % size + size
    end += -end % max(sizes)
    if is_segmented:
        end += -end % 4 + max(4, *sizes)
    return -(-end // 4)


def footprint_of(problem: Problem, view: View, fields: Sequence[torch.dtype]) -> Footprint:
    pairs, owners = (
        list(zip(view.operands, view.accesses)),
        shared_owners(view.operands, view.accesses),
    )
    staged = [
        (operand.itemsize, access)
        for n, (operand, access) in enumerate(pairs)
        if access.is_staged and owners[n] == n
    ]
    direct = [operand for operand, access in pairs if access.layout == "direct"]
    unaligned_sides = [access.order[0] for _, access in staged if access.unaligned]
    is_unusual = any(a.multi_stride or a.swapped or a.layout == "along_rows" for a in view.accesses)
    registers = _DIRECT_REGISTERS * len(direct) + _ADDRESS_REGISTERS * is_unusual
    registers += _UNALIGNED_REGISTERS * sum(side != POSITIONS for side in unaligned_sides)
    keeps_nodes = problem.needs_totals and view.has("offsets")
    needs_own_segment = problem.request.transform or problem.formula.reads("segment")
    return Footprint(
        element_bytes=sum(size for size, _ in staged),
        packable_bytes=sum(size for size, access in staged if access.layout == "along_columns"),
        node_bytes=keeps_nodes * 4 * _state_words(fields, False) / _ELEMENTS_PER_KEPT_NODE,
        unaligned_sides=tuple(unaligned_sides),
        direct_words=sum(-(-o.itemsize // 4) for o in direct if o.role != "outputs"),
        operand_registers=registers,
        state_words=_state_words(fields, view.restarts(problem.formula)),
        has_offset_flags=view.has("offsets") and problem.is_scan,
        numbers_positions=problem.has_offsets and not problem.is_scan and needs_own_segment,
    )
