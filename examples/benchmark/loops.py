"""A spiking neuron as a `Loop`, beside a copy, the Python loop and, given JAX, `lax.scan`."""

import ctypes
import functools
import importlib.util
import inspect
import itertools
import os
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
import waits
from torch import Tensor

import gpuscan
from gpuscan.timing import microseconds

SHARE_WITH_AN_OPTION = 0.8  # of the plain case's
_CHECKED_LINES, _SEGMENT = 8, 100
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # as in glibc's malloc.h


def step(v, x):
    v = 0.9 * v + x
    spike = gpuscan.with_gradient_of(v >= 1, torch.sigmoid(4 * (v - 1)))
    return v - spike, spike


NEURON = gpuscan.Loop(step, 0.0)


def python_loop(x: Tensor, dim: int, mask=None, resets=None) -> Tensor:
    v, spikes = torch.zeros_like(x.select(dim, 0)), []
    for t, current in enumerate(x.unbind(dim)):
        v = v if resets is None else v.masked_fill(resets.select(dim, t), 0)
        after, spike = step(v, current)
        if mask is not None:
            after, spike = after.where(mask.select(dim, t), v), spike * mask.select(dim, t)
        v = after
        spikes.append(spike)
    return torch.stack(spikes, dim)


class Case(NamedTuple):
    lines: int
    steps: int
    dim: int
    option: str = ""
    target: float | None = None  # share of copy speed
    most_nanoseconds: float | None = None  # a step

    @property
    def name(self) -> str:
        plain = f"{self.lines:,} lines of {self.steps:,}; time {'last' if self.dim else 'first'}"
        return f"{plain}, {self.option}" if self.option else plain

    def arguments(self, device: str) -> tuple[Tensor, dict]:
        shape = [size + (self.option == "odd sizes") for size in (self.steps, self.lines)]
        x = torch.rand(shape[:: -1 if self.dim else 1], device=device) / 2
        options = {}
        if self.option in ("mask", "resets"):
            options[self.option] = torch.rand_like(x) < (0.9 if self.option == "mask" else 0.01)
        if self.option == "offsets":
            cuts = torch.randint(self.steps, (self.steps // _SEGMENT + 1,), device=device)
            cuts[0], cuts[1] = 0, self.steps
            options["offsets"] = cuts.sort().values
        return x.bfloat16() if self.option == "bfloat16" else x, options

    def work(self, x: Tensor, options: dict):
        """The call, and the least bytes that it moves."""
        if self.option != "and backward":
            flags = sum(tensor.nbytes for tensor in options.values())
            return lambda: gpuscan.scan(x, NEURON, self.dim, **options), 2 * x.nbytes + flags
        leaf, grad = x.detach().requires_grad_(), torch.ones_like(x)
        return lambda: torch.autograd.grad(gpuscan.scan(leaf, NEURON, self.dim), leaf, grad)[
            0
        ], 5 * x.nbytes

    def check(self, found: Tensor, x: Tensor, options: dict) -> None:
        """Its last lines against the Python loop: bit for bit, unless it is a gradient."""

        def last_lines(tensor: Tensor) -> Tensor:
            return tensor.movedim(self.dim, 0)[:, -_CHECKED_LINES:].cpu()

        x = last_lines(x).float().requires_grad_(self.option == "and backward")
        flags = {name: last_lines(flags) for name, flags in options.items() if name != "offsets"}
        if "offsets" in options:
            starts = torch.isin(torch.arange(self.steps), options["offsets"].cpu())
            flags["resets"] = starts[:, None].expand(x.shape)
        expected, tolerance = python_loop(x, 0, **flags), 0.0
        if x.requires_grad:
            expected, tolerance = torch.autograd.grad(expected.sum(), x)[0], 1e-4
        if not (last_lines(found).float() - expected).abs().max() <= tolerance:
            raise SystemExit(f"{self.name}: gpuscan is wrong")


OPTIONS = ("bfloat16", "odd sizes", "mask", "resets", "offsets")
ON_A_GPU = [
    case
    for dim in (0, 1)
    for case in (
        Case(65536, 1024, dim, target=0.88),
        Case(65536, 1024, dim, "and backward", target=0.70),
        *(Case(65536, 1024, dim, option) for option in OPTIONS),
        Case(16384, 4096, dim, target=0.75),
        *(Case(16384, 4096, dim, option) for option in OPTIONS),
        Case(128, 65536, dim, most_nanoseconds=30),
    )
]
ON_THE_CPU = [
    *(Case(65536, 1024, dim, target=0.5) for dim in (0, 1)),
    Case(1, 2**16, 1, most_nanoseconds=5),
]


def _lax_scan_microseconds(case: Case) -> float:
    """Wall time, with 16 steps unrolled. It scans dim 0, so time last takes two transposes."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    def jax_step(v, x):
        v = 0.9 * v + x
        spike = (v >= 1).astype(x.dtype)
        return v - spike, spike

    @jax.jit
    def run(x):
        x = x.swapaxes(0, case.dim)
        return jax.lax.scan(jax_step, jax.numpy.zeros(case.lines), x, unroll=16)[1].swapaxes(
            0, case.dim
        )

    shape = (case.steps, case.lines)[:: -1 if case.dim else 1]
    x = jax.random.uniform(jax.random.key(0), shape) / 2
    return 1e6 * statistics.median(
        timeit.repeat(lambda: run(x).block_until_ready(), number=1, repeat=6)[1:]
    )


def _python_loop_microseconds(x: Tensor, dim: int) -> float:
    """Wall time of one run, without the surrogate, which a forward pass does not need."""
    torch.cuda.synchronize()
    start, v, spikes = time.perf_counter(), 0.0, []
    for current in x.unbind(dim):
        v = 0.9 * v + current
        spikes.append((v >= 1).float())
        v = v - spikes[-1]
    torch.stack(spikes, dim)
    torch.cuda.synchronize()
    return 1e6 * (time.perf_counter() - start)


def _settled(case: Case, device: str):
    """The input, the call on its best kernel, and a copy of as many bytes."""
    x, options = case.arguments(device)
    work, moved = case.work(x, options)
    work()
    gpuscan.wait_for_builds()
    case.check(work(), x, options)
    return x, work, torch.rand(moved // 8, device=device)


def _row(case: Case, times: dict[str, float]) -> dict:
    return {
        "name": case.name,
        "share": times["copy"] / times["gpuscan"],
        "target": case.target,
        "nanoseconds": 1000 * times["gpuscan"] / case.steps,
        "most_nanoseconds": case.most_nanoseconds,
        "microseconds": times,
    }


def run_in_parallel(works: Iterable[Callable]) -> None:
    """Once each, to build their best kernels."""

    def run(work: Callable) -> None:
        with torch.autograd.set_multithreading_enabled(False):
            work()

    os.environ["GPUSCAN_NO_BACKGROUND"] = "1"
    list(ThreadPoolExecutor(min(os.cpu_count(), 16)).map(run, works))
    del os.environ["GPUSCAN_NO_BACKGROUND"]


def measure_gpu() -> list[dict]:
    run_in_parallel(case.work(*case.arguments("cuda"))[0] for case in ON_A_GPU)
    rows = {}
    for case in ON_A_GPU:
        x, work, source = _settled(case, "cuda")
        copy = torch.empty_like(source)
        times = {
            "copy": microseconds(functools.partial(copy.copy_, source), 31),
            "gpuscan": microseconds(work, 31),
        }
        if not case.option:
            times["Python loop"] = _python_loop_microseconds(x, case.dim)
            if importlib.util.find_spec("jax"):
                times["lax.scan"] = _lax_scan_microseconds(case)
        rows[case[:4]] = row = _row(case, times)
        if case.option in OPTIONS:
            row["target"] = SHARE_WITH_AN_OPTION * rows[(*case[:3], "")]["share"]
    return list(rows.values())


def measure_cpu() -> list[dict]:
    """`scan` has no out=, so malloc is told to keep freed memory, or page faults would be timed."""
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_MAX, 0), mallopt(_M_TRIM_THRESHOLD, -1)
    rows, most = [], len(os.sched_getaffinity(0))
    for case, threads in itertools.product(ON_THE_CPU, (1, 2, 16)):
        if threads <= (most if case.lines > 1 else 1):
            torch.set_num_threads(threads)
            _, work, source = _settled(case, "cpu")
            rounds = [[timeit.timeit(f, number=1) for f in (source.clone, work)] for _ in range(5)]
            times = dict(
                zip(("copy", "gpuscan"), [1e6 * statistics.median(t) for t in zip(*rounds)])
            )
            rows.append(_row(case, times) | {"name": f"{case.name}; threads: {threads}"})
    torch.set_num_threads(most)
    return rows


def first_calls() -> dict[str, float]:
    """Seconds on an empty cache, from importing gpuscan."""
    forward = f"import gpuscan\n{inspect.getsource(step)}\nneuron = gpuscan.Loop(step, 0.0)\n"
    calls = {
        "forward": "gpuscan.scan(x.view(1024, -1), neuron, 0)",
        "forward and backward": "gpuscan.scan(x.view(1024, -1).requires_grad_(), neuron, 0)"
        ".backward(y.view(1024, -1))",
    }
    found = {}
    for name, call in calls.items():
        with tempfile.TemporaryDirectory() as cache:
            found[name] = waits.first_call(forward + call, cache)
    return found
