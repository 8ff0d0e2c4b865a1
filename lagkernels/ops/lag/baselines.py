"""The lag op by PyTorch's fastest own means, for the demo and the benchmarks to compare with."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from lagkernels.utils.torch_compat import get_onednn_linear_ops


@functools.cache
def _find_fft_size(lag_count: int) -> int:
    sizes: list[int] = [
        2**a * 3**b * 5**c for a in range(1, 25) for b in range(3) for c in range(2)
    ]
    return min(size for size in sizes if size >= lag_count)


def compute_lag_maps_by_fft(
    x: Tensor, k: Tensor, alpha: Tensor, beta: Tensor, bias: Tensor
) -> Tensor:
    """Compute `lag_maps` with `torch.fft`.

    Args:
        x: [rows, N, L]. A variable axis C may follow `rows`, and then leads each parameter.
        k: [M, N, L+H-1].
        alpha: [M, N, H].
        beta: [M, N, L].
        bias: [M, H].

    Returns:
        [rows, M, H], in the dtype of `x`.
    """
    lookback, lag_count = x.shape[-1], k.shape[-1]
    fft_size = _find_fft_size(lag_count)
    compute_dtype = torch.promote_types(x.dtype, torch.float32)
    spectrum = torch.fft.rfft(k.to(compute_dtype), fft_size)
    # Each pair of maps has its own scales, and so its own transforms. Chunks keep those in cache.
    chunk_values = 2**27 if x.is_cuda else 2**19
    outputs = []
    for chunk in x.split(max(8, chunk_values // (k[..., 0].numel() * fft_size))):
        scaled = chunk.unsqueeze(-3).to(compute_dtype) * beta
        convolution = torch.fft.irfft(torch.fft.rfft(scaled, fft_size) * spectrum, fft_size)
        outputs.append((convolution[..., lookback - 1 : lag_count] * alpha).sum(-2) + bias)
    return torch.cat(outputs).to(x.dtype)


def create_onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Callable[[], Tensor]:
    """Pack `weight` for oneDNN, and return a function that computes `x @ weight.T + bias`.

    Args:
        x: [rows, inputs], on the CPU.
        weight: [outputs, inputs].
        bias: [outputs], or None.
    """
    pack_weight, run_linear = get_onednn_linear_ops()
    packed_weight = pack_weight(weight.contiguous(), len(x))
    return lambda: run_linear(x, packed_weight, bias, "none", [], "")
