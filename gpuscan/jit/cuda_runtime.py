"""The CUDA runtime as one cache entry, which every GPU library links to.

A static runtime in each library would cost 0.6 MB, and slow every launch in the process, torch's
too. torch's own runtime will not do, since it may be older than the nvcc that built a library.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

from .rendering import BundledSource
from .source import Target

ARCHIVE = "libcudart_static.a"
SYSTEM_LIBRARIES = ("-ldl", "-lrt")  # that the archive needs
_LINKS_A_RUNTIME = re.compile(r"(-l:?|.*/)?(lib)?cudart(_static)?(\.a|\.so[.\d]*)?")


def is_named_in(link_flags: Sequence[str]) -> bool:
    """Whether a user has asked for a runtime of their own, as with `-lcudart_static`."""
    return any(_LINKS_A_RUNTIME.fullmatch(flag) for flag in link_flags)


def _symbols(archive: bytes) -> list[str]:
    """An `ar` file begins with its index: a count, that many offsets, and that many names."""
    index = archive[68:]  # past the file's magic number and the member's header
    count = int.from_bytes(index[:4], "big")
    names = index[4 + 4 * count :].split(b"\0", count)[:count]
    return [name.decode() for name in names if re.fullmatch(rb"(__)?cuda\w+", name)]


class CudaRuntime(BundledSource):
    """A toolkit's static runtime as a shared library, which exports `f` as `__wrap_f`.

    The archive hides its own names, and under those a library would bind to torch's runtime.
    """

    def __init__(self, archive: Path) -> None:
        contents = archive.read_bytes()
        self.functions = _symbols(contents)
        parameters = {"functions": self.functions, "archive": hashlib.sha256(contents).hexdigest()}
        super().__init__("cuda_runtime", "cuda_runtime.cpp.j2", parameters)
        # Named before it has link flags, so the name does not depend on where the toolkit lies.
        self.soname = self.entry_name(Target())
        self.link_flags = (f"-Wl,-soname,{self.soname}", str(archive), *SYSTEM_LIBRARIES)

    def entry_names(self, target: Target) -> set[str]:
        return {self.soname}

    @property
    def linker_options(self) -> str:
        """The text of a response file that sends a library's calls here."""
        return "".join(f"--wrap={name}\n" for name in self.functions)
