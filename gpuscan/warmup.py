"""Builds kernels ahead of time, from the same plans that first use would make."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any, NamedTuple

import torch

from . import catalog, operators
from .backends import recorded
from .backends.gpus import Gpu, gpu_at
from .backends.plans import make_plan
from .call import Operands, Request, Results
from .jit import loader, record
from .jit.source import Source, Target, safe_name

Kernel = tuple[Source, Target]
Progress = Callable[[int, int], None]

_MAIN_OPS = ("cumsum", "sum", "masked_sum")
_MAIN_DTYPES = ("float32", "float64", "float16", "bfloat16", "int32", "int64")
_OTHER_DTYPES = ("float32", "bfloat16")


class Warmed(NamedTuple):
    built: int
    cached: int  # were there already


def warm(
    ops: str | Sequence[str] | None = None,
    dtypes: str | torch.dtype | Sequence[str | torch.dtype] | None = None,
    *,
    arch: str | Sequence[str] | None = None,
    from_file: str | os.PathLike[str] | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Warmed:
    """Fills the cache, with no need for a GPU.

    Builds `ops` for 1-D tensors of `dtypes`, or what a job listed in `from_file` under
    GPUSCAN_RECORD. `arch` names targets such as "sm_90" or "cpu"; the default is this machine's
    GPUs, or its CPU. `progress` is called with the number of kernels done and their total.
    """
    chosen = [gpu_named(each) for each in _listed(arch)]
    kernels = list(_from_file(Path(from_file), chosen)) if from_file is not None else []
    if from_file is None or ops or dtypes:
        for gpu in chosen or visible_gpus() or [None]:
            kernels += _from_catalog(_listed(ops), _listed(dtypes), gpu)
    return build_all(kernels, jobs, progress)


def build_all(kernels: Iterable[Kernel], jobs: int | None, progress: Progress | None) -> Warmed:
    if jobs is not None and jobs < 1:
        raise ValueError(f"jobs must be at least 1, not {jobs}")
    distinct = {(source.entry_name(target), target): (source, target) for source, target in kernels}
    pool = ThreadPoolExecutor(jobs or len(os.sched_getaffinity(0)))
    built = 0
    try:
        futures = [pool.submit(loader.store, *kernel) for kernel in distinct.values()]
        for done, future in enumerate(as_completed(futures), start=1):
            built += future.result()
            if progress:
                progress(done, len(futures))
    finally:
        pool.shutdown(cancel_futures=True)
    return Warmed(built, len(distinct) - built)


def gpu_named(arch: str) -> Gpu | None:
    """A card of that architecture, or None for "cpu"."""
    if arch == "cpu":
        return None
    match = re.fullmatch(r"(?:sm_?)?(\d{1,2})\.?(\d)", str(arch))
    if not match or int(match[1] + match[2]) < 75:
        raise ValueError(f"unknown architecture {arch!r}; write cpu, or sm_75 or later, like sm_90")
    return Gpu(int(match[1] + match[2]))


def visible_gpus() -> list[Gpu | None]:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return list(dict.fromkeys(gpu_at(index) for index in range(count)))


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, (list, tuple)) else [] if value is None else [value]


def _from_catalog(ops: list[str], dtypes: list[Any], gpu: Gpu | None) -> Iterator[Kernel]:
    for op in ops or catalog.NAMES:
        defaults = _MAIN_DTYPES if op in _MAIN_OPS else _OTHER_DTYPES
        shapes: list[tuple[int, ...]] = [(length,) for length in catalog.LENGTHS]
        shapes += [catalog.EXAMPLE_MASK.shape] * (op == "masked_sum")
        for dtype in map(catalog.dtype_named, dtypes or defaults):
            for shape in shapes:
                request, operands = catalog.call(op, dtype, shape)
                refuses = operators.formula(request.operator).integers == "refuse"
                if ops or dtype.is_floating_point or not refuses:
                    yield kernel_of(request, operands, (), gpu)


def kernel_of(request: Request, operands: Operands, outputs: Results, gpu: Gpu | None) -> Kernel:
    plan = make_plan(request, operands, outputs, gpu)
    return plan.source(), plan.target


def _from_record(line: dict[str, Any], chosen: list[Gpu | None]) -> Iterator[Kernel]:
    ran_on = Target(**line["target"])
    gpus: list[Gpu | None] = [None]
    if ran_on.arch is not None:
        archs = [gpu.arch for gpu in chosen if gpu] or [int(ran_on.arch)]
        gpus = [Gpu(arch, ran_on.gpu_name if arch == ran_on.arch else None) for arch in archs]
    present = [] if chosen else [gpu.target for gpu in visible_gpus() if gpu]
    for gpu in gpus:
        if "source" in line:
            source = Source(**line["source"])
            if any(name != ".".join(map(safe_name, name.split("."))) for name in source.headers):
                raise ValueError("a header's name is not one that gpuscan writes")
        else:
            source = kernel_of(*recorded.decode(line), gpu)[0]
        target = gpu.target if gpu else Target()
        yield source, target if target in present else Target(target.arch)


def _from_file(path: Path, chosen: list[Gpu | None]) -> Iterator[Kernel]:
    for place, line in record.read(path):
        try:
            yield from _from_record(line, chosen)
        except (
            AttributeError,
            LookupError,
            RuntimeError,
            SyntaxError,
            TypeError,
            ValueError,
        ) as error:
            raise ValueError(
                f"{place} does not describe a kernel ({error!r}); delete it, or record again"
            ) from None
