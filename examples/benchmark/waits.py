"""What a new process waits for: its first call, and builds as its shapes change."""

import compileall
import contextlib
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from subprocess import PIPE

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


def first_call(code: str, cache: str, device: str = "cuda") -> float:
    """Seconds in a new process, once torch and CUDA have started."""
    script = f"""
import time, torch
x, y = torch.rand(2, 2**24, device="{device}")
torch.{device}.synchronize()
start = time.perf_counter()
{code}
torch.{device}.synchronize()
print(time.perf_counter() - start)
"""
    ours = {"GPUSCAN_CACHE_DIR": cache, "TORCH_EXTENSIONS_DIR": cache}
    if device == "cuda":
        ours["TORCH_CUDA_ARCH_LIST"] = "{}.{}".format(*torch.cuda.get_device_capability())
    command = [sys.executable, "-c", script]
    return float(subprocess.check_output(command, env=os.environ | ours).split()[-1])


def first_call_on_the_cpu() -> float:
    with tempfile.TemporaryDirectory() as cache:
        return first_call(FIRST_CALLS["gpuscan.cumsum"], cache, "cpu")


def first_calls() -> dict[str, dict[str, float]]:
    found = {}
    compileall.compile_dir(Path(gpuscan.__file__).parent, quiet=1)  # as pip does
    for name, code in FIRST_CALLS.items():
        with tempfile.TemporaryDirectory() as cache:
            found[name] = {state: first_call(code, cache) for state in ("cold", "warm")}
    return found


CHANGING_DIMS = {1: "(b, n, 96)", 2: "(b, 96, n)"}
CHANGING_SHAPES = """
import json, random, sys, time, torch, gpuscan
from gpuscan.timing import microseconds
dim, generator = int(sys.argv[1]), random.Random(0)
memory = torch.rand(64 * 8192 * 96, device="cuda")
def view(batch, length):
    shape = (batch, length, 96) if dim == 1 else (batch, 96, length)
    return memory[: batch * length * 96].view(shape)
def seconds(x):
    start = time.perf_counter()
    gpuscan.cumsum(x, dim)
    torch.cuda.synchronize()
    return time.perf_counter() - start
inputs = [view(generator.randint(1, 64), generator.randint(16, 8192)) for _ in range(400)]
stalls = [each for each in map(seconds, inputs) if each > 0.25]
gpuscan.wait_for_builds()
print(json.dumps({"stalls": len(stalls), "stalled_seconds": sum(stalls)}), flush=True)
sys.stdin.read()
print(sum(microseconds(lambda: gpuscan.cumsum(x, dim), 5) for x in inputs[:100]))
"""


def changing_shapes() -> dict[str, dict[str, float]]:
    """400 calls on an empty cache: as usual, and with every call waiting for its best kernel.

    The jobs build side by side, and then have the GPU to themselves in turn.
    """
    jobs, found = {}, {}
    with contextlib.ExitStack() as stack:
        for (dim, shape), waits in itertools.product(CHANGING_DIMS.items(), ("", "1")):
            cache = stack.enter_context(tempfile.TemporaryDirectory())
            variables = os.environ | {"GPUSCAN_CACHE_DIR": cache, "GPUSCAN_NO_BACKGROUND": waits}
            command = [sys.executable, "-c", CHANGING_SHAPES, str(dim)]
            job = subprocess.Popen(command, env=variables, stdin=PIPE, stdout=PIPE)
            name = f"`cumsum` of {shape} along n" + ", no background builds" * bool(waits)
            jobs[name] = stack.enter_context(job), Path(cache)
        for name, (job, _) in jobs.items():
            found[name] = json.loads(job.stdout.readline())
        for name, (job, cache) in jobs.items():
            found[name]["settled"] = float(job.communicate()[0])
            found[name]["kernels"] = len(list(cache.rglob("scan_*.so")))
    return found


def default_warm() -> dict[str, float]:
    with tempfile.TemporaryDirectory() as cache:
        start, command = time.perf_counter(), [sys.executable, "-m", "gpuscan", "warm"]
        subprocess.check_output(command, env=os.environ | {"GPUSCAN_CACHE_DIR": cache})
        seconds, kernels = time.perf_counter() - start, len(list(Path(cache).rglob("*.so")))
    return {"seconds": seconds, "kernels": kernels, "cores": len(os.sched_getaffinity(0))}
