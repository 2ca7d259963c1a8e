"""Operators as C++ expressions. Built-in ones and users' own become the same kind of `Formula`."""

from __future__ import annotations

import ast
import dataclasses
import functools
import numbers
from typing import Literal


class Operator:
    """An associative operation, as C++ expressions in `a` (the earlier operand) and `b`.

    With a tuple of expressions the state is a tuple, and its parts are `a0`, `a1`, ... and `b0`,
    `b1`, ... `identity` gives a number or a C++ expression for each part.
    """

    def __init__(
        self, combine: str | tuple[str, ...], identity: float | str | tuple[float | str, ...]
    ) -> None:
        self.combine, self.identity = combine, identity
        is_tuple = isinstance(combine, (tuple, list))
        expressions = tuple(combine) if is_tuple else (combine,)
        identities = tuple(identity) if isinstance(identity, (tuple, list)) else (identity,)
        if not expressions or not all(isinstance(e, str) and e.strip() for e in expressions):
            raise TypeError("combine must be a C++ expression such as 'a + b', or a tuple of them")
        if not all(isinstance(each, (numbers.Real, str)) for each in identities):
            raise TypeError("identity must be a number or a C++ expression, or a tuple of them")
        if len(identities) != len(expressions):
            raise ValueError(
                f"combine has {len(expressions)} expressions and identity {len(identities)} "
                "values; give one of each for every part of the state"
            )
        # The whole value as a string: cheap to hash, and torch.compile can pass it on.
        self.text = repr((expressions, tuple([str(each) for each in identities]), is_tuple))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Operator) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __repr__(self) -> str:
        return f"Operator(combine={self.combine!r}, identity={self.identity!r})"


@dataclasses.dataclass(frozen=True)
class Formula:
    """What a kernel needs to know of an operator. Helpers are in `include/builtins.h`."""

    combine: tuple[str, ...]  # the state's fields, from a0, a1, ... and b0, b1, ...
    identity: tuple[str, ...]
    lift: tuple[str, ...] = ("x0",)  # the state of one element, from its inputs and `index`
    start: tuple[str, ...] = ("x0",)  # the state that `initial` stands for
    results: tuple[str, ...] = ("a0",)  # the outputs, from a0, a1, ...
    inputs: int = 1
    initials: int = 1
    index_fields: tuple[int, ...] = ()  # integers, whatever the dtype; as results, int64
    integers: Literal["keep", "widen", "refuse"] = "keep"
    needs_elements: bool = False
    indexed: bool = True  # False: the operands are plain a and b
    name: str = "custom"


def _extremes(suffix: str, is_max: str, identity: str) -> dict[str, Formula]:
    def pick(b_wins: str, *results: str) -> Formula:
        return Formula(
            combine=(f"{b_wins} ? b0 : a0", f"{b_wins} ? b1 : a1"),
            identity=(identity, "-1"),
            lift=("x0", "index"),
            start=("x0", "-1"),
            results=results,
            index_fields=(1,),
            needs_elements=True,
        )

    return {
        f"a{suffix}": Formula((f"extreme<{is_max}>(a0, b0)",), (identity,), needs_elements=True),
        f"arg{suffix}": pick(f"first_wins<{is_max}>(a0, a1, b0)", "a1"),
        f"cum{suffix}": pick(f"last_wins<{is_max}>(a0, b0, b1)", "a0", "a1"),
    }


_BUILT_IN = {
    "sum": Formula(("a0 + b0",), ("0",), integers="widen"),
    "prod": Formula(("a0 * b0",), ("1",), integers="widen"),
    "mean": Formula(
        combine=("a0 + b0", "a1 + b1"),
        identity=("0", "0"),
        lift=("x0", "1"),
        results=("a1 > 0 ? a0 / a1 : decltype(a0)({empty})",),
        index_fields=(1,),
        integers="refuse",
    ),
    "logsumexp": Formula(
        combine=("a0 >= b0 ? a0 : b0", "merged_rest(a0, a1, b0, b1)"),
        identity=("-inf", "-1"),
        lift=("x0", "0"),
        start=("x0", "0"),
        results=("a0 + log_one_plus(a1)",),
        integers="refuse",
    ),
    "recurrence": Formula(
        combine=("a0 * b0", "a1 * b0 + b1"),
        identity=("1", "0"),
        lift=("x0", "x1"),
        start=("1", "x0"),
        results=("a1",),
        inputs=2,
    ),
    **_extremes("max", "true", "-inf"),
    **_extremes("min", "false", "inf"),
}


def is_built_in(text: str) -> bool:
    return text in _BUILT_IN


@functools.lru_cache(maxsize=256)
def formula(text: str) -> Formula:
    """The formula for a built-in's name or an `Operator.text`."""
    if text in _BUILT_IN:
        return dataclasses.replace(_BUILT_IN[text], name=text)
    combine, identity, indexed = ast.literal_eval(text)
    parts = range(len(combine))
    inputs = tuple(f"x{part}" for part in parts)
    results = tuple(f"a{part}" for part in parts) if indexed else ("a",)
    return Formula(
        combine, identity, inputs, inputs, results, len(parts), len(parts), indexed=indexed
    )
