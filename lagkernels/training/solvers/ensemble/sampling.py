"""Samples of forecast origins, whose size is bounded however many series and rows there are."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor


class Origins(NamedTuple):
    """Forecast origins, ordered by series. Both fields are int64 [origins]."""

    series_indices: Tensor
    offsets: Tensor
    """The number of rows from the first target to the end of the series, at least 1."""

    def select_subset(self, selection: Tensor) -> Self:
        """Return the origins that a mask or a tensor of indices selects."""
        return type(self)(self.series_indices[selection], self.offsets[selection])


def sample_origins(
    offset_counts: Tensor, budget: int, generator: torch.Generator, *, recency: float = 1.0
) -> Origins:
    """Sample about `budget` distinct origins, equally many from each series that has enough.

    Args:
        offset_counts: [series], on the CPU. A series has the offsets from 1 to its count.
        budget: The number of origins to aim for.
        generator: A CPU generator.
        recency: 1 spreads a series' origins evenly, and a larger power favours recent ones.
    """
    counts = offset_counts.clamp(min=0).double()
    ordered = counts.sort().values
    # The quota at which the series with fewer origins give all theirs, and the total is `budget`.
    remaining = (budget - ordered.cumsum(0) + ordered) / torch.arange(len(counts), 0, -1)
    quotas = counts.clamp(max=float(remaining.max()))
    quotas = (quotas + torch.rand(len(counts), generator=generator)).floor().minimum(counts).long()

    series_indices = torch.repeat_interleave(quotas)
    ranks = torch.arange(len(series_indices)) - (quotas.cumsum(0) - quotas)[series_indices]
    # Random within each stratum, because a fixed stride could alias with a seasonal period.
    positions = (ranks + torch.rand(len(ranks), generator=generator)) / quotas[series_indices]
    skipped_counts = (counts - quotas)[series_indices] * positions**recency
    return Origins(series_indices, 1 + ranks + skipped_counts.round().long())


def gather_rows(series: Tensor, origins: Origins, start: int, stop: int) -> Tensor:
    """Return rows `start` to `stop` of series [series, rows], counted from each origin.

    The result is [origins, stop - start], with NaN for rows outside `series`.
    """
    row_count, device = series.shape[1], series.device
    rows = (row_count - origins.offsets[:, None]).to(device) + torch.arange(
        start, stop, device=device
    )
    outside_mask = (rows < 0) | (rows >= row_count)
    rows = rows.clamp_(0, row_count - 1).add_(
        origins.series_indices[:, None].to(device) * row_count
    )
    return series.take(rows).masked_fill_(outside_mask, math.nan)
