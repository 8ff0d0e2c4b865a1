"""Fits and forecasts of several models from rolling origins."""

import copy
import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from lagkernels import data, models, training
from lagkernels.data.io.raw_table import deduplicate_names
from lagkernels.data.splits import ShortSeriesError
from lagkernels.forecaster import origins
from lagkernels.forecaster.backtest_result import BacktestRun
from lagkernels.forecaster.effects.stages import restrict_effects
from lagkernels.forecaster.intervals import parse_levels
from lagkernels.forecaster.scores import compute_mase_scale, get_band_names
from lagkernels.training.progress import report_progress
from lagkernels.training.shared_settings import BASELINE_NAME
from lagkernels.utils.array_types import FloatArray
from lagkernels.utils.formatting import format_names
from lagkernels.utils.notices import deduplicate_notices
from lagkernels.utils.validation import validate_sizes

if TYPE_CHECKING:
    from lagkernels.forecaster.api import Forecaster

_logger = logging.getLogger(__name__)


def collect_forecasters(
    first: "Forecaster", others: "Sequence[Forecaster | str]"
) -> "dict[str, Forecaster]":
    """Return copies of the forecasters by unique name, with seasonal naive if none is that model.

    Args:
        first: A model that is given by name takes its horizon, seed, bounds and device.
        others: Forecasters or model names.

    Raises:
        ValueError: If a name is unknown, or a forecaster has another horizon.
    """

    def create_forecaster(name: str, **settings: object) -> "Forecaster":
        config = training.parse_fit_config(
            name, first.horizon, settings, seed=first.config.seed, progress=first.config.progress
        )
        return first.from_config(config, first.read_options, first.device, first.bounds)

    forecasters = [
        create_forecaster(other) if isinstance(other, str) else copy.copy(other)
        for other in (first, *([others] if isinstance(others, str) else others))
    ]
    if all(forecaster.name != BASELINE_NAME for forecaster in forecasters):
        forecasters.append(create_forecaster(BASELINE_NAME, periods=first.settings.get("periods")))
    for forecaster in forecasters:
        if forecaster.horizon != first.horizon:
            raise ValueError(f"compare has {forecaster!r}; expected horizon={first.horizon}")
    names = deduplicate_names(forecaster.name for forecaster in forecasters)
    return dict(zip(names, forecasters, strict=True))


def run_backtest(
    forecasters: "Mapping[str, Forecaster]",
    dataset: data.Dataset,
    origin_count: int,
    origin_stride: int | None,
    refit: bool,
    level: float,
    align_ends: bool,
) -> BacktestRun:
    """Forecast from each origin. See `Forecaster.backtest` for the arguments and the errors.

    Args:
        forecasters: From `collect_forecasters`. They are fitted in place.
        dataset: All rows.

    Returns:
        The forecasts beside the actual values.
    """
    validate_sizes(origin_count=origin_count or 0, origin_stride=origin_stride)
    if len(levels := parse_levels(level)) != 1:
        raise ValueError(f"level is {level!r}; expected one percentage, such as 90")
    first, level = next(iter(forecasters.values())), levels[0]
    planned_origins = origins.plan_origins(
        dataset, first.horizon, origin_count, origin_stride or first.horizon, align_ends
    )
    # All models get the same series, and only an ensemble forecasts one that it was not fitted to.
    allows_new_series = refit or all(
        issubclass(models.get_model_class(forecaster.name), models.Ensemble)
        for forecaster in forecasters.values()
    )
    # Each history keeps all rows of the covariates, and their gaps after its origin are past ones.
    dataset = replace(dataset, allows_missing_future=True)
    frames, seconds = [], dict.fromkeys(forecasters, 0.0)
    with deduplicate_notices():
        for index, end_rows in enumerate(planned_origins):
            if index == 0 or allows_new_series:
                series_indices = np.flatnonzero(origins.find_started_series(dataset, end_rows))
            label = f"origin {index + 1} of {origin_count}"
            if not len(series_indices):
                raise ValueError(f"no series has a value before {label}; lower --origin-count")
            history = origins.get_history(dataset, end_rows, series_indices)
            frame, mask = origins.get_targets(dataset, end_rows, series_indices, first.horizon)
            for name, forecaster in forecasters.items():
                if first.config.progress:
                    report_progress(f"{label}: {name}")
                rows = restrict_effects(history, forecaster.read_options, first.read_options)
                start_time = time.perf_counter()
                try:
                    if refit or index == 0:
                        forecaster.fit(rows)
                    arrays = _forecast_from_origin(forecaster, rows, level)
                except ValueError as error:
                    advice = "; a lower --origin-count leaves more rows before the first origin"
                    has_advice = isinstance(error, ShortSeriesError) and origin_count > 1
                    raise ValueError(f"{name} at {label}: {error}{advice * has_advice}") from error
                seconds[name] += time.perf_counter() - start_time
                for column, array in zip((name, *get_band_names(name, level)), arrays, strict=True):
                    frame[column] = array.T[mask]
            baseline = forecasters[BASELINE_NAME].model
            assert isinstance(baseline, models.Ensemble)
            scale = compute_mase_scale(history.table.to_numpy(), baseline.base_period)
            frames.append(frame.assign(mase_scale=scale.repeat(mask.sum(axis=1))))
    forecasts = pd.concat(frames).sort_values("series", kind="stable", ignore_index=True)
    _report_unscored_series(forecasts, dataset, align_ends)
    return BacktestRun(dataset, forecasts, seconds, level)


def _forecast_from_origin(
    forecaster: "Forecaster", history: data.Dataset, level: float
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """The forecast, its lower bound and its upper bound, each [horizon, series]."""
    forecast = forecaster.forecast(history, level if forecaster.has_intervals else None)
    if forecaster.has_intervals:
        return forecast.values, *forecast.bands[level]
    _logger.warning(
        "%s has too few rows for intervals at an origin, which its coverage omits", forecaster.name
    )
    missing_bound = np.full_like(forecast.values, np.nan)
    return forecast.values, missing_bound, missing_bound


def _report_unscored_series(
    forecasts: pd.DataFrame, dataset: data.Dataset, align_ends: bool
) -> None:
    names, scored = np.array(dataset.names, object), forecasts[forecasts["actual"].notna()]
    if scored.empty:
        raise ValueError(
            "no series has both a value before an origin and one in the horizon after it; raise "
            "--origin-count"
        )
    if len(unscored_names := np.delete(names, scored["series"].unique())):
        suggests_alignment = len(dataset.timelines) > 1 and not align_ends
        _logger.warning(
            "not scored, for lack of values before or after the origins: %s%s",
            format_names(unscored_names),
            "; --align-ends counts origins from the end of each series" * suggests_alignment,
        )
    if len(unscaled_indices := scored["series"][scored["mase_scale"].isna()].unique()):
        _logger.warning(
            "MASE omits the origins before which a series has no change from season to season: %s",
            format_names(names[unscaled_indices]),
        )
