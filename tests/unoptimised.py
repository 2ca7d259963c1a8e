"""Builds CPU kernels in a third of the time, for tests that are about formulas."""

import copy

from gpuscan.backends.kernel import Kernel

real_source = Kernel.source


def unoptimised_source(kernel):
    source = copy.copy(real_source(kernel))
    if kernel.variant.instructions:
        source.flags = ("-O0", "-Dalways_inline=")
    return source


def install(monkeypatch):
    monkeypatch.setattr(Kernel, "source", unoptimised_source)
