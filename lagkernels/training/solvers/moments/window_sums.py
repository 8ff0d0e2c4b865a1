"""Sums of products over sliding windows, in O(T log T + L²) for T rows and lookback L.

Shifting both lags of a Gram entry back by one step adds the window before each run of consecutive
windows, and removes the run's last window. So one FFT correlation gives the first row and column
of the Gram matrix, and cumulative sums along its diagonals give the other entries.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

FeatureFunction = Callable[[Tensor, int], list[Tensor]]
"""Maps x [channels, lookback + windows - 1] and the lookback to features [channels, windows]."""

# Sized for a CPU cache. A GPU uses larger chunks, to amortise its kernel launches.
_CHUNK_VALUES = 1 << 17
_CHUNK_BOUNDARIES = 1024


class Moments(NamedTuple):
    """Window sums of products of x (L lags, most recent first), y (S steps) and e (E features).

    `xx` is [L, L], `xy` [L, S], `xe` [L, E], `ee` [E, E] and `ey` [E, S].
    """

    window_count: Tensor
    """The number of windows."""
    xx: Tensor
    xy: Tensor
    xe: Tensor
    ee: Tensor
    ey: Tensor
    yy: Tensor
    """[S], the diagonal of YᵀY."""

    def select_steps(self, steps: list[int]) -> "Moments":
        """Return the moments with only the targets at the indices `steps`."""
        return self._replace(xy=self.xy[:, steps], ey=self.ey[:, steps], yy=self.yy[steps])


def compute_window_moments(
    series: Tensor,
    weights: Tensor,
    lookback: int,
    horizon: int,
    compute_features: FeatureFunction,
    steps: Tensor | None = None,
) -> Moments:
    """Return the weighted moments, summed over all windows of all series.

    Args:
        series: [channels, rows]. History before row 0 repeats that row.
        weights: [channels, rows], the weight of the window whose history ends at each row. It must
            be 0 in the last `horizon` rows.
        lookback: The number of lags.
        horizon: The number of target steps.
        compute_features: Computes each window's extra features.
        steps: The indices of the target steps to return. None returns all.
    """
    window_length = lookback + horizon
    # Columns run from the last target back to the oldest lag. Until the cumulative sum, each entry
    # holds the difference from its predecessor on the diagonal.
    gram = series.new_zeros(lookback, window_length)
    target_squares = series.new_zeros(horizon)
    correlations, ee = series.new_zeros(()), series.new_zeros(())
    chunk_factor = 1 if series.is_cpu else 128
    chunk_size = max(1, chunk_factor * _CHUNK_VALUES // series.shape[1])
    for chunk in zip(series.split(chunk_size), weights.split(chunk_size), strict=True):
        x, window_weights = _crop_to_weighted_windows(*chunk, lookback, horizon)
        features = torch.stack(compute_features(x[:, :-horizon], lookback))
        # The most recent lag and the last target give the Gram matrix's first row and column.
        first_lag = x[None, :, lookback - 1 : -horizon]
        last_target = x[None, :, -window_weights.shape[1] :]
        weighted = torch.cat((first_lag, last_target, features)).mul_(window_weights)
        correlations = correlations + _cross_correlate(weighted, x, window_length)
        ee = ee + weighted[2:].flatten(1) @ features.flatten(1).mT
        squares = x[:, lookback:].square()
        target_squares += _cross_correlate(window_weights[None], squares, horizon)[0]

    padded = F.pad(weights[:, : series.shape[1] - horizon], (1, 1))
    offsets = torch.arange(horizon - 1, -lookback, -1, device=series.device)
    for boundaries in padded.diff().nonzero().split(_CHUNK_BOUNDARIES * min(chunk_factor, 8)):
        channel, row = boundaries.unbind(1)
        values = series[channel[:, None], (row[:, None] + offsets).clamp_(min=0)]
        change = padded[channel, row + 1].to(series.dtype) - padded[channel, row].to(series.dtype)
        gram[1:, 1:].addmm_(values[:, horizon:].mT * change, values)
    gram[0], gram[:, 0] = correlations[0], correlations[1, horizon:]
    gram = (_sum_diagonals_by_row if gram.is_cpu else _sum_diagonals_by_scan)(gram)
    steps = torch.arange(horizon) if steps is None else steps
    target_columns = horizon - 1 - steps.to(series.device)
    return Moments(
        window_count=weights.count_nonzero().to(series.dtype),
        xx=gram[:, horizon:],
        xy=gram[:, target_columns],
        xe=correlations[2:, horizon:].mT,
        ee=ee,
        ey=correlations[2:, target_columns],
        yy=target_squares[target_columns],
    )


def _sum_diagonals_by_row(matrix: Tensor) -> Tensor:
    """Cumulative sums along the diagonals, in place. Faster on a CPU than a strided scan."""
    for row, previous_row in zip(matrix[1:, 1:], matrix[:-1, :-1], strict=True):
        row.add_(previous_row)
    return matrix


def _sum_diagonals_by_scan(matrix: Tensor) -> Tensor:
    """`_sum_diagonals_by_row` in four launches: skewing the rows turns diagonals into columns."""
    height, width = matrix.shape
    skewed = matrix.new_zeros(height, width + height)
    view = skewed.as_strided((height, width), (width + height - 1, 1), height - 1)
    view.copy_(matrix)
    skewed.cumsum_(0)
    return matrix.copy_(view)


def _crop_to_weighted_windows(
    x: Tensor, weights: Tensor, lookback: int, horizon: int
) -> tuple[Tensor, Tensor]:
    """Crop x and `weights` to the range from the first to the last window of nonzero weight."""
    origins = weights.any(0).nonzero()
    first, last = origins[[0, -1], 0].tolist() if len(origins) else (0, 0)
    rows = torch.arange(first + 1 - lookback, last + 1 + horizon, device=x.device)
    rows = rows.clamp_(0, x.shape[1] - 1).expand(len(x), -1)
    return x.gather(1, rows), weights[:, first : last + 1].to(x.dtype)


def _cross_correlate(a: Tensor, x: Tensor, lag_count: int) -> Tensor:
    """result[i, lag_count - 1 - j] = Σ a[i, c, t] · x[c, t + j], over c and t."""
    alignment = 1 << max(x.shape[1].bit_length() - 3, 0)
    fft_size = -(-x.shape[1] // alignment) * alignment  # a power of two times 4 to 8
    spectra = torch.fft.rfft(a, fft_size).mul_(torch.fft.rfft(x, fft_size).conj_physical_()).sum(1)
    result: Tensor = torch.fft.irfft(spectra.conj(), fft_size)
    return result[:, :lag_count].flip(1)
