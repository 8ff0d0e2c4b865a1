"""Fitting of any model by name, with its solver."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from lagkernels import models
from lagkernels.training import distributed
from lagkernels.training.config import FitConfig
from lagkernels.training.recipe import Recipe, recipe_for
from lagkernels.training.solvers.base import FitData, ScaledErrors, Solver
from lagkernels.training.solvers.registry import create_solver
from lagkernels.utils.modes import use_default_modes
from lagkernels.utils.runtime import keep_freed_memory

_logger = logging.getLogger(__name__)


class Fit(NamedTuple):
    """The result of `fit`.

    Attributes:
        model: The fitted module, in eval mode and float32, on the device of the series.
        epochs: The number of epochs run; 0 for a model that was solved from moments.
        solver: "adam" or "moments".
        refit: Fits `model` again from its initial state, in place, on all rows of the given series
            [rows, channels]. It keeps the selected epoch count, iteration counts or cells.
        errors: The validation errors, if the solver measures them.
    """

    model: models.Model
    epochs: int
    solver: str
    refit: Callable[[Tensor], None]
    errors: ScaledErrors | None = None


def fit(
    model: str,
    series: Tensor,
    train_rows: int,
    horizon: int,
    *,
    lookback: int | None = None,
    recipe: Recipe | None = None,
    seed: int = 0,
    progress: bool = False,
    **options: Any,
) -> Fit:
    """Build a model by name and fit it with its solver.

    Args:
        model: A key of `models.MODELS`.
        series: Standardized values [rows, channels], with NaN where missing.
        train_rows: The number of leading rows to train on. The other rows are for validation.
        horizon: The number of forecast steps.
        lookback: The number of input steps. None is the model's default.
        recipe: The training settings. None is `recipe_for(model)`.
        seed: Seeds the initial weights, the order of the windows and dropout.
        progress: Whether to report progress on standard error.
        **options: The model's options.

    Returns:
        The fitted model, and a function that refits it.

    Raises:
        ValueError: If an argument is invalid, or the series are too short.
        FloatingPointError: If training diverges or the error overflows.
    """
    config = FitConfig(
        model, horizon, recipe or recipe_for(model), lookback, options, seed, progress
    )
    return fit_model(config, FitData(series, train_rows))


@use_default_modes()
def fit_model(config: FitConfig, data: FitData) -> Fit:
    """Run `fit` with its settings in `config`, and its series and training rows in `data`."""
    distributed.check_ranks_agree(
        data.series,
        model=config.model_name,
        recipe=(config.recipe, config.solver_name),
        options=config.options,
        train_rows=data.train_row_count,
        horizon=config.horizon,
        lookback=config.resolved_lookback,
    )
    if config.solver_name != config.model_spec.solver_name and config.recipe.solver is None:
        _logger.warning(
            "%s is trained with Adam instead of solved from moments, because only Adam uses %s; "
            "set solver=adam to confirm that",
            config.model_name,
            ", ".join(config.find_adam_settings()),
        )
    keep_freed_memory()
    solver = create_solver(config)
    model = solver.fit_model(data)
    return Fit(
        model,
        solver.epoch_count,
        config.solver_method,
        partial(_refit_model, solver, model),
        solver.errors,
    )


def refit(model: models.Model, series: Tensor) -> None:
    """Solve a SearchCast model again, in place, with the cells that it selected.

    Args:
        model: A fitted model that stores its selection. For any other, use `Fit.refit`.
        series: Standardized values [rows, channels], all of which are trained on.

    Raises:
        ValueError: If `model` stores no selection, or `series` has the wrong shape.
    """
    name = models.find_model_name(model)
    solver = create_solver(FitConfig(name, model.horizon, recipe_for(name))) if name else None
    if not (solver and solver.stores_selection_in_model):
        raise ValueError(
            f"model is a {type(model).__name__}, which does not record its selected epoch or "
            "iteration count; call refit(series) on the result of training.fit"
        )
    _refit_model(solver, model, series)


@use_default_modes()
def _refit_model(solver: Solver[Any], model: models.Model, series: Tensor) -> None:
    if series.dim() != 2 or series.shape[1] != model.channels:
        raise ValueError(
            f"series has shape {list(series.shape)}; expected [rows, {model.channels}]"
        )
    distributed.check_ranks_agree(series)
    solver.refit_model(model, FitData(series, len(series)))
