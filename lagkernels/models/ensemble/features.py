"""The features from which the ridge members predict the error of Theta."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lagkernels.models.ensemble.decomposition import Decomposition
from lagkernels.models.ensemble.normalization import compute_mean_change
from lagkernels.models.ensemble.theta import ThetaState

_LEVEL_DECAYS = (0.0, 0.5, 0.75, 0.9, 0.96, 0.99)
_TREND_DECAYS = (0.75, 0.9, 0.96, 0.99)
_MEDIAN_ROW_COUNT = 15
_PROJECTED_LAG_COUNT = 12
_MAX_LAG_COUNT = 200
_RANDOM_FEATURE_COUNT = 256
# In normalised units. It limits the leverage of a window with an extreme value.
_MAX_FEATURE = 30.0


class Features(NamedTuple):
    """The inputs of the two ridge regressions, with a row per window."""

    window: Tensor
    """[windows, features]: the inputs of the window regression, which serve every step."""
    origin: Tensor
    """[windows, features]: the inputs of the step regression that describe the origin."""
    step: Tensor
    """[windows, steps, features]: its inputs that describe the time of each target."""


def create_projection(period_count: int, generator: torch.Generator) -> Tensor:
    """Return the weights [inputs, features] of the random ReLU features."""
    summary_count = len(_LEVEL_DECAYS) + len(_TREND_DECAYS) + 6 + 8 * period_count
    gate_count = 7 if period_count > 1 else 5
    input_count = summary_count + _PROJECTED_LAG_COUNT + gate_count + 1
    return torch.randn(input_count, _RANDOM_FEATURE_COUNT, generator=generator)


def build_features(parts: Decomposition, projection: Tensor, steps: Tensor) -> Features:
    """Build the features, with those of `steps` [windows or 1, steps], which count from 0."""
    mask, horizon = parts.windows.mask, parts.seasonal.shape[1]
    remainder = torch.addcmul(parts.adjusted, parts.theta.level, mask, value=-1)
    trend = _summarize_level_and_trend(remainder, mask, parts.theta, horizon)
    seasonal, step = _summarize_profiles(parts, remainder, steps.expand(len(mask), -1))
    summary = torch.cat([trend, *seasonal], 1).clamp_(-_MAX_FEATURE, _MAX_FEATURE)
    trend, gates = summary[:, : trend.shape[1]], _compute_gates(parts)

    # Products with the gates let one regression serve series of different kinds.
    origin = torch.cat([summary, _multiply_pairwise(trend, gates[:, [0, 1, 3, 4]])], 1)
    step = torch.cat([step, step * gates[:, :1, None], step * gates[:, 2:3, None]], 2)
    longest = max([horizon, *(profiles.stable.shape[1] for profiles in parts.profiles)])
    lags = remainder[:, -min(2 * longest + 2, _MAX_LAG_COUNT) :]
    window = [
        summary,
        _multiply_pairwise(summary, gates),
        lags.clamp(-_MAX_FEATURE, _MAX_FEATURE),
        parts.seasonal[:, :_MAX_LAG_COUNT].clamp(-_MAX_FEATURE, _MAX_FEATURE),
        _compute_random_features(summary, remainder, gates, projection),
    ]
    return Features(torch.cat(window, 1), origin, step)


def _multiply_pairwise(features: Tensor, gates: Tensor) -> Tensor:
    return (features[:, None] * gates[..., None]).flatten(1)


def _summarize_level_and_trend(
    remainder: Tensor, mask: Tensor, theta: ThetaState, horizon: int
) -> Tensor:
    age = torch.arange(remainder.shape[1] - 1, -1, -1, device=remainder.device)[:, None]
    # Clamped, since denormal weights make a matrix product many times slower.
    level_weights = (remainder.new_tensor(_LEVEL_DECAYS) ** age).clamp_(min=1e-12)
    trend_weights = (remainder.new_tensor(_TREND_DECAYS) ** age[1:]).clamp_(min=1e-12)
    levels = remainder @ level_weights / (mask @ level_weights)
    changes = remainder.diff().mul_(mask[:, :-1])
    trends = changes @ trend_weights / (mask[:, :-1] @ trend_weights).clamp(min=1)
    median = remainder[:, -_MEDIAN_ROW_COUNT:].sort().values[:, _MEDIAN_ROW_COUNT // 2, None]
    slopes = torch.cat([trends, theta.slope], 1) * math.sqrt(horizon)
    intercept = torch.full_like(median, 0.5)
    return torch.cat([levels, theta.level, remainder[:, -3:-1], median, slopes, intercept], 1)


def _summarize_profiles(
    parts: Decomposition, remainder: Tensor, steps: Tensor
) -> tuple[list[Tensor], Tensor]:
    """The profiles at the origin, each [windows, 1], and at `steps`, [windows, steps, features]."""
    at_origin, at_steps = [], []
    for profiles in parts.profiles:
        period = profiles.stable.shape[1]
        last_cycle = remainder[:, -period:]
        cycle_mean = last_cycle.mean(1, keepdim=True)
        curves = [profiles.stable, profiles.recent, profiles.median]
        at_origin += [curve[:, -1:] for curve in curves]
        at_origin += [curve[:, -3:].mean(1, keepdim=True) for curve in curves]
        at_origin += [remainder[:, -period - 1 : -period], cycle_mean]
        neighbors = (profiles.recent.roll(1, 1) + profiles.recent.roll(-1, 1)) / 2
        phases = steps % period
        at_steps += [c.gather(1, phases) for c in (*curves, neighbors, last_cycle - cycle_mean)]
    step = torch.stack(at_steps, 2) if at_steps else remainder.new_zeros(*steps.shape, 0)
    return at_origin, step.clamp_(-_MAX_FEATURE, _MAX_FEATURE)


def _compute_gates(parts: Decomposition) -> Tensor:
    """Scale-free statistics [windows, gates] of each window, from -1 to 1."""
    values, mask, theta = parts.windows.values, parts.windows.mask, parts.theta
    row_count = mask.sum(1, keepdim=True)
    mean = values.sum(1, keepdim=True) / row_count
    spread = (values - mean).abs_().mul_(mask).sum(1, keepdim=True) / row_count
    strength = parts.profiles[0].strength if parts.profiles else torch.full_like(mean, 0.5)
    gates = [
        1.5 * (strength - 0.5),
        1.5 * (theta.smoothing_rate - 0.5),
        0.75 * (compute_mean_change(values, mask, 1) + 1e-3).log(),
        0.75 * (spread + 1e-3).log() - 0.25,
        1.5 * (theta.slope.abs() / (theta.error + 1e-6)) - 0.35,
    ]
    if len(parts.profiles) > 1:
        # The phase of the first harmonic stands in for the origin's time of day.
        harmonic = torch.fft.rfft(parts.profiles[0].stable)[:, 1:2]
        harmonic = 0.7 * harmonic / (harmonic.abs() + 1e-6)
        gates += [harmonic.real, harmonic.imag]
    return torch.cat(gates, 1).clamp_(-1, 1)


def _compute_random_features(
    summary: Tensor, remainder: Tensor, gates: Tensor, projection: Tensor
) -> Tensor:
    """One fixed ReLU layer, on inputs of bounded norm so that it cannot extrapolate."""
    inputs = torch.cat([summary, remainder[:, -_PROJECTED_LAG_COUNT:]], 1)
    inputs /= inputs.norm(dim=1, keepdim=True) + 0.3 * math.sqrt(inputs.shape[1])
    bias = torch.full_like(gates[:, :1], 0.5)
    return (torch.cat([inputs, 0.6 * gates, bias], 1) @ projection).relu_()
