"""Repeated runs: their seeds, and the mean and standard deviation of their scores."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple


class ScoreSummary(NamedTuple):
    """The statistics of one score over seeds. A format spec such as `.3f` gives "mean ± std"."""

    mean: float
    std: float | None
    """The sample standard deviation, or None for a single run."""

    def __format__(self, spec: str) -> str:
        return f"{self.mean:{spec}}" + ("" if self.std is None else f" ± {self.std:{spec}}")


def list_seeds(first_seed: int, seed_count: int) -> range:
    """Return `seed_count` consecutive seeds from `first_seed`.

    Raises:
        ValueError: `seed_count` is below 1.
    """
    if seed_count < 1:
        raise ValueError(f"--seeds is {seed_count}; expected at least 1")
    return range(first_seed, first_seed + seed_count)


def summarize_scores(scores: Sequence[float]) -> ScoreSummary:
    """Return the mean and the sample standard deviation of one or more finite `scores`."""
    std = statistics.stdev(scores) if len(scores) > 1 else None
    return ScoreSummary(statistics.fmean(scores), std)
