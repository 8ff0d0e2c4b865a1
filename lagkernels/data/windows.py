"""Conversion of a table to a standardized tensor, and sliding windows over that tensor."""

import math
from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lagkernels.data.scaling import Scaler
from lagkernels.data.splits import compute_split_boundaries

_MAX_BATCH_ELEMENTS = 1 << 24


def standardised(
    table: pd.DataFrame,
    fit_row_count: int,
    device: torch.device | str = "cpu",
    *,
    first_test_row: int | None = None,
) -> tuple[Tensor, Scaler]:
    """Standardize each series of a table by the statistics of its leading rows.

    Args:
        table: [rows, channels], with NaN for missing values.
        fit_row_count: The number of leading rows that the scaler is fitted to. A series that
            starts after them uses its rows before `first_test_row`.
        device: The device of the result.
        first_test_row: The first row that the scaler must not read; None allows all rows.

    Returns:
        float32 [rows, channels], with NaN for missing values, and the scaler.

    Raises:
        ValueError: If a series has no value before `first_test_row`, underflows or overflows.
    """
    values = table.to_numpy(np.float64)
    with np.errstate(all="ignore"):
        scaler = Scaler.fit(values[:first_test_row], fit_row_count)
        series = scaler.standardize_values(values).astype(np.float32, order="F")
    has_overflow = (np.isfinite(series) == np.isnan(values)).any(axis=0)
    scope = "" if first_test_row is None else " before the test rows"
    for invalid_mask, cause in (
        (np.isnan(values[:first_test_row]).all(axis=0), f"no values{scope}; remove it"),
        (scaler.deviation == 0, "values too small to standardize"),
        (has_overflow | np.isinf(scaler.deviation), "values too large to standardize"),
    ):
        if invalid_mask.any():
            raise ValueError(f"series {table.columns[int(invalid_mask.argmax())]!r} has {cause}")
    return torch.from_numpy(series).to(device), scaler


def fill_forward(series: Tensor) -> Tensor:
    """Replace each NaN by the last observed value of its channel.

    Args:
        series: [rows, channels]. It is not modified.

    Returns:
        [rows, channels]; `series` itself if it has no NaN. Leading NaNs take the first observed
        value, and a channel with no observed value is 0.
    """
    incomplete_channels = series.isnan().any(0).nonzero().flatten().tolist()
    filled = series.clone() if incomplete_channels else series
    # One channel at a time, because the int64 indices take more memory than the values.
    for channel in incomplete_channels:
        column = filled[:, channel]
        is_observed = ~column.isnan()
        if is_observed.any():
            column.copy_(column[is_observed][(is_observed.cumsum(0) - 1).clamp_(min=0)])
        else:
            column.zero_()
    return filled


class Windows:
    """All sliding windows of `lookback` + `horizon` rows, as views. Only a batch is copied.

    Histories are forward-filled. A target is NaN if it is missing, or if its channel has no
    observed value in the history of that window.

    Args:
        series: [rows, channels], with NaN for missing values.
        lookback: The number of history rows in a window.
        horizon: The number of target rows in a window.
        start: The first row of the first window. Earlier rows only fill missing values.

    Attributes:
        series: [rows - start, channels].
        histories: A view [windows, channels, lookback].
        targets: A view [windows, channels, horizon], not masked for an empty history.
        has_missing_values: Whether `series` contains NaN.
        max_batch_size: The default upper limit of the batch size, which bounds its memory.
        target_counts: [windows], the number of targets that are not NaN.

    Raises:
        ValueError: If `series` is not 2-D, or has too few rows for one window.
    """

    def __init__(self, series: Tensor, lookback: int, horizon: int, start: int = 0) -> None:
        if series.dim() != 2 or len(series) - start < lookback + horizon:
            raise ValueError(
                f"series has shape {list(series[start:].shape)}; expected [rows, channels] with at "
                f"least {lookback + horizon} rows for lookback {lookback} and horizon {horizon}"
            )
        # With time innermost, a window is contiguous per channel and kernels need no transpose.
        series = series if series.stride(0) == 1 else series.mT.contiguous().mT
        self.series, self.lookback, self.horizon = series[start:], lookback, horizon
        self.has_missing_values = bool(self.series.isnan().any())
        filled = fill_forward(series)[start:] if self.has_missing_values else self.series
        self.histories = filled[:-horizon].unfold(0, lookback, 1)
        self.targets = self.series[lookback:].unfold(0, horizon, 1)
        channels = series.shape[1]

        self.max_batch_size = max(1, _MAX_BATCH_ELEMENTS // (channels * (lookback + horizon)))
        self.target_counts = torch.full((1,), horizon * channels, device=series.device).expand(
            len(self)
        )
        if self.has_missing_values:
            # Prefix sums of the observed count, at the start, first target and end of each window.
            sums = (~self.series.isnan()).cumsum(0, dtype=torch.int32)
            sums = torch.cat((torch.zeros_like(sums[:1]), sums))
            at_start, at_target, at_end = (sums[i:][: len(self)] for i in (0, lookback, -len(self)))
            self._empty_history_mask = at_target == at_start
            self.target_counts = (
                (at_end - at_target).masked_fill_(self._empty_history_mask, 0).sum(1)
            )

    def __len__(self) -> int:
        return len(self.histories)

    def gather_batch(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Copy a batch of windows.

        Args:
            indices: [batch], window indices on the device of `series`.

        Returns:
            Histories [batch, lookback, channels] and targets [batch, horizon, channels].
        """
        targets = self.targets.index_select(0, indices)
        if self.has_missing_values:
            mask = self._empty_history_mask.index_select(0, indices)
            targets.masked_fill_(mask[..., None], math.nan)
        return self.histories.index_select(0, indices).mT, targets.mT

    def iterate_batches(
        self, batch_size: int, order: Tensor | None = None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Iterate over batches of windows.

        Args:
            batch_size: The number of windows in each batch but the last.
            order: The window indices to visit; None visits all, oldest first.

        Returns:
            An iterator of histories [batch, lookback, channels] and targets
            [batch, horizon, channels].
        """
        order = torch.arange(len(self)) if order is None else order
        return map(self.gather_batch, order.to(self.series.device).split(batch_size))


def split_windows(
    table: pd.DataFrame, split: str, lookback: int, horizon: int, device: torch.device | str = "cpu"
) -> tuple[Windows, Windows, Windows]:
    """Split a table into windows, standardized by the statistics of the training rows.

    Args:
        table: [rows, channels], with NaN for missing values.
        split: "70/10/20" or "ett", as for `compute_split_boundaries`.
        lookback: The number of history rows in a window.
        horizon: The number of target rows in a window.
        device: The device of the windows.

    Returns:
        The training, validation and test windows, in float32.

    Raises:
        ValueError: If `compute_split_boundaries` or `standardised` rejects the table.
    """
    train, validation, test = compute_split_boundaries(split, table.index, lookback, horizon)
    series, _ = standardised(table.iloc[:test], train, device, first_test_row=validation)
    return (
        Windows(series[:train], lookback, horizon),
        Windows(series[:validation], lookback, horizon, train - lookback),
        Windows(series, lookback, horizon, validation - lookback),
    )
