"""The papers' protocol: train, select on validation, and score every test window once."""

import math
import time
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch

from lagkernels import data, models
from lagkernels.data.time_index.calendar_periods import infer_index_periods
from lagkernels.ops.common.dispatch import record_routes
from lagkernels.training.config import FitConfig
from lagkernels.training.fitting import fit_model
from lagkernels.training.metrics import score
from lagkernels.training.noise import Noise
from lagkernels.training.recipe import Recipe, recipe_for
from lagkernels.training.solvers.base import FitData
from lagkernels.training.solvers.registry import create_solver
from lagkernels.utils.modes import use_default_modes
from lagkernels.utils.runtime import select_device


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate`. The fields are the keys of `lagkernels evaluate --json`.

    Attributes:
        model, lookback, horizon, split, seed, device: The settings of the run.
        series, parameters, windows: The numbers of series, parameters and test windows per series.
        mse, mae, validation_mse: In units of each series' training standard deviation.
        epochs: The number of epochs run; 0 for a model that was solved from moments.
        solver: "adam" or "moments".
        seconds: The wall time of fitting and scoring.
        backend: The routes that ran the model's ops, joined by "+", or "torch" if it has no op.
    """

    model: str
    lookback: int
    horizon: int
    series: int
    split: str
    seed: int
    mse: float
    mae: float
    validation_mse: float
    parameters: int
    windows: int
    epochs: int
    solver: str
    seconds: float
    device: str
    backend: str


def evaluate(
    table: pd.DataFrame,
    model: str,
    horizon: int,
    *,
    lookback: int | None = None,
    split: str = "70/10/20",
    recipe: Recipe | None = None,
    seed: int = 0,
    device: torch.device | str | None = None,
    progress: bool = False,
    test_noise: Noise | None = None,
    **options: Any,
) -> tuple[Evaluation, models.Model]:
    """Fit a model on the training split of a table, and score it on the test split.

    Args:
        table: Values [rows, series], with NaN where missing.
        model: A key of `models.MODELS`.
        horizon: The number of forecast steps.
        lookback: The number of input steps. None is the model's default.
        split: "70/10/20" or "ett".
        recipe: The training settings. None is `recipe_for(model)`.
        seed: Seeds the initial weights, the order of the windows and dropout.
        device: None is a GPU if one is available, else the CPU.
        progress: Whether to report progress on standard error.
        test_noise: Noise to add to the test histories.
        **options: The model's options.

    Returns:
        The scores, and the fitted model, whose input and output are standardized.

    Raises:
        ValueError: If an argument is invalid, or the series are too short.
        FloatingPointError: If training diverges or the error overflows.
    """
    config = FitConfig(
        model, horizon, recipe or recipe_for(model), lookback, options, seed, progress
    )
    return evaluate_model(config, table, split=split, device=device, test_noise=test_noise)


@use_default_modes()
def evaluate_model(
    config: FitConfig,
    table: pd.DataFrame,
    *,
    split: str = "70/10/20",
    device: torch.device | str | None = None,
    test_noise: Noise | None = None,
) -> tuple[Evaluation, models.Model]:
    """Run `evaluate` with the settings of the model and its training in `config`."""
    start_time, device, horizon = time.perf_counter(), select_device(device), config.horizon
    history_length = create_solver(config).get_min_history_length()
    train_end, validation_end, test_end = data.compute_split_boundaries(
        split, table.index, history_length, horizon
    )
    series, _ = data.standardised(
        table.iloc[:test_end], train_end, device, first_test_row=validation_end
    )
    batch_size = config.recipe.batch_size or 256
    with record_routes() as routes:
        result = fit_model(
            config, FitData(series[:validation_end], train_end, infer_index_periods(table.index))
        )
        model, lookback = result.model, result.model.lookback
        test_windows = data.Windows(series, lookback, horizon, validation_end - lookback)
        scores = score(model, test_windows, batch_size, noise=test_noise, sharded=True)
    if not math.isfinite(scores.mse):
        raise FloatingPointError("the test error overflows; look for extreme values in the series")
    validation_windows = data.Windows(
        series[:validation_end], lookback, horizon, train_end - lookback
    )
    return Evaluation(
        model=config.model_name,
        lookback=lookback,
        horizon=horizon,
        series=table.shape[1],
        split=split.lower(),
        seed=config.seed,
        mse=scores.mse,
        mae=scores.mae,
        validation_mse=score(model, validation_windows, batch_size, sharded=True).mse,
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        windows=len(test_windows),
        epochs=result.epochs,
        solver=result.solver,
        seconds=time.perf_counter() - start_time,
        device=str(device),
        backend="+".join(sorted(routes)) or "torch",
    ), model
