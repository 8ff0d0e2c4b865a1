"""Fused lag kernels for PyTorch, and the forecasting models built on them."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lagkernels import models, nn, reference
    from lagkernels.forecaster import Forecaster
    from lagkernels.ops.conv import causal_conv
    from lagkernels.ops.lag import lag_linear, lag_maps
    from lagkernels.ops.mix import basis_mix
    from lagkernels.ops.ridge import ridge_solve

__all__ = [
    "Forecaster",
    "basis_mix",
    "causal_conv",
    "lag_linear",
    "lag_maps",
    "models",
    "nn",
    "reference",
    "ridge_solve",
]

_EXPORT_MODULES = {
    "Forecaster": "lagkernels.forecaster",
    "basis_mix": "lagkernels.ops.mix",
    "causal_conv": "lagkernels.ops.conv",
    "lag_linear": "lagkernels.ops.lag",
    "lag_maps": "lagkernels.ops.lag",
    "ridge_solve": "lagkernels.ops.ridge",
}


def __getattr__(name: str) -> object:
    # Names load on first use, so that `lagkernels --help` does not import torch.
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if name in _EXPORT_MODULES:
        globals()[name] = getattr(import_module(_EXPORT_MODULES[name]), name)
        return globals()[name]
    if name in __all__:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
