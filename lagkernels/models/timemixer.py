"""TimeMixer (Wang et al., 2024) in its channel-independent form, and Lag-TimeMixer."""

from functools import partial
from itertools import pairwise

import torch.nn.functional as F
from torch import Tensor, nn

from lagkernels.models.multiscale import FixedFilter, MultiscaleModel, multiply_over_time
from lagkernels.models.options import reject_unused_options
from lagkernels.models.predictors import compute_moving_average, validate_window
from lagkernels.nn.fusion import apply_linear, is_fusable
from lagkernels.utils.validation import validate_sizes


class TimeMixer(MultiscaleModel):
    """Seasons and trends mixed across scales, with a predictor per scale and no calendar inputs.

    The defaults are the paper's for ETTh1. `scales`, `width` and `hidden` are its M + 1, d_model
    and d_ff.

    Args:
        lookback: The number of input steps.
        horizon: The number of forecast steps.
        channels: The number of variables.
        scales: The number of resolutions; each halves the length of the previous one.
        depth: The number of blocks.
        width: The number of features per step.
        hidden: The number of hidden features in a block's MLP.
        window: The length of the moving average that gives the trend. It must be odd.
        dropout: The dropout probability of the embedding, in training mode.
        backend: The back end of the ops. None selects the fastest.

    Raises:
        ValueError: If an argument is out of range, `lookback` is below 2 ** (scales - 1), or
            `scales` is 1 and `window` is not at its default.
    """

    def __init__(
        self,
        lookback: int,
        horizon: int,
        channels: int,
        *,
        scales: int = 4,
        depth: int = 2,
        width: int = 16,
        hidden: int = 32,
        window: int = 25,
        dropout: float = 0.1,
        backend: str | None = None,
    ) -> None:
        super().__init__(lookback, horizon, channels, scales, width, dropout, backend)
        validate_sizes(depth=depth, hidden=hidden)
        validate_window(window)
        if scales == 1:  # season + trend is then the input, for any window
            reject_unused_options(TimeMixer, "scales is 1", window=window)
        self.blocks.extend(
            MixingBlock(self.lengths, width, hidden, window, backend) for _ in range(depth)
        )
        self.predictors.extend(map(self.create_predictor, self.lengths))


class LagTimeMixer(TimeMixer):
    """`TimeMixer` with its predictors as `LagLayer`s, and the same arguments."""

    uses_lag_predictors = True


class MixingBlock(nn.Module):
    """Mixes seasons from fine to coarse and trends from coarse to fine, then features."""

    def __init__(
        self, lengths: list[int], width: int, hidden: int, window: int, backend: str | None
    ) -> None:
        super().__init__()
        self.backend = backend
        self.averages = nn.ModuleList(
            FixedFilter(partial(compute_moving_average, window=window), length)
            for length in lengths
        )
        self.down = nn.ModuleList(TimeMLP(fine, coarse) for fine, coarse in pairwise(lengths))
        self.up = nn.ModuleList(TimeMLP(coarse, fine) for fine, coarse in pairwise(lengths))
        self.widen, self.narrow = nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, scales: list[Tensor]) -> list[Tensor]:
        """Map tensors [length, series, width], finest first, to tensors of the same shapes."""
        trends = [average(z) for average, z in zip(self.averages, scales, strict=True)]
        seasons = [z - trend for z, trend in zip(scales, trends, strict=True)]
        for i, down in enumerate(self.down):
            seasons[i + 1] = seasons[i + 1] + down(seasons[i])
        for i, up in reversed(list(enumerate(self.up))):
            trends[i] = trends[i] + up(trends[i + 1])
        return list(map(self._mix_features, seasons, trends, scales))

    def _mix_features(self, season: Tensor, trend: Tensor, residual: Tensor) -> Tensor:
        hidden = apply_linear(self.widen, season + trend, activation="gelu", backend=self.backend)
        return apply_linear(self.narrow, hidden, residual, backend=self.backend)


class TimeMLP(nn.Module):
    """Linear, GELU, Linear over time, from one scale's length to another's."""

    def __init__(self, in_length: int, out_length: int) -> None:
        super().__init__()
        self.first, self.second = (
            nn.Linear(in_length, out_length),
            nn.Linear(out_length, out_length),
        )

    def forward(self, z: Tensor) -> Tensor:
        """Map z [in_length, series, width] to [out_length, series, width]."""
        return _apply_over_time(self.second, F.gelu(_apply_over_time(self.first, z)))


def _apply_over_time(module: nn.Linear, z: Tensor) -> Tensor:
    if is_fusable(module):
        return multiply_over_time(module.weight, z, module.bias)
    y: Tensor = module(z.permute(1, 2, 0))
    return y.permute(2, 0, 1)
