"""Lag-TimeMixer for Time-Series-Library: copy this file into its models/ directory."""

from lagkernels.integrations.tslib import DropIn, multiscale_options


class Model(DropIn):
    def __init__(self, configs):
        super().__init__(
            "lag-timemixer",
            configs,
            hidden=configs.d_ff,
            window=configs.moving_avg,
            **multiscale_options(configs),
        )
