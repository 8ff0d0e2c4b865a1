"""Interpolation of missing values from the same phase of nearby seasonal cycles."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

_BATCH_VALUE_COUNT = 1 << 20


def fill_gaps(
    series: Tensor,
    periods: Sequence[int],
    *,
    fill_start: bool = False,
    max_length: int | None = None,
) -> Tensor:
    """Replace missing values, so that a gap continues the season and joins its neighbours.

    Each series uses the period that explains its changes best, or a straight line if none does.

    Args:
        series: [series, rows], with NaN where missing.
        periods: The season lengths to consider.
        fill_start: Whether to fill the rows before the first value of a series too.
        max_length: Longer runs of missing values are not filled. None is no limit.

    Returns:
        [series, rows]; `series` itself if nothing is to be filled. An empty series stays NaN.
    """
    missing_mask = series.isnan()
    has_gaps = (missing_mask[:, 1:] & ~missing_mask[:, :-1]).any(1)
    indices = (missing_mask.any(1) if fill_start else has_gaps).nonzero()[:, 0]
    if not len(indices):
        return series
    result = series.clone()
    for batch in indices.split(max(1, _BATCH_VALUE_COUNT // series.shape[1])):
        filled = _fill_batch(series[batch], periods, fill_start)
        if max_length is not None:
            before, after = _find_neighbors(missing_mask[batch])
            filled.masked_fill_(after - before - 1 > max_length, math.nan)
        result[batch] = filled
    return result


def _fill_batch(series: Tensor, periods: Sequence[int], fill_start: bool) -> Tensor:
    missing_mask = series.isnan()
    started_mask = (~missing_mask).cumsum(1) > 0
    filled, best_error = _interpolate_gaps(series), series.diff().abs().nanmean(1, keepdim=True)
    for period in (period for period in periods if period < series.shape[1]):
        reference = _compute_seasonal_reference(series, period)
        residuals = series - reference
        error = residuals.diff().abs().nanmean(1, keepdim=True)
        # Before the start, the first residual would add its noise to every row.
        candidate, is_better = (
            reference + _interpolate_gaps(residuals) * started_mask,
            error < best_error,
        )
        filled = candidate.where(is_better & missing_mask & ~candidate.isnan(), filled)
        best_error = error.where(is_better, best_error)
    filled = filled.where(started_mask | fill_start, math.nan)
    # A filled value must not make a nonnegative series negative.
    return filled.where((series < 0).any(1, keepdim=True), filled.clamp(min=0))


def _compute_seasonal_reference(series: Tensor, period: int) -> Tensor:
    """For each row, the value that the other cycles have at its phase, or NaN if they have none."""
    row_count = series.shape[1]
    cycles = F.pad(series, (0, -row_count % period), value=math.nan).unflatten(1, (-1, period)).mT
    interpolated, observed_mask = _interpolate_gaps(cycles), ~cycles.isnan()
    ranks = observed_mask.cumsum(2)
    padded = F.pad(interpolated, (1, 1), value=math.nan)
    before = padded[..., :-2].masked_fill(ranks == 1, math.nan)
    after = padded[..., 2:].masked_fill(ranks == ranks[..., -1:], math.nan)
    reference = torch.stack([before, after]).nanmean(0).where(observed_mask, interpolated)
    return reference.mT.flatten(1)[:, :row_count]


def _find_neighbors(missing_mask: Tensor) -> tuple[Tensor, Tensor]:
    """The nearest observed positions along the last axis: -1 or its length if there is none."""
    length = missing_mask.shape[-1]
    positions = torch.arange(length, device=missing_mask.device).expand_as(missing_mask)
    before = positions.masked_fill(missing_mask, -1).cummax(-1).values
    after = positions.masked_fill(missing_mask, length).flip(-1).cummin(-1).values.flip(-1)
    return before, after


def _interpolate_gaps(values: Tensor) -> Tensor:
    """Linear along the last axis, and constant before the first value and after the last."""
    length, (before, after) = values.shape[-1], _find_neighbors(values.isnan())
    before = before.where(before >= 0, after.clamp(max=length - 1))
    after = after.where(after < length, before)
    distances = (torch.arange(length, device=values.device) - before).to(values.dtype)
    fractions = distances / (after - before).clamp(min=1)
    return values.gather(-1, before).lerp(values.gather(-1, after), fractions)
