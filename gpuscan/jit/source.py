"""Everything a build needs, and the name of its cache entry."""

from __future__ import annotations

import hashlib
import json
import platform
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ENTRY_FORMAT = 3

_PACKAGE = Path(__file__).resolve().parent.parent
TEMPLATES = (_PACKAGE if (_PACKAGE / "templates").is_dir() else _PACKAGE.parent) / "templates"

# Hidden symbols keep the statics of one library from being shared with another.
_HOST_FLAGS = ["-fno-fast-math", "-ffp-contract=off", "-fwrapv", "-fvisibility=hidden"]
_INCLUDE = re.compile(r'^([ \t]*#[ \t]*include[ \t]*)"([^"\n]+)"', re.MULTILINE)


@dataclass(frozen=True)
class Target:
    """What a library is built for: the CPU, a named GPU, or any GPU of one architecture."""

    arch: int | None = None  # 90 for compute capability 9.0
    gpu_name: str | None = None

    @property
    def folders(self) -> list[str]:
        """Where its entries are looked for; the first is also where they are put."""
        if self.arch is None:
            return ["cpu"]
        return [*([safe_name(self.gpu_name)] if self.gpu_name else []), f"sm_{self.arch}"]

    @property
    def flags(self) -> list[str]:
        common = ["-std=c++17", "-O2"]
        if self.arch is None:
            return common + _HOST_FLAGS
        gencode = f"-gencode=arch=compute_{self.arch},code=sm_{self.arch}"
        return [*common, gencode, "-fmad=false", f"-Xcompiler={','.join(_HOST_FLAGS)}"]


class Source:
    """Rendered text with the headers it includes, which need no other file of ours to build."""

    flags: tuple[str, ...] = ()  # for the compiler, beside the target's
    link_flags: tuple[str, ...] = ()
    archive_digests: tuple[str, ...] = ()  # of the static libraries and objects that those name
    metadata: Any = None  # JSON to store with its cache entry; it is no part of the entry's name

    def __init__(self, name: str, text: str, headers: Mapping[str, str]) -> None:
        self.name, self.files, self.digest = name, (text, headers), digest_of(text, headers)

    @property
    def text(self) -> str:
        return self.files[0]

    @property
    def headers(self) -> Mapping[str, str]:
        return self.files[1]

    def flags_for(self, target: Target) -> list[str]:
        return [*target.flags, *self.flags]

    def text_to_build(self, preprocess: Callable[[str], str], header_folder: Path) -> str:
        """A subclass may add to its text what only the preprocessor can tell it."""
        return self.text

    def entry_name(self, target: Target) -> str:
        return self._entry_name(target, self.archive_digests)

    def entry_names(self, target: Target) -> set[str]:
        """Those that a build is stored under.

        A static library is not needed at run time, so a machine without it must find the build too.
        """
        return {self.entry_name(target), self._entry_name(target, ())}

    def _entry_name(self, target: Target, archive_digests: tuple[str, ...]) -> str:
        flags = [self.flags_for(target), self.link_flags, archive_digests]
        digest = digest_of(ENTRY_FORMAT, self.digest, flags, platform.machine())
        return f"{safe_name(self.name)}-{digest[:32]}.so"


def parse_arch(arch: object) -> tuple[int, str]:
    """(90, "a") for "sm_90a", and (90, "") for "sm_90" or "9.0"."""
    match = re.fullmatch(r"(?:sm_?)?(\d{1,2})\.?(\d)([af]?)", str(arch))
    if not match or int(match[1] + match[2]) < 75:
        raise ValueError(f"unknown architecture {arch!r}; write sm_75 or later, like sm_90")
    return int(match[1] + match[2]), match[3]


def digest_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def safe_name(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]+", "-", name).strip("-")[:60] or "kernel"


def read_text(path: Path) -> str:
    """Reads a file as editors save it: any line ending, with or without a byte-order mark."""
    data = path.read_bytes()
    encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    return re.sub("\r\n?", "\n", data.decode(encoding, errors="replace"))


def with_headers(
    name: str, text: str, folder: Path, read: Callable[[Path], str] = read_text, prefix: str = ""
) -> Source:
    """Gathers the quoted includes under flat names, so the bytes hashed are the bytes built."""
    names: dict[Path, str] = {}
    headers: dict[str, str] = {}

    def gather(text: str, folder: Path) -> str:
        def rename(include: re.Match[str]) -> str:
            found = [root / include[2] for root in (folder, TEMPLATES)]
            path = next((path.resolve() for path in found if path.is_file()), None)
            if path is None:  # a system header in quotes, or the compiler will name it
                return include[0]
            if path not in names:
                flat = f"{prefix}{safe_name(path.stem)}.{safe_name(path.suffix)}"
                names[path] = f"{len(names)}-{flat}" if flat in names.values() else flat
                # Interned, since hundreds of sources hold the same headers.
                headers[names[path]] = sys.intern(gather(read(path), path.parent))
            return f'{include[1]}"{names[path]}"'

        return _INCLUDE.sub(rename, text)

    return Source(name, gather(text, folder), headers)
