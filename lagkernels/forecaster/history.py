"""Row selection in values [rows, series], where NaN is a missing value."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lagkernels.data.observed_ranges import find_observed_ranges
from lagkernels.utils.array_types import FloatArray


def get_last_rows(values: FloatArray, end_indices: ArrayLike, row_count: int) -> FloatArray:
    """Return [row_count, series]: the rows before each end index, padded with leading NaN."""
    rows = np.full((row_count, values.shape[1]), np.nan, order="F")
    for series, end in enumerate(np.broadcast_to(end_indices, values.shape[1])):
        rows[max(row_count - end, 0) :, series] = values[max(end - row_count, 0) : end, series]
    return rows


def find_end_indices(values: FloatArray) -> NDArray[np.int64]:
    """Return [series]: the index after each series' last observed value."""
    return find_observed_ranges(values).stops


def extract_tail(values: FloatArray, end_indices: ArrayLike, row_count: int) -> FloatArray:
    """Return `get_last_rows` after one forward-filled row, from which later rows can be filled."""
    tail = get_last_rows(values, end_indices, row_count + 1)
    for series, end in enumerate(np.broadcast_to(end_indices, values.shape[1])):
        if np.isnan(tail[0, series]) and end > row_count:
            earlier_values = values[: end - row_count, series]
            tail[0, series] = earlier_values[-1 - np.isnan(earlier_values[::-1]).argmin()]
    return tail


def find_typical_row_indices(values: FloatArray) -> NDArray[np.int64]:
    """Return the observed row indices of the series whose length is the length-weighted median."""
    counts = find_observed_ranges(values).value_counts
    order = counts.argsort(kind="stable")
    median_series = order[np.searchsorted(counts[order].cumsum(), counts.sum() / 2)]
    return np.flatnonzero(~np.isnan(values[:, median_series]))


def infer_constant_mask(values: FloatArray) -> NDArray[np.bool_]:
    """Return [series]: whether all observed values are equal."""
    mask: NDArray[np.bool_] = np.nanmin(values, axis=0) == np.nanmax(values, axis=0)
    return mask
