"""The options that commands share."""

import inspect
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from lagkernels.models import MODELS

if TYPE_CHECKING:
    from lagkernels.forecaster.bounds import Bounds

InputFile = Annotated[
    Path, Argument(help="A CSV, TSV, Excel or Parquet file of series, wide or long.")
]
Horizon = Annotated[int, Option(help="Steps to forecast.")]
ModelName = Annotated[str, Option("--model", help=f"One of {', '.join(MODELS)}.")]
Lookback = Annotated[int | None, Option(help="Steps of history.  [default: the model's]")]
Epochs = Annotated[int | None, Option(help="Maximum number of epochs.  [default: the model's]")]
Assignments = Annotated[
    list[str] | None,
    Option(
        "--set",
        metavar="NAME=VALUE",
        help="A setting of the model or its training, such as depth=3. May be repeated.",
    ),
]
ConfigPath = Annotated[
    Path | None, Option("--config", help="A TOML file of such settings; options override it.")
]
Minimum = Annotated[
    float | None,
    Option("--min", help="Lower bound; -inf is none.  [default: 0 for a nonnegative series]"),
]
Maximum = Annotated[float | None, Option("--max", help="Upper bound.")]
Split = Annotated[
    str, Option(help="Training, validation and test: 70/10/20, or ett for 12/4/4 months.")
]
Seed = Annotated[int, Option(help="Seeds the initial weights and the order of windows.")]
SeedCount = Annotated[
    int,
    Option(
        "--seeds",
        metavar="N",
        help="Use N seeds from --seed, and report the mean and standard deviation.",
    ),
]
Device = Annotated[
    str | None, Option(help="cpu, cuda or cuda:N.  [default: a GPU if there is one]")
]


def _declare_read_options(
    time: Annotated[
        str | None, Option(metavar="COLUMN", help="The column of dates or steps.")
    ] = None,
    id: Annotated[
        str | None,
        Option("--id", metavar="COLUMN", help="The column that names each row's series."),
    ] = None,
    values: Annotated[
        list[str] | None,
        Option("--value", metavar="COLUMN", help="A column of values. May be repeated."),
    ] = None,
    covariates: Annotated[
        list[str] | None,
        Option(
            "--covariate",
            metavar="COLUMN",
            help="A column whose future values are known. May be repeated.",
        ),
    ] = None,
    holidays: Annotated[
        str | None, Option(metavar="COUNTRY", help="Use its public holidays, such as DE or DE-BY.")
    ] = None,
    date_format: Annotated[
        str | None, Option(help="How dates are written, such as %d/%m/%Y.")
    ] = None,
    decimal: Annotated[
        str | None, Option(metavar="MARK", help="The decimal mark of all numbers, . or ,")
    ] = None,
    missing: Annotated[
        list[str] | None,
        Option(metavar="MARKER", help="A missing-value marker, such as -200. May be repeated."),
    ] = None,
    frequency: Annotated[
        str | None,
        Option(metavar="STEP", help="Such as 15min, 1h, 1D, 1W or 1M.  [default: inferred]"),
    ] = None,
    duplicates: Annotated[
        str | None,
        Option(metavar="sum|mean|last", help="How to combine the rows that fall on one step."),
    ] = None,
    fill_gaps: Annotated[
        str | None, Option(metavar="missing|zero", help="The value of a step that has no row.")
    ] = None,
    encoding: Annotated[
        str | None,
        Option(metavar="NAME", help="Of a text file, such as cp1252 or utf-16.  [default: utf-8]"),
    ] = None,
    sheet: Annotated[
        str | None,
        Option(metavar="NAME", help="Of a workbook.  [default: the only one with a table]"),
    ] = None,
    as_is: Annotated[
        bool, Option("--as-is", help="Take the rows in file order, with any gaps and repeats.")
    ] = False,
) -> None:
    """Only the signature is used. Its parameters are fields of `data.ReadOptions`."""


def add_read_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace the `**read_options` of a command by the flags, in the signature that Typer reads."""
    parameters = [*inspect.signature(command).parameters.values()][:-1]
    parameters += inspect.signature(_declare_read_options).parameters.values()
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


def parse_bound_flags(minimum: float | None, maximum: float | None) -> "Bounds | None":
    """Return the bounds of `--min` and `--max`, or None if neither is given. Raises ValueError."""
    from lagkernels.forecaster.bounds import parse_bounds

    return None if minimum is None and maximum is None else parse_bounds((minimum, maximum))


def merge_settings(
    config_path: Path | None, assignments: list[str] | None, **flag_values: Any
) -> dict[str, Any]:
    """Merge the settings of a command. Each source overrides the one before it.

    Args:
        config_path: A TOML file, or None.
        assignments: The NAME=VALUE texts of `--set`. A value with commas is a list.
        **flag_values: The settings that have their own flag. None is skipped.

    Raises:
        ValueError: If the file is not TOML, or an assignment has no "=".
    """
    settings = {}
    if config_path is not None:
        try:
            settings = tomllib.loads(config_path.read_text("utf-8-sig"))
        except ValueError as error:
            raise ValueError(f"cannot read {config_path} as TOML in UTF-8: {error}") from error
    for assignment in assignments or ():
        name, separator, text = assignment.partition("=")
        if not separator:
            raise ValueError(f"--set got {assignment!r}; expected NAME=VALUE, such as depth=3")
        settings[name] = (
            text.strip("[] ").replace(" ", "").split(",") if "," in text else text.strip()
        )
    return settings | {name: value for name, value in flag_values.items() if value is not None}
