"""Normalisation of each window by its own level and scale, so that series can share a model."""

from typing import NamedTuple

import torch
from torch import Tensor

_MIN_ZERO_FRACTION = 0.3
# Fraction of the mean that is added before the logarithm, so that a value of 0 has one.
_LOG_OFFSET = 0.02
# Fraction of the one-step change in the unit, so that an exactly periodic window has a unit.
_ONE_STEP_FRACTION = 0.05


class NormalizedWindows(NamedTuple):
    """Windows relative to their last value, in units of their mean absolute seasonal change."""

    values: Tensor
    """float32 [windows, lookback]; 0 before the start of a series."""
    mask: Tensor
    """float32 [windows, lookback]; 0 before the start of a series, and 1 from there."""
    center: Tensor
    """[windows, 1], in the dtype of the input."""
    unit: Tensor
    """[windows, 1]; 0 for a constant window, whose forecast is therefore `center`."""
    log_base: Tensor
    """[windows, 1]: `center` plus the offset if the window is in log space, otherwise 0."""

    def normalize_targets(self, targets: Tensor) -> Tensor:
        """Map targets [windows, horizon] to the space of `values`."""
        change = targets - self.center
        logarithm = (change / self.log_base).clamp(min=-0.999).log1p()
        return (logarithm.where(self.log_base > 0, change) / self.unit).float()

    def restore_units(self, forecasts: Tensor) -> Tensor:
        """Map forecasts [windows, members, horizon] to the units of the input."""
        change, log_base = forecasts * self.unit[..., None], self.log_base[..., None]
        if bool(log_base.any()):
            change = (change.expm1() * log_base).where(log_base > 0, change)
        return change + self.center[..., None]


def detect_intermittent(windows: Tensor) -> Tensor:
    """Return a mask of the windows [windows, rows] in which over 30% of the values are 0."""
    zero_count = (windows == 0).sum(1, dtype=torch.int32)
    if not bool(zero_count.any()):
        return zero_count > 0
    return zero_count > _MIN_ZERO_FRACTION * (~windows.isnan()).sum(1, dtype=torch.int32)


def normalize_windows(windows: Tensor, period: int, log_mask: Tensor | None) -> NormalizedWindows:
    """Normalise windows [windows, lookback], which are NaN only before the start of a series.

    A window is mapped to log space if `log_mask` selects it and it has no negative value.
    """
    center = windows[:, -1:]
    mask = windows.isnan().logical_not_().float()
    # Subtracted and scaled in the input's dtype, so that float32 limits neither level nor range.
    change = (windows - center).nan_to_num_()
    minimum = change.amin(1, keepdim=True)
    magnitude = torch.maximum(change.amax(1, keepdim=True), -minimum)
    values = change.div_(magnitude.where(magnitude > 0, 1)).float()
    log_base = torch.zeros_like(center)
    if log_mask is not None:
        mean = center + magnitude * values.sum(1, keepdim=True) / mask.sum(1, keepdim=True)
        is_log = log_mask[:, None] & (center + minimum >= 0) & (magnitude > 0)
        log_base = (center + _LOG_OFFSET * mean).where(is_log, 0)
        ratio = (magnitude / log_base).where(is_log, 0).float()
        values = (values * ratio).clamp_(min=-0.999999).log1p_().where(is_log, values)
        magnitude = magnitude.where(~is_log, 1)
    one_step = compute_mean_change(values, mask, 1)
    seasonal = compute_mean_change(values, mask, period)
    has_seasons = mask.sum(1, keepdim=True) > period + 1
    unit = seasonal.where(has_seasons, one_step) + _ONE_STEP_FRACTION * one_step
    values /= unit.where(unit > 0, 1)
    return NormalizedWindows(values, mask, center, unit * magnitude, log_base)


def compute_mean_change(values: Tensor, mask: Tensor, lag: int) -> Tensor:
    """Return the mean absolute change over `lag` rows of each window, as [windows, 1]."""
    total = (values[:, lag:] - values[:, :-lag]).abs_().mul_(mask[:, :-lag]).sum(1, keepdim=True)
    return total / mask[:, :-lag].sum(1, keepdim=True).clamp(min=1)
