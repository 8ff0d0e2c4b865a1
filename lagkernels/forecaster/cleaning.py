"""The preprocessing that every model of a `Forecaster` gets. Values are [rows, series]."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lagkernels.data import Dataset
from lagkernels.data.anomalies import remove_anomalies
from lagkernels.data.gap_filling import fill_gaps
from lagkernels.data.seasonality import select_periods
from lagkernels.training import distributed
from lagkernels.utils.array_types import BoolArray, FloatArray, IntArray
from lagkernels.utils.batching import split_into_batches

_logger = logging.getLogger(__name__)

_MAX_REPORTED_COUNT = 3
# A model trains on filled values as on data, so longer gaps stay missing.
_MAX_TRAINING_GAP_LENGTH = 8


class Anomalies(NamedTuple):
    """What cleaning removed. Each field is [count, 2]: a series index and a row index."""

    outliers: IntArray
    level_shifts: IntArray

    def shift_rows(self, offsets: IntArray) -> "Anomalies":
        """Return the anomalies with `offsets` [series] added to their row indices."""
        return Anomalies(*(np.c_[p[:, 0], p[:, 1] + offsets[p[:, 0]]] for p in self))


class CleanedValues(NamedTuple):
    """The result of `clean_values`.

    Attributes:
        values: [rows, series], with NaN at outliers and without level shifts.
        anomalies: Their positions.
        negative_mask: [series], whether the input has a negative value that is no outlier.
    """

    values: FloatArray
    anomalies: Anomalies
    negative_mask: BoolArray


def convert_to_tensor(values: FloatArray) -> Tensor:
    """Return `values` as a contiguous tensor [series, rows], which may share their memory."""
    return torch.from_numpy(np.require(values.T, np.float64, ["C", "W"]))


def find_periods(values: FloatArray, calendar_periods: Sequence[int]) -> tuple[int, ...]:
    """Return the seasonal periods of `values`; see `data.seasonality.select_periods`."""
    return select_periods(convert_to_tensor(values), calendar_periods)


def clean_values(values: FloatArray, periods: Sequence[int]) -> CleanedValues:
    """Remove outliers and level shifts; see `data.anomalies.remove_anomalies`."""
    series = convert_to_tensor(values)
    cleaned, outlier_mask, shift_mask = remove_anomalies(series, periods)
    anomalies = Anomalies(outlier_mask.nonzero().numpy(), shift_mask.nonzero().numpy())
    negative_mask = ((series < 0) & ~outlier_mask).any(1).numpy()
    return CleanedValues(cleaned.numpy().T, anomalies, negative_mask)


def clean_in_place(values: FloatArray, periods: Sequence[int]) -> CleanedValues:
    """Run `clean_values` with no copy of `values`. In a process group, ranks divide the series."""
    distributed.check_ranks_agree(convert_to_tensor(values))
    results = []
    for batch in distributed.shard_items(split_into_batches(values.shape[1], len(values))):
        cleaned, anomalies, negative_mask = clean_values(values[:, batch], periods)
        changed = np.unique(np.concatenate(anomalies)[:, 0])
        positions = [positions + np.array([batch.start, 0]) for positions in anomalies]
        results.append((batch.start + changed, cleaned[:, changed], *positions, negative_mask))
    indices, columns, *fields = zip(*distributed.gather_results(results), strict=True)
    for batch_indices, batch_columns in zip(indices, columns, strict=True):
        values[:, batch_indices] = batch_columns
    outliers, level_shifts, negative_mask = map(np.concatenate, fields)
    return CleanedValues(values, Anomalies(outliers, level_shifts), negative_mask)


def report_anomalies(anomalies: Anomalies, dataset: Dataset, tail_length: int) -> None:
    """Log the anomalies of `dataset`, with the series and the times of the first few.

    Those in the last `tail_length` rows, which a forecast reads, and extreme outliers are warnings.
    The others are in any long real series and only change the training rows, so they are info.
    """
    messages = (
        "outliers treated as missing",
        "level shifts, with earlier rows moved to the new level",
    )
    is_extreme = _find_extreme_outliers(anomalies.outliers, dataset.table.to_numpy())
    for message, positions, always_mask in zip(
        messages, anomalies, (is_extreme, False), strict=True
    ):
        distances = np.take(dataset.ends, positions[:, 0]) - positions[:, 1]
        warning_mask = always_mask | (distances <= tail_length)
        for level, mask in (logging.WARNING, warning_mask), (logging.INFO, ~warning_mask):
            if mask.any():
                _logger.log(level, "%s: %s", message, _format_positions(positions[mask], dataset))


def _find_extreme_outliers(positions: IntArray, values: FloatArray) -> BoolArray:
    """Whether each is outside the range of its series' other values by more than that range."""
    series_indices, columns = np.unique(positions[:, 0], return_inverse=True)
    others = values[:, series_indices]
    others[positions[:, 1], columns] = np.nan
    low, high = np.fmin.reduce(others)[columns], np.fmax.reduce(others)[columns]
    outliers = values[positions[:, 1], positions[:, 0]]
    mask: BoolArray = np.maximum(outliers - high, low - outliers) > high - low
    return mask


def _format_positions(positions: IntArray, dataset: Dataset) -> str:
    examples = [
        f"{dataset.table.columns[series]!r} at {dataset.past(series)[[row]].astype(str)[0]}"
        for series, row in positions[:_MAX_REPORTED_COUNT].tolist()
    ]
    other_count = len(positions) - len(examples)
    return ", ".join(examples) + (f" and {other_count:,} more" if other_count else "")


def fill_training_gaps(values: FloatArray, periods: Sequence[int]) -> FloatArray:
    """Fill the short gaps between the first and the last value of each series."""
    series = convert_to_tensor(values)
    return fill_gaps(series, periods, max_length=_MAX_TRAINING_GAP_LENGTH).numpy().T


def fill_history(values: FloatArray, periods: Sequence[int], fill_start: bool) -> FloatArray:
    """Fill every gap, and with `fill_start` the rows before the first value too."""
    return fill_gaps(convert_to_tensor(values), periods, fill_start=fill_start).numpy().T
