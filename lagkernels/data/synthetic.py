"""Synthetic series for the demo and the tests."""

import numpy as np
import pandas as pd


def generated(rows: int = 12_000, channels: int = 7, seed: int = 0) -> pd.DataFrame:
    """Generate hourly series, each the sum of daily and weekly cycles, a random walk and noise.

    Args:
        rows: The number of hours, starting at 2020-01-01.
        channels: The number of series.
        seed: The seed of the random number generator.

    Returns:
        float64 [rows, channels], with the columns "generated 1", "generated 2" and so on.
    """
    rng = np.random.default_rng(seed)
    hours = np.arange(rows)[:, None]
    values = 0.3 * rng.normal(size=(rows, channels))
    values += 0.02 * rng.normal(size=(rows, channels)).cumsum(axis=0)
    for period, amplitude in ((24, 1.0), (12, 0.4), (168, 0.6)):
        values += amplitude * np.sin(2 * np.pi * (hours / period + rng.random(channels)))
    index = pd.date_range("2020-01-01", periods=rows, freq="h")
    return pd.DataFrame(values, index, [f"generated {i + 1}" for i in range(channels)])
