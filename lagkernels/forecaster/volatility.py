"""The size of row-to-row changes, which scales the prediction intervals."""

import numpy as np
from numpy.typing import ArrayLike

from lagkernels.utils.array_types import FloatArray
from lagkernels.utils.batching import split_into_batches


def compute_mean_absolute_change(values: FloatArray) -> FloatArray:
    """Return [series]: the mean absolute first difference of `values` [rows, series]."""
    means = []
    for batch in split_into_batches(values.shape[1], len(values)):
        changes = np.abs(np.diff(values[:, batch], axis=0))
        means.append(np.nansum(changes, axis=0) / np.maximum((changes >= 0).sum(axis=0), 1))
    return np.concatenate(means)


def compute_relative_volatility(
    values: FloatArray, origins: ArrayLike, mean_absolute_change: FloatArray, window_length: int
) -> FloatArray:
    """Return [origins, series]: the recent mean absolute change over `mean_absolute_change`.

    The `window_length` rows of `values` [rows, series] before each origin are averaged with as many
    pseudo-observations of 1, so that the result is at least 0.5.
    """
    baseline = np.where(mean_absolute_change > 0, mean_absolute_change, np.nan)
    changes = np.abs(np.diff(values, axis=0, prepend=np.nan)) / baseline
    last, first = np.subtract(origins, 1), np.maximum(np.subtract(origins, window_length), 0)
    total, count = (sums[last] - sums[first] for sums in np.nancumsum([changes, changes >= 0], 1))
    volatility: FloatArray = (total + window_length) / (count + window_length)
    return volatility
