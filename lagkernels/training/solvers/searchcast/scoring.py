"""The validation errors of many ridge regressions from one Cholesky factor.

With the most recent lag first, the factor of each shorter lookback is a leading block of the
longest one's. All tails share the factor too. Regressing y - m on x - m and a scale s, where m is
the tail's centre, equals regressing y on x, m and s with m unpenalised and the weights of x and m
constrained to sum to 1. So the lag system is solved once, with the targets, each m and s, and the
constraint as right-hand sides. That leaves a 3 × 3 Schur complement per tail.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from lagkernels.training.solvers.moments import Moments


def compute_squared_errors(
    train: Moments,
    validation: Moments,
    lookbacks: Sequence[int],
    penalty: float,
    *,
    is_local: bool,
    noise_gram: Tensor | None = None,
) -> Tensor:
    """Fit every lookback and tail on `train`, and score it on `validation`.

    Args:
        train: Training moments, with a leading fold axis.
        validation: Validation moments, with a leading fold axis.
        lookbacks: The lookbacks to score.
        penalty: The ridge penalty per training window.
        is_local: Whether the features are a centre and a scale per tail. Otherwise they are 0 and
            an unpenalised intercept.
        noise_gram: [folds, lags, lags], added to the Gram matrix of the lags.

    Returns:
        Sums of squared errors [lookbacks, tails, folds, steps], infinite where a fit fails.
    """
    lag_count, step_count, feature_count = max(lookbacks), train.yy.shape[-1], train.ee.shape[-1]
    target_columns, feature_columns = slice(step_count), slice(step_count, None)
    alphas = penalty * train.window_count.clamp(min=1)[:, None]
    gram = train.xx[:, :lag_count, :lag_count]
    gram = gram.clone() if noise_gram is None else noise_gram + gram
    gram.diagonal(dim1=1, dim2=2).add_(alphas)
    # The transpose is column-major, so LAPACK factors it in place.
    status = torch.empty_like(train.window_count, dtype=torch.int32)
    factor, _ = torch.linalg.cholesky_ex(gram.mT, out=(gram.mT, status))

    # The constraint is an extra feature, with synthetic training moments and 0 in validation.
    constraint = float(is_local)
    xb, eb = _build_bordered_moments(train, lag_count, constraint)
    eb[:, -1, step_count:-1:2] = eb[:, :-1:2, -1] = eb[:, -1, target_columns] = constraint
    feature_diagonal = eb[:, :, feature_columns].diagonal(dim1=1, dim2=2)
    if is_local:
        feature_diagonal[:, 1::2] += alphas
    else:
        feature_diagonal[:, ::2] = 1
        feature_diagonal[:, 1::2].clamp_(min=1)  # keeps a fold with no windows nonsingular
    validation_xb, validation_eb = _build_bordered_moments(validation, lag_count, 0.0)

    z = torch.linalg.solve_triangular(factor, xb, upper=False)
    residual_products, lag_errors = [], []
    for n in lookbacks:
        weights = torch.linalg.solve_triangular(factor[:, :n, :n].mT, z[:, :n], upper=True)
        rhs = validation_xb[:, :n]
        residual = rhs.baddbmm(validation.xx[:, :n, :n], weights, beta=-1)
        error_terms = weights[..., target_columns] * (residual - rhs)[..., target_columns]
        lag_errors.append(validation.yy + error_terms.sum(1))
        # The products of the features' residuals with all residuals.
        train_products = eb - z[:, :n, feature_columns].mT @ z[:, :n]
        validation_products = (
            validation_eb
            + weights[..., feature_columns].mT @ residual
            - rhs[..., feature_columns].mT @ weights
        )
        residual_products.append(torch.stack((train_products, validation_products)))

    # Per tail, the indices of its centre, its scale and the constraint.
    indices = torch.tensor(
        [[i, i + 1, feature_count] for i in range(0, feature_count, 2)], device=gram.device
    )
    products = torch.stack(residual_products, 1)
    train_ey, validation_ey = products[..., indices, target_columns]
    train_ee, validation_ee = products[..., indices[..., None], step_count + indices[:, None]]
    feature_weights = torch.linalg.solve_ex(train_ee, train_ey).result
    corrections = feature_weights * (validation_ee @ feature_weights - 2 * validation_ey)
    errors: Tensor = torch.stack(lag_errors)[:, :, None] + corrections.sum(-2)
    valid_mask = errors.isfinite() & (status == 0)[:, None, None]
    return errors.clamp_(min=0).where(valid_mask, torch.inf).transpose(1, 2)


def _build_bordered_moments(
    moments: Moments, lag_count: int, constraint: float
) -> tuple[Tensor, Tensor]:
    """Return the products of the lags, and of the features, with b = (y, features, constraint)."""
    xb = torch.cat((moments.xy[:, :lag_count], moments.xe[:, :lag_count]), 2)
    eb = torch.cat((moments.ey, moments.ee), 2)
    return F.pad(xb, (0, 1), value=constraint), F.pad(eb, (0, 1, 0, 1))
