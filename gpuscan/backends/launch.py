"""A loaded kernel with its sizes and strides. Each backend's subclass adds its device's part."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .. import _torch
from ..calls.request import SEGMENT_ROLES, Operands, Results, flatten, roles_of
from . import structs, trailing_dims
from .runner import Runner

Scratch = tuple[Tensor | None, int, int]  # what to hold until the launch, its address, and its tag


def raise_launch_error(error: bytes) -> None:
    raise RuntimeError(f"a kernel could not be launched: {error.decode()}; try `gpuscan doctor`")


def _argument(tensor: Tensor, is_scalar: bool) -> tuple[int, int]:
    """C++'s `Argument`: an address, or else the bits of a scalar that lies on the host."""
    if is_scalar and tensor.is_cpu:
        return 0, int.from_bytes(ctypes.string_at(tensor.data_ptr(), tensor.itemsize), "little")
    return tensor.data_ptr(), 0


class Launch(Runner):
    """As it stands, it runs a kernel on the host that needs no scratch memory."""

    gpu = -1  # the index of the GPU that it runs on, if any
    # Takes a shape, strides and a dtype. The launch's device must be the current one.
    empty: Callable[..., Tensor] = staticmethod(_torch.empty_on_cpu)

    def __init__(self, plan: Any, operands: Operands, machine: dict[str, int]) -> None:
        """`plan` is a `Plan`, and `machine` has the device's own fields of the `Geometry`."""
        problem, view, kernel = self.plan = plan
        super().__init__(problem, operands, kernel.backend.checks_offsets_on_host)
        library, count = kernel.load(), len(view.operands)
        self.run, self.scratch_bytes_for = library.run, library.scratch_bytes
        self.run.restype, self.scratch_bytes_for.restype = ctypes.c_char_p, ctypes.c_int64

        self.machine = {"multiprocessors": 0, "l2_bytes": 0, "runtime": 0} | machine
        self.geometry_struct = structs.geometry(count, len(view.axes))
        self.geometry = self.geometry_struct.pack(
            results=problem.result_length,
            segments=problem.segments,
            **self.machine,
            sizes=[axis.size for axis in view.axes],
            strides=[axis.strides[n] for n in range(count) for axis in view.axes],
        )
        self.scratch_bytes = self.scratch_bytes_for(self.geometry)
        if self.scratch_bytes < 0:
            raise ValueError("the call has too many tiles for one launch; raise block_size")

        self.buffers_struct = structs.buffers(count)
        self.are_scalars = [operand.is_scalar for operand in view.operands]
        self.no_memory = [0, 0] * sum(not operand.is_in_memory for operand in view.operands)
        roles = roles_of(operands)
        given = list(zip(flatten(operands), problem.formula.specs_of(roles)))
        # What to do before each launch to the operands that the kernel cannot read as they are.
        self.preparations = [
            (n, prepare)
            for n, (tensor, spec) in enumerate(given)
            if (prepare := trailing_dims.preparation(tensor, spec, self.device))
        ]
        for n, (tensor, _) in enumerate(given):
            if roles[n] in SEGMENT_ROLES and not tensor.is_contiguous():
                self.preparations.append((n, Tensor.contiguous))
        # The native path copies nothing, but it can decline a tensor that is not aligned.
        self.alignments = [trailing_dims.alignment(*pair) for pair in given]
        always_copies = not all(trailing_dims.is_packed(*given[n]) for n, _ in self.preparations)
        self.is_repeatable = not (always_copies or self.checks_offsets)

    def allocate(self, *allocation: Any) -> Tensor:
        return self.empty(*allocation)

    def current_stream(self) -> int:
        return 0

    def take_scratch(self, size: int, stream: int, eager: bool = True) -> Scratch:
        raise NotImplementedError("this backend's kernels take no scratch memory")

    def fill(self, operands: Operands, outputs: Results, eager: bool) -> None:
        tensors = [*flatten(operands), *outputs]
        for n, prepare in self.preparations:
            tensors[n] = prepare(tensors[n])
        arguments: list[int] = []
        for tensor, is_scalar in zip(tensors, self.are_scalars):
            arguments += _argument(tensor, is_scalar)

        stream, address, tag = self.current_stream(), 0, 0
        if self.scratch_bytes:
            _held, address, tag = self.take_scratch(self.scratch_bytes, stream, eager)
        buffers = self.buffers_struct.pack(
            stream=stream, scratch=address, tag=tag, operands=arguments + self.no_memory
        )
        if error := self.run(self.geometry, buffers):
            raise_launch_error(error)
