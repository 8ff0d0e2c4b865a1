"""Commands under torchrun."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import typer


@contextmanager
def run_on_all_ranks(device: str | None) -> Iterator[None]:
    """Run the block in torchrun's group, if any. Other ranks than 0 log only errors, then exit."""
    from lagkernels.training import distributed

    with distributed.joined(device):
        is_first = distributed.is_first()
        if not is_first:
            logging.getLogger("lagkernels").setLevel(logging.ERROR)
        yield
    if not is_first:
        raise typer.Exit
