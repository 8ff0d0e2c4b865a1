"""The table of validation errors of one series group, pooled or per series."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from lagkernels.models.searchcast import Setting
from lagkernels.training import distributed
from lagkernels.training.progress import track_progress
from lagkernels.training.solvers.moments import (
    Moments,
    center_moments,
    compute_frequency_noise,
    compute_window_moments,
)
from lagkernels.training.solvers.moments.normalization import (
    compute_global_features,
    compute_global_scaling,
    create_local_feature_function,
)
from lagkernels.training.solvers.searchcast.folds import Folds
from lagkernels.training.solvers.searchcast.scoring import compute_squared_errors

_MAX_CACHE_BYTES = 1 << 28


class MomentSpec(NamedTuple):
    """The hyperparameters that determine the window moments."""

    window_lookback: int
    scope: str
    method: str
    tails: tuple[int, ...]


class FactorSpec(NamedTuple):
    """The hyperparameters of one Cholesky factor. Noise requires one lookback and one tail."""

    lookbacks: Sequence[int]
    penalty: float
    noise: str = "none"
    sigma: float = 0.0


class Trial:
    """The validation errors of the settings scored so far, for series that share their settings.

    Args:
        folds: The cross-validation folds.
        channels: The indices of the series.
        pooled: Whether the series share one regression. Otherwise each has its own.
        shard_channels: Whether every rank holds this trial and sums a shard of `channels`.
        progress: Whether to report progress on standard error.

    Attributes:
        settings: The scored settings.
        errors: [settings, step groups], the MSE over all folds and series.
    """

    def __init__(
        self,
        folds: Folds,
        channels: list[int],
        *,
        pooled: bool,
        shard_channels: bool,
        progress: bool,
    ) -> None:
        self.folds, self.channels, self.pooled = folds, channels, pooled
        self.settings: list[Setting] = []
        self.errors = folds.step_group_weights[:0]
        self._shard_channels, self._progress = shard_channels, progress
        self._local_channels = distributed.shard_items(channels) if shard_channels else channels
        self._window_count = max(1, folds.count_validation_windows(channels))
        self._cached_spec: MomentSpec | None = None
        self._moment_cache: dict[int, tuple[Moments, Moments]] = {}

    def score_settings(self, spec: MomentSpec, factor_specs: list[FactorSpec]) -> None:
        """Append each combination of `spec` and `factor_specs` whose tail fits in its lookback."""
        if spec != self._cached_spec:
            self._cached_spec, self._moment_cache = spec, {}
        settings = [
            Setting(
                spec.window_lookback, lookback, spec.scope, spec.method, tail, noise, sigma, penalty
            )
            for lookbacks, penalty, noise, sigma in factor_specs
            for lookback, tail in product(lookbacks, spec.tails)
        ]
        errors = self.errors.new_zeros(len(settings), len(self.folds.steps))
        local_channels = self._local_channels
        groups = [local_channels] if self.pooled else [[channel] for channel in local_channels]
        label = f"lookbacks to {spec.window_lookback}"
        jobs = track_progress(groups, len(groups), label) if self._progress else groups
        for index, channels in enumerate(jobs):
            moments = self._moment_cache.get(index) or self._compute_moments(spec, channels)
            if len(groups) == 1 or index * 2 * moments[0].xx.nbytes < _MAX_CACHE_BYTES:
                self._moment_cache[index] = moments
            errors += torch.cat([*_score_factors(*moments, factor_specs, spec.scope == "local")])
        if self._shard_channels:
            # Every rank has the pooled errors; all use rank 0's, so that rounding cannot diverge.
            distributed.all_reduce_sum(
                errors.zero_() if self.pooled and not distributed.is_first() else errors
            )
        errors = errors @ self.folds.step_group_weights / self._window_count
        errors = errors.nan_to_num(torch.inf, torch.inf)
        indices = [i for i, setting in enumerate(settings) if setting.tail <= setting.lookback]
        self.settings += [settings[i] for i in indices]
        self.errors = torch.cat((self.errors, errors[indices]))

    def select_best(self, mask: Sequence[bool] | None = None) -> tuple[Tensor, list[Setting]]:
        """Return each step group's minimum MSE and its setting, among the settings in `mask`."""
        indices = [i for i in range(len(self.settings)) if mask is None or mask[i]]
        min_errors, best_indices = self.errors[indices].min(0)
        return min_errors, [self.settings[indices[i]] for i in best_indices.tolist()]

    @property
    def min_mse(self) -> float:
        """The mean over the step groups of their minimum MSE."""
        return float(self.select_best()[0].mean())

    def clear_cache(self) -> None:
        """Free the cached moments of the last `MomentSpec`."""
        self._moment_cache = {}

    def _compute_moments(self, spec: MomentSpec, channels: list[int]) -> tuple[Moments, Moments]:
        """Return the training and the validation moments, each with a leading fold axis."""
        # A rank with no channel joins the all-reduce with channel 0 at weight 0.
        folds, indices, lookback = self.folds, channels or [0], spec.window_lookback
        series = folds.segments.filled[indices]
        train_moments: list[Moments] = []
        validation_moments: list[Moments] = []
        previous_train = torch.zeros_like(series, dtype=torch.bool)
        for fold_index in range(folds.fold_count):
            train, validation, train_rows = folds.compute_masks(fold_index, lookback, indices)
            x, compute_features = series, create_local_feature_function(spec.method, spec.tails)
            if spec.scope == "global":
                center, scale = compute_global_scaling(series, train_rows, spec.method)
                x, compute_features = (x - center) / scale, compute_global_features
                validation = validation * scale**2  # so that errors are in the units of `series`
            else:  # Moments are additive, so sum only the windows that the previous fold lacks.
                train, previous_train = train & ~previous_train, train
            for moments, weights in (train_moments, train), (validation_moments, validation):
                weights = weights * bool(channels)
                moments.append(
                    compute_window_moments(
                        x, weights, lookback, folds.horizon, compute_features, folds.steps
                    )
                )
            if fold_index and spec.scope == "local":
                for sums, previous_sums in zip(train_moments[-1], train_moments[-2], strict=True):
                    sums += previous_sums
        return self._stack_folds(train_moments), self._stack_folds(validation_moments)

    def _stack_folds(self, fold_moments: list[Moments]) -> Moments:
        """Empties `fold_moments`, to reduce the peak memory."""
        fields = [torch.stack(field) for field in zip(*fold_moments, strict=True)]
        fold_moments.clear()
        if self._shard_channels and self.pooled:
            fields = [distributed.all_reduce_sum(field) for field in fields]
        return Moments(*fields)


def _score_factors(
    train: Moments, validation: Moments, specs: list[FactorSpec], is_local: bool
) -> Iterator[Tensor]:
    """Yield each spec's sums of squared errors [lookbacks · tails, steps]."""
    noise_grams = {
        noise: _compute_noise_gram(train, noise, specs[0].lookbacks[0])
        for noise in {spec.noise for spec in specs} - {"none"}
    }
    for lookbacks, penalty, noise, sigma in specs:
        noise_gram = sigma**2 * noise_grams[noise] if noise in noise_grams else None
        errors = compute_squared_errors(
            train, validation, lookbacks, penalty, is_local=is_local, noise_gram=noise_gram
        )
        yield errors.sum(2).flatten(0, 1)


def _compute_noise_gram(train: Moments, noise: str, lookback: int) -> Tensor:
    """Return what unit-variance noise adds to each fold's Gram matrix of the lags."""
    if noise == "time":
        return train.window_count[:, None, None] * torch.eye(lookback).to(train.xx)
    folds = (Moments(*fields) for fields in zip(*train, strict=True))
    grams = (center_moments(moments, lookback, 0)[0][:-1, :-1] for moments in folds)
    return torch.stack([compute_frequency_noise(gram) for gram in grams])
