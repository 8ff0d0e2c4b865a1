"""Solving for the weights of a SearchCast model whose cells are selected."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from lagkernels.models.searchcast import Cell, SearchCast, Setting
from lagkernels.ops.ridge import solve_any_size
from lagkernels.training import distributed
from lagkernels.training.progress import track_progress
from lagkernels.training.solvers.moments import (
    Moments,
    Segments,
    center_moments,
    compute_frequency_noise,
    compute_window_moments,
)
from lagkernels.training.solvers.moments.normalization import (
    compute_global_features,
    compute_global_scaling,
    create_local_feature_function,
)
from lagkernels.training.solvers.searchcast import seasonality

Key = TypeVar("Key", bound=Hashable)
StepsBySetting = dict[Setting, tuple[int, ...]]


@torch.no_grad()
def fit_cells(model: SearchCast, series: Tensor, progress: bool = False) -> None:
    """Solve the regression of every cell, and overwrite the parameters of `model`.

    Args:
        model: A model whose cells `search_cells` has selected.
        series: Standardised series [rows, channels], with NaN for missing values. In a process
            group, the ranks divide the channels.
        progress: Whether to report progress on standard error.

    Raises:
        ValueError: No series has a complete window.
    """
    series_groups = _group_cells(model.search_result.cells, lambda cell: cell.series[0])
    fitter = _CellFitter(model, Segments(series), shard_channels=len(series_groups) == 1)
    for parameter in model.parameters():
        parameter.zero_()
    jobs = [*series_groups.values()]
    jobs = jobs if fitter.shard_channels else distributed.shard_items(jobs)
    for cells in track_progress(jobs, len(jobs), "final fits") if progress else jobs:
        for group in _group_cells(cells, lambda cell: cell.setting.moment_key).values():
            fitter.fit_group(group)
    if not fitter.shard_channels:
        for parameter in model.parameters():
            distributed.all_reduce_sum(parameter.data)


class _CellFitter:
    def __init__(self, model: SearchCast, segments: Segments, shard_channels: bool) -> None:
        self.model, self.segments, self.shard_channels = model, segments, shard_channels
        self._origin_masks: dict[int, Tensor] = {}
        self._pooled_solutions: dict[Hashable, dict[Setting, Tensor]] = {}

    def fit_group(self, cells: list[Cell]) -> None:
        """Fit cells with equal series and moment key, on the windows of their longest lookback."""
        channels, lookback = cells[0].series, max(cell.setting.lookback for cell in cells)
        if cells[0].setting.scope == seasonality.SEASONAL_SCOPE:
            return self._store_seasonal_weights(channels, lookback)
        steps = {
            setting: tuple(i for cell in group for i in range(cell.first_step - 1, cell.last_step))
            for setting, group in _group_cells(cells, lambda cell: cell.setting).items()
        }
        if lookback not in self._origin_masks:
            self._origin_masks[lookback] = self.segments.compute_origin_mask(
                lookback, self.model.horizon
            )
        if 2 * self._origin_masks[lookback][channels].count_nonzero() >= lookback:
            solutions = self._solve_settings(channels, lookback, steps)
        else:  # With under lookback / 2 windows, use the regression pooled over all series.
            if (key := tuple(steps.items())) not in self._pooled_solutions:
                all_channels = range(self.model.channels)
                self._pooled_solutions[key] = self._solve_settings(all_channels, lookback, steps)
            solutions = self._pooled_solutions[key]
        for setting, solution in solutions.items():
            self._store_weights(channels, torch.tensor(steps[setting]), setting, solution)

    def _store_seasonal_weights(self, channels: list[int], period: int) -> None:
        model, steps = self.model, torch.arange(self.model.horizon)
        lags, drift = seasonality.compute_lags_and_drift(self.segments, channels, period, steps)
        matrix_indices = torch.tensor(channels)[:, None] if len(model.weight) > 1 else 0
        model.weight[matrix_indices, steps, -lags] = 1
        model.by_statistic[matrix_indices, steps, 0] = 1
        model.bias[channels] = drift.to(model.bias)

    def _solve_settings(
        self, channels: Sequence[int], lookback: int, steps: StepsBySetting
    ) -> dict[Setting, Tensor]:
        _, scope, method = next(iter(steps)).moment_key
        tails, horizon = sorted({setting.tail for setting in steps}), self.model.horizon
        local_channels = list(
            distributed.shard_items(channels) if self.shard_channels else channels
        )
        # A rank with no channel joins the all-reduce with channel 0 at weight 0.
        indices = local_channels or [0]
        x = self.segments.filled[indices]
        weights = self._origin_masks[lookback][indices] * bool(local_channels)
        compute_features = create_local_feature_function(method, tails)
        if scope == "global":
            center, scale = compute_global_scaling(x, self.segments.observed_mask[indices], method)
            x, compute_features = (x - center) / scale, compute_global_features
        moments = compute_window_moments(x, weights, lookback, horizon, compute_features)
        if self.shard_channels:
            moments = Moments(*(distributed.all_reduce_sum(sums.contiguous()) for sums in moments))
        if not moments.window_count:
            raise ValueError(
                f"no series has the {lookback + horizon} rows of a window "
                f"(lookback {lookback}, horizon {horizon})"
            )
        return {
            setting: _solve_regression(
                moments.select_steps(list(step_indices)), setting, 2 * tails.index(setting.tail)
            )
            for setting, step_indices in steps.items()
        }

    def _store_weights(
        self, channels: list[int], steps: Tensor, setting: Setting, solution: Tensor
    ) -> None:
        """Convert a result of `_solve_regression` to the model's parameters."""
        model, lag_weights, scale_weight = self.model, solution[:, :-1], solution[:, -1]
        weight = torch.nn.functional.pad(
            lag_weights.flip(1), (model.lookback - setting.lookback, 0)
        )
        by_statistic = solution.new_zeros(len(steps), model.by_statistic.shape[-1])
        center_weight = 1 - lag_weights.sum(1)
        channel_indices = torch.tensor(channels)[:, None]
        if setting.scope == "global":
            by_statistic[:, 0] = lag_weights.sum(1)
            x, mask = self.segments.filled[channels], self.segments.observed_mask[channels]
            center, scale = compute_global_scaling(x, mask, setting.method)
            bias = center * center_weight + scale * scale_weight
            model.bias[channel_indices, steps] = bias.to(model.bias)
        else:
            by_statistic[:, 0] = 1
            scale_index = 1 + len(model.median_tails) + model.scale_tails.index(setting.tail)
            by_statistic[:, scale_index] = scale_weight
            if setting.method == "robust":
                by_statistic[:, 1 + model.median_tails.index(setting.tail)] = center_weight
            else:
                weight[:, -setting.tail :] += center_weight[:, None] / setting.tail
        matrix_indices = channel_indices if len(model.weight) > 1 else 0
        model.weight[matrix_indices, steps] = weight.to(model.weight)
        model.by_statistic[matrix_indices, steps] = by_statistic.to(model.weight)


def _solve_regression(moments: Moments, setting: Setting, center_index: int) -> Tensor:
    """Return weights [steps, lookback + 1]: lags, most recent first, then scale or intercept."""
    xx, xy, _ = center_moments(moments, setting.lookback, center_index)
    if setting.noise == "time":
        xx.diagonal()[:-1] += moments.window_count * setting.sigma**2
    elif setting.noise == "frequency":
        xx[:-1, :-1].add_(compute_frequency_noise(xx[:-1, :-1]), alpha=setting.sigma**2)
    alphas = setting.penalty * moments.window_count[None]
    if setting.scope == "local":
        return solve_any_size(xx, xy, alphas)[0].mT
    # The intercept is unpenalised, so it is eliminated before the solve.
    x_mean, y_mean = xx[:-1, -1] / moments.window_count, xy[-1] / moments.window_count
    gram, rhs = xx[:-1, :-1] - x_mean.outer(xx[-1, :-1]), xy[:-1] - x_mean.outer(xy[-1])
    lag_weights = solve_any_size(gram, rhs, alphas)[0]
    return torch.cat((lag_weights, (y_mean - x_mean @ lag_weights)[None])).mT


def _group_cells(cells: Iterable[Cell], get_key: Callable[[Cell], Key]) -> dict[Key, list[Cell]]:
    groups = defaultdict(list)
    for cell in cells:
        groups[get_key(cell)].append(cell)
    return groups
