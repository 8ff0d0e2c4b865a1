"""A module that holds the parameters of the causal convolution."""

import torch
from torch import Tensor, nn
from torch.types import Device

from lagkernels.ops.conv import causal_conv
from lagkernels.utils.validation import validate_sizes

torch.fx.wrap("causal_conv")
torch.fx.wrap("_truncate_filters")


def _truncate_filters(k: Tensor, x: Tensor) -> Tensor:
    return k[:, : x.shape[-1]] if 0 < x.shape[-1] < k.shape[-1] else k


class CausalConv(nn.Module):
    """A depthwise causal convolution whose filter may be as long as its input.

    Args:
        channels: The number of channels C.
        kernel_size: The filter length K.
        bias: Whether to add a learned bias.
        device: The device of the parameters.
        dtype: The dtype of the parameters.
        backend: As for `lagkernels.causal_conv`.

    Attributes:
        k: [C, K]. `k[c, s]` weighs the input s steps earlier.
        bias: [C], or None.

    Raises:
        ValueError: If a size is not a positive integer.
    """

    bias: nn.Parameter | None

    def __init__(
        self,
        channels: int,
        kernel_size: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        backend: str | None = None,
    ) -> None:
        super().__init__()
        validate_sizes(channels=channels, kernel_size=kernel_size)
        self.channels, self.kernel_size, self.backend = channels, kernel_size, backend
        self.k = nn.Parameter(torch.empty(channels, kernel_size, device=device, dtype=dtype))
        self.register_parameter("bias", nn.Parameter(self.k.new_empty(channels)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Sample `k` and `bias` uniformly in ±1/√kernel_size, as `nn.Conv1d` does."""
        bound = self.kernel_size**-0.5
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -bound, bound)

    def forward(self, x: Tensor) -> Tensor:
        """Apply the filters.

        Args:
            x: [..., channels, L]. If L is below `kernel_size`, the later taps are unused.

        Returns:
            A tensor of the same shape.

        Raises:
            ValueError: If x has another shape.
        """
        return causal_conv(x, _truncate_filters(self.k, x), self.bias, backend=self.backend)

    def extra_repr(self) -> str:
        has_bias = self.bias is not None
        return f"channels={self.channels}, kernel_size={self.kernel_size}, bias={has_bias}"
