"""The Theta method: exponential smoothing with half of the least-squares slope as drift."""

from typing import NamedTuple

import torch
from torch import Tensor

_SMOOTHING_RATES = (0.01, 0.05, 0.12, 0.2, 0.3, 0.45, 0.6, 0.8, 1.0)
_MAX_ROW_COUNT = 200
# The log prior odds of the rate 1, a random walk, against each other rate.
_RANDOM_WALK_LOG_ODDS = 1.0


class ThetaState(NamedTuple):
    """Each field is [windows, 1]."""

    level: Tensor
    slope: Tensor
    """The least-squares slope, of which the forecast continues half."""
    smoothing_rate: Tensor
    error: Tensor
    """The root mean square of the one-step errors."""

    def compute_forecast(self, horizon: int) -> Tensor:
        """Return the forecast [windows, horizon]."""
        return self.level + self.slope / 2 * torch.arange(1, horizon + 1, device=self.level.device)


def fit_theta(values: Tensor, mask: Tensor) -> ThetaState:
    """Fit seasonally adjusted windows [windows, lookback], which are 0 where `mask` is 0.

    The smoothing rates are averaged by their likelihood, which is steadier than the best one.
    """
    values, mask = values[:, -_MAX_ROW_COUNT:], mask[:, -_MAX_ROW_COUNT:]
    times = torch.arange(1 - values.shape[1], 1, device=values.device, dtype=values.dtype)
    row_count = mask.sum(1)
    covariance = values @ times + values.sum(1) * (row_count - 1) / 2
    slope = covariance / (row_count * (row_count.square() - 1) / 12).clamp(min=0.5)

    rates = values.new_tensor(_SMOOTHING_RATES)[:, None]
    detrended = (values - slope[:, None] / 2 * times).mul_(mask).T.contiguous()
    # The rate is at least 1 / rows seen, so that the initial level is the mean of the first rows.
    seen_counts = (row_count + times[:, None]).clamp_(min=1)
    min_rates, scored_mask = 1 / seen_counts, (seen_counts > 1).float()
    level = values.new_zeros(len(rates), len(values))
    squared_error = torch.zeros_like(level)
    for row, min_rate, is_scored in zip(detrended, min_rates, scored_mask, strict=True):
        error = row - level
        level.addcmul_(error, rates.maximum(min_rate))
        squared_error.addcmul_(error.square_(), is_scored)
    prior = _RANDOM_WALK_LOG_ODDS * (rates == 1)
    weights = (prior - (squared_error + 1e-12).log() * (row_count - 1) / 2).softmax(0)
    variance = (weights * squared_error).sum(0) / (row_count - 2).clamp(min=1)
    fields = (weights * level).sum(0), slope, (weights * rates).sum(0), variance.sqrt()
    return ThetaState(*(field[:, None] for field in fields))
