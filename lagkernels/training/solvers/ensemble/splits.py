"""The lookback, the held-out rows and the origins of an ensemble's fit."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lagkernels.data.gap_filling import fill_gaps
from lagkernels.training.solvers.ensemble.sampling import Origins, sample_origins
from lagkernels.utils.array_types import IntArray

MIN_HISTORY_LENGTH = 3
# Samples are bounded by windows and by values. The latter grows with the data, within a range.
_MAX_TRAINING_COUNT, _MIN_TRAINING_COUNT = 11_000, 2500
_MIN_VALUE_BUDGET, _MAX_VALUE_BUDGET = 3_000_000, 16_000_000
# Validation aims for this many horizons over all series, and at least 2 per series.
_VALIDATION_HORIZON_COUNT = 150
_MIN_ORIGINS_PER_SERIES, _MAX_ORIGINS_PER_SERIES = 3, 128
_TRAINING_RECENCY = 2.0
# Of the origins at the phase of the forecast, those at other phases add this fraction.
_OTHER_PHASE_FRACTION, _MIN_OTHER_PHASE_COUNT = 0.25, 400
# Above this number of series, the few longest lose their oldest rows.
_MAX_UNTRUNCATED_SERIES_COUNT = 3000


class Panel(NamedTuple):
    """Series [series, rows] that end in the same row."""

    observed: Tensor
    """NaN where missing."""
    filled: Tensor
    """NaN only before the start of a series."""
    lengths: Tensor
    """[series], on the CPU: the rows from the start of each series."""

    def keep_observed_origins(self, origins: Origins) -> Origins:
        """Return the origins whose last input is observed, and not interpolated from a target."""
        device = self.observed.device
        last = self.observed[origins.series_indices.to(device), -1 - origins.offsets.to(device)]
        return origins.select_subset(~last.isnan().cpu())


def build_panel(observed: Tensor, periods: Sequence[int]) -> Panel:
    """Fill the gaps of series [series, rows], and measure their lengths."""
    filled = fill_gaps(observed, periods)
    return Panel(observed, filled, (filled.shape[1] - filled.isnan().count_nonzero(1)).cpu())


def select_window_length(periods: Sequence[int], horizon: int, row_count: int) -> int:
    """Return a history length that holds several cycles and horizons, if there are the rows."""
    longest = max(periods, default=1)
    cycles = min(4 * longest, max(2048, 2 * longest + 128))
    preferred = max(64, min(10 * longest, 160), cycles, min(4 * horizon, 1024))
    return max(min(preferred, row_count), longest + 2)


def select_row_count(lengths: IntArray, periods: Sequence[int], horizon: int) -> int:
    """Return the number of last rows to fit on, for series of `lengths` [series].

    Every series is padded to that number. In a large catalogue it is at most twice the mean length,
    if that holds enough windows, so that one long series does not multiply the memory of all.
    """
    longest = int(lengths.max())
    if len(lengths) <= _MAX_UNTRUNCATED_SERIES_COUNT:
        return longest
    min_count = 2 * (select_window_length(periods, horizon, longest) + horizon)
    return min(longest, max(int(2 * lengths.mean()), min_count))


def select_holdout_counts(lengths: Tensor, horizon: int) -> Tensor:
    """Return [series]: the number of last rows to validate on, at most a third of a series."""
    preferred = horizon * max(2, -(-_VALIDATION_HORIZON_COUNT // len(lengths)))
    return (lengths // 3).clamp(max=preferred).minimum(lengths - MIN_HISTORY_LENGTH).clamp(min=0)


def sample_training_origins(
    panel: Panel,
    window_length: int,
    period: int,
    match_phase: bool,
    excluded_count: int,
    generator: torch.Generator,
) -> Origins:
    """Sample the origins to train on, none of which is in the last `excluded_count` rows.

    With `match_phase`, most are a whole number of periods before the end, as the forecast is.
    """
    lengths = panel.lengths - excluded_count
    counts = lengths - (lengths // 2).clamp(max=max(4, 2 * period)).clamp(min=MIN_HISTORY_LENGTH)
    budget = _get_window_budget(panel, window_length)
    recency = 1.0 if excluded_count else _TRAINING_RECENCY
    origins = _sample_phases(counts, budget, period if match_phase else 1, recency, generator)
    return panel.keep_observed_origins(origins._replace(offsets=origins.offsets + excluded_count))


def sample_validation_origins(
    panel: Panel, window_length: int, holdout_counts: Tensor, generator: torch.Generator
) -> Origins:
    """Sample origins in the last `holdout_counts` [series] rows, ordered by series."""
    series_count = len(holdout_counts)
    budget = _get_window_budget(panel, window_length) // 8
    budget = max(budget, _MIN_ORIGINS_PER_SERIES * series_count)
    budget = min(budget, _MAX_ORIGINS_PER_SERIES * series_count)
    return panel.keep_observed_origins(sample_origins(holdout_counts, budget, generator))


def _get_window_budget(panel: Panel, window_length: int) -> int:
    value_budget = min(max(int(panel.lengths.sum()), _MIN_VALUE_BUDGET), _MAX_VALUE_BUDGET)
    return min(max(value_budget // window_length, _MIN_TRAINING_COUNT), _MAX_TRAINING_COUNT)


def _sample_phases(
    counts: Tensor, budget: int, stride: int, recency: float, generator: torch.Generator
) -> Origins:
    matched = sample_origins(counts // stride, budget, generator, recency=recency)
    if stride == 1:
        return matched
    # The other phases keep the model valid for rows that end at another time of day.
    other_count = max(_OTHER_PHASE_FRACTION * len(matched.offsets), _MIN_OTHER_PHASE_COUNT)
    others = sample_origins(counts, int(other_count), generator, recency=recency)
    return Origins(
        torch.cat([matched.series_indices, others.series_indices]),
        torch.cat([matched.offsets * stride, others.offsets]),
    )
