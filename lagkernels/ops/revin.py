"""RevIN's standardization on the C++ kernel of csrc/revin. It has no gradient, so it is no `Op`."""

import torch
from torch import Tensor

from lagkernels.ops.common import backends


def standardize_windows(
    x: Tensor, eps: float, divisor: int
) -> tuple[Tensor, Tensor, Tensor] | None:
    """Standardize each window and channel over time.

    Args:
        x: [..., lookback, channels], in float32 or float64 on the CPU.
        eps: Added to the variance.
        divisor: Of the sum of squares.

    Returns:
        (x - mean) / std with time innermost in memory, and the mean and the standard deviation as
        [..., 1, channels]. None if x has no dense values or the native module is unavailable.
    """
    if x.layout is not torch.strided or backends.get_unavailable_reason("cpu"):
        return None
    from lagkernels import _native

    rows = x.mT.contiguous()
    if rows.is_neg() or not (address := rows.data_ptr()) or not rows.numel():
        return None
    *batch_shape, channel_count, length = rows.shape
    z, mean = torch.empty_like(rows), x.new_empty((*batch_shape, 1, channel_count))
    std = torch.empty_like(mean)
    _native.standardize_rows(
        mean.numel(),
        length,
        divisor,
        eps,
        x.dtype is torch.float64,
        torch.get_num_threads(),
        address,
        z.data_ptr(),
        mean.data_ptr(),
        std.data_ptr(),
    )
    return z.mT, mean, std
