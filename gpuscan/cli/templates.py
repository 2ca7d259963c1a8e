"""The options with which `render` and `warm` take a user's template."""

from __future__ import annotations

import argparse
import ast
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..jit.own.template import Template


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("for a template")
    group.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a parameter: a Python literal, true, false, a dtype such as torch.float32, or text",
    )
    for name in ("--flag", "--link-flag"):
        group.add_argument(name, action="append", default=[], help=f"write it as {name}=-X")


def refuse_arguments(args: argparse.Namespace) -> None:
    if args.set or args.flag or args.link_flag:
        raise ValueError("--set, --flag and --link-flag are for a template; name its file")


def _parameter(setting: str) -> tuple[str, Any]:
    import torch

    name, equals, text = setting.partition("=")
    if not (equals and name.isidentifier()):
        raise ValueError(f"--set takes NAME=VALUE, as in block_size=256, not {setting!r}")
    words: dict[str, Any] = {"true": True, "false": False}
    words |= {f"torch.{n}": x for n, x in vars(torch).items() if isinstance(x, torch.dtype)}
    try:
        return name, words[text] if text in words else ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return name, text


def specialised(file: str, args: argparse.Namespace, arch: str | None) -> Template:
    from ..jit import Options
    from ..jit.own.template import specialise

    options = Options(args.flag, args.link_flag, None if arch == "cpu" else arch)
    template = specialise(Path(file), options, dict(map(_parameter, args.set)))
    if arch == "cpu" and template.is_cuda:
        raise ValueError(f"{file} is CUDA, so it cannot be built for the CPU; try --arch sm_90")
    return template
