"""Every operator and its gradient get a tiling that can run, at any size and on any card."""

import math
import os
import random
import re

import pytest
import torch

import gpuscan
from gpuscan.backends.backend import Kernel
from gpuscan.backends.cuda.adapt import scratch_bytes
from gpuscan.backends.cuda.walks import Walk
from gpuscan.calls.request import Operands
from gpuscan.jit import loader
from gpuscan.jit.source import Source, Target
from tests import emulator, loops
from tests.marks import slow
from tests.planning import H100, best_plans, calls_made, cuda, kernel, planned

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
        gpu = cuda(generator.choice([75, 86, 90, 100]))
        for call in calls_made(lambda: forward_and_backward(name, generator)):  # noqa: B023
            for plan in best_plans(gpu, *call):
                tiling = plan.kernel.variant.settings
                assert isinstance(tiling, Walk) or tiling.size.block_size >= 32 * tiling.warps, seed
                assert gpu.adapt(plan, plan.kernel), seed
            direct = gpu.plan(*call)
            assert gpu.adapt(direct, gpu.general_kernel(direct)), seed


@pytest.mark.parametrize("name", ["cumsum", "sum"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64], ids=str)
def test_a_thousand_lengths_need_at_most_four_kernels(name, dtype):
    lengths = [int(2 ** random.Random(seed).uniform(0, 31)) for seed in range(1000)]
    assert len({kernel(name, dtype, (n,)) for n in lengths}) <= 4


def allocated_scratch_bytes(plan, monkeypatch):
    """What the kernel's own C++ asks for. Without `run`, that builds in a fraction of a second."""
    whole = emulator.Emulator().render(plan.kernel.work, plan.kernel.variant)
    text = re.sub(r"return gpuscan::run<.*?;", "return nullptr;", whole.text)
    library = loader.load_library(Source("scratch", text, whole.headers), Target())
    monkeypatch.setattr(Kernel, "load", lambda kernel: library)
    return H100.launch(plan, Operands((torch.empty(0),))).scratch_bytes


@pytest.mark.parametrize("seed", [0, *map(slow, range(1, 20))])
def test_scratch_is_small_on_any_shape(seed, monkeypatch):
    generator = random.Random(seed)
    for _ in range(15):
        length, inner = (int(2 ** generator.uniform(0, power)) for power in (24, 12))
        shape = (2**25 // (length * inner) + 1, length, inner)
        dtype = generator.choice([torch.float32, torch.bfloat16, torch.float64])
        found = planned(generator.choice(["cumsum", "sum", "cummax"]), dtype, shape, dim=1)
        allocated = allocated_scratch_bytes(found, monkeypatch)
        assert 0 <= allocated <= 0.05 * math.prod(shape) * dtype.itemsize, shape
        assert allocated <= scratch_bytes(found), "the planner's estimate is too low"


@pytest.mark.parametrize(("length", "share"), [(2, 0.05), (40, 0.05), (256, 0.15)])
def test_short_lines_by_offsets_need_little_scratch(length, share, monkeypatch):
    found = planned("sum", shape=(length, 2**26 // length), extras=["offsets"])
    assert isinstance(found.kernel.variant.settings, Walk) == (length > 2)
    assert 0 <= allocated_scratch_bytes(found, monkeypatch) <= share * 2**28
