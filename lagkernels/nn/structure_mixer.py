"""TStruct's temporal structure mixer (equations 2 to 7 of its paper)."""

import torch
from torch import Tensor, nn

from lagkernels.nn.fusion import apply_linear
from lagkernels.ops.common.dropout import validate_probability
from lagkernels.ops.mix import basis_mix
from lagkernels.utils.validation import validate_shape, validate_sizes

torch.fx.wrap("basis_mix")


class StructureMixer(nn.Module):
    """Mixes patches by a weighted sum of shared basis matrices, weighted per sample and variable.

    Args:
        patches: The number of patches.
        width: The number of features per patch.
        channels: The number of variables.
        bases: The number of [patches, patches] basis matrices.
        dropout: The dropout probability of the mixing matrix, in training mode.
        backend: "cpu", "triton" or "reference". None selects the fastest.

    Raises:
        ValueError: If a size is not a positive integer, or `dropout` is outside [0, 1].
    """

    def __init__(
        self,
        patches: int,
        width: int,
        channels: int,
        bases: int = 4,
        dropout: float = 0.0,
        *,
        backend: str | None = None,
    ) -> None:
        super().__init__()
        validate_sizes(patches=patches, width=width, channels=channels, bases=bases)
        validate_probability(dropout, "dropout")
        self.dropout, self.backend = dropout, backend
        self._input_shape = (channels, patches, width)
        self.bases = nn.Parameter(torch.empty(bases, patches, patches))
        self.prior = nn.Parameter(torch.empty(channels, bases))
        router_width = max(width // 4, 1)
        self.router = nn.Sequential(
            nn.Linear(width, router_width), nn.Tanh(), nn.Linear(router_width, bases)
        )
        self.projection = nn.Linear(width, width)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Sample `bases` orthonormal as flattened vectors, and `prior` standard normal."""
        nn.init.orthogonal_(self.bases)
        nn.init.normal_(self.prior)

    def forward(self, x: Tensor) -> Tensor:
        """Project the features and mix the patches.

        Args:
            x: [..., channels, patches, width].

        Returns:
            A tensor of the same shape.

        Raises:
            ValueError: If x has another shape.
        """
        validate_shape(x, self._input_shape, "channels, patches, width")
        values = apply_linear(self.projection, x, backend=self.backend)
        # The gradient of `mean` would be materialised; that of `sum` is an expanded view.
        return self.mix_values(x.sum(-2) / x.shape[-2], values)

    def mix_values(self, patch_mean: Tensor, values: Tensor) -> Tensor:
        """Multiply `values` by the mixing matrix that `patch_mean` selects.

        Args:
            patch_mean: The input's mean over its patches, [..., channels, width].
            values: [..., channels, patches, D], for any D.

        Returns:
            A tensor of the shape of `values`.
        """
        logits = self.prior + self.router(patch_mean)
        dropout_p = self.dropout if self.training else 0.0
        return basis_mix(logits, self.bases, values, dropout_p=dropout_p, backend=self.backend)

    def extra_repr(self) -> str:
        channels, patches, width = self._input_shape
        sizes = f"patches={patches}, width={width}, channels={channels}, bases={len(self.bases)}"
        return f"{sizes}, dropout={self.dropout}"
