"""Interval levels and quantile probabilities, and the intervals of older saved models."""

import math
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lagkernels.forecaster.error_model import MIN_PROBABILITY
from lagkernels.utils.array_types import FloatArray, IntArray

MIN_ORIGIN_COUNT = 5
"""With fewer calibration origins, every interval is extrapolated."""

Bands = dict[float, tuple[FloatArray, FloatArray]]
"""{level: (lower, upper)}, each [horizon, series]."""

_MAX_LEVEL = 99.9


class SymmetricIntervals(NamedTuple):
    """The half-widths at fixed levels that a model saved before `ErrorModel` has.

    Attributes:
        levels: [levels], in percent.
        half_widths: [levels, horizon, series], in the units of the errors.
        origin_counts: [series], the number of calibration origins with an observed target.
    """

    levels: FloatArray
    half_widths: NDArray[np.float32]
    origin_counts: NDArray[np.int64]

    def compute_offsets(
        self, probability: float, columns: IntArray, extra_std: FloatArray
    ) -> FloatArray:
        """Return [horizon, columns]: the quantile, with added normal errors of `extra_std`."""
        level = 100 * abs(2 * probability - 1)
        upper = int(np.searchsorted(self.levels, level).clip(1, len(self.levels) - 1))
        weight = (self.levels[upper] - level) / (self.levels[upper] - self.levels[upper - 1])
        half_widths = weight * self.half_widths[upper - 1] + (1 - weight) * self.half_widths[upper]
        extra = extra_std * NormalDist().inv_cdf(probability)
        offsets: FloatArray = np.sign(probability - 0.5) * np.hypot(half_widths[:, columns], extra)
        return offsets


def get_required_origin_count(level: float) -> int:
    """Return the number of calibration origins below which `level` is extrapolated."""
    return max(MIN_ORIGIN_COUNT, math.ceil(level / (100 - level) - 1e-6))


def get_level_probabilities(level: float) -> tuple[float, float]:
    """Return the probabilities of the lower and the upper bound of an interval."""
    return 0.5 - level / 200, 0.5 + level / 200


def parse_levels(level: Any) -> list[float]:
    """Convert None, a level or several to a sorted list. Raises ValueError if one is invalid."""
    levels = [] if level is None else np.ravel(level).tolist()
    for value in levels:
        percent = value if isinstance(value, int | float) else math.nan
        if not 1 < percent <= _MAX_LEVEL:
            suggestion = 100 * percent if 1 < 100 * percent <= _MAX_LEVEL else 90
            raise ValueError(
                f"level is {value!r}; expected a percentage above 1 and at most {_MAX_LEVEL}, "
                f"such as {suggestion:g}"
            )
    return sorted(set(map(float, levels)))


def parse_quantiles(quantiles: Any) -> list[float]:
    """Convert None, a probability or several to a sorted list. Raises ValueError if invalid."""
    probabilities = [] if quantiles is None else np.ravel(quantiles).tolist()
    for value in probabilities:
        probability = value if isinstance(value, int | float) else math.nan
        if not MIN_PROBABILITY <= probability <= 1 - MIN_PROBABILITY:
            suggestion = probability / 100 if 1 < probability < 100 else 0.9
            raise ValueError(
                f"quantile is {value!r}; expected a probability from {MIN_PROBABILITY} to "
                f"{1 - MIN_PROBABILITY}, such as {suggestion:g}"
            )
    return sorted(set(map(float, probabilities)))
