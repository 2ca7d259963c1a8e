"""Fills in Jinja templates. jinja2 is imported late, since it costs more than a cache hit."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .errors import TemplateError
from .source import TEMPLATES, Source, digest_of, read_text, with_headers

if TYPE_CHECKING:
    import jinja2

_REFERENCE = re.compile(r'(?:\{% (?:include|extends)|#include) "([^"]+)"')


@functools.lru_cache(maxsize=64)
def _compile(text: str, folder: Path) -> jinja2.Template:
    import jinja2

    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(folder, encoding="utf-8-sig"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    ).from_string(text)


def render(name: str, template: str, folder: Path, parameters: Mapping[str, Any]) -> str:
    """Fills in a template whose Jinja includes lie in `folder`."""
    import jinja2

    try:
        return _compile(template, folder).render(parameters)
    except jinja2.UndefinedError as error:
        raise TemplateError(f"template {name}: {error}; pass it as a keyword argument") from None
    except jinja2.TemplateSyntaxError as error:
        raise TemplateError(f"template {name}, line {error.lineno}: {error.message}") from None
    except jinja2.TemplateNotFound as error:
        raise TemplateError(f"template {name} needs {error}, which is not in {folder}") from None


def _with_all_it_includes(path: Path, found: dict[Path, str]) -> dict[Path, str]:
    if path not in found:
        found[path] = read_text(path)
        for name in _REFERENCE.findall(found[path]):
            _with_all_it_includes(Path(os.path.normpath(path.parent / name)), found)
    return found


class BundledSource(Source):
    """One of our own templates. The digest covers all that rendering reads, so a hit skips it."""

    def __init__(
        self, name: str, template: str, parameters: Mapping[str, Any], flags: tuple[str, ...] = ()
    ) -> None:
        self.name, self._template, self._parameters, self.flags = name, template, parameters, flags
        self.digest = self._current_digest()

    def _current_digest(self) -> str:
        files = _with_all_it_includes(TEMPLATES / self._template, {})
        return digest_of(self._template, self._parameters, list(files.values()))

    @functools.cached_property
    def files(self) -> tuple[str, Mapping[str, str]]:  # type: ignore[override]
        template = read_text(TEMPLATES / self._template)
        text = render(self._template, template, TEMPLATES, self._parameters)
        files = with_headers(self.name, text, TEMPLATES).files
        if self._current_digest() != self.digest:
            raise TemplateError(f"the files in {TEMPLATES} changed while in use; restart Python")
        return files
