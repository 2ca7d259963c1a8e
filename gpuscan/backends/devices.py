"""Finds the backend for a device, an architecture's name or a line of a warm-up list."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ..jit.source import Target, parse_arch
from .backend import Backend
from .cpu.backend import CpuBackend
from .cuda import cards
from .cuda.backend import CudaBackend

BY_DEVICE_TYPE: dict[str, Callable[[torch.device], Backend]] = {
    "cpu": lambda device: CpuBackend(),
    "cuda": lambda device: CudaBackend(cards.of_device(device.index)),
}


def backend_for(device: torch.device) -> Backend:
    return BY_DEVICE_TYPE[device.type](device)


def named(arch: str) -> Backend:
    """For "cpu", or for the usual card of an architecture such as "sm_90"."""
    return (
        CpuBackend() if arch == "cpu" else CudaBackend(cards.from_data_sheet(parse_arch(arch)[0]))
    )


def visible_gpus() -> list[CudaBackend]:
    """One for each kind of GPU in this machine."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return list(dict.fromkeys(CudaBackend(cards.of_device(index)) for index in range(count)))


def from_record(line: dict[str, Any]) -> Backend:
    """The backend that a recorded call ran on."""
    target = Target(**line["target"])
    if target.arch is None:
        return CpuBackend()
    card = cards.from_data_sheet(int(target.arch), target.gpu_name)
    return CudaBackend(cards.with_recorded(card, line.get("card", {})))
