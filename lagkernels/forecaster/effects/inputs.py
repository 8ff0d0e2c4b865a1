"""The covariates and the dates of the last rows of some series, and of their forecast steps."""

import logging
from dataclasses import replace

import numpy as np
import pandas as pd

from lagkernels.data import Dataset
from lagkernels.data.covariates import UNSEEN_CODE, Covariate
from lagkernels.data.time_index.encoding import TimeColumn
from lagkernels.data.time_index.frequency import DAY, FixedFrequency
from lagkernels.forecaster.effects.features import DAYS_PER_YEAR, Design, Inputs
from lagkernels.utils.array_types import FloatArray, IntArray
from lagkernels.utils.formatting import format_count

_logger = logging.getLogger(__name__)


def get_id_indices(dataset: Dataset) -> IntArray:
    """Return [series]: the id of each series."""
    return dataset.layout.series_indices // len(dataset.layout.value_labels)


def get_id_ends(dataset: Dataset) -> IntArray:
    """Return [ids]: the exclusive end row of each id's history; 0 if it has no series."""
    ends = np.zeros(len(dataset.timelines), np.int64)
    ends[get_id_indices(dataset)] = dataset.ends
    return ends


def get_step_days(dataset: Dataset) -> float:
    """Return the length of a step in days, or 0 if the rows are not on a grid of dates."""
    encoding, grid = dataset.time_encoding, dataset.timelines[0].grid
    if encoding.scale or encoding.is_duration or dataset.read_options.as_is:
        return 0.0
    if isinstance(grid, FixedFrequency):
        return grid.step / DAY
    return grid.step * DAYS_PER_YEAR / 12 / len(grid.days)


def compute_days(dataset: Dataset, id_indices: IntArray, start: int, stop: int) -> FloatArray:
    """Return [ids or 1, stop - start]: the local days since 1970, at offsets from each end."""
    timelines = [dataset.timelines[index] for index in id_indices]
    timelines = timelines[:1] if len(set(timelines)) == 1 else timelines
    ticks = np.stack([timeline.compute_ticks(start, stop) for timeline in timelines])
    if dataset.time_encoding.zone is not None:
        dates = pd.DatetimeIndex(dataset.time_encoding.decode_ticks(ticks.ravel()))
        ticks = TimeColumn.from_dates(dates).local_ticks.reshape(ticks.shape)
    return np.asarray(ticks / DAY)


def collect_inputs(
    design: Design,
    dataset: Dataset,
    series_indices: IntArray,
    row_count: int,
    future: dict[str, FloatArray] | None = None,
    horizon: int = 0,
) -> Inputs:
    """Return the inputs of the last `row_count` rows of some series, and of `horizon` more.

    Args:
        design: Its encodings fill the missing values.
        dataset: It has all covariates of `design`.
        series_indices: The series of `dataset`.
        row_count: The number of rows of history.
        future: From `collect_future`; required if `horizon` is set.
        horizon: The number of future rows.
    """
    id_indices, ends = get_id_indices(dataset)[series_indices], get_id_ends(dataset)
    id_indices = id_indices[:1] if np.ptp(id_indices) == 0 else id_indices
    covariates = {}
    for name, encoding in design.encodings.items():
        rows = dataset.covariates[name].get_rows(id_indices, ends[id_indices], row_count)
        values = rows.convert_values(name, encoding.categories)
        if future:
            values = np.concatenate([values, future[name][id_indices]], axis=1)
        covariates[name] = encoding.fill_missing(values)
    days = compute_days(dataset, id_indices, -row_count, horizon) if design.step_days else None
    return Inputs(covariates, days)


def collect_future(
    design: Design, dataset: Dataset, horizon: int, overrides: dict[str, Covariate]
) -> dict[str, FloatArray]:
    """Return each covariate's values [ids, horizon] at the forecast steps.

    Args:
        design: Its encodings give the type of each covariate.
        dataset: Its covariates may continue after its history.
        horizon: The number of forecast steps.
        overrides: Values [ids, horizon] that replace those of `dataset`, where they are set.

    Raises:
        ValueError: If a covariate has another type, or lacks a value.
    """
    id_indices, ends, future = get_id_indices(dataset), get_id_ends(dataset), {}
    for name, encoding in design.encodings.items():
        rows = dataset.covariates[name].get_rows(np.arange(len(ends)), ends + horizon, horizon)
        values = rows.convert_values(name, encoding.categories)
        if name in overrides:
            override = overrides[name].convert_values(name, encoding.categories)
            values = np.where(np.isnan(override), values, override)
        missing_mask = np.isnan(values[id_indices])
        if missing_mask.any() and not dataset.allows_missing_future:
            step, series = np.argwhere(missing_mask.T)[0].tolist()
            time = dataset.future(horizon, series).astype(str)[step]
            owner = f" for {dataset.names[series]!r}" if len(ends) > 1 else ""
            raise ValueError(
                f"covariate {name!r} has no value at {time}{owner}, which is step {step + 1} of "
                f"{horizon}; give its future values in trailing rows with an empty target, or "
                "with --future-covariates"
            )
        if encoding.categories and (count := (values[id_indices] == UNSEEN_CODE).sum()):
            _logger.warning(
                "covariate %r has %s in a category that the fit did not see, and which counts as "
                "%r",
                name,
                format_count(count, "future value"),
                encoding.categories[0],
            )
        future[name] = values
    return future


def trim_covariates(dataset: Dataset, tail: Dataset, row_count: int, horizon: int) -> Dataset:
    """Return `tail`, which has the last `row_count` rows of `dataset`, with their covariates."""
    stops = get_id_ends(dataset) + horizon
    covariates = {
        name: covariate.get_rows(np.arange(len(stops)), stops, row_count + horizon)
        for name, covariate in dataset.covariates.items()
    }
    return replace(tail, covariates=covariates)
