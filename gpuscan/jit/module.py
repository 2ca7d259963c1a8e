"""`gpuscan.jit.load`: users' own templates, called with checked arguments."""

from __future__ import annotations

import ctypes
import numbers
import operator
import os
import re
import struct
from pathlib import Path
from typing import Any

import torch

from . import warm_list
from .errors import TemplateError
from .loader import load_library
from .rendering import render
from .source import Source, Target, read_text, with_headers

_COMMENT = re.compile(r'("(?:\\.|[^"\\\n])*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_EXPORT = re.compile(r'extern\s+"C"\s+(?!__global__|__device__)[\w\s:*]*?(\w+)\s*\([^;{]*\{')
_CUDA = re.compile(r"__global__|<<<|cudaStream_t|#\s*include\s*<cuda")


def gpu_target(device: torch.device | None = None) -> Target:
    properties = torch.cuda.get_device_properties(device)
    return Target(properties.major * 10 + properties.minor, properties.name)


def load(template: str | os.PathLike[str], /, **parameters: Any) -> Module:
    """Specialises a Jinja CUDA or C++ template, builds it if need be, and loads it.

    `template` is a path or the text itself. Every function defined `extern "C"` becomes an
    attribute of the result. Pointers take tensors; a `cudaStream_t` parameter is left out of the
    call and receives the current stream.
    """
    if isinstance(template, str) and re.search(r"[\n;{]", template):
        name, text, folder, suffixes = "inline", template, Path.cwd(), []
    else:
        path = Path(template)
        name, folder, suffixes = path.name.split(".")[0], path.absolute().parent, path.suffixes
        try:
            text = read_text(path)
        except OSError as error:
            raise TemplateError(f"cannot read the template {path}: {error.strerror}") from None
    text = render(name, text, folder, parameters)
    code = _COMMENT.sub(lambda match: match[1] or " ", text)
    names = list(dict.fromkeys(_EXPORT.findall(code)))
    if not names:
        raise TemplateError(
            f'template {name} exports nothing: write extern "C" before each host function to call'
        )
    is_cuda = ".cu" in suffixes or _CUDA.search(code) is not None
    if is_cuda and not torch.cuda.is_available():
        raise RuntimeError(f"template {name} is CUDA, and torch sees no GPU; see `gpuscan doctor`")
    exports = "".join(f"GPUSCAN_WRAP({each})\n" for each in names)
    text = f'#line 1 "template"\n{text}\n#include "include/exports.h"\n{exports}'
    return Module(with_headers(name, text, folder), names, is_cuda)


class Module:
    """A loaded template, with one attribute for each exported function."""

    def __init__(self, source: Source, names: list[str], is_cuda: bool) -> None:
        self._source, self._is_cuda = source, is_cuda
        self._libraries: dict[torch.device, ctypes.CDLL] = {}
        self._functions = {name: Function(self, name) for name in names}

    def __getattr__(self, name: str) -> Function:
        functions = vars(self).get("_functions", {})
        if name not in functions:
            raise AttributeError(f"the template exports {', '.join(functions)}, but no {name}")
        return functions[name]

    def _current_device(self) -> torch.device:
        if self._is_cuda:
            return torch.device("cuda", torch.cuda.current_device())
        return torch.device("cpu")

    def _library(self, device: torch.device) -> ctypes.CDLL:
        if device not in self._libraries:
            source, target = self._source, gpu_target(device) if self._is_cuda else Target()
            self._libraries[device] = load_library(source, target)
            fields = {"name": source.name, "text": source.text, "headers": source.headers}
            record = {"source": fields, "target": vars(target)}
            warm_list.note(source.entry_name(target), lambda: record)
        return self._libraries[device]


class Function:
    """An exported function. The compiler reports its signature: see `include/exports.h`."""

    def __init__(self, module: Module, name: str) -> None:
        self._module, self._name = module, name
        describe = module._library(module._current_device())[f"gpuscan_signature_{name}"]
        describe.restype = ctypes.c_char_p
        self._result, *self._parameters = describe().decode().split(",")
        self._expected = [kind for kind in self._parameters if kind != "stream"]
        self._entries: dict[torch.device, Any] = {}

    def __repr__(self) -> str:
        return f"{self._name}({', '.join(self._expected)}) -> {self._result}"

    def _pointer(self, kind: str, value: Any, device: torch.device, what: str) -> int:
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"{what} must be a tensor, not {type(value).__name__}")
        dtype = kind.removeprefix("const ").removesuffix("*")
        if dtype != "void" and value.dtype != getattr(torch, dtype):
            raise TypeError(f"{what} must be {dtype}, not {value.dtype}; convert it with .to()")
        if value.device != device:
            raise ValueError(f"{what} is on {value.device}; move it to {device}")
        if value.layout != torch.strided or not value.is_contiguous():
            raise ValueError(f"{what} must be contiguous; call .contiguous()")
        if value.is_neg() or value.is_conj() or (value.numel() and not value.data_ptr()):
            raise ValueError(f"{what} is a lazy view whose memory is not its value; call .clone()")
        if value.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(f"{what} needs a gradient, which a raw kernel has not; .detach() it")
        if not kind.startswith("const ") and not value.is_inference():
            torch.autograd.graph.increment_version(value)
        return value.data_ptr()

    def _pack(self, kind: str, value: Any, device: torch.device, what: str) -> bytes:
        if kind.endswith("*"):
            return struct.pack("Q", self._pointer(kind, value, device, what))
        if not isinstance(value, numbers.Real if "float" in kind else numbers.Integral):
            raise TypeError(f"{what} must be a number of type {kind}, not {type(value).__name__}")
        if "float" in kind:
            return struct.pack("d", value)
        whole = operator.index(value)  # type: ignore[arg-type]
        limits = None if kind == "bool" else torch.iinfo(getattr(torch, kind))
        if limits and not limits.min <= whole <= limits.max:
            raise OverflowError(f"{what} is {value}, which does not fit in {kind}")
        return struct.pack("Q", whole % 2**64)

    def __call__(self, *arguments: Any) -> Any:
        if len(arguments) != len(self._expected):
            raise TypeError(f"{self} takes {len(self._expected)} arguments, not {len(arguments)}")
        device = self._module._current_device()
        if self._module._is_cuda:
            on_gpu = (each for each in arguments if isinstance(each, torch.Tensor) and each.is_cuda)
            device = next((each.device for each in on_gpu), device)
        packed = [
            self._pack(kind, value, device, f"argument {number} of {self._name}")
            for number, (kind, value) in enumerate(zip(self._expected, arguments), start=1)
        ]
        for place, kind in enumerate(self._parameters):
            if kind == "stream":
                packed.insert(
                    place, struct.pack("Q", torch.cuda.current_stream(device).cuda_stream)
                )
        if device not in self._entries:
            entry = self._module._library(device)[f"gpuscan_call_{self._name}"]
            entry.restype = ctypes.c_char_p
            self._entries[device] = entry
        result = ctypes.c_double() if "float" in self._result else ctypes.c_int64()
        with torch.cuda.device(device.index if self._module._is_cuda else -1):
            error = self._entries[device](b"".join(packed), ctypes.byref(result))
        if error is not None:
            raise RuntimeError(f"{self._name} failed: {error.decode(errors='replace')}")
        convert = {"void": lambda _: None, "bool": bool, "uint64": lambda n: n % 2**64}
        return convert.get(self._result, lambda n: n)(result.value)
