"""The dependence of each forecast step on each lag (the LagNet paper's section H.1)."""

import copy
import math

import pandas as pd
import torch
from torch import Tensor, nn

from lagkernels import models
from lagkernels.data import Windows
from lagkernels.models.base import RevINModel
from lagkernels.models.predictors import compute_moving_average
from lagkernels.nn import LagLayer, LagModule
from lagkernels.utils.modes import use_default_modes, use_eval_mode

_TRACES_PER_PASS = 1024


@use_default_modes()
def mean_jacobian(model: nn.Module, windows: Windows, traces: int = 512) -> tuple[Tensor, Tensor]:
    """Average ∂forecast/∂history over up to 64 evenly spaced windows and their scored series.

    Args:
        model: A module that forecasts each series from only that series' history.
        windows: The windows to sample.
        traces: The approximate number of (window, series) pairs to average over.

    Returns:
        The mean Jacobian and the mean of its magnitude, each [horizon, lookback].

    Raises:
        ValueError: No window has both an observed history and an observed target.
    """
    scored_indices = windows.target_counts.nonzero().flatten()
    if not len(scored_indices):
        raise ValueError(
            f"none of the {len(windows)} windows has both an observed history and target"
        )
    window_count = min(64, math.ceil(traces / windows.series.shape[1]), len(scored_indices))
    positions = torch.linspace(0, len(scored_indices) - 1, window_count, dtype=torch.float64)
    history, target = windows.gather_batch(scored_indices[positions.round().long()])
    observed_mask = ~target.isnan().all(1, keepdim=True)
    # Each copy of the batch gets the gradient of a different step from one backward pass.
    copy_count = min(max(_TRACES_PER_PASS // observed_mask.numel(), 1), windows.horizon)
    history = history.expand(copy_count, -1, -1, -1).clone().requires_grad_()
    # Freezing the parameters skips their gradients.
    frozen_model = copy.deepcopy(model).eval().requires_grad_(False)
    jacobian, magnitude = history.new_empty(2, windows.horizon, windows.lookback)
    forecast = frozen_model(history.flatten(0, 1)).unflatten(0, (copy_count, window_count))
    # Traces are independent, so the gradient of their mean contains each trace's gradient.
    means = (forecast * observed_mask).sum((1, 3)) / observed_mask.sum()
    for first_step in range(0, windows.horizon, copy_count):
        step_means = means.diagonal(first_step)
        (gradient,) = torch.autograd.grad(step_means.sum(), history, retain_graph=True)
        gradient, steps = gradient[: len(step_means)], slice(first_step, first_step + copy_count)
        jacobian[steps], magnitude[steps] = gradient.sum((1, 3)), gradient.abs().sum((1, 3))
    return jacobian, magnitude


@torch.no_grad()
def effective_matrix(model: nn.Module) -> Tensor | None:
    """Return the weights from history to forecast, including any centring on a mean.

    Args:
        model: Any module.

    Returns:
        [1 or channels, horizon, lookback], or None if `model` is not one of the linear models.
    """
    if isinstance(model, RevINModel) and isinstance(model.net, nn.Linear | LagLayer):
        # A centred window sums to 0, so each row's mean has no effect, however large it is.
        matrix = model.net.weight - model.net.weight.mean(-1, keepdim=True) + 1 / model.lookback
    elif isinstance(model, models.SearchCast):
        matrix = model.weight.detach()
    elif isinstance(model, models.DLinear):
        season, trend = model.season.weight, model.trend.weight
        average = compute_moving_average(torch.eye(model.lookback).to(trend), model.window).T
        matrix = season + (trend - season) @ average
    else:
        return None
    return matrix.reshape(-1, *matrix.shape[-2:])


def history_importance(matrix: Tensor) -> Tensor:
    """Average the magnitude of `matrix` over the forecast steps.

    Args:
        matrix: [..., horizon, lookback], from `effective_matrix` or `mean_jacobian`.

    Returns:
        [..., lookback].
    """
    return matrix.abs().mean(-2)


def scale_profiles(model: nn.Module) -> pd.DataFrame:
    """Average each lag layer's |alpha| and |beta| over its maps and variables.

    The sign is not identifiable: negating both a scale and the kernel gives the same layer.

    Args:
        model: Any module. With no lag layer, the table is empty.

    Returns:
        A table with the columns `layer`, `scale`, `position` (from 1) and `magnitude`.
    """
    rows = []
    for layer, module in model.named_modules():
        if isinstance(module, LagModule):
            for scale, values in ("alpha", module.alpha), ("beta", module.beta):
                if values is not None:
                    magnitudes = values.abs().reshape(-1, values.shape[-1]).mean(0).tolist()
                    rows += [(layer, scale, *entry) for entry in enumerate(magnitudes, 1)]
    return pd.DataFrame(rows, columns=["layer", "scale", "position", "magnitude"])


@torch.no_grad()
def error_by_step(model: nn.Module, windows: Windows) -> pd.DataFrame:
    """Compute the errors at each forecast step, over all windows and series.

    Args:
        model: Maps [batch, lookback, channels] to [batch, horizon, channels]. Runs in eval mode.
        windows: The windows to score. Missing targets are skipped.

    Returns:
        A table with the columns `mse` and `mae`, indexed by the step from 1.
    """
    totals = torch.zeros(3, windows.horizon, dtype=torch.float64, device=windows.series.device)
    with use_eval_mode(model):
        for history, target in windows.iterate_batches(min(256, windows.max_batch_size)):
            observed_mask = ~target.isnan()
            error = torch.where(observed_mask, model(history) - target, 0).abs_()
            totals += torch.stack(
                [term.sum((0, 2)) for term in (error * error, error, observed_mask)]
            )
    steps = pd.RangeIndex(1, windows.horizon + 1, name="step")
    return pd.DataFrame((totals[:2] / totals[2]).T.tolist(), steps, ["mse", "mae"])
