"""`lagkernels backtest`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from lagkernels.cli import options
from lagkernels.cli.output_paths import is_standard_output, parse_output_paths
from lagkernels.cli.process_group import run_on_all_ranks
from lagkernels.models import MODELS
from lagkernels.utils import files, plotting

if TYPE_CHECKING:
    import pandas as pd

    from lagkernels.forecaster import Backtest


@options.add_read_options
def run_backtest_command(
    file: options.InputFile,
    horizon: options.Horizon,
    model_names: Annotated[
        list[str] | None,
        Option(
            "--model",
            help=f"One of {', '.join(MODELS)}. May be repeated; seasonal-naive is always "
            "included.  [default: auto]",
        ),
    ] = None,
    origin_count: Annotated[int, Option(metavar="N", help="Forecasts per series.")] = 5,
    origin_stride: Annotated[
        int | None, Option(metavar="ROWS", help="Rows between origins.  [default: the horizon]")
    ] = None,
    refit: Annotated[bool, Option(help="Fit at every origin, or only at the first.")] = True,
    align_ends: Annotated[
        bool,
        Option("--align-ends", help="Count origins from each series' end, not the latest date."),
    ] = False,
    level: Annotated[float, Option(metavar="PERCENT", help="Of the scored intervals.")] = 90,
    minimum: options.Minimum = None,
    maximum: options.Maximum = None,
    per_series: Annotated[bool, Option("--per-series", help="Add each series' scores.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    output_path: Annotated[
        Path | None, Option("--output", "-o", help="A CSV file for the forecasts.")
    ] = None,
    plot_path: Annotated[
        Path | None, Option("--plot", help="Draw the forecasts as PNG, SVG, PDF or JPEG.")
    ] = None,
    lookback: options.Lookback = None,
    epochs: options.Epochs = None,
    assignments: options.Assignments = None,
    config_path: options.ConfigPath = None,
    seed: options.Seed = 0,
    device: options.Device = None,
    **read_flags: Any,
) -> None:
    """Score forecasts from earlier rows of a file, beside seasonal naive."""
    prints_csv = is_standard_output(output_path)
    output_path, plot_path = parse_output_paths(
        output_path, plot_path, input_paths=[file, config_path]
    )
    settings = options.merge_settings(config_path, assignments, lookback=lookback, epochs=epochs)

    from lagkernels import data
    from lagkernels.forecaster import Forecaster
    from lagkernels.training import parse_fit_config
    from lagkernels.training.shared_settings import BASELINE_NAME, distribute_settings

    read_options = data.ReadOptions(**read_flags)
    bounds = options.parse_bound_flags(minimum, maximum)
    settings_by_model = distribute_settings([*(model_names or ["auto"]), BASELINE_NAME], settings)
    configs = [
        parse_fit_config(name, horizon, model_settings, seed=seed, progress=True)
        for name, model_settings in settings_by_model.items()
    ]
    with run_on_all_ranks(device):
        first, *others = (Forecaster.from_config(c, read_options, device, bounds) for c in configs)
        backtest = first.backtest(
            file,
            origin_count,
            origin_stride,
            refit,
            level=level,
            compare=others,
            align_ends=align_ends,
        )

    contents = {output_path: data.to_csv(backtest.forecasts).encode()} if output_path else {}
    contents |= {plot_path: backtest.render_plot(plot_path)} if plot_path else {}
    files.write_files_atomically(contents)
    for path in contents:
        typer.echo(f"wrote {path}", err=True)
    if as_json:
        report = _format_json(backtest, per_series)
    else:
        tables = [backtest.series_scores, backtest.scores] if per_series else [backtest.scores]
        report = "\n\n".join(_format_table(scores, level) for scores in tables)
    typer.echo(report, err=prints_csv)
    if prints_csv:
        typer.echo(data.to_csv(backtest.forecasts).encode(), nl=False)


def _format_json(backtest: "Backtest", per_series: bool) -> str:
    def list_records(scores: "pd.DataFrame") -> list[dict[Any, Any]]:
        return scores.astype(object).where(scores.notna(), None).to_dict("records")

    result: dict[str, Any] = {
        "models": {row.pop("model"): row for row in list_records(backtest.scores)}
    }
    for row in list_records(backtest.series_scores) if per_series else ():
        result.setdefault("series", {}).setdefault(row.pop("series"), {})[row.pop("model")] = row
    return json.dumps(result)


def _format_table(scores: "pd.DataFrame", level: float) -> str:
    """Names are aligned left and numbers right. An undefined score is a dash."""
    formats: dict[str, tuple[str, Any]] = {
        "series": ("series", plotting.format_label),
        "model": ("model", str),
        "mae": ("MAE", _format_error),
        "rmse": ("RMSE", _format_error),
        "mase": ("MASE", "{:.3f}".format),
        "coverage": (f"{level:g}% coverage", "{:.1%}".format),
        "seconds": ("time", "{:.1f} s".format),
    }
    columns = []
    for name in scores.columns:
        header, format_cell = formats[name]
        cells = [header, *scores[name].map(format_cell, na_action="ignore").astype(object)]
        cells = [cell if isinstance(cell, str) else "-" for cell in cells]
        align, width = str.ljust if name in ("series", "model") else str.rjust, max(map(len, cells))
        columns.append([align(cell, width) for cell in cells])
    return "\n".join(map("  ".join, zip(*columns, strict=True)))


def _format_error(error: float) -> str:
    return f"{error:,.0f}" if 999.95 <= error < 1e12 else f"{error:#.4g}"
