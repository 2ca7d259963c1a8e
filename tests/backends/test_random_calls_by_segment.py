"""Seeded random calls with groups, with offsets that stop short, and of `transform`."""

import os
import random

import pytest
import torch

import gpuscan
from tests.marks import seeds
from tests.random_calls import SCANS, RandomCall

FIRST = int(os.environ.get("GPUSCAN_TEST_SEED", 0))
LESS_TOTAL = gpuscan.Operator(torch.add, 0, finish=lambda total, x: x - total)


class SegmentedCall(RandomCall):
    """The oracle gets sorted elements, and a masked segment in place of any tail."""

    def __init__(self, seed, device):
        super().__init__(seed, device)
        self.dims, self.is_transform = self.dims[:1], self.chance(0.4)
        self.dim, self.length = self.dims[0], self.shape[self.dims[0]]
        if self.is_transform or self.chance(0.3):  # scans are most of the other calls
            self.name = self.operator = "sum"
            self.result = self.state = self.random.choice([torch.float32, torch.float64])
            self.inputs = (self.tensor(self.shape, self.result),)
            self.options = {"mask": self.options["mask"]} if "mask" in self.options else {}
            self.extras = {"config": self.extras.get("config")} if self.chance(0.3) else {}
        self.extras.pop("mask", None), self.options.pop("include_initial", None)
        self.options["offsets"] = self.offsets(self.length)
        self.order = torch.randperm(self.length, generator=self.generator)
        self.has_groups, self.given = self.chance(0.5), self.options | self.extras
        self.with_groups() if self.has_groups else self.with_tail()

    def with_groups(self):
        sizes = self.given.pop("offsets").diff().cpu()
        index = torch.arange(len(sizes)).repeat_interleave(sizes)[self.order]
        self.order = torch.tensor(sorted(range(self.length), key=index.tolist().__getitem__))
        self.given["groups"] = gpuscan.Groups(index.to(self.device), len(sizes))
        self.given |= {
            n: self.unsorted(self.given[n]) for n in ("mask", "resets") if n in self.given
        }
        self.given_inputs = tuple(map(self.unsorted, self.inputs))

    def with_tail(self):
        offsets = self.given["offsets"] = self.options["offsets"][:-1]
        keep = torch.arange(self.length, device=self.device) < offsets[-1]
        keep = keep.view(-1, *[1] * (len(self.shape) - 1 - self.dim))
        self.options["mask"] = keep & (self.options.get("mask", keep) != 0)
        self.given_inputs = self.inputs

    def unsorted(self, tensor):
        dim = self.dim + tensor.ndim - len(self.shape)
        if dim < 0 or tensor.shape[dim] == 1:
            return tensor
        return self.strided(tensor.cpu().index_select(dim, self.order.argsort()))

    def run(self):
        if self.is_transform:
            return (gpuscan.transform(*self.given_inputs, LESS_TOTAL, self.dim, **self.given),)
        results = getattr(gpuscan, self.name)(*self.given_inputs, self.dim, **self.given)
        return (results,) if torch.is_tensor(results) else tuple(results)

    def expected(self):
        results = list(super().expected())
        if self.is_transform:
            totals = results[0].repeat_interleave(self.options["offsets"].diff().cpu(), self.dim)
            keep = self.options.get("mask", torch.tensor(True)).cpu() != 0
            results = [torch.where(keep, self.inputs[0].cpu() - totals, 0)]
        has_every_position = self.is_transform or self.name in SCANS
        if not self.has_groups:
            count = len(self.given["offsets"]) - 1
            return [y if has_every_position else y.narrow(self.dim, 0, count) for y in results]
        if self.name.startswith(("arg", "cumm")):
            results[-1] = torch.where(results[-1] < 0, -1, self.order[results[-1]])
        return [self.unsorted(y).cpu() if has_every_position else y for y in results]


@pytest.mark.parametrize(
    ("backend", "seed"),
    seeds(FIRST, cpu=(0, 25), emulated=(1, 45), cuda=(4, 80)),
    indirect=["backend"],
)
def test_random_call_matches_the_oracle(backend, seed, size_class, arrangement):
    if seed % 4 == 3:
        arrangement(lambda views: random.Random(seed).sample(views, len(views))[:1])
    elif seed % 4:
        size_class("large")
    call = SegmentedCall(seed, backend)
    for _ in range(2):  # the second time may be the native path's
        call.check(call.run())
