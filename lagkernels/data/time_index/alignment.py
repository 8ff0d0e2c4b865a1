"""Alignment of source rows to the rows of the regular table."""

import logging
import operator
from typing import NamedTuple

import numpy as np
import pandas as pd

from lagkernels.data.dataset import Timeline
from lagkernels.data.io import limits
from lagkernels.data.io.column_roles import ParsedColumns
from lagkernels.data.io.options import ReadOptions
from lagkernels.data.time_index.duplicates import validate_repeated_steps, validate_repeated_times
from lagkernels.data.time_index.encoding import TimeColumn, TimeEncoding
from lagkernels.data.time_index.frequency import FixedFrequency, Grid, Ticks
from lagkernels.data.time_index.gaps import reject_ambiguous_gaps, validate_gap_length
from lagkernels.data.time_index.resampling import Resampling
from lagkernels.utils.array_types import IntArray
from lagkernels.utils.formatting import format_count

_log = logging.getLogger(__name__)


class RowAlignment(NamedTuple):
    """The mapping of source rows to the table.

    Attributes:
        cell_indices: [source rows], indices into the flattened [ids, table rows].
        table_index: The index of the table.
        ends: Per id, the exclusive end row of its history.
        timelines: The time axis of each id.
        encoding: The meaning of the ticks of `timelines`.
        continues_times: Whether a forecast continues the source's times rather than its row count.
    """

    cell_indices: IntArray
    table_index: pd.Index
    ends: list[int]
    timelines: list[Timeline]
    encoding: TimeEncoding
    continues_times: bool


def align_rows(
    columns: ParsedColumns,
    id_labels: list[str],
    rows_by_id: list[IntArray],
    options: ReadOptions,
    resampling: Resampling | None,
) -> RowAlignment:
    """Sort the rows of each id by time and assign them to grid points.

    Args:
        columns: The parsed source.
        id_labels: The label of each id. The wide layout has one id, labelled "".
        rows_by_id: The source row indices of each id.
        options: The read options.
        resampling: The periods of `options.frequency`; None infers the grids.

    Returns:
        The alignment.

    Raises:
        ValueError: For irregular times, mixed frequencies, conflicting rows, excessive or
            ambiguous gaps, or a table above `limits.MAX_CELLS`.
    """
    times = columns.times
    if times is None:
        return _align_by_position(rows_by_id)
    series_count = len(rows_by_id) * len(columns.values)
    if not (resampling or options.duplicates):  # A lower bound, before any work for each id.
        min_row_count = len(pd.unique(times.ticks[max(rows_by_id, key=len)]))
        limits.validate_cell_count(min_row_count, series_count, "with its gaps it has at least")
    sorted_rows = [_sort_rows(rows, times.ticks) for rows in rows_by_id]
    is_sorted = all(map(operator.is_, sorted_rows, rows_by_id))
    if not options.duplicates:
        validate_repeated_times(columns, sorted_rows, options)
    allow_weekday_anchor = not options.legacy_defaults
    if options.as_is:
        return _align_as_is(times, rows_by_id, is_sorted, allow_weekday_anchor)
    if not is_sorted:
        _log.warning("the rows are sorted, oldest first")
    if resampling:
        ticks, encoding, grid = resampling
        grids = [grid] * len(rows_by_id)
    else:
        ticks, encoding, grids = times.infer_grids(
            sorted_rows, allow_weekday_anchor=allow_weekday_anchor
        )
    time_count = len(pd.unique(ticks))
    # Views of one array, whose memory is returned to the system when it is freed.
    steps_by_id = np.split(np.empty_like(ticks), np.cumsum(list(map(len, rows_by_id)))[:-1])
    has_repeats = False
    for label, rows, grid, steps in zip(id_labels, sorted_rows, grids, steps_by_id, strict=True):
        steps[:] = grid.find_step_indices(ticks[rows])
        increments = steps[1:] - steps[:-1]
        if (increments == 1).all():
            continue
        has_repeats |= not increments.all()
        if len(rows_by_id) > 1 and not resampling:
            _validate_shared_frequency(label, ticks[rows], steps)
        validate_gap_length(columns, rows, steps, time_count, options)
    # Version 1 averaged conflicting rows and kept gaps as NaN, but it could not resample or sum.
    is_legacy = options.legacy_defaults and not (resampling or options.duplicates)
    if has_repeats and not (options.duplicates or is_legacy):
        grid_ticks = np.empty_like(ticks)
        for rows, grid, steps in zip(sorted_rows, grids, steps_by_id, strict=True):
            grid_ticks[rows] = grid.compute_ticks(steps)
        validate_repeated_steps(columns, sorted_rows, grid_ticks, encoding, grids[0], options)
    if not (options.fill_gaps or is_legacy):
        reject_ambiguous_gaps(columns, steps_by_id, options)
    end_indices = np.array([step_indices.max() + 1 for step_indices in steps_by_id])
    if options.fill_gaps == "zero":  # The steps after a series' last row were omitted too.
        last_steps = end_indices[:, None] - 1
        last_tick = max(g.compute_ticks(s)[0] for g, s in zip(grids, last_steps, strict=True))
        end_indices = np.array([find_next_step_index(grid, last_tick) for grid in grids])
    row_count = _compute_max_span(steps_by_id, end_indices)
    limits.validate_cell_count(row_count, series_count, "with its gaps it has")
    adjustments = _collect_adjustments(ticks, sorted_rows, steps_by_id, end_indices, grids)
    _log_adjustments(adjustments, encoding, grids[0], options)
    return _build_alignment(
        sorted_rows, steps_by_id, end_indices, grids, encoding, continues_times=True
    )


def _sort_rows(rows: IntArray, ticks: Ticks) -> IntArray:
    """Return `rows` in the order of their ticks; `rows` itself if they are in that order."""
    id_ticks = ticks[rows]
    return rows if (id_ticks[1:] >= id_ticks[:-1]).all() else rows[id_ticks.argsort(kind="stable")]


def find_next_step_index(grid: Grid, tick: np.int64) -> int:
    """Return the step index of the first point of `grid` after `tick`."""
    nearest = grid.find_step_indices(np.array([tick]))
    return int(nearest[0] + (grid.compute_ticks(nearest)[0] <= tick))


def _compute_max_span(steps_by_id: list[IntArray], end_indices: IntArray) -> int:
    return int((end_indices - [step_indices.min() for step_indices in steps_by_id]).max())


def _build_alignment(
    rows_by_id: list[IntArray],
    steps_by_id: list[IntArray],
    end_indices: IntArray,
    grids: list[Grid],
    encoding: TimeEncoding,
    *,
    continues_times: bool,
) -> RowAlignment:
    """Align ids by time if they share a grid and end within 10% of the span, else by their ends."""
    row_count = _compute_max_span(steps_by_id, end_indices)
    if len(set(grids)) == 1 and np.ptp(end_indices) <= (row_count / 10 if continues_times else 0):
        start, stop = min(step_indices.min() for step_indices in steps_by_id), end_indices.max()
        row_count, ends = stop - start, end_indices - start
        index = encoding.decode_ticks(grids[0].compute_ticks(np.arange(start, stop)))
    else:
        _log.warning("the series end at different times; each is forecast from its own last row")
        ends, index = np.full(len(end_indices), row_count), pd.RangeIndex(row_count)
    cell_indices = np.empty(sum(map(len, rows_by_id)), limits.INDEX_DTYPE)
    for i, (rows, step_indices) in enumerate(zip(rows_by_id, steps_by_id, strict=True)):
        cell_indices[rows] = i * row_count - end_indices[i] + ends[i] + step_indices
    timelines = list(map(Timeline, grids, end_indices.tolist()))
    return RowAlignment(cell_indices, index, ends.tolist(), timelines, encoding, continues_times)


def _align_by_position(rows_by_id: list[IntArray]) -> RowAlignment:
    return _build_alignment(
        rows_by_id,
        steps_by_id=[np.arange(len(rows)) for rows in rows_by_id],
        end_indices=np.array(list(map(len, rows_by_id))),
        grids=[FixedFrequency(1)] * len(rows_by_id),
        encoding=TimeEncoding(scale=1),
        continues_times=False,
    )


def _align_as_is(
    times: TimeColumn, rows_by_id: list[IntArray], is_sorted: bool, allow_weekday_anchor: bool
) -> RowAlignment:
    """Align by position, but continue the times if they are sorted and regular."""
    alignment, first_ticks = _align_by_position(rows_by_id), times.ticks[rows_by_id[0]]
    if all(np.array_equal(times.ticks[rows], first_ticks) for rows in rows_by_id):
        alignment = alignment._replace(table_index=times.encoding.decode_ticks(first_ticks))
    if not is_sorted:
        _log.warning("the rows are not sorted oldest first, and --as-is keeps their order")
        return alignment
    try:
        ticks, encoding, grids = times.infer_grids(
            rows_by_id, allow_weekday_anchor=allow_weekday_anchor
        )
    except ValueError:
        _log.warning("the times have no regular step, so a forecast is numbered and not dated")
        return alignment
    timelines = [
        Timeline(grid, int(grid.find_step_indices(ticks[rows[-1:]])[0]) + 1)
        for grid, rows in zip(grids, rows_by_id, strict=True)
    ]
    return alignment._replace(timelines=timelines, encoding=encoding, continues_times=True)


def _validate_shared_frequency(id_label: str, ticks: Ticks, step_indices: IntArray) -> None:
    """Raise if an id regularly skips steps of the shared grid, or often repeats them."""
    if len(increments := np.diff(step_indices)[np.diff(ticks) > 0]) < 8:
        return
    if increments.min() >= 0.9 * increments.max() > 1 or np.mean(increments == 0) > 0.4:
        raise ValueError(
            f"series {id_label!r} has a different frequency from the other series; read it from a "
            "separate file, or give one frequency for all with --frequency"
        )


def _collect_adjustments(
    ticks: Ticks,
    rows_by_id: list[IntArray],
    steps_by_id: list[IntArray],
    end_indices: IntArray,
    grids: list[Grid],
) -> IntArray:
    """Return [3, rows] for the rows that are rounded, or not one step before their id's next row.

    The fields are the tick, its grid point, and the number of steps to that next row.
    """
    adjustments = [np.empty((3, 0), np.int64)]
    for rows, steps, end, grid in zip(rows_by_id, steps_by_id, end_indices, grids, strict=True):
        id_ticks, grid_ticks = ticks[rows], grid.compute_ticks(steps)
        increments = np.append(steps[1:], end) - steps
        if (mask := (id_ticks != grid_ticks) | (increments != 1)).any():
            adjustments.append(np.stack([id_ticks[mask], grid_ticks[mask], increments[mask]]))
    return np.concatenate(adjustments, axis=1)


def _log_adjustments(
    adjustments: IntArray, encoding: TimeEncoding, grid: Grid, options: ReadOptions
) -> None:
    """Log the rounded, merged and missing steps in the result of `_collect_adjustments`."""
    ticks, grid_ticks, increments = adjustments
    step = encoding.format_step(grid)
    if (is_rounded := ticks != grid_ticks).any():
        _log.warning(
            "%s rounded to the nearest step of %s, first %s",
            format_count(is_rounded.sum(), "time"),
            step,
            encoding.format_tick(ticks[is_rounded][0]),
        )
    if (is_merged := increments == 0).any():
        _log.warning(
            "%s merged by the %s, first at %s",
            format_count(is_merged.sum(), "repeated row"),
            "last value" if options.duplicates == "last" else options.duplicates or "mean",
            encoding.format_tick(grid_ticks[is_merged][0]),
        )
    if (is_gap := increments > 1).any():
        _log.warning(
            "%s of %s inserted with %s; the longest gap follows %s",
            format_count((increments[is_gap] - 1).sum(), "missing step"),
            step,
            "the value 0" if options.fill_gaps == "zero" else "no value",
            encoding.format_tick(grid_ticks[increments.argmax()]),
        )
    if isinstance(grid, FixedFrequency) and grid.slots is not None and not options.frequency:
        _log.warning("the step is %s: days and hours that never have a row are skipped", step)
