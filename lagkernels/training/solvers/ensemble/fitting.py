"""The fit of an `Ensemble`, from the selection of its periods to its weights."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lagkernels.data.seasonality import select_periods
from lagkernels.models.ensemble.features import create_projection
from lagkernels.models.ensemble.model import RIDGE_MEMBERS, Ensemble
from lagkernels.models.ensemble.normalization import detect_intermittent
from lagkernels.training.distributed import all_reduce_sum, shard_tensor
from lagkernels.training.solvers.base import FitData, ScaledErrors, estimate_sample_size
from lagkernels.training.solvers.ensemble import search_member, splits
from lagkernels.training.solvers.ensemble.ridge_members import build_sample, fit_ridge_members
from lagkernels.training.solvers.ensemble.sampling import Origins, gather_rows
from lagkernels.training.solvers.ensemble.splits import Panel
from lagkernels.training.solvers.ensemble.weighting import (
    compute_prior_offsets,
    fit_weights,
    get_prior_weights,
)
from lagkernels.training.solvers.searchcast import fit_cells

_MAX_PENALTY_ORIGIN_COUNT = 500
_MAX_RELATIVE_ERROR = 1e6


@torch.no_grad()
def fit_ensemble(model: Ensemble, data: FitData, seed: int) -> ScaledErrors:
    """Fit `model` in place. In a process group, the ranks divide the windows.

    Args:
        model: On the device of the series. Its lookback is the longest that it may get.
        data: In any units. If all rows are training rows, the last rows of each series validate a
            first fit, and a second fit uses all. Otherwise the other rows only validate.
        seed: Seeds the samples of windows and the random features.

    Returns:
        The validation errors, over the model's error scale.

    Raises:
        ValueError: If a period that was set does not fit the lookback or the rows.
    """
    series, train_row_count = data.series.mT.contiguous(), data.train_row_count
    generator, excluded_count = (
        torch.Generator().manual_seed(seed),
        series.shape[1] - train_row_count,
    )
    max_lookback = model.lookback
    _select_history(model, series[:, :train_row_count], data.calendar_periods)
    panel = splits.build_panel(series, model.periods)
    last_windows = panel.filled[:, -model.lookback :]
    intermittent_mask = detect_intermittent(last_windows)
    if excluded_count:
        holdout_counts = (panel.lengths - splits.MIN_HISTORY_LENGTH).clamp(0, excluded_count)
    else:
        holdout_counts = splits.select_holdout_counts(panel.lengths, model.horizon)

    window_length = model.lookback + model.horizon
    match_phase = len(model.periods) > 1 and model.base_period >= 12 and not excluded_count
    training = splits.sample_training_origins(
        panel, window_length, model.base_period, match_phase, excluded_count, generator
    )
    origins = splits.sample_validation_origins(panel, window_length, holdout_counts, generator)
    origin_counts = origins.series_indices.bincount(minlength=len(series))
    sample_sizes = estimate_sample_size(holdout_counts, model.horizon).minimum(origin_counts)
    has_log = bool((~(last_windows < 0).any(1) & ~intermittent_mask).any())
    has_ridge = len(training.offsets) > 0 and len(origins.offsets) > 0
    has_search = has_ridge and search_member.is_search_useful(panel, max_lookback, model.horizon)
    model.member_names = _select_members(model, has_log, has_ridge, has_search)

    if model.has_ridge_members:
        model.projection = create_projection(len(model.periods), generator).to(series.device)
        stride = 1 + len(origins.offsets) // _MAX_PENALTY_ORIGIN_COUNT
        penalty_origins = origins.select_subset(torch.arange(0, len(origins.offsets), stride))
        unseen_counts = torch.full_like(holdout_counts, excluded_count)
        fits = [
            fit_ridge_members(
                build_sample(model, panel, training, use_log).mask_last_rows(unseen_counts),
                build_sample(model, panel, penalty_origins, use_log),
                holdout_counts,
                min(float(sample_sizes.sum()), 100),
            )
            for use_log in model.log_flags
        ]
        _set_coefficients(model, [first for first, _ in fits])
    model.search = None
    if "searchcast" in model.member_names:
        standardized, model.search_log_scales = search_member.standardize_rows(
            series, train_row_count
        )
        first_row_count = series.shape[1] - int(holdout_counts.median())
        model.search = search_member.fit_search_member(
            standardized, first_row_count, max_lookback, model.horizon
        )
        model.lookback = max(model.lookback, model.search.lookback)

    errors = _fit_weights(model, panel, origins, sample_sizes, intermittent_mask)
    if model.has_ridge_members:
        _set_coefficients(model, [final for _, final in fits])
    if model.search is not None and not excluded_count:
        fit_cells(model.search, standardized)
    return errors


def _select_history(model: Ensemble, series: Tensor, calendar_periods: Sequence[int]) -> None:
    """Set the periods and the lookback, which cannot exceed the one that the model has."""
    if model.infers_periods:
        model.periods = select_periods(series, calendar_periods, model.lookback - 2)
    elif model.periods and model.periods[-1] + 2 > min(model.lookback, series.shape[1]):
        raise ValueError(
            f"periods has {model.periods[-1]}, which needs {model.periods[-1] + 2} rows, but the "
            f"lookback is at most {model.lookback} and the series have {series.shape[1]} rows"
        )
    preferred = splits.select_window_length(model.periods, model.horizon, series.shape[1])
    model.lookback = model.window_length = min(model.lookback, preferred)


def _select_members(model: Ensemble, has_log: bool, has_ridge: bool, has_search: bool) -> list[str]:
    unused = {*(() if has_ridge else RIDGE_MEMBERS)}
    if not has_search:
        unused.add("searchcast")
    if len(model.periods) < 2:
        unused.add("long seasonal naive")
    if not model.periods and "naive" in model.candidate_names:
        unused.add("seasonal naive")
    names = [name for name in model.candidate_names if name not in unused]
    return names + [
        f"{name} (log)" for name in names if has_log and name in ("theta", *RIDGE_MEMBERS)
    ]


def _set_coefficients(model: Ensemble, by_space: list[list[Tensor]]) -> None:
    model.window_coefficients, model.step_coefficients = map(
        torch.stack, zip(*by_space, strict=True)
    )


def _fit_weights(
    model: Ensemble, panel: Panel, origins: Origins, sample_sizes: Tensor, intermittent_mask: Tensor
) -> ScaledErrors:
    """Set the weights and the error ratio of `model` from its members' errors at `origins`."""
    device = panel.filled.device
    errors, scales, units = _compute_member_errors(model, panel, origins)
    errors, baseline_errors = errors[:, :-1], errors[:, -1]
    series_indices, sample_sizes = origins.series_indices.to(device), sample_sizes.to(device)
    prior = get_prior_weights(model.member_names, float(sample_sizes.sum())).to(device)
    offsets = compute_prior_offsets(model.member_names, panel.filled[:, -model.window_length :])
    model.weights = fit_weights(
        errors, series_indices, sample_sizes, intermittent_mask, prior, offsets
    )
    if model.search is not None:
        index = model.member_names.index("searchcast")
        search_member.anchor_weights(model.weights[:-2], errors * units, series_indices, index)
    combined = (model.weights[series_indices, None] @ errors)[:, 0]
    total, baseline_total = (float(e.abs().nansum()) for e in (combined, baseline_errors))
    if not bool(combined.isnan().all()):
        model.error_ratio = (total + 1e-6) / (baseline_total + 1e-6)
    fields = series_indices, combined / scales, sample_sizes.double(), intermittent_mask.long()
    indices, scaled, sizes, groups = (field.cpu().numpy() for field in fields)
    return ScaledErrors(indices, scaled, sizes, groups, is_relative=True)


def _compute_member_errors(
    model: Ensemble, panel: Panel, origins: Origins
) -> tuple[Tensor, Tensor, Tensor]:
    """The errors [origins, members + 1, horizon], ending with seasonal naive's, and their scales.

    Both are relative to the mean error scale of their origin, so that all series are comparable.
    The third result [origins, 1, 1] is that mean.
    """
    device, origin_count = panel.filled.device, len(origins.offsets)
    errors = torch.zeros(origin_count, len(model.member_names) + 1, model.horizon, device=device)
    scales = torch.zeros(origin_count, model.horizon, device=device)
    units = torch.zeros(origin_count, 1, 1, dtype=torch.float64, device=device)
    indices = shard_tensor(torch.arange(origin_count))
    for rows in indices.split(model.get_batch_size(device)) if len(indices) else ():
        batch = origins.select_subset(rows)
        windows = gather_rows(panel.filled, batch, -model.lookback, 0)
        forecasts, scale = model.forecast_members(windows, batch.series_indices.to(device))
        baseline = model.forecast_naive_members(windows)["seasonal naive"]
        targets = gather_rows(panel.observed, batch, 0, model.horizon)
        unit = scale.mean(1, keepdim=True)
        unit = unit.where(unit > 0, math.nan)
        difference = targets[:, None] - torch.cat([forecasts, baseline[:, None]], 1)
        relative = (difference / unit[..., None]).clamp_(-_MAX_RELATIVE_ERROR, _MAX_RELATIVE_ERROR)
        errors[rows], scales[rows] = relative.float(), (scale / unit).float()
        units[rows] = unit[..., None].double()
    return all_reduce_sum(errors), all_reduce_sum(scales), all_reduce_sum(units)
