"""Classical additive decomposition of windows into seasonal profiles and a Theta model."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lagkernels.models.ensemble.normalization import NormalizedWindows
from lagkernels.models.ensemble.theta import ThetaState, fit_theta

# Weight of a cycle relative to the next newer one.
_STABLE_DECAY, _RECENT_DECAY = 0.9, 0.5
_MEDIAN_CYCLE_COUNT = 5
# Rows beyond the first cycle that a profile needs.
_MIN_REPEATED_COUNT = 4
# A longer period has few cycles and many phases, so each harmonic is shrunk separately.
_MAX_UNSMOOTHED_PERIOD = 24
_HARMONIC_MARGIN = 1.5
# In normalised units, so that a window that Theta fits exactly still has an error scale.
_MIN_ERROR = 1e-3


class SeasonalProfiles(NamedTuple):
    """Deviations from the trend, as [windows, period]. Index 0 is the phase of the first step."""

    stable: Tensor
    """A long average, shrunk toward 0 as far as it is noise."""
    recent: Tensor
    median: Tensor
    strength: Tensor
    """[windows, 1]: the fraction of the profile's variance that noise does not explain."""


class Decomposition(NamedTuple):
    """Normalised windows, split into seasonal profiles and a remainder that Theta fits."""

    windows: NormalizedWindows
    profiles: list[SeasonalProfiles]
    adjusted: Tensor
    """[windows, lookback]: the values without the stable profiles."""
    theta: ThetaState
    seasonal: Tensor
    """[windows, horizon]: the sum of the stable profiles."""

    def forecast_theta(self) -> Tensor:
        """Return the normalised Theta forecast [windows, horizon]."""
        return self.theta.compute_forecast(self.seasonal.shape[1]) + self.seasonal

    def estimate_error_scale(self) -> Tensor:
        """Return the standard deviation [windows, horizon] of Theta's error, by its own model."""
        row_count = self.windows.mask.sum(1, keepdim=True)
        # The one-step errors are in sample for the profiles, so they are too small.
        counts = (profiles.strength * profiles.stable.shape[1] for profiles in self.profiles)
        parameter_count = sum(counts, torch.zeros_like(row_count)).minimum(0.8 * row_count)
        inflation = (row_count + parameter_count) / (row_count - parameter_count)
        steps = torch.arange(self.seasonal.shape[1], device=row_count.device)
        growth = 1 + steps * self.theta.smoothing_rate.square() * (1 + steps / row_count / 2)
        return self.theta.error.clamp(min=_MIN_ERROR) * (inflation * growth).sqrt_()


def decompose_windows(
    windows: NormalizedWindows, periods: Sequence[int], horizon: int
) -> Decomposition:
    """Remove the profile of each period in turn, and fit Theta to the remainder."""
    adjusted, lookback = windows.values, windows.values.shape[1]
    seasonal, all_profiles = adjusted.new_zeros(len(adjusted), horizon), []
    for period in periods:
        profiles = estimate_profiles(adjusted, windows.mask, period)
        past = profiles.stable.repeat(1, -(-lookback // period))[:, -lookback:]
        adjusted = torch.addcmul(adjusted, past, windows.mask, value=-1)
        seasonal += profiles.stable.repeat(1, -(-horizon // period))[:, :horizon]
        all_profiles.append(profiles)
    theta = fit_theta(adjusted, windows.mask)
    return Decomposition(windows, all_profiles, adjusted, theta, seasonal)


def estimate_profiles(values: Tensor, mask: Tensor, period: int) -> SeasonalProfiles:
    """Estimate the profiles of windows [windows, lookback] whose lookback exceeds `period`."""
    cycle_count = values.shape[1] // period
    cycle_mask = mask[:, -cycle_count * period :].unflatten(1, (cycle_count, period))
    deviations = (values - _estimate_trend(values, mask, period))[:, -cycle_count * period :]
    deviations = deviations.unflatten(1, (cycle_count, period)) * cycle_mask
    age = torch.arange(cycle_count - 1, -1, -1, device=values.device)
    weights = torch.stack([decay**age for decay in (1.0, _STABLE_DECAY, _RECENT_DECAY)]).float()
    counts = weights @ cycle_mask
    mean, stable, recent = (weights @ deviations / counts.clamp(min=1e-9)).unbind(1)

    row_count = counts[:, 0].sum(1, keepdim=True)
    residuals = (deviations - mean[:, None]).mul_(cycle_mask)
    repeated_count = (row_count - period).clamp(min=1)
    # With under two cycles, the noise is seen at only some phases, so its estimate is inflated.
    noise_ratio = (period / repeated_count).clamp(min=1) / repeated_count * period / row_count
    noise_variance = residuals.square().sum((1, 2))[:, None] * noise_ratio
    is_estimable = repeated_count >= max(min(_MIN_REPEATED_COUNT, period), period // 4)
    noise_fraction = noise_variance / (mean.var(1, keepdim=True) + 1e-12)
    # 0 for a profile that noise could have made, and near 1 for a clear one.
    significance = 1 - (noise_fraction * (1 + math.sqrt(2 / (period - 1)))).square()
    strength = (1 - noise_fraction).clamp(min=0) * significance.clamp(min=0)
    if period > _MAX_UNSMOOTHED_PERIOD:
        stable = _shrink_harmonics(stable, mean, residuals, noise_ratio * period)
    else:
        stable = stable * strength
    median = _compute_median(deviations, cycle_mask, mean)
    return SeasonalProfiles(stable * is_estimable, recent, median, strength * is_estimable)


def _shrink_harmonics(profile: Tensor, mean: Tensor, residuals: Tensor, ratio: Tensor) -> Tensor:
    """Shrink each harmonic of `profile` by the fraction of its power in `mean` that is noise."""
    noise = _compute_power(residuals).sum(1, keepdim=True)
    noise = F.avg_pool1d(noise, 5, 1, 2, count_include_pad=False)[:, 0] * ratio
    gain = (1 - _HARMONIC_MARGIN * noise / (_compute_power(mean) + 1e-12)).clamp_(min=0)
    shrunk: Tensor = torch.fft.irfft(torch.fft.rfft(profile) * gain, profile.shape[1])
    return shrunk


def _compute_power(values: Tensor) -> Tensor:
    spectrum: Tensor = torch.fft.rfft(values)
    return spectrum.real.square() + spectrum.imag.square()


def _estimate_trend(values: Tensor, mask: Tensor, period: int) -> Tensor:
    """A centred moving average of one period, extended linearly to both ends of the series."""
    lookback, half = values.shape[1], period // 2
    sums = F.pad(values.cumsum(1), (1, 0))
    average = (sums[:, period:] - sums[:, :-period]).div_(period)
    if period % 2 == 0:
        average = (average[:, 1:] + average[:, :-1]).div_(2)
    last = average.shape[1] - 1
    first = (lookback - mask.sum(1, keepdim=True)).clamp(max=last)
    slope = (average[:, -1:] - average.gather(1, first.long())) / (last - first).clamp(min=period)
    positions = torch.arange(-half, lookback - half, device=values.device, dtype=values.dtype)
    nearest = torch.maximum(positions.clamp(max=last), first)
    return average.gather(1, nearest.long()).addcmul_(positions - nearest, slope)


def _compute_median(deviations: Tensor, cycle_mask: Tensor, mean: Tensor) -> Tensor:
    """The median of the last five cycles. The mean substitutes for those that are absent."""
    cycles = [
        torch.lerp(mean, deviations[:, -age], cycle_mask[:, -age])
        if age <= deviations.shape[1]
        else mean
        for age in range(1, _MEDIAN_CYCLE_COUNT + 1)
    ]
    # A selection network: torch.median is 20 times slower on so short an axis.
    a, b, c, d, e = cycles
    low, high = a.minimum(b).maximum(c.minimum(d)), a.maximum(b).minimum(c.maximum(d))
    return e.clamp(low.minimum(high), low.maximum(high))
