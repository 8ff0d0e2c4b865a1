"""PyTorch modules that hold the parameters of the ops, and `swap_linear`.

Here and in `lagkernels.models`, these conventions keep the modules traceable:

- Each file passes the ops and the shape-dependent functions that it calls to `torch.fx.wrap`, which
  makes them leaves of an fx graph at no cost to eager calls.
- Shapes are concatenated with `+`, because fx cannot unpack them.
- The TorchScript ONNX exporter rejects `.mT`, mistranslates `movedim` with a negative axis, and
  treats the batch size as a constant after `unflatten`. Use `transpose`, `permute` and `view`.
"""

from lagkernels.nn.causal_conv import CausalConv
from lagkernels.nn.lag import LagLayer, LagMaps, LagModule
from lagkernels.nn.pca_head import PCAHead
from lagkernels.nn.revin import RevIN
from lagkernels.nn.structure_mixer import StructureMixer
from lagkernels.nn.swap import swap_linear

__all__ = [
    "CausalConv",
    "LagLayer",
    "LagMaps",
    "LagModule",
    "PCAHead",
    "RevIN",
    "StructureMixer",
    "swap_linear",
]
