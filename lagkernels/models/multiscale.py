"""Base class of TimeMixer and TimeKAN, which differ only in their blocks and predictors.

Features have the layout [time, series, width]. A map over time and a map over features are then
each one matrix product, with no transpose.
"""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn

from lagkernels.models.predictors import SwappablePredictorModel
from lagkernels.nn import LagLayer, RevIN
from lagkernels.nn.fusion import is_fusable
from lagkernels.ops.common.dropout import validate_probability
from lagkernels.ops.linear import fused_linear
from lagkernels.utils.validation import validate_sizes

torch.fx.wrap("fused_linear")


class MultiscaleModel(SwappablePredictorModel):
    """Embeds each series at `scales` resolutions, runs `blocks`, and sums `predictors`.

    Subclasses fill both lists and document the arguments. A block maps a list of scales, finest
    first, to another. `predictors[i]` reads scale i; coarser scales may have no predictor.
    """

    def __init__(
        self,
        lookback: int,
        horizon: int,
        channels: int,
        scales: int,
        width: int,
        dropout: float,
        backend: str | None,
    ) -> None:
        super().__init__(lookback, horizon, channels, backend)
        validate_sizes(scales=scales, width=width)
        validate_probability(dropout, "dropout")
        if scales > (max_scales := int(lookback).bit_length()):
            raise ValueError(
                f"scales is {scales}, but a lookback of {lookback} can be halved into "
                f"{max_scales} at most; use fewer scales, or a longer lookback"
            )
        self.lengths = [lookback >> index for index in range(scales)]
        self.dropout = dropout
        self.revin = RevIN()
        self.gain = nn.Parameter(torch.empty(scales, channels))
        self.bias = nn.Parameter(torch.empty(scales, channels))
        self.embedding = nn.Parameter(torch.empty(width, 3))
        self.reset_parameters()
        self.blocks, self.predictors = nn.ModuleList(), nn.ModuleList()
        self.projection = nn.Linear(width, 1)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Set `gain` to 1 and `bias` to 0, and sample `embedding` by He initialisation."""
        self.gain.fill_(1)
        self.bias.zero_()
        self.embedding.normal_().mul_((2 / 3) ** 0.5)

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        # The filter matrices are not in the state dict, and `to_empty` leaves them uninitialised
        # and `assign=True` on the meta device.
        for module in self.modules():
            if isinstance(module, FixedFilter):
                if module.matrix.is_meta:
                    module.matrix = self.gain.new_empty(module.matrix.shape)
                module.reset_parameters()

    def forecast(self, x: Tensor) -> Tensor:
        pooled, batch_shape = [x], x.shape[:-2]
        for length in self.lengths[1:]:  # an odd length drops its oldest step
            pair_shape = length, 2, self.channels
            pooled.append(pooled[-1][..., -2 * length :, :].view(batch_shape + pair_shape).mean(-2))
        normalized, statistics = zip(*map(self.revin, pooled), strict=True)
        scales = [
            self._embed_series(z * self.gain[i] + self.bias[i]) for i, z in enumerate(normalized)
        ]
        for block in self.blocks:
            scales = block(scales)
        forecasts = list(map(self._predict_scale, self.predictors, scales))
        forecast_shape = self.channels, self.horizon
        y = torch.stack(forecasts).sum(0).view(batch_shape + forecast_shape).transpose(-2, -1)
        return self.revin.restore((y - self.bias[0]) / self.gain[0], statistics[0])

    def _embed_series(self, z: Tensor) -> Tensor:
        """Convolve circularly with 3 taps: [..., time, channels] -> [time, series, width]."""
        z = z.movedim(z.dim() - 2, 0).flatten(1)
        shifted = torch.stack([z.roll(1, 0), z, z.roll(-1, 0)], -1)
        dropout_p = self.dropout if self.training else 0.0
        return fused_linear(shifted, self.embedding, dropout_p=dropout_p, backend=self.backend)

    def _predict_scale(self, predictor: nn.Module, z: Tensor) -> Tensor:
        """Compute projection(predictor(z)) as [series, horizon].

        Both are affine and on different axes, so projecting first divides the work by `width`.
        """
        projection = self.projection
        predictor_class = LagLayer if self.uses_lag_predictors else nn.Linear
        if not (is_fusable(projection) and is_fusable(predictor, predictor_class)):
            projected: Tensor = projection(predictor(z.permute(1, 2, 0)).transpose(-2, -1))
            return projected[..., 0]
        weight = projection.weight[0]
        y: Tensor = predictor((z @ weight).T)
        return y + ((weight.sum() - 1) * cast(Tensor, predictor.bias) + projection.bias)


class FixedFilter(nn.Module):
    """A linear filter over time, stored as a matrix: at these lengths faster than pooling or FFTs.

    Args:
        apply_filter: A linear function over the last axis.
        length: The number of input steps.
    """

    matrix: Tensor

    def __init__(self, apply_filter: Callable[[Tensor], Tensor], length: int) -> None:
        super().__init__()
        self._apply_filter, self._length = apply_filter, length
        matrix = self._build_matrix().to(torch.get_default_device())
        self.register_buffer("matrix", matrix, persistent=False)

    def reset_parameters(self) -> None:
        """Recompute the matrix."""
        self.matrix.copy_(self._build_matrix())

    def _build_matrix(self) -> Tensor:
        return self._apply_filter(torch.eye(self._length, device="cpu")).T.contiguous()

    def forward(self, z: Tensor) -> Tensor:
        """Map z [length, series, width] to [out_length, series, width]."""
        return multiply_over_time(self.matrix, z)


def multiply_over_time(matrix: Tensor, z: Tensor, bias: Tensor | None = None) -> Tensor:
    """Apply an affine map to the time axis.

    Args:
        matrix: [out_length, in_length].
        z: [in_length, series, width].
        bias: [out_length], or None.

    Returns:
        [out_length, series, width].
    """
    y = matrix @ z.flatten(1)
    return (y if bias is None else y.add_(bias[:, None])).view(matrix.shape[:1] + z.shape[1:])
