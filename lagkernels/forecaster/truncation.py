"""Removal of the oldest rows of a large catalogue, which only its few longest series have."""

from dataclasses import replace

import numpy as np

from lagkernels.data import Dataset
from lagkernels.data.observed_ranges import find_observed_ranges
from lagkernels.training import FitConfig
from lagkernels.training.solvers.ensemble.splits import select_row_count
from lagkernels.training.solvers.registry import create_solver
from lagkernels.utils.array_types import BoolArray


def truncate_history(dataset: Dataset, config: FitConfig) -> tuple[Dataset, BoolArray]:
    """Drop the leading rows that an `Ensemble` does not need; see `select_row_count`.

    Returns:
        The dataset, which is `dataset` itself if no row is dropped, and a mask [series] of the
        series that have a negative value in the dropped rows.
    """
    values, no_negatives = dataset.table.to_numpy(), np.zeros(len(dataset.ends), bool)
    if not create_solver(config).measures_errors:
        return dataset, no_negatives
    starts, stops, _ = find_observed_ranges(values)
    lengths = stops - starts
    periods = np.ravel(config.options.get("periods") or dataset.calendar_periods).tolist()
    row_count = select_row_count(lengths, periods, config.horizon)
    start = int(np.maximum(starts, stops - row_count).min())
    if start == starts.min():
        return dataset, no_negatives
    # A copy, so that the full table can be freed.
    table, ends = dataset.table.iloc[start:].copy(), [end - start for end in dataset.ends]
    covariates = {n: c._replace(values=c.values[:, start:]) for n, c in dataset.covariates.items()}
    dataset = replace(dataset, table=table, ends=ends, covariates=covariates)
    return dataset, np.fmin.reduce(values[:start]) < 0
