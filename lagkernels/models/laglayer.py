"""The LagNet paper's linear forecaster (equation 4)."""

from lagkernels.models.base import RevINModel
from lagkernels.nn import LagLayer


class LagLayerModel(RevINModel):
    """One `LagLayer` from history to horizon, under RevIN.

    Args:
        lookback: The number of input steps.
        horizon: The number of forecast steps.
        channels: The number of variables.
        per_variable: Whether each variable has its own operator.
        horizon_scale: Whether to learn `alpha`.
        history_scale: Whether to learn `beta`.
        backend: The back end of the ops. None selects the fastest.

    Raises:
        ValueError: If a size is not a positive integer.
    """

    def __init__(
        self,
        lookback: int,
        horizon: int,
        channels: int,
        *,
        per_variable: bool = False,
        horizon_scale: bool = True,
        history_scale: bool = True,
        backend: str | None = None,
    ) -> None:
        super().__init__(lookback, horizon, channels)
        self.net = LagLayer(
            lookback,
            horizon,
            horizon_scale=horizon_scale,
            history_scale=history_scale,
            channels=channels if per_variable else None,
            backend=backend,
        )
