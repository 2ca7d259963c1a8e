"""A user's template, once it is rendered."""

from __future__ import annotations

import functools
import hashlib
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from ..errors import TemplateError
from ..source import (
    TEMPLATES,
    Source,
    Target,
    digest_of,
    parse_arch,
    read_text,
    safe_name,
    with_headers,
)
from . import exports, filling
from . import options as option_rules
from .options import Options

_COMMENT = r'("(?:\\.|[^"\\\n])*")|//[^\n]*|/\*(?s:.*?)\*/|\{#(?s:.*?)#\}'
_CUDA = r"__global__|<<<|cudaStream_t|#\s*include\s*<cuda"
_ANY_INCLUDE = r'(?m)^[ \t]*#[ \t]*include[ \t]*["<]([^">\n]+)'
_MACRO_INCLUDE = r"(?m)^[ \t]*#[ \t]*include[ \t]+\w"
_CUDA_HEADERS = {"__half": "cuda_fp16.h", "__nv_bfloat16": "cuda_bf16.h", "__nv_fp8": "cuda_fp8.h"}


def _code(text: str) -> str:
    """Without its comments, but with all its lines."""
    return re.sub(_COMMENT, lambda match: match[1] or " " + "\n" * match[0].count("\n"), text)


def _read(path: Path) -> str:
    """Bytes that are not UTF-8 do no harm in a comment."""
    try:
        text = read_text(path)
    except OSError as error:
        raise TemplateError(f"cannot read the template {path}: {error.strerror}") from None
    if "\ufffd" in text and "\ufffd" in (code := _code(text)):
        line = code.partition("\ufffd")[0].count("\n") + 1
        raise TemplateError(f"{path}, line {line} is not UTF-8; save the file as UTF-8")
    return text


def _found_in(folders: list[Path], text: str) -> dict[Path, str]:
    """The headers that `text` takes from those folders, directly or not, with their texts."""
    found: dict[Path, str] = {}
    waiting = [(text, folders)]
    while folders and waiting:
        text, searched = waiting.pop()
        for name in re.findall(_ANY_INCLUDE, text):
            for path in [(folder / name).resolve() for folder in searched]:
                if path not in found and path.is_file():
                    found[path] = read_text(path)
                    waiting.append((found[path], [path.parent, *folders]))
    return found


@functools.cache
def _prelude(has_complex: bool) -> Source:
    names = ["exports.h", *["complex.h"] * has_complex]
    text = "".join(f'#include "include/own/{name}"\n' for name in names)
    return with_headers("prelude", text, TEMPLATES, prefix="gpuscan.")


class Template(Source):
    """`record` has only the user's part, so what is stored outlives gpuscan's own headers."""

    def __init__(self, own: Source, options: Options, is_cuda: bool) -> None:
        self.own, self.options, self.is_cuda = own, options, is_cuda
        self.record = {"name": own.name, "text": own.text, "headers": own.headers} | vars(options)
        self.identity = digest_of(own.digest, vars(options))
        self.link_flags = option_rules.link_flags(options)
        archives = [path.read_bytes() for path in option_rules.archives(options)]
        self.archive_digests = tuple([hashlib.sha256(data).hexdigest() for data in archives])
        self._everything = "\n".join([own.text, *own.headers.values()])
        prelude = _prelude("gpuscan::Complex" in self._everything)
        self._found = _found_in(option_rules.include_folders(options), self._everything)
        text = f"// {digest_of(list(self._found.values()))}\n{prelude.text}"
        if is_cuda:
            text = option_rules.for_nvcc(options)[1] + text
            for word, header in _CUDA_HEADERS.items():
                if word in self._everything and header not in self._everything:
                    text += f"#include <{header}>\n"
        text += f'#line 1 "template"\n{own.text}\n'
        super().__init__(own.name, text, {**prelude.headers, **own.headers})

    def __reduce__(self) -> tuple[Any, ...]:
        return from_record, (self.record, self.is_cuda)

    def flags_for(self, target: Target) -> list[str]:
        return option_rules.compiler_flags(self.options, target)

    def text_to_build(self, preprocess: Callable[[str], str], header_folder: Path) -> str:
        """Only the preprocessor knows what is exported."""
        seen, folder = preprocess(self.text), str(header_folder)
        if re.search(_MACRO_INCLUDE, self._everything):
            outside = {Path(header).resolve() for header in exports.outside_headers(seen, folder)}
            if unseen := sorted(outside - set(self._found)):
                raise TemplateError(
                    f"template {self.name} includes {unseen[0]} through a macro, so edits to it "
                    'would go unseen; write #include "{{ name }}", or give its folder to -isystem'
                )
        functions = exports.find(exports.own_text(seen, folder))
        if not functions:
            raise _no_exports(self.name)
        return self.text + exports.table(functions)

    def target(self, gpu: int | None = None) -> Target:
        """For that GPU or the current one. With `arch`, there need be none."""
        if not self.is_cuda:
            return Target()
        arch = parse_arch(self.options.arch)[0] if self.options.arch else None
        if torch.cuda.is_available():
            card = torch.cuda.get_device_properties(gpu)
            if arch in (None, card.major * 10 + card.minor):
                return Target(card.major * 10 + card.minor, card.name)
        if arch is None:
            raise RuntimeError(
                f"template {self.name} is CUDA, and torch sees no GPU; see `gpuscan doctor`, or to "
                'compile it all the same, name an architecture, as in Options(arch="sm_90")'
            )
        return Target(arch)


def _no_exports(name: str) -> TemplateError:
    return TemplateError(
        f'template {name} exports nothing: write extern "C" before each host function to call'
    )


def from_record(record: Mapping[str, Any], is_cuda: bool) -> Template:
    """Warm-up lists and pickles hold these records, and pickles name this function."""
    own = Source(record["name"], record["text"], record["headers"])
    if any(header != ".".join(map(safe_name, header.split("."))) for header in own.headers):
        raise ValueError("a header's name is not one that gpuscan writes")
    options = Options(record.get("flags", ()), record.get("link_flags", ()), record.get("arch"))
    return Template(own, options, is_cuda)


def specialise(
    template: str | os.PathLike[str], options: Options | None, parameters: Mapping[str, Any]
) -> Template:
    if not isinstance(options := Options() if options is None else options, Options):
        raise TypeError(
            f"the second argument must be a gpuscan.jit.Options, not {type(options).__name__}; "
            "the template's parameters are keywords"
        )
    if isinstance(template, str) and re.search(r"[\n;{]", template):
        name, text, folder, suffixes = "inline", template, Path.cwd(), []
    else:
        path = Path(template)
        name, folder, suffixes = path.name.split(".")[0], path.absolute().parent, path.suffixes
        text = _read(path)
    text = filling.fill(name, text, folder, parameters)
    own = with_headers(name, text, folder, _read)
    if not any('"C"' in piece for piece in (own.text, *own.headers.values(), *options.flags)):
        raise _no_exports(name)
    is_cuda = ".cu" in suffixes or re.search(_CUDA, _code(text)) is not None
    return Template(own, options, is_cuda or bool(options.arch and ".cpp" not in suffixes))
