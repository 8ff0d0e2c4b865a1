"""The causal convolution on a GPU, where it needs no kernel of its own."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lagkernels.ops.common.arguments import apply_autocast, validate_tensors
from lagkernels.ops.conv.problem import TENSOR_TYPES, build_problem
from lagkernels.ops.lag import lag_linear

MAX_SHORT_TAP_COUNT = 64
"""Up to this K, direct sums take fewer operations than the lag op's FFT of the whole row."""

_MAX_LAG_OP_LENGTH = 4096  # above this, the lag op may have only routes that cost O(L²)


def convolve_long_filter(x: Tensor, k: Tensor, bias: Tensor | None, backend: str | None) -> Tensor:
    """Run `causal_conv` as the lag op, or by `torch.fft` if L is large and `backend` is None."""
    tensors, is_autocast = apply_autocast((x, k, bias), False)
    dtype = validate_tensors(TENSOR_TYPES, tensors, is_autocast).dtype
    problem = build_problem(tensors)
    length, tap_count = problem.length, problem.tap_count
    if backend is None and length > _MAX_LAG_OP_LENGTH and problem.row_count:
        return _convolve_by_fft(x, k, bias).to(dtype)
    # One operator per channel, with zero weights on the future.
    lag_weights = F.pad(k, (length - 1, length - tap_count))
    step_bias = bias if bias is None else bias.unsqueeze(-1).expand(-1, length)
    return lag_linear(x, lag_weights, bias=step_bias, backend=backend)


def _convolve_by_fft(x: Tensor, k: Tensor, bias: Tensor | None) -> Tensor:
    """Computes in float64, so that a filter of a wide range needs no amplification guard."""
    length = x.shape[-1]
    size = _MAX_LAG_OP_LENGTH
    while size < length + k.shape[-1] - 1:
        size *= 2
    spectrum = torch.fft.rfft(x.double(), size) * torch.fft.rfft(k.double(), size)
    y: Tensor = torch.fft.irfft(spectrum, size)[..., :length]
    return y.contiguous() if bias is None else y + bias.unsqueeze(-1)
