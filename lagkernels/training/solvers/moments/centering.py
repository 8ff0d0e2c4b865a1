"""The moments of centred and of noise-augmented windows, from those of the raw windows."""

import torch
from torch import Tensor

from lagkernels.training.solvers.moments.window_sums import Moments


def center_moments(
    moments: Moments, lookback: int, center_index: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Subtract one feature from the lags and the targets.

    Args:
        moments: The moments of the raw windows.
        lookback: The number of most recent lags to keep.
        center_index: The feature to subtract. The next feature, uncentred, is X's last column.

    Returns:
        XᵀX [lookback + 1, lookback + 1], XᵀY [lookback + 1, steps] and diag(YᵀY) [steps].
    """
    scale_index = center_index + 1
    xe, ee, ey = moments.xe[:lookback], moments.ee, moments.ey
    lag_center, center_square = xe[:, center_index], ee[center_index, center_index]
    center_scale = ee[center_index, scale_index]
    xx = moments.xx.new_empty(lookback + 1, lookback + 1)
    torch.sub(moments.xx[:lookback, :lookback], lag_center[:, None], out=xx[:-1, :-1])
    xx[:-1, :-1] -= lag_center - center_square
    xx[-1, :-1] = xx[:-1, -1] = xe[:, scale_index] - center_scale
    xx[-1, -1] = ee[scale_index, scale_index]
    lag_target = moments.xy[:lookback] - lag_center[:, None] - (ey[center_index] - center_square)
    xy = torch.cat((lag_target, ey[None, scale_index] - center_scale))
    return xx, xy, moments.yy - 2 * ey[center_index] + center_square


def compute_frequency_noise(xx: Tensor) -> Tensor:
    """Return the expected increase [L, L] of xx = XᵀX when each rFFT bin is scaled by 1 + N(0, 1).

    It equals Σ P XᵀX P over the projectors P onto the bins: the mean of each wrapped diagonal plus
    that of each wrapped antidiagonal. That sum counts the DC and Nyquist bins twice.
    """
    size = len(xx)

    def average_wrapped_diagonals(matrix: Tensor) -> Tensor:
        means = matrix.repeat(1, 2).as_strided((size, size), (2 * size + 1, 1)).mean(0)
        return means.repeat(2)[1:].unfold(0, size, 1).flip(0)

    noise_gram = (
        average_wrapped_diagonals(xx) + average_wrapped_diagonals(xx.flip(0)).flip(0) - xx.mean()
    )
    if size % 2 == 0:
        nyquist = xx.new_tensor([1, -1]).repeat(size // 2)
        noise_gram.addr_(nyquist * (nyquist @ xx @ nyquist) / size**2, nyquist, alpha=-1)
    return noise_gram
