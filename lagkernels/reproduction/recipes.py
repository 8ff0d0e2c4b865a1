"""TOML recipe files. Top-level settings apply to all data sets; a list has a value per horizon."""

import tomllib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple


class Cell(NamedTuple):
    """One entry of a paper's results table, and the settings that reproduce it."""

    model: str
    data: str
    """The data file's name without suffixes. Case-insensitive."""
    horizon: int
    split: str
    settings: dict[str, Any]
    published: float
    """The paper's test MSE."""
    label: str
    """The model, and the recipe's `variant` if it has one."""

    def __str__(self) -> str:
        return f"{self.label} on {self.data} at horizon {self.horizon}"


def read_recipes(paths: Iterable[Path]) -> list[Cell]:
    """Parse recipe files.

    Args:
        paths: TOML files, or directories whose `.toml` files are read.

    Returns:
        The distinct cells, in file order.

    Raises:
        ValueError: A directory has no recipe, a recipe is invalid, or two cells have the same
            label, data set and horizon but differ.
        OSError: A file cannot be read.
    """
    cells: dict[str, Cell] = {}
    for path in paths:
        files = sorted(path.glob("*.toml")) if path.is_dir() else [path]
        if not files:
            raise ValueError(f"{path} contains no .toml file")
        for file in files:
            try:
                for cell in _parse_cells(tomllib.loads(file.read_text("utf-8-sig"))):
                    # A duplicate would mix two recipes' scores in one table row.
                    if cells.setdefault(str(cell), cell) != cell:
                        raise ValueError(
                            f'{cell} is defined twice; add a name, as in variant = "mine"'
                        )
            except ValueError as error:
                raise ValueError(f"cannot read {file} as a recipe: {error}") from error
    return list(cells.values())


def _parse_cells(recipe: dict[str, Any]) -> Iterator[Cell]:
    data_sets = recipe.pop("sets", None)
    if not (
        data_sets
        and isinstance(data_sets, dict)
        and all(isinstance(section, dict) for section in data_sets.values())
    ):
        raise ValueError("expected a table for each data set, such as [sets.ETTh1]")
    for data, overrides in data_sets.items():
        settings = recipe | overrides
        horizons, published = settings.pop("horizons", None), settings.pop("published", None)
        if not (isinstance(horizons, list) and all(isinstance(h, int) for h in horizons)):
            raise ValueError(f"{data} needs its horizons, such as horizons = [96, 192]")
        if not isinstance(published, dict):
            raise ValueError(f"{data} needs its scores, such as published.lagnet = [0.39, 0.44]")
        variant = settings.pop("variant", None)
        for model, scores in published.items():
            label = f"{model}, {variant}" if variant else model
            values_by_name = {
                name: _broadcast_to_horizons(f"{name} of {data}", value, len(horizons))
                for name, value in (settings | {"published": scores}).items()
            }
            for i, horizon in enumerate(horizons):
                cell_settings = {name: values[i] for name, values in values_by_name.items()}
                split, score = (
                    str(cell_settings.pop("split", "70/10/20")),
                    cell_settings.pop("published"),
                )
                if not (isinstance(score, int | float) and score > 0):
                    raise ValueError(f"a score of {data} is {score!r}; expected a number above 0")
                yield Cell(model.lower(), data, horizon, split, cell_settings, score, label)


def _broadcast_to_horizons(name: str, value: Any, horizon_count: int) -> list[Any]:
    values = value if isinstance(value, list) else [value] * horizon_count
    if len(values) != horizon_count:
        raise ValueError(
            f"{name} has {len(values)} values; expected 1 for each of {horizon_count} horizons"
        )
    return values
