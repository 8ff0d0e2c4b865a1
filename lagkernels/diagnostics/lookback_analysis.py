"""The SearchCast paper's power law between the horizon and the selected lookback."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike


class PowerLaw(NamedTuple):
    """lookback = factor · horizon^exponent"""

    factor: float
    exponent: float


def power_law(horizons: ArrayLike, lookbacks: ArrayLike) -> PowerLaw | None:
    """Fit a power law by least squares on the logarithms.

    Args:
        horizons: Positive values [n].
        lookbacks: The lookback [n] that was selected for each horizon.

    Returns:
        The fit, or None if `horizons` span less than a factor of 2, which makes it ill-conditioned.
    """
    x, y = np.asarray(horizons, float), np.asarray(lookbacks, float)
    if x.max() < 2 * x.min():
        return None
    exponent, intercept = np.polyfit(np.log(x), np.log(y), 1)
    return PowerLaw(math.exp(intercept), float(exponent))
