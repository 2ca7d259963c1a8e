"""Operators. A call names one by a text: a built-in's name, or an `Operator`'s whole value."""

from __future__ import annotations

import ast
import dataclasses
import functools
import numbers

from .built_in import BUILT_IN
from .formula import Formula

__all__ = ["Formula", "Operator", "formula_of", "traits_of"]

_CUSTOM = Formula("custom", (), (), is_custom=True, shards=("scan",))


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


def traits_of(text: str) -> Formula:
    """`formula_of` without a custom operator's expressions, so that torch.compile can trace it."""
    return BUILT_IN.get(text, _CUSTOM)


@functools.lru_cache(maxsize=256)
def formula_of(text: str) -> Formula:
    if text in BUILT_IN:
        return BUILT_IN[text]
    combine, identity, indexed = ast.literal_eval(text)
    parts = range(len(combine))
    inputs = tuple(f"x{part}" for part in parts)
    return dataclasses.replace(
        _CUSTOM,
        combine=combine,
        identity=identity,
        lift=inputs,
        start=inputs,
        results=tuple(f"a{part}" for part in parts) if indexed else ("a",),
        inputs=len(parts),
        initials=len(parts),
        indexed=indexed,
    )
