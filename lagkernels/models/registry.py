"""The table of models. It imports no torch, so that `--help` can list them."""

from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any

from lagkernels.models.options import get_keyword_parameters, get_option_defaults

if TYPE_CHECKING:
    from lagkernels.models.base import Model

_MIN_LOOKBACK = 4


@dataclass(frozen=True)
class ModelSpec:
    """What training, the forecaster and the commands need to know about a model.

    Attributes:
        module_name: The module in `lagkernels.models` that exports the class.
        class_name: A subclass of `Model`. Its keyword-only parameters are the model's options.
        default_lookback: The lookback if the user sets none.
        solver_name: The default solver, a key of `training.solvers.registry.SOLVERS`.
        supports_adam: Whether a setting for Adam selects Adam instead of being an error.
        recipe_name: The default `Recipe`, a key of the table in `training.recipe`.
        patch_option: The option, if any, whose value must divide the lookback.
        scale_count_option: The option, if any, whose value n needs a lookback of 2 ** (n - 1).
    """

    module_name: str
    class_name: str
    default_lookback: int = 96
    solver_name: str = "adam"
    supports_adam: bool = True
    recipe_name: str = "lagnet"
    patch_option: str = ""
    scale_count_option: str = ""

    def import_class(self) -> type["Model"]:
        """Import and return the model's class."""
        module = import_module(f"lagkernels.models.{self.module_name}")
        model_class: type[Model] = getattr(module, self.class_name)
        return model_class

    def resolve_options(self, options: dict[str, Any]) -> dict[str, Any]:
        """Return `options` with the default of every other option."""
        return get_option_defaults(self.import_class()) | options

    def get_min_lookback(self, options: dict[str, Any]) -> int:
        """Return the shortest lookback that `shrink_lookback` selects under `options`."""
        scale_count = self.resolve_options(options).get(self.scale_count_option, 1)
        patch = max(options.get(self.patch_option, 1), 1)
        return int(-(-max(_MIN_LOOKBACK, 2 ** min(scale_count - 1, 30)) // patch) * patch)

    def shrink_lookback(self, limit: int, options: dict[str, Any]) -> tuple[int, dict[str, Any]]:
        """Return the longest valid lookback up to `limit` and the default, and its options.

        The default patch length is reduced if the lookback would hold fewer than two patches.
        """
        min_lookback = self.get_min_lookback(options)
        lookback = max(min(limit, self.default_lookback), min_lookback)
        if not self.patch_option:
            return lookback, options
        patch = self.resolve_options(options)[self.patch_option]
        if self.patch_option not in options and lookback < 2 * patch:
            patch = lookback // 4
            options = options | {self.patch_option: patch}
        return lookback - lookback % max(patch, 1), options


_MULTISCALE: dict[str, Any] = {"recipe_name": "timemixer", "scale_count_option": "scales"}
_ENSEMBLE: dict[str, Any] = {
    "default_lookback": 3200,
    "solver_name": "ensemble",
    "supports_adam": False,
}
MODELS = {
    "auto": ModelSpec("ensemble.model", "Ensemble", **_ENSEMBLE),
    "theta": ModelSpec("ensemble.model", "Theta", **_ENSEMBLE),
    "seasonal-naive": ModelSpec("ensemble.model", "SeasonalNaive", **_ENSEMBLE),
    "searchcast": ModelSpec(
        "searchcast", "SearchCast", 2048, solver_name="searchcast", supports_adam=False
    ),
    "laglayer": ModelSpec("laglayer", "LagLayerModel", solver_name="laglayer"),
    "lagnet": ModelSpec("lagnet", "LagNet"),
    "linear": ModelSpec("linear", "LinearModel"),
    "tstruct": ModelSpec("tstruct", "TStruct", 720, recipe_name="tstruct", patch_option="patch"),
    "dlinear": ModelSpec("dlinear", "DLinear", recipe_name="dlinear"),
    "dlaglayer": ModelSpec("dlinear", "DLagLayer", recipe_name="dlinear"),
    "timemixer": ModelSpec("timemixer", "TimeMixer", **_MULTISCALE),
    "lag-timemixer": ModelSpec("timemixer", "LagTimeMixer", **_MULTISCALE),
    "timekan": ModelSpec("timekan", "TimeKAN", **_MULTISCALE),
    "lag-timekan": ModelSpec("timekan", "LagTimeKAN", **_MULTISCALE),
}


def get_model_spec(name: str) -> ModelSpec:
    """Return the table entry of a model.

    Args:
        name: A key of `MODELS`, in any letter case.

    Raises:
        ValueError: If no model has that name.
    """
    if name.lower() not in MODELS:
        raise ValueError(f"model is {name!r}; expected one of {', '.join(MODELS)}")
    return MODELS[name.lower()]


def get_model_class(name: str) -> type["Model"]:
    """Return the class of the model `name`. Raises ValueError if no model has that name."""
    return get_model_spec(name).import_class()


def get_option_types(name: str) -> dict[str, Any]:
    """Return {option: type} for the model `name`. Raises ValueError if no model has that name."""
    return {p.name: p.annotation for p in get_keyword_parameters(get_model_class(name))}


def find_model_name(module: object) -> str | None:
    """Return the name of the nearest class of `module` in `MODELS`, or None if there is none."""
    for base in type(module).__mro__:
        for name, spec in MODELS.items():
            if spec.class_name == base.__name__ and spec.import_class() is base:
                return name
    return None


def build(name: str, lookback: int, horizon: int, channels: int, **options: Any) -> "Model":
    """Construct a model by name, with untrained weights.

    Args:
        name: A key of `MODELS`, in any letter case.
        lookback: The number of input steps.
        horizon: The number of output steps.
        channels: The number of series.
        **options: Keyword-only parameters of the model's class.

    Returns:
        A module that maps [batch, lookback, channels] to [batch, horizon, channels].

    Raises:
        ValueError: If the name or an option is unknown, or a value is invalid.
    """
    option_types = get_option_types(name)
    for option in options:
        if option not in option_types:
            raise ValueError(
                f"model {name!r} has no option {option!r}; "
                f"it has {', '.join(option_types) or 'none'}"
            )
    return get_model_class(name)(lookback, horizon, channels, **options)
