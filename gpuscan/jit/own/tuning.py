"""`tune`: the quickest of a template's candidate parameters, remembered for each GPU."""

from __future__ import annotations

import itertools
import math
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ...progress import in_parallel, progress_bar
from .. import cache, loader, results
from ..errors import BuildError, CacheMiss, KernelError
from ..source import Target, digest_of, safe_name
from .module import Module, module_of
from .options import Options
from .template import Template, specialise

VERSION = 1
MAX_CANDIDATES = 1024


class Tuned(NamedTuple):
    module: Module
    parameters: dict[str, Any]  # the winning candidates
    microseconds: float


def tune(
    template: str | os.PathLike[str],
    candidates: Mapping[str, Sequence[Any]],
    run: Callable[[Module], object],
    *,
    parameters: Mapping[str, Any] | None = None,
    options: Options | None = None,
    key: str = "",
    jobs: int | None = None,
    again: bool = False,
) -> Tuned:
    """Loads a template with the combination of `candidates` for which `run(module)` is quickest.

    `parameters` are the template's other, fixed ones. The candidates are built `jobs` at a time,
    and any that fails to build or to launch is left out, with a warning. The winner is stored for
    this GPU, and later calls load it at once, unless `again` is set. `key` tells workloads apart.

    >>> text = '''#include <unistd.h>
    ... extern "C" void rest() { usleep({{ length }}); }'''
    >>> tuned = gpuscan.jit.tune(text, {"length": [20000, 0]}, lambda module: module.rest())
    >>> tuned.parameters
    {'length': 0}
    """
    choices = _combinations(candidates, parameters or {})
    if not (callable(run) and isinstance(key, str)):
        raise TypeError("run must be a function that takes a module, and key a string")
    templates = [
        specialise(template, options, {**(parameters or {}), **choice}) for choice in choices
    ]
    identities, target = [template.identity for template in templates], templates[0].target()
    digest = digest_of(sorted(set(identities)), key)[:32]
    name = f"{safe_name(templates[0].name)}-{digest}.{results.SUFFIX}"

    def winner_in(contents: dict[str, Any]) -> tuple[int, float]:
        return identities.index(contents["winner"]), float(contents["microseconds"])

    stored = [] if again else results.read(name, target, VERSION, winner_in, "tune again")
    if stored:
        best, time = stored[-1]
    else:
        times = _measure(templates, choices, run, jobs)
        best, time = min(times.items(), key=lambda pair: pair[1])
        if loader.may_build():  # otherwise only some may have been tried
            shown = {"key": key, "parameters": repr(choices[best]), "microseconds": time}
            _store(name, target, {"winner": identities[best], **shown})
    return Tuned(module_of(templates[best]), choices[best], time)


def _combinations(candidates: Any, fixed: Mapping[str, Any]) -> list[dict[str, Any]]:
    example = 'as in {"block_size": [128, 256]}'
    if not isinstance(candidates, Mapping):
        raise TypeError(f"candidates must give each parameter a list of values, {example}")
    for name, values in candidates.items():
        if isinstance(values, str) or not isinstance(values, Sequence) or not values:
            raise ValueError(f"the candidates for {name} must be a list of values, {example}")
        if name in fixed:
            raise ValueError(f"{name} is in both candidates and parameters; leave one out")
    if (count := math.prod(map(len, candidates.values()))) > MAX_CANDIDATES:
        raise ValueError(f"{count} combinations are over the limit of {MAX_CANDIDATES}; try fewer")
    return [
        dict(zip(candidates, combination))
        for combination in itertools.product(*candidates.values())
    ]


def _measure(
    templates: list[Template],
    choices: list[dict[str, Any]],
    run: Callable[[Module], object],
    jobs: int | None,
) -> dict[int, float]:
    from ... import timing
    from .. import background
    from .function import extension

    # Threads do not inherit the current GPU.
    builds = [(template, template.target()) for template in templates]

    def built(build: tuple[Template, Target]) -> Exception | None:
        try:
            loader.load_library(*build, quietly=True)
        except (BuildError, CacheMiss) as error:
            return error
        return None

    loader.logger.info("gpuscan: tuning %s, with %d candidates", templates[0].name, len(builds))
    with progress_bar() as progress:
        errors = in_parallel(built, builds, jobs, progress)
    extension.load()
    background.wait()  # compilers would disturb the timing
    times = {}
    for place, template in enumerate(templates):
        if errors[place] is None:
            clock = timing.microseconds if template.is_cuda else timing.host_microseconds
            module = module_of(template)
            try:
                times[place] = clock(lambda module=module: run(module))  # type: ignore[misc]
            except KernelError as error:
                errors[place] = error
                if template.is_cuda:
                    torch.cuda.synchronize()  # raises if the GPU is past recovery
    failures = [(choice, error) for choice, error in zip(choices, errors) if error]
    if not times:
        raise failures[0][1]
    for choice, failure in failures:
        if not isinstance(failure, CacheMiss):
            warnings.warn(f"tuning leaves out {choice}: {failure}", RuntimeWarning, stacklevel=3)
    return times


def _store(name: str, target: Target, contents: dict[str, Any]) -> None:
    try:
        results.write(name, target, VERSION, contents)
    except OSError as error:
        warnings.warn(f"gpuscan {cache.cannot_store(error)}", RuntimeWarning, stacklevel=3)
