"""Batched ridge regression from its normal equations."""

from typing import Any

from torch import Tensor

from lagkernels.ops.common.dispatch import Op
from lagkernels.ops.ridge import reference
from lagkernels.ops.ridge.problem import (
    MAX_CUDA_FEATURES,
    build_problem,
    create_sample,
    find_batch_axes,
)


def _run_reference(tensors: Any, check: bool) -> Tensor:
    return reference.ridge_solve(*tensors, check=check)


RIDGE_OP = Op(
    "ridge",
    tensor_types={"gram": "Tensor", "rhs": "Tensor", "alphas": "Tensor"},
    option_types={"check": "bool"},
    route_modules={"cpu": "lagkernels.ops.ridge.cpu", "cuda": "lagkernels.ops.ridge.cuda"},
    build_problem=build_problem,
    reference=_run_reference,
    find_batch_axes=find_batch_axes,
    create_sample=create_sample,
    upcasts_half=True,
)


def ridge_solve(
    gram: Tensor, rhs: Tensor, alphas: Tensor, *, check: bool = True, backend: str | None = None
) -> Tensor:
    """Solve (gram + alphas[a] * I) W[a] = rhs for each penalty, by Cholesky factorisation.

    Args:
        gram: Symmetric matrices, [..., F, F]. Both triangles are read.
        rhs: The right-hand sides, [..., F, H].
        alphas: The penalties, [A] or [..., A].
        check: Whether a failed system raises. If false, its solution is NaN, and the call does
            not synchronise with the device.
        backend: "cpu", "cuda" or "reference". None selects the fastest that applies.

    Returns:
        W, [..., A, F, H], in the dtype of `gram`, or in float32 under autocast.

    Raises:
        torch.linalg.LinAlgError: If `check` is true and a system is indefinite, singular to
            working precision or not finite. The message has its batch index and alpha index.
        ValueError: For a wrong shape or device, or an unknown `backend`.
        TypeError: For a wrong type or dtype.
        RuntimeError: If the named back end cannot run.
    """
    return RIDGE_OP((gram, rhs, alphas), (check,), backend)


def solve_any_size(gram: Tensor, rhs: Tensor, alphas: Tensor) -> Tensor:
    """As `ridge_solve`, but a GPU system above the kernel's limit takes cuSOLVER with no warning.

    For the solvers, whose users do not choose F.
    """
    is_large = gram.is_cuda and gram.shape[-1] > MAX_CUDA_FEATURES[gram.dtype]
    return ridge_solve(gram, rhs, alphas, backend="reference" if is_large else None)
