"""The channel adaptation of TStruct's head as one CPU op, for internal use by `PCAHead`."""

from lagkernels.ops.adaptation import reference
from lagkernels.ops.adaptation.problem import build_problem
from lagkernels.ops.common.dispatch import Op

ADAPTATION_OP = Op(
    "adaptation",
    tensor_types={"projected": "Tensor", "weights": "Tensor", "up": "Tensor"},
    option_types={},
    route_modules={"cpu": "lagkernels.ops.adaptation.cpu"},
    build_problem=build_problem,
    reference=lambda tensors: reference.adapt_channels(*tensors),
    find_batch_axes=lambda tensors: ((0,), tensors[0].dim() - 2),
)
"""Computes `reference.adapt_channels` in float32 or float64."""
