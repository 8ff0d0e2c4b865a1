"""LagNet for Time-Series-Library: copy this file into its models/ directory."""

from lagkernels.integrations.tslib import DropIn


class Model(DropIn):
    def __init__(self, configs):
        super().__init__(
            "lagnet",
            configs,
            depth=configs.e_layers,
            activation=configs.activation,
            per_variable=getattr(configs, "individual", False),
        )
