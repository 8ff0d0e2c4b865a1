"""Time `lagkernels forecast` on generated Parquet files of the sizes of M5 and M4 monthly.

    python -m benchmarks.scripts.catalogues DIRECTORY [--fraction F]... [--processes N] [NAME...]

Each file is written to DIRECTORY unless it is there. The command runs in a new process, and its
forecast is scored on generated rows that follow those of the file.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow
from pyarrow import parquet

SERIES_PER_ROW_GROUP = 500


def generate_daily_sales(rng, index, horizon):
    """1,941 days of overdispersed counts, about two thirds of them 0, and `horizon` more."""
    days = np.arange(1941 + horizon)
    weekly = rng.uniform(0, 0.4) * (days % 7 < 2)
    yearly = rng.uniform(0, 0.3) * np.sin(2 * np.pi * (days / 365.25 + rng.random()))
    rate = np.exp(
        rng.normal(-0.9, 1.3) + weekly + yearly + rng.normal(0, 0.012, len(days)).cumsum()
    )
    rate[: max(rng.integers(-1200, 1200), 0)] = 0  # Half of the items are launched later.
    return np.datetime64("2011-01-29") + days, rng.negative_binomial(3, 3 / (3 + rate))


def generate_monthly_values(rng, index, horizon):
    """42 to 2,794 months of a seasonal random walk with drift and noise, and `horizon` more."""
    length = {0: 2794, 1: 42}.get(index) or int(np.clip(rng.lognormal(5.3, 0.5), 42, 2794))
    months = np.arange(-length, horizon) - rng.integers(240)
    walk = rng.normal(rng.normal(0.001, 0.002), rng.uniform(0.005, 0.04), len(months)).cumsum()
    season = rng.normal(0, rng.uniform(0, 0.1), 12)[months % 12]
    values = np.exp(rng.normal(8, 0.7) + walk + season + rng.normal(0, 0.02, len(months)))
    if rng.random() < 0.05:  # An outlier, so that cleaning has work to do.
        values[rng.integers(length)] *= 10
    return np.datetime64("2018-01") + months, values.round(1)


class Catalogue(NamedTuple):
    generate_series: Callable
    series_count: int
    horizon: int
    period: int
    id_format: str


CATALOGUES = {
    "m5": Catalogue(generate_daily_sales, 30_490, 28, 7, "HOUSEHOLD_{:05}_CA_evaluation"),
    "m4_monthly": Catalogue(generate_monthly_values, 48_000, 18, 12, "M{}"),
}


def write_catalogue(catalogue, series_count, path):
    """Write the history to `path`. Beside it, save the next rows and seasonal naive's forecast."""
    rng, horizon, period = np.random.default_rng(0), catalogue.horizon, catalogue.period
    tables, held_out = [], []
    for start in range(0, series_count, SERIES_PER_ROW_GROUP):
        indices = range(start, min(start + SERIES_PER_ROW_GROUP, series_count))
        series = [catalogue.generate_series(rng, index, horizon) for index in indices]
        held_out += [
            (y[-horizon:], np.resize(y[-horizon - period : -horizon], horizon)) for _, y in series
        ]
        codes = np.arange(len(series)).repeat([len(y) - horizon for _, y in series])
        names = list(map(catalogue.id_format.format, indices))
        columns = {
            "unique_id": pyarrow.DictionaryArray.from_arrays(codes, names),
            "ds": np.concatenate([dates[:-horizon] for dates, _ in series]).astype("M8[us]"),
            "y": np.concatenate([y[:-horizon] for _, y in series]),
        }
        tables.append(pyarrow.table(columns))
    np.save(path.with_suffix(".npy"), held_out)
    # Without the Arrow schema, the ids are a plain string column.
    with parquet.ParquetWriter(path, tables[0].schema, store_schema=False) as writer:
        for table in tables:
            writer.write_table(table)


def measure_forecast(path, horizon, process_count):
    """The wall seconds, the CPU seconds and the peak RSS in bytes of the largest process."""
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", str(process_count)]
    command = [sys.executable, *(launcher if process_count > 1 else []), "-m", "lagkernels"]
    command += ["forecast", path, "--horizon", str(horizon), "--device", "cpu"]
    start_time = time.perf_counter()
    process = subprocess.Popen([*command, "--output", path.with_suffix(".csv")])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command)
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return time.perf_counter() - start_time, usage.ru_utime + usage.ru_stime, peak_bytes


def compute_error_ratio(path):
    """The mean RMSE of the series over seasonal naive's, each relative to the sum of the two."""
    actual, naive = np.load(path.with_suffix(".npy")).swapaxes(0, 1)
    forecast = pd.read_csv(path.with_suffix(".csv")).y.to_numpy().reshape(actual.shape)
    errors = np.linalg.norm([forecast - actual, naive - actual], axis=2)
    error, naive_error = (errors / np.maximum(errors.sum(axis=0), 1e-9)).mean(axis=1)
    return error / naive_error


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("names", nargs="*", help=f"default: {', '.join(CATALOGUES)}")
    parser.add_argument("--fraction", type=float, action="append", help="default: 0.1 and 1")
    parser.add_argument("--processes", type=int, default=1)
    arguments = parser.parse_intermixed_args()
    if unknown := set(arguments.names) - CATALOGUES.keys():
        parser.error(f"unknown catalogues: {', '.join(sorted(unknown))}")
    arguments.directory.mkdir(parents=True, exist_ok=True)
    print("| catalogue | series | rows | wall s | CPU s | peak GB | RMSE over seasonal naive's |")
    print("| --- | ---: | ---: | ---: | ---: | ---: | ---: |")
    for name in arguments.names or CATALOGUES:
        for fraction in arguments.fraction or (0.1, 1):
            catalogue = CATALOGUES[name]
            series_count = round(fraction * catalogue.series_count)
            path = arguments.directory / f"{name}_{series_count}.parquet"
            if not path.exists():
                # In another process, because a child's peak RSS starts at that of its parent.
                with get_context("spawn").Pool(1) as pool:
                    pool.apply(write_catalogue, (catalogue, series_count, path))
            wall, cpu, peak_bytes = measure_forecast(path, catalogue.horizon, arguments.processes)
            sizes = f"{series_count:,} | {parquet.read_metadata(path).num_rows:,}"
            costs = f"{wall:.0f} | {cpu:.0f} | {peak_bytes / 1e9:.2f}"
            print(f"| `{name}` | {sizes} | {costs} | {compute_error_ratio(path):.3f} |", flush=True)


if __name__ == "__main__":
    main()
