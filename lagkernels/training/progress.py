"""Progress on standard error, from rank 0 only."""

import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from lagkernels.training.distributed import is_first

T = TypeVar("T")


def report_progress(line: str) -> None:
    """Print `line` to standard error on rank 0."""
    if is_first():
        print(line, file=sys.stderr, flush=True)


def track_progress(steps: Iterable[T], total: int, label: str) -> Iterator[T]:
    """Yield `steps`. On a terminal, show `label` and the step count out of `total` meanwhile."""
    if not (sys.stderr.isatty() and is_first()):
        yield from steps
        return
    next_update_time, line = time.monotonic(), ""
    try:
        for index, step in enumerate(steps):
            if time.monotonic() >= next_update_time:
                next_update_time, line = time.monotonic() + 0.2, f"{label}  step {index}/{total}"
                print(line, end="\r", file=sys.stderr, flush=True)
            yield step
    finally:
        print(" " * len(line), end="\r", file=sys.stderr, flush=True)
