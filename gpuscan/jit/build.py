"""One build with torch's `load_inline`, in a private temporary folder."""

from __future__ import annotations

import builtins
import contextlib
import importlib.util
import logging
import os
import re
import shutil
import subprocess
import tempfile
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from . import leftovers, toolchain
from .errors import BuildError
from .source import Source, Target

FOLDER_PREFIX = "gpuscan-build-"
_TIMEOUT_SECONDS = 900
_ROOM_BYTES = 64 << 20


def _temporary_root() -> Path:
    """Somewhere with room, where code may run, and whose name ninja and nvcc take literally."""
    roots = [tempfile.gettempdir(), "/tmp", "/var/tmp", "/dev/shm"]
    for root in roots:
        with contextlib.suppress(OSError):
            if (
                re.fullmatch(r"[\w/.+-]+", root, re.ASCII)
                and os.access(root, os.W_OK | os.X_OK)
                and not os.statvfs(root).f_flag & getattr(os, "ST_NOEXEC", 0)
                and shutil.disk_usage(root).free >= _ROOM_BYTES
            ):
                return Path(root)
    raise BuildError(
        f"none of {', '.join(dict.fromkeys(roots))} can hold a build: set TMPDIR to a writable "
        "folder with 64 MB free, not mounted noexec, with no spaces or symbols in its path"
    )


@contextlib.contextmanager
def private_folder() -> Iterator[Path]:
    root = _temporary_root()
    leftovers.sweep(root, FOLDER_PREFIX)
    folder = root / leftovers.fresh_name(FOLDER_PREFIX)
    try:
        folder.mkdir(mode=0o700)
        yield folder
    finally:
        leftovers.remove(folder)


def _complaints(log: str, folder: Path) -> str:
    """The compiler's errors, without the commands and the trail of templates."""
    lines = [line for line in log.replace(f"{folder}/", "").splitlines() if line.strip()]
    errors = [line for line in lines if re.search(r"\berror\b|fatal|undefined ref|No space", line)]
    return "\n".join(f"  {line[:300]}" for line in list(dict.fromkeys(errors))[:5] or lines[-5:])


def _run_ninja(ninja: str, name: str, folder: Path) -> None:
    with subprocess.Popen(
        [ninja],
        cwd=folder,
        env={**os.environ, "TMPDIR": str(folder), "LC_ALL": "C"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as process:
        try:
            log = process.communicate(timeout=_TIMEOUT_SECONDS)[0].decode(errors="replace")
        except subprocess.TimeoutExpired:
            raise BuildError(f"building {name} took over {_TIMEOUT_SECONDS} s; stopped") from None
        finally:
            process.terminate()  # ninja passes it on to the compilers
    if process.returncode != 0:
        raise BuildError(f"building {name} failed:\n{_complaints(log, folder)}", log)


def _import_all_but_setuptools(name: str, *args: Any, **kwargs: Any) -> Any:
    # Importing it edits sys.path and sys.meta_path, which can fail another thread's import. It
    # only lends base classes to parts that we do not use.
    if name.split(".")[0] == "setuptools":
        return types.SimpleNamespace(Command=object, build_ext=object)
    return builtins.__import__(name, *args, **kwargs)


def _private_cpp_extension(**overrides: Any) -> Any:
    """A copy of torch's module, so that no thread sees its settings or the environment change."""
    name = "torch.utils._gpuscan_cpp_extension"
    # Its warnings are about torch's ABI and runtime, and we link to neither.
    logging.getLogger(name).disabled = True
    path = Path(torch.utils.__file__).with_name("cpp_extension.py")
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import_all_but_setuptools}
    spec.loader.exec_module(module)
    if missing := sorted({"load_inline", *overrides} - set(vars(module))):
        raise BuildError(
            f"torch {torch.__version__} has no {', '.join(missing)} in torch.utils.cpp_extension, "
            "which gpuscan's builds rely on; upgrade gpuscan, or use an earlier torch"
        )
    vars(module).update(overrides)
    return module


def build(source: Source, target: Target, folder: Path) -> Path:
    """Builds a library in `folder`, without loading it."""
    cxx, ninja = toolchain.find_cxx(), toolchain.find_ninja()
    is_cuda = target.arch is not None
    link_flags = ["-s", "-Wl,--no-undefined"]
    if is_cuda:
        # The link keeps whatever is odd in the toolkit's path away from ninja.
        (folder / "cuda").symlink_to(toolchain.find_toolkit(target.arch).home)
        for pattern in ("lib64", "lib", "targets/*/lib"):
            link_flags += [f"-L{path}" for path in (folder / "cuda").glob(pattern)]
        # A static runtime makes the entry independent of the installed torch.
        link_flags += ["-l:libcudart_static.a", "-ldl", "-lrt", "-lpthread"]
    (folder / "headers").mkdir()
    for name, text in source.headers.items():
        (folder / "headers" / name).write_text(text, encoding="utf-8")

    def skip(*args: Any, **kwargs: Any) -> None:
        return None

    extension = _private_cpp_extension(
        CUDA_HOME=str(folder / "cuda"),
        get_cxx_compiler=lambda: cxx,
        # Nothing of torch or Python is included or linked, so their paths cannot break a build.
        include_paths=lambda *args, **kwargs: [],
        sysconfig=types.SimpleNamespace(get_path=skip),
        _prepare_ldflags=lambda *args, **kwargs: link_flags,
        _maybe_write=lambda path, text: Path(path).write_text(text, encoding="utf-8"),
        _run_ninja_build=lambda *args, **kwargs: _run_ninja(ninja, source.name, folder),
        verify_ninja_availability=skip,
        get_compiler_abi_compatibility_and_version=skip,
        remove_extension_h_precompiler_headers=skip,
        _import_module_from_library=skip,
    )
    extension.load_inline(
        "kernel",
        cpp_sources="" if is_cuda else source.text,
        cuda_sources=source.text if is_cuda else None,
        extra_cflags=[] if is_cuda else target.flags,
        extra_cuda_cflags=target.flags if is_cuda else [],
        extra_include_paths=[str(folder / "headers")],
        build_directory=str(folder),
        is_python_module=False,
        no_implicit_headers=True,
    )
    return folder / "kernel.so"
