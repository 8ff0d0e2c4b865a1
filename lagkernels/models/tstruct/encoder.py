"""One layer of TStruct's encoder, and the mixers of the paper's ablations."""

import math

from torch import Tensor, nn

from lagkernels.nn.fusion import apply_linear, has_hooks, is_fusable


class EncoderLayer(nn.Module):
    """Computes z = mixer(x), plus x if `has_mixer_residual`, and returns z + MLP(z)."""

    def __init__(
        self,
        mixer: nn.Module,
        width: int,
        hidden: int,
        dropout: float,
        has_mixer_residual: bool,
        backend: str | None,
    ) -> None:
        super().__init__()
        self.mixer, self.has_mixer_residual = mixer, has_mixer_residual
        self.dropout, self.backend = dropout, backend
        self.widen, self.narrow = nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        """Map x [..., channels, patches, width] to a tensor of the same shape."""
        mixer = self.mixer
        z = mixer(x)
        if self.has_mixer_residual:
            z = z + x if has_hooks(mixer) else z.add_(x)  # a hook may retain z
        dropout_p, backend = self.dropout if self.training else 0.0, self.backend
        hidden = apply_linear(
            self.widen, z, activation="gelu", dropout_p=dropout_p, backend=backend
        )
        return apply_linear(self.narrow, hidden, z, dropout_p=dropout_p, backend=backend)


class AttentionMixer(nn.Module):
    """Self-attention over patches. The paper gives no head count; this uses gcd(width, 8)."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        head_count = math.gcd(width, 8)
        self.attention = nn.MultiheadAttention(width, head_count, dropout, batch_first=True)

    def reset_parameters(self) -> None:
        """Initialise `attention`, which has no public `reset_parameters`."""
        self.attention._reset_parameters()

    def forward(self, x: Tensor) -> Tensor:
        """Map x [..., channels, patches, width] to a tensor of the same shape."""
        series = x.flatten(0, -3)
        mixed: Tensor = self.attention(series, series, series, need_weights=False)[0]
        return mixed.view_as(x)


class LinearMixer(nn.Module):
    """One learned matrix over patches for all samples and variables, after the projection."""

    def __init__(self, patches: int, width: int) -> None:
        super().__init__()
        self.projection = nn.Linear(width, width)
        self.over_patches = nn.Linear(patches, patches, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        """Map x [..., channels, patches, width] to a tensor of the same shape."""
        values: Tensor = self.projection(x)
        if is_fusable(self.over_patches):
            return self.over_patches.weight @ values
        mixed: Tensor = self.over_patches(values.transpose(-2, -1))
        return mixed.transpose(-2, -1)
