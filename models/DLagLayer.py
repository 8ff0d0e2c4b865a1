"""DLagLayer for Time-Series-Library: copy this file into its models/ directory."""

from lagkernels.integrations.tslib import DropIn


class Model(DropIn):
    def __init__(self, configs):
        super().__init__("dlaglayer", configs, window=configs.moving_avg)
