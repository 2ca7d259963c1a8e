"""Every operator and its gradient get a tiling that can run, at any size and on any card."""

import math
import os
import random

import pytest
import torch

import gpuscan
from gpuscan.backends import pool, stand_in
from gpuscan.backends.cuda import cards

from . import loops
from .planning import calls_made, ways

FIRST = int(os.environ.get("GPUSCAN_TEST_SEED", 0))
LOOPS = loops.OPERATORS | loops.BUILT_IN_SCANS | loops.BUILT_IN_REDUCTIONS


def forward_and_backward(name, generator):
    shape = []
    for _ in range(generator.randint(1, 4)):
        shape.append(int((2**29 // math.prod(shape)) ** generator.random()))
    generator.shuffle(shape)
    dim, order = generator.randrange(len(shape)), list(range(len(shape)))
    if generator.random() < 0.3:
        generator.shuffle(order)

    def blank(own, dtype):
        layout = order + list(range(len(shape), len(shape) + len(own)))
        return torch.empty_permuted((*shape, *own), layout, dtype=dtype, device="meta")

    dtype = generator.choice([torch.bfloat16, torch.float32, torch.float64])
    inputs = [blank(own, dtype).requires_grad_() for own in LOOPS[name].shapes()]
    offsets = torch.empty(generator.randint(2, shape[dim] + 2), dtype=torch.int64, device="meta")
    options = generator.choice([{}, {}, {"mask": blank((), torch.bool)}, {"offsets": offsets}])
    if name in loops.OPERATORS:
        results = gpuscan.scan(inputs, LOOPS[name].operator(), dim, **options)
    else:
        results = getattr(gpuscan, name)(*inputs, dim, **options)
    first = results if torch.is_tensor(results) else results[0]
    first.backward(torch.empty_like(first))


@pytest.mark.parametrize("name", LOOPS)
def test_tiles_cover_the_call(name):
    for seed in range(FIRST, FIRST + 8):
        generator = random.Random(f"{name} {seed}")
        card = cards.Card(generator.choice([75, 86, 90, 100]))
        for call in calls_made(lambda: forward_and_backward(name, generator)):  # noqa: B023
            found = ways(*call[:2], card)
            for stage in found[0].stages:
                tiles = stage.kernel.variant.tiling
                assert math.prod(tiles.shape) >= 32 * tiles.warps, seed
                assert stand_in.fitted(stage, stage.kernel), seed
            assert stand_in.fitted(found[-1].stages[0], pool.general_for(found, card)), seed
