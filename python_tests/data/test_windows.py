"""Split boundaries, standardization and sliding windows."""

import re

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from lagkernels.data import (
    Scaler,
    Windows,
    compute_split_boundaries,
    fill_forward,
    generated,
    split_windows,
    standardised,
)


@pytest.mark.parametrize(("step", "factor"), [("h", 1), ("15min", 4)])
def test_ett_split_counts_months(step, factor):
    index = pd.date_range("2016-07-01", periods=17_420 * factor, freq=step)
    assert compute_split_boundaries("ett", index, 96, 96) == (
        8640 * factor,
        11_520 * factor,
        14_400 * factor,
    )
    with pytest.raises(ValueError, match=f"needs {14_400 * factor} rows"):
        compute_split_boundaries("ett", index[: 14_400 * factor - 1], 96, 96)


def test_ratio_split_gives_the_published_boundaries():
    assert compute_split_boundaries("70/10/20", pd.RangeIndex(52_696), 96, 96) == (
        36_887,
        42_157,
        52_696,
    )


@pytest.mark.parametrize(
    ("split", "index", "message"),
    [
        ("ett", pd.RangeIndex(20_000), "needs dates"),
        ("ett", pd.date_range("2000", periods=900, freq="W"), "too few for lookback 96"),
        ("80/20", pd.RangeIndex(20_000), "expected 70/10/20 or ett"),
    ],
)
def test_inapplicable_split_is_rejected(split, index, message):
    with pytest.raises(ValueError, match=message):
        compute_split_boundaries(split, index, 96, 96)


@settings(max_examples=200)
@given(
    lookback=st.integers(1, 3000), horizon=st.integers(1, 800), extra_row_count=st.integers(0, 30)
)
def test_row_count_in_the_split_error_is_sufficient_and_minimal(lookback, horizon, extra_row_count):
    def compute_boundaries(row_count):
        return compute_split_boundaries("70/10/20", pd.RangeIndex(row_count), lookback, horizon)

    with pytest.raises(ValueError, match="too short") as error:
        compute_boundaries(2)
    min_row_count = int(re.search(r"needs (\d+) rows", str(error.value))[1])
    train, validation, test = compute_boundaries(min_row_count + extra_row_count)
    assert min(train - lookback, validation - train, test - validation) >= horizon
    with pytest.raises(ValueError, match=f"needs {min_row_count} rows"):
        compute_boundaries(min_row_count - 1)


def test_targets_stay_in_their_split_and_histories_precede_them():
    rows = np.arange(100.0)
    splits = split_windows(pd.DataFrame({"row": rows}), "70/10/20", 6, 4)
    for windows, (first_row, end) in zip(splits, [(6, 70), (70, 80), (80, 100)], strict=True):
        ((history, target),) = windows.iterate_batches(1000)
        restored = torch.cat((history, target), 1)[..., 0] * rows[:70].std() + rows[:70].mean()
        assert_close(restored.round(), torch.arange(first_row - 6.0, end).unfold(0, 10, 1))


def test_batches_follow_the_order_and_drop_nothing():
    series, order = torch.arange(60.0).view(20, 3), torch.tensor([14, 0, 7, 3, 9])
    histories, targets = zip(*Windows(series, 4, 2).iterate_batches(2, order), strict=True)
    assert_close(torch.cat(histories), torch.stack([series[i : i + 4] for i in order]))
    assert_close(torch.cat(targets), torch.stack([series[i + 4 : i + 6] for i in order]))
    assert histories[0].mT.is_contiguous()


def test_windows_allocate_only_the_data_and_one_batch():
    series = torch.zeros(1_000_000, 14)
    with torch.profiler.profile(profile_memory=True) as profile:
        windows = Windows(series, 720, 96)
        next(windows.iterate_batches(64))
    assert len(windows) == 1_000_000 - 815
    allocated = sum(max(0, event.self_cpu_memory_usage) for event in profile.events())
    assert series.nbytes <= allocated < 1.5 * series.nbytes


@pytest.mark.parametrize(("level", "amplitude"), [(1e6, 0.01), (0, 1e-8), (0, 1e-170), (0, 1e30)])
def test_standardization_keeps_small_changes(level, amplitude):
    table = generated(200, 2)
    expected, *_ = split_windows(table, "70/10/20", 8, 4)
    actual, *_ = split_windows(level + amplitude * table, "70/10/20", 8, 4)
    assert_close(actual.series, expected.series)


def test_deviation_that_underflows_is_reported_as_too_small():
    with pytest.raises(ValueError, match="'y' has values too small"):
        standardised(pd.DataFrame({"y": [0.0] * 99 + [5e-324]}), 100)


def test_constant_series_is_centered_and_restored_exactly():
    values = np.full((1000, 2), 0.1)
    values[::3, 0] = np.nan
    scaler = Scaler.fit(values)
    assert np.nanmax(abs(scaler.standardize_values(values))) == 0
    assert scaler.restore_units(np.zeros(2, np.float32)).tolist() == [0.1, 0.1]


@pytest.mark.parametrize("first_row", [0, 100, 139, 145])
def test_series_with_missing_values_is_scaled_without_test_rows(first_row):
    table = 1e-8 * generated(200, 1)
    table.iloc[:first_row] = table.iloc[150:153] = np.nan
    series, scaler = standardised(table, 140, first_test_row=160)
    observed = table.iloc[: 140 if first_row < 139 else 160, 0]
    assert np.concatenate(scaler) == pytest.approx(
        [observed.mean(), observed.std(ddof=0)], abs=0, rel=1e-9
    )
    np.testing.assert_allclose(scaler.restore_units(series.numpy()), table, atol=1e-14)


@pytest.mark.parametrize(
    ("rows", "value", "cause"),
    [
        *((row, value, "values too large") for row in (5, 190) for value in (np.inf, 1e300)),
        (slice(160), np.nan, "no values before the test rows"),
    ],
)
def test_standardization_error_names_the_series(rows, value, cause):
    table = generated(200, 2)
    table.iloc[rows, 1] = value
    with pytest.raises(ValueError, match=f"'generated 2' has {cause}"):
        split_windows(table, "70/10/20", 8, 4)


@settings(max_examples=40)
@given(
    lookback=st.integers(1, 5),
    horizon=st.integers(1, 4),
    start=st.integers(0, 6),
    missing_ratio=st.sampled_from([0, 0.2, 0.7, 0.95]),
)
def test_histories_are_forward_filled_and_targets_are_not(lookback, horizon, start, missing_ratio):
    series = torch.randn(16, 3).masked_fill(torch.rand(16, 3) < missing_ratio, torch.nan)
    original = series.clone()
    filled = torch.tensor(pd.DataFrame(series.numpy()).ffill().bfill().fillna(0).to_numpy())
    assert_close(fill_forward(series), filled)
    windows = Windows(series, lookback, horizon, start)
    ((histories, targets),) = windows.iterate_batches(100)
    assert len(histories) == 17 - start - lookback - horizon
    for row, (history, target) in enumerate(zip(histories, targets, strict=True), start):
        assert_close(history, filled[row : row + lookback])
        expected = series[row + lookback :][:horizon].clone()
        expected[:, series[row : row + lookback].isnan().all(0)] = torch.nan
        assert_close(target, expected, equal_nan=True)
    assert_close(windows.target_counts, targets.isfinite().sum((1, 2)))
    assert_close(series, original, equal_nan=True)
