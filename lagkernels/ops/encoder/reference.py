"""The fused encoder layer in plain PyTorch."""

from typing import Any

from torch import Tensor

from lagkernels.ops.linear.reference import fused_linear
from lagkernels.ops.mix.reference import basis_mix


def apply_encoder_layer(
    tensors: Any,
    has_mixer_residual: bool,
    embedding_dropout_p: float,
    mixer_dropout_p: float,
    mlp_dropout_p: float,
) -> Tensor:
    """As `lagkernels.ops.encoder.apply_encoder_layer`, on the tensors (x, *parameters, seed)."""
    x, prior, bases, *dense_parameters, seed = tensors
    embedding, router_input, router_output, projection, widen, narrow = zip(
        dense_parameters[::2], dense_parameters[1::2], strict=True
    )
    seeds = iter(() if seed is None else seed)

    def take_dropout_options(dropout_p: float) -> dict[str, Any]:
        return {"dropout_p": dropout_p, "seed": next(seeds)} if dropout_p else {}

    if embedding[0] is not None:
        x = fused_linear(x, *embedding, **take_dropout_options(embedding_dropout_p))
    logits = prior + fused_linear(fused_linear(x.mean(-2), *router_input).tanh(), *router_output)
    values = fused_linear(x, *projection)
    z = basis_mix(logits, bases, values, **take_dropout_options(mixer_dropout_p))
    z = z + x if has_mixer_residual else z
    hidden = fused_linear(z, *widen, activation="gelu", **take_dropout_options(mlp_dropout_p))
    return z + fused_linear(hidden, *narrow, **take_dropout_options(mlp_dropout_p))
