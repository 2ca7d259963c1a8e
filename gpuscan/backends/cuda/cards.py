"""What the planner knows of a GPU: from the device itself, or else from a data sheet."""

from __future__ import annotations

import dataclasses
import functools
import re
from typing import Any, NamedTuple

import torch

from ...jit.source import Target

KB = 1024
# By architecture, the kilobytes of shared memory and the resident threads of one multiprocessor.
_LIMITS = {75: (64, 1024), 80: (164, 2048), 87: (164, 1536), 90: (228, 2048)}
_LIMITS |= {100: (228, 2048), 103: (228, 2048), 107: (228, 1024), 110: (228, 1536)}
_OTHER_LIMITS = (100, 1536)
_RECORDED = ("multiprocessors", "gigabytes_per_second")
# The cards that tiles were measured on. A PCIe or NVL card, or a MIG slice, has another name.
_MEASURED_NAMES = ("NVIDIA H100 80GB HBM3", "NVIDIA H200")


@dataclasses.dataclass(frozen=True)
class Card:
    arch: int  # 90 for compute capability 9.0
    name: str | None
    multiprocessors: int
    gigabytes_per_second: int  # its memory's peak bandwidth
    l2_bytes: int = 0  # known only for a card that is present; only a launch reads it

    @property
    def target(self) -> Target:
        return Target(self.arch, self.name)

    @property
    def shared_bytes(self) -> int:
        return _LIMITS.get(self.arch, _OTHER_LIMITS)[0] * KB

    @property
    def threads(self) -> int:
        return _LIMITS.get(self.arch, _OTHER_LIMITS)[1]

    @property
    def has_clusters(self) -> bool:
        return self.arch >= 90

    @property
    def is_measured(self) -> bool:
        is_whole = self.multiprocessors == data_sheet(self.arch, self.name).multiprocessors
        return self.name in _MEASURED_NAMES and is_whole

    def to_record(self) -> dict[str, int]:
        """With these in a warm-up list, `warm` chooses the job's own tiles without its GPU."""
        return {name: getattr(self, name) for name in _RECORDED}


class DataSheet(NamedTuple):
    arch: int
    multiprocessors: int
    gigabytes_per_second: int
    strategy: str = "lookback"  # for large calls


# The first card of an architecture also stands for those that are not listed.
DATA_SHEETS = {
    "T4": DataSheet(75, 40, 320),
    "A100": DataSheet(80, 108, 2000, strategy="persistent"),  # as in published contest entries
    "A10": DataSheet(86, 72, 600),
    "L4": DataSheet(89, 58, 300),
    "H100": DataSheet(90, 132, 3400),
    "H200": DataSheet(90, 132, 4800),
    "B200": DataSheet(100, 148, 8000),
    "B300": DataSheet(103, 160, 8000),
    "5090": DataSheet(120, 170, 1800),
}


def data_sheet(arch: int, name: str | None) -> DataSheet:
    """The card's own, or else that of the nearest architecture."""
    for model, sheet in DATA_SHEETS.items():
        if sheet.arch == arch and re.search(rf"\b{model}\b", name or ""):
            return sheet
    return min(DATA_SHEETS.values(), key=lambda sheet: abs(sheet.arch - arch))


def from_data_sheet(arch: int, name: str | None = None) -> Card:
    """For building kernels where the GPU is absent."""
    sheet = data_sheet(arch, name)
    return Card(arch, name, sheet.multiprocessors, sheet.gigabytes_per_second)


def with_recorded(card: Card, record: dict[str, Any]) -> Card:
    figures: Any = {name: int(record[name]) for name in _RECORDED if name in record}
    if not all(figure > 0 for figure in figures.values()):
        raise ValueError("a card's figures must be positive")
    return dataclasses.replace(card, **figures)


@functools.cache
def of_device(index: int) -> Card:
    device = torch.cuda.get_device_properties(index)
    arch = device.major * 10 + device.minor
    if arch < 75:
        raise RuntimeError(f"gpuscan needs sm_75 or newer, and {device.name} is sm_{arch}")
    # The clock is in kHz, and memory transfers twice a cycle. torch 2.8 reports neither figure.
    kilobits = getattr(device, "memory_clock_rate", 0) * getattr(device, "memory_bus_width", 0)
    # To two digits, like the data sheets, so that both give the same tiles.
    bandwidth = int(float(f"{2 * kilobits / 8e6:.2g}"))
    return Card(
        arch=arch,
        name=device.name,
        multiprocessors=device.multi_processor_count,
        gigabytes_per_second=bandwidth or data_sheet(arch, device.name).gigabytes_per_second,
        l2_bytes=device.L2_cache_size,
    )
