"""The stages between raw values and a fitted model. They know no dates, layouts or files."""

import logging
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from lagkernels import data, models, training
from lagkernels.data.observed_ranges import find_observed_ranges
from lagkernels.forecaster import calibration, cleaning, history
from lagkernels.forecaster.calibration import CalibrationErrors
from lagkernels.forecaster.effects.model import Effects
from lagkernels.forecaster.error_model import ErrorModel, fit_error_model
from lagkernels.forecaster.fit_split import FitSplit, plan_fit_split
from lagkernels.forecaster.intervals import SymmetricIntervals
from lagkernels.forecaster.volatility import compute_mean_absolute_change
from lagkernels.training import FitConfig, FitData, distributed
from lagkernels.training.progress import report_progress
from lagkernels.training.solvers.base import ScaledErrors
from lagkernels.training.solvers.registry import create_solver
from lagkernels.utils.array_types import FloatArray
from lagkernels.utils.batching import split_into_batches
from lagkernels.utils.modes import use_default_modes

_logger = logging.getLogger(__name__)

MAX_HORIZON = 4096
MAX_FORECAST_SIZE = 2_000_000
"""The limit on horizon * series."""
MAX_ENSEMBLE_FORECAST_SIZE = 20_000_000
"""The same for an `Ensemble`, whose series share their coefficients."""

# Below this row count, a reselected model can be unrelated to the one that was calibrated.
_SEASONAL_ERROR_ROW_LIMIT = 200
_MIN_RECOMMENDED_WINDOW_COUNT = 32
# Cleaning compares each row with the other cycles.
_MIN_TAIL_CYCLE_COUNT = 2


class Pipeline(NamedTuple):
    """A fitted model with its scaling, bounds and intervals.

    Attributes:
        series_names: The order of the series in every array.
        model: Maps standardized histories to standardized forecasts. An `Ensemble` takes any units.
        options: Every option of `model`, defaults included.
        scaler: Fitted on all rows.
        constant_mask: [series], whether the series was constant when fitted.
        nonnegative_mask: [series], whether forecasts are clipped at 0 unless bounds are set.
        volatility_window: The number of rows whose changes scale the intervals.
        mean_absolute_change: [series], standardized; the volatility that `intervals` assume.
        intervals: None if there were too few calibration rows.
        periods: The season lengths for cleaning. None, in an older saved model, is no cleaning.
        effects: If set, `model` forecasts the series without these effects.
    """

    series_names: list[str]
    model: models.Model
    options: dict[str, Any]
    scaler: data.Scaler
    constant_mask: NDArray[np.bool_]
    nonnegative_mask: NDArray[np.bool_]
    volatility_window: int
    mean_absolute_change: FloatArray
    intervals: ErrorModel | SymmetricIntervals | None
    periods: tuple[int, ...] | None
    effects: Effects | None = None

    @property
    def tail_length(self) -> int:
        """The number of trailing rows that a forecast and its intervals read."""
        cycle_rows = _MIN_TAIL_CYCLE_COUNT * max(self.periods or (0,))
        return max(self.model.lookback, self.volatility_window, cycle_rows)


@use_default_modes()
@distributed.ignore_group_unless_joined()
def fit_pipeline(
    config: FitConfig, table: pd.DataFrame, calendar_periods: tuple[int, ...], device: torch.device
) -> tuple[Pipeline, cleaning.Anomalies]:
    """Clean `table` [rows, series], fit the model and calibrate its intervals.

    Returns:
        The pipeline, and the positions in `table` of what cleaning removed.

    Raises:
        ValueError: If the series are too short, or the forecast would exceed its size limit.
        FloatingPointError: If training diverges.
    """
    is_ensemble = create_solver(config).measures_errors
    max_size = MAX_ENSEMBLE_FORECAST_SIZE if is_ensemble else MAX_FORECAST_SIZE
    if config.horizon * table.shape[1] > max_size:
        raise ValueError(
            f"{config.horizon:,} steps of {table.shape[1]:,} series are past the limit of "
            f"{max_size:,} values in a forecast; shorten the horizon, or split the series"
        )
    # No model mixes series, so aligning their ends is safe and gives each its calibration rows.
    all_values = table.to_numpy(np.float64)
    start_indices, end_indices, _ = find_observed_ranges(all_values)
    values = history.get_last_rows(all_values, end_indices, (end_indices - start_indices).max())
    split, config = split_rows(config, values)
    periods = cleaning.find_periods(values, calendar_periods)
    constant_mask = history.infer_constant_mask(values)
    raw_mean_change = compute_mean_absolute_change(values)
    _, anomalies, negative_mask = cleaning.clean_in_place(values, periods)
    cleaned_table = pd.DataFrame(values, columns=table.columns, copy=False)
    volatility_window = max(4 * config.horizon, 64)
    if is_ensemble:
        scaler = _fit_scaler(cleaned_table)
        series = cleaning.convert_to_tensor(values).to(device).mT
        fit = training.fit_model(config, FitData(series, len(values), calendar_periods))
        assert fit.errors is not None
        model, errors = fit.model, fit.errors
        mean_change = raw_mean_change / scaler.deviation
    else:
        model, scaler, errors, mean_change = _fit_standardized_model(
            config, cleaned_table, split, periods, volatility_window, device
        )
    pipeline = Pipeline(
        series_names=list(table.columns),
        model=model,
        options=config.model_spec.resolve_options(config.options),
        scaler=scaler,
        constant_mask=constant_mask,
        nonnegative_mask=~negative_mask,
        volatility_window=volatility_window,
        mean_absolute_change=mean_change,
        intervals=fit_error_model(errors),
        periods=periods,
    )
    return pipeline, anomalies.shift_rows(end_indices - len(values))


def _fit_scaler(table: pd.DataFrame) -> data.Scaler:
    """Return the scaler of `data.standardised`, with no standardized copy of all of `table`."""
    batches = split_into_batches(table.shape[1], len(table))
    scalers = [data.standardised(table.iloc[:, batch], len(table))[1] for batch in batches]
    return data.Scaler(*np.concatenate(scalers, axis=1))


def _fit_standardized_model(
    config: FitConfig,
    table: pd.DataFrame,
    split: FitSplit,
    periods: tuple[int, ...],
    volatility_window: int,
    device: torch.device,
) -> tuple[models.Model, data.Scaler, ScaledErrors, FloatArray]:
    """Standardize, fit, calibrate and refit. Also returns the mean absolute change [series]."""
    missing_mask = np.isnan(table.to_numpy())
    values = cleaning.fill_training_gaps(table.to_numpy(), periods)
    series, scaler = data.standardised(
        pd.DataFrame(values, columns=table.columns, copy=False), len(values), device
    )
    calibration_series, unit_ratio = calibration.standardize_for_calibration(
        values, split.train_end, scaler, device
    )
    constant_mask = history.infer_constant_mask(values)
    del values

    first_fit, errors = fit_and_calibrate(config, calibration_series, split, volatility_window)
    del calibration_series
    errors = errors.convert_units(unit_ratio)
    errors.mask_targets(missing_mask)
    if not constant_mask.all():
        # A constant series that varies later then gets the typical intervals of the others.
        errors.errors[constant_mask] = np.nan
    model = fit_final_model(config, series, split, first_fit, errors)
    return model, scaler, errors.flatten_errors(), errors.mean_absolute_change


def split_rows(config: FitConfig, values: FloatArray) -> tuple[FitSplit, FitConfig]:
    """Apply `plan_fit_split` to the observed rows of `values`, so that no range is all missing."""
    row_indices = history.find_typical_row_indices(values)
    counts, config = plan_fit_split(config, len(row_indices))
    return FitSplit(*(int(row_indices[count - 1]) + 1 for count in counts)), config


def fit_and_calibrate(
    config: FitConfig, series: Tensor, split: FitSplit, volatility_window: int
) -> tuple[training.Fit, CalibrationErrors]:
    """Fit on the early ranges of `series` [rows, series], and measure the calibration errors."""
    fit = training.fit_model(config, FitData(series[: split.validation_end], split.train_end))
    return fit, calibration.compute_calibration_errors(
        fit.model, series, split.calibration_start, volatility_window
    )


def fit_final_model(
    config: FitConfig,
    series: Tensor,
    split: FitSplit,
    first_fit: training.Fit,
    errors: CalibrationErrors,
) -> models.Model:
    """Return the model fitted on all of `series` [rows, series]. May update `errors` in place."""
    solver, model, (row_count, series_count) = create_solver(config), first_fit.model, series.shape
    if split.validation_end < row_count < solver.reselection_row_limit:
        if config.progress:
            report_progress("searching again, with the rows that were held out for the intervals")
        model = training.fit_model(config, FitData(series, row_count)).model
        if row_count < _SEASONAL_ERROR_ROW_LIMIT:
            calibration.substitute_seasonal_errors(errors, model, series)
    elif split.train_end < row_count:
        if config.progress:
            report_progress("fitting again, on all rows")
        first_fit.refit(series)
    window_count = row_count - model.lookback - model.horizon + 1
    if (
        solver.needs_validation_split
        and window_count * series_count < _MIN_RECOMMENDED_WINDOW_COUNT
    ):
        _logger.warning(
            "%s had only %d training windows; auto may be more accurate",
            config.model_name,
            window_count,
        )
    return model
