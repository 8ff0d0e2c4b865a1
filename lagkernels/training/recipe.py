"""The settings of a training run."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from torch import Tensor, nn

from lagkernels import models
from lagkernels.models.options import reject_unused_setting
from lagkernels.training.losses import compute_huber_fft_loss, compute_mse_loss
from lagkernels.utils.validation import validate_sizes


def _compute_one_cycle_factor(epoch: int, epoch_count: int) -> float:
    """The factor of `OneCycleLR(pct_start=0.2)` at the midpoint of the epoch."""
    fraction = (epoch - 0.5) / epoch_count
    if fraction < 0.2:
        return 1 - 24 / 25 * math.cos(math.pi / 2 * fraction / 0.2) ** 2
    return math.cos(math.pi / 2 * (fraction - 0.2) / 0.8) ** 2


# The learning rate factor, from the epoch (counted from 1) and `Recipe.epochs`.
SCHEDULES: dict[str, Callable[[int, int], float]] = {
    "constant": lambda epoch, _: 1.0,
    "warm-then-decay": lambda epoch, _: 1 / 25 if epoch == 1 else 0.8 ** max(epoch - 4, 0),
    "halving": lambda epoch, _: 0.5 ** max(epoch - 2, 0),
    "one-cycle": _compute_one_cycle_factor,
}


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The settings of a training run. The defaults are those of the LagNet paper.

    Attributes:
        solver: "adam" or "moments". None is the model's default, or Adam if another field is set.
        epochs: The maximum number of epochs.
        patience: Training stops after this many epochs without a lower validation MSE.
        batch_size: None is the smaller of `max_batch_size` and 1/30 of the training windows.
        max_batch_size: The limit on the batch size if `batch_size` is None.
        learning_rate: The rate that the schedule multiplies.
        schedule: "constant", "warm-then-decay", "halving" or "one-cycle".
        weight_decay: Applies to all parameters except scales and biases.
        max_gradient_norm: The clipping threshold; `math.inf` disables clipping.
        mixed_precision: Whether to train in bfloat16 on a GPU that supports it. Scoring never does.
        loss: "mse", or TStruct's "huber-fft".
        huber_weight: The weight of the Huber term in "huber-fft", from 0 to 1.
        training_fraction: The fraction of the training windows to use.
        subset: How that fraction is selected: "random" or "earliest".

    Raises:
        ValueError: If a field is out of range, or is changed but has no effect.
    """

    solver: str | None = None
    epochs: int = 20
    patience: int = 5
    batch_size: int | None = None
    max_batch_size: int = 256
    learning_rate: float = 1e-3
    schedule: str = "constant"
    weight_decay: float = 1e-5
    max_gradient_norm: float = 1.0
    mixed_precision: bool = True
    loss: str = "mse"
    huber_weight: float = 0.8
    training_fraction: float = 1.0
    subset: str = "random"

    def __new__(cls, **settings: Any) -> Self:
        # Only here are explicit fields distinct from defaults. `replace` passes every field.
        if len(settings) < len(fields(cls)):
            _reject_unused_fields(settings, vars(Recipe))
        return super().__new__(cls)

    def __post_init__(self) -> None:
        validate_sizes(epochs=self.epochs, patience=self.patience, batch_size=self.batch_size)
        validate_sizes(max_batch_size=self.max_batch_size)
        for name, is_valid, expected in (
            ("learning_rate", 0 < self.learning_rate < math.inf, "a finite number above 0"),
            ("weight_decay", 0 <= self.weight_decay < math.inf, "a finite number, 0 or more"),
            ("max_gradient_norm", self.max_gradient_norm > 0, "a number above 0"),
            ("schedule", self.schedule in SCHEDULES, f"one of {', '.join(SCHEDULES)}"),
            ("solver", self.solver in (None, "adam", "moments"), "adam or moments"),
            ("loss", self.loss in ("mse", "huber-fft"), "mse or huber-fft"),
            ("huber_weight", 0 <= self.huber_weight <= 1, "a number from 0 to 1"),
            ("training_fraction", 0 < self.training_fraction <= 1, "above 0 and at most 1"),
            ("subset", self.subset in ("random", "earliest"), "random or earliest"),
        ):
            if not is_valid:
                raise ValueError(f"{name} is {getattr(self, name)!r}; expected {expected}")
        if self.loss == "mse" and self.huber_weight != Recipe.huber_weight:
            raise ValueError("huber_weight has no effect, as loss is 'mse'; set loss to huber-fft")

    def get_learning_rate(self, epoch: int) -> float:
        """Return the learning rate of `epoch`, counted from 1."""
        return self.learning_rate * SCHEDULES[self.schedule](epoch, self.epochs)

    def compute_loss(self, forecast: Tensor, target: Tensor) -> Tensor:
        """Return the scalar loss of `forecast` and `target`, both [batch, horizon, channels]."""
        if self.loss == "mse":
            return compute_mse_loss(forecast, target)
        return compute_huber_fft_loss(forecast, target, self.huber_weight)

    def get_batch_size(self, window_count: int) -> int:
        """Return the batch size for `window_count` training windows."""
        return self.batch_size or min(self.max_batch_size, max(1, window_count // 30))


def _reject_unused_fields(settings: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    for name, is_unused, cause in (
        ("max_batch_size", settings.get("batch_size") is not None, "batch_size is set"),
        ("subset", settings.get("training_fraction", 1) == 1, "training_fraction is 1"),
    ):
        if is_unused and settings.get(name, defaults[name]) != defaults[name]:
            reject_unused_setting(name, cause)


_UNREGULARIZED = Recipe(weight_decay=0, max_gradient_norm=math.inf, mixed_precision=False)
# By `ModelSpec.recipe_name`.
_RECIPES = {
    "lagnet": Recipe(),
    "tstruct": replace(
        _UNREGULARIZED,
        epochs=25,
        patience=10,
        max_batch_size=64,
        learning_rate=2e-3,
        schedule="warm-then-decay",
        loss="huber-fft",
    ),
    "dlinear": replace(
        _UNREGULARIZED,
        epochs=10,
        patience=3,
        max_batch_size=32,
        learning_rate=5e-3,
        schedule="halving",
    ),
    "timemixer": replace(
        _UNREGULARIZED,
        epochs=10,
        patience=10,
        max_batch_size=128,
        learning_rate=1e-2,
        schedule="one-cycle",
    ),
}


def recipe_for(model: str, **changes: Any) -> Recipe:
    """Return the recipe with which the model's paper trains it on ETTh1.

    Args:
        model: A key of `models.MODELS`, in any letter case.
        **changes: The `Recipe` fields to override.

    Raises:
        ValueError: If the model is unknown, or a change is out of range or has no effect.
        TypeError: If a change is not a field of `Recipe`.
    """
    default_recipe = _RECIPES[models.get_model_spec(model).recipe_name]
    recipe = replace(default_recipe, **changes)
    _reject_unused_fields(changes, vars(default_recipe))
    return recipe


def get_default_recipe(module: nn.Module) -> Recipe:
    """Return the recipe of the module's nearest registered class, else `Recipe()` in float32."""
    name = models.find_model_name(module)
    return recipe_for(name) if name else Recipe(mixed_precision=False)
