"""The dense baseline."""

from torch import nn

from lagkernels.models.base import RevINModel


class LinearModel(RevINModel):
    """One `nn.Linear` from history to horizon for all variables, under RevIN.

    Args:
        lookback: The number of input steps.
        horizon: The number of forecast steps.
        channels: The number of variables.

    Raises:
        ValueError: If a size is not a positive integer.
    """

    def __init__(self, lookback: int, horizon: int, channels: int) -> None:
        super().__init__(lookback, horizon, channels)
        self.net = nn.Linear(lookback, horizon)
