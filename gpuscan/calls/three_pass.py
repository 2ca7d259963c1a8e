"""The rules of the `three_pass` strategy, which is the only one that is not in tree order.

It scans each tile into the output, and later combines a carry in front of every stored result. So
the output must be able to hold the whole state, and the bits depend on the tile.
"""

from __future__ import annotations

from ..operators import Formula
from .request import Operands, Request, kind_of, replace


def is_used(request: Request) -> bool:
    """Only a scan has stored results to add a carry to."""
    return request.strategy == "three_pass" and kind_of(request) == "scan"


def replaced(request: Request) -> Request:
    """With the nearest strategy that takes any operator, if it asks for `three_pass`."""
    return replace(request, strategy="two_pass") if request.strategy == "three_pass" else request


def check(formula: Formula, operands: Operands) -> None:
    result_is_the_state = len(formula.fields) == 1 and formula.results == (formula.state("a"),)
    if not result_is_the_state or operands.resets is not None or operands.offsets is not None:
        raise ValueError(
            "three_pass keeps its state in the output, so it takes neither segments nor an "
            "operator whose state is a tuple or is not its result; choose another strategy"
        )
