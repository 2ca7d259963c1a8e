"""Renders a user's template, and catches the places where Jinja and C++ collide."""

from __future__ import annotations

import contextlib
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from .. import rendering
from ..errors import TemplateError

# None of these needs a header that the user would have to include.
_CXX_TYPES = {
    torch.bool: "bool",
    torch.uint8: "unsigned char",
    torch.uint16: "unsigned short",
    torch.uint32: "unsigned",
    torch.uint64: "unsigned long",
    torch.int8: "signed char",
    torch.int16: "short",
    torch.int32: "int",
    torch.int64: "long",
    torch.float8_e4m3fn: "__nv_fp8_e4m3",
    torch.float8_e5m2: "__nv_fp8_e5m2",
    torch.float16: "__half",
    torch.bfloat16: "__nv_bfloat16",
    torch.float32: "float",
    torch.float64: "double",
    torch.complex64: "gpuscan::Complex<float>",
    torch.complex128: "gpuscan::Complex<double>",
}
_LITERAL_TOKENS = {"integer", "float", "string", "whitespace"}


def _as_cxx(value: Any) -> Any:
    """Jinja's `finalize`. It sees only what `{{ }}` prints, so filters get Python's values."""
    import jinja2

    for item in value if isinstance(value, tuple) else ():
        if isinstance(item, jinja2.Undefined):
            str(item)  # raises; printing the tuple would use repr, which does not
    if isinstance(value, torch.dtype):
        if value not in _CXX_TYPES:
            raise TemplateError(f"{value} has no C++ type here; pass the name of one as a string")
        return _CXX_TYPES[value]
    return str(value).lower() if isinstance(value, bool) else value


def _refuse_initialisers(name: str, text: str, environment: Any) -> None:
    """`v{{4,5}}` and `v{{4}}` are C++, which Jinja would quietly rewrite."""
    tokens_so_far: list[tuple[str, str]] = []
    for line, kind, token in environment.lex(text):
        if kind == "variable_end":
            kinds, tokens = (
                {kind for kind, _ in tokens_so_far},
                "".join(text for _, text in tokens_so_far),
            )
            is_literal = all(k in _LITERAL_TOKENS or t in "+-," for k, t in tokens_so_far)
            is_bare_number = kinds and not kinds & {"string", "whitespace"}
            if is_literal and (("operator", ",") in tokens_so_far or is_bare_number):
                cause = f"{{{{{tokens}}}}} would be rewritten by Jinja"
                raise TemplateError(f"template {name}, line {line}: {cause}. {rendering.RAW_HINT}")
        tokens_so_far.append((kind, token))
        if kind == "variable_begin":
            tokens_so_far = []


def fill(name: str, text: str, folder: Path, parameters: Mapping[str, Any]) -> str:
    import jinja2.meta

    environment = rendering.environment(folder, _as_cxx)
    named: set[str] = set()  # the variables that it, and the templates it includes, mention
    waiting, seen = [(name, text)], {""}
    while waiting:
        current_name, source = waiting.pop()
        with rendering.explained(current_name, folder):
            tree = environment.parse(source)
            _refuse_initialisers(current_name, source, environment)
        named |= {node.name for node in tree.find_all(jinja2.nodes.Name)}
        others = set(jinja2.meta.find_referenced_templates(tree))
        if None in others:  # a template whose name is computed might use any parameter
            named |= set(parameters)
        for other in sorted(filter(None, others - seen)):
            seen.add(other)
            with contextlib.suppress(jinja2.TemplateNotFound):  # rendering may never come to it
                waiting.append((other, environment.loader.get_source(environment, other)[0]))
    if unused := [parameter for parameter in parameters if parameter not in named]:
        is_flag = any(
            re.search("flags|include|arch|options", unused_name) for unused_name in unused
        )
        hint = "; flags go in gpuscan.jit.Options, as the second argument" * is_flag
        warnings.warn(f"template {name} does not use {', '.join(unused)}{hint}", stacklevel=4)
    return rendering.render(name, text, folder, parameters, _as_cxx)
