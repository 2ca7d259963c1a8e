"""The sets of vector instructions that kernels are built for."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch


class InstructionSet(NamedTuple):
    vector_bytes: int
    flags: tuple[str, ...] = ()


PORTABLE = "portable"  # what every processor of its architecture has
_AVX512 = ("-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq", "-mprefer-vector-width=512")

# By torch's names. Each has all the instructions of those before it.
SETS = {
    PORTABLE: InstructionSet(16),
    "AVX2": InstructionSet(32, ("-mavx2", "-mtune=skylake")),
    "AVX512": InstructionSet(64, (*_AVX512, "-mtune=skylake")),
}


@functools.cache
def best() -> str:
    """The one that torch uses here, so ATEN_CPU_CAPABILITY can lower it."""
    name = torch.backends.cpu.get_cpu_capability()
    return name if name in SETS else PORTABLE


def runs_here(name: str) -> bool:
    return name in SETS and SETS[name].vector_bytes <= SETS[best()].vector_bytes


def flags(name: str) -> tuple[str, ...]:
    return "-ftree-vectorize", "-fno-math-errno", "-fno-trapping-math", *SETS[name].flags
