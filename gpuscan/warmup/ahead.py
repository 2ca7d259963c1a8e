"""Builds kernels ahead of time, from the same plans that first use would make."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .. import operators
from ..backends import pool, serialise
from ..backends.cpu import runtime
from ..backends.cuda.cards import Card, card_at
from ..backends.stages import routes
from ..calls.problem import describe
from ..calls.request import Operands, Request, Results
from ..jit import loader, warm_list
from ..jit.own import function, template
from ..jit.source import Source, Target, parse_arch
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
    return build_all(builds_to_warm(ops, dtypes, arch, from_file), jobs, progress)


def builds_to_warm(ops: Any, dtypes: Any, arch: Any, from_file: Any) -> list[Build]:
    chosen = [card_named(each) for each in _listed(arch)]
    kernels = list(_from_file(Path(from_file), chosen)) if from_file is not None else []
    if from_file is None or ops or dtypes:
        for card in chosen or visible_cards() or [None]:
            kernels += _from_catalog(_listed(ops), _listed(dtypes), card)
    kernels += [(each, Target()) for each in (extension.library.source, runtime.source())]
    return kernels + helpers_of(kernels)


def helpers_of(kernels: list[Build]) -> list[Build]:
    """What users' templates are called through."""
    is_needed = any(isinstance(source, template.Template) for source, _ in kernels)
    return [(function.extension.source, Target())] * is_needed


def build_all(kernels: Iterable[Build], jobs: int | None, progress: Progress | None) -> Warmed:
    distinct = {(source.entry_name(target), target): (source, target) for source, target in kernels}
    built = in_parallel(lambda each: loader.store(*each), list(distinct.values()), jobs, progress)
    return Warmed(sum(built), len(built) - sum(built))


def card_named(arch: str) -> Card | None:
    """A card of that architecture, or None for "cpu"."""
    return None if arch == "cpu" else Card(parse_arch(arch)[0])


def visible_cards() -> list[Card | None]:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return list(dict.fromkeys(card_at(index) for index in range(count)))


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, (list, tuple)) else [] if value is None else [value]


def _from_catalog(ops: list[str], dtypes: list[Any], card: Card | None) -> Iterator[Build]:
    for op in ops or catalog.NAMES:
        defaults = _MAIN_DTYPES if op in _MAIN_OPS else _OTHER_DTYPES
        shapes = [((length,), 0) for length in catalog.LENGTHS] + _BATCHES
        shapes += [(catalog.EXAMPLE_MASK.shape, 0)] * (op == "masked_sum")
        for name, (shape, dim) in itertools.product(dtypes or defaults, shapes):
            dtype = catalog.dtype_named(name)
            if not (ops or _takes(op, dtype)):
                continue
            # Unless they are asked for, the rarer calls leave some shapes to stand-ins.
            left = [_HUGE, _ROWS] * (not ops and op not in _MAIN_OPS)
            left += [_HUGE, *_BATCHES] * (not dtypes and name not in _OTHER_DTYPES)
            left += shapes * (not ops and op in catalog.STATISTICS)
            for request, operands in catalog.calls(op, dtype, shape, dim):
                builds = builds_for(request, operands, (), card, not request.static_mask)
                yield from builds[-1:] if (shape, dim) in left else builds


def _takes(op: str, dtype: torch.dtype) -> bool:
    if op in catalog.STATISTICS or dtype.is_floating_point:
        return dtype.is_floating_point
    traits = operators.traits_of(catalog.call(op, dtype, (1,))[0].operator)
    return traits.takes_complex if dtype.is_complex else traits.integers != "refuse"


def builds_for(
    request: Request,
    operands: Operands,
    outputs: Results,
    card: Card | None,
    any_sizes: bool = False,
) -> list[Build]:
    """The best kernels for a call, and if asked the general one after them."""
    ways = routes(describe(request, operands), operands, outputs, card)
    kernels = [stage.kernel for stage in ways[0].stages]
    if any_sizes and (general := pool.general_for(ways, card)):
        kernels.append(general)
    return [(each.source(), each.target) for each in kernels]


def _from_record(line: dict[str, Any], chosen: list[Card | None]) -> Iterator[Build]:
    ran_on, own = Target(**line["target"]), None
    if record := line.get("template") or migration.template_in(line):
        own = template.from_record(record, ran_on.arch is not None)
    cards: list[Card | None] = [None]
    if ran_on.arch is not None:
        archs = [card.arch for card in chosen if card and not (own and own.options.arch)]
        archs = archs or [int(ran_on.arch)]
        cards = [Card(arch, ran_on.gpu_name if arch == ran_on.arch else None) for arch in archs]
    present = [] if chosen else [card.target for card in visible_cards() if card]
    for card in cards:
        sources: list[Source] = [own] if own else []
        calls = [] if own else [serialise.decode(line)]
        if calls:
            calls += migration.calls_since(line["version"], calls[0])
        sources += [each for call in calls for each, _ in builds_for(*call, card, any_sizes=True)]
        target = card.target if card else Target()
        yield from (
            (each, target if target in present else Target(target.arch)) for each in sources
        )


def _from_file(path: Path, chosen: list[Card | None]) -> Iterator[Build]:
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
