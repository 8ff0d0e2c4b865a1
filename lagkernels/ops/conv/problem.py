"""The sizes of one causal convolution, validated from its arguments."""

import math
from typing import Any, NamedTuple

import torch

from lagkernels.ops.common.interfaces import Tensors

TENSOR_TYPES = {"x": "Tensor", "k": "Tensor", "bias": "Tensor?"}


class ConvProblem(NamedTuple):
    """Kernels view x and y as [row_count, channel_count, length]."""

    row_count: int
    channel_count: int
    length: int
    tap_count: int
    dtype: torch.dtype
    """The dtype of x and y. Under autocast the parameters are float32."""
    shape: tuple[int, ...]

    @property
    def saved_shape(self) -> None:
        """Nothing is saved."""

    def get_unsupported_reason(self, route: str) -> str | None:
        return None


def find_batch_axes(tensors: Any) -> tuple[tuple[int, ...], int]:
    """Return the indices of the batched tensors, and the number of batch axes."""
    return (0,), tensors[0].dim() - 2


def build_problem(tensors: Tensors) -> ConvProblem:
    """Return the problem of the tensors (x, k, bias).

    Raises:
        ValueError: If a shape is invalid.
    """
    x, k, bias = tensors
    assert x is not None
    assert k is not None
    if k.dim() != 2 or k.numel() == 0:
        raise ValueError(f"k has shape {list(k.shape)}; expected [C, K] with C and K at least 1")
    channel_count, tap_count = k.shape
    if x.dim() < 2 or x.shape[-2] != channel_count or x.shape[-1] < tap_count:
        raise ValueError(
            f"x has shape {list(x.shape)}; expected [..., {channel_count}, L] with L at least "
            f"{tap_count}, for k of shape {list(k.shape)}"
        )
    if bias is not None and tuple(bias.shape) != (channel_count,):
        raise ValueError(f"bias has shape {list(bias.shape)}; expected {[channel_count]}")
    row_count = math.prod(x.shape[:-2])
    return ConvProblem(row_count, channel_count, x.shape[-1], tap_count, x.dtype, tuple(x.shape))
