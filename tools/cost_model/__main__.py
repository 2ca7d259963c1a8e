"""Measures tiles on a GPU, and fits the cost model in `gpuscan/backends/cuda/cost.py` to them.

  python -m tools.cost_model measure             time the calls in timings.jsonl again
  python -m tools.cost_model measure --add LIST  add the calls of a GPUSCAN_RECORD list
  python -m tools.cost_model fit                 rewrite coefficients.json; needs no GPU
  python -m tools.cost_model report              the model's error, and what its choices lose

Measure again after changing a kernel or `footprint.py`.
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
    if args.command == "measure" and args.add:
        calls = [records.decode(line) for _, line in warm_list.read(args.add) if "call" in line]
        data.write(args.data, groups + measure.measure(calls))
    elif args.command == "measure":
        data.write(args.data, measure.measure([group.call for group in groups]))
    elif args.command == "fit":
        fit.refit(groups)
    else:
        print(fit.report(groups))


if __name__ == "__main__":
    main()
