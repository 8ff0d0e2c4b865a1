"""LagLayer for Time-Series-Library: copy this file into its models/ directory."""

from lagkernels.integrations.tslib import DropIn


class Model(DropIn):
    def __init__(self, configs):
        super().__init__("laglayer", configs, per_variable=getattr(configs, "individual", False))
