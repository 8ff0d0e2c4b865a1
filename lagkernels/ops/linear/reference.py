"""The fused linear layer in plain PyTorch."""

import torch.nn.functional as F
from torch import Tensor

from lagkernels.ops.common.activations import ACTIVATIONS
from lagkernels.ops.common.dropout import apply_dropout


def fused_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    seed: Tensor | None = None,
    *,
    activation: str | None = None,
    dropout_p: float = 0.0,
) -> Tensor:
    """As `lagkernels.ops.linear.fused_linear`, with the dropout mask of the int64 `seed`."""
    y = apply_dropout(
        ACTIVATIONS[activation](F.linear(x, weight, bias)), dropout_p, seed, row_axis_count=1
    )
    return y if residual is None else residual + y
