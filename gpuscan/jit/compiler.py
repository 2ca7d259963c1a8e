"""The compiler for one source, set up in a private folder."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

from . import cuda_runtime, leftovers, processes, toolchain
from .cuda_runtime import CudaRuntime
from .errors import BuildError
from .source import TEMPLATES, Source, Target

_TIMEOUT_SECONDS = 900
_END = "gpuscan_end_of_text"
_LIBRARY_FOLDERS = ("lib64", "lib", "targets/*/lib")
_GLIBC_SHIM = TEMPLATES / "include" / "toolchain" / "libc-header-start.h"


class Compiler:
    def __init__(self, source: Source, target: Target, folder: Path) -> None:
        self.name, self.folder, self.is_cuda = source.name, folder, target.arch is not None
        self.cxx = self.program = self._as_program(toolchain.find_cxx())
        self.headers = folder / "headers"
        self.flags = [f"-I{self.headers}", *source.flags_for(target)]
        # Linking with fast math, should CXX ask for it, would flush denormals in the whole process.
        self.link_flags = ["-s", "-Wl,--no-undefined", *source.link_flags]
        self.link_flags += ["-O2", "-fno-fast-math", "-lpthread"]
        self.cuda_major = 0
        self.runtime: CudaRuntime | None = None  # see `link_to_runtime`
        if self.is_cuda:
            toolkit = toolchain.find_toolkit(target.arch, must_run_here=target.gpu_name is not None)
            self._use(toolkit, source.link_flags)
        self.headers.mkdir()
        for name, text in source.headers.items():
            (self.headers / name).write_text(text, encoding="utf-8")

    def _as_program(self, command: list[str]) -> str:
        """One path for a command such as `ccache g++`, which is all that ninja and nvcc take."""
        program = self.folder / "host-compiler"
        program.write_bytes(os.fsencode(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n'))
        program.chmod(0o700)
        return str(program)

    def _use(self, toolkit: toolchain.Toolkit, own_link_flags: Sequence[str]) -> None:
        # The link keeps whatever is odd in the toolkit's path away from the shell.
        home = self.folder / "cuda"
        home.symlink_to(toolkit.home)
        self.program, self.cuda_major = str(home / "bin" / "nvcc"), toolkit.major
        self.flags += ["--expt-relaxed-constexpr"]
        self.flags += ["-ccbin", self.cxx] * toolchain.is_cxx_for_nvcc()
        shim = self.folder / "shims" / "bits" / _GLIBC_SHIM.name
        shim.parent.mkdir(parents=True)
        shim.write_bytes(_GLIBC_SHIM.read_bytes())
        self.flags.insert(0, f"-I{shim.parent.parent}")

        folders = [path for pattern in _LIBRARY_FOLDERS for path in home.glob(pattern)]
        self.link_flags += [f"-L{path}" for path in folders]
        for path in folders if own_link_flags else ():
            self.link_flags += [f"-L{path}/stubs", "-Xlinker", f"-rpath={path.resolve()}"]
            # pip's toolkit has libcublas.so.13, but not the libcublas.so that -lcublas looks for.
            for library in path.glob("lib*.so.*"):
                with contextlib.suppress(FileExistsError):
                    (self.folder / f"{library.name.split('.')[0]}.so").symlink_to(library)
        self.link_flags += [f"-L{self.folder}", *cuda_runtime.SYSTEM_LIBRARIES]
        if not cuda_runtime.is_named_in(own_link_flags):
            self.runtime = CudaRuntime(self._find_library(cuda_runtime.ARCHIVE, folders))

    def _find_library(self, name: str, folders: list[Path]) -> Path:
        for folder in folders:
            if (folder / name).is_file():
                return folder / name
        # Debian's toolkit keeps its libraries with the system's.
        path = Path(processes.output_of([self.cxx, f"-print-file-name={name}"], 60).strip())
        if not (path.is_absolute() and path.is_file()):
            raise BuildError(
                f"the CUDA toolkit in {(self.folder / 'cuda').resolve()} has no {name}; install "
                "its cudart package, or point CUDA_HOME at a whole toolkit"
            )
        return path

    def link_to_runtime(self, library: bytes) -> None:
        """`library` is `self.runtime`, built. Linking needs it, and compiling does not."""
        assert self.runtime is not None
        (self.folder / self.runtime.soname).write_bytes(library)
        (self.folder / "wrap.txt").write_text(self.runtime.linker_options)
        self.link_flags += ["-Wl,@wrap.txt", self.runtime.soname]

    def run(self, command: Sequence[str], product: str) -> str:
        """Returns all that it prints, once it has made the file `product`."""
        environment = toolchain.environment() | {"TMPDIR": str(self.folder)}
        try:
            log = processes.output_of(command, _TIMEOUT_SECONDS, cwd=self.folder, env=environment)
        except subprocess.TimeoutExpired:
            message = f"building {self.name} took over {_TIMEOUT_SECONDS} s; stopped"
            raise BuildError(message) from None
        log = os.fsencode(log).decode(errors="replace").replace(f"{self.folder}/", "")
        if "ninja: build stopped" in log or not (self.folder / product).exists():
            raise self._failure(log)
        return log

    def compile(self, text: str, product: str, *flags: str) -> str:
        """For what is not a library. Returns all that it prints."""
        name = "probe.cu" if self.is_cuda else "probe.cpp"
        (self.folder / name).write_text(text, encoding="utf-8")
        return self.run([self.program, *self.flags, *flags, name, "-o", product], product)

    def preprocess(self, text: str) -> str:
        """As the host's code sees it."""
        log = self.compile(f"{text}\n{_END}\n", "probe.ii", "-E", "-U__CUDA_ARCH__")
        written = (self.folder / "probe.ii").read_text(encoding="utf-8", errors="replace")
        seen, end, _ = written.rpartition(_END)
        if not end:  # the compiler was killed, or the disk is full
            raise self._failure(log)
        return seen

    def _failure(self, log: str) -> BuildError:
        return BuildError(f"building {self.name} failed:\n{_complaints(log)}", log)


def _complaints(log: str) -> str:
    """The compiler's errors, without the commands and the trail of templates."""
    lines = [line for line in log.splitlines() if line.strip()]
    words = re.compile(r"\berror\b|fatal|undefined ref|cannot find|No space")
    errors = list(dict.fromkeys(filter(words.search, lines)))
    return "\n".join(f"  {line[:300]}" for line in errors[:5] or lines[-5:])


@contextlib.contextmanager
def room_for(source: Source) -> Iterator[Path]:
    with leftovers.private_folder() as folder:
        try:
            yield folder
        except OSError as error:
            raise BuildError(
                f"cannot build {source.name} in {folder.parent} ({error}): "
                "make room there, or set TMPDIR to another folder"
            ) from error
