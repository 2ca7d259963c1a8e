"""The structs that Python hands to a kernel, which `include/interface.h` declares.

Each description here does the packing, and gives the static_asserts that hold the C++ to it.
"""

from __future__ import annotations

import functools
import itertools
import struct
from typing import Any

_WORD_BYTES = 8


class Struct:
    """Fields of 64-bit words, given as the number of words in each."""

    def __init__(self, cxx_type: str, **words: int) -> None:
        self.cxx_type, self.words = cxx_type, words
        self._packer = struct.Struct(f"{sum(words.values())}Q")

    def in_order(self, **fields: Any) -> list[Any]:
        """A value for each word. A field that is an array is given as a list."""
        words = []
        for name in self.words:
            value = fields[name]
            words += value if isinstance(value, list) else [value]
        return words

    def pack(self, **fields: Any) -> bytes:
        return self._packer.pack(*self.in_order(**fields))

    def layout(self) -> dict[str, Any]:
        """For the template's static_asserts."""
        starts = itertools.accumulate(self.words.values(), initial=0)
        offsets = [(name, _WORD_BYTES * start) for name, start in zip(self.words, starts)]
        return {"type": self.cxx_type, "size": self._packer.size, "offsets": offsets}


@functools.cache
def geometry(operands: int, axes: int) -> Struct:
    """Sizes and strides, which are the same at every launch of a plan."""
    return Struct(
        "Spec::Geometry",
        results=1,
        segments=1,
        multiprocessors=1,
        l2_bytes=1,
        runtime=1,
        sizes=axes,
        strides=operands * axes,
    )


@functools.cache
def buffers(operands: int) -> Struct:
    """Addresses, which change with each call."""
    return Struct("Spec::Buffers", stream=1, scratch=1, tag=1, operands=2 * operands)
