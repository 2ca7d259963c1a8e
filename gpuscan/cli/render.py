"""Print the specialised source of a kernel, its PTX, or its registers and spills.

  gpuscan render cumsum --dtype bfloat16 --arch sm_90
  gpuscan render sum --shape 16384 16384 --dim 0 --warps 4
  gpuscan render masked_sum --shape 4 20 --lengths 8 12 10 18
  gpuscan render mine.cu.j2 --set block_size=256 --set dtype=torch.float16
  gpuscan render mine.cu.j2 --set block_size=256 --resources --flag=--use_fast_math

A built-in's algorithms are in the headers that it includes; --headers prints them too.
"""

from __future__ import annotations

import argparse
import os
from typing import TYPE_CHECKING

from ..config import STRATEGIES, Config
from . import common, templates

if TYPE_CHECKING:
    from ..warmup.ahead import Build


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("op", metavar="OP|FILE", help="a function, such as cumsum, or a template")
    parser.add_argument("--dtype", default="float32", help="of the input (float32)")
    parser.add_argument("--shape", nargs="+", type=int, default=[2**26], metavar="SIZE")
    parser.add_argument("--dim", type=int, default=0, help="to scan or reduce (0)")
    parser.add_argument("--lengths", nargs="+", type=int, help="a static mask's row lengths")
    parser.add_argument("--arch", help="sm_90 and so on, or cpu (this machine's GPU, or sm_90)")
    parser.add_argument("--strategy", choices=STRATEGIES)
    parser.add_argument("--block-size", type=int, help="elements a tile")
    parser.add_argument("--warps", type=int)
    shown = parser.add_mutually_exclusive_group()
    shown.add_argument("--headers", action="store_true", help="print the included headers too")
    shown.add_argument("--ptx", action="store_true", help="compile it, and print its PTX")
    shown.add_argument("--resources", action="store_true", help="or its registers and spills")
    templates.add_arguments(parser)


def _built_in(args: argparse.Namespace) -> Build:
    from ..backends import devices
    from ..calls.request import replace
    from ..masks import StaticMask
    from ..warmup import ahead, catalog

    templates.refuse_arguments(args)
    if min(args.shape) < 1:
        raise ValueError("--shape takes sizes of 1 or more")
    request, operands = catalog.call(args.op, catalog.dtype_named(args.dtype), args.shape, args.dim)
    request = replace(request, **vars(Config(args.strategy, args.block_size, args.warps)))
    if args.lengths:
        mask = StaticMask.from_lengths(args.lengths, args.shape[-1])
        request, operands = replace(request, static_mask=mask.text), operands._replace(mask=None)
    present = [] if args.arch else devices.visible_gpus()
    backend = present[0] if present else devices.named(args.arch or "sm_90")
    return ahead.builds_for(backend, request, operands)[0]


def run(args: argparse.Namespace) -> int:
    from ..backends import devices
    from ..jit.own.inspection import inspect
    from ..jit.source import Target
    from ..warmup import catalog

    if args.op in catalog.NAMES or (args.op.isidentifier() and not os.path.isfile(args.op)):
        source, target = _built_in(args)
        shown = source
    else:
        source = own = templates.specialised(args.op, args, args.arch)
        is_known = own.options.arch or devices.visible_gpus() or not own.is_cuda
        shown, target = own.own, own.target() if is_known else Target(90)
    if args.ptx:
        print(inspect(source, target).ptx, end="")
    elif args.resources:
        rows = [
            (name, *map(str, figures))
            for name, figures in inspect(source, target).resources.items()
        ]
        sizes = [f"{heading}, B" for heading in ("Shared", "Stack", "Spill stores", "Spill loads")]
        common.print_table(("Kernel", "Registers", *sizes), rows)
    else:
        for name, text in shown.headers.items() if args.headers else ():
            print(f"// ---- {name}\n{text}")
        print(shown.text, end="")
    return 0
