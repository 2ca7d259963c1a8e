"""How large an operator may be. Every number is held in registers, and every loop is unrolled."""

from __future__ import annotations

MAX_NUMBERS = 64  # in a state, in one input and in one result
MAX_INPUTS = 32  # of lift
MAX_INPUT_NUMBERS = 256  # in all of lift's inputs
MAX_RESULTS = 64
MAX_OPERATIONS = 5_000  # in one function


def check_state(numbers: int) -> None:
    if numbers > MAX_NUMBERS:
        raise ValueError(
            f"an Operator's state holds at most {MAX_NUMBERS} real numbers, not {numbers:,}. If "
            "its entries combine independently, as in a sum of vectors, leave their dims out of "
            "identity and let them be dims of the input. If not, store less, such as one triangle "
            "of a symmetric matrix, or loop over torch's own operations"
        )
