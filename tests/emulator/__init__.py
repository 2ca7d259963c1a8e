"""Sends CPU tensors through the GPU's plans and kernels, so CI tests them without a GPU."""

from pathlib import Path

import torch

from gpuscan.backends import gpu, gpus, plans, scratch
from gpuscan.jit.source import Source, Target

RUNTIME = Path(__file__).with_name("cuda_runtime.h").read_text()


def install(monkeypatch):
    make_plan, source = plans.make_plan, gpu.GpuPlan.source
    card = gpus.Gpu(90, "H100", multiprocessors=1, l2_bytes=2**20)

    def emulated_source(plan):
        real = source(plan)
        text = f'#include "cuda_runtime.h"\n{real.text}'
        return Source(real.name, text, {**real.headers, "cuda_runtime.h": RUNTIME})

    monkeypatch.setattr(plans, "_plans", {})
    monkeypatch.setattr(plans, "make_plan", lambda *call: make_plan(*call[:3], card))
    monkeypatch.setattr(gpus.Gpu, "target", Target())
    monkeypatch.setattr(gpu.GpuPlan, "source", emulated_source)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: None, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, raising=False)
    monkeypatch.setattr(scratch, "_is_capturing", lambda: False)
