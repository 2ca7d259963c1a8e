"""Checks each case, then times it beside a copy of the same bytes and its peers."""

import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import cases
import segmented
import torch
from cases import Case

import gpuscan
from gpuscan.timing import microseconds

# Compiled peers are built side by side; they must tune themselves later, on a quiet GPU.
os.environ |= {"TORCHINDUCTOR_AUTOTUNE_LOCAL_CACHE": "0", "TORCHINDUCTOR_COMPILE_THREADS": "1"}


def cuda_peers(case: Case) -> dict:
    """Their functions, by the peer's name."""
    files = {"CUB": "cub.cu.j2"} if case.cub else {}
    files |= {"two kernels": "two_kernels.cu.j2"} if case.cub in ("sum", "sum64") else {}
    modules = {name: gpuscan.jit.load(Path(__file__).with_name(files[name])) for name in files}
    return {name: getattr(module, case.cub) for name, module in modules.items()}


def compiled(case: Case):
    torch.compiler.reset()
    return torch.compile(case.eager, dynamic=False)


def _compile_peer(name: str) -> None:
    (case,) = [case for case in cases.listed() + segmented.rows() if case.name == name]
    compiled(case)(*case.make())
    torch.cuda.empty_cache()


def _build(case: Case) -> None:
    with torch.autograd.set_multithreading_enabled(False):  # or one thread makes all gradients
        case.ours(*case.make())
    cuda_peers(case)


def build_in_parallel(chosen: list[Case], compile: bool) -> None:
    peers = [case.name for case in chosen if case.compile and compile]
    workers = min(os.cpu_count(), 16)
    with ProcessPoolExecutor(workers // 2 or 1, multiprocessing.get_context("spawn")) as processes:
        pending = processes.map(_compile_peer, peers)
        # Each thread then builds its case's best kernel, where it would use a fallback kernel.
        os.environ["GPUSCAN_NO_BACKGROUND"] = "1"
        list(ThreadPoolExecutor(workers).map(_build, chosen))
        del os.environ["GPUSCAN_NO_BACKGROUND"]
        list(pending)
    torch.cuda.empty_cache()


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to(torch.complex128 if tensor.is_complex() else torch.float64)


def _is_exact(tensor: torch.Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def _check(case: Case, name: str, result: torch.Tensor, inputs: tuple[torch.Tensor, ...]) -> None:
    wide = [input if _is_exact(input) else _widened(input) for input in inputs]
    expected = _widened(case.reference(result, *wide))
    found = _widened(case.checked(result))
    is_same = (found == expected) | (found.isnan() & expected.isnan())
    size = expected.where(expected.isfinite(), 0).norm()
    error = 0 if is_same.all() else ((found - expected).where(~is_same, 0).norm() / size).item()
    if not error <= (
        0 if _is_exact(result) else max(torch.finfo(result.dtype).eps, case.tolerance)
    ):
        raise SystemExit(f"{case.name}: {name} is wrong, with a relative error of {error:.2g}")


def _time(work) -> float:
    work()
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    return 1e6 * seconds if seconds > 0.02 else microseconds(work, 31)


def _time_in_cuda(case: Case, name: str, function, x: torch.Tensor, like: torch.Tensor) -> float:
    y = torch.empty_like(like, dtype=torch.float64 if case.cub == "sum64" else x.dtype)
    room = torch.empty(function(x, 0, x, y, len(x)), dtype=torch.uint8, device="cuda")
    time = _time(lambda: function(room, len(room), x, y, len(x)))
    _check(case, name, y.float(), (x,))
    return time


def measure(case: Case, compile: bool) -> dict:
    torch.manual_seed(0)
    inputs = case.make()
    case.ours(*inputs)
    gpuscan.wait_for_builds()
    results = case.ours(*inputs)
    results = (results,) if isinstance(results, torch.Tensor) else tuple(results)
    _check(case, "gpuscan", results[0], inputs)
    moved = (
        case.moved(inputs) if case.moved else sum(tensor.nbytes for tensor in (*inputs, *results))
    )
    source = torch.rand(moved // 8, device="cuda")
    copy = torch.empty_like(source)

    times = {
        "copy": _time(lambda: copy.copy_(source)),
        "gpuscan": _time(lambda: case.ours(*inputs)),
    }
    if case.eager:
        times["torch"] = _time(lambda: case.eager(*inputs))
    if case.compile and compile:
        peer = compiled(case)
        times["compiled"] = _time(lambda: peer(*inputs))
    for name, function in cuda_peers(case).items():
        times[name] = _time_in_cuda(case, name, function, *inputs, results[0])
    share = times["copy"] / times["gpuscan"]
    targets = {"target": case.target, "most_ratio": case.most_ratio}
    return {"name": case.name, "share": share, "microseconds": times, **targets}
