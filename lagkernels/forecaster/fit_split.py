"""The row ranges for training, validation and calibration, for series of any length."""

from dataclasses import replace
from typing import NamedTuple

from lagkernels.data.splits import ShortSeriesError
from lagkernels.forecaster.intervals import MIN_ORIGIN_COUNT
from lagkernels.training import FitConfig
from lagkernels.training.solvers.registry import create_solver

# The number of full-horizon forecasts in a split, if there are enough rows.
_PREFERRED_ORIGIN_COUNT = 20
# A split is limited to the larger of these sizes, since more rows change its estimate little.
_MAX_SPLIT_ROWS, _MAX_SPLIT_HORIZONS = 10_000, 10


class FitSplit(NamedTuple):
    """Row indices of the first fit.

    Attributes:
        train_end: Rows [0, train_end) are trained on.
        validation_end: Rows [train_end, validation_end) select the epoch.
        calibration_start: The errors on rows [calibration_start, end) give the intervals.
    """

    train_end: int
    validation_end: int
    calibration_start: int


def plan_fit_split(config: FitConfig, row_count: int) -> tuple[FitSplit, FitConfig]:
    """Split `row_count` rows, and return `config` with an unset lookback reduced to fit them.

    Raises:
        ValueError: If there are too few rows; the message has the required count.
    """
    solver, horizon = create_solver(config), config.horizon
    needs_validation = solver.needs_validation_split
    min_train_count, min_calibration_count = (
        solver.get_min_row_count(),
        _get_min_calibration_count(horizon),
    )
    required_count = min_train_count + (min_calibration_count if needs_validation else 0)
    if row_count < required_count:
        lookback = (
            f"lookback {config.lookback} and " if config.lookback and needs_validation else ""
        )
        raise ShortSeriesError(
            f"the series are too short: {config.model_name} with {lookback}horizon {horizon} needs "
            f"{required_count} rows with values, and there are {row_count}; add rows or shorten "
            "the horizon" + (", or use auto, which needs fewer" if needs_validation else "")
        )
    max_count = max(_MAX_SPLIT_ROWS, _MAX_SPLIT_HORIZONS * horizon)
    preferred_count = horizon + _PREFERRED_ORIGIN_COUNT
    calibration_count = max(
        min(row_count // 5, max_count), min(preferred_count, row_count // 3), min_calibration_count
    )
    calibration_start = max(row_count - calibration_count, min_train_count)
    if not needs_validation:
        if row_count - calibration_start < min_calibration_count:
            calibration_start = row_count
        return FitSplit(calibration_start, calibration_start, calibration_start), config

    train_end = calibration_start - max(min(row_count // 10, max_count), preferred_count)
    if train_end >= max(row_count // 2, min_train_count):
        split = FitSplit(train_end, calibration_start, calibration_start)
    else:  # The calibration rows are also the validation rows.
        split = FitSplit(calibration_start, row_count, calibration_start)
    if config.lookback is None:
        limit = (split.train_end - horizon + 1) // 2  # leaves as many windows as lags
        short_lookback, options = config.model_spec.shrink_lookback(limit, config.options)
        config = replace(config, lookback=short_lookback, options=options)
    return split, config


def get_interval_row_count(config: FitConfig) -> int:
    """Return the number of rows from which a fit has prediction intervals."""
    return create_solver(config).get_min_row_count() + _get_min_calibration_count(config.horizon)


def _get_min_calibration_count(horizon: int) -> int:
    return max(horizon, MIN_ORIGIN_COUNT)
