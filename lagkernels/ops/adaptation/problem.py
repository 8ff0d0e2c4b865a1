"""The sizes of one channel adaptation call, validated from its arguments."""

import math
from typing import Any, NamedTuple

import torch


class AdaptationProblem(NamedTuple):
    """Kernels view `projected` as [row_count, output_size + basis_count · rank]."""

    row_count: int
    channel_count: int
    basis_count: int
    rank: int
    output_size: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def saved_shape(self) -> None:
        """Nothing is saved: backward recomputes the low-rank coefficients."""

    def get_unsupported_reason(self, route: str) -> str | None:
        if self.dtype.itemsize == 2:
            return "the channel adaptation kernel supports only float32 and float64"
        return None


def build_problem(tensors: Any) -> AdaptationProblem:
    """Return the problem of the tensors (projected, weights, up).

    Raises:
        ValueError: If a shape is invalid.
    """
    projected, weights, up = tensors
    if up.dim() != 3 or up.numel() == 0 or weights.shape[1:] != up.shape[:1]:
        raise ValueError(
            f"weights and up have shapes {list(weights.shape)} and {list(up.shape)}; expected "
            "[channels, bases] and [bases, rank, outputs], with no size of 0 in up"
        )
    basis_count, rank, output_size = up.shape
    channel_count, feature_count = len(weights), output_size + basis_count * rank
    if projected.shape[-2:] != (channel_count, feature_count):
        raise ValueError(
            f"projected has shape {list(projected.shape)}; expected "
            f"[..., {channel_count}, {feature_count}]"
        )
    shape = (*projected.shape[:-1], output_size)
    return AdaptationProblem(
        math.prod(shape[:-1]), channel_count, basis_count, rank, output_size, projected.dtype, shape
    )
