"""The TStruct model: its options, its modules and the selection of an inference path."""

import math
from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor, nn

from lagkernels.models.base import Model
from lagkernels.models.options import reject_unused_options
from lagkernels.models.tstruct.encoder import AttentionMixer, EncoderLayer, LinearMixer
from lagkernels.models.tstruct.folded_inference import apply_folded_layer, compute_folded_forecast
from lagkernels.models.tstruct.fused_layer import apply_fused_layer
from lagkernels.nn import PCAHead, RevIN, StructureMixer
from lagkernels.nn.fusion import apply_linear, has_hooks, supports_cpu_fusion
from lagkernels.ops.common.backends import validate_backend
from lagkernels.ops.common.dropout import validate_probability
from lagkernels.utils.graph_capture import is_capturing_graph
from lagkernels.utils.validation import validate_sizes

_MAX_CHUNK_ELEMENTS = 1 << 20
# For fewer patches, the fused op's single call saves more than folding does.
_MIN_FOLDED_ROWS = 1024


class TStruct(Model):
    """Patch embedding, layers of `StructureMixer` and MLP, and a `PCAHead`, under RevIN.

    The defaults are the paper's for ETTh1 at a horizon of 96.

    Args:
        lookback: The number of input steps.
        horizon: The number of forecast steps.
        channels: The number of variables.
        patch: The number of steps per patch. It must divide `lookback`.
        width: The number of features per patch, the paper's D.
        hidden: The number of hidden features in the MLP. None means `width`.
        depth: The number of encoder layers.
        bases: The number of bases of the mixer and of the head, the paper's K.
        rank: The rank of the head's low-rank factors, the paper's r.
        dropout: The dropout probability after the embedding and in the MLP.
        mixer_dropout: The dropout probability of the mixing matrix.
        head_dropout: The dropout probability of the head's basis weights.
        mixer: "structure", or the paper's ablations "attention" and "linear".
        head: "pca", or the paper's ablation "linear".
        backend: The back end of the ops. None selects the fastest; "reference" disables fusion
            and weight folding.

    Raises:
        ValueError: If an argument is out of range, `patch` does not divide `lookback`, or an
            option that `mixer` and `head` leave unused is not at its default.
    """

    def __init__(
        self,
        lookback: int,
        horizon: int,
        channels: int,
        *,
        patch: int = 48,
        width: int = 128,
        hidden: int | None = None,
        depth: int = 1,
        bases: int = 4,
        rank: int = 8,
        dropout: float = 0.3,
        mixer_dropout: float = 0.3,
        head_dropout: float = 0.1,
        mixer: str = "structure",
        head: str = "pca",
        backend: str | None = None,
    ) -> None:
        super().__init__(lookback, horizon, channels)
        validate_sizes(patch=patch, width=width, hidden=hidden, depth=depth, bases=bases, rank=rank)
        validate_probability(dropout, "dropout")
        validate_probability(mixer_dropout, "mixer_dropout")
        validate_probability(head_dropout, "head_dropout")
        patch_count, remainder = divmod(lookback, patch)
        if remainder:
            nearest = " or ".join(str(n * patch) for n in (patch_count, patch_count + 1) if n)
            raise ValueError(
                f"lookback is {lookback}, which the patch of {patch} does not divide; use a "
                f"lookback of {nearest}, or another patch"
            )
        mixer_factories: dict[str, Callable[[], nn.Module]] = {
            "structure": lambda: StructureMixer(
                patch_count, width, channels, bases, mixer_dropout, backend=backend
            ),
            "attention": lambda: AttentionMixer(width, mixer_dropout),
            "linear": lambda: LinearMixer(patch_count, width),
        }
        head_factories: dict[str, Callable[[], nn.Module]] = {
            "pca": lambda: PCAHead(
                patch_count * width, horizon, channels, bases, rank, head_dropout, backend=backend
            ),
            "linear": lambda: nn.Linear(patch_count * width, horizon, bias=False),
        }
        for name, value, factories in (
            ("mixer", mixer, mixer_factories),
            ("head", head, head_factories),
        ):
            if value not in factories:
                raise ValueError(f"{name} is {value!r}; expected one of {', '.join(factories)}")
        validate_backend(backend)  # on some devices no op validates it
        if mixer == "linear":
            reject_unused_options(TStruct, "mixer is 'linear'", mixer_dropout=mixer_dropout)
        if head == "linear":
            reject_unused_options(TStruct, "head is 'linear'", rank=rank, head_dropout=head_dropout)
        if head == "linear" and mixer != "structure":
            reject_unused_options(TStruct, f"mixer is {mixer!r} and head is 'linear'", bases=bases)

        self.patch, self.width, self.dropout, self.backend = patch, width, dropout, backend
        self.revin = RevIN(eps=1e-7, unbiased=True)
        self.embedding = nn.Linear(patch, width, bias=False)
        self.layers = nn.ModuleList(
            EncoderLayer(
                mixer_factories[mixer](), width, hidden or width, dropout, depth > 1, backend
            )
            for _ in range(depth)
        )
        self.head = head_factories[head]()

    def forecast(self, x: Tensor) -> Tensor:
        z, statistics = self.revin(x)
        patch_shape = self.channels, self.lookback // self.patch, self.patch
        patches = z.transpose(-2, -1).view(x.shape[:-2] + patch_shape)
        return self.revin.restore(self._forecast_patches(patches).transpose(-2, -1), statistics)

    def _forecast_patches(self, patches: Tensor) -> Tensor:
        """Map [..., channels, patches, patch] to [..., channels, horizon]."""
        if not self.training and self.backend != "reference" and len(layers := self.layers) == 1:
            forecast = compute_folded_forecast(patches, self.embedding, layers[0], self.head)
            if forecast is not None:
                return forecast
        if (
            torch.is_grad_enabled()
            or torch.compiler.is_compiling()
            or self.training
            or is_capturing_graph(patches)
            or not patches.is_cpu
            or patches.dim() < 4
        ):
            return self._apply_layers(patches)
        # No activation is saved for backward, so process chunks that fit in the CPU cache.
        elements_per_window = math.prod(patches.shape[1:-1]) * self.width
        chunks = patches.split(max(1, _MAX_CHUNK_ELEMENTS // elements_per_window))
        if len(chunks) == 1 or any(has_hooks(m) for m in self.modules() if m is not self):
            return self._apply_layers(patches)  # a hook expects one call with the whole batch
        return torch.cat([self._apply_layers(chunk) for chunk in chunks])

    def _apply_layers(self, patches: Tensor) -> Tensor:
        first_layer, *other_layers = self.layers
        z = self._apply_first_layer(first_layer, patches)
        for layer in other_layers:
            fused_output = apply_fused_layer(layer, z)
            z = layer(z) if fused_output is None else fused_output
        forecast: Tensor = self.head(z.flatten(-2))
        return forecast

    def _apply_first_layer(self, layer: nn.Module, patches: Tensor) -> Tensor:
        """Compute layer(dropout(embedding(patches))) on the fastest path that is valid."""
        embedding, dropout_p = self.embedding, self.dropout if self.training else 0.0
        prefers_fusion = (
            supports_cpu_fusion(patches, self.backend)
            and patches.numel() < _MIN_FOLDED_ROWS * self.patch
        )
        if not (self.training or self.backend == "reference" or prefers_fusion):
            z = apply_folded_layer(patches, embedding, layer)
            if z is not None:
                return z
        z = apply_fused_layer(layer, patches, embedding, dropout_p)
        if z is None:
            z = layer(apply_linear(embedding, patches, dropout_p=dropout_p, backend=self.backend))
        return cast(Tensor, z)
