"""Replacement of a model's `nn.Linear` modules by `LagLayer`s."""

import logging
from collections import Counter
from fnmatch import fnmatchcase
from typing import TypeVar

import torch
from torch import nn

from lagkernels.nn.lag import LagLayer
from lagkernels.nn.lag_factorization import fit_lag_factors

_logger = logging.getLogger(__name__)

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def swap_linear(
    model: ModuleT, pattern: str, *, fit: bool = True, backend: str | None = None
) -> ModuleT:
    """Replace, in place, each `nn.Linear` whose name matches a shell-style pattern.

    A `LagLayer` keeps the bias, device, dtype, training mode and frozen state of the layer that it
    replaces. A layer that is registered under several names is replaced under all of them.

    Args:
        model: The module to modify.
        pattern: Matched against each whole name in `model.named_modules()`.
        fit: Whether to initialise from a least-squares fit to the layer's weight, and log its
            relative error. If False, the initial values are random.
        backend: The back end of the new layers.

    Returns:
        `model`.

    Raises:
        ValueError: If no layer matches, or a matched layer overrides `forward` or has a tied
            weight. With `fit`, also if a weight is not finite or its factors overflow its dtype.
            The model is then unchanged.
    """
    linears = {
        name: module
        for name, module in model.named_modules(remove_duplicate=False)
        if name and isinstance(module, nn.Linear)
    }
    matched_names = {module: name for name, module in linears.items() if fnmatchcase(name, pattern)}
    if not matched_names:
        available_names = ", ".join(list(linears)[:20]) + ", ..." * (len(linears) > 20)
        raise ValueError(
            f"the shell-style pattern {pattern!r} matches no nn.Linear inside the model, which has "
            f"{available_names or 'none'}"
        )
    owner_counts = Counter(
        id(p) for module in model.modules() for p in module.parameters(recurse=False)
    )
    for linear, name in matched_names.items():
        if type(linear).forward is not nn.Linear.forward:
            raise ValueError(
                f"{name} is a {type(linear).__name__}, whose forward override would be lost"
            )
        if owner_counts[id(linear.weight)] > 1:
            raise ValueError(
                f"{name} shares its weight with another module; that tie would be lost"
            )
        if fit and not (linear.weight.is_meta or linear.weight.isfinite().all()):
            raise ValueError(f"{name} has no finite weight to fit")
    replacements = {linear: _create_lag_layer(linear, backend) for linear in matched_names}
    for linear, name in matched_names.items():
        if fit and not linear.weight.is_meta:  # a meta tensor has no values to fit
            _fit_layer(replacements[linear], linear.weight, name)
    for name, linear in linears.items():
        if linear in replacements:
            model.set_submodule(name, replacements[linear])
    return model


def _create_lag_layer(linear: nn.Linear, backend: str | None) -> LagLayer:
    weight = linear.weight
    layer = LagLayer(
        linear.in_features, linear.out_features, False, weight.device, weight.dtype, backend=backend
    )
    layer.requires_grad_(any(p.requires_grad for p in linear.parameters() if p is not linear.bias))
    layer.bias = linear.bias
    return layer.train(linear.training)


@torch.no_grad()
def _fit_layer(layer: LagLayer, weight: torch.Tensor, name: str) -> None:
    layer.load_state_dict(fit_lag_factors(weight)._asdict(), strict=False)  # keeps the bias
    expected, fitted = (matrix.to("cpu", torch.float64) for matrix in (weight, layer.weight))
    if not fitted.isfinite().all():
        raise ValueError(f"the fit of {name} overflows {weight.dtype}; swap in a wider dtype")
    error = float(torch.dist(fitted, expected)) / (float(expected.norm()) or 1.0)
    _logger.warning("swap_linear fitted %s with a relative weight error of %.2g", name, error)
