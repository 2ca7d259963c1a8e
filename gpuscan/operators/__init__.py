"""Operators. A call names one by a text: a built-in's name, or an `Operator`'s whole value."""

from __future__ import annotations

import ast
import dataclasses
import functools
import numbers
import re

from .. import _torch
from .built_in import BUILT_IN
from .formula import Formula

__all__ = ["Formula", "Operator", "formula_of", "traits_of", "wraps"]

MAX_PARTS = 64
MAX_CHARACTERS = 65536

# Arithmetic that gives the same result modulo 2^n whether its operands wrap or not.
_MODULAR = re.compile(r"(?:[ab]\d*\b|\d+\b|&(?!&)|\|(?!\|)|[-+*^~()\s])*")

_CUSTOM = Formula("custom", (), (), is_custom=True, shards=("scan",))


class Operator:
    """An associative operation, as C++ expressions in `a` (the earlier operand) and `b`.

    With a tuple of expressions the state is a tuple, and its parts are `a0`, `a1`, ... and `b0`,
    `b1`, ... `identity` gives a number or a C++ expression for each part. There may be 64 parts,
    and 65,536 characters in all.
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
        _check_limits(len(expressions), len(self.text))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Operator) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __repr__(self) -> str:
        return f"Operator(combine={self.combine!r}, identity={self.identity!r})"


def _check_limits(parts: int, characters: int) -> None:
    if parts > MAX_PARTS:
        raise ValueError(
            f"an Operator has at most {MAX_PARTS} parts, not {parts}; "
            "put parts that do not depend on each other along a dim of the input"
        )
    if characters > MAX_CHARACTERS:
        raise ValueError(
            f"an Operator has at most {MAX_CHARACTERS:,} characters, not {characters:,}; shorten it"
        )


def _parsed(text: str) -> Operator:
    """The text may come from a file."""
    _check_limits(1, len(text))
    try:
        combine, identity, is_tuple = ast.literal_eval(text)
        return Operator(combine, identity) if is_tuple else Operator(*combine, *identity)
    except (MemoryError, RecursionError, SyntaxError, TypeError):  # the first two: deep nesting
        raise ValueError(f"{text[:60]!r} is neither a built-in operator nor an Operator") from None


def traits_of(text: str) -> Formula:
    """`formula_of` without a custom operator's expressions, so that torch.compile can trace it."""
    return BUILT_IN.get(text, _CUSTOM)


@functools.lru_cache(maxsize=256)
def formula_of(text: str) -> Formula:
    if text in BUILT_IN:
        return BUILT_IN[text]
    operator = _parsed(text)
    combine, identity, indexed = ast.literal_eval(operator.text)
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


@_torch.constant_under_compile
def wraps(text: str, part: int) -> bool:
    """Whether an integer that is too large for this part of the state may wrap round."""
    formula = formula_of(text)
    if not formula.is_custom:
        return formula.always_loses is None
    name = rf"\b[ab]{part if formula.indexed else ''}\b"
    return all(_MODULAR.fullmatch(each) for each in formula.combine if re.search(name, each))
