"""Many builds at once, and a bar that counts them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

Progress = Callable[[int, int], None]  # takes how many are done, and how many there are
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def in_parallel(
    work: Callable[[_Item], _Result],
    items: Sequence[_Item],
    jobs: int | None,
    progress: Progress | None,
) -> list[_Result]:
    from concurrent.futures import ThreadPoolExecutor, as_completed

    if jobs is not None and jobs < 1:
        raise ValueError(f"jobs must be at least 1, not {jobs}")
    threads = ThreadPoolExecutor(jobs or len(os.sched_getaffinity(0)))
    try:
        futures = [threads.submit(work, item) for item in items]
        for done, future in enumerate(as_completed(futures), start=1):
            future.result()  # so that the first failure stops the rest
            if progress:
                progress(done, len(futures))
    finally:
        threads.shutdown(cancel_futures=True)
    return [future.result() for future in futures]


@contextlib.contextmanager
def progress_bar() -> Iterator[Progress]:
    """It shows only on a terminal or in a notebook."""
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    columns = (*progress.Progress.get_default_columns(), progress.MofNCompleteColumn())
    is_seen = console.is_terminal or console.is_jupyter
    with progress.Progress(*columns, console=console, disable=not is_seen) as bar:
        task = bar.add_task("Building", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
