"""What a tile takes of a multiprocessor: shared memory, registers and instruction cache."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ...expressions.nodes import Node, in_order
from ...expressions.storage import nodes_in
from ...operators import Formula
from ..access import VECTOR_BYTES, Access, homes
from ..view import View
from .cards import KB, Card
from .cost import WARP, Shape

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
_LONG_COMBINE_REGISTERS = 8
_DERIVATIVE_REGISTERS = 16
_FOLDED_REGISTERS = 16
_DIRECT_REGISTERS = 4  # for each such operand, beside the elements that it holds
_SKEW_REGISTERS = 8
_KEPT_TOTALS = 7
_LONG_FLAG_REGISTERS = 40  # where a chunk's offset flags need more than one word

# Instructions, roughly.
_INSTRUCTIONS = {"scale": 5, "div": 8, "sqrt": 8, "exp": 8, "sigmoid": 16, "pow": 60}
_INSTRUCTIONS |= dict.fromkeys(("log", "log1p", "expm1", "logaddexp", "tanh", "sin", "cos"), 20)
_INSTRUCTIONS |= {"erf": 20, "x": 12}  # an input with arguments is a look-up
_INSTRUCTIONS_IN_FLOAT64 = {"quick_exp": 40, "quick_log1p": 50, "select": 2}
_INSTRUCTIONS_IN_FLOAT64 |= {op: 3 * count for op, count in _INSTRUCTIONS.items() if op != "x"}
_SHORT_COMBINE = 3
_WIDEST_KEPT_WORDS = 6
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
    node_bytes: float  # of shared memory too, where a reduction by offsets keeps its nodes
    skewed_across: int  # how many planes have a spare vector at each position,
    skewed_along: int  # and how many after each chunk
    held_words: int  # of registers, for one element of every direct input
    operand_registers: int
    state_words: int  # sizeof(State) in 4-byte words
    has_flags: bool

    def _spare_bytes(self, shape: Shape, warps: int) -> int:
        vectors = self.skewed_across * shape.rows * shape.positions + self.skewed_along * warps * WARP
        return vectors * VECTOR_BYTES + int(math.prod(shape) * self.node_bytes) + _DRIVER_BYTES

    def most_shared_bytes(self, shape: Shape, warps: int) -> int:
        """The planes, and room for every thread to leave a span, which is two states."""
        spans = warps * WARP * 2 * 4 * self.state_words
        planes = int(_MOST_PADDING * math.prod(shape) * self.element_bytes)
        return planes + spans + self._spare_bytes(shape, warps)

    def resident_blocks(
        self, card: Card, shape: Shape, packed: int, warps: int, levels: int, extra_registers: int
    ) -> int:
        """How many blocks the compiler is asked to fit on a multiprocessor."""
        block_size, threads, words = math.prod(shape), WARP * warps, self.state_words
        held = self.element_bytes - self.across_bytes * (1 - packed / shape.columns) * bool(packed)
        shared = int(_USUAL_PADDING * block_size * held) + _USUAL_SPAN_BYTES
        shared += self._spare_bytes(shape, warps)
        registers = _BASE_REGISTERS + extra_registers + self.operand_registers
        registers += _REGISTERS_A_WORD * max(words, self.element_bytes // 4)
        registers += _REGISTERS_A_WORD_A_LEVEL * words * max(levels - _LEVELS_IN_BASE, 0)
        registers += self.held_words * shape.chunk(threads)
        registers += _LONG_FLAG_REGISTERS * (self.has_flags and block_size > 32 * threads)
        by_registers = _REGISTER_FILE // (min(registers, _MOST_REGISTERS) * threads)
        blocks = min(card.shared_bytes // shared, card.threads // threads, by_registers)
        return max(min(blocks, _MOST_BLOCKS), 1)


def keeps_totals(formula: Formula, state_words: int) -> bool:
    """Whether a scan's threads hold their chunks' larger totals, and do not work them out twice."""
    has_exponentials = any(each.op == "quick_exp" for each in in_order(formula.combine))
    return has_exponentials and state_words <= _WIDEST_KEPT_WORDS


def kept_registers(state_words: int) -> int:
    return _KEPT_TOTALS * state_words


def arithmetic_registers(formula: Formula) -> int:
    if any(each.op == "scale" for each in in_order(nodes_in(formula))):
        return _DERIVATIVE_REGISTERS
    return _LONG_COMBINE_REGISTERS * (_instructions(formula.combine) > _SHORT_COMBINE)


def _instructions(roots: Sequence[Node]) -> int:
    tables = {"float64": _INSTRUCTIONS | _INSTRUCTIONS_IN_FLOAT64}
    computed = [each for each in in_order(roots) if each.args]
    return sum(tables.get(each.dtype, _INSTRUCTIONS).get(each.op, 1) for each in computed)


def element_instructions(formula: Formula, view: View, reduces: bool) -> int:
    lift = _instructions(formula.lift) + _MASK_INSTRUCTIONS * view.has("mask")
    combine = _instructions(formula.combine)
    if reduces:
        return max(lift + combine, 1)
    if formula.fields and (view.has("resets") or view.has("offsets")):
        combine += _SEGMENT_INSTRUCTIONS + 2 * len(formula.fields)
    return max(2 * lift + 3 * combine + _instructions(nodes_in(formula.results)), 1)


def longest_chunk(instructions: int) -> int:
    """A chunk is unrolled. A long one misses the instruction cache, and builds slowly."""
    shortened = min(_SHORT_CHUNK, _MOST_INSTRUCTIONS // instructions)
    return max(_CHUNK_INSTRUCTIONS // instructions, shortened, 1)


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


def measure(
    view: View, accesses: Sequence[Access], fields: Sequence[torch.dtype], reduces: bool
) -> Footprint:
    places = enumerate(zip(view.operands, accesses, homes(view.operands, accesses)))
    planes = [(how, each.itemsize) for n, (each, how, home) in places if home == n and how.is_staged]
    direct = [each for each, how in zip(view.operands, accesses) if how.layout == "direct"]
    skewed = [how.layout for how, _ in planes if how.skewed]
    registers = _DIRECT_REGISTERS * len(direct) + _SKEW_REGISTERS * skewed.count("across")
    keeps_nodes = reduces and view.has("offsets")
    return Footprint(
        element_bytes=sum(size for _, size in planes),
        across_bytes=sum(size for how, size in planes if how.layout == "across"),
        node_bytes=keeps_nodes * 4 * _state_words(fields, False) / _ELEMENTS_A_KEPT_NODE,
        skewed_across=skewed.count("across"),
        skewed_along=len(skewed) - skewed.count("across"),
        held_words=sum(-(-each.itemsize // 4) for each in direct if each.role != "outputs"),
        operand_registers=registers + _FOLDED_REGISTERS * any(how.folded or how.swapped or how.layout == 'down' for how in accesses),
        state_words=_state_words(fields, view.has("offsets") or view.has("resets")),
        has_flags=view.has("offsets") and not reduces,
    )
