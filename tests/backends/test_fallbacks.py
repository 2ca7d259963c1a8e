"""Changing shapes: fallback kernels keep the bits, and a job seldom waits for a build."""

import itertools
import json
import logging
import random
import tempfile
import time
from pathlib import Path

import pytest
import torch

import gpuscan
from gpuscan.backends import devices, fallbacks, runner_for
from gpuscan.backends.backend import Kernel
from gpuscan.caches import CACHES
from gpuscan.calls.problem import describe
from gpuscan.calls.request import Operands, Request
from gpuscan.jit import background, cache, loader
from gpuscan.warmup import ahead
from tests import oracle
from tests.marks import quick_and_slow, slow
from tests.oracle import assert_same
from tests.planning import CPU, H100
from tests.processes import run_python, script


@pytest.fixture(autouse=True)
def in_the_background(monkeypatch):
    monkeypatch.delenv("GPUSCAN_NO_BACKGROUND")
    yield
    background.wait()


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUSCAN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(CACHES, "libraries", {})
    monkeypatch.setattr(background, "_builder", background._Builder())


class Job:
    """The real planner, with builds that only take note of themselves."""

    def __init__(self, monkeypatch, calls_a_build):
        self.ready_at, self.calls, self.stalls = {}, 0, set()
        monkeypatch.setattr(fallbacks, "kernels_on_disk", lambda work, backend: [])
        monkeypatch.setattr(Kernel, "source", lambda kernel: kernel)
        monkeypatch.setattr(Kernel, "load", lambda kernel: self.wait_for(kernel))
        monkeypatch.setattr(Kernel, "try_load", lambda kernel: self.is_ready(kernel) or None)
        monkeypatch.setattr(
            background,
            "submit",
            lambda kernel, target: self.ready_at.setdefault(kernel, self.calls + calls_a_build),
        )

    def is_ready(self, kernel):
        return self.ready_at.get(kernel, float("inf")) <= self.calls

    def wait_for(self, kernel):
        self.ready_at[kernel] = self.calls
        self.stalls.add(self.calls)

    def _select(self, best, chained=()):
        selection = fallbacks.select(best, chained)
        if selection.fallback:
            selection.fallback.record_lost_time()
        return selection

    def call(self, request, operands):
        """Returns the selection of its last kernel."""
        self.calls += 1
        best = H100.plan(request, operands)
        chained = H100.chained_plans(best, operands)
        selection = self._select(best, chained)
        return selection if selection.plan else [self._select(plan) for plan in chained][-1]

    def loss(self, request, operands):
        fallback = self.call(request, operands).fallback
        return fallback.loss if fallback else 0


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


LOOPS = {
    "columns": lambda b, n: (Request("sum", (1,)), Operands((meta(b, n, 96),))),
    "rows": lambda b, n: (Request("sum", (1,)), Operands((meta(b, n),))),
    "one line": lambda b, n: (Request("sum", (0,)), Operands((meta(b * n * 96),))),
    "channels first": lambda b, n: (Request("recurrence", (2,)), Operands((meta(b, 768, n),) * 2)),
    "channels last": lambda b, n: (
        Request("recurrence", (1,)),
        Operands((meta(1024), meta(b, n, 1024, dtype=torch.bfloat16)), resets=meta(b, n, 1)),
    ),
    "pooling": lambda b, n: (
        Request("mean", (1,), reduce=True),
        Operands((meta(b, n, 768),), meta(b, n, 1, dtype=torch.bool)),
    ),
    "transposed": lambda b, n: (Request("sum", (), True), Operands((meta(64 * b, n).T,))),
}


@pytest.mark.parametrize("calls_a_build", [slow(1), 200])
@pytest.mark.parametrize("seed", [0, slow(1), slow(2)])
@pytest.mark.parametrize("loop", quick_and_slow(LOOPS, ["columns", "rows", "transposed"]))
def test_a_job_stalls_twice_and_builds_six_kernels_at_most(monkeypatch, loop, seed, calls_a_build):
    job, generator = Job(monkeypatch, calls_a_build), random.Random(seed)
    for _ in range(400):
        length = generator.randint(16, 8192) if seed else int(2 ** generator.uniform(4, 13))
        job.call(*LOOPS[loop](generator.randint(1, 64), length))
    fallbacks.build_latest_wanted()
    assert len(job.stalls) <= 2 and len(job.ready_at) <= 6


def test_sizes_that_have_settled_get_their_kernel_however_many_came_before(monkeypatch):
    job = Job(monkeypatch, 1)
    for power in range(3, 14):
        call = Request("sum", (1,)), Operands((meta(2 ** (27 - power), 2**power),))
        job.call(*call)
        fallbacks.build_latest_wanted()
        assert job.loss(*call) == 0
    call = Request("sum", (1,)), Operands((meta(2**31, 3),))
    losses = list(itertools.takewhile(bool, (job.loss(*call) for _ in range(10**4))))
    assert len(losses) > 1 and sum(losses) < 1.1e6


def test_a_small_call_does_not_stay_on_a_large_tile(monkeypatch):
    job, request = Job(monkeypatch, 1), Request("sum", (1,), reduce=True)
    job.call(request, Operands((meta(2**18, 512),)))
    small = request, Operands((meta(8, 512),))
    assert job.loss(*small) > 0 and job.call(*small).plan == H100.plan(*small)


def shapes_and_layouts(device):
    for shape in [(1, 1, 1), (3, 0, 2), (1, 5000, 1), (6, 40, 3), (2, 700, 33), (70, 9, 1)]:
        yield torch.randn(shape, device=device)
        yield torch.randn(shape[::-1], device=device).permute(2, 1, 0)
    yield torch.randn(5, 1, 4, device=device).expand(5, 300, 4)
    yield torch.randn(4, 601, 8, device=device)[::2, 1:, :3]


CALLS = {
    "two dims": lambda x: (Request("sum", (0, 2), reduce=True), Operands((x,))),
    "scan": lambda x: (Request("sum", (1,), reverse=True), Operands((x,), x[..., :1] > 0)),
}


@pytest.mark.parametrize("name", quick_and_slow(CALLS, ["scan"]))
def test_every_kernel_that_may_serve_as_a_fallback_gives_the_same_bits(backend, name, size_class):
    planner, calls = devices.backend_for(torch.device(backend, 0)), []
    for x in shapes_and_layouts(backend):
        request, operands = CALLS[name](x)
        size_class("large" if x.is_contiguous() else "small")
        if 0 not in describe(request, operands).result_shape:
            calls.append((operands, planner.plan(request, operands)))
    general = planner.general_kernel(calls[0][1])
    kernels = {general, *(best.kernel for _, best in calls)}

    fell_back = 0
    for (operands, best), kernel in itertools.product(calls, kernels):
        plan = planner.adapt(best, kernel)
        assert plan or kernel not in (general, best.kernel)
        if plan:
            fell_back += kernel not in (general, best.kernel)
            (result,) = planner.launch(plan, operands)(operands)
            if best.problem.request.reduce:
                assert_same(result, oracle.reduce("sum", operands.inputs, (0, 2), result.dtype)[0])
            else:
                assert_same(
                    result, oracle.cumsum(*operands.inputs, 1, reverse=True, mask=operands.mask)
                )
    assert fell_back or backend == "cpu"


def test_a_config_is_obeyed(monkeypatch):
    job = Job(monkeypatch, 1)
    for fields in ({}, {"strategy": "two_pass"}, {"block_size": 256}, {"warps": 16}):
        for shape in ((2**24, 1), (5, 2**20), (2**20, 40), (50_000, 3)):
            request = Request("sum", (0,), **fields)
            tiles = job.call(request, Operands((meta(*shape),))).plan.kernel.variant.settings
            rows, positions, columns = tiles.shape
            found = {"block_size": rows * positions * columns, "warps": tiles.warps}
            found["strategy"] = tiles.strategy if tiles.levels else request.strategy
            assert fields.items() <= found.items()


def test_three_pass_neither_is_a_fallback_nor_takes_one(monkeypatch):
    job = Job(monkeypatch, 1)
    for strategy, length in (("three_pass", 2**26), (None, 2**26), ("three_pass", 2**18)):
        call = Request("sum", (0,), strategy=strategy), Operands((meta(length),))
        assert job.call(*call).plan == H100.plan(*call)


def test_a_quicker_kernel_takes_over_when_it_is_built(gpu, empty_cache, caplog):
    caplog.set_level(logging.INFO, "gpuscan")
    gpuscan.cumsum(torch.ones(3, 2000, device=gpu), 1)
    x = torch.rand(3000, 3, device=gpu)
    call, expected = (Request("sum", (1,)), Operands((x,))), oracle.cumsum(x, 1)
    best = devices.backend_for(x.device).plan(*call)
    deadline = time.monotonic() + 200
    assert runner_for(*call).plan != best
    while runner_for(*call).plan != best:
        assert time.monotonic() < deadline
        assert_same(gpuscan.cumsum(x, 1), expected)
    assert_same(gpuscan.cumsum(x, 1), expected)
    assert [record.threadName for record in caplog.records] == ["MainThread", "gpuscan-build"]


# A call whose general kernel is in the cache, and can run it, though slowly.
ON_A_FALLBACK = """
import os, time, torch, gpuscan
from gpuscan.backends import devices
from gpuscan.warmup import ahead, catalog
def slow_call():
    return gpuscan.argmax(torch.arange(12500.0), 0).item()
call = catalog.call("argmax", torch.float32, (9,))
builds = ahead.builds_for(devices.named("cpu"), *call, any_sizes=True)
ahead.build_all(builds[-1:], 1, None)
gpuscan.argmax(torch.ones(9), 0)
gpuscan.jit.background.wait()
"""


def test_a_failed_build_warns_once_and_the_job_goes_on(empty_cache):
    job = """
os.environ["CXX"] = "false"
print(slow_call(), gpuscan.wait_for_builds(), slow_call(), gpuscan.wait_for_builds())
"""
    done = run_python(ON_A_FALLBACK + job)
    assert done.stdout == "12499 True 12499 True\n"
    assert done.stderr.count("a background build failed") == 1


@pytest.mark.parametrize("place", [slow("here"), "in a worker"])
def test_exit_stops_builds_and_leaves_nothing(empty_cache, tmp_path, place):
    stuck = script(tmp_path / "stuck++", f"echo $$ > {tmp_path}/pid; exec sleep 500")
    job = f"""
import multiprocessing
def job():
    os.environ["CXX"] = "{stuck}"
    print(slow_call(), gpuscan.wait_for_builds(timeout=0))
    while not os.path.exists("{tmp_path}/pid"):
        time.sleep(0.01)
    if os.fork() == 0:
        del os.environ["CXX"]
        os._exit(int(not gpuscan.jit.background.wait(0) or gpuscan.cumsum(torch.ones(3))[2] != 3))
    print(os.wait()[1])
job() if {place == "here"} else multiprocessing.get_context("fork").Process(target=job).start()
"""
    with tempfile.TemporaryDirectory() as temporary:
        done = run_python(ON_A_FALLBACK + job, TMPDIR=temporary)
        assert done.stdout == "12499 False\n0\n" and "failed" not in done.stderr
        assert not list(Path(temporary).glob("gpuscan-*"))
    assert {path.suffix for path in (tmp_path / "cache" / "cpu").iterdir()} == {".so"}
    status = Path(f"/proc/{int((tmp_path / 'pid').read_text())}/status")
    assert not status.exists() or "zombie" in status.read_text()


@pytest.mark.gpu
def test_a_build_may_end_during_a_capture(empty_cache):
    gpuscan.cumsum(torch.ones(3, 2000, device="cuda"), 1)
    x, graph = torch.rand(300_000, 3, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        before = gpuscan.cumsum(x, 1)
        assert gpuscan.wait_for_builds()
        after = gpuscan.cumsum(x, 1)
    x.normal_()
    graph.replay()
    assert_same(torch.stack([before, after]), oracle.cumsum(x, 1).expand(2, -1, -1))


ANY_SIZES = """
import torch, gpuscan
from tests import oracle
for shape in {shapes}:
    x = torch.randn(shape, device="{device}", requires_grad=True)
    found = gpuscan.cumsum(x, 1, mask=x > 0)
    oracle.assert_same(found, oracle.cumsum(x.detach(), 1, mask=x > 0))
    found.sum().backward()
    y = x.detach().permute(2, 1, 0)
    total = gpuscan.sum(y, config=gpuscan.Config(warps=2))
    oracle.assert_same(total, oracle.reduce("sum", (y,), (0, 1, 2), y.dtype)[0])
print("ran")
"""


@pytest.mark.slow
def test_a_recorded_job_runs_any_sizes_without_a_build(device, empty_cache, tmp_path):
    listed = tmp_path / "kernels.txt"
    run_python(ANY_SIZES.format(shapes=[(1, 16, 96)], device=device), GPUSCAN_RECORD=listed)
    assert all(json.loads(line)["version"] == 3 for line in listed.read_text().splitlines())
    gpuscan.warm(from_file=listed)
    shapes = [(1, 1, 1), (64, 600, 96), (3, 70_000, 1), (2, 0, 5), (5000, 2, 3), (1, 3, 9000)]
    job = ANY_SIZES.format(shapes=shapes, device=device)
    assert run_python(job, GPUSCAN_NO_BUILD=1, PATH="").stdout == "ran\n"


def test_the_default_warm_covers_batches(monkeypatch):
    job = Job(monkeypatch, 1)
    monkeypatch.setattr(ahead, "build_all", lambda builds, *rest: builds)
    job.ready_at = {kernel: 0 for kernel, _ in gpuscan.warm(arch="sm_90")}
    assert len(job.ready_at) <= 240  # over a minute on 16 cores
    kernels = [built for built in job.ready_at if isinstance(built, Kernel)]
    generator = random.Random(0)
    for _ in range(200):
        shape = [int(2 ** generator.uniform(0, 9)) for _ in range(generator.randint(1, 4))]
        operator, reduce = generator.choice([("sum", False), ("cummax", False), ("mean", True)])
        call = (
            Request(operator, (generator.randrange(len(shape)),), reduce),
            Operands((meta(*shape),)),
        )
        best = H100.plan(*call)
        assert any(
            kernel.work == best.kernel.work and H100.adapt(best, kernel) for kernel in kernels
        )


def test_switched_off_a_call_waits_for_its_best_kernel(monkeypatch):
    job = Job(monkeypatch, 1)
    monkeypatch.setenv("GPUSCAN_NO_BACKGROUND", "1")
    for length in (8, 500, 9000):
        call = Request("sum", (1,)), Operands((meta(4096, length),))
        assert job.call(*call).plan == H100.plan(*call)
    assert len(job.stalls) == 3


def test_a_new_process_finds_fallbacks_by_their_entries_metadata(empty_cache):
    best = CPU.plan(Request("sum", (0,)), Operands((meta(9),)))
    stored = {best.kernel, CPU.general_kernel(best)}
    for kernel in stored:
        loader.store(kernel.source(), CPU.target)
    for n, metadata in enumerate([None, [], {"work": best.kernel.source().metadata["work"]}]):
        path = cache.writable_folder(CPU.target) / f"{best.kernel.work.name}-{n:032}.so"
        cache.publish(path, cache.Contents(b"of another release", 0, metadata=metadata))
    assert set(fallbacks.kernels_on_disk(best.kernel.work, CPU)) == stored
    assert not list(fallbacks.kernels_on_disk(best.kernel.work._replace(reverse=True), CPU))
