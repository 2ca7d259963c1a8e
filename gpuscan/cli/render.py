"""Print the specialised source of a kernel.

  gpuscan render cumsum --dtype bfloat16 --arch sm_90
  gpuscan render sum --shape 16384 16384 --dim 0 --warps 4
  gpuscan render masked_sum --shape 4 20 --lengths 8 12 10 18

The algorithms are in the headers that it includes; --headers prints them too.
"""

from __future__ import annotations

import argparse

from ..config import STRATEGIES, Config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("op", help="a function, such as cumsum")
    parser.add_argument("--dtype", default="float32", help="of the input (float32)")
    parser.add_argument("--shape", nargs="+", type=int, default=[2**26], metavar="SIZE")
    parser.add_argument("--dim", type=int, default=0, help="to scan or reduce (0)")
    parser.add_argument("--lengths", nargs="+", type=int, help="a static mask's row lengths")
    parser.add_argument("--arch", help="sm_90 and so on, or cpu (this machine's GPU, or sm_90)")
    parser.add_argument("--strategy", choices=STRATEGIES)
    parser.add_argument("--block-size", type=int, help="elements a tile")
    parser.add_argument("--warps", type=int)
    parser.add_argument("--headers", action="store_true", help="print the included headers too")


def run(args: argparse.Namespace) -> int:
    from ..calls.request import changed
    from ..masks import StaticMask
    from ..warmup import ahead, catalog

    if min(args.shape) < 1:
        raise ValueError("--shape takes sizes of 1 or more")
    request, operands = catalog.call(args.op, catalog.dtype_named(args.dtype), args.shape, args.dim)
    request = changed(request, **vars(Config(args.strategy, args.block_size, args.warps)))
    if args.lengths:
        mask = StaticMask.from_lengths(args.lengths, args.shape[-1])
        request, operands = changed(request, static_mask=mask.text), operands._replace(mask=None)
    present = [] if args.arch else ahead.visible_cards()
    card = present[0] if present else ahead.card_named(args.arch or "sm_90")
    source, _ = ahead.builds_for(request, operands, (), card)[0]
    for name, text in source.headers.items() if args.headers else ():
        print(f"// ---- {name}\n{text}")
    print(source.text, end="")
    return 0
