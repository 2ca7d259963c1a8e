"""A launch on a GPU: its device, its stream and its scratch memory."""

from __future__ import annotations

import functools

import torch

from ... import _torch
from ...calls.request import Operands, Results, flatten
from ..backend import Plan
from ..launch import Launch, Scratch
from ..trailing_dims import MAX_ALIGNMENT, aligned
from . import scratch


class CudaLaunch(Launch):
    empty = staticmethod(_torch.empty_on_current_gpu)
    is_capturing = staticmethod(_torch.is_capturing)

    def __init__(self, plan: Plan, operands: Operands, machine: dict[str, int]) -> None:
        super().__init__(plan, operands, machine)
        self.gpu = operands.inputs[-1].get_device()
        # A scan's flag bits for offsets, a transform's summaries and the counter of a persistent
        # kernel carry no tag.
        self.needs_zeroed_scratch = False
        if plan.problem.formula.body:
            return
        has_untagged_words = plan.view.has("offsets") and (
            plan.problem.is_scan or (plan.problem.request.transform and plan.problem.needs_totals)
        )
        is_persistent = plan.kernel.variant.settings.strategy == "persistent"
        self.needs_zeroed_scratch = has_untagged_words or is_persistent
        self._align_vectors(plan, given=len(flatten(operands)))

    def _align_vectors(self, plan: Plan, given: int) -> None:
        """See vectors.py. An input that starts part of the way into a vector is copied."""
        self.alignments += [1] * (len(plan.view.operands) - given)
        for n, width in enumerate(plan.kernel.variant.settings.widths):
            if width > 1:
                self.alignments[n] = min(plan.view.operands[n].itemsize, MAX_ALIGNMENT)
            if width > 1 and n < given:
                self.preparations.append((n, functools.partial(aligned, self.alignments[n])))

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
