"""Calls on CPU tensors."""

from __future__ import annotations

import struct

import torch

from ..call import Operands, Results
from ..jit.source import Target
from .plan import Plan


class CpuPlan(Plan):
    template = "scan.cpp.j2"
    target = Target()

    def __call__(self, operands: Operands, outputs: Results = (), eager: bool = True) -> Results:
        if operands.offsets is not None:
            self._check_offsets(operands.offsets)
        return super().__call__(operands, outputs, eager)

    def _check_offsets(self, offsets: torch.Tensor) -> None:
        first, last, length = int(offsets[0]), int(offsets[-1]), self.view.length
        if first != 0 or last != length:
            raise ValueError(f"offsets must run from 0 to {length}, not from {first} to {last}")
        falls = (offsets[1:] < offsets[:-1]).nonzero()
        if len(falls):
            raise ValueError(f"offsets must not decrease, and do after offsets[{int(falls[0])}]")

    def launch(self, pointers: list[int], eager: bool) -> None:
        (self.entry or self.load())(struct.pack(self.tensors_format, self.packed_view, *pointers))
