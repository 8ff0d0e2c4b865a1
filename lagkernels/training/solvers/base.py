"""The interface of a solver."""

import math
from abc import ABC, abstractmethod
from typing import ClassVar, Generic, NamedTuple, TypeVar, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lagkernels import models
from lagkernels.training.config import FitConfig
from lagkernels.utils.array_types import FloatArray, IntArray
from lagkernels.utils.runtime import fork_seeded_rng

ModelT = TypeVar("ModelT", bound=models.Model)
CountT = TypeVar("CountT", float, Tensor)

_MIN_WINDOW_COUNT = 4


class FitData(NamedTuple):
    """The input of a solver.

    Attributes:
        series: Standardized values [rows, channels], with NaN where missing.
        train_row_count: The number of leading rows to train on. The others are for validation.
        calendar_periods: The season lengths in rows that the dates suggest, in ascending order.
    """

    series: Tensor
    train_row_count: int
    calendar_periods: tuple[int, ...] = ()


class ScaledErrors(NamedTuple):
    """Out-of-sample forecast errors, divided by a scale that is known at each origin.

    Attributes:
        series_indices: [origins], in ascending order.
        errors: [origins, horizon]: actual minus forecast, with NaN where unobserved.
        sample_sizes: [series]: the number of independent forecasts that the errors amount to.
        group_indices: [series], 0 or 1. The series of a group share the shape of their errors.
        is_relative: Whether the scale predicts the size of the errors, at every step.
    """

    series_indices: IntArray
    errors: NDArray[np.float32]
    sample_sizes: FloatArray
    group_indices: IntArray
    is_relative: bool


def estimate_sample_size(row_count: CountT, horizon: int) -> CountT:
    """Return the number of independent forecasts that all origins in `row_count` rows amount to.

    It lies between that for white noise, one per row, and that for a random walk, one per horizon.
    """
    return row_count / math.pow(horizon, 0.75)


class Solver(ABC, Generic[ModelT]):
    """A method that fits a model. An instance serves one fit and its refits.

    A subclass implements `fit_model` and `refit_model`, and has an entry in `registry.SOLVERS`.

    Args:
        config: The model and its settings.
    """

    needs_validation_split: ClassVar[bool] = True
    """False if the solver makes its own folds of the training rows and selects the lookback."""
    stores_selection_in_model: ClassVar[bool] = False
    """Whether `refit_model` needs no state from `fit_model` other than the model."""
    reselection_row_limit: ClassVar[int] = 0
    """Below this row count, a `Forecaster` repeats `fit_model` on all rows instead of refitting."""
    measures_errors: ClassVar[bool] = False
    """Whether `fit_model` takes any units, holds out rows itself, and sets `errors`."""

    def __init__(self, config: FitConfig) -> None:
        self.config = config
        self.epoch_count = 0
        """The number of epochs that `fit_model` ran."""
        self.errors: ScaledErrors | None = None

    @abstractmethod
    def fit_model(self, data: FitData) -> ModelT:
        """Return a new model, fitted on the training rows and selected on validation."""

    @abstractmethod
    def refit_model(self, model: ModelT, data: FitData) -> None:
        """Fit `model` again on all rows, in place, with the selection of `fit_model`."""

    def get_min_row_count(self) -> int:
        """Return the number of training rows needed, if an unset lookback may shrink."""
        config = self.config
        lookback = config.lookback or config.model_spec.get_min_lookback(config.options)
        return lookback + config.horizon + _MIN_WINDOW_COUNT - 1

    def get_min_history_length(self) -> int:
        """Return the number of rows that `evaluate` needs before the first training target."""
        return self.config.resolved_lookback

    def build_model(self, data: FitData) -> ModelT:
        """Return the seeded, untrained model, in eval mode and float32 on the data's device."""
        config = self.config
        sizes = config.resolved_lookback, config.horizon, data.series.shape[1]
        # Built on the CPU, so that a seed gives the same weights on every device.
        with fork_seeded_rng(config.seed):
            model = models.build(config.model_name, *sizes, **config.options)
        return cast(ModelT, model.to(data.series.device, torch.float32).eval())
