"""How large an operator may be. Every number is held in registers, and its code is unrolled."""

from __future__ import annotations

MAX_NUMBERS = 64  # in a state, in one input and in one result
MAX_INPUTS = 32  # of lift
MAX_INPUT_NUMBERS = 256  # in all of lift's inputs
MAX_RESULTS = 64
MAX_OPERATIONS = 5_000  # in one function

# A loop holds one state where a tree holds many, so it may be larger. A wide dim counts as 1 here.
MAX_LOOP_NUMBERS = 256  # in a state, in one input and in one output
MAX_LOOP_INPUT_NUMBERS = 1024
MAX_TRANSFORMED_SEGMENTS = 2**31 - 2  # kernels number them, and the tail, in 32 bits
MAX_LOOP_LENGTH = 2**30  # its kernels count positions in 32 bits

WIDTHS = range(8, 257)  # of a wide dim; a smaller one is quicker unrolled
# These count every entry of a wide dim.
MAX_WIDE_NUMBERS = 4096  # in a state, and in one output
MAX_WIDE_INPUT_NUMBERS = 2048
MAX_WIDE_OPERATIONS = 100_000

WIDE_DIM_RULE = (
    f"a last dim of {WIDTHS[0]} to {WIDTHS[-1]} counts as 1 if the step touches it only "
    "elementwise, and by sums, products of matrices, norms, amax, amin, any and all"
)


def check_loop_state(numbers: int, most: int = MAX_LOOP_NUMBERS) -> None:
    if numbers > most:
        raise ValueError(
            f"a Loop's state holds at most {MAX_LOOP_NUMBERS} real numbers, not {numbers:,}; "
            f"{WIDE_DIM_RULE}, up to {MAX_WIDE_NUMBERS:,} numbers in all. If the step treats its "
            "rows or entries independently, leave their dims out of initial and let them be dims "
            "of the inputs"
        )


def check_state(numbers: int) -> None:
    if numbers > MAX_NUMBERS:
        raise ValueError(
            f"an Operator's state holds at most {MAX_NUMBERS} real numbers, not {numbers:,}. If "
            "its entries combine independently, as in a sum of vectors, leave their dims out of "
            "identity and let them be dims of the input. If not, store less, such as one triangle "
            "of a symmetric matrix, or loop over torch's own operations"
        )
