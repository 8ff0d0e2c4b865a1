"""TStruct's parameter-efficient channel adaptation head (equations 9 to 11 of its paper)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lagkernels.nn.fusion import is_fusable, supports_cpu_fusion
from lagkernels.ops.adaptation import ADAPTATION_OP
from lagkernels.ops.adaptation.reference import adapt_channels
from lagkernels.ops.common.dropout import validate_probability
from lagkernels.ops.linear import fused_linear
from lagkernels.utils.derived_weights import get_derived_weights
from lagkernels.utils.validation import validate_shape, validate_sizes

torch.fx.wrap("fused_linear")


class PCAHead(nn.Module):
    """A shared linear map plus, per variable, a weighted sum of shared low-rank factors.

    Args:
        in_features: The input size of each variable.
        out_features: The output size of each variable.
        channels: The number of variables.
        bases: The number of shared pairs of low-rank factors.
        rank: The rank of each pair.
        dropout: The dropout probability of the variables' basis weights, in training mode.
        backend: "cpu" or "reference". None selects the fastest.

    Raises:
        ValueError: If a size is not a positive integer, or `dropout` is outside [0, 1].
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        channels: int,
        bases: int = 4,
        rank: int = 8,
        dropout: float = 0.0,
        *,
        backend: str | None = None,
    ) -> None:
        super().__init__()
        validate_sizes(in_features=in_features, out_features=out_features, channels=channels)
        validate_sizes(bases=bases, rank=rank)
        validate_probability(dropout, "dropout")
        self.in_features, self.out_features, self.channels = in_features, out_features, channels
        self.dropout, self.backend = dropout, backend
        self.base = nn.Linear(in_features, out_features, bias=False)
        self.down = nn.Parameter(torch.empty(bases, rank, in_features))
        self.up = nn.Parameter(torch.empty(bases, rank, out_features))
        self.logits = nn.Parameter(torch.empty(channels, bases))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Sample `down` and `logits`, and zero `up`, so that the head equals its shared map."""
        bound = self.down[0].numel() ** -0.5
        nn.init.uniform_(self.down, -bound, bound)
        nn.init.zeros_(self.up)
        nn.init.normal_(self.logits)

    def forward(self, x: Tensor) -> Tensor:
        """Apply each variable's map.

        Args:
            x: [..., channels, in_features].

        Returns:
            [..., channels, out_features].

        Raises:
            ValueError: If x has another shape.
        """
        validate_shape(x, (self.channels, self.in_features), "channels, in_features")
        if is_fusable(self.base):
            projected = fused_linear(x, self.get_projection(), backend=self.backend)
            return self.apply_adaptation(projected)
        low_rank = fused_linear(x, self.down.flatten(0, 1), backend=self.backend)
        return self.apply_adaptation(torch.cat([self.base(x), low_rank], -1))

    def get_projection(self) -> Tensor:
        """Return `build_projection()`, which runs once in each pass of `training.score`."""
        return get_derived_weights(self, "projection", self.build_projection)

    def build_projection(self) -> Tensor:
        """Concatenate `base.weight` and `down` into one matrix for all variables.

        Weighting the bases after the product needs no matrix per variable, and reads x once.

        Returns:
            [out_features + bases · rank, in_features].
        """
        return torch.cat([self.base.weight, self.down.flatten(0, 1)])

    def apply_adaptation(self, projected: Tensor) -> Tensor:
        """Add each variable's low-rank term to the output of the shared map.

        Args:
            projected: x @ build_projection().T, [..., channels, out_features + bases · rank].

        Returns:
            [..., channels, out_features].
        """
        weights = self.logits.softmax(-1)
        if self.training:
            weights = F.dropout(weights, self.dropout)
        if supports_cpu_fusion(projected, self.backend):
            return ADAPTATION_OP((projected, weights, self.up), (), self.backend)
        return adapt_channels(projected, weights, self.up)

    def extra_repr(self) -> str:
        bases, rank, _ = self.up.shape
        return f"channels={self.channels}, bases={bases}, rank={rank}, dropout={self.dropout}"
