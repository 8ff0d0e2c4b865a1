"""The ops' formulas for `torch.utils.flop_counter.FlopCounterMode`.

A formula counts the matrix products of the op's dense form, at 2 FLOPs per multiply-add like
torch's own formulas, so a count does not depend on the route. It receives `needs` and the op's
arguments, with shapes in place of tensors. `needs` is None for the forward pass, and for the
backward pass tells which tensors need a gradient.
"""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Size

from lagkernels.utils.torch_compat import get_active_flop_registries

Needs = Sequence[bool] | None


def _count_adaptation_flops(
    needs: Needs, projected: Size, _weights: Size, up: Size, *_: Any
) -> int:
    product_count = 1 if needs is None else any(needs[:2]) + needs[2]
    return product_count * 2 * math.prod(projected[:-1]) * math.prod(up)


def _count_conv_flops(needs: Needs, x: Size, k: Size, *_: Any) -> int:
    product_count = 1 if needs is None else needs[0] + needs[1]
    return product_count * 2 * math.prod(x) * k[1]


def _count_encoder_flops(needs: Needs, x: Size, _prior: Size, bases: Size, *arguments: Any) -> int:
    weights, series_count, patch_count = arguments[:12:2], math.prod(x[:-2]), x[-2]
    values, logits = Size((*x[:-1], weights[-1][0])), Size((series_count, bases[0]))
    flop_count = _count_mix_flops(needs and [True] * 3, values, logits)
    for index, weight in enumerate(weights):  # the embedding, the router's two layers, three more
        if weight is not None:
            row_count = series_count * (1 if index in (1, 2) else patch_count)
            layer_needs = needs and (index > 0 or needs[0], needs[3 + 2 * index])
            flop_count += _count_linear_flops(layer_needs, Size((row_count, weight[1])), weight)
    return flop_count


def _count_lag_flops(needs: Needs, x: Size, k: Size, *arguments: Any) -> int:
    _alpha, _beta, _bias, is_mapped, *_ = arguments
    horizon, output_map_count = k[-1] - x[-1] + 1, k[-3] if is_mapped else 1
    product_count = 1 if needs is None else needs[0] + any(needs[1:4])
    return product_count * 2 * math.prod(x) * output_map_count * horizon


def _count_linear_flops(needs: Needs, x: Size, weight: Size, *_: Any) -> int:
    product_count = 1 if needs is None else needs[0] + needs[1]
    return product_count * 2 * math.prod(x) * weight[0]


def _count_mix_flops(needs: Needs, values: Size, logits: Size, *_: Any) -> int:
    patch_count = values[-2]
    value_flops = 2 * math.prod(values) * patch_count
    basis_flops = 2 * math.prod(logits) * patch_count**2
    if needs is None:
        return value_flops + basis_flops
    return (needs[0] + any(needs[1:3])) * value_flops + sum(needs[1:3]) * basis_flops


def _count_ridge_flops(needs: Needs, gram: Size, rhs: Size, alphas: Size, *_: Any) -> int:
    feature_count, system_count = gram[-1], math.prod(gram[:-2]) * alphas[-1]
    solve_flops = 2 * feature_count**2 * rhs[-1]  # two triangular solves
    if needs is None:
        return system_count * (feature_count**3 // 3 + solve_flops)
    return system_count * (1 + needs[0]) * solve_flops


FLOP_FORMULAS: dict[str, Callable[..., int]] = {
    "adaptation": _count_adaptation_flops,
    "conv": _count_conv_flops,
    "encoder": _count_encoder_flops,
    "lag": _count_lag_flops,
    "linear": _count_linear_flops,
    "mix": _count_mix_flops,
    "ridge": _count_ridge_flops,
}


def register_flop_formulas(op_name: str) -> None:
    """Register an op's forward and backward formulas, if torch's FLOP counter is imported.

    That module imports Triton, so it is not imported here. The dispatcher calls this function when
    it defines an op, and again before each traced call.

    Args:
        op_name: The op's name in `torch.ops.lagkernels`.
    """
    if torch.compiler.is_dynamo_compiling() or op_name not in FLOP_FORMULAS:
        return
    flop_counter = sys.modules.get("torch.utils.flop_counter")
    if flop_counter is None:
        return
    count_flops = FLOP_FORMULAS[op_name]
    formulas = {
        op_name: lambda *arguments, **_: count_flops(None, *arguments),
        f"{op_name}_backward": lambda _grad, _saved, *arguments, **_: count_flops(*arguments),
    }
    for name, formula in formulas.items():
        packet = getattr(torch.ops.lagkernels, name)
        if packet not in flop_counter.flop_registry:
            flop_counter.register_flop_formula(packet)(formula)
        # A counter copies the global registry when it is constructed.
        for registry in get_active_flop_registries():
            registry.setdefault(packet, flop_counter.flop_registry[packet])
