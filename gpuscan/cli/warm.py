"""Build kernels ahead of time.

Needs no GPU, so it works in `docker build`:

  gpuscan warm                                  every operation, along the last or a middle dim
  gpuscan warm --op cumsum --dtype float32 --arch sm_80 sm_90

Kernels are specialised by options too. To run a job's calls at any sizes without a build:

  GPUSCAN_RECORD=kernels.txt python train.py
  gpuscan warm --from kernels.txt
  GPUSCAN_NO_BUILD=1 python train.py
"""

from __future__ import annotations

import argparse
import time

from . import common


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_list(parser, "--op", "functions, such as cumsum (all)")
    common.add_list(parser, "--dtype", "input dtypes, such as bfloat16 (the common ones)")
    common.add_list(parser, "--arch", "sm_90 and so on, or cpu (this machine's GPUs, or its CPU)")
    parser.add_argument("--from", dest="file", help="a list that GPUSCAN_RECORD wrote")
    common.add_jobs(parser)


def run(args: argparse.Namespace) -> int:
    from ..jit import cache
    from ..warmup.ahead import visible_cards, warm

    start = time.monotonic()
    with common.progress_bar() as progress:
        built, cached = warm(
            args.op,
            args.dtype,
            arch=args.arch,
            from_file=args.file,
            jobs=args.jobs,
            progress=progress,
        )
    print(f"{built} built in {time.monotonic() - start:.0f} s, {cached} already in {cache.root()}")
    if not (args.arch or args.file or visible_cards()):
        print("There is no GPU here, so those are CPU kernels. For a GPU, add --arch sm_90 or so.")
    return 0
