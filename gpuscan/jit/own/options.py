"""`Options`, and the flags that they make."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..source import Target, parse_arch

# nvcc pastes its flags into shell commands of its own, where only these characters are inert.
_INERT = re.compile(r"[\w@%+=:,./ -]*")
_PLAIN_MACRO = re.compile(r"-D[\w@%+=:./-]*")

# A flag of the user's on the left takes the place of the defaults on the right.
_REPLACED = {
    r"--?std\b": "-std=",
    r"-O|--optimize": "-O",
    r"--?(fmad|use_fast_math)": "-fmad=",
    r"-(Ofast|ffast-math)": "-ffp-contract=",
    r"--?(arch|gencode|gpu-architecture|generate-code)\b": "-gencode=",
}


@dataclass(frozen=True)
class Options:
    """How `load` builds a template.

    `flags` go to the compiler, which for CUDA is nvcc, and `link_flags` to the host's compiler as
    it links. Each string is one argument. `arch`, such as "sm_90a", takes the place of the GPU's
    own, and lets CUDA compile where there is no GPU. Libraries share one CUDA runtime;
    `link_flags=["-lcudart_static"]` gives this one its own.

    >>> options = gpuscan.jit.Options(flags=["-DANSWER=6 * 7", "-O3"])
    >>> gpuscan.jit.load('extern "C" int answer() { return ANSWER; }', options).answer()
    42
    """

    flags: Sequence[str] = ()
    link_flags: Sequence[str] = ()
    arch: str | None = None

    def __post_init__(self) -> None:
        for name in ("flags", "link_flags"):
            object.__setattr__(self, name, _joined(_checked(name, getattr(self, name))))
        if self.arch is not None:
            object.__setattr__(self, "arch", "sm_{}{}".format(*parse_arch(self.arch)))


def _checked(name: str, flags: Any) -> tuple[str, ...]:
    if isinstance(flags, (str, bytes)) or not isinstance(flags, Iterable):
        raise TypeError(f'{name} must be a list of strings such as ["-O3"], not {flags!r}')
    found = tuple([os.fspath(flag) if isinstance(flag, os.PathLike) else flag for flag in flags])
    for flag in found:
        if not isinstance(flag, str):
            raise TypeError(f"{name} must hold strings, not {flag!r}")
        if not (flag and flag.isprintable()):
            raise ValueError(f"{name} holds {flag!r}; a flag is one line of printable text")
    return found


def _joined(flags: Sequence[str]) -> tuple[str, ...]:
    """With `-D NAME` as `-DNAME` and so on, and whole paths, since a build runs elsewhere."""
    found: list[str] = []
    for flag in flags:
        flag = (found.pop() if found[-1:] in (["-D"], ["-I"], ["-L"]) else "") + flag
        is_folder = flag[:2] in ("-I", "-L") and len(flag) > 2
        found.append(flag[:2] + os.path.abspath(flag[2:]) if is_folder else flag)
    return tuple(found)


def include_folders(options: Options) -> list[Path]:
    return [Path(flag[2:]) for flag in options.flags if flag.startswith("-I")]


def archives(options: Options) -> list[Path]:
    """The static libraries and objects that `link_flags` name, by path or in an `-L` folder."""
    words = [word for flag in options.link_flags for word in _linker_arguments(flag)]
    folders = [Path(word[2:]) for word in words if word.startswith("-L")]
    found = [Path(word) for word in words if os.path.isabs(word)]
    for name in [word[2:] for word in words if word.startswith("-l")]:
        file = name[1:] if name.startswith(":") else f"lib{name}.a"
        found += [folder / file for folder in folders]
    return [path for path in found if path.suffix in (".a", ".o") and os.access(path, os.R_OK)]


def _linker_arguments(flag: str) -> list[str]:
    return flag.split(",")[1:] if flag.startswith("-Wl,") else [flag]


def for_nvcc(options: Options) -> tuple[list[str], str]:
    """The flags that nvcc can be trusted with, and `#define`s for the macros that it cannot."""
    flags, lines = [], ""
    for flag in options.flags:
        if flag.startswith("-D") and not _PLAIN_MACRO.fullmatch(flag):
            name, equals, value = flag[2:].partition("=")
            lines += f"#define {name} {value if equals else 1}\n\n"
        elif _INERT.fullmatch(re.sub(r"code=\[([\w,]*)\]", r"\1", flag)):
            flags.append(flag)
        else:
            raise ValueError(
                f"nvcc would run the flag {flag!r} through a shell; apart from in -D, use only "
                "letters, digits, spaces and @%+=:,./-_ (a symbolic link can rename a folder)"
            )
    return flags, lines


def compiler_flags(options: Options, target: Target) -> list[str]:
    defaults, own = target.flags, list(options.flags)
    if target.arch is not None:
        own = for_nvcc(options)[0]
        arch = (options.arch or f"sm_{target.arch}").removeprefix("sm_")
        defaults = [flag for flag in defaults if not flag.startswith("-gencode=")]
        # With its PTX, a library also runs on later GPUs.
        defaults += [f"-gencode=arch=compute_{arch},code={to}_{arch}" for to in ("sm", "compute")]
    replaced = [old for new, old in _REPLACED.items() if any(re.match(new, f) for f in own)]
    return [flag for flag in defaults if not flag.startswith(tuple(replaced))] + own


def link_flags(options: Options) -> tuple[str, ...]:
    has_openmp = any(re.search(r"-fopenmp(,|$)", flag) for flag in options.flags)
    return (*options.link_flags, *["-fopenmp"] * has_openmp)
