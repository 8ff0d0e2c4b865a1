"""Detection and removal of outliers and level shifts that dwarf a series' other changes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# A change is anomalous above this multiple of the 95th percentile of the series' changes. That is
# about 14 standard deviations of Gaussian noise, and a pattern in over 5% of the changes is safe.
_THRESHOLD_FACTOR, _TAIL_FRACTION = 5.0, 0.05
# One outlier makes two large changes, so the percentile must skip at least that many.
_MIN_SKIPPED_COUNT = 2
# Large values are normal among mostly zeros, so the threshold is this much higher there.
_SPARSE_FACTOR = 20.0
_MIN_VALUE_COUNT = 12
# The half-width of the rolling median, and so the longest run of outliers.
_MAX_RUN_LENGTH = 3
_BATCH_VALUE_COUNT = 1 << 20


class CleanedSeries(NamedTuple):
    """Each field is [series, rows]."""

    values: Tensor
    """NaN at outliers. The rows before a level shift are moved to the level after it."""
    outlier_mask: Tensor
    shift_mask: Tensor
    """True at the first row of a new level."""


def remove_anomalies(series: Tensor, periods: Sequence[int]) -> CleanedSeries:
    """Remove the outliers and the level shifts of each series, independently of the others.

    An outlier is far from the median of its neighbours. A level shift is one jump after which at
    least two values stay. Neither is removed if it recurs one period earlier or later.

    Args:
        series: [series, rows], with NaN where missing.
        periods: The season lengths at which a large change can recur.

    Returns:
        The cleaned values, which are `series` itself if it has no anomaly, and what was removed.
    """
    values = series
    outlier_mask, shift_mask = (torch.zeros_like(series, dtype=torch.bool) for _ in range(2))
    if series.shape[1] < _MIN_VALUE_COUNT:
        return CleanedSeries(values, outlier_mask, shift_mask)
    batch_size = max(1, _BATCH_VALUE_COUNT // series.shape[1])
    for start in range(0, len(series), batch_size):
        batch = series[start : start + batch_size]
        changes = _compute_changes(batch).abs_()
        thresholds = _compute_thresholds(batch, changes)
        suspects = (changes > thresholds).any(1).nonzero()[:, 0]
        if not len(suspects):
            continue
        batch, thresholds, indices = batch[suspects], thresholds[suspects], start + suspects
        outlier_mask[indices] = _find_outliers(batch, thresholds, periods)
        batch = batch.masked_fill(outlier_mask[indices], math.nan)
        jumps = _find_level_shifts(batch, thresholds, periods)
        shift_mask[indices] = jumps != 0
        if not bool((outlier_mask[indices] | shift_mask[indices]).any()):
            continue
        values = series.clone() if values is series else values
        values[indices] = batch + F.pad(jumps.flip(1).cumsum(1).flip(1)[:, 1:], (0, 1))
    return CleanedSeries(values, outlier_mask, shift_mask)


def _compute_changes(series: Tensor) -> Tensor:
    """[series, rows]: each value minus the previous observed one, or NaN if either is missing."""
    missing_mask, previous = series.isnan(), series
    if bool((missing_mask[:, 1:] & ~missing_mask[:, :-1]).any()):
        positions = torch.arange(series.shape[1], device=series.device).expand_as(series)
        previous = series.gather(1, positions.masked_fill(missing_mask, 0).cummax(1).values)
    return F.pad(series[:, 1:] - previous[:, :-1], (1, 0), value=math.nan)


def _compute_thresholds(series: Tensor, changes: Tensor) -> Tensor:
    """[series, 1]: the size above which a change is anomalous; infinite if that is unknown."""
    value_counts = (~series.isnan()).sum(1, keepdim=True)
    ranks = (_TAIL_FRACTION * (changes > 0).sum(1, keepdim=True)).long()
    ranks = ranks.clamp(min=_MIN_SKIPPED_COUNT)
    typical = changes.nan_to_num().topk(int(ranks.max()) + 1).values.gather(1, ranks)
    is_sparse = 2 * (series == 0).sum(1, keepdim=True) > value_counts
    thresholds = _THRESHOLD_FACTOR * typical.where(~is_sparse, _SPARSE_FACTOR * typical)
    is_unknown = (value_counts < _MIN_VALUE_COUNT) | (is_sparse & (typical == 0))
    return thresholds.masked_fill(is_unknown, math.inf)


def _find_outliers(series: Tensor, thresholds: Tensor, periods: Sequence[int]) -> Tensor:
    # The observed values are packed together, so that a value beside a gap has neighbours.
    order = series.isnan().byte().argsort(dim=1, stable=True)
    packed = series.gather(1, order)
    padded = F.pad(packed, (_MAX_RUN_LENGTH, _MAX_RUN_LENGTH), value=math.nan)
    neighbors = padded.unfold(1, 2 * _MAX_RUN_LENGTH + 1, 1).sort().values
    counts = (~neighbors.isnan()).sum(2, keepdim=True)
    lower = neighbors.gather(2, ((counts - 1) // 2).clamp(min=0))[..., 0]
    upper = neighbors.gather(2, counts // 2)[..., 0]
    outlier_mask = (packed > upper + thresholds) | (packed < lower - thresholds)

    # A run that reaches the end is a level shift or a new trend, unless it is one value.
    is_settled = ~outlier_mask & ~packed.isnan()
    is_final_run = (is_settled.flip(1).cumsum(1).flip(1) == 0) & outlier_mask
    last = ((~packed.isnan()).sum(1, keepdim=True) - 1).clamp(min=2)
    steps = packed.diff().abs()
    is_isolated = (steps.gather(1, last - 1) > thresholds) & (
        steps.gather(1, last - 2) <= thresholds
    )
    # One value cannot tell an outlier from a shift, so it stays if the series has been there.
    final = packed.gather(1, last)
    earlier = packed.where(is_settled, math.nan).scatter_(1, last, math.nan)
    is_unseen = ~((earlier >= final).any(1, keepdim=True) & (earlier <= final).any(1, keepdim=True))
    outlier_mask &= ~is_final_run
    outlier_mask.scatter_(1, last, is_isolated & is_unseen)
    ends_with_pair = steps.gather(1, last - 1) <= thresholds
    outlier_mask.scatter_(1, last - 1, outlier_mask.gather(1, last - 1) & ~ends_with_pair)

    outlier_mask = torch.empty_like(outlier_mask).scatter_(1, order, outlier_mask)
    deviations = torch.empty_like(packed).scatter_(1, order, packed - (lower + upper) / 2)
    return outlier_mask & ~_find_recurrences(deviations, periods)


def _find_level_shifts(series: Tensor, thresholds: Tensor, periods: Sequence[int]) -> Tensor:
    """[series, rows]: the size of the level shift at each row, or 0."""
    changes = _compute_changes(series)
    sizes = changes.abs()
    # A jump beside a gap may be a trend, and one beside another large change is no lasting level.
    is_calm = F.pad(series.diff().abs() <= thresholds / 2, (2, 1))
    is_adjacent = F.pad(~series[:, :-1].isnan(), (1, 0))
    shift_mask = (sizes > thresholds) & is_adjacent & is_calm[:, :-2] & is_calm[:, 2:]
    return changes.where(shift_mask & ~_find_recurrences(changes, periods), 0)


def _find_recurrences(deviations: Tensor, periods: Sequence[int]) -> Tensor:
    """Whether a deviation of the same sign and a third of the size is one period away."""
    mask = torch.zeros_like(deviations, dtype=torch.bool)
    # A year is not a whole number of days or weeks, so a long period may be off by one row.
    for lag in {p + shift for p in periods for shift in ((-1, 0, 1) if p > 24 else (0,))}:
        earlier, later = deviations[:, :-lag], deviations[:, lag:]
        mask[:, lag:] |= earlier / later > 1 / 3
        mask[:, :-lag] |= later / earlier > 1 / 3
    return mask
