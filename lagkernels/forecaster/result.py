"""The result of `Forecaster.forecast`."""

from typing import NamedTuple

import pandas as pd

from lagkernels import data
from lagkernels.forecaster.intervals import Bands
from lagkernels.utils.array_types import FloatArray


class Forecast(NamedTuple):
    """A forecast as arrays, in the units of the input.

    Attributes:
        dataset: The rows that the forecast follows, with their calendar and layout.
        values: [horizon, series].
        bands: {level: (lower, upper)}, each [horizon, series].
        quantiles: {probability: [horizon, series]}.
    """

    dataset: data.Dataset
    values: FloatArray
    bands: Bands
    quantiles: dict[float, FloatArray]

    def to_frame(self) -> pd.DataFrame:
        """Return a frame in the input's layout, with columns like `NAME-lo-90` and `NAME-q-10`."""
        return self.dataset.frame(self.values, self.bands, self.quantiles)
