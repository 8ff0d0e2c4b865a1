"""Pooled ridge regressions for the error of Theta, reweighted toward least absolute error."""

from typing import NamedTuple

import torch
from torch import Tensor

from lagkernels.ops.ridge import solve_any_size
from lagkernels.training.distributed import all_reduce_sum

# Multiples of a regression's default penalty, and their prior weights.
_PENALTY_FACTORS = (0.002, 0.12, 1.0, 8.0, 100.0)
_PENALTY_PRIOR = (0.02, 0.18, 0.4, 0.25, 0.15)
_DEFAULT_INDEX = 2
# In normalised units. Smaller errors are weighted as by least squares.
_MIN_ERROR = 0.7
# Intermittent series are fitted by least squares up to this error: their median is always 0.
_MIN_INTERMITTENT_ERROR = 20.0
# One imputation runs for each such fraction of missing targets, up to the limit.
_MISSING_FRACTION_PER_IMPUTATION, _MAX_IMPUTATION_COUNT = 0.04, 2
# How far one independent validation forecast moves the weights of the penalties.
_EVIDENCE = 3.0


class Regression(NamedTuple):
    """Independent systems, each with its own features and one or more targets per window."""

    features: Tensor
    """[systems, windows, features]"""
    targets: Tensor
    """[systems, windows, targets], with NaN where unobserved."""
    intermittent_mask: Tensor
    """[windows]"""

    def compute_residuals(self, coefficients: Tensor) -> Tensor:
        """Return the targets minus the fit of `coefficients` [systems, features, targets]."""
        return self.targets - self.features @ coefficients

    def compute_losses(self, residuals: Tensor) -> Tensor:
        """Return [systems, windows]: the loss that the reweighting minimises, or NaN."""
        power = torch.where(self.intermittent_mask, 2, 1)[:, None]
        return residuals.abs().pow(power).nanmean(2)


def solve_regression(regression: Regression, residuals: Tensor, penalty: float) -> Tensor:
    """Run one step of iteratively reweighted ridge regression, with the windows of all ranks.

    Args:
        regression: This rank's windows.
        residuals: Of the previous step, in the shape of the targets.
        penalty: The default penalty, as a number of windows.

    Returns:
        The coefficients [penalties, systems, features, targets].
    """
    features, targets, intermittent_mask = regression
    missing_mask = targets.isnan()
    errors = residuals.abs().masked_fill_(missing_mask, torch.nan).nanmean(2)
    min_errors = torch.where(intermittent_mask, _MIN_INTERMITTENT_ERROR, _MIN_ERROR)
    weights = (min_errors.clamp(min=1) / errors.maximum(min_errors)).nan_to_num_()
    root_weights = weights.sqrt()[..., None]
    scaled = features * root_weights
    gram = all_reduce_sum((scaled.mT @ scaled).double())
    totals = all_reduce_sum(torch.stack([weights.sum(1), (weights > 0).sum(1)]).double())
    mean_weights = (totals[0] + 1) / (totals[1] + 1)
    alphas = penalty * mean_weights[:, None] * gram.new_tensor(_PENALTY_FACTORS)
    # The Gram matrix was summed in float32, so it is positive definite only above its rounding.
    alphas = alphas.maximum(1e-6 * gram.diagonal(dim1=1, dim2=2).sum(1, keepdim=True))

    def solve_coefficients(filled_targets: Tensor, penalties: Tensor) -> Tensor:
        moments = all_reduce_sum((scaled.mT @ (filled_targets * root_weights)).double())
        return solve_any_size(gram, moments, penalties).float()

    # A window near the end lacks its later targets. Imputing them lets all share one Gram matrix.
    filled = targets.nan_to_num()
    missing_count = all_reduce_sum((missing_mask & (weights > 0)[..., None]).sum())
    missing_fraction = float(missing_count / (totals[1].sum() * targets.shape[2]).clamp(min=1))
    imputation_count = int(missing_fraction / _MISSING_FRACTION_PER_IMPUTATION)
    for _ in range(min(imputation_count, _MAX_IMPUTATION_COUNT)):
        coefficients = solve_coefficients(filled, alphas[:, _DEFAULT_INDEX, None])[:, 0]
        filled = (features @ coefficients).where(missing_mask, targets)
    return solve_coefficients(filled, alphas).transpose(0, 1)


def weigh_penalties(validation: Regression, coefficients: Tensor, sample_size: float) -> Tensor:
    """Return weights [penalties] that favour a low validation error, by `sample_size` forecasts."""
    losses = [validation.compute_losses(validation.compute_residuals(c)) for c in coefficients]
    totals = all_reduce_sum(torch.stack(losses).nansum((1, 2)))
    log_prior = totals.new_tensor(_PENALTY_PRIOR).log()
    return (log_prior - _EVIDENCE * sample_size * (totals + 1e-12).log()).softmax(0)


def average_coefficients(coefficients: Tensor, penalty_weights: Tensor) -> Tensor:
    """Return the weighted mean of coefficients [penalties, systems, features, targets]."""
    return torch.einsum("p,psft->sft", penalty_weights, coefficients)
