"""Distribution of one set of settings over the models that a backtest compares."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from lagkernels import models
from lagkernels.training.config import normalize_setting_name
from lagkernels.training.recipe import Recipe

BASELINE_NAME = "seasonal-naive"


def distribute_settings(
    model_names: Sequence[str], settings: Mapping[str, Any]
) -> dict[str, dict[str, Any]]:
    """Give each setting to every model that takes it.

    Args:
        model_names: Keys of `models.MODELS`, in any letter case. Repeats are dropped.
        settings: As for `parse_fit_config`. A name `MODEL.NAME`, or a table `MODEL`, applies to
            that model only and overrides the others.

    Returns:
        The settings by model name, in lower case. A setting that no model takes goes to the first,
        so that `parse_fit_config` rejects it.

    Raises:
        ValueError: If a model is unknown, or a setting names one that is not in `model_names`.
    """
    shared: dict[str, dict[str, Any]] = {name.lower(): {} for name in model_names}
    specific: dict[str, dict[str, Any]] = {name: {} for name in shared}
    for key, value in settings.items():
        if "." in key or isinstance(value, dict):
            model_name, _, name = key.strip().lower().partition(".")
            if model_name not in specific:
                raise ValueError(
                    f"the setting {key!r} is for the model {model_name!r}; expected one of "
                    f"{', '.join(shared)}, or add it with --model"
                )
            for raw_name, item in ({name: value} if name else value).items():
                specific[model_name][normalize_setting_name(raw_name)] = item
        else:
            name = normalize_setting_name(key)
            recipients = [model_name for model_name in shared if _takes_setting(model_name, name)]
            for model_name in recipients or list(shared)[:1]:
                shared[model_name][name] = value
    return {name: shared[name] | specific[name] for name in shared}


def _takes_setting(model_name: str, name: str) -> bool:
    if name == "lookback":  # One below the period would remove the season from the baseline.
        return model_name != BASELINE_NAME
    if name in (field.name for field in fields(Recipe)):
        return models.get_model_spec(model_name).supports_adam
    return name in models.get_option_types(model_name)
