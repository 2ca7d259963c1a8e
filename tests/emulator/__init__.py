"""A backend that runs the GPU's plans and kernels on CPU tensors, so that CI can test them."""

import dataclasses
from pathlib import Path

from gpuscan import _torch
from gpuscan.backends import devices
from gpuscan.backends.cuda import cards
from gpuscan.backends.cuda.backend import CudaBackend
from gpuscan.backends.cuda.launch import CudaLaunch
from gpuscan.caches import CACHES
from gpuscan.jit.source import Source, Target

RUNTIME = Path(__file__).with_name("cuda_runtime.h").read_text()


class EmulatedLaunch(CudaLaunch):
    empty = staticmethod(_torch.empty_on_cpu)

    def is_capturing(self):
        return False

    def is_on_current_gpu(self):
        return True

    def current_stream(self):
        return 0


@dataclasses.dataclass(frozen=True)
class Emulator(CudaBackend):
    """It plans for a real card, and compiles that card's kernels for the host."""

    card: cards.Card = dataclasses.field(default_factory=lambda: cards.from_data_sheet(90, "H100"))

    @property
    def target(self):
        return Target()

    def source(self, *arguments):
        real = super().source(*arguments)
        text = f'#include "cuda_runtime.h"\n{real.text}'
        return Source(real.name, text, {**real.headers, "cuda_runtime.h": RUNTIME})

    def launch(self, plan, operands):
        # A small machine, so that small tensors reach the persistent loop and the prefetches.
        return EmulatedLaunch(plan, operands, {"multiprocessors": 1, "l2_bytes": 2**20})


def install(monkeypatch):
    """Makes it the backend of CPU tensors."""
    CACHES.forget_plans()
    monkeypatch.setitem(devices.BY_DEVICE_TYPE, "cpu", lambda device: Emulator())
