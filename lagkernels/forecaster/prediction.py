"""From the last rows of some series to their forecast, intervals and quantiles."""

import logging
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch

from lagkernels import data
from lagkernels.forecaster import cleaning, history
from lagkernels.forecaster.bounds import Bounds, get_limits
from lagkernels.forecaster.effects.model import Adjustment
from lagkernels.forecaster.error_model import ErrorModel
from lagkernels.forecaster.intervals import MIN_ORIGIN_COUNT, get_required_origin_count
from lagkernels.forecaster.pipeline import Pipeline
from lagkernels.forecaster.volatility import (
    compute_mean_absolute_change,
    compute_relative_volatility,
)
from lagkernels.models.ensemble.model import Ensemble
from lagkernels.models.ensemble.normalization import detect_intermittent
from lagkernels.training import distributed
from lagkernels.utils.array_types import BoolArray, FloatArray, IntArray
from lagkernels.utils.formatting import format_names
from lagkernels.utils.modes import use_default_modes

_logger = logging.getLogger(__name__)


class Prediction(NamedTuple):
    """The result of `predict_values`.

    Attributes:
        values: [horizon, series].
        quantiles: {probability: [horizon, series]}.
        anomalies: What was removed from the tail.
    """

    values: FloatArray
    quantiles: dict[float, FloatArray]
    anomalies: cleaning.Anomalies


class _Inputs(NamedTuple):
    """The series to forecast, each with its fitted state. Arrays end with the series axis."""

    names: Sequence[str]
    indices: IntArray
    """Into the fitted series; -1 for a new one."""
    tail: FloatArray
    """Cleaned, with NaN where missing."""
    scaler: data.Scaler
    constant_mask: BoolArray
    mean_absolute_change: FloatArray

    def format_names(self, mask: BoolArray | np.bool_) -> str:
        return format_names(np.array(self.names, object)[mask])


@use_default_modes()
def predict_values(
    pipeline: Pipeline,
    names: Sequence[str],
    tail: FloatArray,
    probabilities: Sequence[float],
    bounds: Bounds | None,
    adjustment: Adjustment | None = None,
) -> Prediction:
    """Clean, forecast, add quantiles and clip.

    Args:
        pipeline: It must have intervals unless `probabilities` is empty.
        names: Any of the fitted series, and new ones if the model is an `Ensemble`.
        tail: [tail_length + 1, series], from `history.extract_tail`.
        probabilities: Of the quantiles.
        bounds: None clips at 0 each series that was never negative.
        adjustment: The effects on the rows of `tail` and on the forecast steps.

    Raises:
        FloatingPointError: If the forecast is not finite.
    """
    positions = {name: index for index, name in enumerate(pipeline.series_names)}
    indices = np.array([positions.get(name, -1) for name in names])
    raw_tail = tail
    if adjustment:
        tail = Adjustment(*(array[: len(tail)] for array in adjustment)).remove_from(tail)
        adjustment = Adjustment(*(array[len(tail) :] for array in adjustment))
    if pipeline.periods is None:
        no_positions = np.empty((0, 2), np.int64)
        anomalies = cleaning.Anomalies(no_positions, no_positions)
        cleaned = cleaning.CleanedValues(tail, anomalies, np.asarray((tail < 0).any(axis=0)))
    else:
        cleaned = cleaning.clean_values(tail, pipeline.periods)
    inputs = _collect_inputs(pipeline, names, indices, tail, cleaned.values)
    if isinstance(pipeline.model, Ensemble):
        forecast, scale = _run_ensemble(pipeline.model, pipeline.periods or (), inputs)
    else:
        forecast, scale = _run_standardized_model(pipeline, inputs)
    negative_mask = cleaned.negative_mask
    if adjustment:
        forecast = adjustment.apply_to(forecast)
        negative_mask = np.asarray(((raw_tail < 0) & ~np.isnan(cleaned.values)).any(axis=0))
    if (overflow_mask := ~np.isfinite(forecast).all(axis=0)).any():
        raise FloatingPointError(
            f"the forecast of {inputs.format_names(overflow_mask)} overflows; look for "
            "extreme values"
        )
    offsets = _compute_offsets(pipeline, inputs, scale, probabilities) if probabilities else {}
    if adjustment:
        offsets = {p: offset * adjustment.factors for p, offset in offsets.items()}

    lower: float | FloatArray
    lower, upper = get_limits(bounds or (None, None))
    if bounds is None:
        was_nonnegative = pipeline.nonnegative_mask[indices] | (indices < 0)
        lower = np.where(was_nonnegative & ~negative_mask, 0, -np.inf)
    clipped = forecast.clip(lower, upper)
    # A change at the level of rounding error is not worth a notice.
    changed_mask = (abs(clipped - forecast) > 1e-6 * inputs.scaler.deviation).any(axis=0)
    if changed_mask.any():
        cause = "the bounds" if bounds else "0, as the series was never negative (see --min)"
        _logger.warning("forecast clipped at %s: %s", cause, inputs.format_names(changed_mask))
    quantiles = {p: (clipped + offset).clip(lower, upper) for p, offset in offsets.items()}
    return Prediction(clipped, quantiles, cleaned.anomalies)


def _collect_inputs(
    pipeline: Pipeline,
    names: Sequence[str],
    indices: IntArray,
    raw_tail: FloatArray,
    tail: FloatArray,
) -> _Inputs:
    """A series that is new, or was constant when fitted, takes its scale from the tail."""
    unscaled_mask = pipeline.constant_mask[indices] | (indices < 0)
    mean, deviation = (statistic[indices] for statistic in pipeline.scaler)
    mean[unscaled_mask], deviation[unscaled_mask] = data.Scaler.fit(tail[:, unscaled_mask])
    constant_mask = unscaled_mask & history.infer_constant_mask(raw_tail)
    mean_change = pipeline.mean_absolute_change[indices]
    if isinstance(pipeline.model, Ensemble):
        own_change = compute_mean_absolute_change(raw_tail[:, unscaled_mask])
        mean_change[unscaled_mask] = own_change / deviation[unscaled_mask]
    return _Inputs(names, indices, tail, data.Scaler(mean, deviation), constant_mask, mean_change)


@torch.no_grad()
def _run_ensemble(
    model: Ensemble, periods: Sequence[int], inputs: _Inputs
) -> tuple[FloatArray, FloatArray]:
    """The forecast and its error scale, both [horizon, series]."""
    windows = cleaning.fill_history(inputs.tail, periods, fill_start=False)[-model.lookback :]
    device = model.weights.device
    with (
        torch.autocast(device.type, enabled=False),
        distributed.ignore_group_unless_forecasts_shared(),
    ):
        results = model.forecast_windows(
            distributed.shard_tensor(cleaning.convert_to_tensor(windows)).to(device),
            distributed.shard_tensor(torch.from_numpy(inputs.indices)).to(device),
        )
        shards = distributed.gather_results([torch.stack(results).cpu().numpy()])
    forecast, scale = np.concatenate(shards, axis=1).swapaxes(1, 2)
    # A constant window has no scale of its own, but its series may have varied earlier.
    return forecast, np.where(
        scale > 0, scale, inputs.mean_absolute_change * inputs.scaler.deviation
    )


@torch.no_grad()
def _run_standardized_model(pipeline: Pipeline, inputs: _Inputs) -> tuple[FloatArray, FloatArray]:
    """The forecast [horizon, series] and its error scale [1, series]."""
    model, scaler, tail = pipeline.model, inputs.scaler, inputs.tail
    if (varying_mask := pipeline.constant_mask[inputs.indices] & ~inputs.constant_mask).any():
        _logger.warning(
            "constant when fitted but not now, so fit again: %s", inputs.format_names(varying_mask)
        )
    filled = tail
    if pipeline.periods is not None:
        filled = cleaning.fill_history(tail, pipeline.periods, fill_start=True)
    # No model mixes series, so those that are absent can be 0.
    standardized = np.zeros((len(tail), model.channels), np.float32)
    with np.errstate(over="ignore"):
        standardized[:, inputs.indices] = scaler.standardize_values(filled)
    x = data.fill_forward(torch.from_numpy(standardized))[None, -model.lookback :]
    device = next(chain(model.parameters(), model.buffers()), x).device
    with torch.autocast(device.type, enabled=False):
        forecast = scaler.restore_units(model(x.to(device))[0].cpu().numpy()[:, inputs.indices])
    volatility = compute_relative_volatility(
        scaler.standardize_values(tail),
        [len(tail)],
        inputs.mean_absolute_change,
        pipeline.volatility_window,
    )
    return np.where(inputs.constant_mask, scaler.mean, forecast), scaler.deviation * volatility


def _compute_offsets(
    pipeline: Pipeline, inputs: _Inputs, scale: FloatArray, probabilities: Sequence[float]
) -> dict[float, FloatArray]:
    """{probability: quantile minus forecast [horizon, series]}, in the units of the input."""
    intervals, tail, columns = pipeline.intervals, inputs.tail, inputs.indices.copy()
    assert intervals is not None
    if (new_mask := columns < 0).any():
        is_intermittent = detect_intermittent(cleaning.convert_to_tensor(tail[:, new_mask]))
        columns[new_mask] = len(pipeline.series_names) + is_intermittent.numpy()
    # A few equal values give no estimate of the scale, so their interval is NaN.
    unknown_mask = inputs.constant_mask & ((~np.isnan(tail)).sum(axis=0) <= MIN_ORIGIN_COUNT)
    level = 100 * max(abs(2 * probability - 1) for probability in probabilities)
    required_count = get_required_origin_count(level)
    low_sample_mask = (intervals.origin_counts[columns] < required_count) & ~inputs.constant_mask
    if (unknown_mask | low_sample_mask).any():
        _logger.warning(
            "the %g%% level needs errors from %d held-out forecasts; the interval is extrapolated "
            "or missing for %s",
            level,
            required_count,
            inputs.format_names(unknown_mask | low_sample_mask),
        )
    # Model trailing missing values as a random walk: extra_std grows with sqrt(missing_count), up
    # to sqrt(2), which is that of the difference of two independent values.
    missing_count = len(tail) - history.find_end_indices(tail)
    extra_std = inputs.mean_absolute_change * np.sqrt(missing_count * np.pi / 2)
    extra_std = np.minimum(extra_std, np.sqrt(2))
    multiplier = np.select([unknown_mask, inputs.constant_mask], [np.nan, 0], 1)
    if isinstance(intervals, ErrorModel):
        extra = extra_std * inputs.scaler.deviation * np.sqrt(2 / np.pi)
        offsets = [intervals.compute_offsets(p, columns, scale, extra) for p in probabilities]
    else:
        offsets = [intervals.compute_offsets(p, columns, extra_std) * scale for p in probabilities]
    return {p: offset * multiplier for p, offset in zip(probabilities, offsets, strict=True)}
