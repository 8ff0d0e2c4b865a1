"""Times epochs and inference beside plain PyTorch, on the CPU and on generated series.

python -m benchmarks.scripts.jobs [--model NAME] [--size SIZE]
"""

import argparse
import copy
import functools
from typing import NamedTuple

import torch

from benchmarks.baselines import lagnet as lagnet_baselines
from benchmarks.baselines import tstruct as tstruct_baselines
from benchmarks.harness import create_baseline_step, measure_median_times
from lagkernels import data, models, training
from lagkernels.utils.runtime import keep_freed_memory
from python_tests.support import reference_models
from python_tests.support.oracle import assert_close


def bind_multiscale_block(block, **options):
    return functools.partial(
        reference_models.forecast_multiscale, block=functools.partial(block, **options)
    )


BASELINES = {
    **dict.fromkeys(["linear", "laglayer"], lagnet_baselines.forecast_single_layer),
    "lagnet": lagnet_baselines.forecast_lagnet,
    "tstruct": tstruct_baselines.forecast_tstruct,
    **dict.fromkeys(
        ["dlinear", "dlaglayer"], functools.partial(reference_models.forecast_dlinear, window=25)
    ),
    **dict.fromkeys(
        ["timemixer", "lag-timemixer"],
        bind_multiscale_block(reference_models.apply_mixer_block, window=25),
    ),
    **dict.fromkeys(
        ["timekan", "lag-timekan"], bind_multiscale_block(reference_models.apply_kan_block, order=0)
    ),
}


class Job(NamedTuple):
    model: str
    size: str = "ETTh1"
    channels: int = 7
    horizon: int = 96
    batch_size: int | None = None
    batch_counts: tuple[int, int] | None = None  # of training and validation, if not all of ETTh1's
    options: tuple = ()


# A whole epoch of Solar would take plain PyTorch many hours, so these take its first batches.
_SOLAR = {"size": "Solar", "channels": 137, "options": (("depth", 4), ("maps", 12))}
JOBS = [
    *(Job(model) for model in BASELINES),
    *(Job("lagnet", horizon=horizon) for horizon in (336, 720)),
    Job("lagnet", horizon=96, batch_size=64, batch_counts=(3, 1), **_SOLAR),
    Job("lagnet", horizon=720, batch_size=64, batch_counts=(1, 0), **_SOLAR),
]


def run_baseline_epoch(forecast, compute_loss, model, train, validation, recipe):
    run_step = create_baseline_step(forecast, compute_loss, model.train(), train, recipe)
    for batch_indices in torch.randperm(len(train)).split(recipe.batch_size):
        run_step(batch_indices)
    model.eval()
    with torch.no_grad():
        return sum(
            (forecast(x) - y).square().sum()
            for x, y in validation.iterate_batches(recipe.batch_size)
        )


def measure_job(job):
    """Time an epoch, a batch of inference and one window, and return a Markdown table row."""
    torch.manual_seed(0)
    lookback = models.get_model_spec(job.model).default_lookback
    model = models.build(job.model, lookback, job.horizon, job.channels, **dict(job.options)).eval()
    baseline_model = copy.deepcopy(model)
    run_baseline = functools.partial(BASELINES[job.model], baseline_model)
    batch_size = job.batch_size or training.recipe_for(job.model).max_batch_size
    recipe = training.recipe_for(job.model, epochs=1, batch_size=batch_size)
    series, _ = data.standardised(data.generated(11_520, job.channels), 8640)
    parts = series[:8640], series[8640 - lookback :]
    if job.batch_counts:
        parts = [
            series[: lookback + job.horizon + max(n * batch_size - 1, 0)] for n in job.batch_counts
        ]
    train, validation = (data.Windows(part, lookback, job.horizon) for part in parts)

    x, _ = train.gather_batch(torch.arange(batch_size))
    with torch.no_grad():
        assert_close(model(x[:2]), run_baseline(x[:2]))
        implementations = {"lagkernels": model, "plain": run_baseline}
        inference_times = [
            measure_median_times(
                {
                    name: functools.partial(function, windows)
                    for name, function in implementations.items()
                }
            )
            for windows in (x, x[:1])
        ]
    compute_loss = (tstruct_baselines if job.model == "tstruct" else lagnet_baselines).compute_loss
    epoch_calls = {
        "lagkernels": lambda: training.train(model, train, validation, recipe),
        "plain": lambda: run_baseline_epoch(
            run_baseline, compute_loss, baseline_model, train, validation, recipe
        ),
    }
    cells = [
        f"{times['lagkernels'] * 1e3:,.{0 if times['lagkernels'] > 0.1 else 2}f} | "
        f"**{times['plain'] / times['lagkernels']:.2f}×**"
        for times in (measure_median_times(epoch_calls), *inference_times)
    ]
    return f"| {job.model}, {job.size}, H = {job.horizon} | {batch_size} | {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", choices=BASELINES, action="append", help="by default all")
    parser.add_argument("--size", choices=["ETTh1", "Solar"], help="by default both")
    arguments = parser.parse_args()
    keep_freed_memory()
    torch.optim.Adam([torch.zeros(1)])  # imports Dynamo before the timing
    print("| job | batch | epoch | speed-up | inference | speed-up | one window | speed-up |")
    print("| --- |" + " ---: |" * 7)
    for job in JOBS:
        if job.model in (arguments.model or BASELINES) and arguments.size in (None, job.size):
            print(measure_job(job), flush=True)


if __name__ == "__main__":
    main()
