"""Measures tiles on a GPU, and fits the cost model in `gpuscan/backends/cuda/cost.py` to them.

  python -m tools.cost_model measure             time the calls in timings.jsonl on this GPU
  python -m tools.cost_model measure --add LIST  time the calls of a GPUSCAN_RECORD list instead
  python -m tools.cost_model fit                 rewrite coefficients.json; needs no GPU
  python -m tools.cost_model report              the model's error, and what its choices lose

A new time replaces that of the same call on the same card. Measure again after changing
a kernel or `footprint.py`.
"""

from __future__ import annotations

import argparse
from pathlib import Path

from gpuscan.backends import records
from gpuscan.jit import warm_list

from . import data, fit, measure


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", choices=("measure", "fit", "report"))
    parser.add_argument("--add", type=Path, metavar="LIST", help="with measure: new calls")
    parser.add_argument("--data", type=Path, default=data.FILE, help="in place of timings.jsonl")
    args = parser.parse_args()

    groups = data.read(args.data) if args.data.exists() else []
    if args.command == "measure":
        calls = [group.call for group in groups]
        if args.add:
            calls = [records.decode(line) for _, line in warm_list.read(args.add) if "call" in line]
        data.write(args.data, groups + measure.measure(data.distinct(calls)))
    elif not groups:
        parser.error(f"{args.data} has no timings; run `measure --add LIST` first")
    elif args.command == "fit":
        fit.refit(groups)
    else:
        print(fit.report(groups))


if __name__ == "__main__":
    main()
