"""Expanding-window cross-validation, and the limits that its row counts put on the search."""

from typing import NamedTuple

import torch
from torch import Tensor

from lagkernels.models.searchcast import SearchSpace
from lagkernels.training.solvers.moments import Segments

_SCORED_STEP_COUNT = 96
# A fit needs the rows of its lookback, and half a window for each lag.
_MIN_ROWS_PER_LAG = 1.5


class FoldMasks(NamedTuple):
    """The masks [channels, rows] of one fold."""

    train_origins: Tensor
    validation_origins: Tensor
    train_rows: Tensor


class Folds:
    """Expanding folds. With three, each series trains on its first 25%, 50% and 75% of rows.

    Short series train on more. Each fold validates on the origins up to the next fold's boundary,
    which are the same for every lookback.

    Args:
        segments: All series of the search.
        space: Gives the fold count, the step groups and any fixed lookbacks.
        horizon: The model's horizon.
        final_span: The median span of the series in the final fit.

    Attributes:
        horizon: The scored horizon, which is at most an eighth of the median span.
        max_lookback: The longest lookback with enough windows in the first fold and the final fit.
        steps: The indices of the scored steps.
        step_group_weights: [scored steps, step groups], a matrix that averages over each group.
    """

    def __init__(
        self, segments: Segments, space: SearchSpace, horizon: int, final_span: int
    ) -> None:
        self.segments, self.fold_count = segments, space.fold_count
        span = segments.compute_median_span()
        self.horizon = min(horizon, max(1, span // 8))
        if space.lookbacks is None:
            history_rows, max_fraction = 720.0, 0.6
        else:
            history_rows, max_fraction = _MIN_ROWS_PER_LAG * space.lookbacks[-1], 0.8
        first_fold_rows = max(
            span // (space.fold_count + 1),
            min(self.horizon + history_rows, int(max_fraction * span)),
        )
        usable_rows = min(first_fold_rows - self.horizon, final_span - horizon) + 1
        self.max_lookback = int(usable_rows / _MIN_ROWS_PER_LAG)

        start = segments.spans.double() * first_fold_rows / span
        stop = (segments.spans - self.horizon + 1).maximum(start)
        fractions = torch.linspace(
            0, 1, self.fold_count + 1, dtype=start.dtype, device=start.device
        )
        boundaries = segments.start_rows + start + fractions[:, None] * (stop - start)
        self._boundaries = boundaries.round().int()[..., None]
        self._validation_mask = segments.compute_origin_mask(1, self.horizon)
        self._origin_masks: dict[int, Tensor] = {}

        # The error changes slowly with the step, so each group is scored on a subsample.
        groups = torch.arange(self.horizon).split(space.step_group)
        stride = -(-self.horizon // _SCORED_STEP_COUNT)
        samples = [group[min(stride, len(group)) // 2 :: stride] for group in groups]
        self.steps = torch.cat(samples)
        self.step_group_weights = torch.block_diag(
            *(start.new_ones(len(sample), 1) / len(sample) for sample in samples)
        )

    def compute_masks(self, fold_index: int, lookback: int, channels: list[int]) -> FoldMasks:
        """Return one fold's masks for the series at `channels`, for windows of `lookback` lags."""
        if lookback not in self._origin_masks:
            self._origin_masks[lookback] = self.segments.compute_origin_mask(lookback, self.horizon)
        start, stop = self._boundaries[fold_index : fold_index + 2, channels]
        rows = self.segments.row_indices
        return FoldMasks(
            self._origin_masks[lookback][channels] & (rows < start - self.horizon),
            self._validation_mask[channels] & (rows >= start - 1) & (rows < stop - 1),
            self.segments.observed_mask[channels] & (rows < start),
        )

    def count_validation_windows(self, channels: list[int]) -> int:
        """Return the number of validation windows of the series at `channels`, over all folds."""
        start = self._boundaries[0, channels]
        mask = self._validation_mask[channels] & (self.segments.row_indices >= start - 1)
        return int(mask.count_nonzero())
