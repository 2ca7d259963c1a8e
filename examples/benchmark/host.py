"""Costs on the host: the wall time of a small call, and of the first call in a process."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import gpuscan

TEMPLATE = Path(__file__).parent.with_name("polynomial.cu.j2")

FIRST_CALLS = {
    "gpuscan.cumsum": "import gpuscan; gpuscan.cumsum(x)",
    "gpuscan.jit.load": f"""
import gpuscan
kernel = gpuscan.jit.load({str(TEMPLATE)!r}, coefficients=[2, 0, -1], block_size=256)
kernel.polynomial(x, y, len(x))
""",
    # The same kernel, bound the usual way.
    "load_inline": f"""
import jinja2
from torch.utils.cpp_extension import load_inline
source = jinja2.Template(open({str(TEMPLATE)!r}).read()).render(coefficients=[2, 0, -1], block_size=256)
declaration = "void run(torch::Tensor x, torch::Tensor y)"
source += declaration + "{{ polynomial(x.data_ptr<float>(), y.data_ptr<float>(), x.numel(), 0); }}"
load_inline("stock", declaration + ";", source, functions=["run"]).run(x, y)
""",  # noqa: E501
}


def first_call(code: str, cache: str) -> float:
    """Seconds in a new process, once torch and CUDA have started."""
    script = f"""
import time, torch
x, y = torch.rand(2, 2**24, device="cuda")
torch.cuda.synchronize()
start = time.perf_counter()
{code}
torch.cuda.synchronize()
print(time.perf_counter() - start)
"""
    arch = "{}.{}".format(*torch.cuda.get_device_capability())
    ours = {"GPUSCAN_CACHE_DIR": cache, "TORCH_EXTENSIONS_DIR": cache, "TORCH_CUDA_ARCH_LIST": arch}
    command = [sys.executable, "-c", script]
    return float(subprocess.check_output(command, env=os.environ | ours).split()[-1])


def first_calls() -> dict[str, dict[str, float]]:
    found = {}
    for name, code in FIRST_CALLS.items():
        with tempfile.TemporaryDirectory() as cache:
            found[name] = {state: first_call(code, cache) for state in ("cold", "warm")}
    return found


def small_calls() -> dict[str, float]:
    """Microseconds a call: the median of interleaved rounds of 1,000 calls."""
    line, x = torch.rand(1024, device="cuda"), torch.rand(4, 20, device="cuda")
    mask = gpuscan.StaticMask.from_lengths([8, 12, 10, 18], width=20)
    weights = mask.to_tensor("cuda").float()
    calls = {
        "gpuscan.cumsum of 1,024": lambda: gpuscan.cumsum(line, 0),
        "torch.cumsum of 1,024": lambda: torch.cumsum(line, 0),
        "gpuscan.masked_sum of (4, 20)": lambda: gpuscan.masked_sum(x, mask),
        "(x * mask).sum(0) of (4, 20)": lambda: (x * weights).sum(0),
    }
    rounds = {name: [] for name in calls}
    for _ in range(15):
        for name, call in calls.items():
            start = time.perf_counter()
            for _ in range(1000):
                call()
            torch.cuda.synchronize()
            rounds[name].append((time.perf_counter() - start) * 1000)
    return {name: statistics.median(times) for name, times in rounds.items()}
