"""Base classes of the forecasting models."""

import torch
from torch import Tensor, nn

from lagkernels.models.fused_pass import find_fused_pass
from lagkernels.nn import RevIN
from lagkernels.utils.validation import validate_shape, validate_sizes


class Model(nn.Module):
    """Base class of the forecasting models. A subclass implements `forecast`.

    Args:
        lookback: The number of input steps.
        horizon: The number of forecast steps.
        channels: The number of variables.

    Raises:
        ValueError: If a size is not a positive integer.
    """

    def __init__(self, lookback: int, horizon: int, channels: int) -> None:
        super().__init__()
        validate_sizes(lookback=lookback, horizon=horizon, channels=channels)
        self.lookback, self.horizon, self.channels = lookback, horizon, channels

    def forward(self, x: Tensor) -> Tensor:
        """Validate the shape of x and call `forecast`.

        Args:
            x: [..., lookback, channels].

        Returns:
            [..., horizon, channels].

        Raises:
            ValueError: If x has another shape.
        """
        validate_shape(x, (self.lookback, self.channels), "lookback, channels")
        return self.forecast(x)

    def forecast(self, x: Tensor) -> Tensor:
        """Map x [..., lookback, channels], already validated, to [..., horizon, channels]."""
        raise NotImplementedError


class RevINModel(Model):
    """RevIN around `self.net`, which maps [..., channels, lookback] to [..., channels, horizon]."""

    net: nn.Module

    def __init__(self, lookback: int, horizon: int, channels: int) -> None:
        super().__init__(lookback, horizon, channels)
        self.revin = RevIN()

    def forecast(self, x: Tensor) -> Tensor:
        if not torch.is_grad_enabled() and (fused := find_fused_pass(self, x)):
            forecast = fused.compute_forecast(x)
            if forecast is not None:
                return forecast
        # The transposes cause no copy if time is innermost in memory, as it is in `data.Windows`.
        z, statistics = self.revin(x)
        return self.revin.restore(self.net(z.transpose(-2, -1)).transpose(-2, -1), statistics)
