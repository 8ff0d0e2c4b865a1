"""`lagkernels demo`."""

import typer

_HORIZON = 96
_HOURS_PER_DAY = 24


def demo() -> None:
    """Train LagNet on generated series, and time its kernel."""
    import torch

    from lagkernels import data, training
    from lagkernels.cli import demo_benchmark
    from lagkernels.models import seasonal_naive

    table = data.generated()
    typer.echo(
        f"Training LagNet on generated data: {table.shape[1]} series of {len(table):,} hours, "
        "with daily and weekly cycles, drift and noise."
    )
    result, _ = training.evaluate(table, "lagnet", _HORIZON, progress=True)
    *_, test_windows = data.split_windows(table, result.split, result.lookback, _HORIZON)
    typer.echo(f"\n{f'Test error, {_HORIZON} hours ahead':<36}{'MSE':>8}{'MAE':>8}")
    for name, (mse, mae) in {
        f"LagNet ({result.parameters:,} parameters)": (result.mse, result.mae),
        "naive: repeat the last day": training.score(
            seasonal_naive.create_seasonal_naive(_HORIZON, _HOURS_PER_DAY), test_windows
        ),
        "naive: repeat the last value": training.score(
            seasonal_naive.create_seasonal_naive(_HORIZON), test_windows
        ),
    }.items():
        typer.echo(f"{name:<36}{mse:>8.3f}{mae:>8.3f}")

    typer.echo(
        f"\nForward pass in float32 on {result.device} (back end {result.backend}, "
        f"CPU threads: {torch.get_num_threads()}), each after a check that the values agree\n"
        f"{'rows':>6}{'maps':>6}{'length':>8}{'fastest peer':>25}{'lag kernel':>14}{'speed-up':>10}"
    )
    device = torch.device(result.device)
    for row_count, map_count, length in demo_benchmark.SHAPES:
        lag_seconds, peer_seconds = demo_benchmark.time_forward(
            row_count, map_count, length, device
        )
        peer, seconds = min(peer_seconds.items(), key=lambda item: item[1])
        typer.echo(
            f"{row_count:>6}{map_count:>6}{length:>8}{peer:>12}{seconds * 1e3:>10.3f} ms"
            f"{lag_seconds * 1e3:>11.3f} ms{seconds / lag_seconds:>9.1f}x"
        )
