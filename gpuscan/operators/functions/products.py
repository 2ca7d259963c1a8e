"""Products of vectors and matrices."""

from __future__ import annotations

import re
import string
from typing import Any

import torch

from ..symbols import Untraceable, named, rearranged, symbol
from .reductions import add_along


@named("matmul", "linalg_matmul", "mm", "bmm", "mv", "dot")
def _matmul(a: Any, b: Any) -> Any:
    a, b = symbol(a), symbol(b)
    if not (a.ndim and b.ndim and a.shape[-1] == b.shape[-min(b.ndim, 2)]):
        raise Untraceable(f"shapes {tuple(a.shape)} and {tuple(b.shape)} cannot be multiplied")
    if b.ndim == 1:
        return add_along(a * b, -1)
    return add_along(a[..., None] * (b if a.ndim == 1 else b[..., None, :, :]), -2)


@named("linalg_cross")
def _cross(a: Any, b: Any, dim: int = -1) -> Any:
    a, b = rearranged(torch.broadcast_tensors, a, b)
    if a.shape[dim] != 3:
        raise Untraceable(f"cross takes vectors of 3, and dim {dim} has {a.shape[dim]}")
    return a.roll(-1, dim) * b.roll(1, dim) - a.roll(1, dim) * b.roll(-1, dim)


@named("cross")
def _cross_along_first_three(a: Any, b: Any, dim: int | None = None) -> Any:
    return _cross(a, b, (a.shape.index(3) if 3 in a.shape else -1) if dim is None else dim)


@named("trace")
def _trace(x: Any) -> Any:
    if x.ndim != 2:
        raise Untraceable(f"trace takes a matrix, not shape {tuple(x.shape)}; see diagonal")
    return x.diagonal().sum()


def _labels(equation: str, ranks: list[int]) -> tuple[list[str], str]:
    """A letter for each dim of each operand, and of the result."""
    given, arrow, result = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    if not arrow:
        once = [letter for letter in re.findall("[a-zA-Z]", given) if given.count(letter) == 1]
        result = "..." + "".join(sorted(once))
    # `...` stands for letters that the equation does not use, matched from the right.
    spare = "".join([letter for letter in string.ascii_letters if letter not in equation])
    counts = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks)]
    terms = [term.replace("...", spare[:count][::-1]) for term, count in zip(terms, counts)]
    return terms, result.replace("...", spare[: max(counts)][::-1])


def _aligned(operand: Any, own: str, letters: str) -> Any:
    """With a dim for each letter, in that order. A letter that repeats takes a diagonal."""
    present = "".join([letter for letter in letters if letter in own])
    key = tuple([slice(None) if letter in own else None for letter in letters])
    return rearranged(lambda places: torch.einsum(f"{own}->{present}", places)[key], operand)


@named("einsum")
def _einsum(equation: Any, *given: Any) -> Any:
    """Multiplies from left to right, and sums over a letter once no later operand has it."""
    if not isinstance(equation, str):
        raise Untraceable("einsum takes its equation as a string in a kernel")
    operands = [symbol(x) for x in (given[0] if isinstance(given[0], (tuple, list)) else given)]
    # torch checks the equation and the ranks, and broadcasting will check the sizes.
    torch.einsum(equation, *[torch.zeros((1,) * x.ndim, device="cpu") for x in operands])
    terms, result = _labels(equation, [operand.ndim for operand in operands])
    letters = "".join(dict.fromkeys(result + "".join(terms)))
    total: Any = None
    for n, (operand, own) in enumerate(zip(operands, terms)):
        factor, needed = _aligned(operand, own, letters), result + "".join(terms[n + 1 :])
        total = factor if total is None else total * factor
        if finished := [dim for dim, letter in enumerate(letters) if letter not in needed]:
            total = add_along(total, finished, True)
    return total.reshape(total.shape[: len(result)])


@named("outer")
def _outer(a: Any, b: Any) -> Any:
    return symbol(a)[:, None] * b


@named("linalg_vecdot")
def _vecdot(x: Any, y: Any, dim: int = -1) -> Any:
    return add_along(symbol(x).conj() * y, dim)


@named("linear")
def _linear(x: Any, weight: Any, bias: Any = None) -> Any:
    product = _matmul(x, symbol(weight).t())
    return product if bias is None else product + bias
