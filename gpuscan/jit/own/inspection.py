"""What nvcc makes of a source: its PTX, and each kernel's registers, memory and spills."""

from __future__ import annotations

import re
from typing import NamedTuple

from .. import processes
from ..compiler import Compiler, room_for
from ..source import Source, Target

_FIGURES = (r"Used (\d+) reg", r"(\d+) bytes smem", r"(\d+) bytes stack frame")
_FIGURES += (r"(\d+) bytes spill stores", r"(\d+) bytes spill loads")  # type: ignore[assignment]


class Resources(NamedTuple):
    registers: int
    shared_bytes: int  # static only
    stack_bytes: int
    spill_store_bytes: int
    spill_load_bytes: int


class Report(NamedTuple):
    ptx: str
    resources: dict[str, Resources]  # by kernel


def inspect(source: Source, target: Target) -> Report:
    """It compiles again, since the cache keeps only libraries."""
    if target.arch is None:
        raise ValueError(f"{source.name} is built for the CPU, and only CUDA has PTX and registers")
    with room_for(source) as folder:
        compiler = Compiler(source, target, folder)
        log = compiler.compile(source.text, "probe.o", "-c", "--keep", "--resource-usage")
        ptx = "".join(path.read_text(errors="replace") for path in sorted(folder.glob("*.ptx")))
    _, *parts = re.split(r"Compiling entry function '([^']+)'", log)
    names = processes.output_of(["c++filt", *parts[::2]], 60).splitlines()
    figures = ([re.search(pattern, part) for pattern in _FIGURES] for part in parts[1::2])
    resources = [
        Resources(*[int(match[1]) if match else 0 for match in found]) for found in figures
    ]
    return Report(ptx, dict(zip(names, resources)))
