"""Seasonal naive with drift, for series with too few seasons to fit a regression."""

import math

from torch import Tensor

from lagkernels.models.searchcast import Setting
from lagkernels.models.seasonal_naive import get_seasonal_lag_indices
from lagkernels.training.solvers.moments import Segments
from lagkernels.training.solvers.searchcast.folds import Folds

SEASONAL_SCOPE = "seasonal"
_MAX_SPAN, _MIN_DIFFERENCE_COUNT = 800, 6
# Relative to the regression's MSE. The minimum over many periods is biased low.
_MAX_ERROR_RATIO = 0.6
# Relative to the variance of the scored rows. They differ from the regression's validation rows,
# so an outlier or a level shift alone can satisfy _MAX_ERROR_RATIO.
_MAX_VARIANCE_RATIO = 0.75


def select_seasonal_period(
    folds: Folds, channels: list[int], max_period: int, baseline_mse: float
) -> tuple[Setting, float] | None:
    """Select the period with the lowest MSE, among those too long for the regression to learn.

    Args:
        folds: Gives the series, and the regression's scored horizon and maximum lookback.
        channels: The indices of the series to score.
        max_period: The longest period to score.
        baseline_mse: The regression's validation MSE.

    Returns:
        The setting and its MSE, or None if no period meets both error ratio limits.
    """
    span = folds.segments.compute_median_span()
    if span > _MAX_SPAN:
        return None
    min_period = max(2, folds.horizon, folds.max_lookback // 2)
    max_period = min(max_period, 2 * span // 3, span - _MIN_DIFFERENCE_COUNT)
    x = _get_observed_values(folds.segments, channels)
    errors = {
        period: _estimate_mse(_compute_differences(x, period))
        for period in range(min_period, max_period + 1)
    }
    period = min(errors, key=errors.__getitem__, default=None)
    if period is None or not errors[period] < _MAX_ERROR_RATIO * baseline_mse:
        return None
    if not errors[period] < _MAX_VARIANCE_RATIO * _compute_scored_variance(x, period):
        return None
    return Setting(period, period, SEASONAL_SCOPE, "standard", 0, "none", 0.0, 0.0), errors[period]


def compute_lags_and_drift(
    segments: Segments, channels: list[int], period: int, steps: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the 1-based lag that each 0-based step repeats, and the drift [series, steps]."""
    differences = _compute_differences(_get_observed_values(segments, channels), period)
    drift_per_period = differences.nanmean(1, keepdim=True).nan_to_num()
    return -get_seasonal_lag_indices(steps, period), drift_per_period * (steps // period + 1).to(
        drift_per_period
    )


def _get_observed_values(segments: Segments, channels: list[int]) -> Tensor:
    return segments.filled[channels].where(segments.observed_mask[channels], math.nan)


def _compute_differences(x: Tensor, period: int) -> Tensor:
    return x[:, period:] - x[:, :-period]


def _compute_scored_variance(x: Tensor, period: int) -> float:
    """Return the within-series variance of the values that have a seasonal difference."""
    x = x[:, period:].where(_compute_differences(x, period).isfinite(), math.nan)
    return float((x - x.nanmean(1, keepdim=True)).square().nanmean())


def _estimate_mse(differences: Tensor) -> float:
    """Estimate the out-of-sample MSE of the series' mean as a forecast of `differences`."""
    differences = differences[differences.isfinite().sum(1) >= _MIN_DIFFERENCE_COUNT]
    counts = differences.isfinite().sum(1)
    centered = differences - differences.nanmean(1, keepdim=True)
    square_sums = centered.square().nansum(1)
    # A random walk's seasonal differences are autocorrelated, which lowers the effective count.
    correlation = (centered[:, 1:] * centered[:, :-1]).nansum(1) / square_sums
    correlation = correlation.nan_to_num().clamp(min=0)
    effective_counts = (counts * (1 - correlation) / (1 + correlation)).clamp(min=1.1)
    corrected_sums = square_sums * (effective_counts + 1) / (effective_counts - 1)
    return float((corrected_sums.sum() / counts.sum()).nan_to_num(math.inf))
