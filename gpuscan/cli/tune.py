"""Find the fastest strategy, block size and warps for this GPU.

  gpuscan tune                                  cumsum and sum of float32
  gpuscan tune --op linear_recurrence --dtype bfloat16 float32

Each candidate's bits are checked, so tuning cannot change a result. Winners are stored in the
cache and used by later calls. Run it on an idle GPU, and before `gpuscan warm`.
"""

from __future__ import annotations

import argparse

from ..progress import progress_bar
from . import common


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_list(parser, "--op", "functions (cumsum and sum)")
    common.add_list(parser, "--dtype", "input dtypes (float32)")
    common.add_jobs(parser)
    common.add_json(parser)


def run(args: argparse.Namespace) -> int:
    from ..warmup.tune import tune

    ops, dtypes = args.op or ["cumsum", "sum"], args.dtype or ["float32"]
    with progress_bar() as progress:
        outcomes = list(tune(ops, dtypes, args.jobs, progress))
    if args.json:
        common.print_json(
            [outcome._asdict() | {"winner": vars(outcome.winner)} for outcome in outcomes]
        )
    else:
        rows = [
            (kind, *map(str, vars(winner).values()), f"{time:.1f}", f"{before:.1f}")
            for kind, winner, time, before in outcomes
        ]
        common.print_table(("Kind", "Strategy", "Block", "Warps", "µs", "µs before"), rows)
        print("Winners that beat the time before are stored.")
    return 0
