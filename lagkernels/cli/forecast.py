"""`lagkernels forecast`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from lagkernels.cli import options
from lagkernels.cli.output_paths import parse_output_paths
from lagkernels.cli.process_group import run_on_all_ranks
from lagkernels.utils import files


@options.add_read_options
def run_forecast_command(
    context: typer.Context,
    file: options.InputFile,
    horizon: Annotated[
        int | None, Option(help="Steps to forecast. Required, except with --load.")
    ] = None,
    model: options.ModelName = "auto",
    level: Annotated[
        list[float] | None,
        Option(metavar="PERCENT", help="Add intervals, such as 90. May be repeated."),
    ] = None,
    quantile: Annotated[
        list[float] | None,
        Option(metavar="PROBABILITY", help="Add a quantile, such as 0.9. May be repeated."),
    ] = None,
    future_path: Annotated[
        Path | None, Option("--future-covariates", help="A file with the covariates' next rows.")
    ] = None,
    minimum: options.Minimum = None,
    maximum: options.Maximum = None,
    output_path: Annotated[
        Path | None, Option("--output", "-o", help="A CSV file.  [default: standard output]")
    ] = None,
    plot_path: Annotated[
        Path | None, Option("--plot", help="Draw the forecast as PNG, SVG, PDF or JPEG.")
    ] = None,
    save_path: Annotated[
        Path | None, Option("--save", help="Save the fitted model to this file.")
    ] = None,
    load_path: Annotated[
        Path | None, Option("--load", help="Use a saved model, and train nothing.")
    ] = None,
    lookback: options.Lookback = None,
    epochs: options.Epochs = None,
    assignments: options.Assignments = None,
    config_path: options.ConfigPath = None,
    seed: options.Seed = 0,
    device: options.Device = None,
    **read_flags: Any,
) -> None:
    """Forecast the steps after the end of a file."""
    if horizon is None and load_path is None:
        context.fail("Missing option '--horizon'.")
    load_path = load_path and load_path.expanduser()
    output_path, plot_path, save_path = parse_output_paths(
        output_path, plot_path, save_path, input_paths=[file, future_path, load_path, config_path]
    )
    settings = options.merge_settings(config_path, assignments, lookback=lookback, epochs=epochs)

    from lagkernels import data
    from lagkernels.forecaster import Forecaster
    from lagkernels.forecaster.intervals import parse_levels, parse_quantiles
    from lagkernels.forecaster.plots import render_forecast
    from lagkernels.training import distributed, parse_fit_config

    levels, read_options = parse_levels(level), data.ReadOptions(**read_flags)
    quantiles = parse_quantiles(quantile)
    bounds = options.parse_bound_flags(minimum, maximum)
    with run_on_all_ranks(device):
        if load_path:
            forecaster = Forecaster.load(load_path, device=device)
            arguments = {"model": model.lower(), "horizon": horizon, "seed": seed}
            arguments = {
                name: value for name, value in arguments.items() if _is_explicit(context, name)
            }
            forecaster.apply_options(arguments, settings, read_options)
            forecaster.bounds = bounds or forecaster.bounds
        else:
            assert horizon is not None
            config = parse_fit_config(model, horizon, settings, seed=seed, progress=True)
            forecaster = Forecaster.from_config(config, read_options, device, bounds)
            forecaster.fit(file)
        with distributed.share_forecasts():
            forecast = forecaster.forecast(
                file if load_path else None,
                levels,
                quantiles=quantiles,
                future_covariates=future_path,
            )

    csv_content = data.to_csv(forecast.to_frame()).encode()
    contents = {output_path: csv_content} if output_path else {}
    contents |= {plot_path: render_forecast(forecast, plot_path)} if plot_path else {}
    contents |= {save_path: forecaster.to_bytes()} if save_path else {}
    files.write_files_atomically(contents)
    typer.echo(forecaster.summary + "".join(f"\nwrote {path}" for path in contents), err=True)
    if not output_path:
        typer.echo(csv_content, nl=False)


def _is_explicit(context: typer.Context, parameter_name: str) -> bool:
    source = context.get_parameter_source(parameter_name)
    return source is not None and source.name != "DEFAULT"
