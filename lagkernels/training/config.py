"""The configuration of a fit, and its parsing from flat settings."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from lagkernels import models
from lagkernels.training.conversion import convert_setting
from lagkernels.training.recipe import Recipe, recipe_for
from lagkernels.utils.validation import validate_sizes


@dataclass(frozen=True)
class FitConfig:
    """Everything that defines a fit, except the data and the device.

    Attributes:
        model_name: A key of `models.MODELS`; it is converted to lower case.
        horizon: The number of forecast steps.
        recipe: The training settings.
        lookback: The number of input steps. None is the model's default.
        options: The model options that were set.
        seed: Seeds the initial weights, the order of the windows and dropout.
        progress: Whether to report progress on standard error.
        explicit_names: The recipe fields that were set, even to their default values.
        solver_name: Derived: the model's default solver, or "adam" if a setting requires it.

    Raises:
        ValueError: If the model is unknown, a size is invalid, or no solver suits the recipe.
    """

    model_name: str
    horizon: int
    recipe: Recipe
    lookback: int | None = None
    options: dict[str, Any] = field(default_factory=dict)
    seed: int = 0
    progress: bool = False
    explicit_names: frozenset[str] = frozenset()
    solver_name: str = field(init=False)

    def __post_init__(self) -> None:
        validate_sizes(lookback=self.lookback, horizon=0 if self.horizon is None else self.horizon)
        object.__setattr__(self, "solver_name", self._select_solver())
        object.__setattr__(self, "model_name", self.model_name.lower())
        object.__setattr__(self, "horizon", int(self.horizon))

    @property
    def model_spec(self) -> models.ModelSpec:
        """The model's entry in `models.MODELS`."""
        return models.get_model_spec(self.model_name)

    @property
    def resolved_lookback(self) -> int:
        """`lookback`, or the model's default."""
        return self.lookback or self.model_spec.default_lookback

    @property
    def solver_method(self) -> str:
        """The value of `Recipe.solver` that selects this solver: "adam" or "moments"."""
        return "adam" if self.solver_name == "adam" else "moments"

    def get_settings(self) -> dict[str, Any]:
        """Return the settings from which `parse_fit_config` builds an equivalent config."""
        lookback = {"lookback": self.lookback} if self.lookback else {}
        return lookback | self.options | self._get_recipe_settings()

    def resolve_settings(self) -> dict[str, Any]:
        """Return the lookback, every model option and every recipe field, defaults included."""
        settings = self.model_spec.resolve_options(self.options) | vars(self.recipe)
        return settings | {"lookback": self.resolved_lookback, "solver": self.solver_method}

    def find_adam_settings(self) -> list[str]:
        """Return the names of the recipe fields that were set and that only Adam uses."""
        settings = self._get_recipe_settings()
        return [name for name, value in settings.items() if name != "solver" or value == "adam"]

    def _get_recipe_settings(self) -> dict[str, Any]:
        defaults = vars(recipe_for(self.model_name))
        return {
            name: value
            for name, value in vars(self.recipe).items()
            if name in self.explicit_names or value != defaults[name]
        }

    def _select_solver(self) -> str:
        """A setting for Adam is never ignored: it selects Adam or raises ValueError."""
        spec, requires_moments = self.model_spec, self.recipe.solver == "moments"
        if requires_moments and spec.solver_name == "adam":
            names = [name for name, other in models.MODELS.items() if other.solver_name != "adam"]
            raise ValueError(f"solver is 'moments', which fits only {', '.join(names)}")
        if not (adam_settings := self.find_adam_settings()):
            return spec.solver_name
        if requires_moments or not spec.supports_adam:
            raise ValueError(
                f"{adam_settings[-1]} is a setting for Adam, but {self.model_name} is solved "
                "from moments"
            )
        return "adam"


def normalize_setting_name(name: str) -> str:
    """Return `name` in lower case, with underscores in place of hyphens."""
    return name.strip().lower().replace("-", "_")


def parse_fit_config(
    model_name: str,
    horizon: int,
    settings: Mapping[str, Any],
    *,
    seed: int = 0,
    progress: bool = False,
) -> FitConfig:
    """Build a `FitConfig` from flat settings, as a TOML file or a command line gives them.

    Args:
        model_name: A key of `models.MODELS`, in any letter case.
        horizon: The number of forecast steps.
        settings: Values for `lookback`, model options and `Recipe` fields. Names may have hyphens
            and any letter case, and text is converted to the setting's type.
        seed: As in `FitConfig`.
        progress: As in `FitConfig`.

    Raises:
        ValueError: If the model or a setting is unknown, or a value is invalid.
    """
    recipe_types = {recipe_field.name: recipe_field.type for recipe_field in fields(Recipe)}
    types = {"lookback": int | None} | models.get_option_types(model_name) | recipe_types
    values = {}
    for raw_name, value in settings.items():
        name = normalize_setting_name(raw_name)
        if name not in types:
            if name in models.get_option_types("searchcast") and model_name.lower() == "auto":
                raise ValueError(
                    f"{raw_name!r} is a setting of searchcast, which the model 'auto' does not "
                    "take; add --model searchcast, or pass 'searchcast' to Forecaster"
                )
            raise ValueError(
                f"model {model_name!r} has no setting {raw_name!r}; it has {', '.join(types)}"
            )
        values[name] = convert_setting(name, value, types[name])
    recipe_settings = {name: values.pop(name) for name in recipe_types if name in values}
    recipe, lookback = recipe_for(model_name, **recipe_settings), values.pop("lookback", None)
    return FitConfig(
        model_name, horizon, recipe, lookback, values, seed, progress, frozenset(recipe_settings)
    )
