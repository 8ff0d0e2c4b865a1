"""Base class and moving average of the models in the LagNet paper's replacement study."""

from typing import ClassVar

import torch.nn.functional as F
from torch import Tensor, nn

from lagkernels.models.base import Model
from lagkernels.nn import LagLayer
from lagkernels.ops.common.backends import validate_backend
from lagkernels.utils.graph_capture import is_recording_trace
from lagkernels.utils.validation import validate_sizes


class SwappablePredictorModel(Model):
    """A model whose predictors, the maps from history to horizon, are `nn.Linear` or `LagLayer`."""

    uses_lag_predictors: ClassVar[bool] = False

    def __init__(self, lookback: int, horizon: int, channels: int, backend: str | None) -> None:
        super().__init__(lookback, horizon, channels)
        validate_backend(backend)  # on some devices no op validates it
        self.backend = backend

    def create_predictor(self, length: int) -> nn.Linear | LagLayer:
        """Return a new module that maps [..., length] to [..., horizon]."""
        if self.uses_lag_predictors:
            return LagLayer(length, self.horizon, backend=self.backend)
        return nn.Linear(length, self.horizon)


def validate_window(window: int) -> None:
    """Raise ValueError unless `window` is a positive odd integer."""
    validate_sizes(window=window)
    if window % 2 == 0:
        raise ValueError(f"window is {window}; expected an odd number, so that it has a centre")


def compute_moving_average(x: Tensor, window: int) -> Tensor:
    """Compute the centred moving average over the last axis, with replicate padding.

    Args:
        x: [..., length].
        window: The odd number of steps to average.

    Returns:
        A tensor of the shape of x.
    """
    padded = F.pad(x.reshape(-1, 1, x.shape[-1]), (window // 2, window // 2), "replicate")
    if is_recording_trace():  # the TorchScript ONNX exporter cannot unfold a dynamic shape
        return F.avg_pool1d(padded, window, 1).view(x.shape)
    return padded.unfold(-1, window, 1).mean(-1).view(x.shape)
