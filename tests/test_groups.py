"""`groups=`: the bits of the sorted call, in the input's order."""

import pickle

import pytest
import torch
from torch.testing import assert_close

import gpuscan
from gpuscan import Groups
from tests import oracle
from tests.marks import quick_and_slow, slow
from tests.oracle import assert_same


def sorted_in_python(index, count):
    values = index.tolist()
    order = sorted(range(len(values)), key=values.__getitem__)
    sizes = torch.bincount(index.long(), minlength=count)
    return torch.tensor(order, dtype=torch.int64), torch.cat([sizes.new_zeros(1), sizes.cumsum(0)])


def unsorted(y, order, dim=0):
    return y.index_select(dim, order.argsort())


@pytest.mark.parametrize("count", [1, 255, 256, 2**15 - 1, 2**15, 70_000])
def test_an_index_is_sorted_stably(device, count):
    index = torch.cat([torch.randint(count, (999,)), torch.tensor([count - 1, 0])])
    groups, (order, offsets) = Groups(index.to(device), count), sorted_in_python(index, count)
    assert_same(groups.order, order.int()), assert_same(groups.offsets, offsets.int())
    assert len(groups) == count


@pytest.mark.parametrize(
    ("shape", "dim", "size"),
    [
        ((3000, 8), 0, "large"),
        slow((3000,), 0, "large"),
        slow((3000,), 0, "small"),
        slow((3000, 3), 0, "large"),
        slow((3000, 48), 0, "large"),
        slow((5, 3000), 1, "large"),
        slow((3, 40, 6), 1, "small"),
    ],
    ids=str,
)
def test_results_have_the_bits_of_the_sorted_call(backend, size_class, shape, dim, size):
    size_class(size)
    x, index = torch.randn(shape), (torch.rand(shape[dim]) ** 4 * 90).long()
    (order, offsets), groups = sorted_in_python(index, 99), Groups(index.to(backend), 99)
    in_order, x = x.index_select(dim, order), x.to(backend)
    (totals,) = oracle.reduce("sum", (in_order,), (dim,), torch.float32, offsets=offsets)
    scanned = oracle.cumsum(in_order, dim, offsets=offsets, reverse=True)
    for _ in range(2):
        assert_same(gpuscan.sum(x, dim, groups=groups), totals)
        assert_same(
            gpuscan.cumsum(x, dim, groups=groups, reverse=True), unsorted(scanned, order, dim)
        )


INDEX = torch.tensor([2, 0, 2, 4, 0, 2, 2, 0, 4, 2, 0])
ORDER, OFFSETS = sorted_in_python(INDEX, 6)
LEAKY = gpuscan.Loop(lambda h, x: (torch.tanh(h + x), h * x), 0.0)


def with_carries(x, **options):
    start = x.detach().new_tensor([0.5, -1]).expand(6, 2)
    y, ends = gpuscan.cumprod(x, 0, carry=start, return_carry="segments", **options)
    return y * ends.sum()


def mamba(x, mask, **options):
    u, B = x.T[None], x.T[None].cos()
    return gpuscan.selective_scan(u, u.square(), -x.new_ones(2, 2), B, B, **options)[0].T


# Those that begin with "to" have a result for each group.
CALLS = {
    "softmax": lambda x, **o: gpuscan.softmax(x, 0, **o),
    "recurrence": lambda x, **o: gpuscan.linear_recurrence(x.cos(), x, 0, initial=2.0, **o),
    "carries": with_carries,
    "sequential": lambda x, **o: gpuscan.cumprod(x, 0, sequential=True, reverse=True, **o),
    "loop": lambda x, **o: gpuscan.scan(x, LEAKY, 0, **o),
    "mamba": mamba,
    "to mean": lambda x, **o: gpuscan.mean(x, 0, empty=0, **o),
    "to amax": lambda x, **o: gpuscan.amax(x, 0, empty=0, **o),
    "to prod": lambda x, **o: gpuscan.prod(x, 0, **o),
    "to last states": lambda x, **o: gpuscan.reduce(x, LEAKY, 0, **o),
}


def both_ways(name, device):
    """By groups, and by offsets on elements that torch has sorted."""
    groups, order = Groups(INDEX.to(device), 6), ORDER.to(device)
    keep = (torch.arange(11, device=device) % 4 != 1)[:, None]

    def by_offsets(x):
        y = CALLS[name](x[order], mask=keep[order], offsets=OFFSETS.int().to(device))
        return y if name.startswith("to") else unsorted(y, order)

    return lambda x: CALLS[name](x, mask=keep, groups=groups), by_offsets


def derivatives(function, x, order):
    x = x.clone().requires_grad_()
    found = [function(x)]
    for _ in range(order):
        found += torch.autograd.grad(found[-1].sin().sum(), x, create_graph=order > 1)
    return found


@pytest.mark.parametrize("name", quick_and_slow(CALLS, ["softmax"]))
def test_groups_go_wherever_offsets_do(backend, name):
    x = torch.rand(11, 2, dtype=torch.float64, device=backend)
    found, expected = (derivatives(function, x, 1) for function in both_ways(name, backend))
    assert_same(found[0], expected[0])
    assert_close(found[1], expected[1])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["softmax", "recurrence", "to mean", "to prod"])
def test_higher_orders_and_forward_mode(device, name):
    x, pair = torch.rand(11, 2, dtype=torch.float64, device=device), both_ways(name, device)
    assert_close(*[derivatives(function, x, 2) for function in pair])
    assert_close(*[torch.func.jvp(function, (x,), (x.cos(),)) for function in pair])


@pytest.mark.slow
def test_indices_are_in_the_inputs_order(backend):
    x = torch.tensor([1.0, 7, 5, 2, 9, 5, 0, 3, 4, 6, 8], device=backend)
    groups = Groups(INDEX.to(backend), 6)
    assert_same(gpuscan.argmax(x, groups=groups), [4, -1, 9, -1, 8, -1])
    for sequential in (False, True):
        found = gpuscan.cummax(x, groups=groups, sequential=sequential)
        assert_same(found.indices, [0, 1, 2, 3, 4, 5, 5, 4, 8, 9, 4])
    first = gpuscan.Operator(
        torch.minimum,
        99,
        lift=lambda x: gpuscan.position(),
        finish=lambda at, x: gpuscan.position() - at,
    )
    assert_same(gpuscan.transform(x, first, groups=groups), [0, 0, 2, 0, 3, 5, 6, 6, 5, 9, 9])


@pytest.mark.slow
def test_a_cumulative_count_gives_each_token_its_slot(backend):
    ones = torch.ones((), dtype=torch.int64, device=backend).expand(11)
    slots = gpuscan.cumsum(ones, exclusive=True, groups=Groups(INDEX.to(backend), 6))
    assert_same(slots, [0, 0, 1, 0, 1, 2, 3, 2, 1, 4, 3])


@pytest.mark.slow
def test_in_place_and_with_a_static_mask(backend):
    x, groups = torch.arange(11.0, device=backend), Groups(INDEX.to(backend), 6)
    mask = gpuscan.StaticMask([1, 1, 0, 1, 1, 1, 1, 0, 1, 1, 1])
    assert_same(gpuscan.sum(x, groups=groups, mask=mask), [15, 0, 20, 0, 11, 0])
    assert gpuscan.cumsum(x, groups=groups, out=x) is x
    assert_same(x, [0, 1, 2, 3, 5, 7, 13, 12, 11, 22, 22])


@pytest.mark.parametrize("stray", [-1, 6, 2**32 + 1])
def test_an_index_out_of_range(gpu, stray, monkeypatch):
    index = torch.tensor([0, stray, 5])
    with pytest.raises(ValueError, match=rf"index has {stray}, which is not in range\(6\)"):
        Groups(index, 6)
    monkeypatch.setattr("gpuscan.groups.is_plain", lambda tensors: False)  # as on a GPU
    x, groups = torch.ones(3, dtype=torch.float64, device=gpu), Groups(index.to(gpu), 6)
    assert gpuscan.softmax(x, groups=groups).isnan().all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Groups([0, 1], 2), "index must be a tensor"),
        (lambda: Groups(INDEX.float(), 6), "must hold integers"),
        (lambda: Groups(INDEX[None], 6), "must be 1-D"),
        (lambda: Groups(INDEX, INDEX.max() + 1), "count must be an int"),
        (lambda: Groups(INDEX, -1), "count must be from 0"),
        (lambda: gpuscan.sum(torch.ones(11), groups=INDEX), "make one with Groups"),
        (lambda: gpuscan.sum(torch.ones(12), groups=Groups(INDEX, 6)), "has 11 entries"),
        (lambda: gpuscan.scan(torch.ones(12), LEAKY, groups=Groups(INDEX, 6)), "has 11 entries"),
        (lambda: gpuscan.sum(torch.ones(11, 2), groups=Groups(INDEX, 6)), "say which with dim="),
        (lambda: gpuscan.sum(INDEX, groups=Groups(INDEX, 6), offsets=OFFSETS), "only one"),
        (lambda: gpuscan.sum(INDEX, groups=Groups(INDEX, 6).to("meta")), "groups is on meta"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        call()


@pytest.mark.slow
def test_no_elements_and_no_groups(backend):
    x, index = torch.ones(0, 2, device=backend), INDEX[:0].to(backend)
    assert_same(gpuscan.sum(x, 0, groups=Groups(index, 2)), [[0, 0], [0, 0]])
    assert_same(gpuscan.argmax(x, 0, groups=Groups(index, 1)), [[-1, -1]])
    assert gpuscan.softmax(x, 0, groups=Groups(index, 0)).shape == (0, 2)


def test_groups_can_be_pickled():
    groups = pickle.loads(pickle.dumps(Groups(INDEX, 6)))
    assert_same(groups.order, ORDER.int())


def attention(x, index):
    groups = Groups(index, 6)
    return gpuscan.sum(gpuscan.softmax(x, 0, groups=groups) * x, 0, groups=groups)


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_under_torch_compile(device, dynamic):
    compiled = torch.compile(attention, fullgraph=True, dynamic=dynamic)
    for length in (11, 9):
        x, index = torch.randn(length, 2, device=device), INDEX[:length].to(device)
        assert_close(
            *[
                derivatives(lambda x, f=f, index=index: f(x, index), x, 1)
                for f in (compiled, attention)
            ]
        )
    groups, x = Groups(INDEX.to(device), 6), torch.randn(11, device=device)
    given = torch.compile(lambda x, groups: gpuscan.cumsum(x, groups=groups), fullgraph=True)
    assert_same(given(x, groups), gpuscan.cumsum(x, groups=groups))


@pytest.mark.slow
def test_a_compiled_index_out_of_range_raises_on_the_cpu():
    compiled = torch.compile(attention, fullgraph=True, backend="aot_eager")
    with pytest.raises(ValueError, match=r"not in range\(6\)"):
        compiled(torch.ones(2, 2), torch.tensor([0, 6]))


@pytest.mark.gpu
def test_in_a_cuda_graph_and_with_no_sync():
    x, index = torch.randn(50_000, 8, device="cuda"), torch.randint(6, (50_000,), device="cuda")
    attention(x, index), gpuscan.wait_for_builds()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = attention(x, index), gpuscan.softmax(x.view(8, -1))
    for _ in range(3):
        x.normal_(), index.random_(6), graph.replay()
        torch.cuda.set_sync_debug_mode("error")
        try:
            expected = attention(x, index), gpuscan.softmax(x.view(8, -1))
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert_same(found[0], expected[0]), assert_same(found[1], expected[1])
