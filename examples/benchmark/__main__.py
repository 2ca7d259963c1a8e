"""Checks gpuscan's results, then times it beside a copy, torch, torch.compile and CUB.

Without a GPU it times the CPU alone.

python examples/benchmark [--only PART ...] [--out FOLDER]
"""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path

import cpu
import loops
import report
import selective
import targets
import torch

TIMED_BESIDE_A_COPY = (
    "cases",
    "sums",
    "sweep",
    "corners",
    "gradients",
    "operators",
    "models",
    "wide",
    "rows",
    "segments",
)
ON_A_GPU = (
    *TIMED_BESIDE_A_COPY,
    "loops",
    "selective",
    "calls",
    "loaded",
    "loader",
    "stalls",
    "warm",
)
Parts = Iterator[tuple[str, object]]  # each one's name and results


def measure_gpu(args: argparse.Namespace) -> Parts:
    import cases
    import derived
    import kernels
    import many_kernels
    import models
    import segmented
    import small_calls
    import sweep
    import waits
    import wide

    versions = f"torch {torch.__version__}, CUDA {torch.version.cuda}"
    yield "machine", f"{torch.cuda.get_device_name()}, {versions}"
    if "calls" in args.only:
        yield "calls", small_calls.wall_times()
        yield "contest", small_calls.contest_entries()
    if "loaded" in args.only:
        yield "loaded", many_kernels.measure()
    chosen = {"cases": cases.listed(), "sums": cases.sums(), "models": models.listed()}
    chosen |= {"gradients": derived.gradients(), "operators": derived.operators()}
    chosen |= {"wide": wide.listed(), "rows": segmented.rows(), "segments": segmented.segments()}
    chosen["corners"] = [draw.case() for draw in sweep.CORNERS]
    for seed in args.seeds:
        chosen[f"sweep {seed}"] = [draw.case() for draw in sweep.draws(args.shapes, seed)]
    chosen = {part: group for part, group in chosen.items() if part.split()[0] in args.only}
    compile = not args.no_compile
    kernels.build_in_parallel([case for group in chosen.values() for case in group], compile)
    for part, group in chosen.items():
        yield part, [kernels.measure(case, compile) for case in group]
    if "loops" in args.only:
        yield "loops", loops.measure_gpu()
        yield "loop builds", loops.first_calls()
    if "selective" in args.only:
        yield "selective", selective.measure_gpu()
        yield "delta rule", selective.measure_delta_rule()
    if "loader" in args.only:
        yield "loader", waits.first_calls()
    if "stalls" in args.only:
        yield "stalls", waits.changing_shapes()
    if "warm" in args.only:
        yield "warm", waits.default_warm()


def measure(args: argparse.Namespace) -> Parts:
    if set(args.only) & set(ON_A_GPU):
        yield from measure_gpu(args)
    if "cpu" in args.only:
        yield "cpu", cpu.measure()
        yield "CPU loops", loops.measure_cpu()
        yield "CPU selective", selective.measure_cpu()


def main() -> None:
    at_hand = ON_A_GPU * torch.cuda.is_available() + ("cpu",)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=(*ON_A_GPU, "cpu"), default=at_hand)
    parser.add_argument("--shapes", type=int, default=160, help="in the sweep")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="a sweep for each")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--out", type=Path, default=Path("benchmark-results"))
    args = parser.parse_args()
    if not set(args.only) <= set(at_hand):
        parser.exit(1, "Only the part `cpu` runs without a GPU, and torch sees none.\n")

    args.out.mkdir(parents=True, exist_ok=True)
    results = {}
    for part, measured in measure(args):
        # Saved after each part, so that a run that is cut short keeps what it has timed.
        results[part] = measured
        (args.out / "results.json").write_text(json.dumps(results, indent=1))
        print(f"Saved: {part}", file=sys.stderr)
    print(report.markdown(results), targets.missed(results), sep="\n")
    if "cases" in results:
        report.plot(results, args.out / "shares.png")


if __name__ == "__main__":
    main()
