"""Which kernels a call runs on now, and which are worth building.

A call waits for a build only if no kernel at hand can run it. The first time, it builds the best
one; after that, the general one, which takes any sizes. Better kernels come in the background.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Hashable
from typing import NamedTuple

from ..jit import background, loader
from ..jit.source import Target
from . import stand_in
from .cuda.cards import Card
from .kernel import Kernel, Work, cached_kernels, general_kernel
from .stages import Route, Stage

# A stand-in that is this near the best kernel is as good.
_TOLERATED_SHARE, _TOLERATED_MICROSECONDS = 0.015, 1.0
# The microseconds that stand-ins must have lost before a call builds another kernel, by how many
# it has built. So a job with changing shapes stops at five, unless a sixth would repay its build.
_PATIENCE = (0, 0, 0, 100, 1000, 1_000_000)
_AGAINST_MEMORY_ORDER = 8  # how much slower a reduction is if it should be regrouped, and is not


@dataclasses.dataclass
class _History:
    """Of one distinct call, whatever its sizes."""

    has_run: bool = False
    built: set[Kernel] = dataclasses.field(default_factory=set)
    # For each kernel that it has done without, the time lost.
    losses: dict[Kernel, float] = dataclasses.field(default_factory=dict)
    latest_wishes: tuple[Kernel, ...] = ()


class Choice(NamedTuple):
    route: Route
    history: _History
    wishes: tuple[Kernel, ...] = ()  # kernels that would be quicker
    loss: float = 0  # microseconds a call, until they come


_histories: dict[Hashable, _History] = collections.defaultdict(_History)
_at_hand: dict[tuple[Work, Target], set[Kernel]] = {}
_searched: set[tuple[Work, Target]] = set()


def _keep(kernel: Kernel) -> None:
    _at_hand.setdefault((kernel.work, kernel.target), set()).add(kernel)


def _is_ready(kernel: Kernel) -> bool:
    if kernel not in _at_hand.get((kernel.work, kernel.target), ()):
        if kernel.try_load() is None:
            return False
        _keep(kernel)
    return True


def _candidates(best: Kernel, history: _History) -> list[Kernel]:
    """Kernels for the same work, from this process or from the cache."""
    family = best.work, best.target
    if family not in _searched:
        for each in cached_kernels(*family):
            _is_ready(each)
        _searched.add(family)
    for each in list(history.built):  # some may have come from the background
        _is_ready(each)
    return list(_at_hand.get(family, ()))


def _quickest(best: Stage, history: _History) -> tuple[float, Stage] | None:
    stages = [stand_in.fitted(best, each) for each in _candidates(best.kernel, history)]
    timed = [(stand_in.microseconds(each, best), each) for each in stages if each]
    return min(timed, key=lambda pair: pair[0], default=None)


def _standing_in(
    routes: list[Route], wishes: tuple[Kernel, ...], history: _History
) -> Choice | None:
    ideal = sum(stand_in.microseconds(each, each) for each in routes[0].stages)
    for route in routes:
        found = [pair for each in route.stages if (pair := _quickest(each, history))]
        if len(found) == len(route.stages):
            times, stages = zip(*found)
            loss = sum(times) * (1 if route is routes[0] else _AGAINST_MEMORY_ORDER) - ideal
            is_as_good = loss <= max(_TOLERATED_SHARE * ideal, _TOLERATED_MICROSECONDS)
            choice = Choice(route._replace(stages=stages), history)
            can_improve = not is_as_good and background.is_enabled()
            return choice._replace(wishes=wishes, loss=loss) if can_improve else choice
    return None


def _build_now(kernel: Kernel, history: _History) -> None:
    kernel.load()
    _keep(kernel)
    history.built.add(kernel)


def _build_later(kernel: Kernel, history: _History) -> None:
    history.built.add(kernel)
    background.submit(kernel.source(), kernel.target)


def general_for(routes: list[Route], card: Card | None) -> Kernel | None:
    """The kernel that runs this call at any sizes and strides, if there can be one."""
    problem, view, *_ = routes[-1].stages[0]
    if card and not stand_in.keeps_bits_with_any_tile(problem.request):
        return None
    try:
        return general_kernel(problem, view, card)
    except ValueError:  # it stages every operand, and so may not fit the block_size asked for
        return None


def choose(routes: list[Route], card: Card | None) -> Choice:
    """A route whose kernels are all loaded."""
    problem, _, direct, _ = routes[-1].stages[0]
    history = _histories[direct.work, direct.target, problem.request, len(problem.shape)]
    wishes = tuple([each.kernel for each in routes[0].stages if not _is_ready(each.kernel)])
    choice = None
    if wishes and (background.is_enabled() or not loader.may_build()):
        choice = _standing_in(routes, wishes, history)
        may_wait = choice is None and history.has_run and loader.may_build()
        if may_wait and (general := general_for(routes, card)):
            _build_now(general, history)
            choice = _standing_in(routes, wishes, history)
    if choice is None:
        for each in wishes:
            _build_now(each, history)
        choice = Choice(routes[0], history)
    history.has_run = True
    return choice


def charge(choice: Choice, calls: int) -> bool:
    """Counts calls that ran on a stand-in. Returns whether the better kernels have come."""
    history = choice.history
    history.latest_wishes = choice.wishes or history.latest_wishes
    for each in choice.wishes:
        history.losses[each] = history.losses.get(each, 0) + calls * choice.loss
        patience = _PATIENCE[min(len(history.built), len(_PATIENCE) - 1)]
        if each in history.built or history.losses[each] > patience:
            _build_later(each, history)
    return bool(choice.wishes) and all(
        each in history.built and _is_ready(each) for each in choice.wishes
    )


def grant_latest_wishes() -> None:
    """Builds what each call did without most recently, however many kernels it has had."""
    for history in list(_histories.values()):
        for each in history.latest_wishes:
            _build_later(each, history)


def forget() -> None:
    _histories.clear()
    _at_hand.clear()
    _searched.clear()
