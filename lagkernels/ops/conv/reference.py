"""The causal convolution in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lagkernels.utils.torch_compat import is_tracing_or_transforming

_MAX_CHUNK_ROWS = 1024


def causal_conv(x: Tensor, k: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute y[c, t] = Σ_s k[c, s] * x[c, t - s] + bias[c], for s <= t.

    Args:
        x: [..., C, L].
        k: [C, K], with K <= L.
        bias: [C], or None.

    Returns:
        y, [..., C, L].
    """
    channel_count, tap_count = k.shape
    padded = F.pad(x.reshape(-1, channel_count, x.shape[-1]), (tap_count - 1, 0))
    weight = k.flip(-1).unsqueeze(1)
    # On a CPU, conv1d sums the parameters' gradients sequentially, which loses accuracy.
    is_chunked = x.is_cpu and not is_tracing_or_transforming() and len(padded) > _MAX_CHUNK_ROWS
    chunks = padded.split(_MAX_CHUNK_ROWS) if is_chunked else [padded]
    outputs = [F.conv1d(chunk, weight, groups=channel_count) for chunk in chunks]
    y = (torch.cat(outputs) if is_chunked else outputs[0]).view_as(x)
    return y if bias is None else y + bias.unsqueeze(-1)
