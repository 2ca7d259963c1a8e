"""Seeded random calls over shape, stride, dtype and options, each with its oracle's answer."""

import math
import random

import torch

import gpuscan

from . import oracle

SCANS = {
    "cumsum": "sum",
    "cumprod": "prod",
    "cummax": "cummax",
    "cummin": "cummin",
    "logcumsumexp": "logsumexp",
    "linear_recurrence": "recurrence",
}
REDUCTIONS = {name: name for name in ("sum", "prod", "argmax", "argmin", "logsumexp")}
REDUCTIONS |= {"mean": "sum", "amax": "argmax", "amin": "argmin"}
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
# torch has too few operations on the wider unsigned types to be their oracle.
DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, *FLOATS]


class RandomCall:
    def __init__(self, seed, device, most_elements=40_000):
        self.random, self.device = random.Random(seed), device
        self.generator = torch.Generator().manual_seed(seed)
        pick, chance = self.random.choice, self.chance
        self.name = pick([*SCANS, "cumsum", "cumsum"] if chance(0.6) else [*REDUCTIONS, "sum"])
        self.operator = (SCANS | REDUCTIONS)[self.name]
        only_floats = self.name == "mean" or self.operator in ("logsumexp", "recurrence")
        dtype = torch.float32 if chance(0.4) else pick(FLOATS if only_floats else DTYPES)
        self.shape = shape = self.random_shape(most_elements)
        self.dims = (self.random.randrange(len(shape)),)
        self.inputs = (self.tensor(shape, dtype),)
        if self.operator == "recurrence":
            self.inputs = (self.tensor(self.broadcastable(shape), dtype, "prod"), *self.inputs)

        widens = self.operator in ("sum", "prod") and not dtype.is_floating_point
        self.result = torch.int64 if widens else dtype
        self.state = torch.float32 if dtype in FLOATS and dtype.itemsize == 2 else self.result
        self.options, self.extras = {}, {}  # the oracle takes the first
        if dtype in FLOATS and chance(0.15):
            self.state = self.extras["accumulate"] = torch.float64
        if chance(0.35):
            self.options["mask"] = self.flags(0.7)
        if chance(0.25):
            self.options["offsets"] = self.offsets(shape[self.dims[0]])
        if self.name in SCANS:
            self.add_scan_options()
        elif "offsets" not in self.options and chance(0.5):
            count = self.random.randint(1, len(shape))
            self.dims = tuple(sorted(self.random.sample(range(len(shape)), count)))
        if chance(0.6):
            warps = pick([1, 2, 4, 8])
            strategy = pick(["lookback", "lookback", "persistent", "two_pass"])
            self.extras["config"] = gpuscan.Config(strategy, warps * 32 * pick([1, 4, 16]), warps)
        if "mask" in self.options and self.options["mask"].numel() < 3000 and chance(0.4):
            self.extras["mask"] = gpuscan.StaticMask(self.options["mask"])

    def chance(self, probability):
        return self.random.random() < probability

    def random_shape(self, most_elements):
        shape = []
        for _ in range(self.random.choice([1, 2, 2, 3, 3, 4])):
            room = most_elements // math.prod(shape)
            size = int(room ** self.random.uniform(0.2, 1))
            shape.append(max(size // 8 * 8, 1) if size > 8 and self.chance(0.5) else max(size, 1))
        self.random.shuffle(shape)
        return tuple(shape)

    def broadcastable(self, shape):
        kept = [1 if self.chance(0.3) else size for size in shape]
        return tuple(kept[self.random.randrange(len(kept) + 1) if self.chance(0.3) else 0 :])

    def strided(self, values):
        """The same values, perhaps permuted, sliced and misaligned in memory."""
        order = list(range(values.ndim))
        if self.chance(0.3):
            self.random.shuffle(order)
        steps = [2 if self.chance(0.1) else 1 for _ in order]
        strides, size = [0] * values.ndim, 1
        for dim, step in zip(reversed(order), steps):
            strides[dim], size = size * step, size * step * values.shape[dim]
        start = self.random.choice([0, 0, 0, 1, 2])
        memory = torch.zeros(size + start, dtype=values.dtype, device=self.device)
        return memory.as_strided(values.shape, strides, start).copy_(values)

    def tensor(self, shape, dtype, operator=None):
        values = torch.randn(shape, generator=self.generator, dtype=torch.float64)
        if (operator or self.operator) == "prod" and dtype in FLOATS:
            values = 1 + values / 100
        elif dtype not in FLOATS or self.operator[:3] in ("cum", "arg"):
            values = (values * 20).long() if dtype != torch.bool else values > 1  # with ties
        return self.strided(values.to(dtype))

    def flags(self, share):
        values = torch.rand(self.broadcastable(self.shape), generator=self.generator) < share
        return self.strided(values.to(self.random.choice([torch.bool] * 3 + DTYPES)))

    def offsets(self, length):
        count = int((3 * length) ** self.random.random())
        cuts = torch.randint(length + 1, (count,), generator=self.generator).sort().values
        offsets = torch.cat([torch.tensor([0]), cuts, torch.tensor([length])])
        return offsets.to(self.device, self.random.choice([torch.int32, torch.int64]))

    def add_scan_options(self):
        self.options |= {"exclusive": self.chance(0.3), "reverse": self.chance(0.4)}
        if self.chance(0.25):
            self.options["resets"] = self.flags(self.random.choice([0.001, 0.05, 0.5]))
        if self.chance(0.35):
            lines = [size for dim, size in enumerate(self.shape) if dim != self.dims[0]]
            self.options["initial"] = self.tensor(self.broadcastable(lines), self.result)
        if not (self.options["exclusive"] or {"resets", "offsets"} & set(self.options)):
            self.options["include_initial"] = self.chance(0.3)

    def run(self):
        dim = self.dims[0] if self.name in SCANS else self.dims
        results = getattr(gpuscan, self.name)(*self.inputs, dim, **self.options | self.extras)
        return (results,) if torch.is_tensor(results) else tuple(results)

    def expected(self):
        if self.name in SCANS:
            fields = oracle.scan(self.operator, self.inputs, *self.dims, self.state, **self.options)
        else:
            fields = oracle.reduce(
                self.operator, self.inputs, self.dims, self.state, **self.options
            )
        if self.name == "mean":
            ones = (torch.ones(self.shape),)
            fields = (
                fields[0] / oracle.reduce("sum", ones, self.dims, self.state, **self.options)[0],
            )
        if self.name.startswith("arg"):
            return fields[1:]
        value = fields[self.operator == "recurrence"].to(self.result)
        return (value, fields[1]) if self.operator.startswith("cum") else (value,)

    def check(self, results):
        for actual, expected in zip(results, self.expected(), strict=True):
            if self.operator == "logsumexp":
                torch.testing.assert_close(
                    actual.cpu(), expected, rtol=8 * torch.finfo(self.result).eps, atol=1e-5
                )
            else:
                oracle.assert_same(actual, expected)

    def __repr__(self):
        options = [*self.options], self.extras
        return f"{self.name}{self.shape} {self.result} over {self.dims}, {options}"
