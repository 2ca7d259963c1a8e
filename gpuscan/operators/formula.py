"""All that the rest of gpuscan knows of an operator: its C++ expressions, and its traits."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Kind = Literal["scan", "reduce"]


@dataclass(frozen=True)
class Formula:
    name: str

    # Expressions, one for each field of the state. Their helpers are in `include/builtins.h`.
    combine: tuple[str, ...]  # from the earlier a0, a1, ... and the later b0, b1, ...
    identity: tuple[str, ...]
    lift: tuple[str, ...] = ("x0",)  # the state of one element, from its inputs and `index`
    start: tuple[str, ...] = ("x0",)  # the state that `initial` stands for
    results: tuple[str, ...] = ("a0",)  # one for each output, from a0, a1, ... and `if_empty`
    defeats_identity: str = (
        "false"  # whether combining the identity with the state a0, ... spoils it
    )
    indexed: bool = True  # False: the operands are plain a and b

    inputs: int = 1
    initials: int = 1
    needs_elements: bool = False  # reducing nothing is an error

    # Dtypes.
    is_custom: bool = False  # each part keeps its input's dtype, and may use <math.h>
    index_fields: tuple[int, ...] = ()  # integers, whatever the dtype; as results, int64
    integers: Literal["keep", "widen", "refuse"] = "keep"
    reduces_integers_as_floats: bool = False  # where a scan refuses them, as in torch
    always_loses: Literal["low", "high"] | None = None  # the end of the range that never wins
    takes_dtype_of_out: bool = False
    autocasts: tuple[tuple[str, Kind], ...] = ()  # on which device torch's runs in float32

    # Ways to split the work.
    regroups: bool = False  # the result is the whole state, so totals can be totalled again
    shards: tuple[Kind, ...] = ()  # where each rank's total can stand for its elements
    slope_total: str | None = None  # totals the first input, where the result leaves that out

    extra_registers: int = 0  # that its arithmetic needs on a GPU
