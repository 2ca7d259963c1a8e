"""One build with torch's `load_inline`, in a private temporary folder."""

from __future__ import annotations

import builtins
import contextlib
import functools
import logging
import os
import shlex
import types
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

import torch

from . import toolchain
from .cache import Contents
from .compiler import Compiler
from .errors import BuildError
from .source import Source

_LIBRARY = "kernel"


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
        cflags.remove(next(flag for flag in cflags if flag.startswith("-std=")))
        write_ninja_file(cflags=cflags, **others)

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


def _for_ninja(flags: list[str]) -> list[str]:
    """torch pastes them into a ninja file, and ninja into a shell command."""
    return [shlex.quote(flag).replace("$", "$$") for flag in flags]


def build(source: Source, compiler: Compiler) -> Contents:
    """Builds a library in the compiler's folder, without loading it."""
    folder, ninja = compiler.folder, toolchain.find_ninja()
    text = source.text_to_build(compiler.preprocess, compiler.headers)
    flags, is_cuda = _for_ninja(compiler.flags), compiler.is_cuda

    def skip(*args: Any, **kwargs: Any) -> None:
        return None

    # torch would paste some variables into commands, and put any ccache it finds in front of them.
    variables = {"TORCH_NO_COMPILER_WRAPPER": "1"}
    extension = _private_cpp_extension(
        os=types.SimpleNamespace(**vars(os) | {"environ": variables, "getenv": variables.get}),
        CUDA_HOME=str(folder / "cuda"),
        COMMON_NVCC_FLAGS=[],  # these would take away the operators of __half
        get_cxx_compiler=lambda: compiler.cxx,
        # Nothing of torch or Python is included or linked, so their paths cannot break a build.
        include_paths=lambda *args, **kwargs: [],
        sysconfig=types.SimpleNamespace(get_path=skip),
        _prepare_ldflags=lambda *args, **kwargs: _for_ninja(compiler.link_flags),
        _get_cuda_arch_flags=lambda *args, **kwargs: [],  # the target has its own
        _maybe_write=lambda path, text: Path(path).write_text(text, encoding="utf-8"),
        _run_ninja_build=lambda *args, **kwargs: compiler.run([ninja], f"{_LIBRARY}.so"),
        verify_ninja_availability=skip,
        get_compiler_abi_compatibility_and_version=skip,
        remove_extension_h_precompiler_headers=skip,
        _import_module_from_library=skip,
    )
    extension.load_inline(
        _LIBRARY,
        cpp_sources="" if is_cuda else text,
        cuda_sources=text if is_cuda else None,
        extra_cflags=[] if is_cuda else flags,
        extra_cuda_cflags=flags if is_cuda else [],
        build_directory=str(folder),
        is_python_module=False,
        no_implicit_headers=True,
    )
    runtime = compiler.runtime.soname if compiler.runtime else None
    library = (folder / f"{_LIBRARY}.so").read_bytes()
    return Contents(library, compiler.cuda_major, runtime=runtime, metadata=source.metadata)
