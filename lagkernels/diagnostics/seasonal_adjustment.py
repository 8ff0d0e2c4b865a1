"""Removal of calendar cycles: by position means, by harmonic regression and by STL."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

Array = NDArray[np.float64]

_MIN_CYCLE_COUNT = 4
# STL's time per row and its memory grow with the period. This is one day of minutes.
_MAX_STL_PERIOD = 1440
# The defaults of statsmodels' STL, without robustness weights.
_STL_SEASONAL_WINDOW, _STL_ITERATION_COUNT = 7, 5


class _Cycle(NamedTuple):
    name: str
    days: float
    positions: NDArray[np.int64]
    """Each row's position in the cycle."""


def iterate_adjustments(table: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield the name and the result of each seasonal adjustment of `table` [rows, channels].

    A daily, weekly or yearly cycle is used if the dates in the index have at least 2 rows per cycle
    and span 4 cycles. With no such cycle, nothing is yielded. Missing values stay missing.
    """
    index = table.index
    if not isinstance(index, pd.DatetimeIndex) or not (cycles := _find_cycles(index)):
        return
    for cycle in cycles:
        position_means = table.groupby(cycle.positions).transform("mean")
        yield f"without {cycle.name} cycle", table - position_means

    local_times = index.tz_localize(None)
    days = np.asarray((local_times - local_times.min()) / pd.Timedelta(days=1))
    phases = 2 * np.pi * days[:, None] / [cycle.days for cycle in cycles]
    design = np.column_stack([np.ones(len(days)), np.sin(phases), np.cos(phases)])
    series = table.to_numpy(float).T
    yield "without harmonics", table - np.transpose([_fit_regression(design, x) for x in series])

    period = round(cycles[0].days * (len(days) - 1) / days.max())
    if 2 <= period <= _MAX_STL_PERIOD:
        # Gaps take the position mean plus an interpolated remainder, which preserves the cycle.
        position_means = table.groupby(cycles[0].positions).transform("mean").fillna(0)
        filled = (table - position_means).interpolate(limit_direction="both") + position_means
        seasons = [compute_stl_season(x, period) for x in filled.to_numpy(float).T]
        yield "without STL season", table - np.transpose(seasons)


def _find_cycles(index: pd.DatetimeIndex) -> list[_Cycle]:
    """Return the calendar cycles that `index` resolves, shortest first."""
    second = np.asarray((index.hour * 60 + index.minute) * 60 + index.second)
    step, span = abs(index.to_series().diff().median()), index.max() - index.min()
    cycles = (
        _Cycle("daily", 1, second),
        _Cycle("weekly", 7, np.asarray(index.day_of_week) * 86_400 + second),
        _Cycle("yearly", 365.25, np.asarray(index.month)),
    )
    return [
        cycle
        for cycle in cycles
        if 2 * step <= pd.Timedelta(days=int(cycle.days)) <= span / _MIN_CYCLE_COUNT
    ]


def _fit_regression(design: Array, x: Array) -> Array:
    """Return the least-squares fit of the observed values of x, at every row."""
    observed_mask = np.isfinite(x)
    # `rcond` drops a sine that is sampled only at its zeros.
    return design @ np.linalg.lstsq(design[observed_mask], x[observed_mask], rcond=1e-8)[0]


def compute_stl_season(x: Array, period: int) -> Array:
    """Return the seasonal component of STL, the seasonal-trend decomposition by LOESS.

    Args:
        x: One series [rows] with no missing value, and at least 2 · `period` rows.
        period: The length of the cycle in rows, at least 2.
    """
    row_count = len(x)
    trend_window = int(np.ceil(1.5 * period / (1 - 1.5 / _STL_SEASONAL_WINDOW))) | 1
    low_pass_window = (period + 1) | 1
    trend = season = np.zeros(row_count)
    for _ in range(_STL_ITERATION_COUNT):
        # Smooth each cycle subseries, and extrapolate it by one cycle at both ends.
        detrended, smoothed = x - trend, np.empty(row_count + 2 * period)
        for positions in np.split(np.arange(period), [row_count % period]):
            if len(positions):  # The first `row_count % period` subseries have one more value.
                rows = np.arange(0, len(smoothed) - positions[0], period) + positions[:, None]
                smoothed[rows] = _smooth_loess(detrended[rows[:, :-2]], _STL_SEASONAL_WINDOW)
        low_pass = smoothed
        for window in period, period, 3:
            low_pass = np.convolve(low_pass, np.full(window, 1 / window), "valid")
        season = smoothed[period:-period] - _smooth_loess(low_pass[None], low_pass_window)[0, 1:-1]
        trend = _smooth_loess((x - season)[None], trend_window)[0, 1:-1]
    return season


def _smooth_loess(x: Array, window: int) -> Array:
    """Evaluate local linear fits of x [series, n] at the positions -1 to n, for an odd `window`."""
    length = x.shape[1]
    if window >= length:
        return x @ _compute_loess_weights(np.arange(-1, length + 1), length, window).T
    # Interior positions share the last row of weights, and the two ends mirror each other.
    weights = _compute_loess_weights(np.arange(-1, window // 2 + 1), window, window)
    interior = [np.correlate(row, weights[-1], "valid") for row in x]
    start, end = x[:, :window] @ weights[:-1].T, x[:, : -window - 1 : -1] @ weights[-2::-1].T
    return np.concatenate([start, interior, end], axis=1)


def _compute_loess_weights(positions: NDArray[np.int64], length: int, window: int) -> Array:
    """Return the weights [positions, length] of tricube-weighted linear fits to `length` values."""
    offsets = np.arange(length) - positions[:, None]
    bandwidths = np.abs(offsets).max(1, keepdims=True) + (window - length) // 2
    weights: Array = (1 - (np.abs(offsets) / bandwidths) ** 3) ** 3
    weights /= weights.sum(1, keepdims=True)
    mean_offsets = (weights * offsets).sum(1, keepdims=True)
    centered = offsets - mean_offsets
    variances = (weights * centered**2).sum(1, keepdims=True)
    # With one nonzero weight the slope is undetermined, and the fit is that value.
    weights *= 1 - mean_offsets * centered / np.where(variances > 0, variances, np.inf)
    return weights
