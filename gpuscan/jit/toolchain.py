"""Finding the compilers, and saying what to install when they are missing."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from . import machine, processes
from .errors import BuildError

SYSTEM_TOOLKIT = Path("/usr/local/cuda")
_GET_NVCC = (
    "install gpuscan's nvcc extra (`pip install '.[nvcc]'` in its checkout) or a CUDA toolkit, "
    "or point CUDA_HOME at one"
)
# Of nvcc's flags from the environment, those that find tools and files. Any other could change a
# kernel without changing its key.
_HARMLESS_NVCC_FLAG = re.compile(
    r"(?<!\S)(?:(?:-ccbin|--compiler-bindir|-isystem|-I|-L)[= ]*\S+"
    r"|--?allow-unsupported-compiler)"
)


@dataclass(frozen=True)
class Toolkit:
    home: Path
    version: str
    architectures: tuple[int, ...]

    @property
    def major(self) -> int:
        return int(self.version.partition(".")[0])


def environment() -> dict[str, str]:
    """For a compiler."""
    found = {**os.environ, "LC_ALL": "C"}
    for name in ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS"):
        found[name] = " ".join(_HARMLESS_NVCC_FLAG.findall(found.get(name, "")))
    if "CC" in found and not found.get("CXX"):  # as in torch's own builds
        found.setdefault("NVCC_CCBIN", found["CC"])
    return found


def find_cxx() -> list[str]:
    """A command, since CXX may be one such as `ccache g++`."""
    chosen = os.environ.get("CXX")
    commands = [[chosen]] if chosen else [["c++"], ["g++"], ["clang++"]]
    with contextlib.suppress(ValueError):  # an unclosed quote
        commands.append(shlex.split(chosen or "") or [""])
    for program, *arguments in commands:
        if found := shutil.which(program):
            return [os.path.abspath(found), *arguments]
    cause = f"CXX={chosen} is not a program" if chosen else "no C++ compiler is on PATH"
    raise BuildError(f"{cause}: install g++ (`apt install g++`), or set CXX to a C++17 compiler")


def is_cxx_for_nvcc() -> bool:
    """Otherwise nvcc chooses its own host compiler."""
    has_default = any(map(shutil.which, ("gcc", os.environ.get("CC", ""))))
    return not os.environ.get("NVCC_CCBIN") and bool(os.environ.get("CXX") or not has_default)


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
        return processes.output_of([nvcc, *arguments], timeout=60, env=environment())

    try:
        # What is on PATH may be a wrapper script; a dry run tells where nvcc really is.
        here = re.search(r"_HERE_=(.+)", ask("--dryrun", "-E", "-x", "cu", os.devnull))
        version = re.search(r"release (\d[\d.]*)", ask("--version"))
        architectures = sorted({int(n) for n in re.findall(r"sm_(\d+)", ask("--list-gpu-code"))})
    except (OSError, subprocess.SubprocessError):
        return None
    home = Path(here[1] if here else nvcc.parent).resolve().parent
    return Toolkit(home, version[1], tuple(architectures)) if version else None


def find_toolkit(arch: int | None = None, must_run_here: bool = False) -> Toolkit:
    """The first toolkit that knows `arch`; one of torch's major version, if there is one."""
    found, able = [], []
    for nvcc in dict.fromkeys(path.resolve() for path in _nvcc_candidates() if path.is_file()):
        if toolkit := _inspect(nvcc):
            found.append(toolkit)
            if arch is None or arch in toolkit.architectures:
                able.append(toolkit)
                is_torchs = (torch.version.cuda or toolkit.version).startswith(f"{toolkit.major}.")
                if is_torchs and machine.runs_cuda(toolkit.major):
                    return toolkit
    if usable := [able_toolkit for able_toolkit in able if machine.runs_cuda(able_toolkit.major)]:
        return usable[0]
    if able and not must_run_here:
        return able[0]
    if able:
        major = machine.driver_cuda_major()
        raise BuildError(
            f"nvcc {able[0].version} in {able[0].home} is too new for this machine's driver, which "
            f"runs CUDA {major}. pip has no nvcc for that: point CUDA_HOME at a CUDA {major} "
            f"toolkit (such as conda-forge's `cuda-nvcc={major}`), or update the driver"
        )
    if not found:
        raise BuildError(f"no working nvcc was found: {_GET_NVCC}")
    known = ", ".join(f"sm_{known_arch}" for known_arch in found[0].architectures)
    raise BuildError(
        f"nvcc {found[0].version} in {found[0].home} cannot build for sm_{arch} (it knows "
        f"{known}). For one that can, {_GET_NVCC}"
    )
