"""Support for the Time-Series-Library model files in the top-level models/ directory.

Users' copies of those files import `DropIn` and `multiscale_options`, so both names are fixed.
"""

from argparse import Namespace
from typing import Any

from torch import Tensor, nn

from lagkernels import models


class DropIn(nn.Module):
    """A model with the constructor and `forward` conventions of Time-Series-Library.

    Args:
        name: The model's name, as for `lagkernels.models.build`.
        configs: The parsed flags. `seq_len`, `pred_len`, `enc_in` and `features` give the sizes.
        **options: The model's options. A flag `--lag_OPTION` overrides OPTION.

    Raises:
        ValueError: If `configs.task_name` is not a forecasting task, or an option is invalid.
    """

    def __init__(self, name: str, configs: Namespace, **options: Any) -> None:
        super().__init__()
        if configs.task_name not in ("long_term_forecast", "short_term_forecast"):
            raise ValueError(f"task_name is {configs.task_name!r}; {name} only forecasts")
        for option in models.get_option_types(name):
            if (value := getattr(configs, f"lag_{option}", None)) is not None:
                options[option] = value
        # With `--features S` the data loader yields one series, regardless of `--enc_in`.
        channels = 1 if getattr(configs, "features", None) == "S" else configs.enc_in
        self.model = models.build(name, configs.seq_len, configs.pred_len, channels, **options)

    def forward(
        self,
        x_enc: Tensor,
        x_mark_enc: Tensor | None = None,
        x_dec: Tensor | None = None,
        x_mark_dec: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        """Forecast a batch of windows.

        Args:
            x_enc: [batch, seq_len, enc_in]. The other arguments are ignored.

        Returns:
            [batch, pred_len, enc_in].

        Raises:
            ValueError: If x_enc has another shape.
        """
        if x_enc.shape[-1] != self.model.channels:
            raise ValueError(
                f"x_enc has {x_enc.shape[-1]} series, but the model was built for "
                f"{self.model.channels}; pass --enc_in {x_enc.shape[-1]}"
            )
        forecast: Tensor = self.model(x_enc)
        return forecast


def multiscale_options(configs: Namespace) -> dict[str, Any]:
    """Translate flags to the options that TimeMixer and TimeKAN share.

    Args:
        configs: The parsed flags.

    Returns:
        `depth`, `width` and `dropout`, and `scales` unless `down_sampling_layers` is 0.

    Raises:
        ValueError: If `down_sampling_layers` is set and `down_sampling_window` is not 2.
    """
    options = {"depth": configs.e_layers, "width": configs.d_model, "dropout": configs.dropout}
    if not configs.down_sampling_layers:
        return options
    if configs.down_sampling_window != 2:
        raise ValueError(f"down_sampling_window is {configs.down_sampling_window}; expected 2")
    return options | {"scales": configs.down_sampling_layers + 1}
