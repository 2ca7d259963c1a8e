"""What is timed of the operations that models build from sums."""

import torch
from cases import Case, like_torch, rand, restarted, segments

import gpuscan

N, ROWS = 2**26, (4096, 16384)


def _in_torch(total, x, offsets):
    """Each element's segment's total."""
    found = torch.segment_reduce(x, total, offsets=offsets, unsafe=True)
    return found.repeat_interleave(offsets.diff(), 0, output_size=len(x))


def _softmax(x, offsets):
    powers = (x - _in_torch("max", x, offsets)).exp()
    return powers / _in_torch("sum", powers, offsets)


def _softmax_by_offsets(name: str, *shape: int, mean_length: int) -> Case:
    return like_torch(
        f"softmax {name}, offsets, segments of {mean_length}",
        lambda: (rand(*shape), segments(shape[0], shape[0] // mean_length)),
        lambda x, offsets: gpuscan.softmax(x, 0, offsets=offsets),
        _softmax,
        0.65,
        compile=False,
    )


def _variance_by_offsets(_, x, offsets):
    counts = offsets.diff()
    sums, squares = (torch.segment_reduce(values, "sum", offsets=offsets) for values in (x, x * x))
    return torch.where(counts > 1, (squares - sums * sums / counts) / (counts - 1), torch.nan)


def _masked_variance(_, x, mask):
    mean = (x * mask).sum(1, True) / mask.sum(1, True)
    return ((x - mean) * mask).square().sum(1) / (mask.sum(1) - 1)


def _plain(name: str, shape, dim: int, eager, target, dtype=torch.float32) -> Case:
    words = f"{name} {'2^26' if shape == (N,) else f'{shape} dim {dim}'}"
    return like_torch(
        words + " bfloat16" * (dtype == torch.bfloat16),
        lambda: (rand(*shape, dtype=dtype),),
        lambda x: getattr(gpuscan, name)(x, dim),
        lambda x: eager(x, dim),
        target,
        compile=False,
    )


def _cdf(x, dim):
    sums = x.cumsum(dim)
    return sums / sums[..., -1:]


def listed() -> list[Case]:
    def masked():
        return rand(*ROWS), rand(*ROWS) < 0.9

    def ragged():
        return rand(N), segments(N, N // 100)

    def carried(x, **options):
        return gpuscan.cumsum(x, carry=0.0, return_carry=True, **options)

    def packed(length, *lines, count):
        return rand(length, *lines), segments(length, count), 0 * rand(count, *lines)

    def by_segment(x, offsets, carry):
        return gpuscan.cumsum(x, 0, offsets=offsets, carry=carry, return_carry="segments")

    def first_line(result, x, offsets, carry):
        return restarted(result, x.reshape(len(x), -1)[:, 0], offsets)

    def jagged(x, offsets):
        return gpuscan.cumsum(torch.nested.nested_tensor_from_jagged(x, offsets), 1).values()

    return [
        _plain("var", (N,), 0, torch.var, 0.85),
        _plain("var_mean", ROWS, 1, torch.var_mean, 0.85),
        _plain("var_mean", ROWS, 0, torch.var_mean, 0.85),
        _plain("var", (4096, 32768), 1, torch.var, 0.85, torch.bfloat16),
        Case(f"var {ROWS} dim 1, mask", masked, lambda x, mask: gpuscan.var(x, 1, mask=mask),
             _masked_variance, target=0.85),
        Case("var 2^26, offsets, segments of 100", ragged, lambda x, at: gpuscan.var(x, offsets=at),
             _variance_by_offsets, target=0.85),
        like_torch(f"sum {ROWS} dim 1, weights", lambda: (rand(*ROWS), rand(*ROWS)),
                   lambda x, w: gpuscan.sum(x, 1, weights=w), lambda x, w: (x * w).sum(1),
                   compile=False),
        _softmax_by_offsets("2^26", N, mean_length=100),
        _softmax_by_offsets("(8388608, 8) dim 0", N // 8, 8, mean_length=100),
        like_torch(f"softmax {ROWS} dim 1, mask", masked,
                   lambda x, mask: gpuscan.softmax(x, mask=mask),
                   lambda x, mask: torch.where(mask, x, -torch.inf).softmax(1), compile=False),
        _plain("cdf", (N,), 0, _cdf, 0.55),
        _plain("cdf", (1024, 50257), 1, _cdf, 0.55),
        Case(f"cumsum {ROWS} dim 1, carry", lambda: (rand(*ROWS),), carried,
             lambda _, x: x.cumsum(1)),
        Case("cumsum 2^26, carry and resets", lambda: (rand(N), rand(N) < 0.01),
             lambda x, flags: carried(x, resets=flags), restarted),
        Case("cumsum 2^26, carry and offsets", ragged,
             lambda x, at: carried(x, offsets=at), restarted, target=0.85),
        Case("cumsum 2^26, a carry for each segment of 100", lambda: packed(N, count=N // 100),
             by_segment, first_line),
        Case("cumsum (65536, 1024) dim 0, a carry for each of 64 segments",
             lambda: packed(65536, 1024, count=64), by_segment, first_line,
             checked=lambda result: result[:, 0]),
        Case("cumsum 2^26, jagged", ragged, jagged, restarted),
    ]  # fmt: skip
