"""An encoder layer as one CPU op, if skipping its submodules changes nothing."""

from typing import Any

from torch import Tensor, nn

from lagkernels.models.tstruct.encoder import EncoderLayer
from lagkernels.nn import StructureMixer
from lagkernels.nn.fusion import is_fusable, supports_cpu_fusion
from lagkernels.ops.encoder import apply_encoder_layer

_ROUTER_CLASSES = nn.Linear, nn.Tanh, nn.Linear


def apply_fused_layer(
    layer: Any, x: Tensor, embedding: nn.Linear | None = None, embedding_dropout_p: float = 0.0
) -> Tensor | None:
    """Compute layer(x), or layer(dropout(embedding(x))), with one op.

    Args:
        layer: An `EncoderLayer`, or the module that replaced it.
        x: [..., channels, patches, features].
        embedding: The patch embedding, or None if x is already embedded.
        embedding_dropout_p: The dropout probability after `embedding`.

    Returns:
        [..., channels, patches, width], or None if x is not supported or a module is not fusable.
    """
    if (
        not is_fusable(layer, EncoderLayer)
        or not supports_cpu_fusion(x, layer.backend)
        or not is_fusable(mixer := layer.mixer, StructureMixer)
        or mixer.backend != layer.backend
        or not is_fusable(mixer.router, nn.Sequential)
        or len(router := list(mixer.router)) != len(_ROUTER_CLASSES)
        or not all(map(is_fusable, router, _ROUTER_CLASSES))
    ):
        return None
    linears = mixer.projection, layer.widen, layer.narrow
    if not (all(map(is_fusable, linears)) and (embedding is None or is_fusable(embedding))):
        return None
    parameters = [mixer.prior, mixer.bases]
    for linear in embedding, router[0], router[2], *linears:
        parameters += (None, None) if linear is None else (linear.weight, linear.bias)
    return apply_encoder_layer(
        x,
        parameters,
        has_mixer_residual=layer.has_mixer_residual,
        embedding_dropout_p=embedding_dropout_p,
        mixer_dropout_p=mixer.dropout if mixer.training else 0.0,
        mlp_dropout_p=layer.dropout if layer.training else 0.0,
        backend=layer.backend,
    )
