"""The ridge solve in plain PyTorch."""

import math

import torch
from torch import Tensor

from lagkernels.ops.ridge.errors import validate_solution

_SINGULAR_EPSILONS = 8
"""An eigenvalue of at most this many machine epsilons, at a unit diagonal, counts as zero."""


def ridge_solve(gram: Tensor, rhs: Tensor, alphas: Tensor, *, check: bool = True) -> Tensor:
    """Solve (gram + alphas[a] * I) W[a] = rhs with `torch.linalg`.

    Args:
        gram, rhs, alphas: As for `lagkernels.ridge_solve`: [..., F, F], [..., F, H], and [A] or
            [..., A].
        check: Whether a failed system raises. If false, its solution is NaN.

    Returns:
        W, [..., A, F, H].

    Raises:
        torch.linalg.LinAlgError: If `check` is true and a system fails.
    """
    if gram.dtype.itemsize == 2:  # torch has no half-precision Cholesky
        return ridge_solve(gram.float(), rhs.float(), alphas.float(), check=check).to(gram.dtype)
    identity = torch.eye(gram.shape[-1], dtype=gram.dtype, device=gram.device)
    system = (gram / 2 + gram.mT / 2).unsqueeze(-3) + alphas[..., None, None] * identity
    factor, info = torch.linalg.cholesky_ex(system)
    failed_mask = (info != 0) | _is_singular(system.detach(), factor.detach())
    nan_if_failed = torch.where(failed_mask, math.nan, 1.0).to(gram.dtype)[..., None, None]
    weights = _solve_factored(factor, rhs.unsqueeze(-3) * nan_if_failed)
    return validate_solution(weights, gram, rhs, alphas) if check else weights


def _solve_factored(factor: Tensor, rhs: Tensor) -> Tensor:
    intermediate = torch.linalg.solve_triangular(factor, rhs, upper=False)
    solution: Tensor = torch.linalg.solve_triangular(factor.mT, intermediate, upper=True)
    return solution


def _is_singular(system: Tensor, factor: Tensor) -> Tensor:
    """Return whether a system, scaled to a unit diagonal, has an eigenvalue below the threshold.

    After rounding, about half of all singular matrices have positive pivots, and the last pivot
    can be far above the eigenvalue. So if a pivot is small, one step of inverse iteration refines
    the estimate. Pivots and Rayleigh quotients are upper bounds on the smallest eigenvalue, so
    there are no false positives.
    """
    eps: float = torch.finfo(system.dtype).eps
    scale = system.diagonal(dim1=-2, dim2=-1).sqrt()
    pivots = (factor.diagonal(dim1=-2, dim2=-1) / scale).square()
    # A pseudorandom probe vector, identical to that of csrc/ridge/cholesky.h.
    index = torch.arange(1, system.shape[-1] + 1, device=system.device)
    probe = (index * index * 7919 % 1021 - 510.5).to(system.dtype)
    x: Tensor = scale * _solve_factored(factor, (scale * probe).unsqueeze(-1)).squeeze(-1)
    has_large_quotient = (x * probe).sum(-1) > _SINGULAR_EPSILONS * eps * x.square().sum(-1)
    has_small_pivot = (pivots < math.ldexp(1, round(math.log2(eps) / 4))).any(-1)
    return ~(pivots > _SINGULAR_EPSILONS * eps).all(-1) | (has_small_pivot & ~has_large_quotient)
