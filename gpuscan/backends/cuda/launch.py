"""A launch on a GPU: its device, its stream and its scratch memory."""

from __future__ import annotations

import torch

from ... import _torch
from ...calls.request import Operands, Results
from ..backend import Plan
from ..launch import Launch, Scratch
from . import scratch
from .tiles import Tiling
from .walks import Walk


def _has_untagged_words(plan: Plan) -> bool:
    """Counters, a scan's flag bits for offsets and a transform's summaries carry no tag."""
    problem, settings = plan.problem, plan.kernel.variant.settings
    if not isinstance(settings, Tiling):
        return isinstance(settings, Walk)
    has_summaries = problem.request.transform and problem.needs_totals
    is_persistent = settings.strategy == "persistent"
    return is_persistent or (problem.has_offsets and (problem.is_scan or has_summaries))


class CudaLaunch(Launch):
    empty = staticmethod(_torch.empty_on_current_gpu)
    is_capturing = staticmethod(_torch.is_capturing)

    def __init__(self, plan: Plan, operands: Operands, machine: dict[str, int]) -> None:
        super().__init__(plan, operands, machine)
        self.gpu = operands.inputs[-1].get_device()
        self.needs_zeroed_scratch = _has_untagged_words(plan)

    def is_on_current_gpu(self) -> bool:
        return bool(_torch.current_gpu() == self.gpu)

    def current_stream(self) -> int:
        return int(_torch.current_stream(self.gpu))

    def __call__(self, operands: Operands, outputs: Results = (), eager: bool = True) -> Results:
        if self.is_on_current_gpu():
            return super().__call__(operands, outputs, eager)
        with torch.cuda.device(self.gpu):
            return super().__call__(operands, outputs, eager)

    def take_scratch(self, size: int, stream: int, eager: bool = True) -> Scratch:
        may_reuse = eager and not self.needs_zeroed_scratch and not self.is_capturing()
        if may_reuse and (reused := scratch.reused(self.device, stream, size)):
            return reused
        memory = self.empty((size,), (1,), torch.uint8)
        return memory, memory.data_ptr(), 0
