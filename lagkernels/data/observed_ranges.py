"""The rows of each series that have values."""

from typing import NamedTuple

import numpy as np

from lagkernels.utils.array_types import FloatArray, IntArray
from lagkernels.utils.batching import split_into_batches


class ObservedRanges(NamedTuple):
    """Each field is [series]. A series with no values has the range of all rows."""

    starts: IntArray
    stops: IntArray
    """The index after the last value."""
    value_counts: IntArray


def find_observed_ranges(values: FloatArray) -> ObservedRanges:
    """Return the ranges of `values` [rows, series], in which NaN is a missing value."""
    row_count, series_count = values.shape
    ranges = ObservedRanges(*np.empty((3, series_count), np.int64))
    for batch in split_into_batches(series_count, row_count):
        observed_mask = ~np.isnan(values[:, batch])
        ranges.starts[batch] = observed_mask.argmax(axis=0)
        ranges.stops[batch] = row_count - observed_mask[::-1].argmax(axis=0)
        ranges.value_counts[batch] = observed_mask.sum(axis=0)
    return ranges
