"""Selection of the usable windows of series with missing values."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lagkernels.data import fill_forward

_MIN_GAP_LIMIT = 8


class Segments:
    """Forward-filled series, split at their long gaps.

    Args:
        series: [rows, channels], with NaN for missing values.

    Attributes:
        filled: The forward-filled series [channels, rows], in float64.
        observed_mask: [channels, rows], False for missing values.
        row_indices: The row indices [rows].
        start_rows: [channels], the row of each series' first observed value.
        spans: [channels], the row count from each series' first observed value to its last.
    """

    def __init__(self, series: Tensor) -> None:
        self.row_count = row_count = len(series)
        self.filled = fill_forward(series).mT.double().contiguous()
        self.observed_mask = mask = series.mT.isnan().logical_not_().contiguous()
        self.row_indices = torch.arange(row_count, dtype=torch.int32, device=series.device)
        previous_observed = self.row_indices.where(mask, -row_count).cummax(1).values
        next_observed = self.row_indices.where(mask, 2 * row_count).flip(1).cummin(1).values.flip(1)
        self.start_rows = next_observed[:, 0].clone()
        self.spans = (previous_observed[:, -1] + 1 - self.start_rows).clamp_(min=0)
        # The length of the gap that contains each row; at least `row_count` outside the span.
        self._gap_lengths = next_observed.sub_(previous_observed).sub_(1)

    def compute_median_span(self) -> int:
        """Return the median of `spans`, weighted by each series' count of observed values."""
        spans, order = self.spans.sort()
        cumulative_counts = self.observed_mask.sum(1)[order].cumsum(0)
        return int(spans[2 * cumulative_counts >= cumulative_counts[-1]][0])

    def compute_origin_mask(self, lookback: int, horizon: int) -> Tensor:
        """Return a mask [channels, rows] of the last history rows of windows with no long gap.

        A gap is long if it exceeds max(8, (lookback + horizon) // 16) rows. That limit doubles
        while it excludes more than half of the windows.
        """
        window_length = lookback + horizon
        if window_length > self.row_count:
            return torch.zeros_like(self.observed_mask)
        window_counts = (self.observed_mask.sum(1) - window_length + 1).clamp(min=0)
        min_window_count = max(1, int(window_counts.sum()) // 2)
        gap_limit = max(_MIN_GAP_LIMIT, window_length // 16)
        while True:
            long_gap_mask = self._gap_lengths > min(gap_limit, self.row_count - 1)
            gap_row_counts = F.pad(long_gap_mask.cumsum(1, dtype=torch.int32), (1, 0))
            usable_mask = gap_row_counts[:, window_length:] == gap_row_counts[:, :-window_length]
            if gap_limit >= self.row_count or usable_mask.count_nonzero() >= min_window_count:
                return F.pad(usable_mask, (lookback - 1, horizon))
            gap_limit *= 2
