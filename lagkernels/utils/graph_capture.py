"""Detection of ONNX export and of other tracers that record one graph for all inputs."""

import sys
from collections.abc import Callable

import torch
from torch import Tensor
from torch.fx import Proxy

# Dynamo can trace this public function, unlike `torch_compat.is_jit_tracing`.
is_recording_trace: Callable[[], bool] = torch.jit.is_tracing  # type: ignore[attr-defined]


def is_exporting_onnx() -> bool:
    """Return whether either exporter of `torch.onnx.export` is tracing."""
    if torch.compiler.is_dynamo_compiling():  # which would guard on `sys.modules`
        return False
    onnx = sys.modules.get("torch.onnx")  # an export implies this slow import
    return onnx is not None and onnx.is_in_onnx_export()


def is_capturing_graph(x: Tensor) -> bool:
    """Return whether `torch.fx`, `torch.export` or `jit.trace` is recording the ops on x.

    Such a graph must accept every batch size, so the caller must not branch on it.
    """
    return isinstance(x, Proxy) or torch.compiler.is_exporting() or is_recording_trace()
