"""`lagkernels explain`."""

import dataclasses
import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lagkernels.cli import options
from lagkernels.cli.evaluate import run_evaluations
from lagkernels.models import MODELS
from lagkernels.utils import files, plotting

if TYPE_CHECKING:
    from lagkernels.diagnostics import Explanation
    from lagkernels.training import FitConfig

_SUMMARY_FILE_NAME = "explanation.json"
_MAX_REPORTED_LAG = 720


@options.add_read_options
def run_explain_command(
    file: options.InputFile,
    horizon: options.Horizon,
    model_name: Annotated[
        str | None,
        typer.Option(
            "--model",
            help=f"One of {', '.join(MODELS)}.  [default: lagnet; auto with --covariate or "
            "--holidays]",
        ),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", help="The output directory.  [default: ./FILE-MODEL-HORIZON]"
        ),
    ] = None,
    lookback: options.Lookback = None,
    epochs: options.Epochs = None,
    assignments: options.Assignments = None,
    config_path: options.ConfigPath = None,
    split: options.Split = "70/10/20",
    seed: options.Seed = 0,
    device: options.Device = None,
    **read_options: Any,
) -> None:
    """Train a model as evaluate does, then plot what it learned and the data's statistics."""
    from lagkernels import data, training
    from lagkernels.data.io.csv_writer import escape_control_characters
    from lagkernels.diagnostics.plots import PLOTS

    has_effects = read_options["covariates"] or read_options["holidays"]
    model_name = model_name or ("auto" if has_effects else "lagnet")
    default_directory = Path(f"{file.stem.removesuffix('.csv')}-{model_name.lower()}-{horizon}")
    output_directory = output.expanduser() if output else default_directory
    paths = [output_directory / f"{name}{suffix}" for name in PLOTS for suffix in (".csv", ".png")]
    _validate_output_directory(output_directory, paths, [file.expanduser(), config_path])
    settings = options.merge_settings(config_path, assignments, lookback=lookback, epochs=epochs)
    config = training.parse_fit_config(model_name, horizon, settings, seed=seed, progress=True)
    if config.model_name == "auto" and has_effects:
        explanation, lines = _explain_effects(config, file, read_options, device)
    elif config.solver_name == "ensemble":
        raise ValueError(
            f"explain needs gradients, and {config.model_name} has none; use --model searchcast, "
            "or auto with --covariate or --holidays for their effects"
        )
    else:
        explanation, lines = _explain_model(config, file, read_options, device, split)

    summary = explanation.findings | {"tables": list(explanation.tables)}
    contents = {
        output_directory / _SUMMARY_FILE_NAME: json.dumps(summary, indent=2).encode() + b"\n"
    }
    for name, result_table in explanation.tables.items():
        image_path = output_directory / f"{name}.png"
        contents[image_path] = plotting.render_figure(
            partial(PLOTS[name], table=result_table), image_path
        )
        contents[output_directory / f"{name}.csv"] = data.to_csv(result_table).encode()
    output_directory.mkdir(parents=True, exist_ok=True)
    files.write_files_atomically(contents)
    for stale_path in set(paths) - set(contents):
        stale_path.unlink(missing_ok=True)

    typer.echo(escape_control_characters("\n".join(lines)))
    typer.echo(f"in {output_directory}, each as .png and .csv: {', '.join(explanation.tables)}")


def _explain_model(
    config: "FitConfig", file: Path, read_options: dict[str, Any], device: str | None, split: str
) -> tuple["Explanation", list[str]]:
    """Return the analyses of a differentiable model with its scores, and the lines to print."""
    from lagkernels import data, diagnostics

    table = data.read_table(file, **read_options)
    [(result, model)] = run_evaluations(config, table, split, device, [config.seed])
    *_, test_windows = data.split_windows(
        table, split, model.lookback, model.horizon, result.device
    )
    explanation = diagnostics.explain(model, table, test_windows, config.seed)
    score_line = (
        f"{result.model}, {result.lookback} -> {result.horizon} steps: "
        f"test MSE {result.mse:.4f}, MAE {result.mae:.4f} (standardised)"
    )
    findings = dataclasses.asdict(result) | explanation.findings
    return explanation._replace(findings=findings), [score_line, *_format_findings(explanation)]


def _explain_effects(
    config: "FitConfig", file: Path, read_options: dict[str, Any], device: str | None
) -> tuple["Explanation", list[str]]:
    """Return the effects that `auto` fits to all rows, and the lines to print."""
    from lagkernels import data, diagnostics
    from lagkernels.diagnostics.effect_plots import average_effects
    from lagkernels.forecaster import Forecaster

    dataset = data.read_series(file, data.ReadOptions(**read_options))
    forecaster = Forecaster.from_config(config, dataset.read_options, device).fit(dataset)
    table = forecaster.compute_effects(dataset)
    lines, effects = [forecaster.summary], {}
    for source, group in average_effects(table).groupby("source", sort=False):
        effects[source] = by_value = group.droplevel("source").to_dict()
        extremes = (function(by_value, key=by_value.__getitem__) for function in (min, max))
        text = " to ".join(f"{by_value[value]:+.4g} ({value})" for value in extremes)
        lines.append(f"{source}: {f'from {text}' if group.any() else 'no effect'}")
    findings = {"model": config.model_name, "horizon": config.horizon, "effects": effects}
    return diagnostics.Explanation({"effects": table}, findings), lines


def _validate_output_directory(
    output_directory: Path, paths: list[Path], input_paths: list[Path | None]
) -> None:
    """Check that the directory is writable, and that only earlier output would be replaced."""
    if not output_directory.is_dir():
        first_non_directory = next(
            path
            for path in (*reversed(output_directory.parents), output_directory)
            if not path.is_dir()
        )
        if first_non_directory.exists():
            raise ValueError(
                f"cannot write to {output_directory}: {first_non_directory} is a file; "
                "name a directory"
            )
        files.check_outputs([first_non_directory])
        return
    files.check_outputs([output_directory / _SUMMARY_FILE_NAME, *paths], input_paths)
    previous_stems = _read_previous_stems(output_directory / _SUMMARY_FILE_NAME)
    for path in output_directory / _SUMMARY_FILE_NAME, *paths:
        if path.exists() and path.stem not in previous_stems:
            raise ValueError(f"{path} is not from an earlier explanation; name another directory")


def _read_previous_stems(summary_path: Path) -> list[str]:
    """Return the stems of the files that an earlier run wrote."""
    try:
        return [summary_path.stem, *json.loads(summary_path.read_bytes())["tables"]]
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return []


def _format_findings(explanation: "Explanation") -> Iterator[str]:
    errors, findings = explanation.tables["errors"]["mse"], explanation.findings
    yield f"MSE is {errors.iloc[0]:.4f} at the first step and {errors.iloc[-1]:.4f} at the last"
    positions = ", ".join(map(str, findings["important_positions"]))
    yield f"history positions that weigh most (0 is the newest): {positions}"
    if power_law := findings.get("power_law"):
        yield f"chosen lookback = {power_law['factor']:.1f} * horizon^{power_law['exponent']:.2f}"
    if spectrum := findings.get("spectrum"):
        for side, kappa in spectrum["kappa95"].items():
            values = ", ".join(f"{kind} {value:.2f}" for kind, value in kappa.items())
            shape = "{patches} patches of {patch}".format(**spectrum)
            yield f"kappa95 across {side} ({shape}): {values}"
    if (correlations := explanation.tables.get("autocorrelation")) is not None:
        last_row = correlations.loc[:_MAX_REPORTED_LAG].dropna(how="all").iloc[-1].dropna()
        values = ", ".join(f"{name} {value:.2f}" for name, value in last_row.items())
        yield f"autocorrelation at lag {last_row.name}: {values}"
