"""Build kernels ahead of time.

Needs no GPU, so it works in `docker build`:

  gpuscan warm                                  every operation, along the last or a middle dim
  gpuscan warm --op cumsum --dtype float32 --arch sm_80 sm_90
  gpuscan warm mine.cu.j2 --set block_size=256 --arch sm_90

Kernels are specialised by options too. To run a job's calls at any sizes without a build:

  GPUSCAN_RECORD=kernels.txt python train.py
  gpuscan warm --from kernels.txt
  GPUSCAN_NO_BUILD=1 python train.py
"""

from __future__ import annotations

import argparse
import itertools
import time
from typing import TYPE_CHECKING

from ..progress import progress_bar
from . import common, templates

if TYPE_CHECKING:
    from ..warmup.ahead import Build


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("template", nargs="*", metavar="FILE", help="templates of your own")
    common.add_list(parser, "--op", "functions, such as cumsum (all)")
    common.add_list(parser, "--dtype", "input dtypes, such as bfloat16 (the common ones)")
    common.add_list(parser, "--arch", "sm_90 and so on, or cpu (this machine's GPUs, or its CPU)")
    parser.add_argument("--from", dest="file", help="a list that GPUSCAN_RECORD wrote")
    common.add_jobs(parser)
    templates.add_arguments(parser)


def _own_builds(args: argparse.Namespace) -> list[Build]:
    from ..backends import devices
    from ..jit.source import Target
    from ..warmup import ahead

    if not args.template:
        templates.refuse_arguments(args)
    builds: list[Build] = []
    for file, arch in itertools.product(args.template, args.arch or [None]):
        own = templates.specialised(file, args, arch)
        if own.is_cuda and not (arch or devices.visible_gpus()):
            raise ValueError(f"{file} is CUDA, and there is no GPU here; add --arch sm_90 or so")
        gpus = [devices.named(arch)] if arch else [*devices.visible_gpus()]
        targets = [gpu.target for gpu in gpus] if own.is_cuda else [Target()]
        builds += [(own, target) for target in targets]
    return builds + ahead.helpers_of(builds)


def run(args: argparse.Namespace) -> int:
    from ..jit import cache  # first, since it checks the operating system

    # isort: split
    from ..backends import devices
    from ..warmup import ahead

    start, builds = time.monotonic(), _own_builds(args)
    if args.op or args.dtype or args.file or not args.template:
        builds += ahead.builds_to_warm(args.op, args.dtype, arch=args.arch, from_file=args.file)
    with progress_bar() as progress:
        built, cached = ahead.build_all(builds, args.jobs, progress)
    print(f"{built} built in {time.monotonic() - start:.0f} s, {cached} already in {cache.root()}")
    if not (args.arch or args.file or args.template or devices.visible_gpus()):
        print("There is no GPU here, so those are CPU kernels. For a GPU, add --arch sm_90 or so.")
    return 0
