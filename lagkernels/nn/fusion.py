"""Fusion of a submodule into another op, if bypassing its `__call__` has no observable effect.

Pruning, `spectral_norm`, FSDP and offloading act in hooks or in a replaced `forward`, and adapters
and quantisation replace the submodule. Such a submodule must be called.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lagkernels.ops.common.activations import ACTIVATIONS
from lagkernels.ops.linear import fused_linear
from lagkernels.utils.torch_compat import (
    has_any_global_hook,
    is_any_autocast_enabled,
    is_tracing_or_transforming,
)

torch.fx.wrap("fused_linear")


def has_hooks(module: nn.Module) -> bool:
    """Return whether calling `module` runs more than the `forward` of its class."""
    return bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or "forward" in module.__dict__
        or has_any_global_hook()
    )


def is_fusable(module: nn.Module, expected_class: type[nn.Module] = nn.Linear) -> bool:
    """Return whether `module` is exactly an `expected_class` and has no hooks."""
    return type(module) is expected_class and not has_hooks(module)


def supports_cpu_fusion(x: Tensor, backend: str | None) -> bool:
    """Return whether an op that has only a float32 and float64 CPU kernel should process x.

    Tracers record the unfused ops instead, so that a graph also runs in other dtypes and on a GPU.
    """
    return (
        not (is_tracing_or_transforming() or is_any_autocast_enabled())
        and type(x) is Tensor
        and x.is_cpu
        and x.dtype.itemsize > 2
        and (backend is None or backend.startswith("cpu"))
    )


def apply_linear(
    module: nn.Linear,
    x: Tensor,
    residual: Tensor | None = None,
    *,
    activation: str | None = None,
    dropout_p: float = 0.0,
    backend: str | None = None,
) -> Tensor:
    """Compute residual + dropout(activation(module(x))), as one op if `module` is fusable.

    Args:
        module: An `nn.Linear`, or the module that replaced it.
        x: [..., in_features].
        residual: [..., out_features], or None.
        activation: None, "gelu" or "relu".
        dropout_p: The dropout probability, applied regardless of `module.training`.
        backend: The back end of the fused op.

    Returns:
        [..., out_features].
    """
    if is_fusable(module):
        weight, bias = module.weight, module.bias
        return fused_linear(
            x, weight, bias, residual, activation=activation, dropout_p=dropout_p, backend=backend
        )
    y = F.dropout(ACTIVATIONS[activation](module(x)), dropout_p, training=dropout_p > 0)
    return y if residual is None else residual + y
