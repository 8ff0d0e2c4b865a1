"""The scaled Toeplitz product D_α T(k) D_β x, for one map or between many."""

from typing import Any

from torch import Tensor

from lagkernels.ops.common.dispatch import Op
from lagkernels.ops.lag import autotune, reference
from lagkernels.ops.lag.problem import build_problem, create_sample, find_batch_axes


def _run_reference(tensors: Any, mapped: bool, activation: str | None) -> Tensor:
    if mapped:
        return reference.lag_maps(*tensors, activation=activation)
    return reference.lag_linear(*tensors)


LAG_OP = Op(
    "lag",
    tensor_types={
        "x": "Tensor",
        "k": "Tensor",
        "alpha": "Tensor?",
        "beta": "Tensor?",
        "bias": "Tensor?",
    },
    option_types={"mapped": "bool", "activation": "str?"},
    route_modules={"cpu": "lagkernels.ops.lag.cpu", **autotune.GPU_ROUTES},
    build_problem=build_problem,
    reference=_run_reference,
    find_batch_axes=find_batch_axes,
    create_sample=create_sample,
    router=autotune.AutotunedKernel,
)


def lag_linear(
    x: Tensor,
    k: Tensor,
    alpha: Tensor | None = None,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    backend: str | None = None,
) -> Tensor:
    """Multiply by a scaled Toeplitz matrix.

        y[h] = alpha[h] * Σ_l k[L-1+h-l] * beta[l] * x[l] + bias[h]

    For one operator per variable, give each parameter a leading axis C. `x` is then [..., C, L],
    and the result [..., C, H].

    Args:
        x: The input, [..., L], oldest value first.
        k: The weight of each lag, [L+H-1]. Its length determines the horizon H.
        alpha: The output scale, [H]. None means ones.
        beta: The input scale, [L]. None means ones.
        bias: [H]. None means zeros.
        backend: "cpu", "triton", "cuda", "reference" or a route such as "cuda:direct". None
            selects the fastest that applies.

    Returns:
        y, [..., H], with the dtype and device of `x`.

    Raises:
        ValueError: For a wrong shape or device, or an unknown `backend`.
        TypeError: For a wrong type or dtype.
        RuntimeError: If the named back end cannot run.
    """
    return LAG_OP((x, k, alpha, beta, bias), (False, None), backend)


def lag_maps(
    x: Tensor,
    k: Tensor,
    alpha: Tensor | None = None,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    backend: str | None = None,
) -> Tensor:
    """Apply a lag operator between each of N input maps and each of M output maps.

        y[m] = activation(Σ_n lag_linear(x[n], k[m, n], alpha[m, n], beta[m, n]) + bias[m])

    For one operator per variable, give each parameter a leading axis C. `x` is then
    [..., C, N, L], and the result [..., C, M, H].

    Args:
        x: The input, [..., N, L], oldest value first.
        k: The weight of each lag, [M, N, L+H-1].
        alpha: The output scales, [M, N, H]. None means ones.
        beta: The input scales, [M, N, L]. None means ones.
        bias: [M, H]. None means zeros.
        activation: None, "gelu" (the erf form) or "relu".
        backend: As for `lag_linear`.

    Returns:
        y, [..., M, H], with the dtype and device of `x`.

    Raises:
        ValueError: For a wrong shape or device, or an unknown `activation` or `backend`.
        TypeError: For a wrong type or dtype.
        RuntimeError: If the named back end cannot run.
    """
    return LAG_OP((x, k, alpha, beta, bias), (True, activation), backend)
