"""The `gpuscan` command. Exit codes: 0 done, 1 failed, 2 bad usage or input, 130 interrupted."""

from __future__ import annotations

import argparse
import os
import sys
import warnings
from collections.abc import Sequence

from .. import __version__
from . import cache, doctor, render, tune, warm


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="gpuscan",
        description="gpuscan builds each kernel at first use and caches it. These commands do "
        "that ahead of time, and look after the cache.",
        epilog="GPUSCAN_CACHE_DIR moves the cache; GPUSCAN_NO_BUILD=1 makes a miss an error; "
        "GPUSCAN_NO_BACKGROUND=1 makes calls wait for their best kernels; "
        "GPUSCAN_RECORD=FILE lists what a job needs. `gpuscan COMMAND --help` has examples.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (warm, cache, doctor, render, tune):
        assert module.__doc__ is not None
        command = commands.add_parser(
            module.__name__.rpartition(".")[2],
            help=module.__doc__.splitlines()[0],
            description=module.__doc__,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    warnings.filterwarnings("ignore", "Failed to initialize NumPy")
    try:
        return args.run(args)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (ValueError, TypeError, IndexError, RuntimeError, OSError) as error:
        print(f"gpuscan: {error}", file=sys.stderr)
        is_usage = isinstance(error, (ValueError, TypeError, IndexError, FileNotFoundError))
        return 2 if is_usage else 1
