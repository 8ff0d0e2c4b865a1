"""Lag-TimeKAN for Time-Series-Library: copy this file into its models/ directory."""

from lagkernels.integrations.tslib import DropIn, multiscale_options


class Model(DropIn):
    def __init__(self, configs):
        super().__init__(
            "lag-timekan",
            configs,
            order=getattr(configs, "begin_order", 0),
            **multiscale_options(configs),
        )
