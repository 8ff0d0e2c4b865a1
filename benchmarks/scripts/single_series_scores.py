"""Score a model of `Forecaster` on single real series, against the better naive forecast.

    python benchmarks/scripts/single_series_scores.py DIRECTORY [--model NAME]

Each series is fitted alone and afresh at origins spread over its last fifth.
"""

import argparse
import logging
from pathlib import Path

import numpy as np

from lagkernels import Forecaster, data

ORIGIN_COUNT = 16
MAX_ROW_COUNT = 3000
# File, column, horizon, and the period of seasonal naive.
SERIES = [
    ("ETTh1.csv.gz", "OT", 24, 24),
    ("ETTh2.csv.gz", "HUFL", 24, 24),
    ("ETTm2.csv.gz", "OT", 48, 96),
    ("exchange_rate.csv.gz", "OT", 30, 7),
    ("exchange_rate.csv.gz", "0", 7, 7),
    ("national_illness.csv.gz", "ILITOTAL", 13, 52),
    ("national_illness.csv.gz", "OT", 24, 52),
    ("weather.csv.gz", "T (degC)", 36, 144),
    ("panels/victoria_hourly.csv.gz", "y", 24, 24),
    ("messy/web_visits_dayfirst.csv", "users", 14, 7),
    ("messy/ILINet.csv", "% WEIGHTED ILI", 8, 52),
]


def score_series(series, model, horizon, period):
    """The MAE over the better of naive and seasonal naive, and the coverage of 90% intervals."""
    errors, coverage = [], []
    for origin in np.linspace(0.8 * len(series), len(series) - horizon, ORIGIN_COUNT).astype(int):
        history, actual = series[:origin][-MAX_ROW_COUNT:], series[origin:][:horizon].to_numpy()
        forecast = Forecaster(model, horizon=horizon).fit(history).forecast(level=90)
        past, (lower, upper) = history.ffill().to_numpy(), forecast.bands[90]
        forecasts = forecast.values[:, 0], past[-1], np.resize(past[-period:], horizon)
        errors.append([np.abs(values - actual) for values in forecasts])
        coverage.extend(((lower[:, 0] <= actual) & (actual <= upper[:, 0]))[~np.isnan(actual)])
    mae, *naive_maes = np.nanmean(errors, axis=(0, 2))
    return mae / min(naive_maes), np.mean(coverage)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--model", default="auto")
    arguments = parser.parse_args()
    logging.getLogger("lagkernels").setLevel(logging.ERROR)
    print("| file | series | horizon | MAE over the better naive | coverage |")
    print("| --- | --- | ---: | ---: | ---: |")
    for file, column, horizon, period in SERIES:
        series = data.read_table(arguments.directory / file, values=[column])[column]
        ratio, coverage = score_series(series, arguments.model, horizon, period)
        name = Path(file).name.partition(".")[0]
        print(f"| `{name}` | `{column}` | {horizon} | {ratio:.2f} | {coverage:.0%} |", flush=True)


if __name__ == "__main__":
    main()
