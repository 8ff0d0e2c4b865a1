"""Selection of seasonal periods, from the calendar's and from the values."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lagkernels.data.time_index.calendar_periods import MAX_PERIOD, MAX_PERIOD_COUNT
from lagkernels.utils.array_types import FloatArray

# Detection reads the last rows of a sample of the series.
_MAX_SERIES_COUNT, _MAX_ROW_COUNT = 24, 4096
_CANDIDATE_COUNT = 4
# The fraction of the sampled series in which a period must be significant.
_MIN_SUPPORT = 0.2
# In units of log-likelihood. It allows for trying many periods.
_MIN_EVIDENCE = 8.0


def select_periods(
    series: Tensor, calendar_periods: Sequence[int], max_period: int = MAX_PERIOD
) -> tuple[int, ...]:
    """Keep the calendar's periods that the series are long enough for, and detect others.

    Args:
        series: [series, rows], with NaN where missing.
        calendar_periods: In ascending order.
        max_period: The longest period to return.

    Returns:
        At most two periods, in ascending order.
    """
    lengths = series.shape[1] - (~series.isnan()).byte().argmax(1)
    length = int(lengths.sort().values[3 * len(lengths) // 4])
    # The shortest period can be repeated after one cycle. A further one must be estimated.
    periods = [
        period
        for index, period in enumerate(calendar_periods)
        if period <= max_period and length >= (2 * period if index else period + 2)
    ]
    indices = torch.linspace(0, len(series) - 1, min(len(series), _MAX_SERIES_COUNT)).long()
    rows = series[indices, -_MAX_ROW_COUNT:].double().cpu().numpy()
    samples = [sample for row in rows if (sample := _remove_trend(row)) is not None]
    unsupported = [period for period in periods if not _is_supported(samples, period)]
    for period in periods:
        samples = [_remove_profile(sample, period) for sample in samples]
    while len(periods) - len(unsupported) < MAX_PERIOD_COUNT:
        # Few cycles can show the only season. To replace or join another takes more.
        min_cycle_count = 10 if len(periods) > len(unsupported) else 4 if periods else 1.5
        limit = int(length / min_cycle_count)
        detected = _detect_period(samples, min(limit, max_period, MAX_PERIOD))
        if detected is None or any(abs(detected - period) <= period // 8 for period in periods):
            break
        periods, unsupported = [*(p for p in periods if p not in unsupported), detected], []
        samples = [_remove_profile(sample, detected) for sample in samples]
    return tuple(sorted(periods))


def _remove_trend(row: FloatArray) -> FloatArray | None:
    """The row from its first value, without its linear trend or extreme values; None if flat."""
    times = np.flatnonzero(~np.isnan(row))
    if len(times) < 8:
        return None
    values = row[times]
    low, high = np.quantile(values, [0.05, 0.95], method="nearest")
    if low == high:
        low, high = values.min(), values.max()
    if not 0 < high / 2 - low / 2 < math.inf:
        return None
    values = ((values / 2 - low / 2) / (high / 2 - low / 2)).clip(-3, 4)
    centered = times - times.mean()
    values = values - values.mean() - centered * (centered @ values) / (centered @ centered)
    sample = np.full(len(row) - times[0], np.nan)
    sample[times - times[0]] = values
    return sample


def _remove_profile(sample: FloatArray, period: int) -> FloatArray:
    phases, observed_mask = np.arange(len(sample)) % period, ~np.isnan(sample)
    totals = np.bincount(phases, np.where(observed_mask, sample, 0))
    profile: FloatArray = totals / np.bincount(phases, observed_mask).clip(min=1)
    return sample - profile[phases]


def _detect_period(samples: list[FloatArray], max_period: int) -> int | None:
    """The peak of the autocorrelation with the most evidence, if enough series support it."""
    limit = min(max_period, 2 * max(map(len, samples), default=0) // 3)
    if limit < 2:
        return None
    candidates: set[int] = set()
    for transformed in (samples, [np.diff(sample) for sample in samples]):
        curve = np.mean([_compute_autocorrelation(row, limit + 2) for row in transformed], axis=0)
        peaks = 2 + np.flatnonzero((curve[2:-1] > curve[1:-2]) & (curve[2:-1] >= curve[3:]))
        heights = curve[peaks] - np.minimum.accumulate(curve)[peaks]
        candidates.update(peaks[np.argsort(-heights)[:_CANDIDATE_COUNT]].tolist())
    # Noise moves the peak of a smooth season, and can make a multiple of the period the highest.
    candidates |= {p // k for p in candidates for k in (2, 3) if p % k == 0 and p >= 2 * k}
    scores = {period: _compute_evidence(samples, period).clip(min=0).sum() for period in candidates}
    if not scores or max(scores.values()) == 0:
        return None
    best = max(sorted(scores), key=scores.__getitem__)
    nearby = range(max(2, best - min(best // 12, 4)), min(limit, best + min(best // 12, 4)) + 1)
    best = max(nearby, key=lambda period: _compute_evidence(samples, period).clip(min=0).sum())
    return best if _is_supported(samples, best) else None


def _is_supported(samples: list[FloatArray], period: int) -> bool:
    return bool(samples) and np.mean(_compute_evidence(samples, period) > 0).item() >= _MIN_SUPPORT


def _compute_autocorrelation(sample: FloatArray, lag_count: int) -> FloatArray:
    centered = np.nan_to_num(sample)
    size = 1 << (len(sample) + lag_count).bit_length()
    sums = np.fft.irfft(np.abs(np.fft.rfft(centered, size)) ** 2, size)[:lag_count]
    return sums / float(sums[0] + 1e-12)


def _compute_evidence(samples: list[FloatArray], period: int) -> FloatArray:
    """Per sample, the penalised log-likelihood that a seasonal profile adds to an AR(1) model."""
    evidence = np.full(len(samples), -math.inf)
    for index, sample in enumerate(samples):
        count = int(np.count_nonzero(~np.isnan(sample)))
        if count - period >= max(6, period // 2):
            variance = _compute_innovation_variance(sample)
            adjusted = _compute_innovation_variance(_remove_profile(sample, period))
            # The gain on the rows after the first cycle, against an unbiased variance.
            gain = (count - period) / 2 * math.log(variance / adjusted * (count - period) / count)
            evidence[index] = gain - _MIN_EVIDENCE - 1.5 * math.sqrt(period)
    return evidence


def _compute_innovation_variance(sample: FloatArray) -> float:
    pair_mask = ~np.isnan(sample[1:] + sample[:-1])
    current, previous = sample[1:][pair_mask], sample[:-1][pair_mask]
    coefficient = max(float(current @ previous / (previous @ previous + 1e-30)), 0.0)
    innovations = current - coefficient * previous
    # The floor keeps rounding error from counting as a pattern.
    return float(innovations @ innovations / max(len(innovations), 1) + 1e-8)
