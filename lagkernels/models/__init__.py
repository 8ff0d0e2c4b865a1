"""Forecasting models: [batch, lookback, channels] -> [batch, horizon, channels]."""

from importlib import import_module
from typing import TYPE_CHECKING

from lagkernels.models.registry import (
    MODELS,
    ModelSpec,
    build,
    find_model_name,
    get_model_class,
    get_model_spec,
    get_option_types,
)

if TYPE_CHECKING:
    from lagkernels.models.base import Model
    from lagkernels.models.dlinear import DLagLayer, DLinear
    from lagkernels.models.ensemble.model import Ensemble, SeasonalNaive, Theta
    from lagkernels.models.laglayer import LagLayerModel
    from lagkernels.models.lagnet import LagNet
    from lagkernels.models.linear import LinearModel
    from lagkernels.models.searchcast import SearchCast
    from lagkernels.models.timekan import LagTimeKAN, TimeKAN
    from lagkernels.models.timemixer import LagTimeMixer, TimeMixer
    from lagkernels.models.tstruct import TStruct

__all__ = [
    "MODELS",
    "DLagLayer",
    "DLinear",
    "Ensemble",
    "LagLayerModel",
    "LagNet",
    "LagTimeKAN",
    "LagTimeMixer",
    "LinearModel",
    "Model",
    "ModelSpec",
    "SearchCast",
    "SeasonalNaive",
    "TStruct",
    "Theta",
    "TimeKAN",
    "TimeMixer",
    "build",
    "find_model_name",
    "get_model_class",
    "get_model_spec",
    "get_option_types",
]


def __getattr__(name: str) -> object:
    # Classes load on first use, so that reading `MODELS` imports no torch.
    module_names = {spec.class_name: spec.module_name for spec in MODELS.values()} | {
        "Model": "base"
    }
    if name not in module_names:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"{__name__}.{module_names[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
