"""The origins of a backtest, and the rows before and after each.

An origin is given by `end_rows` [series]: the exclusive end row of each series' history in the
table of the dataset.
"""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd

from lagkernels.data.dataset import Dataset, Timeline
from lagkernels.data.time_index.alignment import find_next_step_index
from lagkernels.forecaster.history import find_end_indices
from lagkernels.utils.array_types import BoolArray, FloatArray, IntArray
from lagkernels.utils.formatting import format_count


def plan_origins(
    dataset: Dataset, horizon: int, origin_count: int, origin_stride: int, align_ends: bool
) -> list[IntArray]:
    """Select origins so that the last forecast ends at the last row that has a value.

    Args:
        dataset: All rows.
        horizon: The number of forecast steps.
        origin_count: The number of origins.
        origin_stride: The number of rows from one origin to the next.
        align_ends: Whether to count from the end of each series, and not from the latest time.

    Returns:
        The `end_rows` of each origin, oldest first.

    Raises:
        ValueError: If the first origin is before the first row.
    """
    ends, observed_ends = np.array(dataset.ends), find_end_indices(dataset.table.to_numpy())
    first_offset, row_count = horizon + (origin_count - 1) * origin_stride, observed_ends.max()
    if first_offset >= row_count:
        raise ValueError(
            f"the first of {format_count(origin_count, 'origin')} is {first_offset:,} rows before "
            f"the end, but the series have {format_count(row_count, 'row')}; lower "
            "--origin-count, --origin-stride or --horizon"
        )
    offsets = range(first_offset, horizon - 1, -origin_stride)
    encoding = dataset.time_encoding
    if align_ends:
        origins = [ends - offset for offset in offsets]
    elif encoding.scale or encoding.is_duration or dataset.read_options.as_is:
        origins = [np.full_like(ends, row_count - offset) for offset in offsets]
    else:
        origins = _plan_dated_origins(dataset, observed_ends, offsets)
    return [end_rows.clip(0, ends) for end_rows in origins]


def _plan_dated_origins(
    dataset: Dataset, observed_ends: IntArray, offsets: range
) -> list[IntArray]:
    """Cut all series at one date, since a pooled model would otherwise see later dates."""
    all_series = np.arange(len(observed_ends))
    latest_series = _compute_ticks(dataset, all_series, observed_ends - 1, 1).argmax(axis=0)
    timelines = [dataset.timelines[i] for i in _get_id_indices(dataset)]
    find_step_index, origins = cache(find_next_step_index), []
    for offset in offsets:
        last_row = observed_ends[latest_series] - offset - 1
        tick = _compute_ticks(dataset, latest_series, last_row, 1)[0, 0]
        shifts = [find_step_index(grid, tick) - end_index for grid, end_index in timelines]
        origins.append(np.add(dataset.ends, shifts))
    return origins


def find_started_series(dataset: Dataset, end_rows: IntArray) -> BoolArray:
    """Return [series]: whether the series has a value before the origin."""
    mask: BoolArray = np.isnan(dataset.table.to_numpy()).argmin(axis=0) < end_rows
    return mask


def get_history(dataset: Dataset, end_rows: IntArray, series_indices: IntArray) -> Dataset:
    """Return a copy of the rows before an origin. It is all that a model gets to see.

    Args:
        dataset: All rows.
        end_rows: The origin.
        series_indices: The series to keep, each of which has a value before the origin.

    Returns:
        A dataset that ends at the origin, so that its forecast starts there.
    """
    ends = end_rows[series_indices]
    values = dataset.table.to_numpy()[: ends.max(), series_indices]
    values[np.arange(len(values))[:, None] >= ends] = np.nan
    index, columns = dataset.table.index[: len(values)], dataset.table.columns[series_indices]
    shifts = np.zeros(len(dataset.timelines), np.int64)
    shifts[_get_id_indices(dataset)] = end_rows - dataset.ends
    return replace(
        dataset,
        table=pd.DataFrame(values, index, columns, copy=False),
        ends=ends.tolist(),
        timelines=[
            Timeline(grid, end_index + shift)
            for (grid, end_index), shift in zip(dataset.timelines, shifts.tolist(), strict=True)
        ],
        layout=dataset.layout._replace(
            series_indices=dataset.layout.series_indices[series_indices]
        ),
    )


def get_targets(
    dataset: Dataset, end_rows: IntArray, series_indices: IntArray, horizon: int
) -> tuple[pd.DataFrame, BoolArray]:
    """Return the rows after an origin.

    Args:
        dataset: All rows.
        end_rows: The origin.
        series_indices: As for `get_history`.
        horizon: The number of forecast steps.

    Returns:
        A frame with the columns time, series (an index), origin, step and actual; and the mask
        [series, horizon] of its rows, which omits the steps after the end of a series.
    """
    first_rows = end_rows[series_indices]
    mask = first_rows[:, None] + np.arange(horizon) < np.take(dataset.ends, series_indices)[:, None]
    positions, steps = mask.nonzero()
    series, rows = series_indices[positions], first_rows[positions] + steps
    # With `as_is`, the rows need not be on the grid of the timelines.
    if dataset.read_options.as_is:
        times, origins = (dataset.table.index.take(i) for i in (rows, first_rows[positions] - 1))
    else:
        ticks = _compute_ticks(dataset, series_indices, first_rows - 1, horizon + 1)
        times, origins = (
            dataset.time_encoding.decode_ticks(ticks[positions, i]) for i in (steps + 1, 0)
        )
    actual: FloatArray = dataset.table.to_numpy()[rows, series]
    columns = {"time": times, "series": series, "origin": origins, "step": steps + 1}
    return pd.DataFrame(columns | {"actual": actual}), mask


def _get_id_indices(dataset: Dataset) -> IntArray:
    return dataset.layout.series_indices // len(dataset.layout.value_labels)


def _compute_ticks(
    dataset: Dataset, series_indices: IntArray, first_rows: IntArray, row_count: int
) -> IntArray:
    """[series, row_count]: the ticks from each of `first_rows`. Most series share them."""
    compute_ticks = cache(Timeline.compute_ticks)
    id_indices = _get_id_indices(dataset)[series_indices].tolist()
    starts = (first_rows - np.take(dataset.ends, series_indices)).tolist()
    return np.stack(
        [
            compute_ticks(dataset.timelines[id_index], start, start + row_count)
            for id_index, start in zip(id_indices, starts, strict=True)
        ]
    )
