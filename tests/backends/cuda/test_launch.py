"""What only a real GPU shows: streams, graphs, contention, size and memory."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import gpuscan
from gpuscan import Config
from gpuscan.backends.cuda import scratch
from tests import oracle
from tests.oracle import assert_same
from tests.random_calls import RandomCall

pytestmark = pytest.mark.gpu
STRATEGIES = ["lookback", "persistent", "two_pass", "three_pass"]


@pytest.fixture
def plenty_of_memory():
    """One such test at a time, however many workers share the card."""
    from filelock import FileLock

    if torch.cuda.get_device_properties().total_memory < 60 * 2**30:
        pytest.skip("needs 60 GB of GPU memory")
    with FileLock(f"{os.environ['GPUSCAN_CACHE_DIR']}.lock"):
        yield
        torch.cuda.empty_cache()


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_streams_and_threads_beside_a_busy_gpu(strategy):
    inputs = [torch.rand(2**20, device="cuda") for _ in range(4)]
    config, load = Config(strategy), torch.rand(2048, 2048, device="cuda")
    expected = [gpuscan.cumsum(x, config=config) for x in inputs]
    torch.cuda.synchronize()

    def repeat(x, first):
        with torch.cuda.stream(torch.cuda.Stream()):
            results = [(load @ load, gpuscan.cumsum(x, config=config))[1] for _ in range(100)]
            return all(torch.equal(result, first) for result in results)

    assert all(ThreadPoolExecutor(4).map(repeat, inputs, expected))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_threads_that_share_a_stream(strategy):
    inputs, config = torch.rand(4, 200_000, device="cuda"), Config(strategy)
    expected = [gpuscan.cumsum(x, config=config) for x in inputs]

    def repeat(x, first):
        results = [gpuscan.cumsum(x, config=config) for _ in range(200)]
        return all(torch.equal(result, first) for result in results)

    assert all(ThreadPoolExecutor(4).map(repeat, inputs, expected))


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_a_number_on_the_host_is_read_at_the_call(needs_gradient):
    x = torch.ones(3, device="cuda", requires_grad=needs_gradient)
    number, graph = torch.tensor(2.0).pin_memory(), torch.cuda.CUDAGraph()

    def both():
        return gpuscan.cumsum(x, initial=number), gpuscan.linear_recurrence(number, x, mask=number)

    both()
    with torch.cuda.graph(graph):
        captured = both()
    torch.cuda._sleep(10**8)
    queued = both()
    number.fill_(9)
    graph.replay()
    for sums, states in (captured, queued):
        assert (sums.tolist(), states.tolist()) == ([3, 4, 5], [1, 3, 7])


def test_a_number_on_the_host_has_a_gradient():
    a, b = torch.tensor(2.0, requires_grad=True), torch.ones(3, device="cuda")
    gpuscan.linear_recurrence(a, b, initial=a).sum().backward()
    (expected,) = torch.autograd.grad(gpuscan.linear_recurrence(a, b.cpu(), initial=a).sum(), a)
    assert_same(a.grad, expected)


def test_no_scratch_stays_in_a_users_pool(monkeypatch):
    monkeypatch.setattr(scratch, "_kept", scratch._Kept())
    x, pool = torch.rand(2**20, device="cuda"), torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        assert_same(gpuscan.cumsum(x), oracle.cumsum(x))
    assert [segment["allocated_size"] for segment in pool.snapshot()] == [0]


def test_a_first_call_inside_a_users_operator_under_cuda_graphs(monkeypatch):
    @torch.library.custom_op("tests::running", mutates_args=())
    def running(x: torch.Tensor) -> torch.Tensor:
        return gpuscan.cumsum(x)

    running.register_fake(torch.empty_like)
    monkeypatch.setattr(scratch, "_kept", scratch._Kept())
    compiled = torch.compile(lambda x: running(x * 2), fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        x = torch.rand(100_000, device="cuda")
        assert_same(compiled(x), oracle.cumsum(x * 2))


def test_the_current_stream_is_used():
    x = torch.zeros(2**20, device="cuda")
    gpuscan.cumsum(x).cpu()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        assert gpuscan.cumsum(x.fill_(1))[-1].item() == 2**20


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_graph_replay(strategy):
    x, offsets = torch.zeros(300_001, device="cuda"), torch.tensor([0, 9, 300_001], device="cuda")
    graph, config = torch.cuda.CUDAGraph(), Config(strategy)
    with torch.cuda.graph(graph):  # cold: the kernels are loaded during the capture
        scanned, total = gpuscan.cumsum(x, config=config), gpuscan.sum(x, config=config)
        parts = gpuscan.sum(x, offsets=offsets)
    for _ in range(3):
        x.copy_(torch.randint_like(x, 9))
        graph.replay()
        assert_same(gpuscan.cumsum(x + 1, config=config), (x.cpu() + 1).cumsum(0))
        assert_same(scanned, x.cpu().cumsum(0))
        assert_same(total, x.sum())
        assert_same(parts, torch.stack([x[:9].sum(), x[9:].sum()]))


def test_a_captured_backward_follows_new_zeros():
    x, graph = torch.tensor([3.0, 4, 5], device="cuda", requires_grad=True), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        (grad,) = torch.autograd.grad(gpuscan.prod(x), x)
    x.data[1] = 0
    graph.replay()
    assert_same(grad, [0, 15, 0])


def test_compile_with_cuda_graphs():
    compiled = torch.compile(gpuscan.cumsum, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        x = torch.rand(100_000, device="cuda")
        assert_same(compiled(x), oracle.cumsum(x))


def test_tags_running_out(monkeypatch):
    monkeypatch.setattr(scratch, "_TAGS", 4)
    for _ in range(10):
        x = torch.rand(100_000, device="cuda")
        assert_same(gpuscan.cumsum(x), oracle.cumsum(x))


def test_a_tensor_on_another_gpu():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x = torch.rand(100_000, device="cuda:1")
    assert_same(gpuscan.cumsum(x), oracle.cumsum(x))
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("length", [2**30 + 1, 2**31 + 1])
def test_past_31_bits(plenty_of_memory, length):
    ones = torch.ones(length, dtype=torch.int32, device="cuda")
    assert gpuscan.sum(ones).item() == length
    counts = gpuscan.cumsum(ones)
    for first in range(0, length, 2**28):
        part = counts[first : first + 2**28]
        assert torch.equal(part, torch.arange(first + 1, first + 1 + len(part), device="cuda"))
    ones[-1] = 2
    assert gpuscan.argmax(ones).item() == length - 1


def test_past_32_bits_in_place(plenty_of_memory):
    x = torch.ones(2**16 + 1, 2**16, dtype=torch.int32, device="cuda")
    assert gpuscan.sum(x).item() == x.numel()
    assert (gpuscan.sum(x, 0) == 2**16 + 1).all()
    gpuscan.cumsum(x, 1, out=x)
    row = torch.arange(1, 2**16 + 1, dtype=torch.int32, device="cuda")
    assert torch.equal(x.amax(0), row) and torch.equal(x.amin(0), row)
    far_apart = x.view(-1)[: 2**32].view(2, 2**31)[:, :100]
    assert_same(gpuscan.cumsum(far_apart, 0), far_apart.cumsum(0))


@pytest.mark.parametrize(
    ("shape", "dim", "share"),
    [((2**26,), 0, 0.01), ((2**18, 256), 0, 0.05), ((2**23, 3), 0, 0.05), ((256, 50257), 1, 0.05)],
)
def test_scratch_is_small_and_inputs_are_not_copied(shape, dim, share, monkeypatch):
    x = torch.ones(shape, device="cuda")
    out, mask = torch.empty_like(x), torch.ones(shape[-1], dtype=torch.bool, device="cuda")
    monkeypatch.setattr(scratch, "_kept", scratch._Kept())
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    gpuscan.cumsum(x, dim, out=out, mask=mask)
    gpuscan.sum(x, dim, accumulate=torch.float64)
    assert torch.cuda.max_memory_allocated() - before <= share * x.nbytes


def test_soak():
    """GPUSCAN_SOAK_SECONDS=60 makes it a real one."""
    seconds = float(os.environ.get("GPUSCAN_SOAK_SECONDS", 2))

    def prepare(seed):
        call = RandomCall(seed, "cuda", most_elements=6_000_000)
        first = call.run()
        call.check(first)
        return call, [result.flatten().view(torch.uint8) for result in first]

    calls = list(ThreadPoolExecutor(os.cpu_count()).map(prepare, range(1000, 1008 + int(seconds))))
    streams, rival = [torch.cuda.Stream() for _ in range(2)], torch.cuda.Stream()
    load, end = torch.rand(4096, 4096, device="cuda"), time.monotonic() + seconds

    def repeat(thread):
        """Four threads take turns on two streams, so they share them."""
        wrong, runs = torch.zeros(len(calls), device="cuda"), 0
        while time.monotonic() < end:
            torch.cuda.synchronize()
            for number, (call, first) in enumerate(calls):
                if rival.query():
                    with torch.cuda.stream(rival):
                        load @ load
                with torch.cuda.stream(streams[(number + runs + thread) % 2]):
                    for found, expected in zip(call.run(), first):
                        wrong[number] += (found.flatten().view(torch.uint8) != expected).any()
            runs += 1
        torch.cuda.synchronize()
        return runs, wrong

    runs, wrong = map(sum, zip(*ThreadPoolExecutor(4).map(repeat, range(4))))
    print(f"{runs * len(calls)} runs of {len(calls)} calls")
    assert runs and [calls[number][0] for number in wrong.nonzero().flatten()] == []
