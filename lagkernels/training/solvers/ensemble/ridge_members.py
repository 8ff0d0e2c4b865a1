"""The fit of the window regression and the step regression, in one space."""

import math
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from lagkernels.models.ensemble.features import build_features
from lagkernels.models.ensemble.model import Ensemble
from lagkernels.models.ensemble.normalization import detect_intermittent
from lagkernels.training.distributed import shard_tensor
from lagkernels.training.solvers.ensemble.regression import (
    Regression,
    average_coefficients,
    solve_regression,
    weigh_penalties,
)
from lagkernels.training.solvers.ensemble.sampling import Origins, gather_rows
from lagkernels.training.solvers.ensemble.splits import Panel

# The default penalties of the window and the step regression, as numbers of windows.
_PENALTIES = (300.0, 60.0)
# The iterations of each first fit. The second fit is one more.
_REWEIGHTING_COUNTS = (1, 2)
# Each group of steps that shares coefficients is this fraction of its distance from the origin.
_STEP_GROUP_GROWTH = 0.2
_MAX_TARGET = 50.0


class Sample(NamedTuple):
    """The window regression and the step regression on the same windows."""

    regressions: list[Regression]
    target_offsets: list[Tensor]
    """For each target, the number of rows from it to the end of its series."""
    series_indices: Tensor

    def mask_last_rows(self, row_counts: Tensor) -> Self:
        """Return the sample without the targets in the last `row_counts` [series] rows."""
        limits = row_counts.to(self.series_indices.device)[self.series_indices, None]
        regressions = [
            regression._replace(targets=regression.targets.masked_fill(offsets <= limits, math.nan))
            for regression, offsets in zip(self.regressions, self.target_offsets, strict=True)
        ]
        return self._replace(regressions=regressions)


def build_sample(model: Ensemble, panel: Panel, origins: Origins, use_log: bool) -> Sample:
    """Compute the features and the targets of this rank's shard of `origins`."""
    device, edges = panel.filled.device, _get_step_group_edges(model.horizon)
    indices = shard_tensor(torch.arange(len(origins.offsets)))
    is_empty = len(indices) == 0
    # A rank with no windows still needs the shapes, so it builds one and gives it no targets.
    indices = indices.new_zeros(1) if is_empty else indices
    # Each window gives one step of each group, so the cost grows with log(horizon).
    all_steps = (edges[:-1] + indices[:, None] % edges.diff()).to(device)
    origins, batches = origins.select_subset(indices), []
    for rows in torch.arange(len(indices)).split(model.get_batch_size(device)):
        batch, steps = origins.select_subset(rows), all_steps[rows]
        windows = gather_rows(panel.filled, batch, -model.window_length, 0)
        parts = model.decompose(windows, use_log)
        targets = parts.windows.normalize_targets(
            gather_rows(panel.observed, batch, 0, model.horizon)
        )
        targets = (targets - parts.forecast_theta()).clamp_(-_MAX_TARGET, _MAX_TARGET)
        targets.masked_fill_((parts.windows.unit == 0) | is_empty, math.nan)
        window, origin, step = build_features(parts, model.projection, steps)
        by_step = torch.cat([origin.expand(steps.shape[1], -1, -1), step.transpose(0, 1)], 2)
        step_targets = targets.gather(1, steps).T[..., None]
        mask = detect_intermittent(windows)[None]
        batches.append((window[None], targets[None], by_step, step_targets, mask))
    window, targets, by_step, step_targets, mask = (
        torch.cat(tensors, 1) for tensors in zip(*batches, strict=True)
    )
    offsets = origins.offsets[:, None].to(device)
    return Sample(
        [Regression(window, targets, mask[0]), Regression(by_step, step_targets, mask[0])],
        [offsets - torch.arange(model.horizon, device=device), (offsets - all_steps).T[..., None]],
        origins.series_indices.to(device),
    )


def fit_ridge_members(
    training: Sample, validation: Sample, holdout_counts: Tensor, sample_size: float
) -> tuple[list[Tensor], list[Tensor]]:
    """Fit both regressions without the held-out rows, weigh the penalties, and fit on all rows.

    Returns:
        The two coefficient matrices [features, horizon] of the first fit, and those of the second.
    """
    first_fits, final_fits = [], []
    early_regressions = training.mask_last_rows(holdout_counts).regressions
    for index, regression in enumerate(training.regressions):
        early, penalty = early_regressions[index], _PENALTIES[index]
        residuals = early.targets
        for _ in range(_REWEIGHTING_COUNTS[index]):
            candidates = solve_regression(early, residuals, penalty)
            weights = weigh_penalties(validation.regressions[index], candidates, sample_size)
            coefficients = average_coefficients(candidates, weights)
            residuals = regression.compute_residuals(coefficients)
        first_fits.append(coefficients)
        candidates = solve_regression(regression, residuals, penalty)
        final_fits.append(average_coefficients(candidates, weights))
    return _convert_to_matrices(*first_fits), _convert_to_matrices(*final_fits)


def _convert_to_matrices(window: Tensor, by_group: Tensor) -> list[Tensor]:
    """Interpolate the coefficients of the step groups linearly, so that a forecast has no jumps."""
    horizon = window.shape[2]
    centers = [(a + b - 1) / 2 for a, b in pairwise(_get_step_group_edges(horizon).tolist())]
    basis = np.array([np.interp(range(horizon), centers, row) for row in np.eye(len(centers))])
    return [window[0], by_group[..., 0].T @ by_group.new_tensor(basis)]


def _get_step_group_edges(horizon: int) -> Tensor:
    edges = [0]
    while edges[-1] < horizon:
        edges.append(min(horizon, edges[-1] + max(1, int(_STEP_GROUP_GROWTH * edges[-1]))))
    return torch.tensor(edges)
