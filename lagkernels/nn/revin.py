"""Reversible instance normalisation (Kim et al., 2022)."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from lagkernels.nn.fusion import supports_cpu_fusion
from lagkernels.ops.revin import standardize_windows
from lagkernels.utils.torch_compat import is_tracing_or_transforming

torch.fx.wrap("_normalize_windows")


class WindowStatistics(NamedTuple):
    """The mean and standard deviation of each window and channel, both [..., 1, channels]."""

    mean: Tensor
    std: Tensor


class RevIN(nn.Module):
    """Standardises each window over time, and restores its mean and scale on a forecast.

        z, statistics = revin(x)                      # x [..., lookback, channels]
        y = revin.restore(forecast(z), statistics)    # y [..., horizon, channels]

    It has no parameters and no state. Gradients propagate through the statistics, so a model's
    Jacobian is exact.

    Args:
        eps: Added to the variance: std = √(variance + eps).
        unbiased: Whether to divide the sum of squares by lookback - 1, not lookback.

    Raises:
        ValueError: If `eps` is not positive.
    """

    def __init__(self, *, eps: float = 1e-5, unbiased: bool = False) -> None:
        super().__init__()
        if not eps > 0:
            raise ValueError(f"eps is {eps!r}; expected a positive number")
        self.eps, self.unbiased = eps, unbiased

    def forward(self, x: Tensor) -> tuple[Tensor, WindowStatistics]:
        """Standardise each window and channel over time.

        Args:
            x: [..., lookback, channels].

        Returns:
            (x - mean) / std, and the statistics to pass to `restore`.
        """
        z, mean, std = _normalize_windows(x, self.eps, self.unbiased)
        return z, WindowStatistics(mean, std)

    def restore(self, y: Tensor, statistics: WindowStatistics) -> Tensor:
        """Invert the standardisation on a forecast.

        Args:
            y: [..., horizon, channels].
            statistics: Returned by `forward` for the same windows.

        Returns:
            y * std + mean.
        """
        # `torch.addcmul` is four times slower with two broadcast arguments.
        return (y * statistics.std).add_(statistics.mean)

    def extra_repr(self) -> str:
        return f"eps={self.eps}, unbiased={self.unbiased}"


def _normalize_windows(x: Tensor, eps: float, unbiased: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Return the standardised windows, their mean and their standard deviation."""
    length = x.shape[-2]
    divisor = max(length - int(unbiased), 1)
    if not (is_tracing_or_transforming() or (torch.is_grad_enabled() and x.requires_grad)):
        if (
            supports_cpu_fusion(x, None)
            and x.is_floating_point()
            and (result := standardize_windows(x, eps, divisor))
        ):
            return result
        # layer_norm's overhead per window makes it slower on a large batch of short windows.
        is_inference = not torch.is_grad_enabled() and x.dtype.itemsize > 2
        if is_inference and (length >= 256 or x.numel() <= 1 << 16):
            return _normalize_fused(x, eps, length, divisor / length)
    # Two separate reductions are several times as fast as `torch.var_mean` on a CPU.
    mean = x.mean(-2, keepdim=True)
    centered = x - mean
    # The squares can overflow float16.
    upcast = centered.float() if x.dtype == torch.float16 else centered
    std = ((upcast * upcast).sum(-2, keepdim=True) / divisor + eps).sqrt().to(x.dtype)
    return centered / std, mean, std


def _normalize_fused(
    x: Tensor, eps: float, length: int, ratio: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Normalise with one op in place of eight. Its statistics are not differentiable.

    `ratio` is the variance's divisor over `length`.
    """
    gain = None if ratio == 1 else x.new_full((length,), ratio**0.5)
    z, mean, inverse_std = torch.native_layer_norm(x.mT, (length,), gain, None, eps * ratio)
    std = (inverse_std if ratio == 1 else inverse_std * ratio**0.5).reciprocal_()
    return z.mT, mean.mT, std.mT
