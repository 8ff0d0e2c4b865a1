"""One layer of TStruct's encoder as one CPU op, for internal use by that model."""

import torch
from torch import Tensor

from lagkernels.ops.common.dispatch import Op
from lagkernels.ops.common.dropout import SEED_LIMIT
from lagkernels.ops.common.interfaces import Tensors
from lagkernels.ops.encoder import reference
from lagkernels.ops.encoder.problem import PARAMETER_NAMES, build_problem

ENCODER_OP = Op(
    "encoder",
    tensor_types={
        name: "Tensor?" if name.endswith(("bias", "embedding_weight", "seed")) else "Tensor"
        for name in ("x", *PARAMETER_NAMES, "seed")
    },
    option_types={
        "has_mixer_residual": "bool",
        "embedding_dropout_p": "float",
        "mixer_dropout_p": "float",
        "mlp_dropout_p": "float",
    },
    route_modules={"cpu": "lagkernels.ops.encoder.cpu"},
    build_problem=build_problem,
    reference=reference.apply_encoder_layer,
    find_batch_axes=lambda tensors, *_: ((0,), tensors[0].dim() - 3),
)


def apply_encoder_layer(
    x: Tensor,
    parameters: Tensors,
    *,
    has_mixer_residual: bool,
    embedding_dropout_p: float = 0.0,
    mixer_dropout_p: float = 0.0,
    mlp_dropout_p: float = 0.0,
    backend: str | None = None,
) -> Tensor:
    """Apply an optional embedding, the structure mixer and the residual MLP.

    The dropout masks equal those of `fused_linear` and `basis_mix`, called in that order.

    Args:
        x: [..., channels, patches, features], in float32 or float64.
        parameters: The tensors of `problem.PARAMETER_NAMES`. Each bias may be None, and so may the
            embedding's weight if x is already embedded.
        has_mixer_residual: Whether the mixer's input is added to its output.
        embedding_dropout_p: The dropout probability after the embedding.
        mixer_dropout_p: The dropout probability of the mixing matrix.
        mlp_dropout_p: The dropout probability after each layer of the MLP.
        backend: "cpu" or "reference". None selects the fastest.

    Returns:
        [..., channels, patches, width].

    Raises:
        ValueError: For a wrong shape or option.
        TypeError: For a wrong dtype.
    """
    mask_count = bool(embedding_dropout_p) + bool(mixer_dropout_p) + 2 * bool(mlp_dropout_p)
    seed = torch.randint(SEED_LIMIT, (mask_count,), device=x.device) if mask_count else None
    options = has_mixer_residual, embedding_dropout_p, mixer_dropout_p, mlp_dropout_p
    return ENCODER_OP((x, *parameters, seed), options, backend)
