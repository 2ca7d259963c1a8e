"""What is timed. Inputs are float32 unless a name says otherwise."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

import gpuscan


@dataclass
class Case:
    name: str
    make: Callable[[], tuple[Tensor, ...]]
    ours: Callable[..., object]
    # From our result and the inputs in float64, the result that ours should be close to.
    reference: Callable[..., Tensor]
    eager: Callable[..., object] | None = None
    compile: bool = False
    cub: str | None = None
    target: float | None = None  # share of copy speed
    most_ratio: float | None = None  # of its time to its quickest peer's
    moved: Callable[..., int] | None = None  # the least bytes, if not those of inputs and results
    checked: Callable[[Tensor], Tensor] = lambda result: result  # the part that `reference` gives
    tolerance: float = 1e-5  # of the relative error, unless the dtype's own is larger


def rand(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.rand(shape, device="cuda", dtype=dtype)


def label(shape: tuple[int, ...], dim: int) -> str:
    if len(shape) > 1:
        return f"{shape} dim {dim}"
    return f"2^{shape[0].bit_length() - 1}" if shape[0].bit_count() == 1 else f"{shape[0]:,}"


def cumsum(shape: tuple[int, ...], dim: int = 0, dtype=torch.float32, **fields) -> Case:
    return Case(
        f"cumsum {label(shape, dim)}" + " bfloat16" * (dtype == torch.bfloat16),
        lambda: (rand(*shape, dtype=dtype),),
        lambda x: gpuscan.cumsum(x, dim),
        # torch is quick only along the last dim.
        lambda _, x: x.movedim(dim, -1).contiguous().cumsum(-1).movedim(-1, dim),
        **{"eager": lambda x: x.cumsum(dim)} | fields,
    )


def total(n: int, wide: bool = False) -> Case:
    accumulate = torch.float64 if wide else None
    return Case(
        f"sum {label((n,), 0)}" + " in float64" * wide,
        lambda: (rand(n),),
        lambda x: gpuscan.sum(x, accumulate=accumulate),
        lambda _, x: x.sum(),
        lambda x: x.sum(dtype=accumulate),
        cub="sum64" if wide else "sum",
    )


def recurrence(shape: tuple[int, ...], dim: int, target: float) -> Case:
    def one_step(h, a, b):
        before = h.double().roll(1, dim)
        before.select(dim, 0).zero_()
        return a * before + b

    return Case(
        f"recurrence {label(shape, dim)}",
        lambda: (rand(*shape), rand(*shape)),
        lambda a, b: gpuscan.linear_recurrence(a, b, dim),
        one_step,
        target=target,
    )


def recurrence_with_backward(shape: tuple[int, ...], dim: int) -> Case:
    def ours(a, b, grad):
        h = gpuscan.linear_recurrence(a.requires_grad_(), b.requires_grad_(), dim)
        return (*torch.autograd.grad(h, (b, a), grad), h.detach())

    def one_step(adjoint, a, b, grad):
        after = (a * adjoint).roll(-1, dim)
        after.select(dim, -1).zero_()
        return grad + after

    name = f"recurrence {label(shape, dim)}, forward and backward"
    return Case(
        name,
        lambda: tuple(rand(*shape) for _ in "abg"),
        ours,
        one_step,
        moved=lambda x: 8 * x[0].nbytes,
    )


def segments(n: int, count: int) -> Tensor:
    cuts = torch.randint(n, (count - 1,), device="cuda").sort().values
    return torch.cat([cuts.new_zeros(1), cuts, cuts.new_full((1,), n)])


def restarted(_, x: Tensor, starts: Tensor) -> Tensor:
    if starts.dtype != torch.bool:
        starts = torch.zeros_like(x, dtype=torch.bool).index_fill(0, starts[:-1], True)
    sums, first = x.cumsum(0), torch.cat([x.new_zeros(1).long(), starts.nonzero()[:, 0]])
    return sums - (sums - x)[first][starts.cumsum(0)]


def segment_cases(n: int, words: str, count: int, targets=(None, None)) -> list[Case]:
    def make():
        return rand(n), segments(n, count)

    def reference(_, x, offsets):
        return torch.cat([x.new_zeros(1), x.cumsum(0)])[offsets].diff()

    def torch_sum(x, offsets):
        return torch.segment_reduce(x, "sum", offsets=offsets, unsafe=True)

    return [
        Case(f"cumsum 2^26, offsets, {words}", make, lambda x, at: gpuscan.cumsum(x, offsets=at),
             restarted, target=targets[0]),
        Case(f"sum 2^26, offsets, {words}", make, lambda x, at: gpuscan.sum(x, offsets=at),
             reference, torch_sum, target=targets[1]),
    ]  # fmt: skip


def like_torch(name: str, make, ours, eager, target=None, compile=True) -> Case:
    def reference(_, *inputs):
        result = eager(*inputs)
        return result if isinstance(result, Tensor) else result[0]

    return Case(name, make, ours, reference, eager, compile, target=target)


def sums() -> list[Case]:
    sizes = 1_638_400, 6_553_600, 13_107_200, 2**24, 52_428_800, 2**27, 2**28
    return [total(size, wide) for wide in (False, True) for size in sizes]


def listed() -> list[Case]:
    n, bfloat16 = 2**26, torch.bfloat16
    shaped = functools.partial(cumsum, compile=True)
    addition = gpuscan.Operator("a + b", 0)

    def line():
        return (rand(n),)

    return [
        *(cumsum((2**power,), cub="scan") for power in (18, 20, 22)),
        cumsum((2**24,), cub="scan", target=0.83),
        cumsum((2**26,), cub="scan"),
        cumsum((10**8 + 7,), cub="scan", target=0.88),
        cumsum((2**28,), cub="scan", target=0.92),
        total(2**28),
        shaped((32768, 8192), 1, target=0.90),
        shaped((32768, 8192), 1, bfloat16, target=0.80),
        shaped((4194304, 32), 1, target=0.95),
        shaped((8, 4194304), 1, target=0.85),
        shaped((64, 131072), 1, target=0.75),
        shaped((256, 50257), 1, target=0.70),
        shaped((2048, 50257), 1, bfloat16),
        shaped((16, 4096, 2048), 1, target=0.80),
        shaped((1048576, 256), 0, target=0.65),
        shaped((4194304, 8), 0, target=0.60),
        shaped((2**28,), 0, bfloat16, target=0.80),
        like_torch("cumsum 2^26, reversed and exclusive", line,
                   lambda x: gpuscan.cumsum(x, reverse=True, exclusive=True),
                   lambda x: x.flip(0).cumsum(0).flip(0) - x, 0.85),
        like_torch("cummax 2^26", line, gpuscan.cummax, lambda x: x.cummax(0), 0.75),
        like_torch("logcumsumexp 2^26", line, gpuscan.logcumsumexp,
                   lambda x: x.logcumsumexp(0), 0.40),
        like_torch("sum (16384, 16384) dim 0, bool mask",
                   lambda: (rand(16384, 16384), rand(16384, 16384) < 0.5),
                   gpuscan.masked_sum, lambda x, mask: torch.where(mask, x, 0).sum(0), 0.90),
        like_torch("cumsum (1048576, 256) dim 0, bool to int32",
                   lambda: (rand(1048576, 256) < 0.1,),
                   lambda x: gpuscan.cumsum(x, 0, dtype=torch.int32),
                   lambda x: x.cumsum(0, dtype=torch.int32), compile=False),
        like_torch("amax (2048, 50257) dim 1 bfloat16",
                   lambda: (rand(2048, 50257, dtype=bfloat16),),
                   lambda x: gpuscan.amax(x, 1), lambda x: x.amax(1), compile=False),
        like_torch("sum (256, 64, 56, 56) dims 0, 2, 3", lambda: (rand(256, 64, 56, 56),),
                   lambda x: gpuscan.sum(x, (0, 2, 3)), lambda x: x.sum((0, 2, 3)), compile=False),
        like_torch("sum of all of a transposed (8192, 8192)", lambda: (rand(8192, 8192).T,),
                   gpuscan.sum, torch.sum, compile=False),
        Case("cumsum 2^26, resets, segments of 100", lambda: (rand(n), rand(n) < 0.01),
             lambda x, flags: gpuscan.cumsum(x, resets=flags), restarted, target=0.75),
        *segment_cases(n, "segments of 100", n // 100, (0.70, 0.60)),
        *segment_cases(n, "segments of 4", n // 4),
        *segment_cases(n, "one segment", 1),
        recurrence((8, 1536, 4096), 2, 0.92),
        recurrence_with_backward((8, 1536, 4096), 2),
        recurrence((4, 64, 262144), 2, 0.85),
        recurrence((16, 4096, 1024), 1, 0.80),
        recurrence_with_backward((16, 4096, 1024), 1),
        like_torch("scan 2^26, Operator('a + b', 0)", line, lambda x: gpuscan.scan(x, addition),
                   lambda x: x.cumsum(0), compile=False),
    ]  # fmt: skip
