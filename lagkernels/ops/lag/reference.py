"""The lag op in plain PyTorch: equations 3 to 6 of the LagNet paper."""

import torch
from torch import Tensor

from lagkernels.ops.common.activations import ACTIVATIONS


def lag_matrix(
    k: Tensor, lookback: int, alpha: Tensor | None = None, beta: Tensor | None = None
) -> Tensor:
    """Build the dense matrix W[h, l] = alpha[h] * k[L-1+h-l] * beta[l].

    Args:
        k: The weight of each lag, [..., L+H-1].
        lookback: L.
        alpha: The output scale, [..., H]. None means ones.
        beta: The input scale, [..., L]. None means ones.

    Returns:
        W, [..., H, L].
    """
    h = torch.arange(k.shape[-1] - lookback + 1, device=k.device)
    l = torch.arange(lookback, device=k.device)
    lags = lookback - 1 + h[:, None] - l
    matrix: Tensor = k.index_select(-1, lags.flatten()).unflatten(-1, lags.shape)
    if alpha is not None:
        matrix = alpha[..., :, None] * matrix
    if beta is not None:
        matrix = matrix * beta[..., None, :]
    return matrix


def lag_linear(
    x: Tensor,
    k: Tensor,
    alpha: Tensor | None = None,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """Compute y = W x + bias with the dense matrix of `lag_matrix`.

    Args:
        x, k, alpha, beta, bias: As for `lagkernels.lag_linear`: [..., L], [L+H-1], [H], [L], [H].

    Returns:
        y, [..., H].
    """
    # onnxruntime requires all ellipses of an equation to have the same rank.
    equation = {1: "hl,...l->...h", 2: "chl,...cl->...ch"}.get(k.dim(), "...hl,...l->...h")
    y = torch.einsum(equation, lag_matrix(k, x.shape[-1], alpha, beta), x)
    return y if bias is None else y + bias


def lag_maps(
    x: Tensor,
    k: Tensor,
    alpha: Tensor | None = None,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
) -> Tensor:
    """Compute y[m] = activation(Σ_n W[m, n] x[n] + bias[m]) with dense matrices.

    Args:
        x, k, alpha, beta, bias: As for `lagkernels.lag_maps`: [..., N, L], [M, N, L+H-1],
            [M, N, H], [M, N, L], [M, H].
        activation: None, "gelu" or "relu".

    Returns:
        y, [..., M, H].
    """
    equations = {3: "mnhl,...nl->...mh", 4: "cmnhl,...cnl->...cmh"}
    equation = equations.get(k.dim(), "...mnhl,...nl->...mh")
    z = torch.einsum(equation, lag_matrix(k, x.shape[-1], alpha, beta), x)
    return ACTIVATIONS[activation](z if bias is None else z + bias)
