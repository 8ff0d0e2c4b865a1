"""The pipeline from a source to a `Dataset`."""

import logging
import os
from typing import Any

import numpy as np
import pandas as pd

from lagkernels.data.dataset import Dataset, Layout
from lagkernels.data.io import limits
from lagkernels.data.io.column_roles import ParsedColumns, assign_column_roles
from lagkernels.data.io.covariate_rows import (
    mask_covariate_markers,
    remove_future_rows,
    scatter_covariate,
)
from lagkernels.data.io.missing_markers import mask_missing_markers
from lagkernels.data.io.options import ReadOptions
from lagkernels.data.io.raw_table import RawTable, deduplicate_names
from lagkernels.data.io.series_ids import group_rows_by_id
from lagkernels.data.io.sources import read_source
from lagkernels.data.observed_ranges import ObservedRanges, find_observed_ranges
from lagkernels.data.time_index.alignment import RowAlignment, align_rows
from lagkernels.data.time_index.duplicates import aggregate_rows
from lagkernels.data.time_index.resampling import resample_rows
from lagkernels.utils.array_types import FloatArray, IntArray
from lagkernels.utils.formatting import format_count, format_names

_log = logging.getLogger(__name__)


def read_series(source: Any, options: ReadOptions = ReadOptions()) -> Dataset:  # noqa: B008 (frozen)
    """Read time series and align them on a regular grid.

    Ignored columns and sorted, merged or missing rows are warnings on the `lagkernels` logger.

    Args:
        source: The path of a text file, a workbook, or a Parquet file or directory; a pandas or
            polars frame or series; an Arrow table; a dict of columns; or an array or tensor [rows]
            or [rows, series].
        options: Overrides of what is otherwise inferred.

    Returns:
        The series, with their calendar and layout.

    Raises:
        ValueError: If the source is invalid, ambiguous or above a size limit. The message names
            the line and the option that resolves it.
        OSError: If a file cannot be opened.
    """
    try:
        return _build_dataset(source, options)
    except ValueError as error:
        name = source if isinstance(source, str | os.PathLike) else "the data"
        raise ValueError(f"cannot read {name}: {error}") from error


def read_table(path: Any, **options: Any) -> pd.DataFrame:
    """Read time series as a table.

    Args:
        path: Any source of `read_series`.
        **options: Fields of `ReadOptions`.

    Returns:
        float64 [rows, series] on a regular grid, with NaN for missing values.

    Raises:
        ValueError: As `ReadOptions` and `read_series` do.
        OSError: If a file cannot be opened.
    """
    dataset = read_series(path, ReadOptions(**options))
    if dataset.covariates or dataset.read_options.holidays:
        _log.warning("covariates and holidays are ignored here; forecast and backtest use them")
    return dataset.table


def _build_dataset(source: Any, options: ReadOptions) -> Dataset:
    raw_table = read_source(source, options)
    columns = assign_column_roles(raw_table, options)
    raw_table = raw_table._replace(cells=raw_table.cells.iloc[[]])  # Frees the text.
    resampling = None
    if options.frequency:
        is_summed = options.duplicates == "sum"
        columns, resampling = resample_rows(columns, options.frequency, is_summed=is_summed)
    id_labels, rows_by_id = group_rows_by_id(columns.ids, columns.times, len(columns.values))
    columns = mask_missing_markers(columns, rows_by_id, options)
    alignment = align_rows(columns, id_labels, rows_by_id, options, resampling)
    values = _scatter_values(columns, rows_by_id, alignment, options)
    shape = len(rows_by_id), values.shape[1]
    covariates = {
        name: scatter_covariate(covariate, alignment.cell_indices, shape, options)
        for name, covariate in mask_covariate_markers(columns, options).items()
    }
    if covariates:
        source_values, is_filled = list(columns.values.values()), options.fill_gaps == "zero"
        values, alignment = remove_future_rows(values, source_values, alignment, is_filled)
    if columns.ids.shape[1] and len(columns.values) == 1:
        names = deduplicate_names(id_labels)
    else:
        names = deduplicate_names(
            f"{label}/{name}" if label else name for label in id_labels for name in columns.values
        )

    ranges = find_observed_ranges(values.T)
    has_values = ranges.value_counts > 0
    if not has_values.any():
        raise ValueError("all its values are missing")
    if not has_values.all():
        empty_names = np.array(names, object)[~has_values]
        _log.warning("series with no values are ignored: %s", format_names(empty_names))
        values = values[has_values]
    series_indices = np.flatnonzero(has_values)
    names = [names[i] for i in series_indices]
    ends = [alignment.ends[i] for i in series_indices // len(columns.values)]
    _log_missing_values(ObservedRanges(*(field[has_values] for field in ranges)), names, ends)
    return Dataset(
        pd.DataFrame(values.T, alignment.table_index, names, copy=False),
        ends,
        alignment.encoding.format_step(alignment.timelines[0].grid),
        alignment.encoding,
        alignment.timelines,
        _build_layout(raw_table, columns, rows_by_id, series_indices, alignment.continues_times),
        options,
        covariates,
    )


def _scatter_values(
    columns: ParsedColumns,
    rows_by_id: list[IntArray],
    alignment: RowAlignment,
    options: ReadOptions,
) -> FloatArray:
    """Return the values [series, rows], with `options.duplicates` and `fill_gaps` applied."""
    id_count, row_count = len(rows_by_id), len(alignment.table_index)
    limits.validate_cell_count(row_count, id_count * len(columns.values), "with its gaps it has")
    cell_indices, column_count = alignment.cell_indices, len(columns.values)
    duplicate_rows = _find_duplicate_rows(cell_indices, rows_by_id, id_count * row_count)
    if columns.times is not None:
        duplicate_rows = duplicate_rows[columns.times.ticks[duplicate_rows].argsort(kind="stable")]
    table = np.full((id_count, column_count, row_count), np.nan)
    if options.fill_gaps == "zero":
        for i, (rows, end) in enumerate(zip(rows_by_id, alignment.ends, strict=True)):
            table[i, :, cell_indices[rows].min() - i * row_count : end] = 0
    if column_count > 1:  # Skip the other columns of the earlier ids.
        cell_indices = cell_indices + cell_indices // row_count * ((column_count - 1) * row_count)
    for i, (name, values) in enumerate(columns.values.items()):
        column = table.reshape(-1)[i * row_count :]
        column[cell_indices] = values
        if len(duplicates := values[duplicate_rows]):
            merged = aggregate_rows(duplicates, cell_indices[duplicate_rows], options.duplicates)
            column[merged.index] = merged
            if options.duplicates == "sum" and (missing_count := np.isnan(duplicates).sum()):
                count_text = format_count(missing_count, "missing value")
                _log.warning("%s excluded from the sums of %r", count_text, name)
    return table.reshape(-1, row_count)


def _find_duplicate_rows(
    cell_indices: IntArray, rows_by_id: list[IntArray], cell_count: int
) -> IntArray:
    """Return the source rows that share their cell with another, in ascending order."""
    is_used = np.zeros(cell_count, bool)
    is_used[cell_indices] = True
    if np.count_nonzero(is_used) == len(cell_indices):
        return np.empty(0, np.int64)
    duplicates = [rows[pd.Index(cell_indices[rows]).duplicated(keep=False)] for rows in rows_by_id]
    return np.sort(np.concatenate(duplicates))


def _log_missing_values(ranges: ObservedRanges, names: list[str], ends: list[int]) -> None:
    """Log the interior, leading and trailing missing values of each series."""
    (starts, stops, value_counts), name_array = ranges, np.array(names, object)
    if (missing_counts := np.array(ends) - starts - value_counts).any():
        _log.warning(
            "%s in %s: filled in as inputs, and never scored",
            format_count(missing_counts.sum(), "missing value"),
            format_names(name_array[missing_counts > 0]),
        )
    if starts.any():
        _log.warning("starting later than the others: %s", format_names(name_array[starts > 0]))
    if (stops_early := stops < ends).any():
        _log.warning(
            "stopping up to %s early, but still forecast from the last row: %s; if the last rows "
            "hold inputs that are known in advance, name their columns with --covariate",
            format_count((ends - stops).max(), "step"),
            format_names(name_array[stops_early]),
        )


def _build_layout(
    raw_table: RawTable,
    columns: ParsedColumns,
    rows_by_id: list[IntArray],
    series_indices: IntArray,
    continues_times: bool,
) -> Layout:
    counter_name = "row" if "step" in columns.values else "step"
    time_name = columns.time_name if continues_times and columns.time_name else counter_name
    key_names, labels = [time_name, *columns.ids.columns], raw_table.labels
    ids = columns.ids.iloc[[rows[0] for rows in rows_by_id]]
    ids = ids.astype({n: raw_table.source_dtypes.get(labels[n], ids[n].dtype) for n in ids.columns})
    is_period = isinstance(raw_table.cells.dtypes.get(time_name), pd.PeriodDtype)
    return Layout(
        time_label=labels.get(time_name, time_name),
        ids=ids.set_axis([labels[name] for name in ids.columns], axis=1),
        value_labels=[labels[name] for name in columns.values],
        series_indices=series_indices,
        index_levels=[key_names.index(name) for name in raw_table.index_names if name in key_names],
        period_frequency=raw_table.cells[time_name].dt.freq if is_period else None,
    )
