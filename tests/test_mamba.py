"""`selective_scan`, against Mamba's equations in a float64 Python loop."""

import io
import itertools
import random

import pytest
import torch
from torch.nn.functional import silu, softplus
from torch.testing import assert_close

import gpuscan
from tests.marks import seeds, slow
from tests.oracle import assert_same

ALONG_TIME = ("u", "delta", "B", "C", "z")


def reference(u, delta, A, B, C, *, D=None, z=None, delta_bias=None, **options):
    batch, channels, length = u.shape

    def by_channel(x):
        """As (batch, channels, N, length)."""
        if x.ndim == 2:
            return x[..., None].expand(batch, -1, -1, length)
        x = x if x.ndim == 4 else x[:, None]
        return x.repeat_interleave(channels // x.shape[1], 1)

    delta = delta if delta_bias is None else delta + delta_bias[:, None]
    delta = softplus(delta) if options.get("delta_softplus") else delta
    B, C, resets = by_channel(B), by_channel(C), options.get("resets")
    h, ys = options.get("carry", u.new_zeros(batch, *A.shape)), []
    for t in range(length):
        h = h if resets is None else h * ~resets[..., t].view(-1, 1, 1)
        dt = delta[..., t, None]
        h = torch.exp(dt * A) * h + dt * u[..., t, None] * B[..., t]
        ys.append((h * C[..., t]).sum(-1))
    y = torch.stack(ys, -1) + (0 if D is None else D[:, None] * u)
    return y if z is None else y * silu(z), h


def ours(**arguments):
    return gpuscan.selective_scan(**{"return_last_state": True} | arguments)


def arguments_of(shape, states=16, dtype=torch.float32):
    """As Mamba passes them: the parameters are float32 at least."""
    batch, channels, length = shape
    u, delta, z = torch.randn(3, *shape).to(dtype)
    B, C = torch.randn(2, batch, states, length).to(dtype)
    wide = torch.promote_types(dtype, torch.float32)
    D, delta_bias = torch.randn(2, channels, dtype=wide)
    A = -2 * torch.rand(channels, states, dtype=wide)
    tensors = {"u": u, "delta": delta, "A": A, "B": B, "C": C, "D": D, "z": z}
    return tensors | {"delta_bias": delta_bias, "delta_softplus": True}


def mapped(change, arguments, names=None):
    chosen = names or [name for name, x in arguments.items() if torch.is_tensor(x)]
    return arguments | {name: change(arguments[name]) for name in chosen}


def floating(arguments):
    return [name for name, x in arguments.items() if torch.is_tensor(x) and x.is_floating_point()]


def with_gradients(scan, arguments):
    """The result, the last state, and each gradient."""
    names = floating(arguments)
    arguments = mapped(lambda x: x.detach().requires_grad_(), arguments, names)
    y, last = scan(**arguments)
    weights = torch.arange(y.numel(), device=y.device).view(y.shape) % 5 - 2
    loss = (y * weights).sum() + last.square().sum()
    gradients = torch.autograd.grad(loss, [arguments[name] for name in names])
    return [x.detach().cpu() for x in (y, last, *gradients)]


def check(arguments, device):
    found = with_gradients(ours, mapped(lambda x: x.to(device), arguments))
    expected = with_gradients(
        reference, mapped(torch.Tensor.double, arguments, floating(arguments))
    )
    dtype = arguments["u"].dtype
    assert (found[0].dtype, found[1].dtype) == (dtype, torch.promote_types(dtype, torch.float32))
    for x, right in zip(found, expected, strict=True):
        tolerance = max(2 * torch.finfo(x.dtype).eps, 50 * torch.finfo(found[1].dtype).eps)
        assert_close(x.double(), right, rtol=0, atol=tolerance * right.abs().max().item())


@pytest.mark.parametrize("dtype", [torch.bfloat16, slow(torch.float32)])
def test_as_mamba_calls_it(backend, dtype):
    check(arguments_of((2, 40, 80), dtype=dtype), backend)


@pytest.mark.parametrize(
    ("backend", "seed"),
    seeds(0, cpu=(0, 10), emulated=(0, 10), cuda=(48, 48)),
    indirect=["backend"],
)
def test_random_calls(backend, seed):
    draw = random.Random(seed)
    groups, states = draw.choice([1, 2, 3]), draw.choice([1, 4, 7, 8, 16, 16, 16, 20, 64, 256])
    shape = batch, channels, length = (
        draw.choice([1, 3]),
        groups * draw.choice([1, 5, 32, 50]),
        draw.choice([1, 15, 64, 101]),
    )
    dtype = draw.choice([torch.float16, torch.bfloat16, torch.float32, torch.float64])
    arguments = arguments_of(shape, states, dtype)
    forms = (channels, states), (batch, states, length), (batch, groups, states, length)
    arguments |= {name: torch.randn(draw.choice(forms)).to(dtype) for name in "BC"}
    arguments["carry"] = torch.randn(batch, channels, states, dtype=arguments["A"].dtype)
    arguments["resets"] = torch.rand(draw.choice([(length,), (batch, length)])) < 0.1
    for name in ("D", "z", "delta_bias", "delta_softplus", "carry", "resets"):
        if draw.random() < 0.4:
            del arguments[name]
    if "delta_softplus" not in arguments:
        arguments = mapped(torch.abs, arguments, {"delta", "delta_bias"} & set(arguments))
    for name in ("u", "delta", "A", "B", "C"):
        if draw.random() < 0.4:
            arguments[name] = arguments[name].mT.contiguous().mT
    check(arguments, backend)


def between(arguments, begin, end):
    return mapped(lambda x: x[..., begin:end], arguments, ALONG_TIME)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_bits_do_not_depend_on_chunks_batch_or_layout(backend, dtype):
    arguments = mapped(lambda x: x.to(backend), arguments_of((3, 40, 100), dtype=dtype))
    whole, last = ours(**arguments)
    state = None
    for begin, end in itertools.pairwise([0, 37, 96, 97, 98, 99, 100]):
        y, state = ours(**between(arguments, begin, end), carry=state)
        assert_same(y, whole[..., begin:end])
    assert_same(state, last)
    assert_same(ours(**mapped(lambda x: x[1:2], arguments, ALONG_TIME))[0], whole[1:2])
    y, state = ours(**mapped(lambda x: x.mT.contiguous().mT, arguments, ALONG_TIME))
    assert y.mT.is_contiguous() and whole.is_contiguous()
    assert_same(y, whole)
    assert_same(state, last)


@pytest.mark.slow
@pytest.mark.parametrize("is_channels_last", [False, True])
def test_packed_sequences_have_the_bits_of_separate_ones(backend, is_channels_last):
    bounds, arguments = [0, 21, 21, 22, 90], arguments_of((2, 40, 90))
    if is_channels_last:
        arguments = mapped(lambda x: x.mT.contiguous().mT, arguments, ALONG_TIME)
    arguments |= {"carry": torch.randn(2, 40, 4, 16), "offsets": torch.tensor(bounds)}
    arguments = mapped(lambda x: x.to(backend), arguments)

    def one_by_one(carry, offsets, **arguments):
        spans = enumerate(itertools.pairwise(bounds))
        pieces = [ours(**between(arguments, *span), carry=carry[:, :, n]) for n, span in spans]
        return torch.cat([y for y, _ in pieces], -1), torch.stack([h for _, h in pieces], 2)

    found = with_gradients(ours, arguments | {"return_last_state": "segments"})
    expected = with_gradients(one_by_one, arguments)
    assert_close(found[:2], expected[:2], rtol=0, atol=0)
    assert_close(found[2:], expected[2:], rtol=1e-4, atol=1e-3)

    offsets, _ = arguments.pop("offsets"), arguments.pop("carry")
    starts = torch.isin(torch.arange(90, device=backend), offsets)
    assert_same(ours(**arguments, resets=starts)[0], ours(**arguments, offsets=offsets)[0])


@pytest.mark.slow
def test_softplus_of_extreme_steps(backend):
    arguments = arguments_of((1, 4, 6))
    arguments["delta"][0, :] = torch.tensor([-1e4, -30, 19, 25, 200, 1e4])
    check(arguments, backend)


class Mixer(torch.nn.Module):
    def forward(self, arguments, offsets):
        u = gpuscan.selective_scan(*arguments[:5], delta_softplus=True)  # another Loop
        return gpuscan.selective_scan(u, *arguments[1:], True, "segments", offsets=offsets)


def packed(length, device, states):
    """Each test has its own number of states, so that it is the first to ask for its Loop."""
    tensors = [*arguments_of((2, 6, length), states).values()][:-1]
    return [x.to(device) for x in tensors], torch.tensor([0, 4, length], device=device)


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_compiled_with_changing_lengths(device, compiler):
    compiled = torch.compile(Mixer(), backend=compiler, fullgraph=True, dynamic=True)
    for length, states in ((9, 10), (50, 10), (50, 11)):
        leaves, offsets = packed(length, device, states)
        leaves, found = [x.requires_grad_() for x in leaves], []
        for y, last in (compiled(leaves, offsets), Mixer()(leaves, offsets)):
            found.append((y, last, torch.autograd.grad(y.square().sum() + last.sum(), leaves)))
        assert_close(*found)


@pytest.mark.slow
def test_exported(device):
    file, any_length = io.BytesIO(), {2: torch.export.Dim.DYNAMIC}
    example, arguments = packed(9, device, 12), packed(50, device, 12)
    shapes = [any_length if x.ndim == 3 else None for x in example[0]], None
    torch.export.save(torch.export.export(Mixer(), example, dynamic_shapes=shapes), file)
    restored = torch.export.load(io.BytesIO(file.getvalue())).module()
    assert_close(restored(*arguments), Mixer()(*arguments), rtol=0, atol=0)


@pytest.mark.slow
def test_a_gradient_for_each_sample(device):
    arguments = mapped(lambda x: x.to(device), arguments_of((3, 6, 20), 13))

    def gradients(scan):
        def loss(A, sample):
            return scan(**arguments | mapped(lambda x: x[None], sample) | {"A": A})[0].sum()

        samples = {name: arguments[name] for name in ALONG_TIME}
        return torch.vmap(torch.func.grad(loss), (None, 0))(arguments["A"], samples)

    assert_close(gradients(ours), gradients(reference), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"A": torch.ones(6, 16, dtype=torch.cfloat)}, "write a Loop for a complex state"),
        ({"u": torch.ones(2, 6, 9).int()}, r"use \.float\(\)"),
        ({"D": 1.0}, "D must be a dense tensor, not float"),
        ({"u": torch.ones(6, 9)}, r"u must be \(batch, channels, length\)"),
        ({"A": torch.ones(6, 257)}, "N from 1 to 256"),
        ({"B": torch.ones(2, 9, 16)}, r"B has shape \(2, 9, 16\).*\(batch, N, length\)"),
        ({"C": torch.ones(2, 4, 16, 9)}, "4 groups, which must divide the 6 channels"),
        ({"B": torch.ones(2, 2, 16, 9), "C": torch.ones(2, 3, 16, 9)}, "B has shape"),
        ({"delta": torch.ones(2, 6, 1)}, "delta has shape"),
        ({"carry": torch.ones(2, 6, 1, 16)}, r"carry has shape .*\(batch, channels, N\)"),
        ({"resets": torch.ones(6, 9).bool()}, "resets has shape"),
        ({"return_last_state": "segments"}, "with offsets="),
        ({"return_last_state": "last"}, "return_last_state must be"),
    ],
)
def test_mistakes(changes, words):
    with pytest.raises((TypeError, ValueError), match=words):
        ours(**arguments_of((2, 6, 9)) | changes)
