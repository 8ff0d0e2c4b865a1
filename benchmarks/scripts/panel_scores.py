"""Score a model of `Forecaster` on ten public panels, beside the best peer's score.

    python benchmarks/scripts/panel_scores.py DIRECTORY [--model NAME] [--validation] [PANEL...]

DIRECTORY holds PANEL.csv.gz with the columns unique_id, ds and y. The last `horizon` rows of each
series are the test rows, and each origin is fitted afresh. --validation drops the test rows first.
"""

import argparse
import logging
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from lagkernels import Forecaster

LEVEL = 90


class Panel(NamedTuple):
    horizon: int
    scale_lag: int
    """Of the naive error that scales the scores."""
    best_peer: float
    """The lowest test score of Chronos-2, Chronos-Bolt, AutoTheta, AutoETS and seasonal naive."""
    origin_count: int = 1
    origin_stride: int = 0
    power: int = 1
    """1 for MASE. 2 for RMSSE, on intermittent series, where MASE rewards a forecast of 0."""


PANELS = {
    "m3_yearly": Panel(6, 1, 2.598),
    "m3_quarterly": Panel(8, 4, 1.103),
    "m3_monthly": Panel(18, 12, 0.813),
    "tourism_quarterly": Panel(8, 4, 1.566),
    "tourism_monthly": Panel(24, 12, 1.423),
    "m4_weekly": Panel(13, 1, 2.109),
    "m4_hourly": Panel(48, 24, 0.811),
    "carparts": Panel(12, 1, 0.730, power=2),
    "wikipedia_daily": Panel(28, 7, 0.843, 6, 28),
    "pjm_hourly": Panel(24, 24, 0.609, 10, 9 * 24),
}


def drop_last_rows(frame, row_count):
    return frame[frame.groupby("unique_id").cumcount(ascending=False) >= row_count]


def split_series(frame, columns):
    """An array [rows, columns] for each series, in the order of the ids."""
    values = frame[columns].to_numpy(float)
    return [values[rows] for _, rows in sorted(frame.groupby("unique_id").indices.items())]


def score_series(values, forecast, panel):
    """The scaled error, the coverage and the scaled interval score (MSIS); None with no scale."""
    past, actual = values[: -panel.horizon], values[-panel.horizon :]
    changes = np.abs(past[panel.scale_lag :] - past[: -panel.scale_lag])
    if not changes.any():
        return None
    point, lower, upper = forecast.T
    error = np.mean(np.abs(point - actual) ** panel.power) / np.mean(changes**panel.power)
    distances = np.maximum(lower - actual, 0) + np.maximum(actual - upper, 0)
    interval_score = np.mean(upper - lower + 200 / (100 - LEVEL) * distances) / changes.mean()
    return error ** (1 / panel.power), np.mean(distances == 0), interval_score


def score_panel(frame, panel, model):
    """The mean of `score_series` over origins and series, and the CPU seconds of the forecasts."""
    scores, seconds = [], 0.0
    for index in range(panel.origin_count):
        observed = drop_last_rows(frame, index * panel.origin_stride)
        history, start_time = drop_last_rows(observed, panel.horizon), time.process_time()
        forecast = Forecaster(model, horizon=panel.horizon).fit(history).predict(level=LEVEL)
        seconds += time.process_time() - start_time
        forecasts = split_series(forecast, ["y", f"y-lo-{LEVEL}", f"y-hi-{LEVEL}"])
        for values, predicted in zip(split_series(observed, "y"), forecasts, strict=True):
            scores.append(score_series(values, predicted, panel))
    return *np.mean([score for score in scores if score], axis=0), seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("panels", nargs="*", help=f"default: {', '.join(PANELS)}")
    parser.add_argument("--model", default="auto")
    parser.add_argument("--validation", action="store_true")
    arguments = parser.parse_intermixed_args()
    if unknown := set(arguments.panels) - PANELS.keys():
        parser.error(f"unknown panels: {', '.join(sorted(unknown))}")
    logging.getLogger("lagkernels").setLevel(logging.ERROR)
    print("| panel | error | over the best peer | coverage | MSIS | CPU s |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    ratios, total_seconds = [], 0.0
    for name in arguments.panels or PANELS:
        panel = PANELS[name]
        frame = pd.read_csv(arguments.directory / f"{name}.csv.gz", parse_dates=["ds"])
        if arguments.validation:
            test_row_count = panel.horizon + (panel.origin_count - 1) * panel.origin_stride
            frame = drop_last_rows(frame, test_row_count)
        error, coverage, interval_score, seconds = score_panel(frame, panel, arguments.model)
        # The peers' scores are those of the test rows.
        ratios.append(np.nan if arguments.validation else error / panel.best_peer)
        total_seconds += seconds
        cells = f"{error:.3f} | {ratios[-1]:.3f} | {coverage:.1%} | {interval_score:.2f}"
        print(f"| `{name}` | {cells} | {seconds:.1f} |", flush=True)
    print(f"| all | | {np.exp(np.mean(np.log(ratios))):.3f} | | | {total_seconds:.1f} |")


if __name__ == "__main__":
    main()
