"""The seasonal naive forecast, which repeats the last period."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

Indices = TypeVar("Indices", Tensor, np.ndarray)


def get_seasonal_lag_indices(steps: Indices, period: int) -> Indices:
    """Return the history index that each forecast step repeats.

    Args:
        steps: Forecast steps [n], counted from 0, as a tensor or an array.
        period: The season length in rows.

    Returns:
        Indices [n] from -period to -1, where -1 is the last row of the history.
    """
    lag_indices: Indices = steps % period - period
    return lag_indices


def create_seasonal_naive(horizon: int, period: int = 1) -> Callable[[Tensor], Tensor]:
    """Create a seasonal naive forecast function.

    Args:
        horizon: The number of output steps.
        period: The season length in rows; 1 repeats the last value.

    Returns:
        A function from [batch, lookback, channels] to [batch, horizon, channels].
    """
    lag_indices = get_seasonal_lag_indices(torch.arange(horizon), period)
    return lambda x: x[:, lag_indices]
