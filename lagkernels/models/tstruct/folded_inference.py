"""Inference of TStruct's first layer with premultiplied weights.

Without dropout the rows of the mixing matrix sum to 1, so mixing commutes with the embedding and
the projection, and can be applied to the input patches. The remaining layers are linear except for
one GELU, so the matrices on each side of it are premultiplied. A one-layer model then needs under
half the arithmetic.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lagkernels.models.tstruct.encoder import EncoderLayer
from lagkernels.nn import PCAHead, StructureMixer
from lagkernels.nn.fusion import is_fusable
from lagkernels.ops.linear import fused_linear
from lagkernels.utils.derived_weights import get_derived_weights
from lagkernels.utils.graph_capture import is_capturing_graph

torch.fx.wrap("fused_linear")


def apply_folded_layer(patches: Tensor, embedding: nn.Linear, layer: Any) -> Tensor | None:
    """Compute layer(embedding(patches)) with premultiplied weights.

    Args:
        patches: [..., channels, patches, patch].
        embedding: The patch embedding.
        layer: The first `EncoderLayer`, or the module that replaced it.

    Returns:
        [..., channels, patches, width], or None if a module is in training mode or is not fusable.
    """
    if not _is_foldable(embedding, layer):
        return None
    mixed, hidden, z_weight = _compute_activations(patches, embedding, layer)
    z = fused_linear(mixed, z_weight, layer.mixer.projection.bias, backend=layer.backend)
    return fused_linear(hidden, layer.narrow.weight, layer.narrow.bias, z, backend=layer.backend)


def compute_folded_forecast(
    patches: Tensor, embedding: nn.Linear, layer: Any, head: Any
) -> Tensor | None:
    """Compute head(layer(embedding(patches))), with the head's matrix premultiplied too.

    Args:
        patches: [..., channels, patches, patch].
        embedding: The patch embedding.
        layer: The only `EncoderLayer`, or the module that replaced it.
        head: The forecast head.

    Returns:
        [..., channels, horizon], or None if a module is in training mode or is not fusable, or if
        the batch is too small to amortize the premultiplication.
    """
    # Folding the head costs about as much as one series per row of its matrix. A captured graph
    # must accept every batch size, so it cannot branch on it.
    if (
        is_capturing_graph(patches)
        or not is_fusable(head, PCAHead)
        or math.prod(patches.shape[:-2]) < head.out_features + math.prod(head.down.shape[:2])
        or not (is_fusable(head.base) and _is_foldable(embedding, layer))
    ):
        return None
    mixed, hidden, z_weight = _compute_activations(patches, embedding, layer)
    z_bias, narrow, backend = layer.mixer.projection.bias, layer.narrow, layer.backend

    def fold_head() -> tuple[Tensor, ...]:
        head_by_patch = head.get_projection().unflatten(1, (-1, len(z_weight)))
        return (
            fused_linear(head_by_patch, z_weight.T, backend=backend).flatten(1),
            fused_linear(head_by_patch, narrow.weight.T, backend=backend).flatten(1),
            head_by_patch.sum(1) @ (z_bias + narrow.bias),
        )

    sources = z_weight, z_bias, narrow.weight, narrow.bias, head.base.weight, head.down
    patch_weight, hidden_weight, bias = get_derived_weights(layer, "head", fold_head, sources)
    projected = fused_linear(mixed.flatten(-2), patch_weight, bias, backend=backend)
    projected = fused_linear(hidden.flatten(-2), hidden_weight, None, projected, backend=backend)
    forecast: Tensor = head.apply_adaptation(projected)
    return forecast


def _is_foldable(embedding: nn.Linear, layer: Any) -> bool:
    return (
        is_fusable(layer, EncoderLayer)
        and is_fusable(mixer := layer.mixer, StructureMixer)
        and not (layer.training or mixer.training)
        and all(map(is_fusable, (embedding, mixer.projection, layer.widen, layer.narrow)))
        and embedding.bias is None
    )


def _compute_activations(
    patches: Tensor, embedding: nn.Linear, layer: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """Return `mixed`, the MLP's hidden features, and the weight that maps `mixed` to its input.

    `mixed` holds the mixed patches, followed by the patches themselves if the mixer has a residual.
    """
    mixer, widen, embedding_weight = layer.mixer, layer.widen, embedding.weight
    projection = mixer.projection
    mixed = mixer.mix_values(F.linear(patches.mean(-2), embedding_weight), patches)
    if layer.has_mixer_residual:
        mixed = torch.cat([mixed, patches], -1)

    def fold_layer() -> tuple[Tensor, ...]:
        z_weight = projection.weight @ embedding_weight
        if layer.has_mixer_residual:
            z_weight = torch.cat([z_weight, embedding_weight], 1)
        hidden_bias = F.linear(projection.bias, widen.weight, widen.bias)
        return z_weight, widen.weight @ z_weight, hidden_bias

    sources = embedding_weight, projection.weight, projection.bias, widen.weight, widen.bias
    name = "layer with residual" if layer.has_mixer_residual else "layer"
    z_weight, hidden_weight, hidden_bias = get_derived_weights(layer, name, fold_layer, sources)
    hidden = fused_linear(
        mixed, hidden_weight, hidden_bias, activation="gelu", backend=layer.backend
    )
    return mixed, hidden, z_weight
