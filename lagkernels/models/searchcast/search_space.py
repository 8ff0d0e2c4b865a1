"""The input of SearchCast's hyperparameter search, its result, and the result's stored form."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from lagkernels.utils.validation import validate_sizes

Scope = Literal["local", "global"]
Method = Literal["standard", "robust"]
Noise = Literal["none", "time", "frequency"]

# Saved models hold each cell and each setting as a JSON array in this order. Never reorder these.
_STORED_CELL_FIELDS = ("series", "first_step", "last_step", "setting", "validation_mse")
_STORED_SETTING_FIELDS = (
    "window_lookback",
    "lookback",
    "scope",
    "method",
    "tail",
    "noise",
    "sigma",
    "penalty",
)


@dataclass(frozen=True, kw_only=True)
class SearchSpace:
    """The options of `SearchCast`, with the candidate values of each axis in ascending order.

    `lookbacks` and `penalties` are None where the search derives them from the data.

    Raises:
        ValueError: A lookback, a tail, a group size or `fold_count` is not a positive integer.
    """

    lookbacks: tuple[int, ...] | None
    scopes: tuple[Scope, ...]
    methods: tuple[Method, ...]
    tails: tuple[int, ...]
    noises: tuple[Noise, ...]
    sigmas: tuple[float, ...]
    penalties: tuple[float, ...] | None
    step_group: int
    series_group: int | None
    pooled: bool | None
    fold_count: int

    def __post_init__(self) -> None:
        validate_sizes(
            step_group=self.step_group, series_group=self.series_group, folds=self.fold_count
        )
        for lookback in self.lookbacks or ():
            validate_sizes(lookbacks=lookback)
        for tail in self.tails:
            validate_sizes(tail=tail)

    @property
    def min_lookback(self) -> int:
        """The shortest usable lookback: a local normalisation needs `tail` values."""
        return self.tails[0] if self.scopes == ("local",) else 1


class Setting(NamedTuple):
    """The hyperparameters of one ridge regression."""

    window_lookback: int
    """The lookback of the windows that it is scored on. It uses their last `lookback` lags."""
    lookback: int
    scope: str
    """The normalisation scope, or "seasonal", which repeats the last `lookback` values."""
    method: str
    tail: int
    """The number of most recent values that give the centre and scale; 0 in the global scope."""
    noise: str
    sigma: float
    penalty: float
    """The ridge penalty per training window."""

    @property
    def moment_key(self) -> tuple[int, str, str]:
        """Equal for the settings that can be solved from one set of window moments."""
        return self.window_lookback, self.scope, self.method


class Cell(NamedTuple):
    """The series and forecast steps that share one setting and one regression."""

    series: list[int]
    first_step: int
    last_step: int
    """Inclusive. Steps are numbered from 1."""
    setting: Setting
    validation_mse: float


class SearchResult(NamedTuple):
    """The selected cells, and each lookback's minimum validation MSE per step group."""

    cells: list[Cell]
    mse_by_lookback: dict[int, list[float]]


def serialize_result(result: SearchResult) -> bytes:
    """Return `result` as the JSON that a state dict holds in `_extra_state`."""
    stored_cells = []
    for cell in result.cells:
        stored_setting = [getattr(cell.setting, name) for name in _STORED_SETTING_FIELDS]
        fields = cell._asdict() | {"setting": stored_setting}
        stored_cells.append([fields[name] for name in _STORED_CELL_FIELDS])
    return json.dumps({"cells": stored_cells, "curves": [*result.mse_by_lookback.items()]}).encode()


def deserialize_result(content: bytes) -> SearchResult:
    """Return the result that `serialize_result` stored as `content`."""
    stored, cells = json.loads(content), []
    for stored_cell in stored["cells"]:
        fields = dict(zip(_STORED_CELL_FIELDS, stored_cell, strict=True))
        setting = Setting(**dict(zip(_STORED_SETTING_FIELDS, fields.pop("setting"), strict=True)))
        cells.append(Cell(**fields, setting=setting))
    return SearchResult(cells, dict(stored["curves"]))


def parse_axis(name: str, option: Any, choices: tuple[str, ...] = ()) -> tuple[Any, ...]:
    """Return the distinct values of `option`, one value or a sequence, in ascending order.

    Raises:
        ValueError: There is no value, or one is not in `choices` or, if there are no `choices`,
            is not a number in (0, 1e12). The message calls the option `name`.
    """
    values = option if isinstance(option, Sequence) and not isinstance(option, str) else [option]
    if choices:
        is_valid, expected = all(value in choices for value in values), ", ".join(choices)
    else:
        is_valid = all(isinstance(value, int | float) and 0 < value < 1e12 for value in values)
        expected = "numbers above 0 and below 1e12"
    if not (is_valid and values):
        raise ValueError(f"{name} is {option!r}; expected one or more of: {expected}")
    return tuple(sorted(set(values)))
