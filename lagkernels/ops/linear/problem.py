"""The sizes of one fused linear call, validated from its arguments."""

import math
from typing import NamedTuple

import torch

from lagkernels.ops.common.activations import validate_activation
from lagkernels.ops.common.interfaces import Tensors


class LinearProblem(NamedTuple):
    """Kernels view x as [row_count, input_size] and y as [row_count, output_size]."""

    row_count: int
    input_size: int
    output_size: int
    activation: str | None
    dropout_p: float
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def saved_shape(self) -> tuple[int, ...] | None:
        """Forward saves the activation's slope times the mask. A mask alone is regenerated."""
        return None if self.activation is None else self.shape

    def get_unsupported_reason(self, route: str) -> str | None:
        if self.dtype.itemsize == 2:
            return "the fused linear layer supports only float32 and float64 on a CPU"
        return None


def build_problem(tensors: Tensors, activation: str | None, dropout_p: float) -> LinearProblem:
    """Return the problem of the tensors (x, weight, bias, residual, seed).

    Raises:
        ValueError: If a shape or an option is invalid.
    """
    x, weight, bias, residual, _ = tensors
    assert x is not None
    assert weight is not None
    validate_activation(activation)
    if weight.dim() != 2 or x.shape[-1:] != weight.shape[1:] or weight.numel() == 0:
        raise ValueError(
            f"weight has shape {list(weight.shape)}; expected [outputs, inputs], neither 0, for x "
            f"[..., inputs] of shape {list(x.shape)}"
        )
    output_size, input_size = weight.shape
    shape = (*x.shape[:-1], output_size)
    for name, tensor, expected_shape in (
        ("bias", bias, (output_size,)),
        ("residual", residual, shape),
    ):
        if tensor is not None and tuple(tensor.shape) != expected_shape:
            raise ValueError(
                f"{name} has shape {list(tensor.shape)}; expected {list(expected_shape)}"
            )
    row_count = math.prod(shape[:-1])
    return LinearProblem(row_count, input_size, output_size, activation, dropout_p, x.dtype, shape)
