"""The libraries that are built from one template."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .. import warm_list
from ..loader import load_library
from ..source import parse_arch
from .parameters import Export, exports_of
from .template import Template


class Libraries:
    """A template's library for each device, loaded when it is first wanted."""

    def __init__(self, template: Template, is_cuda: bool) -> None:
        self.template, self.is_cuda = template, is_cuda
        self._exports: dict[int | None, dict[str, Export]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Libraries, (self.template, self.is_cuda)

    def gpu_for(self, arguments: Sequence[Any]) -> int:
        """The one that a call runs on, or -1 for the CPU."""
        if not self.is_cuda:
            return -1
        if not torch.cuda.is_available():
            name = self.template.name
            raise RuntimeError(f"template {name} is CUDA, and torch sees no GPU to run it on")
        given = (x.device.index for x in arguments if isinstance(x, torch.Tensor) and x.is_cuda)
        gpu = next(given, torch.cuda.current_device())
        if arch := self.template.options.arch:
            (built, suffix), (major, minor) = (
                parse_arch(arch),
                torch.cuda.get_device_capability(gpu),
            )
            if built > 10 * major + minor or (suffix == "a" and built != 10 * major + minor):
                raise RuntimeError(
                    f"template {self.template.name} is built for {arch}, which cannot run on "
                    f"cuda:{gpu}, an sm_{major}{minor}; change `arch`, or leave it out"
                )
        return gpu

    def exports(self, gpu: int | None = None) -> dict[str, Export]:
        """For that GPU, or the current one."""
        if gpu not in self._exports:
            template, target = self.template, self.template.target(gpu)
            found = exports_of(load_library(template, target))
            self._exports[gpu] = {export.name.decode(): export for export in found}
            record = {"template": template.record, "target": vars(target)}
            warm_list.note(template.entry_name(target), lambda: record)
        return self._exports[gpu]
