"""Reading of the covariates' next rows from a source of their own."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from lagkernels.data.covariates import Covariate
from lagkernels.data.dataset import Dataset
from lagkernels.data.io.cell_patterns import strip_cells
from lagkernels.data.io.column_roles import ParsedColumns, assign_column_roles
from lagkernels.data.io.covariate_rows import mask_covariate_markers, scatter_covariate
from lagkernels.data.io.options import ReadOptions
from lagkernels.data.io.sources import read_source
from lagkernels.data.time_index.encoding import TimeColumn
from lagkernels.data.time_index.resampling import resample_rows
from lagkernels.utils.array_types import IntArray
from lagkernels.utils.formatting import format_names

# `assign_column_roles` requires a series. No source has this name, since names are stripped.
_PLACEHOLDER_NAME = "\0"


def read_future_covariates(
    source: Any, dataset: Dataset, horizon: int, options: ReadOptions
) -> dict[str, Covariate]:
    """Read the covariates of the steps that follow `dataset`.

    Args:
        source: As for `read_series`, with any of the covariates. Its rows apply to all ids that
            match in the id columns that it has. Without times, they are the next steps in order.
        dataset: The history.
        horizon: The number of steps. Rows at other times are ignored.
        options: The read options of the history.

    Returns:
        Each covariate of `source` as [ids, horizon], with NaN where it has no row.

    Raises:
        ValueError: If the source is invalid, has none of the covariates, or repeats a step.
        OSError: If a file cannot be opened.
    """
    try:
        return _read_covariates(source, dataset, horizon, options)
    except ValueError as error:
        name = source if isinstance(source, str | os.PathLike) else "future_covariates"
        raise ValueError(f"cannot read {name}: {error}") from error


def _read_covariates(
    source: Any, dataset: Dataset, horizon: int, options: ReadOptions
) -> dict[str, Covariate]:
    table = read_source(source, replace(options, sheet=None))
    source_names = {name.casefold(): name for name in table.cells.columns}

    def match_names(labels: Sequence[Any]) -> dict[Any, str]:
        keys = {label: str(label).strip().casefold() for label in labels}
        return {label: source_names[key] for label, key in keys.items() if key in source_names}

    if not (covariate_names := match_names(list(dataset.covariates))):
        raise ValueError(
            f"it has none of the covariates {format_names(dataset.covariates)}; its columns are "
            f"{format_names(table.cells.columns, 20)}"
        )
    id_names = match_names(list(dataset.layout.ids.columns))
    options = replace(
        options,
        id=list(id_names.values()),  # type: ignore[arg-type]  # `ReadOptions` joins a list
        values=[_PLACEHOLDER_NAME],
        covariates=list(covariate_names.values()),
    )
    cells = table.cells.assign(**{_PLACEHOLDER_NAME: 0.0})
    columns = assign_column_roles(table._replace(cells=cells), options)

    key_names = list(range(len(id_names) + 1))
    expected = _build_keys(dataset.layout.ids, list(id_names))
    expected = expected.loc[expected.index.repeat(horizon)].reset_index(drop=True)
    actual = _build_keys(columns.ids, list(id_names.values()))
    # The row numbers of a frame are no times, unless those of the history are numbers too.
    has_row_numbers = columns.time_name is None and not dataset.time_encoding.scale
    if columns.times is None or has_row_numbers:
        expected["tick"] = np.arange(len(expected)) % horizon
        actual["tick"] = actual.groupby(key_names).cumcount()
    else:
        ticks = [timeline.compute_ticks(0, horizon) for timeline in dataset.timelines]
        expected["tick"] = np.concatenate(ticks)
        actual["tick"] = _convert_ticks(columns, dataset, options)
    matches = actual.reset_index(names="row").merge(expected.reset_index(names="cell"))
    rows, cell_indices = matches["row"].to_numpy(), matches["cell"].to_numpy()

    covariates, source_covariates = {}, mask_covariate_markers(columns, options)
    for name, source_name in covariate_names.items():
        values, categories = source_covariates[source_name]
        distinct = pd.DataFrame({"cell": cell_indices, "value": values[rows]}, rows).dropna()
        conflict_rows = distinct.index[distinct.duplicated("cell") & ~distinct.duplicated()]
        if len(conflict_rows) and not options.duplicates:
            raise ValueError(
                f"{columns.format_location(conflict_rows[0])} repeats a step with another value of "
                f"{name!r}; keep one row per step, or add the id columns of the history"
            )
        shape = len(dataset.timelines), horizon
        covariate = Covariate(values[rows], categories)
        covariates[name] = scatter_covariate(covariate, cell_indices, shape, options)
    return covariates


def _build_keys(ids: pd.DataFrame, labels: list[Any]) -> pd.DataFrame:
    """The ids as text, after a constant column so that there is a key even with no id."""
    columns = [np.zeros(len(ids)), *(strip_cells(ids[label]).array for label in labels)]
    return pd.DataFrame(dict(enumerate(columns)))


def _convert_ticks(columns: ParsedColumns, dataset: Dataset, options: ReadOptions) -> IntArray:
    """The times of the rows, in the encoding of `dataset`."""
    times, expected = columns.times, dataset.time_encoding
    assert times is not None
    actual = times.encoding
    if (bool(actual.scale), actual.is_duration) != (bool(expected.scale), expected.is_duration):
        raise ValueError(
            f"its times, such as {actual.format_tick(times.ticks[0])}, are of another type than "
            f"those of the history, whose next one is {dataset.future(1)[0]}"
        )
    ticks = times.ticks
    if options.frequency:
        _, (ticks, actual, _) = resample_rows(columns, options.frequency, is_summed=False)
    if actual.scale and expected.scale:
        return np.asarray(np.rint(ticks * (expected.scale / actual.scale)), np.int64)
    if expected.is_duration:
        return ticks
    dates = pd.DatetimeIndex(actual.decode_ticks(ticks))
    if expected.zone is not None:
        if dates.tz is None:  # Times with no offset are local to the history.
            dates = pd.DatetimeIndex(expected._replace(is_local=True).decode_ticks(ticks))
        dates = dates.tz_convert(expected.zone if expected.is_local else "UTC")
    return np.asarray(TimeColumn.from_dates(dates).local_ticks)
