"""`lagkernels evaluate`."""

import dataclasses
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lagkernels.cli import options
from lagkernels.cli.process_group import run_on_all_ranks
from lagkernels.utils.seeds import list_seeds, summarize_scores

if TYPE_CHECKING:
    import pandas as pd

    from lagkernels.models import Model
    from lagkernels.training import Evaluation, FitConfig, Noise


@options.add_read_options
def run_evaluate_command(
    file: options.InputFile,
    horizon: options.Horizon,
    model_name: options.ModelName = "lagnet",
    lookback: options.Lookback = None,
    epochs: options.Epochs = None,
    assignments: options.Assignments = None,
    config_path: options.ConfigPath = None,
    split: options.Split = "70/10/20",
    seed: options.Seed = 0,
    seed_count: options.SeedCount = 1,
    device: options.Device = None,
    noise_ratio: Annotated[
        float | None,
        typer.Option(
            "--noise", metavar="FRACTION", help="Add noise to this fraction of each test history."
        ),
    ] = None,
    noise_strength: Annotated[
        float | None, typer.Option(help="Its standard deviation, standardized.  [default: 3]")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    **read_options: Any,
) -> None:
    """Train a model on a file and score it on the test split."""
    from lagkernels import data, training

    settings = options.merge_settings(config_path, assignments, lookback=lookback, epochs=epochs)
    config = training.parse_fit_config(model_name, horizon, settings, seed=seed, progress=True)
    noise = None
    if noise_ratio is not None:
        strength = training.Noise.strength if noise_strength is None else noise_strength
        noise = training.Noise(noise_ratio, strength, seed)
    elif noise_strength is not None:
        raise ValueError("--noise-strength needs --noise, the fraction of each history with noise")
    seeds, table = list_seeds(seed, seed_count), data.read_table(file, **read_options)
    results = [result for result, _ in run_evaluations(config, table, split, device, seeds, noise)]
    typer.echo(_format_json(results) if as_json else _format_text(results))


def _format_json(results: "list[Evaluation]") -> str:
    runs = [dataclasses.asdict(result) for result in results]
    if len(runs) == 1:
        return json.dumps(runs[0])
    fields = runs[0] | {"seconds": sum(run["seconds"] for run in runs), "runs": runs}
    for name in "mse", "mae", "validation_mse":
        fields[name], fields[f"{name}_std"] = summarize_scores([run[name] for run in runs])
    return json.dumps(fields)


def _format_text(results: "list[Evaluation]") -> str:
    first, epoch_count = results[0], sum(result.epochs for result in results)
    mse = summarize_scores([result.mse for result in results])
    mae = summarize_scores([result.mae for result in results])
    method = f"{epoch_count} epochs" if epoch_count else "solved from moments"
    seeds = f", seeds {first.seed} to {results[-1].seed}" if len(results) > 1 else ""
    return (
        f"{first.model}, {first.lookback} -> {first.horizon} steps, "
        f"{first.parameters:,} parameters{seeds}\n"
        f"test MSE {mse:.4f}, MAE {mae:.4f} (standardised), "
        f"over {first.windows:,} windows of {first.series} series\n"
        f"{method} in {sum(result.seconds for result in results):.1f} s on {first.device}, "
        f"back end {first.backend}"
    )


def run_evaluations(
    config: "FitConfig",
    table: "pd.DataFrame",
    split: str,
    device: str | None,
    seeds: Sequence[int],
    noise: "Noise | None" = None,
) -> list[tuple["Evaluation", "Model"]]:
    """Evaluate each seed in torchrun's group, if any. Ranks other than 0 then exit."""
    from lagkernels.training import evaluate_model

    with run_on_all_ranks(device):
        results = [
            evaluate_model(
                dataclasses.replace(config, seed=seed),
                table,
                split=split,
                device=device,
                test_noise=noise and dataclasses.replace(noise, seed=seed),
            )
            for seed in seeds
        ]
    return results
