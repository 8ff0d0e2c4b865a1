"""Alignment of covariates to the table, and separation of their future rows from the history."""

import numpy as np

from lagkernels.data.covariates import Covariate
from lagkernels.data.dataset import Timeline
from lagkernels.data.io.column_roles import ParsedColumns
from lagkernels.data.io.missing_markers import mask_missing_markers
from lagkernels.data.io.options import ReadOptions
from lagkernels.data.time_index.alignment import RowAlignment
from lagkernels.data.time_index.duplicates import aggregate_rows
from lagkernels.utils.array_types import FloatArray, IntArray


def mask_covariate_markers(columns: ParsedColumns, options: ReadOptions) -> dict[str, Covariate]:
    """Return the covariates of `columns` with NaN for markers such as -999."""
    if not columns.covariates:
        return {}
    values = {name: covariate.values for name, covariate in columns.covariates.items()}
    all_rows = [np.arange(len(columns.ids))]
    values = mask_missing_markers(columns._replace(values=values), all_rows, options).values
    return {name: c._replace(values=values[name]) for name, c in columns.covariates.items()}


def scatter_covariate(
    covariate: Covariate, cell_indices: IntArray, shape: tuple[int, int], options: ReadOptions
) -> Covariate:
    """Return the source rows of `covariate` as [ids, rows].

    Numbers on one step are averaged also if the series are summed, since a sum of prices or flags
    would count the rows. Of categories, the last in the source is kept.
    """
    values = np.full(shape[0] * shape[1], np.nan)
    values[cell_indices] = covariate.values
    if (duplicate_mask := np.bincount(cell_indices)[cell_indices] > 1).any():
        method = "last" if covariate.categories or options.duplicates == "last" else "mean"
        duplicates = covariate.values[duplicate_mask]
        merged = aggregate_rows(duplicates, cell_indices[duplicate_mask], method)
        values[merged.index] = merged
    return Covariate(values.reshape(shape), covariate.categories)


def remove_future_rows(
    values: FloatArray, source_values: list[FloatArray], alignment: RowAlignment, is_filled: bool
) -> tuple[FloatArray, RowAlignment]:
    """End the history of each id at its last source row that has a value of a series.

    Args:
        values: [ids * value columns, rows]. The future rows are set to NaN in place.
        source_values: The value columns, each [source rows].
        alignment: Of all source rows.
        is_filled: Whether steps without a row are 0, so that all ids end at the latest such row.

    Returns:
        The values and the alignment without the rows that no history has.
    """
    observed_mask = ~np.logical_and.reduce([np.isnan(column) for column in source_values])
    id_indices, rows = np.divmod(alignment.cell_indices[observed_mask], values.shape[1])
    ends = np.zeros(len(alignment.ends), np.int64)
    np.maximum.at(ends, id_indices, rows + 1)
    if is_filled:
        ends[:] = ends.max()
    values[np.arange(values.shape[1]) >= ends.repeat(len(source_values))[:, None]] = np.nan
    shifts = (ends - alignment.ends).tolist()
    return values[:, : ends.max()], alignment._replace(
        table_index=alignment.table_index[: ends.max()],
        ends=ends.tolist(),
        timelines=[
            Timeline(grid, end_index + shift)
            for (grid, end_index), shift in zip(alignment.timelines, shifts, strict=True)
        ],
    )
