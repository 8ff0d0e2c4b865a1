"""TStruct for Time-Series-Library: copy this file into its models/ directory."""

from lagkernels.integrations.tslib import DropIn


class Model(DropIn):
    def __init__(self, configs):
        super().__init__(
            "tstruct",
            configs,
            patch=getattr(configs, "patch_len", 48),
            width=configs.d_model,
            hidden=configs.d_ff,
            depth=configs.e_layers,
            dropout=configs.dropout,
        )
