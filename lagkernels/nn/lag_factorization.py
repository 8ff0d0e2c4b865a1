"""The least-squares fit of diag(alpha) · Toeplitz(k) · diag(beta) to a dense matrix."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lagkernels.nn.lag_balancing import LagFactors, balance_factors, compute_amplification
from lagkernels.ops.lag.reference import lag_matrix
from lagkernels.utils.modes import use_default_modes

_MAX_ITERATIONS = 300
_MIN_RELATIVE_DECREASE = 1e-4  # of the objective, per iteration
# Up to this amplification, a float32 FFT stays within the op's error bound of 1e-5.
MAX_AMPLIFICATION = 16
# Weights of the squared amplification in the objective, in the order in which they are tried.
_PENALTIES = (1e-8, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1)
# Errors within this ratio count as equal.
_ERROR_TIE_RATIO = 1.01


class _Candidate(NamedTuple):
    factors: LagFactors
    relative_error: float
    amplification: float


@use_default_modes()
def fit_lag_factors(matrix: Tensor) -> LagFactors:
    """Fit k, alpha and beta to a dense matrix by alternating least squares.

    The problem is not convex, so it is solved from three initial scales: ones, the signs inferred
    from the matrix, and those signs times the inferred magnitudes. A fit above `MAX_AMPLIFICATION`
    is repeated with an increasing penalty on the amplification, which reduces its accuracy.

    Args:
        matrix: [H, L], finite.

    Returns:
        Among the fits with the minimum error, the one with the minimum amplification. Its factors
        are float64 CPU tensors, and alpha and beta have a mean square of 1.
    """
    rounding_error = 4 * torch.finfo(matrix.dtype).eps
    matrix = matrix.detach().to("cpu", torch.float64)
    magnitude = float(matrix.abs().max()) or 1.0
    matrix = matrix / magnitude
    signs = _infer_scale_signs(matrix)
    candidates = []
    for initial_scales in signs.abs(), signs, signs * _infer_scale_magnitudes(matrix.abs()):
        alpha, beta = initial_scales.split(list(matrix.shape))
        candidate = _run_alternating_least_squares(matrix, alpha, beta, penalty=0)
        for penalty in _PENALTIES:
            if candidate is not None and candidate.amplification > MAX_AMPLIFICATION:
                _, alpha, beta = candidate.factors
                penalized = _run_alternating_least_squares(matrix, alpha, beta, penalty=penalty)
                candidate = penalized or candidate
        if candidate is not None:
            candidates.append(candidate)
    candidates = [c for c in candidates if c.amplification <= MAX_AMPLIFICATION] or candidates
    max_error = _ERROR_TIE_RATIO * min(c.relative_error for c in candidates) + rounding_error
    candidates = [c for c in candidates if c.relative_error <= max_error]
    best = min(candidates, key=lambda c: c.amplification)
    return best.factors._replace(k=magnitude * best.factors.k)


def _infer_scale_signs(matrix: Tensor) -> Tensor:
    """Return the concatenated signs of alpha and beta, [H + L].

    An entry's sign is the XOR of three unknown signs, so this is Gaussian elimination on bits. The
    largest entries are eliminated first, as noise is least likely to have flipped their signs.
    """
    H, L = matrix.shape
    # Each unknown is a bit mask: the XOR of the free unknowns, and of the constant in bit 0.
    signs = [2 << i for i in range(H + L + (H + L - 1))]
    entries = matrix.flatten()
    is_negative = (entries < 0).tolist()
    for i in entries.abs().argsort(descending=True)[: entries.count_nonzero()].tolist():
        h, l = divmod(i, L)
        equation = signs[h] ^ signs[H + l] ^ signs[H + L + (L - 1 + h - l)] ^ is_negative[i]
        if equation > 1:
            pivot = 1 << (equation.bit_length() - 1)
            signs = [sign ^ equation if sign & pivot else sign for sign in signs]
    return matrix.new_tensor([-1 if sign & 1 else 1 for sign in signs[: H + L]])


def _infer_scale_magnitudes(matrix: Tensor) -> Tensor:
    """Return the concatenated magnitudes of alpha and beta, [H + L].

    The entries of a diagonal share k, so matrix[h, l] = a[h] · b[l] · matrix[h-1, l-1], where a and
    b are the ratios of successive alpha and beta. Each row solves for a[h], then updates b.
    """
    a, b = matrix.new_ones(matrix.shape[0]), matrix.new_zeros(matrix.shape[1])
    numerator, denominator = torch.zeros_like(b[1:]), torch.zeros_like(b[1:])
    for h, (previous_row, row) in enumerate(zip(matrix[:-1, :-1], matrix[1:, 1:], strict=True), 1):
        expected = b[1:] * previous_row
        a[h] = _divide_or_default(row @ expected, expected @ expected, a[h])
        numerator += a[h] * previous_row * row
        denominator += (a[h] * previous_row).square()
        b[1:] = _divide_or_default(numerator, denominator, b[1:])
    a, b = a.where(a != 0, 1), b.where(b != 0, 1)
    # Only a[h] · b[l] is determined. Normalise a and b, or the scales would grow geometrically.
    growth_rate = torch.cat([a, 1 / b]).log().mean().exp()
    return torch.cat([(a / growth_rate).cumprod(0), (b * growth_rate).cumprod(0)])


def _run_alternating_least_squares(
    matrix: Tensor, alpha: Tensor, beta: Tensor, *, penalty: float
) -> _Candidate | None:
    """Solve for each factor with the other two fixed. Return None if the first iteration overflows.

    The objective is the squared relative error plus `penalty` times the squared amplification.
    """
    k = matrix.new_zeros(len(alpha) + len(beta) - 1)
    lag_indices = lag_matrix(torch.arange(len(k)), len(beta))
    squared_norm = float(matrix.square().sum()) or 1.0

    def sum_by_lag(values: Tensor) -> Tensor:
        return lag_indices.flatten().bincount(values.flatten())

    def compute_ridge_weight(*other_factors: Tensor) -> float:
        """Return the penalty's weight on one factor's squared norm, given the other two."""
        return penalty * math.prod(float(other.square().sum()) for other in other_factors) / len(k)

    best_factors, best_error, min_objective, damping = None, math.inf, math.inf, 0.0
    for _ in range(_MAX_ITERATIONS):
        toeplitz = k.take(lag_indices)
        correlation, squared_toeplitz = matrix * toeplitz, toeplitz.square()
        denominator = squared_toeplitz @ beta.square() + compute_ridge_weight(k, beta)
        alpha = _divide_or_default(correlation @ beta, denominator, alpha)
        denominator = alpha.square() @ squared_toeplitz + compute_ridge_weight(k, alpha)
        beta = _divide_or_default(alpha @ correlation, denominator, beta)
        alpha, beta = (scale / scale.square().mean().sqrt() for scale in (alpha, beta))
        scales, ridge = alpha.outer(beta), compute_ridge_weight(alpha, beta)
        denominator = sum_by_lag(scales.square()) + damping + ridge
        k = _divide_or_default(sum_by_lag(matrix * scales), denominator, k)
        error = float(torch.dist(matrix, scales * k.take(lag_indices))) ** 2 / squared_norm
        objective = error + ridge * float(k.square().sum()) / squared_norm
        if not objective < min_objective * (1 - _MIN_RELATIVE_DECREASE):
            break
        best_factors, best_error, min_objective = LagFactors(k, alpha, beta), error, objective
        # Without damping, noise at the extreme lags gives a large k with small scales, on which
        # training diverges.
        damping = error / 10
    if best_factors is None:
        return None
    factors = balance_factors(best_factors)
    return _Candidate(factors, best_error**0.5, compute_amplification(factors))


def _divide_or_default(numerator: Tensor, denominator: Tensor, default: Tensor) -> Tensor:
    """Return the quotient, or `default` where the denominator is 0 and any value fits equally."""
    return torch.where(denominator > 0, numerator / denominator, default)
