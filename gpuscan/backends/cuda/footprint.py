"""What a tile takes of a multiprocessor: shared memory and registers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ...expressions.nodes import in_order
from ...operators import Formula
from ..view import Access, View, homes
from .cards import KB, Card
from .cost import WARP, Shape

# Planes are padded so that a warp's chunks fall in different banks.
_MOST_PADDING = 1.25
_USUAL_PADDING = 1.125
_DRIVER_BYTES = KB  # that the driver keeps in each block's shared memory
_USUAL_SPAN_BYTES = KB // 2

# Registers a thread needs, fitted so that nvcc does not spill.
_BASE_REGISTERS = 32
_REGISTERS_A_WORD = 8  # of the state, or of one element's operands if they are wider
_LEVELS_IN_BASE = 3
_REGISTERS_A_WORD_A_LEVEL = 2
_PERSISTENT_REGISTERS = 8
_EXPONENTIAL_REGISTERS = 8
_FOLDED_REGISTERS = 16
_LONG_FLAG_REGISTERS = 40  # where a chunk's offset flags need more than one word

_REGISTER_FILE = 65536
_MOST_REGISTERS = 255
_MOST_BLOCKS = 16


class Footprint(NamedTuple):
    element_bytes: int  # of shared memory, for one element of every plane
    across_bytes: int  # the part of that in planes that can be packed
    state_words: int  # sizeof(State) in 4-byte words
    is_folded: bool
    has_offsets: bool

    def most_shared_bytes(self, block_size: int, warps: int) -> int:
        """The planes, and room for every thread to leave a span, which is two states."""
        spans = warps * WARP * 2 * 4 * self.state_words
        return int(_MOST_PADDING * block_size * self.element_bytes) + spans + _DRIVER_BYTES

    def resident_blocks(
        self, card: Card, shape: Shape, packed: int, warps: int, levels: int, extra_registers: int
    ) -> int:
        """How many blocks the compiler is asked to fit on a multiprocessor."""
        block_size, threads, words = math.prod(shape), WARP * warps, self.state_words
        held = self.element_bytes - self.across_bytes * (1 - packed / shape.columns) * bool(packed)
        shared = int(_USUAL_PADDING * block_size * held + _DRIVER_BYTES + _USUAL_SPAN_BYTES)
        registers = _BASE_REGISTERS + extra_registers
        registers += _REGISTERS_A_WORD * max(words, self.element_bytes // 4)
        registers += _REGISTERS_A_WORD_A_LEVEL * words * max(levels - _LEVELS_IN_BASE, 0)
        registers += _FOLDED_REGISTERS * self.is_folded
        registers += _LONG_FLAG_REGISTERS * (self.has_offsets and block_size > 32 * threads)
        by_registers = _REGISTER_FILE // (min(registers, _MOST_REGISTERS) * threads)
        blocks = min(card.shared_bytes // shared, card.threads // threads, by_registers)
        return max(min(blocks, _MOST_BLOCKS), 1)


def arithmetic_registers(formula: Formula) -> int:
    return _EXPONENTIAL_REGISTERS * any("exp" in each.op for each in in_order(formula.combine))


def strategy_registers(strategy: str) -> int:
    return _PERSISTENT_REGISTERS * (strategy == "persistent")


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


def measure(view: View, accesses: Sequence[Access], fields: Sequence[torch.dtype]) -> Footprint:
    planes = [
        (access.layout, view.operands[n].itemsize)
        for n, (access, home) in enumerate(zip(accesses, homes(view.operands, accesses)))
        if home == n and access.layout != "per_line"
    ]
    return Footprint(
        element_bytes=sum(size for _, size in planes),
        across_bytes=sum(size for layout, size in planes if layout == "across"),
        state_words=_state_words(fields, view.has("offsets") or view.has("resets")),
        is_folded=len(view.positions) > 1,
        has_offsets=view.has("offsets"),
    )
