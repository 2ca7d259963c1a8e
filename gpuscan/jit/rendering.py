"""Fills in Jinja templates. jinja2 is imported late, since it costs more than a cache hit."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .errors import TemplateError
from .source import TEMPLATES, Source, digest_of, read_text, with_headers

if TYPE_CHECKING:
    import jinja2

_REFERENCE = re.compile(r'(?:\{% (?:include|extends)|#include) "([^"]+)"')


RAW_HINT = "If it is C++, put a space after the first brace, or use {% raw %} ... {% endraw %}"
Finalize = Callable[[Any], Any] | None  # turns what `{{ }}` is about to print into something else


def environment(folder: Path, finalize: Finalize) -> Any:
    import jinja2

    class Loader(jinja2.FileSystemLoader):
        def get_source(self, environment: Any, template: str) -> Any:
            try:
                return super().get_source(environment, template)
            except UnicodeDecodeError:
                raise TemplateError(f"{folder / template} is not UTF-8; save it as UTF-8") from None

    return jinja2.Environment(
        loader=Loader(folder, encoding="utf-8-sig"),
        undefined=jinja2.StrictUndefined,
        finalize=finalize,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )


@functools.lru_cache(maxsize=64)
def _compile(text: str, folder: Path, finalize: Finalize) -> jinja2.Template:
    return environment(folder, finalize).from_string(text)


@contextlib.contextmanager
def explained(name: str, folder: Path) -> Iterator[None]:
    import jinja2

    try:
        yield
    except jinja2.UndefinedError as error:
        message = f"template {name}: {error}; pass it as a keyword argument. {RAW_HINT}"
        raise TemplateError(message) from None
    except jinja2.TemplateSyntaxError as error:
        place = f"template {error.name or name}, line {error.lineno}"
        raise TemplateError(f"{place}: {str(error.message).rstrip('.')}. {RAW_HINT}") from None
    except jinja2.TemplateNotFound as error:
        raise TemplateError(f"template {name} needs {error}, which is not in {folder}") from None
    except RecursionError:
        raise TemplateError(f"template {name} nests too deeply; does it include itself?") from None


def render(
    name: str, template: str, folder: Path, parameters: Mapping[str, Any], finalize: Finalize = None
) -> str:
    """Fills in a template whose Jinja includes lie in `folder`."""
    with explained(name, folder):
        return _compile(template, folder, finalize).render(parameters)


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
