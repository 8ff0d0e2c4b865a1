"""LagNet and TStruct as neuralforecast models, which `NeuralForecast.load` finds once imported."""

from contextlib import nullcontext
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from lagkernels import models
from lagkernels.models.options import allow_unused_options

try:
    from neuralforecast.common._base_model import BaseModel
    from neuralforecast.core import MODEL_FILENAME_DICT
    from neuralforecast.losses.pytorch import MAE
except ModuleNotFoundError as error:
    error.add_note("pip install 'lagkernels[neuralforecast]' installs what this module needs")
    raise

__all__ = ["LagNet", "TStruct"]

# BaseModel's required arguments, with the defaults of neuralforecast's own models.
_BASE_MODEL_DEFAULTS = {
    "valid_loss": None,
    "learning_rate": 1e-3,
    "max_steps": 1000,
    "val_check_steps": 100,
    "batch_size": 32,
    "valid_batch_size": None,
    "inference_windows_batch_size": None,
    "start_padding_enabled": False,
}


class _Adapter(BaseModel):
    EXOGENOUS_FUTR = EXOGENOUS_HIST = EXOGENOUS_STAT = False
    _model_name: ClassVar[str]
    _has_dense_head: ClassVar[bool]

    def __init__(
        self,
        h: int,
        input_size: int,
        n_series: int | None = None,
        *,
        options: dict[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        """Build the model.

        Args:
            h: The number of forecast steps.
            input_size: The number of input steps.
            n_series: The number of series of a multivariate model. If None, all series share all
                weights, and new series can be forecast.
            options: The model's options as a dict, which is how a checkpoint stores them.
            **settings: The model's options, and the arguments of neuralforecast and its trainer.

        Raises:
            ValueError: If an option is invalid, `per_variable` is set without `n_series`, or
                `loss` is a distribution loss.
        """
        # A checkpoint restores only named parameters, with their values at the time of
        # BaseModel's constructor call. So move the model's options from `settings` to `options`.
        option_names = settings.keys() & models.get_option_types(self._model_name)
        is_loading = options is not None and not option_names
        options = (options or {}) | {name: settings.pop(name) for name in option_names}
        if options.get("per_variable") and n_series is None:
            raise ValueError("per_variable needs n_series, the number of series")
        self.MULTIVARIATE = n_series is not None
        defaults = _BASE_MODEL_DEFAULTS | {
            "loss": MAE(),
            "windows_batch_size": 32 if n_series else 256,
        }
        super().__init__(h=h, input_size=input_size, n_series=n_series, **defaults | settings)
        if self.loss.is_distribution_output:
            raise ValueError(
                f"{type(self).__name__} does not support {type(self.loss).__name__}; use a point "
                "loss such as MAE, or a quantile loss such as MQLoss"
            )
        # A lag operator treats its outputs as successive steps, so it needs a network per quantile.
        quantile_count = self.loss.outputsize_multiplier
        network_count, output_length = (
            (1, h * quantile_count) if self._has_dense_head else (quantile_count, h)
        )
        with allow_unused_options() if is_loading else nullcontext():
            self.nets = nn.ModuleList(
                models.build(
                    self._model_name, self.input_size, output_length, self.n_series, **options
                )
                for _ in range(network_count)
            )

    def forward(self, windows_batch: dict[str, Tensor]) -> Tensor:
        """Forecast a batch of windows.

        Args:
            windows_batch: "insample_y" and "insample_mask", both [batch, input_size, n_series].

        Returns:
            [batch, h, n_series · quantile_count].
        """
        x, observed_mask = windows_batch["insample_y"], windows_batch["insample_mask"]
        # Short series are padded with zeros, which would bias RevIN's statistics.
        observed_count = observed_mask.sum(1, keepdim=True).clamp(min=1)
        mean = (x * observed_mask).sum(1, keepdim=True) / observed_count
        x = x.where(observed_mask > 0, mean)
        y = torch.cat([net(x) for net in self.nets], 1)
        return y.reshape(len(x), -1, self.h, self.n_series).movedim(1, -1).flatten(2)


class LagNet(_Adapter):
    """`lagkernels.models.LagNet` as a neuralforecast model, with the same options."""

    _model_name, _has_dense_head = "lagnet", False


class TStruct(_Adapter):
    """`lagkernels.models.TStruct` as a neuralforecast model. `patch` must divide `input_size`."""

    _model_name, _has_dense_head = "tstruct", True


MODEL_FILENAME_DICT.update(lagnet=LagNet, tstruct=TStruct)
