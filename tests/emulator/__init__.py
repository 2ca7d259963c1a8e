"""Sends CPU tensors through the GPU's plans and kernels, so CI tests them without a GPU."""

import functools
from pathlib import Path

from gpuscan import _torch, backends
from gpuscan.backends import planner
from gpuscan.backends.cuda import cards
from gpuscan.backends.kernel import Kernel
from gpuscan.jit.source import Source, Target

RUNTIME = Path(__file__).with_name("cuda_runtime.h").read_text()
CARD = cards.Card(90, "H100", multiprocessors=1, l2_bytes=2**20)
real_source = Kernel.source


@functools.cache
def emulated_source(kernel):
    real = real_source(kernel)
    text = f'#include "cuda_runtime.h"\n{real.text}'
    return Source(real.name, text, {**real.headers, "cuda_runtime.h": RUNTIME})


def install(monkeypatch):
    backends.forget_plans()
    monkeypatch.setattr(planner, "card_of", lambda device: CARD)
    monkeypatch.setattr(cards.Card, "target", Target())
    monkeypatch.setattr(Kernel, "source", emulated_source)
    monkeypatch.setattr(_torch, "current_gpu", lambda: 0)
    monkeypatch.setattr(_torch, "current_stream", lambda index: 0)
    monkeypatch.setattr(_torch, "is_capturing", lambda: False)
