"""Masks that are compiled into the kernel."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any

import torch

MAX_ELEMENTS = 65536
MAX_DIMS = 64


class StaticMask:
    """A mask known ahead of time, from nested lists or a tensor; nonzero keeps.

    It broadcasts against the input, and the elements it drops are never read. Each distinct mask
    is a kernel of its own, and holds at most 65,536 elements.

    >>> mask = gpuscan.StaticMask([1, 0, 0, 1])
    >>> gpuscan.masked_sum(torch.tensor([1.0, 2.0, 3.0, 4.0]), mask).item()
    5.0
    """

    def __init__(self, rows: Any) -> None:
        if hasattr(rows, "tolist"):
            _check_size(tuple(rows.shape))
            self.shape, rows = tuple(rows.shape), rows.tolist()
        else:
            self.shape = _shape_of(rows)
            _check_size(self.shape)
        # The whole value as a string: cheap to hash, and torch.compile can pass it on.
        self.text = "x".join([str(size) for size in self.shape]) + ":" + _bits(rows, self.shape)

    @classmethod
    def from_lengths(cls, lengths: Sequence[int] | torch.Tensor, width: int) -> StaticMask:
        """Row i keeps its first `lengths[i]` of `width` elements.

        >>> gpuscan.StaticMask.from_lengths([1, 2], width=3).to_tensor().int().tolist()
        [[1, 0, 0], [1, 1, 0]]
        """
        _check_size((len(lengths), width))
        if width < 0:
            raise ValueError(f"width must be 0 or more, not {width}")
        kept = [operator.index(length) for length in lengths]
        for length in kept:
            if not 0 <= length <= width:
                raise ValueError(f"the length {length} is not between 0 and width={width}")
        return cls([[1] * length + [0] * (width - length) for length in kept])

    def to_tensor(self, device: torch.device | str | None = None) -> torch.Tensor:
        """The same mask as a tensor of bools."""
        return to_tensor(self.text, device)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StaticMask) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __repr__(self) -> str:
        return f"StaticMask(shape={self.shape}, kept={parse(self.text)[1].count('1')})"


def parse(text: str) -> tuple[tuple[int, ...], str]:
    """A mask's shape, and its elements as a string of 0 and 1."""
    sizes, bits = text.split(":")
    shape = tuple([int(size) for size in sizes.split("x") if size])
    _check_size(shape)
    if len(bits) != math.prod(shape):
        raise ValueError(f"a StaticMask of shape {shape} cannot have {len(bits)} elements")
    return shape, bits


def as_table(text: str) -> dict[str, Any]:
    """For a kernel's template. The table has row lengths if each row keeps a prefix, else bits."""
    shape, bits = parse(text)
    width = shape[-1] if shape and bits else 1
    rows = [bits[start : start + width] for start in range(0, len(bits), width)] or ["0"]
    if width > 1 and not any("01" in row for row in rows):
        return {"bits": bits, "width": width, "table": [row.count("1") for row in rows]}
    words = [bits[start : start + 32] for start in range(0, len(bits), 32)] or ["0"]
    return {"bits": bits, "width": 0, "table": [hex(int(word[::-1], 2)) for word in words]}


def to_tensor(text: str, device: torch.device | str | None) -> torch.Tensor:
    shape, bits = parse(text)
    return torch.tensor([bit == "1" for bit in bits], dtype=torch.bool, device=device).view(shape)


def _check_size(shape: tuple[int, ...]) -> None:
    if len(shape) > MAX_DIMS:
        raise ValueError(f"a StaticMask has at most {MAX_DIMS} dims; flatten it")
    # Rows cost time even when they are empty.
    if math.prod([max(size, 1) for size in shape]) > MAX_ELEMENTS:
        raise ValueError(
            f"a StaticMask holds at most {MAX_ELEMENTS:,} elements, and shape {shape} is larger; "
            "pass a tensor as the mask instead"
        )


def _shape_of(rows: Any) -> tuple[int, ...]:
    shape: list[int] = []
    while isinstance(rows, (list, tuple)) and len(shape) <= MAX_DIMS:
        shape.append(len(rows))
        rows = rows[0] if rows else None
    return tuple(shape)


def _bits(rows: Any, shape: tuple[int, ...]) -> str:
    if isinstance(rows, (list, tuple)):
        if shape and len(rows) == shape[0]:
            return "".join([_bits(row, shape[1:]) for row in rows])
    elif not shape:
        if not isinstance(rows, numbers.Real):
            raise TypeError(f"a StaticMask holds numbers or booleans, not {type(rows).__name__}")
        return "1" if rows else "0"
    raise ValueError("a StaticMask's rows must be equally long; see StaticMask.from_lengths")
