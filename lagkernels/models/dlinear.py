"""DLinear (Zeng et al., 2023), and the LagNet paper's DLagLayer."""

from torch import Tensor

from lagkernels.models.options import reject_unused_options
from lagkernels.models.predictors import (
    SwappablePredictorModel,
    compute_moving_average,
    validate_window,
)


class DLinear(SwappablePredictorModel):
    """One linear map for the trend and one for the remainder, without RevIN.

    Args:
        lookback: The number of input steps.
        horizon: The number of forecast steps.
        channels: The number of variables.
        window: The length of the moving average that gives the trend. It must be odd.
        backend: The back end of `DLagLayer`'s ops. None selects the fastest.

    Raises:
        ValueError: If a size or `window` is invalid, or if `DLinear` is given a `backend`.
    """

    def __init__(
        self,
        lookback: int,
        horizon: int,
        channels: int,
        *,
        window: int = 25,
        backend: str | None = None,
    ) -> None:
        super().__init__(lookback, horizon, channels, backend)
        validate_window(window)
        if not self.uses_lag_predictors:
            reject_unused_options(DLinear, "dlinear calls no op", backend=backend)
        self.window = window
        self.season = self.create_predictor(lookback)
        self.trend = self.create_predictor(lookback)

    def forecast(self, x: Tensor) -> Tensor:
        trend = compute_moving_average(x.transpose(-2, -1), self.window)
        y: Tensor = self.season(x.transpose(-2, -1) - trend) + self.trend(trend)
        return y.transpose(-2, -1)


class DLagLayer(DLinear):
    """`DLinear` with both maps as `LagLayer`s, and the same arguments."""

    uses_lag_predictors = True
