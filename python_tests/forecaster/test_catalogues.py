"""Many series: the memory of reading them, and their batches and truncation in a fit."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from benchmarks.scripts.catalogues import CATALOGUES, write_catalogue
from lagkernels import Forecaster, data
from lagkernels.data.io.codes import combine_codes, factorize_cells
from lagkernels.forecaster.truncation import truncate_history

SERIES_LIMIT = "lagkernels.training.solvers.ensemble.splits._MAX_UNTRUNCATED_SERIES_COUNT"


@pytest.fixture(scope="module")
def monthly_path(tmp_path_factory):
    """40 series, of which M0 has 2,794 rows and most have about 200."""
    path = tmp_path_factory.mktemp("catalogue") / "monthly.parquet"
    write_catalogue(CATALOGUES["m4_monthly"], 40, path)
    return path


@pytest.mark.parametrize("id_name", ["unique_id", "id"])
def test_read_series_allocates_few_arrays_of_the_file_length(tmp_path, id_name):
    write_catalogue(CATALOGUES["m5"], 200, tmp_path / "m5.parquet")
    frame = pd.read_parquet(tmp_path / "m5.parquet").rename(columns={"unique_id": id_name})
    path = tmp_path / "long.parquet"
    frame.to_parquet(path)
    data.read_series(path)  # Imports the reader.
    tracemalloc.start()
    try:
        table = data.read_table(path)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert_array_equal(table.to_numpy().T.ravel(), frame.y)
    assert peak_bytes < 8 * table.to_numpy().nbytes


@pytest.mark.parametrize("dtype", ["str", "string", "category"])
def test_parquet_ids_keep_their_dtype(tmp_path, dtype):
    path = tmp_path / "long.parquet"
    frame = pd.DataFrame({"unique_id": ["b", "a"] * 9, "ds": np.arange(18) // 2, "y": 1.5})
    frame.astype({"unique_id": dtype}).to_parquet(path)
    ids = data.read_series(path).frame(np.zeros((1, 2))).unique_id
    assert list(ids) == ["a", "b"]
    assert ids.dtype == pd.read_parquet(path).unique_id.dtype


def test_padded_size_is_checked_before_the_frequency_is_inferred(monthly_path, monkeypatch):
    monkeypatch.setattr("lagkernels.data.io.limits.MAX_CELLS", 100_000)
    monkeypatch.setattr("lagkernels.data.time_index.encoding.infer_frequency", None)
    with pytest.raises(ValueError, match="at least 2,794 rows of 40 columns, above the limit"):
        data.read_series(monthly_path)


def test_factorize_cells_merges_padded_categories_and_skips_unused_ones():
    column = pd.Series(pd.Categorical(["b ", None, "a", "b"], ["a", "unused", "b", "b "]))
    codes, texts = factorize_cells(column)
    assert (list(codes), texts) == ([0, 1, 2, 0], ["b", "", "a"])


def test_combine_codes_does_not_overflow():
    # The first column would be multiplied by 2**64.
    combined = combine_codes([np.array([0, 1, 0]), *[np.array([0, 0, 2**16 - 1])] * 4])
    assert len(set(combined)) == 3


def test_fit_does_not_depend_on_the_batch_size(monthly_path, monkeypatch, caplog):
    frame = pd.read_parquet(monthly_path)
    expected = Forecaster(horizon=6).fit(frame).predict(level=90)
    expected_messages = caplog.messages
    assert any("'M13'" in message and "outliers" in message for message in expected_messages)
    caplog.clear()
    monkeypatch.setattr("lagkernels.utils.batching._BATCH_VALUE_COUNT", 9000)
    pd.testing.assert_frame_equal(Forecaster(horizon=6).fit(frame).predict(level=90), expected)
    assert caplog.messages == expected_messages


def test_truncate_history_applies_only_to_ensembles_of_many_series(monthly_path, monkeypatch):
    dataset, config = data.read_series(monthly_path), Forecaster(horizon=6).config
    assert truncate_history(dataset, config)[0] is dataset
    monkeypatch.setattr(SERIES_LIMIT, 39)
    assert truncate_history(dataset, Forecaster("linear", horizon=6).config)[0] is dataset
    assert truncate_history(dataset, Forecaster(horizon=6, periods=900).config)[0] is dataset
    truncated, _ = truncate_history(dataset, config)
    assert len(truncated.table) < len(dataset.table) / 3
    lengths = dataset.table.count()
    assert (truncated.table.count() >= lengths.clip(upper=int(2 * lengths.mean()))).all()
    assert truncated.past(0)[-1] == dataset.past(0)[-1]


def test_truncated_fit_keeps_the_forecast_and_the_sign_of_dropped_rows(monthly_path, monkeypatch):
    frame = pd.read_parquet(monthly_path)
    frame.loc[frame.unique_id == "M0", "y"] = np.r_[np.arange(-99.0, 0), np.arange(2695.0)[::-1]]
    expected = Forecaster("theta", horizon=6).fit(frame).predict()
    monkeypatch.setattr(SERIES_LIMIT, 39)
    actual = Forecaster("theta", horizon=6).fit(frame).predict()
    pd.testing.assert_frame_equal(actual.drop(columns="y"), expected.drop(columns="y"))
    assert_allclose(actual.y, expected.y, rtol=0.01, atol=0.1)
    assert actual.y[5] < 0
