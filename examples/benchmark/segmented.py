"""What is timed of softmax, segments and groups."""

import functools
import itertools

import torch
from cases import Case, like_torch
from torch import Tensor

import gpuscan

ELEMENTS, MEAN_LENGTH = 80_000_000, 20
DTYPES, WIDTHS, SPREADS = (torch.float32, torch.bfloat16), (1, 8, 48, 128), ("even", "skewed")
ROW_LENGTHS = (32, 200, 1024, 4096, 5000, 16384, 32768, 50257, 128256, 2**20)
ROW_BYTES_ON_CHIP = 65536  # rows up to this have a target share; longer ones only peers
# How far behind its quickest peer a case may be, as a ratio of times.
MOST_RATIO_OF_ROWS, MOST_RATIO_OF_SEGMENTS = 1.03, 1.0


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _of_rows(function: str, length: int, dtype: torch.dtype) -> Case:
    shape = (2**26 // length, length)
    case = like_torch(
        f"{function} {_name(dtype)} {shape}",
        lambda: (torch.randn(shape, dtype=dtype, device="cuda"),),
        getattr(gpuscan, function),
        lambda x: getattr(torch, function)(x, -1),
        target=0.90 if length * dtype.itemsize <= ROW_BYTES_ON_CHIP else None,
    )
    case.most_ratio = MOST_RATIO_OF_ROWS
    return case


def rows() -> list[Case]:
    cases = [_of_rows("softmax", n, dtype) for dtype in DTYPES for n in ROW_LENGTHS]
    return cases + [_of_rows("log_softmax", n, dtype) for dtype in DTYPES for n in (4096, 50257)]


def index_of(length: int, spread: str) -> Tensor:
    """Even: every group is as likely. Skewed: a quarter have elements, by Zipf's law."""
    count = length // MEAN_LENGTH
    if spread == "even":
        return torch.randint(count, (length,), device="cuda")
    ranks = (count // 4) ** torch.rand(length, dtype=torch.float64, device="cuda")
    return torch.randperm(count, device="cuda")[ranks.long() - 1]


@functools.lru_cache(maxsize=1)
def _made_beforehand(index: Tensor) -> gpuscan.Groups:
    return gpuscan.Groups(index, len(index) // MEAN_LENGTH)


def _sorted_index(offsets: Tensor, length: int) -> Tensor:
    return torch.bucketize(torch.arange(length, device="cuda"), offsets[1:], right=True)


def _sums(x: Tensor, index: Tensor) -> Tensor:
    return x.new_zeros(len(x) // MEAN_LENGTH, *x.shape[1:]).index_add_(0, index, x)


def _deterministic_sums(x: Tensor, index: Tensor) -> Tensor:
    torch.use_deterministic_algorithms(True)
    try:
        return _sums(x, index)
    finally:
        torch.use_deterministic_algorithms(False)


def _softmax(_, x: Tensor, offsets: Tensor) -> Tensor:
    index = _sorted_index(offsets, len(x))
    return x.exp() / _sums(x.exp(), index)[index]


def _softmax_and_backward(x: Tensor, offsets: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    y = gpuscan.softmax(x.requires_grad_(), 0, offsets=offsets)
    return *torch.autograd.grad(y, x, grad), y.detach()


def _softmax_gradient(_, x: Tensor, offsets: Tensor, grad: Tensor) -> Tensor:
    y, index = _softmax(_, x, offsets), _sorted_index(offsets, len(x))
    return y * (grad - _sums(y * grad, index)[index])


def _variance(_, x: Tensor, offsets: Tensor) -> Tensor:
    index, counts = _sorted_index(offsets, len(x)), offsets.diff().view(-1, *[1] * (x.ndim - 1))
    squares = _sums(x * x, index) - _sums(x, index).square() / counts
    return torch.where(counts > 1, squares / (counts - 1), torch.nan)


def _of_segments(dtype: torch.dtype, width: int, spread: str) -> list[Case]:
    length = ELEMENTS // width
    count, shape = length // MEAN_LENGTH, (length, width) if width > 1 else (length,)

    def values() -> Tensor:
        return torch.randn(shape, dtype=dtype, device="cuda")

    def unsorted() -> tuple[Tensor, Tensor]:
        return values(), index_of(length, spread)

    def packed() -> tuple[Tensor, Tensor]:
        return values(), gpuscan.Groups(index_of(length, spread), count).offsets.long()

    groups_of = functools.partial(gpuscan.Groups, count=count)

    def by_groups(groups_of):
        return lambda x, index: gpuscan.sum(x, 0, groups=groups_of(index))

    def by_offsets(function):
        return lambda x, offsets: function(x, 0, offsets=offsets)

    def segment_reduce(name: str):
        return lambda x, offsets: torch.segment_reduce(x, name, offsets=offsets, unsafe=True)

    def case(name: str, *fields, **options) -> Case:
        return Case(f"{name}: {_name(dtype)}, {spread}, {width}", *fields, **options)

    def sums_by_offsets(_, x: Tensor, offsets: Tensor) -> Tensor:
        return _sums(x, _sorted_index(offsets, length))

    def sums_by_index(_, x: Tensor, index: Tensor) -> Tensor:
        return _sums(x, index)

    maxima, ahead = segment_reduce("max"), {"most_ratio": MOST_RATIO_OF_SEGMENTS}
    return [
        case("softmax", packed, by_offsets(gpuscan.softmax), _softmax, target=0.65),
        case("softmax with backward", lambda: (*packed(), values()), _softmax_and_backward,
             _softmax_gradient, target=0.55, moved=lambda x: 5 * x[0].nbytes + 2 * x[1].nbytes),
        case("var", packed, by_offsets(gpuscan.var), _variance, target=0.70),
        case("sum", packed, by_offsets(gpuscan.sum), sums_by_offsets, segment_reduce("sum"),
             **ahead),
        case("amax", packed, by_offsets(gpuscan.amax), lambda _, x, at: maxima(x, at), maxima,
             **ahead),
        case("sum by groups", unsorted, by_groups(_made_beforehand), sums_by_index, _sums, **ahead),
        case("sum by new groups", unsorted, by_groups(groups_of), sums_by_index,
             _deterministic_sums, **ahead),
    ]  # fmt: skip


def segments() -> list[Case]:
    grid = itertools.product(DTYPES, SPREADS, WIDTHS)
    return [case for dtype, spread, width in grid for case in _of_segments(dtype, width, spread)]
