"""Forecast errors on the calibration rows, from which the intervals are estimated."""

from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from lagkernels import data, models
from lagkernels.forecaster.volatility import (
    compute_mean_absolute_change,
    compute_relative_volatility,
)
from lagkernels.models.seasonal_naive import get_seasonal_lag_indices
from lagkernels.training.solvers.base import ScaledErrors, estimate_sample_size
from lagkernels.utils.array_types import BoolArray, FloatArray

_MAX_ORIGIN_COUNT = 1024
# Origins are subsampled to this many errors in all, but not below `_MIN_SAMPLED_ORIGIN_COUNT`.
_MAX_ERROR_COUNT, _MIN_SAMPLED_ORIGIN_COUNT = 1 << 24, 32
# Seasonal errors replace the model's only below this ratio, so that noise narrows no interval.
_MAX_SEASONAL_ERROR_RATIO = 0.7
# Relative to the standard deviation of all rows. A smaller range is constant in float32.
_MIN_TRAINING_RANGE = 1e-6


class CalibrationErrors(NamedTuple):
    """Forecast errors, actual minus forecast, from rolling origins.

    Attributes:
        mean_absolute_change: [series], over the calibration rows and one window before them.
        origins: [origins], the first row of each forecast. The last ones lack later targets.
        volatility: [series, origins, 1], relative to `mean_absolute_change`.
        errors: [series, origins, horizon], divided by `volatility`; NaN where unobserved.
    """

    mean_absolute_change: FloatArray
    origins: NDArray[np.int64]
    volatility: FloatArray
    errors: NDArray[np.float32]

    def convert_units(self, unit_ratio: FloatArray) -> Self:
        """Multiply `errors`, in place, and `mean_absolute_change` by `unit_ratio` [series]."""
        self.errors[:] *= unit_ratio[:, None, None]
        return self._replace(mean_absolute_change=self.mean_absolute_change * unit_ratio)

    def mask_targets(self, missing_mask: BoolArray) -> None:
        """Set to NaN, in place, the errors of the targets in `missing_mask` [rows, series]."""
        rows = self.origins[:, None] + np.arange(self.errors.shape[2])
        self.errors[missing_mask.T[:, rows.clip(max=len(missing_mask) - 1)]] = np.nan

    def flatten_errors(self) -> ScaledErrors:
        """Return the errors in the form that `fit_error_model` takes."""
        series_count, origin_count, horizon = self.errors.shape
        counts = (~np.isnan(self.errors)).any(axis=2).sum(axis=1)
        span = int(np.ptp(self.origins)) + 1 if origin_count else 0
        sizes = counts * min(estimate_sample_size(span, horizon) / max(origin_count, 1), 1)
        series_indices = np.arange(series_count).repeat(origin_count)
        errors, groups = self.errors.reshape(-1, horizon), np.zeros(series_count, np.int64)
        return ScaledErrors(series_indices, errors, sizes, groups, is_relative=False)


def standardize_for_calibration(
    values: FloatArray, train_end: int, final_scaler: data.Scaler, device: torch.device
) -> tuple[Tensor, FloatArray]:
    """Standardize `values` [rows, series] by rows [0, train_end), so that later rows do not leak.

    Also returns [series]: the ratio of each standard deviation to that of `final_scaler`. A series
    that is constant or missing in the training rows uses `final_scaler`.
    """
    train_values = values[:train_end]
    value_range = np.fmax.reduce(train_values) - np.fmin.reduce(train_values)
    has_scale = value_range > _MIN_TRAINING_RANGE * final_scaler.deviation
    scaler = data.Scaler(*np.where(has_scale, data.Scaler.fit(train_values), final_scaler))
    series = torch.from_numpy(scaler.standardize_values(values).astype(np.float32, order="F"))
    return series.to(device), scaler.deviation / final_scaler.deviation


@torch.no_grad()
def compute_calibration_errors(
    model: models.Model, series: Tensor, start: int, volatility_window: int
) -> CalibrationErrors:
    """Forecast standardized `series` [rows, series] from a sample of the origins [start, rows)."""
    row_count, series_count = series.shape
    recent_rows = series[max(start - volatility_window - 1, 0) :].cpu().numpy()
    mean_change = compute_mean_absolute_change(recent_rows)
    limit = max(_MAX_ERROR_COUNT // (series_count * model.horizon), _MIN_SAMPLED_ORIGIN_COUNT)
    origin_count = min(row_count - start, _MAX_ORIGIN_COUNT, limit)
    # A random sample, because a fixed stride could alias with the seasonal period.
    offsets = np.sort(
        np.random.default_rng(0).choice(row_count - start, origin_count, replace=False)
    )
    origins = start + offsets
    volatility = compute_relative_volatility(
        recent_rows, origins - row_count + len(recent_rows), mean_change, volatility_window
    ).T[..., None]
    errors = np.empty((series_count, origin_count, model.horizon), np.float32)
    if origin_count:
        padded = F.pad(series.mT, (0, model.horizon - 1), value=np.nan).mT
        windows = data.Windows(padded, model.lookback, model.horizon, start - model.lookback)
        batch_size = min(windows.max_batch_size, max(1, 1024 // series_count))
        for i, (x, y) in enumerate(windows.iterate_batches(batch_size, torch.from_numpy(offsets))):
            batch_errors = (y - model(x)).permute(2, 0, 1).cpu().numpy()
            errors[:, i * batch_size : (i + 1) * batch_size] = batch_errors
        errors /= volatility
    return CalibrationErrors(mean_change, origins, volatility, errors)


@torch.no_grad()
def substitute_seasonal_errors(
    calibration: CalibrationErrors, model: models.Model, series: Tensor
) -> None:
    """Replace, in place, the errors of each series on which seasonal naive is much more accurate.

    On a short series, the model fitted without the calibration rows can be far worse than `model`,
    which was fitted on all of `series` [rows, series]. The error of `model` is estimated as the
    seasonal naive error plus the difference between their final forecasts.
    """
    filled = data.fill_forward(series)
    forecasts = model(filled[None, -model.lookback :])[0].mT.cpu().numpy()
    steps, origins = np.arange(model.horizon), calibration.origins[:, None]
    columns = zip(series.mT.cpu(), filled.mT.cpu().numpy(), strict=True)
    for i, (values, filled_values) in enumerate(columns):
        first_observed = int(values.isnan().int().argmin())
        if (history_length := calibration.origins[0] - first_observed) < 4:
            continue
        history = filled_values[first_observed:][:history_length]
        periods = range(1, 2 * history_length // 3 + 1)
        period = min(periods, key=lambda p: abs(history[p:] - history[:-p]).mean())
        lags = get_seasonal_lag_indices(steps, period)
        targets = np.r_[values.numpy(), np.full(model.horizon, np.nan)][origins + steps]
        errors = targets - filled_values[origins + lags] + filled_values[lags] - forecasts[i]
        errors /= calibration.volatility[i]
        errors[np.isnan(calibration.errors[i])] = np.nan
        if np.nansum(abs(errors)) < _MAX_SEASONAL_ERROR_RATIO * np.nansum(
            abs(calibration.errors[i])
        ):
            calibration.errors[i] = errors
