"""Plans each distinct call once, and again when a quicker kernel has been built."""

from __future__ import annotations

from collections.abc import Hashable

from ..caches import CACHES
from ..calls.problem import Problem, describe
from ..calls.request import Operands, Request, Results, flatten, roles_of
from ..jit import background, warm_list
from . import devices, fallbacks, records
from .runner import Chain, EmptyRunner, Runner


class ChainRunner(Runner):
    """For a call that is made of other calls. Each is planned like any other."""

    def __init__(self, problem: Problem, operands: Operands, chain: Chain) -> None:
        super().__init__(problem, operands, checks_offsets=False)
        self.chain = chain

    def fill(self, operands: Operands, outputs: Results, eager: bool) -> None:
        def run(request: Request, operands: Operands, outputs: Results) -> Results:
            return runner_for(request, operands, outputs)(operands, outputs, eager)

        self.chain(operands, outputs, run)


def _make_runner(request: Request, operands: Operands, outputs: Results) -> Runner:
    backend = devices.backend_for(operands.inputs[-1].device)
    best = backend.plan(request, operands, outputs)
    problem, chained = best.problem, backend.chained_plans(best, operands, outputs)
    backend.prepare()

    runner: Runner
    if problem.is_empty:
        runner = EmptyRunner(problem, operands, backend.checks_offsets_on_host)
    else:
        plan, fallback = fallbacks.select(best, chained)
        if plan:
            runner = backend.launch(plan, operands)
            runner.fallback = fallback
        else:
            chain = backend.chain_for(best)
            assert chain is not None
            runner = ChainRunner(problem, operands, chain)
    warm_list.note(
        key=(request, len(problem.shape), best.kernel, *[plan.kernel for plan in chained]),
        record=lambda: records.encode(request, operands, outputs) | backend.to_record(),
    )
    return runner


def _key(request: Request, operands: Operands, outputs: Results) -> Hashable:
    tensors = [(t.shape, t.stride(), t.dtype, t.device) for t in (*flatten(operands), *outputs)]
    return request, roles_of(operands), *tensors


def problem_for(request: Request, operands: Operands, outputs: Results) -> Problem:
    """The same as `describe`, but quick for a call that has been planned."""
    runner: Runner | None = CACHES.runners.get(_key(request, operands, outputs))
    return runner.problem if runner else describe(request, operands)


def runner_for(request: Request, operands: Operands, outputs: Results = ()) -> Runner:
    """Ask once for each call, since a call on a fallback kernel is counted as lost time."""
    key = _key(request, operands, outputs)
    runner: Runner | None = CACHES.runners.get(key)
    if runner is None or (runner.fallback and runner.fallback.record_lost_time()):
        CACHES.make_room_for_a_plan()
        runner = CACHES.runners[key] = _make_runner(request, operands, outputs)
        if runner.fallback:
            runner.fallback.record_lost_time()
    return runner


def wait_for_builds(timeout: float | None = None) -> bool:
    """Waits for background builds, and for the kernel that each call lacked most recently.

    Until then a call may run on a slower kernel, with the same bits. So to time a call, make it
    once and then call this. Returns False if builds still run after `timeout` seconds.

    >>> _ = gpuscan.cumsum(torch.ones(3))
    >>> gpuscan.wait_for_builds()
    True
    """
    fallbacks.build_latest_wanted()
    is_done = background.wait(timeout)
    CACHES.forget_plans()
    return is_done
