"""What 500 loaded kernels cost: in host memory, and in the time of torch's own small calls.

Run as a script, it is one of the processes that are measured, and obeys commands on its input.
"""

import contextlib
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import gpuscan
from gpuscan.backends import devices
from gpuscan.calls.request import Operands, Request
from gpuscan.jit import cache, loader
from gpuscan.jit.own.template import specialise
from gpuscan.warmup.ahead import builds_for

KERNELS, ROUNDS, CALLS = 500, 60, 1000
KINDS = {"scans": "Scans", "templates": "Your templates", "static": "With `-lcudart_static`"}
TEMPLATE = """
__global__ void negate(float* x) { x[threadIdx.x] = -x[threadIdx.x]; }
extern "C" void run(float* x, cudaStream_t stream) { negate<<<1, 32, 0, stream>>>(x); } // {{ n }}
"""


class Kernels:
    """They differ only in their text, so one build can be stored under all their names."""

    def __init__(self, kind: str, x: torch.Tensor) -> None:
        self.kind, self.x, self.modules = kind, x, []
        self.backend = devices.backend_for(torch.device("cuda", 0))
        self.options = gpuscan.jit.Options(link_flags=["-lcudart_static"] * (kind == "static"))

    def _operator(self, n: int) -> gpuscan.Operator:
        return gpuscan.Operator(f"a + b + 0 * {n}", 0)

    def _source(self, n: int):
        if self.kind != "scans":
            return specialise(TEMPLATE, self.options, {"n": n})
        request = Request(self._operator(n).text, (1,))
        return builds_for(self.backend, request, Operands((self.x,)))[0][0]

    def store(self) -> int:
        """Returns the bytes of one."""
        target = self.backend.target
        loader.store(self._source(0), target)
        first = cache.paths(self._source(0).entry_name(target), target)[0]
        contents = cache.read(first)
        for n in range(1, KERNELS):
            cache.publish(first.with_name(self._source(n).entry_name(target)), contents)
        return len(contents.library)

    def run(self, n: int) -> None:
        if self.kind == "scans":
            gpuscan.scan(self.x, self._operator(n), 1)
        else:
            self.modules.append(gpuscan.jit.load(TEMPLATE, self.options, n=n))
            self.modules[-1].run(self.x)


def _private_bytes() -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", status)[1])


def _serve(kind: str) -> None:
    x = torch.rand(8, 512, device="cuda")
    kernels = Kernels(kind, x)
    kernels.run(0)
    for command in sys.stdin:
        if command == "load\n":
            before = _private_bytes()
            for n in range(1, KERNELS):
                kernels.run(n)
            torch.cuda.synchronize()
            print((_private_bytes() - before) / (KERNELS - 1), flush=True)
        else:
            start = time.perf_counter()
            for _ in range(CALLS):
                torch.cumsum(x, 1)
            torch.cuda.synchronize()
            print((time.perf_counter() - start) * 1e6 / CALLS, flush=True)


def _ask(process: subprocess.Popen, command: str) -> float:
    print(command, file=process.stdin, flush=True)
    return float(process.stdout.readline())


def _time_in_turns(subject: subprocess.Popen, control: subprocess.Popen) -> tuple[float, float]:
    """The subject's median time, and its median ratio to the control's, which cancels drift."""
    rounds = [(_ask(subject, "time"), _ask(control, "time")) for _ in range(ROUNDS)]
    times, ratios = [own for own, _ in rounds], [own / other for own, other in rounds]
    return statistics.median(times), statistics.median(ratios)


def _measure(kind: str) -> dict:
    """One process goes from 1 kernel to 500, and another stays at 1."""
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        variables = os.environ | {"GPUSCAN_CACHE_DIR": folder, "GPUSCAN_NO_BACKGROUND": "1"}
        command = [sys.executable, __file__, kind]
        library_bytes = int(subprocess.check_output([*command, "store"], env=variables))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        subject, control = (
            stack.enter_context(subprocess.Popen(command, env=variables, **pipes)) for _ in "ab"
        )
        first, first_ratio = _time_in_turns(subject, control)
        megabytes = (_ask(subject, "load") + library_bytes) / 1e6
        last, last_ratio = _time_in_turns(subject, control)
    ratio = last_ratio / first_ratio
    return {"kind": kind, "first": first, "last": last, "ratio": ratio, "megabytes": megabytes}


def measure() -> dict[str, dict]:
    return {name: _measure(kind) for kind, name in KINDS.items()}


if __name__ == "__main__":
    if sys.argv[2:] == ["store"]:
        print(Kernels(sys.argv[1], torch.empty(8, 512, device="meta")).store())
    else:
        _serve(sys.argv[1])
