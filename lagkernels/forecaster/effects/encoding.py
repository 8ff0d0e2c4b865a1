"""How the values of a covariate become numbers, as determined from its history."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from lagkernels.data.covariates import BOOLEAN_VALUES, EMPTY_CATEGORY, UNSEEN_CODE, Covariate
from lagkernels.utils.array_types import FloatArray

_KNOT_PROBABILITIES = (0.1, 0.3, 0.5, 0.7, 0.9, 0.97)
_MAX_INDICATOR_COUNT = 64
_MAX_QUANTILE_SAMPLE_SIZE = 1_000_000


class Encoding(NamedTuple):
    """The type and the scale of a covariate.

    Attributes:
        categories: The most frequent first, which is the reference. None for numbers and booleans.
        center: The reference of numbers, which is their median.
        scale: The standard deviation of numbers; 0 if the covariate was constant.
        knots: The values at which the slope may change; none if there were at most two values.
    """

    categories: list[str] | None
    center: float
    scale: float
    knots: list[float]

    def fill_missing(self, values: FloatArray) -> FloatArray:
        """Fill `values` [series, rows]: a quantity forward, and the rest with the reference."""
        if self.knots and np.isnan(values).any():
            values = pd.DataFrame(values.T).ffill().bfill().to_numpy().T
        return np.where(np.isnan(values), self.center, values)

    def compute_signal(self, values: FloatArray) -> FloatArray:
        """Return the standardized number, or whether the category is not the reference."""
        if self.categories:
            return (values > 0).astype(np.float64)
        return (values - self.center) / self.scale

    def expand_signal(self, signal: FloatArray) -> FloatArray:
        """Return [..., 1 + knots]: `signal` and its hinges, which are 0 at the reference."""
        knots = (np.array(self.knots) - self.center) / self.scale
        hinges = np.maximum((signal[..., None] - knots) * np.where(knots < 0, -1, 1), 0)
        return np.concatenate([signal[..., None], hinges], axis=-1)

    def compute_indicators(self, values: FloatArray) -> FloatArray:
        """Return [..., categories - 1]. Rare categories beyond the limit share the last column."""
        count = min(len(self.categories or ()) - 1, _MAX_INDICATOR_COUNT)
        mask = values.clip(UNSEEN_CODE, count)[..., None] == np.arange(1, count + 1)
        return np.asarray(mask, np.float64)


def fit_encoding(name: str, history: Covariate) -> Encoding:
    """Return the encoding of the covariate `name` from its values in the rows of the history."""
    if history.categories:
        codes = history.values[~np.isnan(history.values)].astype(np.int64)
        counts = np.bincount(codes, minlength=len(history.categories))
        order = np.argsort(-counts, kind="stable")
        categories = [history.categories[index] for index in order if counts[index]]
        # In a column of events, most cells are empty. Elsewhere, an empty cell is missing.
        categories[1:] = [text for text in categories[1:] if text != EMPTY_CATEGORY]
        if not BOOLEAN_VALUES.keys() >= set(categories):
            return Encoding(categories, 0.0, float(len(categories) > 1), [])
    values = history.convert_values(name, None)
    values = values[~np.isnan(values)]
    if not len(values):
        return Encoding(None, 0.0, 0.0, [])
    low, high = values.min(), values.max()
    sample = values[:: len(values) // _MAX_QUANTILE_SAMPLE_SIZE + 1]
    center, *knots = np.quantile(sample, (0.5, *_KNOT_PROBABILITIES), method="lower").tolist()
    knots = sorted({knot for knot in knots if low < knot < high})
    return Encoding(None, center, float(values.std()) if low < high else 0.0, knots)
