"""Per-series standardization."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from lagkernels.utils.array_types import FloatArray


class Scaler(NamedTuple):
    """Per-series statistics, in float64 so that small changes on a large level survive.

    Attributes:
        mean: [channels]; NaN for a series with no observed value.
        deviation: [channels], the standard deviation; 1 for a constant series.
    """

    mean: FloatArray
    deviation: FloatArray

    @classmethod
    def fit(cls, values: FloatArray, row_count: int | None = None) -> Self:
        """Compute the statistics of the observed values.

        Args:
            values: [rows, channels], with NaN for missing values.
            row_count: The number of leading rows to use; None uses all. A series whose missing
                values leave fewer than two distinct values in those rows uses all rows.

        Returns:
            The fitted scaler.
        """
        mean, deviation = np.full(values.shape[1], np.nan), np.ones(values.shape[1])
        for channel, column in enumerate(values.T):
            head = column[:row_count]
            observed = head[~np.isnan(head)]
            if len(observed) < len(head) and (observed == observed[:1]).all():
                observed = column[~np.isnan(column)]
            if (observed != observed[:1]).any():
                # The squares of tiny values underflow. Scaling by a power of two is exact.
                exponent = min(int(np.frexp(abs(observed).max())[1]), 0)
                mean[channel] = observed.mean()
                deviation[channel] = np.ldexp(np.ldexp(observed, -exponent).std(), exponent)
            elif len(observed):  # The computed mean and std of a constant have rounding error.
                mean[channel] = observed[0]
        return cls(mean, deviation)

    def standardize_values(self, values: FloatArray) -> FloatArray:
        """Return `(values - mean) / deviation` for `values` [..., channels]."""
        return (values - self.mean) / self.deviation

    def restore_units(self, standardized: NDArray[np.floating]) -> FloatArray:
        """Return `standardized * deviation + mean` for `standardized` [..., channels]."""
        return standardized * self.deviation + self.mean
