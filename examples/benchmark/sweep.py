"""Seeded random calls over every function, dtype, layout and option."""

import itertools
import math
import random
from typing import NamedTuple

import torch
from cases import Case
from torch import Tensor

import gpuscan

SCANS = ("cumsum", "cumprod", "cummax", "cummin", "logcumsumexp", "linear_recurrence")
REDUCTIONS = ("sum", "prod", "mean", "amax", "amin", "argmax", "argmin", "logsumexp")
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INTEGERS = (torch.bool, torch.int8, torch.int32, torch.int64)

_FEWEST_BYTES, _MOST_BYTES = 64e6, 400e6  # of one input
_SEGMENT = 100  # elements, on average
_CHECKED = 2000  # results of one line


class Draw(NamedTuple):
    function: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    dim: int
    option: str = "plain"
    order: tuple[int, ...] = ()  # of the dims in memory, slowest first, if they are permuted

    @property
    def name(self) -> str:
        words = [self.function, str(self.dtype)[6:], f"{self.shape} dim {self.dim}"]
        option = f"dims in the order {self.order}" if self.order else self.option
        return " ".join(words) + f", {option}" * (option != "plain")

    @property
    def keyword(self) -> str:
        return self.option.removeprefix("broadcast ")

    def _values(self, device: str, are_factors: bool) -> Tensor:
        order = self.order or range(len(self.shape))
        values = torch.empty_permuted(self.shape, list(order), device=device).normal_()
        # Factors of 1 and -1 keep a product finite, however long.
        return (torch.where(values < 0, -1.0, 1.0) if are_factors else values).to(self.dtype)

    def make(self, device: str = "cuda") -> tuple[Tensor, ...]:
        """The inputs, and then the option's tensor."""
        tensors = [self._values(device, True)] if self.function == "linear_recurrence" else []
        tensors.append(self._values(device, "prod" in self.function))
        if self.keyword in ("mask", "resets"):
            shape = self.shape if self.keyword == self.option else (*self.shape[:-1], 1)
            share = 0.9 if self.keyword == "mask" else 1 / _SEGMENT
            tensors.append(torch.rand(shape, device=device) < share)
        elif self.option == "offsets":
            length = self.shape[self.dim]
            cuts = torch.randint(length, (length // _SEGMENT + 3,), device=device)
            cuts[0], cuts[1] = 0, length
            tensors.append(cuts.sort().values)
        return tuple(tensors)

    def ours(self, *tensors: Tensor):
        options = {"reverse": True} if self.option == "reverse" else {}
        if self.keyword in ("mask", "resets", "offsets"):
            *tensors, options[self.keyword] = tensors
        return getattr(gpuscan, self.function)(*tensors, self.dim, **options)

    def eager(self, x: Tensor):
        return getattr(torch, self.function)(x, self.dim)

    def _line(self, tensor: Tensor) -> Tensor:
        """The last one, in the direction of the scan."""
        line = tensor.movedim(self.dim, -1)[(-1,) * (len(self.shape) - 1)]
        return line.flip(0) if self.option == "reverse" else line

    def checked(self, result: Tensor) -> Tensor:
        is_total = result.ndim < len(self.shape)
        return self._line(result.unsqueeze(self.dim) if is_total else result)[:_CHECKED]

    def _of_segment(self, first: int, x: Tensor, gates: Tensor, kept: Tensor) -> Tensor:
        if self.function == "linear_recurrence":
            steps = zip(gates.where(kept, 1).tolist(), x.where(kept, 0).tolist())
            states = itertools.accumulate(steps, lambda h, step: step[0] * h + step[1], initial=0)
            return x.new_tensor(list(states)[1:])
        if self.function == "mean":
            return x[kept].mean()
        losers = {"prod": 1, "min": math.inf, "max": -math.inf, "exp": -math.inf, "sum": 0}
        identity = next(losers[end] for end in losers if self.function.endswith(end))
        padded = torch.cat([x.where(kept, identity), x.new_full((1,), identity)])
        found = getattr(torch, self.function)(padded, 0)
        if self.function.startswith("arg"):
            return torch.where(kept.any(), found + first, -1)
        found = found if isinstance(found, Tensor) else found[0]
        return found[:-1] if self.function in SCANS else found

    def reference(self, result: Tensor, *tensors: Tensor) -> Tensor:
        """What `checked` should give, by torch's own operations on each segment."""
        length = self.shape[self.dim]
        length = min(length, _CHECKED) if self.function in SCANS else length
        shaped = tensors[:-1] if self.option == "offsets" else tensors
        lines = [self._line(tensor.expand(self.shape))[:length] for tensor in shaped]
        x, bounds = lines[self.function == "linear_recurrence"].double(), [0, length]
        kept = lines[-1] if self.keyword == "mask" else torch.ones_like(x, dtype=torch.bool)
        if self.option == "resets":
            bounds = [0, *lines[-1].nonzero()[:, 0].tolist(), length]
        elif self.option == "offsets":
            bounds = tensors[-1][: _CHECKED + 1].clamp(max=length).tolist()
            bounds = bounds if self.function in REDUCTIONS else sorted({*bounds})
        parts = [
            self._of_segment(begin, *(line[begin:end] for line in (x, lines[0], kept)))
            for begin, end in itertools.pairwise(bounds)
        ]
        return torch.hstack(parts).to(result.dtype)

    def case(self) -> Case:
        torch_has_it = self.option == "plain" and hasattr(torch, self.function)
        eager = self.eager if torch_has_it else None
        fields = {"checked": self.checked, "tolerance": 1e-4}
        return Case(self.name, self.make, self.ours, self.reference, eager, **fields)


def _shape(generator: random.Random, dtype: torch.dtype) -> tuple[int, ...]:
    """Sizes are spread evenly on a log scale."""
    rank, has_round_sizes = generator.choice([1, 2, 2, 3, 3, 4]), generator.random() < 0.5
    while True:
        bits = math.log2(generator.uniform(_FEWEST_BYTES, _MOST_BYTES) / dtype.itemsize)
        weights = [generator.random() ** 2 + 0.03 for _ in range(rank)]
        sides = [max(bits * weight / sum(weights), 1) for weight in weights]
        shape = tuple(2 ** round(side) if has_round_sizes else round(2**side) for side in sides)
        if _FEWEST_BYTES <= math.prod(shape) * dtype.itemsize <= _MOST_BYTES:
            return shape


def draws(count: int, seed: int) -> list[Draw]:
    generator, found = random.Random(seed), []
    for function in itertools.islice(itertools.cycle(SCANS + REDUCTIONS), count):
        dtype = generator.choice(FLOATS + INTEGERS * function.endswith("sum"))
        shape = _shape(generator, dtype)
        options = ["plain", "plain", "mask", "offsets"]
        options += ["resets", "reverse"] * (function in SCANS)
        options += ["broadcast mask", "permuted"] * (len(shape) > 1)
        option, orders = generator.choice(options), list(itertools.permutations(range(len(shape))))
        order = generator.choice(orders[1:]) if option == "permuted" else ()
        found.append(Draw(function, dtype, shape, generator.randrange(len(shape)), option, order))
    return found


# One of each kind that is hard to make quick.
CORNERS = [
    *(Draw(name, torch.float32, (128, 4096, 4095), 1) for name in ("sum", "mean", "argmax")),
    Draw("sum", torch.bfloat16, (28, 5767458), 0),
    Draw("cumprod", torch.float16, (129, 1154452), 0),
    Draw("sum", torch.bfloat16, (239478, 5, 58, 3), 0),
    Draw("sum", torch.bool, (229, 9396, 18, 4), 3, "permuted", (3, 2, 1, 0)),
    Draw("linear_recurrence", torch.float32, (4, 262144, 64), 2, "permuted", (2, 1, 0)),
    Draw("argmax", torch.bfloat16, (2, 1024, 65536), 1, "offsets"),
    Draw("sum", torch.bfloat16, (81_000_000,), 0, "offsets"),
    Draw("cummax", torch.bfloat16, (2780376, 36), 0, "resets"),
    Draw("linear_recurrence", torch.float32, (16777216, 4), 0),
    Draw("linear_recurrence", torch.bfloat16, (37734578, 5), 0, "resets"),
    Draw("cumsum", torch.bfloat16, (145148612,), 0, "reverse"),
    Draw("cumprod", torch.bfloat16, (16777216, 8), 0),
    Draw("sum", torch.int64, (3628, 299, 41), 0, "broadcast mask"),
    Draw("mean", torch.bfloat16, (5523, 90, 353), 0, "broadcast mask"),
    Draw("mean", torch.float16, (848, 8, 791, 19), 0),
    Draw("logcumsumexp", torch.bfloat16, (160332226,), 0),
    Draw("logcumsumexp", torch.float64, (23857445,), 0, "reverse"),
    Draw("logcumsumexp", torch.float64, (4096, 128, 64), 1),
    Draw("logcumsumexp", torch.bfloat16, (4096, 32768), 1, "resets"),
]
