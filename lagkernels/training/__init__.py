"""Fitting of models, their metrics, and the papers' evaluation protocol."""

from lagkernels.training.config import FitConfig, parse_fit_config
from lagkernels.training.evaluation import Evaluation, evaluate, evaluate_model
from lagkernels.training.fitting import Fit, fit, fit_model, refit
from lagkernels.training.metrics import Scores, score
from lagkernels.training.noise import Noise
from lagkernels.training.recipe import Recipe, recipe_for
from lagkernels.training.solvers.base import FitData
from lagkernels.training.solvers.gradient.loop import Epoch, train
from lagkernels.utils.runtime import fork_seeded_rng

__all__ = [
    "Epoch",
    "Evaluation",
    "Fit",
    "FitConfig",
    "FitData",
    "Noise",
    "Recipe",
    "Scores",
    "evaluate",
    "evaluate_model",
    "fit",
    "fit_model",
    "fork_seeded_rng",
    "parse_fit_config",
    "recipe_for",
    "refit",
    "score",
    "train",
]
