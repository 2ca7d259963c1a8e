"""Which kernel a call runs on now, and which kernels are worth building.

Bits do not depend on the variant, so any loaded kernel for the same work can serve as a fallback if
its assumptions hold. A call waits for a build only if there is none. The first time it builds the
best kernel, and the second time the general one, which takes any sizes. Better kernels are built
in the background.
"""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from ..caches import CACHES
from ..jit import background, cache, loader
from .backend import Backend, Kernel, Plan
from .render import digest_of_work
from .view import Access
from .work import Variant, Work

# Estimates are not exact, so a fallback is taken to lose at least this share of the best time.
_MIN_LOST_SHARE = 0.02
_TOLERATED_MICROSECONDS = 1.0  # a fallback that loses no more than this is kept for good
# The microseconds that a call must have lost for want of a kernel before that kernel is built, by
# how many kernels the call has already built. So a job with changing shapes stops at five, unless a
# sixth would repay its build.
_BUILD_THRESHOLDS = (0, 0, 0, 100, 1000, 1_000_000)
# The native path returns to Python whenever it has lost this many microseconds on a fallback.
_MICROSECONDS_BETWEEN_CHECKS = 1000


@dataclasses.dataclass
class BuildHistory:
    """Of one call, whatever its sizes."""

    has_run: bool = False
    built: set[Kernel] = dataclasses.field(default_factory=set)  # or being built
    lost_microseconds: dict[Kernel, float] = dataclasses.field(default_factory=dict)
    latest_wanted: dict[Work, Kernel] = dataclasses.field(default_factory=dict)

    def build_now(self, kernel: Kernel) -> None:
        kernel.load()
        _loaded(kernel.work, kernel.backend).add(kernel)
        self.built.add(kernel)

    def build_later(self, kernel: Kernel) -> None:
        self.built.add(kernel)
        background.submit(kernel.source(), kernel.backend.target)


class Fallback:
    """The account of a call that runs on a slower kernel while it wants others."""

    def __init__(self, wanted: Sequence[Kernel], loss: float, history: BuildHistory) -> None:
        self.wanted, self.history = wanted, history
        self.loss = loss  # microseconds a call
        # The native path counts its calls here, and declines once there are `max_native_calls`.
        self.native_calls = ctypes.c_int64()
        self.max_native_calls = math.ceil(_MICROSECONDS_BETWEEN_CHECKS / loss)

    def record_lost_time(self) -> bool:
        """Counts this call and the native path's. Returns whether the wanted kernels are ready."""
        calls, self.native_calls.value = 1 + self.native_calls.value, 0
        history, lost = self.history, self.history.lost_microseconds
        for kernel in self.wanted:
            history.latest_wanted[kernel.work] = kernel
            lost[kernel] = lost.get(kernel, 0) + calls * self.loss
            threshold = _BUILD_THRESHOLDS[min(len(history.built), len(_BUILD_THRESHOLDS) - 1)]
            if kernel in history.built or lost[kernel] > threshold:
                history.build_later(kernel)
        return all(kernel in history.built and _is_ready(kernel) for kernel in self.wanted)


class Selection(NamedTuple):
    plan: Plan | None  # with a loaded kernel; None if the call's chain should run
    fallback: Fallback | None = None


def _loaded(work: Work, backend: Backend) -> set[Kernel]:
    return CACHES.kernels.setdefault((work, backend), set())


def _is_ready(kernel: Kernel) -> bool:
    """Loads it, if that needs no build."""
    loaded = _loaded(kernel.work, kernel.backend)
    if kernel not in loaded and kernel.try_load() is not None:
        loaded.add(kernel)
    return kernel in loaded


def kernels_on_disk(work: Work, backend: Backend) -> Iterator[Kernel]:
    """Those whose metadata claims this work. A false claim gives a kernel that does not load."""
    digest = digest_of_work(work)
    for metadata in cache.metadata_of_entries(work.name, backend.target):
        with contextlib.suppress(LookupError, TypeError, ValueError):  # another release wrote it
            if metadata["work"] == digest:
                stored = Variant(*metadata["variant"])
                variant = stored._replace(
                    accesses=tuple([Access(*access) for access in stored.accesses]),
                    settings=backend.parse_settings(stored.settings),
                )
                yield Kernel(work, variant, backend)


def _quickest(best: Plan, history: BuildHistory) -> Plan | None:
    """The call on the quickest kernel that needs no build."""
    work, _, backend = best.kernel
    if (work, backend) not in CACHES.searched:
        for kernel in kernels_on_disk(work, backend):
            _is_ready(kernel)
        CACHES.searched.add((work, backend))
    for kernel in list(history.built):  # a background build may have ended
        _is_ready(kernel)
    plans = [backend.adapt(best, kernel) for kernel in list(_loaded(work, backend))]
    return min(filter(None, plans), key=backend.estimate, default=None)


def _history_key(plan: Plan) -> Hashable:
    return plan.kernel.work, plan.kernel.backend, plan.problem.request, len(plan.problem.shape)


def _without_waiting_again(best: Plan, history: BuildHistory) -> Plan | None:
    """On a fallback. A call that has waited before builds the general kernel, to wait no more."""
    plan = _quickest(best, history)
    may_wait = plan is None and history.has_run and loader.may_build()
    if may_wait and (general := best.kernel.backend.general_kernel(best)):
        history.build_now(general)
        return _quickest(best, history)
    return plan


def select(best: Plan, chained: Sequence[Plan] = ()) -> Selection:
    """`best` is the call's own plan, and `chained` has those of its chain, which is preferred."""
    history = CACHES.histories.setdefault(_history_key(best), BuildHistory())
    for plan in chained:  # so that the limit on kernels holds for the call as a whole
        CACHES.histories.setdefault(_history_key(plan), history)
    preferred, backend = chained or [best], best.kernel.backend
    wanted = [plan.kernel for plan in preferred if not _is_ready(plan.kernel)]

    if wanted and (background.is_enabled() or not loader.may_build()):
        if chained and all(_quickest(plan, history) for plan in chained):
            wanted = []  # each of the chain's calls will select its own fallback
        elif slower := _without_waiting_again(best, history):
            history.has_run = True
            ideal = sum(map(backend.estimate, preferred))
            loss = max(backend.estimate(slower) - ideal, _MIN_LOST_SHARE * ideal)
            can_improve = loss > _TOLERATED_MICROSECONDS and background.is_enabled()
            return Selection(slower, Fallback(wanted, loss, history) if can_improve else None)
    for kernel in wanted:
        history.build_now(kernel)
    history.has_run = True
    return Selection(None if chained else best)


def build_latest_wanted() -> None:
    """Builds what each call lacked most recently, however many kernels it has had."""
    for history in list(CACHES.histories.values()):
        for kernel in list(history.latest_wanted.values()):
            history.build_later(kernel)
