"""What a tile takes of a multiprocessor: shared memory, registers and instruction cache."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ...expressions.nodes import Node, in_order
from ...expressions.storage import nodes_in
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
_LONG_COMBINE_REGISTERS = 8
_DERIVATIVE_REGISTERS = 16
_FOLDED_REGISTERS = 16
_LONG_FLAG_REGISTERS = 40  # where a chunk's offset flags need more than one word

# Instructions, roughly.
_INSTRUCTIONS = {
    "scale": 5,
    "div": 8,
    "sqrt": 8,
    "exp": 8,
    "sigmoid": 16,
    "pow": 60,
    "x": 12,
}  # x: a look-up
_INSTRUCTIONS |= dict.fromkeys(
    ("log", "log1p", "expm1", "logaddexp", "tanh", "sin", "cos", "erf"), 20
)
_SHORT_COMBINE = 3
_MASK_INSTRUCTIONS = 3
_SEGMENT_INSTRUCTIONS = 8
_CHUNK_INSTRUCTIONS = 2800
_SHORT_CHUNK = 16  # below it, joining the chunks costs more than the misses
_MOST_INSTRUCTIONS = 6400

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
    if any(each.op == "scale" for each in in_order(nodes_in(formula))):
        return _DERIVATIVE_REGISTERS
    return _LONG_COMBINE_REGISTERS * (_instructions(formula.combine) > _SHORT_COMBINE)


def _instructions(roots: Sequence[Node]) -> int:
    return sum(_INSTRUCTIONS.get(each.op, 1) for each in in_order(roots) if each.args)


def longest_chunk(formula: Formula, view: View, scans: bool) -> int:
    """A chunk is unrolled. A long one misses the instruction cache, and builds slowly."""
    lift = _instructions(formula.lift) + _MASK_INSTRUCTIONS * view.has("mask")
    combine = _instructions(formula.combine)
    if formula.fields and (view.has("resets") or view.has("offsets")):
        combine += _SEGMENT_INSTRUCTIONS + 2 * len(formula.fields)
    each = (
        2 * lift + 3 * combine + _instructions(nodes_in(formula.results))
        if scans
        else lift + combine
    )
    each = max(each, 1)
    return max(_CHUNK_INSTRUCTIONS // each, min(_SHORT_CHUNK, _MOST_INSTRUCTIONS // each), 1)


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
