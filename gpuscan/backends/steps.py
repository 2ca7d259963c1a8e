"""The steps of a plan. Each takes the call's operands, outputs and temporaries as one list."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .. import _torch
from . import structs
from .cpu import runtime
from .cuda import scratch
from .cuda.cards import Card
from .stages import Stage


class Step(Protocol):
    def __call__(self, tensors: Sequence[Tensor], eager: bool) -> None: ...


class CheckOffsets(NamedTuple):
    """For CPU calls. A GPU cannot report bad offsets without a sync, so it poisons the results."""

    place: int
    length: int

    def __call__(self, tensors: Sequence[Tensor], eager: bool) -> None:
        offsets = tensors[self.place]
        first, last = int(offsets[0]), int(offsets[-1])
        if first != 0 or last != self.length:
            raise ValueError(
                f"offsets must run from 0 to {self.length}, not from {first} to {last}"
            )
        falls = (offsets[1:] < offsets[:-1]).nonzero()
        if len(falls):
            raise ValueError(f"offsets must not decrease, and do after offsets[{int(falls[0])}]")


class ClearOutputs(NamedTuple):
    """A line with no elements has no last result, and gives 0 for it."""

    first: int

    def __call__(self, tensors: Sequence[Tensor], eager: bool) -> None:
        for each in tensors[self.first :]:
            if each.numel():
                each.zero_()


def cast_temporary(tensors: Sequence[Tensor], eager: bool) -> None:
    *_, output, temporary = tensors
    output.copy_(temporary)


def _argument(tensor: Tensor, is_number: bool) -> tuple[int, int]:
    """An address, or no address and the bits of a number that lies on the host."""
    if is_number and tensor.is_cpu:
        return 0, int.from_bytes(ctypes.string_at(tensor.data_ptr(), tensor.itemsize), "little")
    return tensor.data_ptr(), 0


def raise_launch_error(error: bytes) -> None:
    raise RuntimeError(f"a kernel could not be launched: {error.decode()}; try `gpuscan doctor`")


class Launch:
    """A loaded kernel, with the sizes and strides that it runs on."""

    def __init__(self, stage: Stage, card: Card | None, device: torch.device) -> None:
        problem, view, kernel, self.places = self.stage = stage
        self.card, self.device = card, device
        library, count = kernel.load(), len(view.operands)
        self.run, self.scratch_bytes_for = library.run, library.scratch_bytes
        self.run.restype, self.scratch_bytes_for.restype = ctypes.c_char_p, ctypes.c_int64

        self.machine = {
            "multiprocessors": card.multiprocessors if card else 0,
            "l2_bytes": card.l2_bytes if card else 0,
            "runtime": 0 if card else runtime.address(),
        }
        self.geometry_struct = structs.geometry(count, len(view.axes))
        words = self.geometry_struct.in_order(
            results=problem.result_length,
            segments=problem.segments,
            **self.machine,
            sizes=[axis.size for axis in view.axes],
            strides=[axis.strides[n] for n in range(count) for axis in view.axes],
        )
        self.geometry = self.geometry_struct.pack(words)
        self.scratch_bytes = self.scratch_bytes_for(self.geometry)
        if self.scratch_bytes < 0:
            raise ValueError("the call has too many tiles for one launch; raise block_size")
        tiling = kernel.variant.tiling
        has_flags = view.has("offsets") and not problem.request.reduce
        self.needs_zeros = tiling and (has_flags or tiling.strategy == "persistent")
        self.numbers = [each.is_number for each in view.operands]
        self.buffers = structs.buffers(count)
        self.unused = [0, 0] * (count - len(self.places))  # a static mask has no memory

    def __call__(self, tensors: Sequence[Tensor], eager: bool) -> None:
        stream = address = tag = 0
        if self.card:
            if _torch.current_gpu() != (self.device.index or 0):
                with torch.cuda.device(self.device):
                    return self(tensors, eager)
            stream = _torch.current_stream(self.device.index)
        if self.scratch_bytes:
            may_keep = eager and not self.needs_zeros
            _held, address, tag = scratch.take(self.device, may_keep, self.scratch_bytes, stream)
        operands: list[int] = []
        for place, is_number in zip(self.places, self.numbers):
            operands += _argument(tensors[place], is_number)
        words = self.buffers.in_order(
            stream=stream, scratch=address, tag=tag, operands=operands + self.unused
        )
        if error := self.run(self.geometry, self.buffers.pack(words)):
            raise_launch_error(error)
