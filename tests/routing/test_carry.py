"""A line in chunks gives what it gives whole."""

import itertools

import pytest
import torch
from torch.autograd import gradcheck
from torch.testing import assert_close

import gpuscan
from tests import oracle
from tests.marks import slow
from tests.oracle import assert_same

CUTS = [0, 3, 3, 4, 11, 16]
AFFINE = gpuscan.Operator(
    lambda p, q: (q[0] @ p[0], q[0] @ p[1] + q[1]),
    (torch.eye(2), torch.zeros(2)),
    finish=lambda state, a, b: state[1] - b,
)
DIGITS = gpuscan.Operator(("a0 * b0", "a1 * b0 + b1"), (1, 0))


def in_chunks(call, inputs, cuts=CUTS, **options):
    """Along dim 1."""
    carry, found, reverse = None, [], options.get("reverse")
    for begin, end in list(itertools.pairwise(cuts))[:: -1 if reverse else 1]:
        own = {k: v[:, begin:end] if k in ("mask", "resets") else v for k, v in options.items()}
        parts = [input[:, begin:end] for input in inputs]
        results, carry = call(*parts, 1, carry=carry, return_carry=True, **own)
        found.append(results if torch.is_tensor(results) else results[0])
    return torch.cat(found[:: -1 if reverse else 1], 1)


def options_named(names, device):
    known = {"mask": torch.rand(3, 16) < 0.7, "resets": torch.rand(3, 16) < 0.2}
    known["initial"] = torch.rand(3, dtype=torch.float64)
    known["resets"][0, [3, 10, 11]] = True  # at the ends of chunks
    return {name: known[name].to(device) if name in known else True for name in names.split()}


@pytest.mark.parametrize(
    ("name", "names"),
    [
        ("linear_recurrence", "resets initial exclusive reverse mask"),
        slow("cumsum", ""),
        slow("cumprod", "exclusive mask"),
        slow("cummax", "resets"),
        slow("logcumsumexp", "reverse mask initial"),
        slow("cumsum", "resets initial"),
        slow("linear_recurrence", "resets"),
        slow("cummin", "exclusive"),
    ],
)
def test_values_and_gradients(device, name, names):
    call, options = getattr(gpuscan, name), options_named(names, device)
    inputs = [torch.randn(3, 16).double().to(device) for _ in range(1 + ("linear" in name))]
    leaves = [*inputs, *([options["initial"]] if "initial" in names else [])]
    leaves = [leaf.requires_grad_() for leaf in leaves]
    whole, chunked = call(*inputs, 1, **options), in_chunks(call, inputs, **options)
    whole = whole if torch.is_tensor(whole) else whole.values
    assert_close(chunked, whole)
    weights = torch.randn_like(whole)
    assert_close(*[torch.autograd.grad(result, leaves, weights) for result in (chunked, whole)])


def test_the_carry_keeps_the_precision_of_the_state(backend):
    x = torch.rand(2, 64 * 64).bfloat16().to(backend)
    found = in_chunks(gpuscan.cumsum, [x], range(0, 64 * 64 + 1, 64))
    assert_close(found, x.double().cumsum(1).bfloat16(), rtol=2**-7, atol=0)
    y, carry = gpuscan.cumsum(x[:, :64], return_carry=True)
    assert_same(y, oracle.cumsum(x[:, :64]))
    assert_same(carry, oracle.cumsum(x[:, :64].float())[:, -1])


def test_long_lines_with_resets(backend):
    x, resets = torch.randint(9, (3, 20_001)).float(), torch.rand(3, 20_001) < 0.0002
    found = in_chunks(gpuscan.cumsum, [x.to(backend)], [0, 9000, 20_001], resets=resets.to(backend))
    assert_same(found, oracle.cumsum(x, resets=resets))


@pytest.mark.parametrize(
    ("offsets", "reverse", "results", "carry"),
    [
        ([0, 2, 4], False, [101, 102, 11, 12], 12),
        ([0, 0, 4], False, [11, 12, 13, 14], 14),
        ([0, 4, 4], False, [101, 102, 103, 104], 10),
        ([0, 0, 1, 4], True, [11, 103, 102, 101], 10),
    ],
)
def test_only_the_first_segment_is_continued(device, offsets, reverse, results, carry):
    x, offsets = torch.ones(4, device=device), torch.tensor(offsets, device=device)
    options = {"offsets": offsets, "reverse": reverse, "initial": 10.0, "carry": 100.0}
    found = gpuscan.cumsum(x, **options, return_carry=True)
    assert (found[0].tolist(), found[1].item()) == (results, carry)
    offsets[-1] = 5
    if device == "cpu":
        with pytest.raises(ValueError, match="offsets must run"):
            gpuscan.cumsum(x, **options)
    else:
        assert all(
            result.isnan().all() for result in gpuscan.cumsum(x, **options, return_carry=True)
        )


def test_a_reset_drops_a_carry_and_its_gate(device):
    a, b = torch.tensor([[torch.nan, 0.5], [0.5, 0.5]], device=device), torch.ones(2, 2).to(device)
    carry = torch.tensor([torch.inf, 8], device=device)
    found = gpuscan.linear_recurrence(a, b, resets=a.isnan(), carry=carry)
    assert found.tolist() == [[1, 1.5], [5, 3.5]]


def test_asking_for_the_carry_keeps_the_bits(device):
    x, resets, initial = torch.randn(4, 999), torch.rand(4, 999) < 0.01, torch.randn(4)
    resets[:2, 0] = True
    on_device = {"resets": resets.to(device), "initial": initial.to(device)}
    found, carry = gpuscan.cumsum(x.to(device), return_carry=True, **on_device)
    assert_same(found, oracle.cumsum(x, resets=resets, initial=initial))
    assert_same(carry, found[:, -1])


def test_operators_carry_their_whole_state(device):
    def scan(op):
        return lambda a, b, dim, **options: gpuscan.scan((a, b), op, dim, **options)

    options = options_named("resets", device)
    a, b = torch.randn(3, 16, 2, 2).double().to(device), torch.randn(3, 16, 2).double().to(device)
    found = in_chunks(scan(AFFINE), [a, b], [0, 5, 16], **options)
    assert_close(found, gpuscan.scan((a, b), AFFINE, 1, **options))
    pair, options = (a[..., 0, 0], b[..., 0]), options | {"exclusive": True}
    found = in_chunks(scan(DIGITS), pair, [0, 5, 16], **options)
    assert_close(found, gpuscan.scan(pair, DIGITS, 1, **options)[0])


def test_other_forms(device):
    x, out = torch.ones(2, 3, device=device), torch.empty(2, 3, device=device).double()
    y, carry = gpuscan.cumsum(x, include_initial=True, reverse=True, carry=2, return_carry=True)
    assert (y[0].tolist(), carry.tolist()) == ([5, 4, 3, 2], [5, 5])
    mask = gpuscan.StaticMask([1, 0, 1])
    y, carry = gpuscan.cumsum(x, out=out, mask=mask, carry=carry, return_carry=True)
    assert y is out and (y[0].tolist(), carry.dtype) == ([6, 6, 7], torch.float64)
    y, carry = gpuscan.cumprod(x * 1j, 0, accumulate=torch.float64, return_carry=True)
    assert (carry.tolist(), carry.dtype) == ([-1] * 3, torch.complex128)


@pytest.mark.slow
def test_transforms():
    def step(x, carry):
        return gpuscan.cumprod(x, resets=torch.tensor([0, 0, 1]), carry=carry, return_carry=True)

    inputs = [torch.randn(shape).double().requires_grad_() for shape in ((2, 3), 2)]
    assert gradcheck(step, inputs, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(step, inputs)
    assert_close(torch.vmap(step)(*inputs), step(*inputs))


@pytest.mark.parametrize("sequential", [False, slow(True)])
def test_vmap_over_the_carry_alone(sequential):
    def scan(carry):
        return gpuscan.cumsum(torch.ones(2), carry=carry, sequential=sequential)

    assert torch.vmap(scan)(torch.tensor([0.0, 10])).tolist() == [[1, 2], [11, 12]]


def test_decoding_is_native(device, needs_native_path, python_calls):
    x, carry = torch.ones(2, 3, device=device), torch.zeros(2, device=device)
    carry = gpuscan.cumsum(x, carry=carry, return_carry=True)[1]
    with python_calls.none():
        y, carry = gpuscan.cumsum(x, carry=carry, return_carry=True)
    assert (y[0].tolist(), carry.tolist()) == ([4, 5, 6], [6, 6])


def test_a_carry_of_the_wrong_form():
    x = torch.ones(2, 3)
    for options in ({}, {"resets": x}):
        with pytest.raises(RuntimeError, match=r"carry .* has shape \(3,\)"):
            gpuscan.cumsum(x, carry=x[0], **options)
        with pytest.raises(ValueError, match="carry needs 1 values, not 2"):
            gpuscan.cumsum(x, carry=(0, 0), **options)


@pytest.mark.parametrize(("bounds", "carry"), [([0], 5), ([0, 0], 5), ([0, 0, 0], 0)], ids=str)
def test_a_boundary_in_an_empty_chunk_drops_the_carry(device, bounds, carry):
    nothing, offsets = torch.ones(0, device=device), torch.tensor(bounds, device=device)
    options = {"offsets": offsets, "carry": 5, "return_carry": True}
    assert gpuscan.cumsum(nothing, **options)[1].item() == carry
    assert gpuscan.cumsum(nothing, initial=2, reverse=True, **options)[1].item() == (carry or 2)


def test_an_operator_in_c_plus_plus_may_use_the_maths_library_beside_resets():
    x, norm = torch.tensor([4.0, 3, 4]), gpuscan.Operator("hypot(a, b)", 0)
    options = {"resets": torch.tensor([0, 1, 0]), "carry": 3.0}
    assert gpuscan.scan(x, norm, **options).tolist() == [5, 3, 5]
    with pytest.raises(RuntimeError, match="no gradient"):
        gpuscan.scan(x.requires_grad_(), norm, **options)


def each_segment_alone(call, inputs, offsets, carry, **options):
    """Along dim 1, by a call for each segment. `carry` has an entry for each, or is None."""
    results, ends = [], []
    for n, (begin, end) in enumerate(itertools.pairwise(offsets.tolist())):
        own = {k: v[:, begin:end] if k in ("mask", "resets") else v for k, v in options.items()}
        start = None if carry is None else carry[:, n]
        found, last = call(
            *[x[:, begin:end] for x in inputs], 1, carry=start, return_carry=True, **own
        )
        results.append(found)
        ends.append(last)
    return torch.cat(results, 1), torch.stack(ends, 1)


@pytest.mark.parametrize(
    ("name", "names", "has_carry"),
    [
        slow("linear_recurrence", "reverse", True),
        slow("linear_recurrence", "resets initial exclusive mask", True),
        slow("cumsum", "resets", True),
        slow("logcumsumexp", "initial reverse", False),
        slow("cumprod", "exclusive", False),
    ],
)
def test_a_carry_for_each_segment(device, name, names, has_carry):
    call, options = getattr(gpuscan, name), options_named(names, device)
    inputs = [torch.randn(3, 16).double().to(device) for _ in range(1 + ("linear" in name))]
    offsets = torch.tensor([0, 0, 3, 4, 4, 11, 16, 16], device=device)
    carry = torch.randn(3, 7).double().to(device) if has_carry else None
    leaves = [x.requires_grad_() for x in (*inputs, carry, options.get("initial")) if x is not None]
    found = call(*inputs, 1, offsets=offsets, carry=carry, return_carry="segments", **options)
    expected = each_segment_alone(call, inputs, offsets, carry, **options)
    assert_close(found, expected)
    weights = [torch.randn_like(result) for result in expected]
    assert_close(*[torch.autograd.grad(results, leaves, weights) for results in (found, expected)])


@pytest.mark.parametrize("reverse", [slow(False), True])
@pytest.mark.parametrize("shape", [(20_001,), slow((3000, 5))])
def test_segments_carries_across_many_tiles(backend, shape, reverse):
    """Sums of small integers are exact in any order."""
    x, cuts = torch.randint(9, shape).float(), torch.randint(shape[0], (300,)).sort().values
    offsets = torch.cat([cuts[:1] * 0, cuts[:100], cuts[99:100], torch.arange(-40, 1) + shape[0]])
    carry = torch.randint(99, (len(offsets) - 1, *shape[1:])).float()
    options = {"offsets": offsets.to(backend), "carry": carry.to(backend), "reverse": reverse}
    found, ends = gpuscan.cumsum(x.to(backend), 0, return_carry="segments", **options)
    parts = x.split(offsets.diff().tolist())
    sums = [part.flip(0).cumsum(0).flip(0) if reverse else part.cumsum(0) for part in parts]
    assert_same(found, torch.cat([start + part for start, part in zip(carry, sums)]))
    assert_same(ends, carry + torch.stack([part.sum(0) for part in parts]))
    last = gpuscan.cumsum(x.to(backend), 0, return_carry=True, **options)[1]
    assert_same(last, ends[0 if reverse else -1])


@pytest.mark.slow
def test_transforms_of_segments_carries():
    def step(x, carry):
        offsets = torch.tensor([0, 1, 1, 4])
        return gpuscan.cumprod(x, 0, offsets=offsets, carry=carry, return_carry="segments")

    inputs = [torch.randn(shape).double().requires_grad_() for shape in ((4, 2), (3, 1))]
    assert gradcheck(step, inputs, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(step, inputs)
    with pytest.raises(RuntimeError, match=r"a carry for each segment has shape \(4, 2\)"):
        step(inputs[0], inputs[0])


def test_bad_offsets_poison_each_segment_s_carry(gpu):
    x, offsets = torch.ones(2, device=gpu), torch.tensor([0, 1, 9, 0, 2], device=gpu)
    results = gpuscan.cumsum(x, offsets=offsets, carry=x.repeat(2), return_carry="segments")
    assert all(result.isnan().all() for result in results)
