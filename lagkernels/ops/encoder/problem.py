"""The sizes of one fused encoder layer call, validated from its arguments."""

import math
from typing import Any, NamedTuple

import torch

from lagkernels.ops.common.dropout import validate_probability
from lagkernels.ops.common.sizes import ceil_div

DENSE_LAYER_NAMES = ("embedding", "router_input", "router_output", "projection", "widen", "narrow")
PARAMETER_NAMES = (
    "prior",
    "bases",
    *(f"{layer}_{name}" for layer in DENSE_LAYER_NAMES for name in ("weight", "bias")),
)
"""The op's tensors between x and the seeds."""


class EncoderProblem(NamedTuple):
    """Kernels view x as [series_count, patch_count, input_size]."""

    series_count: int
    channel_count: int
    patch_count: int
    input_size: int
    layer_sizes: tuple[int, int, int, int]
    """The width, the MLP's hidden size, the router's hidden size and the number of bases."""
    has_embedding: bool
    has_mixer_residual: bool
    dropout_ps: tuple[float, ...]
    """Of the embedding, the mixer, `widen` and `narrow`."""
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def saved_strides(self) -> list[int]:
        """A row stride for each of `layer_sizes`: odd multiples of 16 avoid cache conflicts."""
        return [(ceil_div(size, 16) | 1) * 16 for size in self.layer_sizes]

    @property
    def saved_shape(self) -> tuple[int, int]:
        """The size of `Activations` in csrc/encoder/pass.h."""
        width, hidden, router, bases = self.saved_strides
        patch_size = (2 + self.has_embedding) * width + 2 * hidden
        return self.series_count, self.patch_count * patch_size + width + router + bases

    def get_unsupported_reason(self, route: str) -> str | None:
        if self.dtype.itemsize == 2:
            return "the fused encoder layer supports only float32 and float64"
        return None


def build_problem(
    tensors: Any,
    has_mixer_residual: bool,
    embedding_dropout_p: float,
    mixer_dropout_p: float,
    mlp_dropout_p: float,
) -> EncoderProblem:
    """Return the problem of the tensors (x, *PARAMETER_NAMES, seed).

    Raises:
        ValueError: If a shape or an option is invalid.
    """
    x, *parameter_values, seed = tensors
    parameters = dict(zip(PARAMETER_NAMES, parameter_values, strict=True))
    if x.dim() < 3 or 0 in x.shape[-3:]:
        raise ValueError(
            f"x has shape {list(x.shape)}; expected [..., channels, patches, features]"
        )
    channel_count, patch_count, input_size = x.shape[-3:]
    has_embedding = parameters["embedding_weight"] is not None
    width = len(parameters["embedding_weight"]) if has_embedding else input_size
    hidden_size, router_size, basis_count = (
        len(parameters[name]) for name in ("widen_weight", "router_input_weight", "bases")
    )
    expected_shapes: dict[str, tuple[int, ...]] = {
        "prior": (channel_count, basis_count),
        "bases": (basis_count, patch_count, patch_count),
    }
    output_sizes = width, router_size, basis_count, width, hidden_size, width
    input_sizes = input_size, width, router_size, width, width, hidden_size
    for layer, *shape in zip(DENSE_LAYER_NAMES, output_sizes, input_sizes, strict=True):
        expected_shapes |= {f"{layer}_weight": tuple(shape), f"{layer}_bias": (shape[0],)}
    for name, tensor in parameters.items():
        if tensor is not None and (tensor.shape != expected_shapes[name] or tensor.numel() == 0):
            raise ValueError(
                f"{name} has shape {list(tensor.shape)}; expected {list(expected_shapes[name])} "
                f"with no size of 0, for x of shape {list(x.shape)}"
            )
    if not has_embedding and (parameters["embedding_bias"] is not None or embedding_dropout_p):
        raise ValueError("embedding_bias or embedding_dropout_p is set without embedding_weight")

    dropout_ps = embedding_dropout_p, mixer_dropout_p, mlp_dropout_p, mlp_dropout_p
    for dropout_p in dropout_ps:
        validate_probability(dropout_p)
    seed_count = sum(map(bool, dropout_ps))
    if seed_count and (seed is None or (seed.shape, seed.dtype) != ((seed_count,), torch.int64)):
        raise ValueError(f"seed is {seed!r}; expected {seed_count} int64 values, one for each mask")
    return EncoderProblem(
        series_count=math.prod(x.shape[:-2]),
        channel_count=channel_count,
        patch_count=patch_count,
        input_size=input_size,
        layer_sizes=(width, hidden_size, router_size, basis_count),
        has_embedding=has_embedding,
        has_mixer_residual=has_mixer_residual,
        dropout_ps=dropout_ps,
        dtype=x.dtype,
        shape=(*x.shape[:-1], width),
    )
