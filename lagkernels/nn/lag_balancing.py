"""Rescaling of lag factors, which changes the FFT's rounding error but not the matrix."""

from typing import NamedTuple

import torch
from torch import Tensor

from lagkernels.ops.lag.reference import lag_matrix

_MAX_GROWTH_RATE = 64.0
_BISECTION_STEPS = 40


class LagFactors(NamedTuple):
    """The parameters of one lag operator: k [L + H - 1], alpha [H] and beta [L]."""

    k: Tensor
    alpha: Tensor
    beta: Tensor


def compute_amplification(factors: LagFactors) -> float:
    """Compute the ratio by which the factors amplify an FFT's rounding error.

    Args:
        factors: The factors of a matrix W.

    Returns:
        ‖alpha‖ ‖k‖ ‖beta‖ / (√len(k) ‖W‖): about 1 for a new `LagLayer`, and 0 if a factor is 0.
    """
    k, alpha, beta = factors
    norm_product = k.norm() * alpha.norm() * beta.norm()
    matrix = lag_matrix(k, len(beta), alpha, beta)
    return float(norm_product / (len(k) ** 0.5 * matrix.norm())) if norm_product else 0.0


def balance_factors(factors: LagFactors) -> LagFactors:
    """Rescale the factors to minimise their amplification.

    alpha[h] · rʰ, beta[l] · r⁻ˡ and k[L-1+h-l] · rˡ⁻ʰ give the same matrix for every r > 0. The
    logarithm of the amplification is convex in log r, so bisection finds the zero of its slope.

    Args:
        factors: The factors of a matrix.

    Returns:
        Factors of the same matrix, whose alpha and beta have a mean square of 1.
    """
    k, alpha, beta = factors
    if not all(factor.any() for factor in factors):
        return factors
    # A scale that multiplies only zeros of k is arbitrary: exclude it, then set it to 1.
    nonzero_mask = lag_matrix(k, len(beta)) != 0
    row_mask, column_mask = nonzero_mask.any(1), nonzero_mask.any(0)
    factors = LagFactors(k, alpha * row_mask, beta * column_mask)
    exponents = len(beta) - 1 - _build_indices(k), _build_indices(alpha), -_build_indices(beta)
    # Use logarithms, because rʰ can overflow where its product with a factor does not.
    terms = list(zip((factor.abs().log() for factor in factors), exponents, strict=True))
    log_rate, step = 0.0, _MAX_GROWTH_RATE
    for _ in range(_BISECTION_STEPS):
        slope = sum(
            float((2 * (log_values + log_rate * exponent)).softmax(0) @ exponent)
            for log_values, exponent in terms
        )
        if abs(slope) < 1e-6:
            break
        step /= 2
        log_rate -= step if slope > 0 else -step
    log_k, log_alpha, log_beta = (
        log_values + log_rate * exponent for log_values, exponent in terms
    )
    for log_values, mask in (log_alpha, row_mask), (log_beta, column_mask):
        log_rms = ((2 * log_values).logsumexp(0) - mask.sum(dtype=log_values.dtype).log()) / 2
        log_values -= log_rms
        log_values[~mask] = 0
        log_k += log_rms
    return LagFactors(*map(torch.copysign, (log_k.exp(), log_alpha.exp(), log_beta.exp()), factors))


def _build_indices(factor: Tensor) -> Tensor:
    return torch.arange(len(factor), dtype=factor.dtype, device=factor.device)
