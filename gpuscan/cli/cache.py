"""List or delete cached kernels.

  gpuscan cache list                     entries with their sizes and ages
  gpuscan cache path                     where they are
  gpuscan cache prune --older-than 7     delete old and damaged entries
  gpuscan cache clear                    delete every entry

Other files in the folder are left alone, and so are tuning results unless you say otherwise.
Running programs keep the kernels they have loaded.
"""

from __future__ import annotations

import argparse
import contextlib
import time

from . import common

_DAY = 24 * 3600


def _days(text: str) -> float:
    if not float(text) >= 0:
        raise argparse.ArgumentTypeError("must be a number of days, 0 or more")
    return float(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    common.add_json(actions.add_parser("list", help="entries with their sizes and ages"))
    actions.add_parser("path", help="print the cache's folder")
    actions.add_parser("prune", help="delete old and damaged entries").add_argument(
        "--older-than", type=_days, default=30, metavar="DAYS", help="days since the build (30)"
    )
    actions.add_parser("clear", help="delete every entry").add_argument(
        "--tuning", action="store_true", help="delete the results of tuning too"
    )


def _age(seconds: float) -> str:
    for unit, size in (("d", _DAY), ("h", 3600), ("min", 60)):
        if seconds >= size:
            return f"{seconds / size:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def run(args: argparse.Namespace) -> int:
    from ..jit import cache, results

    if args.action == "path":
        print(cache.root())
        return 0
    entries = list(cache.entries())
    if args.action == "list" and args.json:
        common.print_json(
            [
                {"gpu": path.parent.name, "name": path.stem, "bytes": size, "age_seconds": age}
                for path, size, age in ((e.path, e.size, time.time() - e.built) for e in entries)
            ]
        )
        return 0
    if args.action == "list":
        rows = [
            (
                e.path.parent.name,
                e.path.stem[:-24],
                f"{e.size / 1e3:.0f} kB",
                _age(time.time() - e.built),
            )
            for e in entries
        ]
        common.print_table(("GPU", "Kernel", "Size", "Age"), rows)
    else:
        if args.action == "prune":
            oldest = time.time() - args.older_than * _DAY
            sound = {entry for entry in entries if not entry.is_damaged}
            # A CUDA runtime is older than the kernels that link to it, and stays while they do.
            needed = {entry.runtime for entry in sound if entry.built > oldest}
            kept = {entry for entry in sound if entry.built > oldest or entry.path in needed}
            entries = [entry for entry in entries if entry not in kept]
        for entry in entries:
            entry.path.unlink(missing_ok=True)
        for folder in cache.folders():
            cache.sweep(folder)
            if args.action == "clear" and args.tuning:
                results.delete_all(folder)
        for folder in {entry.path.parent for entry in entries}:
            with contextlib.suppress(OSError):  # something else is in it
                folder.rmdir()
    size = sum(entry.size for entry in entries) / 1e6
    verb = "in" if args.action == "list" else "deleted from"
    print(f"{len(entries)} entries ({size:.1f} MB) {verb} {cache.root()}")
    return 0
