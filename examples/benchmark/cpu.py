"""CPU calls beside `copy_` and torch, on several numbers of threads."""

import os
import platform
import re
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
import waits
from torch import Tensor

import gpuscan

BYTES = 1 << 28  # of an input, so that no cache holds it
SMALL = 1024  # elements
LAYOUTS = {
    "one long line": ((-1,), 0),
    "long rows": ((-1, 8192), 1),
    "rows of 13": ((-1, 13), 1),
    "wide columns": ((-1, 8192), 0),
    "8 columns": ((-1, 8), 0),
}
_SEGMENT = 100  # elements, on average
_ROUNDS, _PATIENCE_SECONDS = 5, 0.3


class Case(NamedTuple):
    function: str
    layout: str = "long rows"
    target: float | None = None
    dtype: torch.dtype = torch.float32
    option: str = ""

    @property
    def name(self) -> str:
        call = f"{self.function} {str(self.dtype)[6:]}".removesuffix(" float32")
        return ", ".join(filter(None, [call, self.layout, self.option]))

    def arguments(self, elements: int) -> tuple[list[Tensor], int, dict]:
        shape, dim = LAYOUTS[self.layout]
        x = torch.randn(max(elements // abs(shape[-1]), 1), abs(shape[-1])).view(shape)
        inputs = [torch.rand_like(x)] * (self.function == "linear_recurrence") + [x]
        inputs = [input.to(self.dtype) for input in inputs]
        options = {}
        if self.option == "offsets":
            cuts = torch.randint(x.shape[dim], (x.shape[dim] // _SEGMENT + 2,))
            cuts[0], cuts[1] = 0, x.shape[dim]
            options["offsets"] = cuts.sort().values
        elif self.option:
            options[self.option] = torch.rand_like(x) < (0.9 if self.option == "mask" else 0.01)
        return inputs, dim, options


CASES = [
    *(Case("cumsum", layout, 0.7) for layout in LAYOUTS),
    *(
        Case(function, layout, 0.7)
        for function in ("sum", "amax")
        for layout in ("one long line", "long rows", "wide columns")
    ),
    *(Case("cumsum", target=0.6, dtype=dtype) for dtype in (torch.int64, torch.float64)),
    Case("cumprod", target=0.6, dtype=torch.float64),
    *(Case("linear_recurrence", layout, 0.6) for layout in ("long rows", "wide columns")),
    *(Case(function, target=0.35, dtype=torch.bfloat16) for function in ("cumsum", "sum")),
    Case("sum", target=0.35, dtype=torch.float16),
    Case("argmax", target=0.35),
    *(Case(function, target=0.35, option="mask") for function in ("cumsum", "sum")),
    Case("cumsum", "one long line", 0.35, option="resets"),
    *(Case(function, "one long line", 0.35, option="offsets") for function in ("cumsum", "sum")),
    *(Case(function) for function in ("cummax", "logcumsumexp", "logsumexp")),
]


def _seconds(works: dict[str, Callable], calls: int = 1, rounds: int = _ROUNDS) -> dict:
    """Each takes its turn in every round, so that a busy moment slows them all alike."""
    times = {name: [] for name in works}
    for _ in range(rounds):
        for name, work in works.items():
            if name == "torch" and sum(times[name]) > _PATIENCE_SECONDS:
                continue
            start = time.perf_counter()
            for _ in range(calls):
                work()
            times[name].append((time.perf_counter() - start) / calls)
    return {name: statistics.median(samples) for name, samples in times.items()}


def _works(case: Case, elements: int, with_out: bool) -> tuple[dict[str, Callable], int]:
    """Ours and torch's, once they are seen to agree, and the bytes that they move."""
    inputs, dim, options = case.arguments(elements)
    ours, theirs = getattr(gpuscan, case.function), getattr(torch, case.function, None)
    found = ours(*inputs, dim, **options)
    results = (found,) if torch.is_tensor(found) else tuple(found)
    out = {"out": found if torch.is_tensor(found) else results} if with_out else {}
    works = {"gpuscan": lambda: ours(*inputs, dim, **options, **out)}
    if theirs and not options:
        works["torch"] = lambda: theirs(*inputs, dim, **out)
        expected = theirs(inputs[0].double(), dim)
        expected = (expected if torch.is_tensor(expected) else expected[0]).double()
        if (results[0] - expected).norm() > 0.01 * expected.norm():
            raise SystemExit(f"{case.name}: gpuscan is wrong")
    return works, sum(tensor.nbytes for tensor in (*inputs, *options.values(), *results))


def _measure(case: Case, thread_counts: list[int]) -> dict:
    works, moved = _works(case, BYTES // case.dtype.itemsize, with_out=True)
    source, copy = torch.rand(moved // 8), torch.zeros(moved // 8)
    works["copy"] = lambda: copy.copy_(source)
    seconds = {}
    for count in thread_counts:
        torch.set_num_threads(count)
        seconds[str(count)] = _seconds(works)
    torch.set_num_threads(max(thread_counts))
    return {"name": case.name, "target": case.target, "seconds": seconds}


def large_calls(cases: list[Case] = CASES) -> list[dict]:
    cores = len(os.sched_getaffinity(0))
    list(ThreadPoolExecutor(cores).map(lambda case: _works(case, SMALL, True), cases))
    gpuscan.wait_for_builds()
    return [_measure(case, [n for n in (1, 2, 16) if n <= cores]) for case in cases]


def small_calls() -> dict:
    functions = ("cumsum", "cummax", "logcumsumexp", "sum", "amax", "argmax", "logsumexp")
    works = {
        function: _works(Case(function, "one long line"), SMALL, False)[0] for function in functions
    }
    gpuscan.wait_for_builds()
    return {name: _seconds(work, 1000, 25) for name, work in works.items()}


def measure() -> dict:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    machine = [model[1] if model else platform.machine(), torch.backends.cpu.get_cpu_capability()]
    return {
        "machine": ", ".join([*machine, f"torch {torch.__version__}"]),
        "large": large_calls(),
        "small": small_calls(),
        "first_call": waits.first_call_on_the_cpu(),
    }
