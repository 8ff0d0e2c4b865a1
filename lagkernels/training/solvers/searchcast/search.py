"""The top level of the search: series groups, and pooled against per-series regressions."""

import math
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from lagkernels.data.splits import ShortSeriesError
from lagkernels.models.searchcast import Cell, SearchCast, SearchResult, SearchSpace
from lagkernels.training import distributed
from lagkernels.training.progress import report_progress, track_progress
from lagkernels.training.solvers.moments import Segments
from lagkernels.training.solvers.searchcast import candidates, seasonality
from lagkernels.training.solvers.searchcast.folds import Folds
from lagkernels.training.solvers.searchcast.trial import Trial

MIN_ROW_COUNT = 8
# Per-series regressions and seasonal periods are scored on at most this many series of a group.
_MAX_SAMPLED_SERIES = 32
# Per-series regressions keep channels · lookback² and channels · lookback · horizon within these.
_MAX_GRAM_ELEMENTS, _MAX_WEIGHT_ELEMENTS = 1 << 26, 1 << 26
# They must beat the pooled MSE by this fraction, since pooling gains more from longer lookbacks.
_MIN_PER_SERIES_GAIN = 0.02


def search_cells(
    model: SearchCast, series: Tensor, train_rows: int, progress: bool = False
) -> None:
    """Select the cells of `model` by cross-validation. Its weights are 0 until `fit_cells`.

    Args:
        model: Gives the search space, the horizon and the maximum lookback. Modified in place.
        series: Standardised series [rows, channels], with NaN for missing values.
        train_rows: The number of rows that `fit_cells` will get, which limits the lookback.
        progress: Whether to report progress on standard error.

    Raises:
        ValueError: The series are too short, or a lookback or tail exceeds the maximum lookback.
        FloatingPointError: Every candidate's validation error overflows.
    """
    model.set_search_result(
        _run_search(model.search_space, series, train_rows, model.lookback, model.horizon, progress)
    )


def _run_search(
    space: SearchSpace, series: Tensor, train_rows: int, lookback: int, horizon: int, progress: bool
) -> SearchResult:
    final_span = Segments(series[:train_rows]).compute_median_span()
    if final_span < (min_row_count := max(horizon + 1, MIN_ROW_COUNT)):
        raise ShortSeriesError(
            f"the series are too short: searchcast needs {min_row_count} training rows for "
            f"horizon {horizon}, and they have {final_span}"
        )
    folds = Folds(Segments(series), space, horizon, final_span)
    max_lookback = min(folds.max_lookback, lookback)
    _validate_lookbacks(space, lookback, max_lookback)

    channels = list(range(series.shape[1]))
    group_size = space.series_group or len(channels)
    groups = [channels[start : start + group_size] for start in channels[::group_size]]
    # The ranks divide the channels of a single group, or else the groups.
    shard_channels = len(groups) == 1
    search = _GroupSearch(
        space=space,
        folds=folds,
        horizon=horizon,
        channel_count=len(channels),
        max_lookback=max_lookback,
        max_period=min(lookback, final_span - 1),
        shard_channels=shard_channels,
        progress=progress and shard_channels,
    )

    search_all = cache(
        lambda: replace(search, space=replace(space, pooled=True)).search_group(channels)
    )

    def search_group(group: list[int]) -> SearchResult:
        if 2 * int(folds.segments.spans[group].max()) >= final_span:
            return search.search_group(group)
        # So short a group has few windows in the folds or none, and takes the settings of all.
        cells, mse_by_lookback = search_all()
        return SearchResult([cell._replace(series=group) for cell in cells], mse_by_lookback)

    if shard_channels:
        results = [search.search_group(channels)]
    else:
        shard = distributed.shard_items(groups)
        jobs = track_progress(shard, len(shard), "groups of series") if progress else shard
        results = distributed.gather_results([search_group(group) for group in jobs])
    tables, group_sizes = [result.mse_by_lookback for result in results], [*map(len, groups)]
    mse_by_lookback = {
        key: np.average([table[key] for table in tables], 0, group_sizes).tolist()
        for key in tables[0]
        if all(key in table for table in tables)
    }
    return SearchResult([cell for result in results for cell in result.cells], mse_by_lookback)


def _validate_lookbacks(space: SearchSpace, lookback: int, max_lookback: int) -> None:
    if space.lookbacks and space.min_lookback > space.lookbacks[-1]:
        raise ValueError(
            f"tail is {space.min_lookback}; expected at most the lookback, {space.lookbacks[-1]}"
        )
    for name, value in ("lookbacks", max(space.lookbacks or [1])), ("tail", space.min_lookback):
        if value > max_lookback:
            is_option_limit = max_lookback == lookback
            cause = "lookback is" if is_option_limit else "the series are too short for more than"
            raise ValueError(f"{name} has {value}, but {cause} {max_lookback}")


def _sample_channels(group: list[int]) -> list[int]:
    count = min(len(group), _MAX_SAMPLED_SERIES)
    return [group[i * len(group) // count] for i in range(count)]


@dataclass(frozen=True, kw_only=True)
class _GroupSearch:
    space: SearchSpace
    folds: Folds
    horizon: int
    channel_count: int
    max_lookback: int
    max_period: int
    shard_channels: bool
    progress: bool

    def search_group(self, group: list[int]) -> SearchResult:
        """Search the settings of the series at the channel indices `group`."""
        allows_per_series = self.space.pooled is not True and len(group) > 1
        trial = self._select_pooling(group) if allows_per_series else None
        if trial is None or (trial.pooled and trial.channels != group):
            trial = self._create_trial(group, pooled=True)
        if trial.pooled:
            for lookbacks in candidates.group_lookbacks(self.space, self.max_lookback):
                if all(setting.window_lookback < lookbacks[-1] for setting in trial.settings):
                    self._score_lookbacks(trial, lookbacks, warm_start=trial)
        candidates.score_noise(trial, self.space)
        cells = self._build_seasonal_cells(trial, group) or self._build_cells(trial, group)
        return SearchResult(cells, self._collect_mse_by_lookback(trial))

    def _select_pooling(self, group: list[int]) -> Trial:
        """Return the per-series trial, or the pooled trial as soon as that one wins."""
        space, sample = self.space, _sample_channels(group)
        per_series = self._create_trial(sample, pooled=False)
        pooled = self._create_trial(sample, pooled=True) if space.pooled is None else None
        lookback_limit = min(
            math.isqrt(_MAX_GRAM_ELEMENTS // self.channel_count),
            _MAX_WEIGHT_ELEMENTS // self.channel_count // self.horizon,
        )
        for lookbacks in candidates.group_lookbacks(space, self.max_lookback):
            if pooled:
                self._score_lookbacks(pooled, lookbacks, warm_start=pooled)
            allowed = [value for value in lookbacks if value <= lookback_limit or space.lookbacks]
            if allowed or not per_series.settings:
                warm_start = per_series if per_series.settings else pooled or per_series
                self._score_lookbacks(per_series, allowed or lookbacks[:1], warm_start)
            min_gain = _MIN_PER_SERIES_GAIN * (lookbacks[-1] <= candidates.MAX_MEDIUM_LOOKBACK)
            if pooled and not per_series.min_mse < (1 - min_gain) * pooled.min_mse:
                return pooled
        return per_series

    def _create_trial(self, channels: list[int], pooled: bool) -> Trial:
        return Trial(
            self.folds,
            channels,
            pooled=pooled,
            shard_channels=self.shard_channels,
            progress=self.progress,
        )

    def _score_lookbacks(self, trial: Trial, lookbacks: list[int], warm_start: Trial) -> None:
        was_scored = candidates.score_lookback_group(trial, self.space, lookbacks, warm_start)
        if was_scored and self.progress:
            pooling = "one model for" if trial.pooled else "a model for each of"
            report_progress(
                f"lookbacks to {lookbacks[-1]}, {pooling} {len(trial.channels)} series  "
                f"validation MSE {trial.min_mse:.4g}"
            )

    def _build_seasonal_cells(self, trial: Trial, group: list[int]) -> list[Cell]:
        if self.space.lookbacks or self.space.penalties or not math.isfinite(trial.min_mse):
            return []
        selection = seasonality.select_seasonal_period(
            self.folds, _sample_channels(group), self.max_period, baseline_mse=trial.min_mse
        )
        return [Cell(group, 1, self.horizon, *selection)] if selection else []

    def _build_cells(self, trial: Trial, group: list[int]) -> list[Cell]:
        """Unscored step groups take the setting of the last scored one."""
        errors, settings = trial.select_best()
        if not errors.isfinite().all():
            raise FloatingPointError(
                "every validation error overflows; look for extreme values in the series"
            )
        size = self.space.step_group
        return [
            Cell(
                series, i * size + 1, min((i + 1) * size, self.horizon), settings[: i + 1][-1], mse
            )
            for series in ([group] if trial.pooled else [[channel] for channel in group])
            for i, mse in enumerate(self._pad_step_groups(errors))
        ]

    def _collect_mse_by_lookback(self, trial: Trial) -> dict[int, list[float]]:
        mse_by_lookback = {}
        for lookback in sorted({setting.lookback for setting in trial.settings}):
            errors, _ = trial.select_best(
                [setting.lookback == lookback for setting in trial.settings]
            )
            if torch.isfinite(errors).all():
                mse_by_lookback[lookback] = self._pad_step_groups(errors)
        return mse_by_lookback

    def _pad_step_groups(self, errors: Tensor) -> list[float]:
        """Append NaN for each step group beyond the scored horizon."""
        group_count = -(-self.horizon // self.space.step_group)
        return errors.tolist() + [math.nan] * (group_count - len(errors))
