"""Builds kernels ahead of time, from the same plans that first use would make."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .. import operators
from ..backends import devices, records
from ..backends.backend import Backend
from ..backends.cpu import runtime
from ..calls.request import Operands, Request, Results
from ..jit import loader, warm_list
from ..jit.own import function, template
from ..jit.source import Source, Target
from ..native import extension
from ..progress import Progress, in_parallel
from . import catalog, migration

Build = tuple[Source, Target]

_MAIN_OPS = ("cumsum", "sum", "masked_sum")
_MAIN_DTYPES = ("float32", "float64", "float16", "bfloat16", "int32", "int64")
_OTHER_DTYPES = ("float32", "bfloat16")
# Shapes with their dims. Other sizes run on these kernels, or on the general ones.
_ROWS, _HUGE = ((2**12, 2**15), 1), ((catalog.LENGTHS[-1],), 0)
_BATCHES = [_ROWS, ((16, 4096, 1024), 1)]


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

    Builds `ops` for `dtypes`, along the last or a middle dim, or the calls that a job listed in
    `from_file` under GPUSCAN_RECORD. Either way, they then run at any sizes without a build.
    `arch` names targets such as "sm_90" or "cpu"; the default is this machine's GPUs, or its CPU.
    `jobs` builds run at once, and `progress` is called with the number done and their total.

    >>> first = gpuscan.warm("cumsum", "float32", arch="cpu")
    >>> gpuscan.warm("cumsum", "float32", arch="cpu").built
    0
    """
    return build_all(builds_to_warm(ops, dtypes, arch=arch, from_file=from_file), jobs, progress)


def builds_to_warm(ops: Any, dtypes: Any, *, arch: Any, from_file: Any) -> list[Build]:
    chosen = [devices.named(name) for name in _listed(arch)]
    builds = list(_from_file(Path(from_file), chosen)) if from_file is not None else []
    if from_file is None or ops or dtypes:
        for backend in chosen or devices.visible_gpus() or [devices.named("cpu")]:
            builds += _from_catalog(_listed(ops), _listed(dtypes), backend)
    builds += [(source, Target()) for source in (extension.library.source, runtime.source())]
    return builds + helpers_of(builds)


def helpers_of(builds: list[Build]) -> list[Build]:
    """The library that users' templates are called through, if there are any."""
    is_needed = any(isinstance(source, template.Template) for source, _ in builds)
    return [(function.extension.source, Target())] * is_needed


def build_all(builds: Iterable[Build], jobs: int | None, progress: Progress | None) -> Warmed:
    distinct = {(source.entry_name(target), target): (source, target) for source, target in builds}
    built = in_parallel(lambda build: loader.store(*build), list(distinct.values()), jobs, progress)
    return Warmed(sum(built), len(built) - sum(built))


def builds_for(
    backend: Backend,
    request: Request,
    operands: Operands,
    *,
    outputs: Results = (),
    any_sizes: bool = False,
    only_general: bool = False,
) -> list[Build]:
    """A call's best kernels. With `any_sizes` the general ones follow, or take their place."""
    best = backend.plan(request, operands, outputs)
    plans = backend.chained_plans(best, operands, outputs) or [best]
    kernels = [plan.kernel for plan in plans]
    if any_sizes:
        own = backend.general_kernel(best)
        general = [own] if own else list(filter(None, map(backend.general_kernel, plans)))
        kernels = general if only_general and general else kernels + general
    return [(kernel.source(), backend.target) for kernel in kernels]


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, (list, tuple)) else [] if value is None else [value]


def _from_catalog(ops: list[str], dtypes: list[Any], backend: Backend) -> Iterator[Build]:
    for op in ops or catalog.NAMES:
        defaults = _MAIN_DTYPES if op in _MAIN_OPS else _OTHER_DTYPES
        shapes = [((length,), 0) for length in catalog.LENGTHS] + _BATCHES
        shapes += [(catalog.EXAMPLE_MASK.shape, 0)] * (op == "masked_sum")
        for name, (shape, dim) in itertools.product(dtypes or defaults, shapes):
            dtype = catalog.dtype_named(name)
            if not (ops or _takes(op, dtype)):
                continue
            # Unless they are asked for, rarer calls get only the general kernel for some shapes.
            only_general = [_HUGE, _ROWS] * (not ops and op not in _MAIN_OPS)
            only_general += [_HUGE, *_BATCHES] * (not dtypes and name not in _OTHER_DTYPES)
            only_general += shapes * (not ops and op in catalog.STATISTICS)
            for request, operands in catalog.calls(op, dtype, shape, dim):
                yield from builds_for(
                    backend,
                    request,
                    operands,
                    any_sizes=not request.static_mask,
                    only_general=(shape, dim) in only_general,
                )


def _takes(op: str, dtype: torch.dtype) -> bool:
    if op in catalog.STATISTICS or dtype.is_floating_point:
        return dtype.is_floating_point
    traits = operators.traits_of(catalog.call(op, dtype, (1,))[0].operator)
    return traits.takes_complex if dtype.is_complex else traits.integers != "refuse"


def _backends_for(ran_on: Backend, chosen: list[Backend]) -> list[Backend]:
    """A GPU's call is built for the chosen GPUs, if there are any. Its own card is known better."""
    arch = ran_on.target.arch
    gpus = [backend for backend in chosen if arch and backend.target.arch]
    return [ran_on if gpu.target.arch == arch else gpu for gpu in gpus] or [ran_on]


def _from_record(line: dict[str, Any], chosen: list[Backend]) -> Iterator[Build]:
    ran_on, own, calls = devices.from_record(line), None, []
    if record := line.get("template") or migration.template_in(line):
        own = template.from_record(record, is_cuda=ran_on.target.arch is not None)
    else:
        calls = migration.calls_for(line["version"], records.decode(line))
    present = [] if chosen else [gpu.target for gpu in devices.visible_gpus()]
    for backend in [ran_on] if own and own.options.arch else _backends_for(ran_on, chosen):
        # Entries for a GPU that is not here go in its architecture's folder.
        target = backend.target if backend.target in present else Target(backend.target.arch)
        if own:
            yield own, target
        for request, operands, outputs in calls:
            for source, _ in builds_for(
                backend, request, operands, outputs=outputs, any_sizes=True
            ):
                yield source, target


def _from_file(path: Path, chosen: list[Backend]) -> Iterator[Build]:
    for place, line in warm_list.read(path):
        try:
            yield from _from_record(line, chosen)
        except (
            ArithmeticError,
            AttributeError,
            LookupError,
            RuntimeError,
            TypeError,
            ValueError,
        ) as error:
            raise ValueError(
                f"{place} does not describe a kernel ({error!r:.300}); delete it, or record again"
            ) from None
