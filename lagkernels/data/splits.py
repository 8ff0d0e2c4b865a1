"""The row boundaries of the training, validation and test splits."""

from typing import NamedTuple

import pandas as pd

SPLIT_NAMES = ("70/10/20", "ett")


class ShortSeriesError(ValueError):
    """The series have fewer rows than a fit or a forecast needs."""


class SplitBoundaries(NamedTuple):
    """The exclusive end row of the `train`, `validation` and `test` splits."""

    train: int
    validation: int
    test: int

    def has_windows(self, lookback: int, horizon: int) -> bool:
        """Return whether each split has at least one window of `lookback` + `horizon` rows.

        Validation and test windows take their history from the preceding rows.
        """
        row_counts = (
            self.train - lookback,
            self.validation - self.train,
            self.test - self.validation,
        )
        return min(row_counts) >= horizon


def compute_split_boundaries(
    split: str, index: pd.Index, lookback: int, horizon: int
) -> SplitBoundaries:
    """Compute the boundaries of a named split.

    Args:
        split: "70/10/20" for these percentages of the rows, or "ett" for 12, 4 and 4 months.
        index: The index of the table. "ett" requires dates.
        lookback: The number of history rows in a window.
        horizon: The number of target rows in a window.

    Returns:
        The exclusive end row of each split.

    Raises:
        ValueError: If `split` is unknown or does not apply to `index`, or if a split would have
            no window. The message gives the required row count.
    """
    sizes = f"lookback {lookback} and horizon {horizon}"
    if split.lower() == "ett":
        boundaries = _split_by_months(index)
        min_row_count, advice = boundaries.test, "use --split 70/10/20"
        if not boundaries.has_windows(lookback, horizon):
            raise ValueError(
                f"the ett split has {boundaries.train} training rows and "
                f"{boundaries.test - boundaries.validation} test rows, too few for {sizes}; "
                f"shorten them or {advice}"
            )
    elif split == "70/10/20":
        boundaries = _split_by_ratio(len(index))
        min_row_count = _compute_min_row_count(lookback, horizon)
        advice = "shorten the lookback or the horizon"
    else:
        raise ValueError(f"split is {split!r}; expected {' or '.join(SPLIT_NAMES)}")
    if len(index) < min_row_count:
        raise ShortSeriesError(
            f"the series are too short: the {split} split with {sizes} needs {min_row_count} rows, "
            f"and there are {len(index)}; add rows or {advice}"
        )
    return boundaries


def _split_by_months(index: pd.Index) -> SplitBoundaries:
    """Use months of 30 days, which gives the published boundaries of both ETTh and ETTm."""
    step = abs(index.to_series().diff().median()) if isinstance(index, pd.DatetimeIndex) else None
    if not (isinstance(step, pd.Timedelta) and step):
        raise ValueError("the ett split counts months, so it needs dates; use --split 70/10/20")
    rows_per_month = round(pd.Timedelta(days=30) / step)
    return SplitBoundaries(12 * rows_per_month, 16 * rows_per_month, 20 * rows_per_month)


def _split_by_ratio(row_count: int) -> SplitBoundaries:
    return SplitBoundaries(int(0.7 * row_count), row_count - int(0.2 * row_count), row_count)


def _compute_min_row_count(lookback: int, horizon: int) -> int:
    """Search downward, because by rounding one more row can shrink the validation split."""
    row_count = max(10 * horizon, int((lookback + horizon) / 0.7)) + 10
    while _split_by_ratio(row_count - 1).has_windows(lookback, horizon):
        row_count -= 1
    return row_count
