"""The error for a failed system, whose solution every back end sets to NaN."""

import math
from typing import Any

import torch
from torch import Tensor

_CAUSE_MESSAGES = (
    None,
    "gram + alpha * I is not positive definite (indefinite, or singular to working precision), "
    "or the solution overflows; a larger alpha or float64 may help",
    "rhs contains NaN or infinity",
    "alpha is NaN or infinite",
    "gram contains NaN or infinity",
)


def validate_solution(weights: Tensor, gram: Tensor, rhs: Tensor, alphas: Tensor) -> Tensor:
    """Return `weights`, [..., A, F, H], after validating that all are finite.

    `gram`, `rhs` and `alphas` are the arguments of `ridge_solve`, and determine the reported cause.

    Raises:
        torch.linalg.LinAlgError: For the first system whose solution is not finite.
    """
    failed_mask = _has_nonfinite_values(weights)
    causes = torch.where(_has_nonfinite_values(rhs).unsqueeze(-1), 2, 1)
    causes = torch.where(alphas.isfinite(), causes, 3)
    causes = torch.where(_has_nonfinite_values(gram).unsqueeze(-1), 4, causes)
    # A compiler would remove the check if nothing used its result.
    return weights.masked_fill(_check_causes(causes * failed_mask)[..., None, None], math.nan)


def _has_nonfinite_values(matrices: Tensor) -> Tensor:
    return ~matrices.isfinite().flatten(-2).all(-1)


def _raise_for_failed_systems(causes: Tensor) -> Tensor:
    if failed_indices := causes.nonzero().tolist():
        *batch_index, alpha_index = first_index = failed_indices[0]
        batch_label = batch_index[0] if len(batch_index) == 1 else tuple(batch_index)
        location = f"batch index {batch_label}, " if batch_index else ""
        raise torch.linalg.LinAlgError(  # type: ignore[attr-defined]
            f"ridge_solve failed at {location}alpha index {alpha_index}: "
            f"{_CAUSE_MESSAGES[causes[*first_index]]} "
            f"({len(failed_indices)} of {causes.numel()} systems failed)"
        )
    return causes != 0


def _check_batched_causes(_: Any, batch_axes: tuple[int], causes: Tensor) -> tuple[Tensor, int]:
    return _check_causes(causes.movedim(batch_axes[0], 0)), 0


# A registered op, since neither a compiled graph nor vmap can branch on values.
_OP_NAME = "lagkernels::ridge_check"
torch.library.define(_OP_NAME, "(Tensor causes) -> Tensor")
torch.library.impl(_OP_NAME, "default", _raise_for_failed_systems)
torch.library.register_fake(_OP_NAME, lambda causes: causes != 0)
torch.library.register_vmap(_OP_NAME, _check_batched_causes)
_check_causes = torch.ops.lagkernels.ridge_check.default
