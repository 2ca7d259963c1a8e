"""One build with torch's `load_inline`, in a private temporary folder."""

from __future__ import annotations

import builtins
import contextlib
import functools
import logging
import os
import re
import shlex
import subprocess
import types
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

import torch

from . import processes, toolchain
from .cache import Contents
from .errors import BuildError
from .source import Source, Target

_TIMEOUT_SECONDS = 900
_LIBRARY = "kernel"


def _complaints(log: str, folder: Path) -> str:
    """The compiler's errors, without the commands and the trail of templates."""
    lines = [line for line in log.replace(f"{folder}/", "").splitlines() if line.strip()]
    errors = [line for line in lines if re.search(r"\berror\b|fatal|undefined ref|No space", line)]
    return "\n".join(f"  {line[:300]}" for line in list(dict.fromkeys(errors))[:5] or lines[-5:])


def _run_ninja(ninja: str, name: str, folder: Path) -> None:
    environment = toolchain.environment() | {"TMPDIR": str(folder)}
    try:
        log = processes.output_of([ninja], _TIMEOUT_SECONDS, cwd=folder, env=environment)
    except subprocess.TimeoutExpired:
        raise BuildError(f"building {name} took over {_TIMEOUT_SECONDS} s; stopped") from None
    log = os.fsencode(log).decode(errors="replace")
    if "ninja: build stopped" in log or not (folder / f"{_LIBRARY}.so").exists():
        raise BuildError(f"building {name} failed:\n{_complaints(log, folder)}", log)


def _as_program(command: list[str], folder: Path) -> str:
    """One path for a command such as `ccache g++`, which is all that ninja and nvcc can take."""
    program = folder / "host-compiler"
    program.write_bytes(os.fsencode(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n'))
    program.chmod(0o700)
    return str(program)


def _import_all_but_setuptools(name: str, *args: Any, **kwargs: Any) -> Any:
    # Importing it edits sys.path and sys.meta_path, which can fail another thread's import. It
    # only lends base classes to parts that we do not use.
    if name.split(".")[0] == "setuptools":
        return types.SimpleNamespace(Command=object, build_ext=object)
    return builtins.__import__(name, *args, **kwargs)


@functools.cache
def _cpp_extension_code() -> types.CodeType:
    path = Path(torch.utils.__file__).with_name("cpp_extension.py")
    code = SourceFileLoader("torch.utils.cpp_extension", str(path)).get_code(None)  # type: ignore[arg-type]
    assert code is not None
    return code


def _private_cpp_extension(**overrides: Any) -> Any:
    """A copy of torch's module, so that no thread sees its settings or the environment change."""
    module, code = types.ModuleType("torch.utils._gpuscan_cpp_extension"), _cpp_extension_code()
    # Its warnings are about torch's ABI and runtime, and we link to neither.
    logging.getLogger(module.__name__).disabled = True
    vars(module).update(
        __file__=code.co_filename,
        __package__="torch.utils",
        __builtins__=vars(builtins) | {"__import__": _import_all_but_setuptools},
    )
    exec(code, vars(module))
    if missing := sorted({"load_inline", "_write_ninja_file", *overrides} - set(vars(module))):
        raise BuildError(
            f"torch {torch.__version__} has no {', '.join(missing)} in torch.utils.cpp_extension, "
            "which gpuscan's builds rely on; upgrade gpuscan, or use an earlier torch"
        )
    write_ninja_file = module._write_ninja_file

    def write_with_our_standard(cflags: list[str], **others: Any) -> None:
        # torch names the standard that its own headers need, which older compilers refuse.
        write_ninja_file(cflags=[f for f in cflags if not re.match(r"-std=c\+\+2", f)], **others)

    # Newer versions lock the folder. It is private, and locks fail on some file systems.
    module.FileLock = contextlib.nullcontext  # type: ignore[attr-defined]
    vars(module).update(overrides, _write_ninja_file=write_with_our_standard)
    return module


def import_everything() -> None:
    """Before a thread builds: a child forked during an import could never finish that import."""
    import filelock  # noqa: F401
    import jinja2  # noqa: F401

    with contextlib.suppress(BuildError):  # the build will report it
        _private_cpp_extension()


def build(source: Source, target: Target, folder: Path) -> Contents:
    """Builds a library in `folder`, without loading it."""
    cxx, ninja = _as_program(toolchain.find_cxx(), folder), toolchain.find_ninja()
    is_cuda, flags, cuda_major = target.arch is not None, [*target.flags, *source.flags], 0
    # Linking with fast math, should CXX ask for it, would flush denormals in the whole process.
    link_flags = ["-s", "-Wl,--no-undefined", "-O2", "-fno-fast-math", "-lpthread"]
    if is_cuda:
        toolkit = toolchain.find_toolkit(target.arch, must_run_here=target.gpu_name is not None)
        # The link keeps whatever is odd in the toolkit's path away from ninja.
        (folder / "cuda").symlink_to(toolkit.home)
        for pattern in ("lib64", "lib", "targets/*/lib"):
            link_flags += [f"-L{path}" for path in (folder / "cuda").glob(pattern)]
        # A static runtime makes the entry independent of the installed torch.
        link_flags += ["-l:libcudart_static.a", "-ldl", "-lrt"]
        flags, cuda_major = flags + ["-ccbin", cxx] * toolchain.is_cxx_for_nvcc(), toolkit.major
    (folder / "headers").mkdir()
    for name, text in source.headers.items():
        (folder / "headers" / name).write_text(text, encoding="utf-8")

    def skip(*args: Any, **kwargs: Any) -> None:
        return None

    # torch would paste some variables into commands, and put any ccache it finds in front of them.
    variables = {"TORCH_NO_COMPILER_WRAPPER": "1"}
    extension = _private_cpp_extension(
        os=types.SimpleNamespace(**vars(os) | {"environ": variables, "getenv": variables.get}),
        CUDA_HOME=str(folder / "cuda"),
        get_cxx_compiler=lambda: cxx,
        # Nothing of torch or Python is included or linked, so their paths cannot break a build.
        include_paths=lambda *args, **kwargs: [],
        sysconfig=types.SimpleNamespace(get_path=skip),
        _prepare_ldflags=lambda *args, **kwargs: link_flags,
        _get_cuda_arch_flags=lambda *args, **kwargs: [],  # the target has its own
        _maybe_write=lambda path, text: Path(path).write_text(text, encoding="utf-8"),
        _run_ninja_build=lambda *args, **kwargs: _run_ninja(ninja, source.name, folder),
        verify_ninja_availability=skip,
        get_compiler_abi_compatibility_and_version=skip,
        remove_extension_h_precompiler_headers=skip,
        _import_module_from_library=skip,
    )
    extension.load_inline(
        _LIBRARY,
        cpp_sources="" if is_cuda else source.text,
        cuda_sources=source.text if is_cuda else None,
        extra_cflags=[] if is_cuda else flags,
        extra_cuda_cflags=flags if is_cuda else [],
        extra_include_paths=[str(folder / "headers")],
        build_directory=str(folder),
        is_python_module=False,
        no_implicit_headers=True,
    )
    return Contents((folder / f"{_LIBRARY}.so").read_bytes(), cuda_major)
