"""Calls on CUDA tensors: the grid, the scratch layout and the launch. See `gpu/tile.cuh`."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import Any

import torch

from ..call import Operands
from ..problem import Problem
from . import scratch, tiling
from .gpus import Gpu
from .plan import Plan

_CACHE_LINE = 128
# What Inductor's code allocates with: half the time of torch.empty.
_allocate_on_current_gpu = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


def _divisor(value: int) -> tuple[int, int]:
    """A TileDivisor's two words."""
    shift = 31 + (value - 1).bit_length()
    return value | -(-(1 << shift) // value) << 32, shift


def _prefetch_bytes(gpu: Gpu) -> int:
    """Of traffic: enough to hide the latency of memory, and little enough to stay in L2."""
    return gpu.l2_bytes // 6


class GpuPlan(Plan):
    template = "scan.cu.j2"

    def __init__(
        self, problem: Problem, operands: Operands, outputs: Sequence[torch.Tensor], gpu: Gpu
    ) -> None:
        super().__init__(problem, operands, outputs)
        self.target, self.index = gpu.target, self.device.index
        if self.is_empty:
            return
        self.tiling = tiling.choose(problem, self.view, gpu)
        strategy, shape = self.tiling.strategy, self.tiling.shape
        self.parameters |= self.tiling._asdict() | {
            "stride_type": "int" if self.view.longest_stride < 2**31 else "Index",
            "batched": self.view.batches > 1,
        }

        counts = shape.counts(tiling.extents(problem, self.view))
        tiles, steps = self.view.batches * math.prod(counts), counts.positions
        if tiles >= 2**31:
            raise ValueError(f"{tiles:,} tiles are too many for one launch; raise block_size")
        has_offsets = operands.offsets is not None
        publishes = steps > 1 or strategy.endswith("_pass")
        slot_bytes = shape.slot_bytes(self.tiling.state_words, self.tiling.packed)
        # Counters, a slot for each tile, a range of segments for each step, a bit a position.
        self.needs_zeros = has_offsets or strategy == "persistent"
        slots_at = _CACHE_LINE * self.needs_zeros
        ranges_at = slots_at + tiles * slot_bytes * publishes
        flags_at = ranges_at + 16 * steps * has_offsets
        self.scratch_bytes = flags_at + 4 * (steps * shape.positions // 32 + 1) * has_offsets

        resident = gpu.multiprocessors * self.tiling.blocks_per_sm
        moved = [each.dtype for each in operands.inputs] + list(problem.result_dtypes)
        tile_bytes = math.prod(shape) * sum(dtype.itemsize for dtype in moved)
        distance = _prefetch_bytes(gpu) // tile_bytes
        grid = [tiles, min(tiles, resident) if strategy == "persistent" else tiles]
        grid += [gpu.multiprocessors, distance]
        grid += [*_divisor(counts.columns), *_divisor(steps), *_divisor(counts.rows)]
        grid += [slots_at, ranges_at, flags_at, self.scratch_bytes]
        self.packed_grid = struct.pack(f"{len(grid)}Q", *grid)
        self.pack = struct.Struct(f"{len(self.packed_grid)}s3Q{self.tensors_format}").pack

    def allocate(self, shape: Any, strides: Any, dtype: torch.dtype) -> torch.Tensor:
        if self.index is not None and torch._C._cuda_getDevice() == self.index:
            return _allocate_on_current_gpu(shape, strides, dtype)
        return super().allocate(shape, strides, dtype)

    def launch(self, pointers: list[int], eager: bool) -> None:
        index = self.index
        if torch._C._cuda_getDevice() != index:
            with torch.cuda.device(index):
                return self.launch(pointers, eager)
        # torch.cuda.current_stream() would cost as much as the launch.
        stream = torch._C._cuda_getCurrentRawStream(index)
        address = tag = 0
        if self.scratch_bytes:
            if eager and not self.needs_zeros:
                memory, tag = scratch.tagged(self.scratch_bytes, self.device, stream)
            else:
                memory, tag = scratch.fresh(self.scratch_bytes, self.device)
            address = memory.data_ptr()
        packed = self.pack(self.packed_grid, stream, address, tag, self.packed_view, *pointers)
        if error := (self.entry or self.load())(packed):
            raise RuntimeError(f"CUDA could not launch: {error.decode()}; try `gpuscan doctor`")
