"""The default model on series that have outliers, shifts, gaps, late starts or no pattern."""

import numpy as np
import pandas as pd
import pytest

from lagkernels import Forecaster

WEEK = np.array([100.0, 110, 120, 130, 140, 40, 20])
parametrize_models = pytest.mark.parametrize("model", ["auto", "searchcast"])


def build_frame(values, frequency="D", **columns):
    dates = pd.date_range("2020-01-01", periods=len(values), freq=frequency, name="ds")
    return pd.DataFrame({"y": values, **columns}, dates)


def generate_season(row_count, period, level, amplitude, noise, seed=0):
    season = level + amplitude * np.sin(2 * np.pi * np.arange(row_count) / period)
    return season + np.random.default_rng(seed).normal(0, noise, row_count)


def predict_y(frame, horizon, model="auto", **settings):
    return Forecaster(model, horizon=horizon, **settings).fit(frame).predict().y.to_numpy()


def build_late_frame(observed_count):
    late, full = (generate_season(2424, 24, 50, 10, 1, seed) for seed in (0, 1))
    history = np.where(np.arange(2400) < 2400 - observed_count, np.nan, late[:2400])
    return build_frame(history, "h", full=full[:2400]), late[2400:]


@pytest.mark.parametrize(
    ("model", "settings"), [("auto", {}), ("searchcast", {}), ("searchcast", {"series_group": 1})]
)
def test_late_series_keeps_its_season(model, settings):
    frame, future = build_late_frame(100)
    settings = settings | {"lookback": 480}
    assert np.mean((predict_y(frame, 24, model, **settings) - future) ** 2) < 1.5


def test_interval_covers_a_series_with_little_history():
    forecaster = Forecaster(horizon=24).fit(build_late_frame(2400)[0])
    frame, future = build_late_frame(30)
    lower, upper = (bound[:, 0] for bound in forecaster.forecast(frame, 90).bands[90])
    assert np.mean((lower <= future) & (future <= upper)) >= 0.85
    assert np.mean(upper - lower) < 20  # the range of the season


@parametrize_models
@pytest.mark.parametrize(
    ("row", "outlier", "horizon"),
    [(10, 9.97e36, 7), (305, 9100, 7), (305, 273, 28), (360, -350_000, 7), (364, 9100, 7)],
    ids=["old", "recent", "moderate", "in the last cycle", "last"],
)
def test_outlier_is_reported_and_ignored(model, row, outlier, horizon, caplog):
    values = generate_season(365 + horizon, 7, 100, 20, 2)
    frame = build_frame(values[:365].copy())
    frame.iloc[row] = outlier
    expected = generate_season(365 + horizon, 7, 100, 20, 0)[365:]
    np.testing.assert_allclose(predict_y(frame, horizon, model), expected, atol=3)
    assert caplog.messages == [f"outliers treated as missing: 'y' at {frame.index[row].date()}"]


def test_exact_trend_is_unaffected_by_noise_columns():
    noise = np.random.default_rng(0).normal(50, 5, (3, 240))
    frame = build_frame(1000.0 + 10 * np.arange(240), "MS", **dict(zip("abc", noise, strict=True)))
    np.testing.assert_allclose(predict_y(frame, 7), 3400 + 10 * np.arange(7), atol=1)


def test_positive_decimals_get_no_negative_forecast_or_bound(caplog):
    noise = np.exp(np.random.default_rng(0).normal(size=120))
    frame = build_frame(np.linspace(480, 11.25, 120), noisy=noise)
    forecast = Forecaster(horizon=7).fit(frame).predict(level=90)
    assert forecast.min(axis=None) == forecast.y.iloc[-1] == 0
    (message,) = caplog.messages
    assert message.startswith("forecast clipped at 0")
    assert message.endswith(": 'y'")
    assert predict_y(frame, 7, bounds=(None, None))[-1] < -10


@pytest.mark.parametrize(("row_count", "horizon"), [(20, 4), (60, 12)])
def test_random_walks_get_no_season_and_match_naive(row_count, horizon):
    errors, naive_errors, coverage = [], [], []
    for seed in range(40):
        walk = 100 + np.random.default_rng(seed).normal(size=row_count + horizon).cumsum()
        forecaster, future = Forecaster(horizon=horizon).fit(walk[:row_count]), walk[row_count:]
        point, lower, upper = forecaster.predict(level=90).to_numpy()[:, -3:].T
        assert forecaster.model.periods == ()
        errors.append((point - future) ** 2)
        naive_errors.append((walk[row_count - 1] - future) ** 2)
        coverage.append((lower <= future) & (future <= upper))
    assert np.mean(errors) <= 1.1 * np.mean(naive_errors)
    assert 0.85 <= np.mean(coverage) <= 0.97


def test_white_noise_is_forecast_near_its_mean():
    values = np.random.default_rng(0).normal(30, 2, 60)
    np.testing.assert_allclose(predict_y(build_frame(values), 12), values.mean(), atol=1)


@pytest.mark.parametrize("model", ["auto", "theta", "seasonal-naive", "searchcast", "laglayer"])
def test_gaps_are_filled_from_the_same_weekday(model):
    values = np.tile(WEEK, 40)
    values[np.random.default_rng(0).choice(np.arange(1, 279), 47, replace=False)] = np.nan
    np.testing.assert_allclose(predict_y(build_frame(values), 7, model), WEEK, atol=1)


def test_monthly_season_with_drift_survives_missing_rows():
    values = generate_season(168, 12, 600, 80, 3) + 1.7 * np.arange(168)
    frame = build_frame(values[:156], "MS")
    frame = frame.drop(frame.index[9::13])
    assert np.abs(predict_y(frame, 12) - values[156:]).mean() < 5


@parametrize_models
@pytest.mark.parametrize("shifted_count", [2, 10])
def test_forecast_follows_a_recent_level_shift(model, shifted_count, caplog):
    values = generate_season(200, 7, 10, 2, 0.3)
    values[-shifted_count:] += 100
    frame = build_frame(values)
    np.testing.assert_allclose(predict_y(frame, 14, model), 110, atol=5)
    (message,) = caplog.messages
    assert message.startswith("level shifts")
    assert message.endswith(str(frame.index[-shifted_count].date()))


def test_old_level_shift_is_logged_as_info(caplog):
    values = generate_season(300, 7, 10, 2, 0.3) + 100 * (np.arange(300) >= 50)
    with caplog.at_level("INFO", "lagkernels"):
        np.testing.assert_allclose(predict_y(build_frame(values), 7), 110, atol=3)
    assert [record.levelname for record in caplog.records] == ["INFO"]


def test_intermittent_counts_are_forecast_near_their_mean():
    sales = np.resize([0, 7, 0, 0, 1, 0, 12, 0, 0, 0, 3, 0, 0, 5], 56)
    for seed in range(4):
        values = np.r_[np.random.default_rng(seed).permutation(sales), 0, 0, 0, 0]
        forecast = predict_y(build_frame(values, "MS"), 12)
        assert 1 <= forecast.min() <= forecast.max() <= 3
