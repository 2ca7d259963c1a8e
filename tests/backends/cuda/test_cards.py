"""What the planner knows of each GPU, and the default tiles that follow."""

import dataclasses
import json
import types

import pytest
import torch

import gpuscan
from gpuscan.backends import devices, records, size_classes
from gpuscan.backends.cuda import cards, sizes
from gpuscan.backends.cuda.backend import CudaBackend
from gpuscan.cli import doctor
from gpuscan.warmup import ahead, catalog
from tests.planning import H100, cuda, kernel, planned
from tools.cost_model.data import DEFAULT, Planner


@pytest.mark.parametrize("name", cards.DATA_SHEETS)
def test_the_table_fits_each_card(name):
    sheet = cards.DATA_SHEETS[name]
    gpu = cuda(sheet.arch, f"NVIDIA {name}")
    assert cards.data_sheet(sheet.arch, gpu.card.name) is sheet
    assert sheet.strategy in ("lookback", "persistent")
    for length, size in zip(catalog.LENGTHS, size_classes.NAMES, strict=True):
        assert 3 * sizes.tile_bytes(gpu.card, size, waits_long=True) <= gpu.card.shared_bytes
        chosen = kernel("cummax", torch.float64, (length,), gpu).variant.settings
        assert chosen.strategy == (sheet.strategy if size in ("large", "huge") else "lookback")


@pytest.mark.parametrize(
    ("name", "multiprocessors", "advice"),
    [
        ("NVIDIA H100 80GB HBM3", 132, "measured"),
        ("NVIDIA H200", 132, "measured"),
        ("NVIDIA H100 PCIe", 114, "unmeasured; try `gpuscan tune`"),
        ("NVIDIA H100 NVL", 132, "unmeasured; try `gpuscan tune`"),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", 16, "unmeasured; try `gpuscan tune`"),
        ("NVIDIA H100 80GB HBM3", 60, "unmeasured; try `gpuscan tune`"),
    ],
)
def test_doctor_counts_only_whole_measured_cards(monkeypatch, name, multiprocessors, advice):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    gpu = CudaBackend(cards.Card(90, name, multiprocessors, gigabytes_per_second=3400))
    monkeypatch.setattr(devices, "visible_gpus", lambda: [gpu])
    assert doctor._gpus() == f"{name}, sm_90 (settings: {advice})"


def test_the_limits_of_sm_107():
    gpu = cuda(107)
    tiles = kernel("sum", shape=(2**18,), gpu=gpu).variant.settings
    assert (gpu.card.shared_bytes, gpu.card.threads) == (228 * 1024, 1024)
    assert tiles.blocks_per_sm * tiles.warps * 32 <= 1024


@pytest.mark.parametrize(
    ("gpu", "large", "huge"),
    [
        (cuda(89, "NVIDIA L4"), 4096, 4096),
        (cuda(90, "NVIDIA H100 80GB HBM3"), 8192, 8192),
        (cuda(90, "NVIDIA H200"), 8192, 16384),
        (cuda(101, "a card of tomorrow"), 8192, 8192),  # with little shared memory
    ],
)
def test_faster_memory_gets_larger_tiles(gpu, large, huge):
    def block_size(*shape):
        """Before the search, which may resize it."""
        planner = Planner((*catalog.call("cumsum", torch.float32, shape), ()), gpu)
        return planner.tilers[DEFAULT].of_default_size()[0].tiling.size.block_size

    assert (block_size(2**24), block_size(2**28), block_size(2**20, 256)) == (large, huge, large)


@pytest.mark.parametrize(
    ("name", "multiprocessors", "memory", "bandwidth"),
    [
        (
            "NVIDIA H100 80GB HBM3",
            132,
            {"memory_clock_rate": 2619000, "memory_bus_width": 5120},
            3400,
        ),
        ("NVIDIA H100 PCIe", 114, {"memory_clock_rate": 1593000, "memory_bus_width": 5120}, 2000),
        ("NVIDIA H200", 132, {}, 4800),  # a torch that reports neither
    ],
)
def test_figures_come_from_the_device(monkeypatch, name, multiprocessors, memory, bandwidth):
    device = types.SimpleNamespace(
        major=9,
        minor=0,
        name=name,
        multi_processor_count=multiprocessors,
        L2_cache_size=1,
        **memory,
    )
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: device)
    card = cards.of_device.__wrapped__(0)
    assert (card.multiprocessors, card.gigabytes_per_second) == (multiprocessors, bandwidth)


@pytest.mark.gpu
def test_a_measured_card_agrees_with_its_data_sheet():
    card = cards.of_device(0)
    if not card.is_measured:
        pytest.skip("this card has no data sheet of its own")
    assert card.to_record() == cards.from_data_sheet(card.arch, card.name).to_record()


def test_the_estimate_follows_the_cards_bandwidth():
    plan = planned("cumsum", shape=(2**14, 2**13), dim=1)
    halved = CudaBackend(dataclasses.replace(H100.card, gigabytes_per_second=1700))
    assert 1.8 < halved.estimate(plan) / H100.estimate(plan) <= 2


def test_a_list_is_warmed_for_the_card_that_recorded_it(tmp_path):
    slow = CudaBackend(cards.Card(90, "NVIDIA H100 PCIe", 114, gigabytes_per_second=1000))
    call = catalog.call("cumsum", torch.float32, (2**26,))
    line = {"version": 2, **records.encode(*call, ()), **slow.to_record()}
    (tmp_path / "list").write_text(json.dumps(line))
    builds = ahead.builds_to_warm(None, None, arch=None, from_file=tmp_path / "list")
    own, usual = (gpu.plan(*call).kernel.source().digest for gpu in (slow, H100))
    assert builds[0][0].digest == own != usual

    (tmp_path / "list").write_text(json.dumps(line | {"card": {"multiprocessors": 0}}))
    with pytest.raises(ValueError, match=r"line 1 .*must be positive"):
        gpuscan.warm(from_file=tmp_path / "list")
