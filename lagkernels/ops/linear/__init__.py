"""A linear layer fused with its activation, dropout and residual, for internal use by the models.

On a CPU, generating and applying dropout masks takes as long as the matrix products. On a GPU it
does not, so there the layer uses torch's own ops.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lagkernels.ops.common.activations import ACTIVATIONS
from lagkernels.ops.common.dispatch import Op
from lagkernels.ops.common.dropout import draw_seed
from lagkernels.ops.linear import reference
from lagkernels.ops.linear.problem import build_problem


def _run_reference(tensors: Any, activation: str | None, dropout_p: float) -> Tensor:
    return reference.fused_linear(*tensors, activation=activation, dropout_p=dropout_p)


LINEAR_OP = Op(
    "linear",
    tensor_types={
        "x": "Tensor",
        "weight": "Tensor",
        "bias": "Tensor?",
        "residual": "Tensor?",
        "seed": "Tensor?",
    },
    option_types={"activation": "str?", "dropout_p": "float"},
    route_modules={"cpu": "lagkernels.ops.linear.cpu"},
    build_problem=build_problem,
    reference=_run_reference,
    find_batch_axes=lambda tensors, *_: ((0, 3), tensors[0].dim() - 1),
)


def fused_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str | None = None,
    dropout_p: float = 0.0,
    backend: str | None = None,
) -> Tensor:
    """Compute residual + dropout(activation(F.linear(x, weight, bias))).

    Args:
        x: The input, [..., I].
        weight: [O, I].
        bias: [O], or None.
        residual: [..., O], or None.
        activation: None, "gelu" or "relu".
        dropout_p: The dropout probability. Pass 0 in eval mode.
        backend: The model's back end. Half precision, autocast and GPUs always use torch's ops.

    Returns:
        A tensor of shape [..., O].

    Raises:
        ValueError: For a wrong shape or option, on the fused path.
        TypeError: For a wrong dtype, on the fused path.
    """
    if (
        x.is_cpu
        and x.dtype.itemsize > 2
        and backend not in ("triton", "cuda")
        and not torch.is_autocast_enabled("cpu")
    ):
        tensors = x, weight, bias, residual, draw_seed(dropout_p, x)
        return LINEAR_OP(tensors, (activation, dropout_p), backend)
    y = F.dropout(ACTIVATIONS[activation](F.linear(x, weight, bias)), dropout_p)
    return y if residual is None else residual + y
