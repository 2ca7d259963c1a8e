"""An operator before its dtypes are known: its traced graphs, and its traits."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ..expressions.nodes import Node, Nodes

Kind = Literal["scan", "reduce", "transform"]


class Array(NamedTuple):
    """A small tensor of expressions."""

    shape: tuple[int, ...]
    entries: Nodes

    @property
    def is_wide(self) -> bool:
        """Whether each entry spans the last dim, as `rerolling.py` leaves it."""
        return len(self.entries) < math.prod(self.shape)


Arrays = tuple[Array, ...]


class Definition(NamedTuple):
    """Its leaves are numbered by part or tensor, and then by entry. `Formula` explains the rest."""

    inputs: tuple[tuple[int, ...], ...]  # their trailing dims
    initials: tuple[tuple[int, ...], ...]
    identity: Arrays
    lift: Arrays
    start: Arrays
    combine: Arrays
    results: Arrays
    others: Arrays = ()
    defeats_identity: Node | None = None


class LoopDefinition(Definition):
    """That of a `Loop`: `identity` is its initial state, `combine` its step, and `lift` its inputs.

    Its results are from the state before the step. Without any, it gives its last state.
    """


@dataclass(frozen=True)
class Traits:
    """All that code outside this package may know of an operator."""

    name: str
    # The public functions that use it, for the profiler and `warm`. A reduction defaults to `name`.
    scan_function: str | None = None
    reduce_function: str | None = None
    has_weights: bool = False  # the first of its two inputs must broadcast to the second
    returns_positions: bool = False  # its last result is an index along the line
    is_custom: bool = False  # each input keeps its dtype; a built-in has one dtype throughout
    needs_elements: bool = False  # reducing nothing is an error
    masked_result: float = 0  # what a transform gives for an element that is not kept

    # Dtypes.
    integers: Literal["keep", "widen", "refuse"] = "keep"
    takes_complex: bool = False
    reduces_integers_as_floats: bool = False  # where a scan refuses them, as in torch
    always_loses: Literal["low", "high"] | None = None  # the end of a dtype's range that never wins
    takes_dtype_of_out: bool = False
    autocasts: tuple[tuple[str, Kind], ...] = ()  # the devices and kinds that autocast to float32
    # Its arithmetic on positions stays within a line's length, so short lines can use int32.
    has_narrow_positions: bool = True
    may_round: bool = False  # see Formula

    # Ways to split the work.
    regroups: bool = False  # it is worth totalling in groups where the dims lie against memory
    shards: tuple[Kind, ...] = ()  # where each rank's total can stand for its elements
