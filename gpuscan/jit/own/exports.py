"""Finds the `extern "C"` functions in a preprocessed template, and lists them for the library."""

from __future__ import annotations

import re
from collections.abc import Iterator

_LINE_MARKER = re.compile(r'^# \d+ "(.*)"(.*)$', re.MULTILINE)
_TOKEN = re.compile(
    r"""^\#.*|\w*R"([^(\s]*)\((?s:.*?)\)\1"|"(?:\\.|[^"\\\n])*"|\d[\w.']*|'(?:\\.|[^'\\\n])*'|\w+|::|\S""",
    re.MULTILINE,
)
_OPENING, _CLOSING = ("(", "[", "{"), (")", "]", "}")
# Words whose brackets are not a function's parameters.
_DECORATIONS = {"__attribute__", "alignas", "decltype", "typeof", "__typeof__"}


def own_text(preprocessed: str, own_folder: str) -> str:
    """What came from the template and its headers. Other files have absolute paths."""
    _, *parts = _LINE_MARKER.split(preprocessed)
    pairs = zip(parts[::3], parts[2::3])
    return "".join(text for path, text in pairs if path.startswith(own_folder) or path[:1] != "/")


def outside_headers(preprocessed: str, own_folder: str) -> list[str]:
    """Those that the template or its headers include, apart from the system's."""
    found, current = [], ""
    for path, flags in _LINE_MARKER.findall(preprocessed):
        is_own = current.startswith(own_folder) or current == "template"
        if is_own and flags.split() == ["1"] and not path.startswith(own_folder):
            found.append(path)
        current = path
    return found


def _bracketed(tokens: Iterator[str]) -> str:
    """The rest of a bracket that has just opened."""
    depth, inside = 1, []
    for token in tokens:
        depth += (token in _OPENING) - (token in _CLOSING)
        if not depth:
            break
        inside.append(token)
    return " ".join(inside)


def _host_function(head: list[str]) -> str | None:
    """The name of the one that a declaration is about, if other files could call it."""
    spaces = set(re.findall(r"__attribute__ \(\( (global|device|host) \)", " ".join(head)))
    if (spaces and "host" not in spaces) or {"static", "typedef", "template"} & set(head):
        return None
    angles = 0
    for place, token in enumerate(head):
        angles += (token == "<") - (token == ">")
        if token == "=":
            break
        if token[0] == "(" and place > 1 and not angles and head[place - 1] not in _DECORATIONS:
            name = head[place - 1]
            is_plain = name.isidentifier() and head[place - 2] not in ("::", "operator")
            return name if is_plain and not token.startswith("(*") else None
    return None


def find(text: str) -> dict[str, str]:
    """Each function's name, with and without its namespaces."""
    tokens = (match[0] for match in _TOKEN.finditer(text) if match[0][0] != "#")
    scopes = [("::", False)]  # the qualifier, and whether the linkage is C's
    head: list[str] = []  # of the current declaration, with a bracket as one token
    declared, found = set(), {}
    for token in tokens:
        qualifier, is_c = scopes[-1]
        if token not in ("{", "}", ";"):
            head.append(token + _bracketed(tokens) if token in _OPENING else token)
            continue
        is_c = '"C"' in head or (is_c and '"C++"' not in head)
        if token == "}":
            scopes = scopes[:-1] or scopes
        elif token == "{" and head[-1:] in (['"C"'], ['"C++"']):
            scopes.append((qualifier, is_c))
        elif token == "{" and "namespace" in head[:2]:
            words = [word for word in head if word.isidentifier() and word not in _DECORATIONS]
            names = words[words.index("namespace") + 1 :]
            scopes.append((qualifier + "".join(f"{name}::" for name in names), is_c))
        else:
            name = _host_function(head)
            if name and is_c:
                declared.add(qualifier + name)
            if token == "{":
                _bracketed(tokens)
                if name and qualifier + name in declared:
                    found[name] = qualifier + name
        head = []
    return found


def table(functions: dict[str, str]) -> str:
    rows = "".join(
        f'    gpuscan_exports::exported<{whole}>("{name}", {whole}),\n'
        for name, whole in functions.items()
    )
    return (
        '\n#line 1 "exports"\n#ifndef __CUDA_ARCH__\n'
        'extern "C" __attribute__((visibility("default"))) const void* gpuscan_table() {\n'
        f"  static const gpuscan_exports::Export gpuscan_all[] = {{\n{rows}    {{}}}};\n"
        "  return gpuscan_all;\n}\n#endif\n"
    )
