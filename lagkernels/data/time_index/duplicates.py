"""Validation and aggregation of the rows of one series that fall on the same step."""

import numpy as np
import pandas as pd

from lagkernels.data.io.column_roles import ParsedColumns
from lagkernels.data.io.options import ReadOptions
from lagkernels.data.time_index.encoding import TimeEncoding
from lagkernels.data.time_index.frequency import HOUR, FixedFrequency, Grid, Ticks
from lagkernels.data.time_index.zones import is_repeated_local_time
from lagkernels.utils.array_types import BoolArray, FloatArray, IntArray
from lagkernels.utils.formatting import format_count


def validate_repeated_times(
    columns: ParsedColumns, rows_by_id: list[IntArray], options: ReadOptions
) -> None:
    """Reject a source whose repeated times suggest several series, even with `options.as_is`.

    Args:
        columns: The parsed source, which must have times.
        rows_by_id: The source row indices of each id, sorted by time.
        options: The read options.

    Raises:
        ValueError: If more than max(3, 10%) of the rows repeat a time with different values.
    """
    times = columns.times
    assert times is not None
    earlier, later = _find_duplicate_pairs(rows_by_id, times.ticks)
    rows = later[_mask_conflicts(columns, earlier, later)]
    if len(rows) > max(3, len(times.ticks) / 10):
        raise _build_conflict_error(columns, rows, times.encoding, times.ticks, options)


def validate_repeated_steps(
    columns: ParsedColumns,
    rows_by_id: list[IntArray],
    grid_ticks: Ticks,
    encoding: TimeEncoding,
    grid: Grid,
    options: ReadOptions,
) -> None:
    """Reject conflicting rows on one step.

    Args:
        columns: The parsed source, which must have times.
        rows_by_id: The source row indices of each id, sorted by time.
        grid_ticks: [source rows], the grid point of each row.
        encoding: The meaning of `grid_ticks`.
        grid: The grid of any id.
        options: The read options.

    Raises:
        ValueError: Unless the rows are equal, or a daylight saving change repeated their time.
    """
    times = columns.times
    assert times is not None
    earlier, later = _find_duplicate_pairs(rows_by_id, grid_ticks)
    is_same_time = times.ticks[earlier] == times.ticks[later]
    is_conflict = _mask_conflicts(columns, earlier, later)
    if options.frequency:  # Two events in a period are distinct, even if their values agree.
        is_conflict |= ~is_same_time
    is_naive_date = encoding == TimeEncoding(is_local=encoding.is_local)
    if is_naive_date and isinstance(grid, FixedFrequency) and grid.step <= HOUR:
        is_pair = is_same_time & ~np.isin(earlier, later) & ~np.isin(later, earlier)
        for index in np.flatnonzero(is_conflict):
            if not (is_pair[index] and is_repeated_local_time(int(times.ticks[later[index]]))):
                break
            is_conflict[index] = False
    if is_conflict.any():
        raise _build_conflict_error(
            columns, later[is_conflict], encoding, grid_ticks, options, is_same_time[is_conflict][0]
        )


def aggregate_rows(
    values: FloatArray, cell_indices: IntArray, method: str | None
) -> "pd.Series[float]":
    """Combine the values that share a cell, skipping NaN.

    Args:
        values: [rows], oldest first.
        cell_indices: [rows], the cell of each value.
        method: "sum", "last", or "mean" (also for None).

    Returns:
        The combined values, indexed by cell.
    """
    groups = pd.Series(values).groupby(cell_indices, sort=False)
    if method == "sum":
        return groups.sum(min_count=1)
    return groups.last() if method == "last" else groups.mean()


def _find_duplicate_pairs(rows_by_id: list[IntArray], ticks: Ticks) -> tuple[IntArray, IntArray]:
    """Return the earlier and the later of all consecutive rows of an id that have equal ticks."""
    pairs = [np.empty((2, 0), np.int64)]
    for rows in rows_by_id:
        id_ticks = ticks[rows]
        if (is_equal := id_ticks[1:] == id_ticks[:-1]).any():
            pairs.append(np.stack([rows[:-1][is_equal], rows[1:][is_equal]]))
    earlier, later = np.concatenate(pairs, axis=1)
    return earlier, later


def _mask_conflicts(columns: ParsedColumns, earlier: IntArray, later: IntArray) -> BoolArray:
    """Return whether each `later` row differs from the last observed value on its step."""
    is_conflict = np.zeros(len(later), bool)
    if not len(later):
        return is_conflict
    is_first = earlier != np.r_[-1, later[:-1]]
    for values in columns.values.values():
        previous = values[earlier]
        if np.isnan(previous[~is_first]).any():  # A NaN in between must not hide a conflict.
            previous[:] = pd.Series(previous).groupby(is_first.cumsum()).ffill()
        is_conflict |= abs(previous - values[later]) > 0
    return is_conflict


def _build_conflict_error(
    columns: ParsedColumns,
    rows: IntArray,
    encoding: TimeEncoding,
    ticks: Ticks,
    options: ReadOptions,
    is_same_time: bool = True,
) -> ValueError:
    time = encoding.format_tick(ticks[rows[0]])
    problem = f"repeats the time {time} with different values"
    if options.frequency or not is_same_time:
        problem = f"falls on the step {time} with another row"
    return ValueError(
        f"{columns.format_location(rows[0])} {problem} ({format_count(len(rows), 'such row')}); "
        "combine them with --duplicates sum, mean or last"
        f"{' instead of --as-is' if options.as_is else ''}, or name the column that identifies the "
        "series with --id"
    )
