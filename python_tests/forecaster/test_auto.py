import numpy as np
import pandas as pd
import pytest
import torch

from lagkernels import Forecaster, data, training
from lagkernels.forecaster.error_model import fit_error_model
from lagkernels.training.solvers.base import ScaledErrors
from lagkernels.training.solvers.ensemble import regression
from lagkernels.training.solvers.ensemble.sampling import sample_origins
from lagkernels.training.solvers.ensemble.search_member import anchor_weights


@pytest.fixture(scope="module")
def frame():
    return (data.generated(300, 3) + 10).set_axis(list("abc"), axis=1) * [1, 10, 100]


@pytest.fixture(scope="module")
def forecaster(frame):
    return Forecaster(horizon=12).fit(frame[:288])


@pytest.mark.parametrize("model", ["auto", "searchcast"])
def test_predict_on_a_subset_matches_the_full_forecast(frame, model):
    forecaster = Forecaster(model, horizon=12).fit(frame)
    subset = forecaster.predict(frame[["c", "a"]], 90)
    assert list(subset.columns[::3]) == ["c", "a"]
    pd.testing.assert_frame_equal(subset, forecaster.predict(level=90)[subset.columns], rtol=1e-5)


def test_new_series_is_forecast_in_its_own_units(frame, forecaster):
    known = forecaster.predict(level=90).filter(regex="^a").to_numpy()
    new = (
        forecaster.predict(frame[:288][["a"]].set_axis(["new"], axis=1) * 1e6, 90).to_numpy() / 1e6
    )
    half_width = np.mean(known[:, 2] - known[:, 1]) / 2
    np.testing.assert_allclose(new[:, 0], known[:, 0], atol=0.5 * half_width)
    # Its own errors are unknown, so its interval is wider.
    assert half_width < np.mean(new[:, 2] - new[:, 1]) / 2 < 2 * half_width


def test_new_series_of_any_length_gets_a_finite_forecast(frame, forecaster):
    lengths = [1, 2, 3, 23, 24, 25, 31]
    short = pd.DataFrame({f"n{length}": frame.a[-length:] for length in lengths})
    assert np.isfinite(forecaster.predict(short)).all(axis=None)
    assert np.isfinite(forecaster.predict(short[-3:])).all(axis=None)


def test_quantiles_agree_with_intervals_and_widen(forecaster):
    result = forecaster.forecast(level=80, quantiles=[0.9, 0.1, 0.5])
    np.testing.assert_allclose(result.bands[80], [result.quantiles[0.1], result.quantiles[0.9]])
    assert (np.diff(list(result.quantiles.values()), axis=0) > 0).all()
    assert (np.diff(np.ptp(result.bands[80], axis=0), axis=0) > -1e-9).all()
    assert list(result.to_frame())[:6] == ["a", "a-lo-80", "a-hi-80", "a-q-10", "a-q-50", "a-q-90"]


def test_intervals_are_asymmetric_for_skewed_errors():
    values = 100 + np.random.default_rng(0).exponential(size=(300, 8))
    result = Forecaster(horizon=2).fit(values).forecast(level=90)
    lower, upper = result.bands[90]
    assert (upper - result.values > 2 * (result.values - lower)).all()


def test_intervals_have_width_unless_the_series_is_constant():
    rows = np.arange(300.0)
    values = np.c_[rows, rows % 5, np.where(rows < 20, rows % 3, 1), 1 + (rows > 150), rows * 0]
    lower, upper = Forecaster(horizon=4).fit(values).forecast(level=90).bands[90]
    assert (upper > lower).all(axis=0).tolist() == [True, True, True, True, False]


def test_error_model_recovers_scale_growth_and_shape():
    scales = np.array([np.sqrt([1, 2, 3, 4]), [10, 10, 10, 10]])
    errors = np.random.default_rng(0).normal(size=(2, 4000, 4)) * scales[:, None]
    errors, indices = errors.reshape(-1, 4).astype(np.float32), np.arange(2)
    sample = ScaledErrors(indices.repeat(4000), errors, np.full(2, 4000.0), 0 * indices, False)
    model = fit_error_model(sample)
    for probability, z in (0.25, -0.674), (0.915, 1.372), (0.995, 2.576):
        offsets = model.compute_offsets(probability, indices, np.ones(2), np.zeros(2))
        np.testing.assert_allclose(offsets, 1.06 * z * scales.T, rtol=0.07)
    widened = model.compute_offsets(0.95, indices, np.ones(2), np.array([2 * 0.798, 0]))
    np.testing.assert_allclose(widened[:, 0], 1.645 * np.hypot(1.06 * scales[0], 2), rtol=0.07)


@pytest.mark.parametrize("lookback", [1, 5])
def test_lookback_limits_the_history(frame, lookback):
    forecaster, changed = Forecaster(horizon=2, lookback=lookback).fit(frame), frame.copy()
    changed.iloc[:-lookback] = frame.iloc[:-lookback].to_numpy()[::-1]
    pd.testing.assert_frame_equal(forecaster.predict(changed), forecaster.predict())


def test_seasonal_naive_repeats_the_period_that_is_set(frame):
    for periods, rows in (5, [-5, -4, -3, -2, -1, -5]), (1, [-1] * 6), (None, range(-24, -18)):
        forecast = Forecaster("seasonal-naive", horizon=6, periods=periods).fit(frame).forecast()
        np.testing.assert_allclose(forecast.values, frame.to_numpy()[list(rows)], rtol=1e-12)


def test_theta_continues_half_of_the_slope():
    forecast = Forecaster("theta", horizon=4).fit(np.arange(-50.0, 0)).forecast().values[:, 0]
    np.testing.assert_allclose(forecast, -1 + np.arange(1, 5) / 2, atol=1e-3)


def test_long_horizon_anchors_on_searchcast_only_where_it_is_accurate():
    weights, errors = torch.full((2, 2), 0.5), torch.tensor([[1.0, 1.4], [1.0, 1.6]])[..., None]
    anchor_weights(weights, errors, torch.arange(2), 1)
    torch.testing.assert_close(weights, torch.tensor([[0.1, 0.9], [0.5, 0.5]]))


def test_searchcast_member_equals_searchcast_on_standardized_series():
    values = torch.tensor(data.generated(1200, 2).to_numpy()) * 1e3 + 5
    values[-30:, 0] = values[-31, 0]
    model = training.fit("auto", values, 1100, 64, lookback=96).model
    members = model.forecast_members(values[-model.lookback :].mT, torch.arange(2)).values
    mean, deviation = values.mean(0), values[:1100].std(0, correction=0)
    history = ((values - mean) / deviation)[None, -model.search.lookback :].float()
    standalone = training.fit(
        "searchcast", ((values - mean) / deviation).float(), 1100, 64, lookback=96
    )
    expected = standalone.model(history)[0] * deviation + mean
    actual = members[:, model.member_names.index("searchcast")].mT
    torch.testing.assert_close(actual, expected, atol=0.5, rtol=0)


def test_long_horizon_adds_searchcast_and_saves_it(tmp_path):
    table = data.generated(1164, 2)
    forecaster = Forecaster(horizon=64, lookback=96).fit(table[:1100])
    assert "searchcast" in forecaster.model.member_names
    forecaster.save(tmp_path / "saved")
    loaded = Forecaster.load(tmp_path / "saved")
    pd.testing.assert_frame_equal(loaded.predict(), forecaster.predict(), check_exact=True)
    assert loaded.summary == forecaster.summary
    renamed = table[:1100].set_axis(["x", "y"], axis=1)
    naive_error = np.abs(table[1100:].to_numpy() - table[1076:1100].to_numpy()[np.arange(64) % 24])
    for result in forecaster.forecast(), loaded.forecast(renamed):
        assert np.abs(result.values - table[1100:].to_numpy()).mean() < 0.9 * naive_error.mean()


def test_validation_rows_only_set_the_weights(monkeypatch):
    monkeypatch.setattr(regression, "_EVIDENCE", 0.0)  # fixes the weights of the penalties
    series = torch.randn(300, 2, generator=torch.Generator().manual_seed(0))
    changed = torch.cat([series[:200], series[200:].cumsum(0)])
    first, second = (training.fit("auto", rows, 200, 6).model for rows in (series, changed))
    assert torch.equal(first.window_coefficients[0], second.window_coefficients[0])
    assert torch.equal(first.step_coefficients[0], second.step_coefficients[0])
    assert second.weights[0, 0] > first.weights[0, 0] + 0.05  # of the naive member


def test_sample_origins_are_distinct_and_share_the_budget():
    counts = torch.tensor([0, 3, 50, 1000])
    indices, offsets = sample_origins(counts, 63, torch.Generator().manual_seed(0), recency=2)
    assert indices.bincount().tolist() == [0, 3, 30, 30]
    assert len({*zip(indices.tolist(), offsets.tolist(), strict=True)}) == 63
    assert ((offsets >= 1) & (offsets <= counts[indices])).all()


def test_auto_rejects_invalid_arguments(frame, forecaster):
    for keywords, message in (
        ({"scope": "global"}, "--model searchcast"),
        ({"bounds": 0}, r"expected \(minimum, maximum\)"),
        ({"bounds": (1, 1)}, "minimum below the maximum"),
        ({"bounds": (np.nan, 1)}, "minimum below the maximum"),
        ({"periods": 0}, "periods is 0"),
        ({"periods": 299}, "needs 301 rows"),
    ):
        with pytest.raises(ValueError, match=message):
            Forecaster(horizon=4, **keywords).fit(frame)
    for quantile in 0, 1, 50, "0.5", np.nan:
        with pytest.raises(ValueError, match="expected a probability"):
            forecaster.predict(quantiles=quantile)
