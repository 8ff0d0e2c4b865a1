"""The ops in plain PyTorch: the oracles that every kernel is tested against."""

from lagkernels.ops.conv.reference import causal_conv
from lagkernels.ops.lag.reference import lag_linear, lag_maps, lag_matrix
from lagkernels.ops.mix.reference import basis_mix, mixing_matrix
from lagkernels.ops.ridge.reference import ridge_solve

__all__ = [
    "basis_mix",
    "causal_conv",
    "lag_linear",
    "lag_maps",
    "lag_matrix",
    "mixing_matrix",
    "ridge_solve",
]
