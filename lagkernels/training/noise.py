"""Noise in test windows, for the TStruct paper's study of robustness."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Noise:
    """Gaussian noise on one randomly positioned run of steps in each history (TStruct, C.4).

    Attributes:
        ratio: The length of the run as a fraction of the lookback, from 0 to 1.
        strength: The standard deviation of the noise, in the units of the windows.
        seed: With the index of a window, determines its noise.

    Raises:
        ValueError: If a field is out of range.
    """

    ratio: float = 0.1
    strength: float = 3.0
    seed: int = 0

    def __post_init__(self) -> None:
        for name, is_valid, expected in (
            ("ratio", 0 <= self.ratio <= 1, "a number from 0 to 1"),
            ("strength", 0 <= self.strength < math.inf, "a finite number, 0 or more"),
            ("seed", self.seed >= 0, "0 or more"),
        ):
            if not is_valid:
                raise ValueError(f"noise {name} is {getattr(self, name)!r}; expected {expected}")

    def add_to_histories(self, histories: Tensor, window_indices: Tensor) -> Tensor:
        """Return `histories` [n, lookback, channels] plus the noise of `window_indices` [n]."""
        _, lookback, channels = histories.shape
        noise, run_length = np.zeros(histories.shape, np.float32), round(self.ratio * lookback)
        for window_noise, index in zip(noise, window_indices.tolist(), strict=True):
            generator = np.random.default_rng((self.seed, index))
            start = generator.integers(lookback - run_length + 1)
            window_noise[start : start + run_length] = generator.normal(
                0, self.strength, (run_length, channels)
            )
        return histories + torch.from_numpy(noise).to(histories)
