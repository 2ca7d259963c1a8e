"""Operators that are written as C++ expressions."""

from __future__ import annotations

import ast
import numbers
import re
from typing import Any, NamedTuple

MAX_PARTS = 64
MAX_CHARACTERS = 65536

# Arithmetic that gives the same result modulo 2^n whether its operands wrap or not.
_MODULAR = re.compile(r"(?:[ab]\d*\b|\d+\b|&(?!&)|\|(?!\|)|[-+*^~()\s])*")


class Expressions(NamedTuple):
    combine: tuple[str, ...]
    identity: tuple[str, ...]
    is_tuple: bool  # False: the operands are plain a and b

    def wraps(self, part: int) -> bool:
        name = rf"\b[ab]{part if self.is_tuple else ''}\b"
        return all(_MODULAR.fullmatch(field) for field in self.combine if re.search(name, field))

    def is_finite_at_identity(self) -> bool:
        """True if the text alone proves it: integer identities, and no division or call."""
        is_whole = all(re.fullmatch(r"-?\d+(\.0)?", value) for value in self.identity)
        return is_whole and all(map(_MODULAR.fullmatch, self.combine))


def text_of(combine: Any, identity: Any) -> str:
    is_tuple = isinstance(combine, (tuple, list))
    expressions = tuple(combine) if is_tuple else (combine,)
    identities = tuple(identity) if isinstance(identity, (tuple, list)) else (identity,)
    if not expressions or not all(isinstance(e, str) and e.strip() for e in expressions):
        raise TypeError(
            "combine must be a function of two states, or a C++ expression such as 'a + b' or a "
            "tuple of them"
        )
    if not all(isinstance(identity, (numbers.Real, str)) for identity in identities):
        raise TypeError("identity must be a number or a C++ expression, or a tuple of them")
    if len(identities) != len(expressions):
        raise ValueError(
            f"combine has {len(expressions)} expressions and identity {len(identities)} "
            "values; give one of each for every part of the state"
        )
    text = repr((expressions, tuple([str(identity) for identity in identities]), is_tuple))
    _check_limits(len(expressions), len(text))
    return text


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


def from_text(text: str) -> Expressions:
    """The text may come from a file, so it is checked again."""
    _check_limits(1, len(text))
    combine, identity, is_tuple = ast.literal_eval(text)
    checked = text_of(combine, identity) if is_tuple else text_of(*combine, *identity)
    return Expressions(*ast.literal_eval(checked))
