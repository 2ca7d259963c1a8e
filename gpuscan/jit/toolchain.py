"""Finding the compilers, and saying what to install when they are missing."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from .errors import BuildError

SYSTEM_TOOLKIT = Path("/usr/local/cuda")
_GET_NVCC = (
    "install gpuscan's nvcc extra (`pip install '.[nvcc]'` in its checkout) or a CUDA toolkit, "
    "or point CUDA_HOME at one"
)


@dataclass(frozen=True)
class Toolkit:
    home: Path
    version: str
    architectures: tuple[int, ...]


def find_cxx() -> str:
    chosen = os.environ.get("CXX")
    for name in [chosen] if chosen else ["c++", "g++", "clang++"]:
        if shutil.which(name):
            return name
    cause = f"CXX={chosen} is not a program" if chosen else "no C++ compiler is on PATH"
    raise BuildError(f"{cause}: install g++ (`apt install g++`), or set CXX to a C++17 compiler")


def find_ninja() -> str:
    try:
        import ninja

        # Beside the interpreter, so not on PATH unless the environment is activated.
        found = shutil.which("ninja", path=ninja.BIN_DIR)
    except ImportError:
        found = None
    found = found or shutil.which("ninja")
    if found is None:
        raise BuildError("ninja is missing: `pip install ninja`")
    return found


def _nvcc_candidates() -> Iterator[Path]:
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        if os.environ.get(variable):
            yield Path(os.environ[variable], "bin", "nvcc")
    if on_path := shutil.which("nvcc"):
        yield Path(on_path)
    for folder in sys.path:
        yield from sorted(Path(folder).glob("nvidia/cu*/bin/nvcc"), reverse=True)
    yield SYSTEM_TOOLKIT / "bin" / "nvcc"


def _inspect(nvcc: Path) -> Toolkit | None:
    def ask(*arguments: str) -> str:
        done = subprocess.run([nvcc, *arguments], capture_output=True, timeout=60, check=True)
        return os.fsdecode(done.stdout + done.stderr)

    try:
        # What is on PATH may be a wrapper script; a dry run tells where nvcc really is.
        here = re.search(r"_HERE_=(.+)", ask("--dryrun", "-E", "-x", "cu", os.devnull))
        version = re.search(r"release ([\d.]+)", ask("--version"))
        architectures = sorted({int(n) for n in re.findall(r"sm_(\d+)", ask("--list-gpu-code"))})
    except (OSError, subprocess.SubprocessError):
        return None
    home = Path(here[1] if here else nvcc.parent).resolve().parent
    return Toolkit(home, version[1] if version else "unknown", tuple(architectures))


def find_toolkit(arch: int | None = None) -> Toolkit:
    """The first toolkit that knows `arch`; one of torch's major version, if there is one."""
    found, usable = [], []
    for nvcc in dict.fromkeys(path.resolve() for path in _nvcc_candidates() if path.is_file()):
        if toolkit := _inspect(nvcc):
            found.append(toolkit)
            if arch is None or arch in toolkit.architectures:
                usable.append(toolkit)
                # The driver is known to run that version.
                if (torch.version.cuda or toolkit.version)[:2] == toolkit.version[:2]:
                    return toolkit
    if usable:
        return usable[0]
    if not found:
        raise BuildError(f"no working nvcc was found: {_GET_NVCC}")
    known = ", ".join(f"sm_{each}" for each in found[0].architectures)
    raise BuildError(
        f"nvcc {found[0].version} in {found[0].home} cannot build for sm_{arch} (it knows "
        f"{known}). For one that can, {_GET_NVCC}"
    )
