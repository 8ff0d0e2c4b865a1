import copy
import re

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure

from lagkernels import Forecaster, data, models, training
from lagkernels.forecaster import calibration
from lagkernels.forecaster.fit_split import plan_fit_split
from lagkernels.forecaster.plots import draw_forecast


def create_test_forecaster(model, horizon, **settings):
    uses_adam = models.get_model_spec(model).solver_name == "adam"
    adam_settings = {"epochs": 1, "batch_size": 64} if uses_adam else {}
    return Forecaster(model, horizon=horizon, device="cpu", **adam_settings | settings)


def generate_sine_series(rows, period=12, noise=0.05, seed=0):
    generator = np.random.default_rng(seed)
    return np.sin(2 * np.pi * np.arange(rows) / period) + noise * generator.normal(size=rows)


def generate_ar1_series(rows, series, phi=0.7):
    values = np.random.default_rng(0).normal(size=(rows, series))
    for row in range(1, rows):
        values[row] += phi * values[row - 1]
    return values


@pytest.mark.parametrize("model", models.MODELS)
def test_every_model_forecasts_from_the_reported_row_count(model, tmp_path):
    months = pd.date_range("2021-01-01", periods=36, freq="MS", name="month")
    frame = pd.DataFrame({"sales": 100 + 10 * generate_sine_series(36)}, months)
    with pytest.raises(ValueError, match="too short") as error:
        create_test_forecaster(model, 12).fit(frame[:5])
    required_count = int(re.search(r"needs (\d+) rows", str(error.value))[1])
    with pytest.raises(ValueError, match=f"needs {required_count} rows"):
        create_test_forecaster(model, 12).fit(frame[: required_count - 1])
    assert np.isfinite(
        create_test_forecaster(model, 12).fit(frame[:required_count]).predict().sales
    ).all()

    forecaster = create_test_forecaster(model, 12).fit(frame)
    forecast = forecaster.predict(level=90)
    assert list(forecast.index) == list(pd.date_range("2024-01-01", periods=12, freq="MS"))
    assert (forecast["sales-lo-90"] < forecast.sales).all()
    assert (forecast["sales-hi-90"] > forecast.sales).all()
    forecaster.save(tmp_path / "saved")
    loaded = Forecaster.load(tmp_path / "saved", device="cpu")
    pd.testing.assert_frame_equal(loaded.predict(level=90), forecast, check_exact=True)


@settings(max_examples=300)
@given(
    st.sampled_from([name for name, spec in models.MODELS.items() if spec.supports_adam]),
    st.integers(1, 200),
    st.integers(0, 4000),
    st.sampled_from([None, 48, 96]),
    st.sampled_from([{}, {"patch": 16}, {"scales": 5}]),
)
def test_fit_split_is_valid_from_the_reported_row_count(
    model, horizon, extra_row_count, lookback, options
):
    options = {
        name: value for name, value in options.items() if name in models.get_option_types(model)
    }
    config = training.FitConfig(model, horizon, training.recipe_for(model), lookback, options)
    with pytest.raises(ValueError, match="too short") as error:
        plan_fit_split(config, 1)
    rows = int(re.search(r"needs (\d+) rows", str(error.value))[1]) + extra_row_count
    (train_end, validation_end, calibration_start), config = plan_fit_split(config, rows)
    assert config.lookback == (lookback or config.lookback)
    assert options.items() <= config.options.items()
    assert config.lookback + horizon < train_end <= calibration_start <= rows - horizon
    assert train_end + horizon <= validation_end <= rows
    assert validation_end <= calibration_start or rows < 8 * horizon + 300
    resolved = config.resolve_settings()
    assert config.lookback % resolved.get("patch", 1) == 0
    assert config.lookback >= 2 ** (resolved.get("scales", 1) - 1)


@pytest.mark.parametrize("model", ["auto", "theta", "seasonal-naive", "searchcast"])
def test_forecast_is_seasonal_after_36_months(model):
    values = 100 + 10 * generate_sine_series(48)
    forecast = create_test_forecaster(model, 12).fit(values[:36]).predict()
    assert np.abs(forecast.iloc[:, -1] - values[36:]).max() < 3


@pytest.mark.parametrize("model", ["auto", "searchcast"])
def test_intervals_are_calibrated_and_narrow_after_36_months(model):
    season = 100 * np.array([-2, -2.5, -0.5, 0, 0.5, 1, 1, 0.5, -0.5, 0, 1.5, 5])
    coverage, widths = [], []
    for seed in range(30):  # the errors of one series are correlated, so many series are needed
        values = 1000 + np.tile(season, 4) + np.random.default_rng(seed).normal(0, 40, 48)
        lower, upper = (
            e[:, 0]
            for e in create_test_forecaster(model, 12).fit(values[:36]).forecast(None, 90).bands[90]
        )
        coverage.append((lower <= values[36:]) & (values[36:] <= upper))
        widths.append(upper - lower)
    assert np.mean(coverage) >= 0.85
    assert np.mean(widths) < 2 * 1.645 * season.std()  # the band that ignores the seasons


def test_forecast_of_nonnegative_series_is_clipped_at_zero(tmp_path):
    falling = np.arange(100.0, 0, -1)
    frame = pd.DataFrame({"count": falling, "amount": 0.3 * (falling - 1), "free": falling - 1.5})
    create_test_forecaster("searchcast", 10).fit(frame).save(tmp_path / "saved")
    forecaster = Forecaster.load(tmp_path / "saved")
    forecast = forecaster.predict(level=90)
    assert (forecast.filter(regex="count|amount") >= 0).all(axis=None)
    assert forecast.free.iloc[-1] < -5
    # Negative values in the new rows disable the clipping.
    assert (forecaster.predict(frame - 5).iloc[-1, 1:] < 0).all()


def test_interval_error_reports_the_required_row_count():
    short = create_test_forecaster("searchcast", 12).fit(generate_sine_series(15))
    assert len(short.predict()) == 12
    with pytest.raises(ValueError, match="intervals") as error:
        short.predict(level=90)
    required_count = int(re.search(r"needs (\d+) rows", str(error.value))[1])
    assert (
        create_test_forecaster("searchcast", 12)
        .fit(generate_sine_series(required_count))
        .predict(level=90)
        .notna()
        .all(axis=None)
    )
    with pytest.raises(ValueError, match="intervals"):
        create_test_forecaster("searchcast", 12).fit(
            generate_sine_series(required_count - 1)
        ).predict(level=90)


@pytest.mark.parametrize("model", ["auto", "searchcast", "laglayer"])
def test_forecast_preserves_names_and_units_of_degenerate_series(model):
    rows = np.arange(312)
    columns = {
        "large": 1e6 + generate_sine_series(312),
        "small": 0.01 + 0.001 * generate_sine_series(312, seed=1),
        "tiny": 1e-8 * generate_sine_series(312, seed=2),
        "late": np.where(rows < 200, np.nan, generate_sine_series(312, seed=3)),
        "constant": np.full(312, 0.1),
        "spike": 50.0 * (rows == 100),
        "stopped": np.where(rows < 150, generate_sine_series(312, seed=4), np.nan),
        "short": np.where(rows < 297, np.nan, generate_sine_series(312, seed=5)),
    }
    frame = pd.DataFrame(columns, pd.date_range("2024-01-01", periods=312, freq="D"))
    forecast = create_test_forecaster(model, 12).fit(frame[:300]).predict(level=90)
    assert list(forecast.columns[::3]) == list(columns)
    assert list(forecast.index) == list(frame.index[300:])
    for name, amplitude in {"large": 1, "small": 0.001, "tiny": 1e-8, "late": 1}.items():
        assert np.abs(forecast[name] - frame[name][300:]).max() < 0.4 * amplitude
        assert (
            (forecast[f"{name}-hi-90"] - forecast[name]).between(0.03 * amplitude, amplitude).all()
        )
    assert (forecast.filter(like="constant") == 0.1).all(axis=None)
    assert np.isfinite(forecast).all(axis=None)
    assert forecast.spike.abs().max() < 5
    # 150 trailing missing values widen the interval.
    assert forecast["stopped-lo-90"].max() < -0.9 < 0.9 < forecast["stopped-hi-90"].min()


def test_constant_series_is_forecast_and_may_vary_later(caplog):
    assert (
        create_test_forecaster("searchcast", 3).fit(np.full(40, 7.5)).forecast(level=90).values
        == 7.5
    ).all()
    forecaster = create_test_forecaster("searchcast", 3).fit(
        np.c_[generate_sine_series(100), np.zeros(100)]
    )
    lower, upper = forecaster.forecast(
        np.c_[generate_sine_series(100), 1e-6 * generate_sine_series(100)], 90
    ).bands[90]
    assert 1e-8 < (upper - lower)[:, 1].min() <= (upper - lower)[:, 1].max() < 1e-6
    assert "constant when fitted" in caplog.text


@pytest.mark.parametrize(
    ("model", "rows", "options"),
    [
        ("searchcast", 400, {}),
        ("searchcast", 2400, {}),
        ("laglayer", 400, {}),
        ("laglayer", 400, {"per_variable": True}),
        ("linear", 400, {"epochs": 4, "batch_size": 16, "learning_rate": 0.01}),
    ],
)
def test_final_model_trains_on_the_last_rows(model, rows, options):
    values = np.r_[
        0.1 * generate_sine_series(rows * 4 // 5, 7, 0.3), generate_sine_series(rows // 5 + 10, 5)
    ]
    forecast = (
        create_test_forecaster(model, 10, lookback=32, **options).fit(values[:rows]).forecast()
    )
    assert np.abs(forecast.values[:, 0] - values[rows:]).max() < 0.4


@pytest.mark.parametrize("model", ["searchcast", "laglayer", "dlinear"])
def test_held_out_rows_do_not_affect_the_calibrated_model(model, monkeypatch):
    states, compute_errors = [], calibration.compute_calibration_errors

    def record_state(module, *arguments):
        states.append(copy.deepcopy(module.state_dict()))
        return compute_errors(module, *arguments)

    monkeypatch.setattr(calibration, "compute_calibration_errors", record_state)
    values = generate_ar1_series(300, 2)
    changed = values.copy()
    changed[240:, 0] = 5 * values[240:, 0] + 20
    for rows in values, changed:
        create_test_forecaster(model, 4, lookback=8).fit(rows)
    torch.testing.assert_close(*states, atol=0, rtol=0)


def test_interval_widths_keep_their_units_when_the_scaler_changes():
    # The deviation of all rows is 8 times that of the training rows, and the noise is the same.
    values = np.random.default_rng(0).normal(size=1000)
    values[700:] += 18
    lower, upper = (
        create_test_forecaster("laglayer", 1, lookback=16).fit(values).forecast(level=90).bands[90]
    )
    assert (upper - lower).item() / 2 == pytest.approx(1.645, rel=0.25)


@pytest.mark.parametrize("unit", [1e-8, 1e8])
def test_constant_training_series_scales_with_its_unit(unit):
    values = np.c_[generate_sine_series(200), np.r_[np.zeros(170), generate_sine_series(30)]]
    expected, actual = (
        np.array(
            create_test_forecaster("laglayer", 2, lookback=12)
            .fit(values * u)
            .forecast(level=80)
            .bands[80]
        )
        / u
        for u in (1, unit)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_predict_modifies_neither_model_nor_input():
    frame = data.generated(300, 2)
    forecaster, original = create_test_forecaster("searchcast", 6).fit(frame), frame.copy()
    saved, before = forecaster.to_bytes(), forecaster.predict(level=90)
    assert forecaster.predict(frame * 1000, 90).abs().max(axis=None) > 100
    assert forecaster.to_bytes() == saved
    pd.testing.assert_frame_equal(forecaster.predict(frame, 90), before, check_exact=True)
    pd.testing.assert_frame_equal(frame, original)


def test_missing_values_are_filled_from_the_season_and_not_scored(caplog):
    values = generate_sine_series(400)
    values_with_gaps = np.where(np.arange(400) % 37 == 27, np.nan, values)
    forecaster = create_test_forecaster("searchcast", 6, missing=-200).fit(
        np.nan_to_num(values_with_gaps, nan=-200)
    )
    assert re.search("11 (blank|missing) values", caplog.text)
    # Forward filling would be off by 0.13 at the last gap, and a straight line by more.
    np.testing.assert_allclose(
        forecaster.forecast().values, forecaster.forecast(values).values, atol=0.02
    )
    # A fifth of the values is held out, and the missing ones among them add no errors.
    forecaster = create_test_forecaster("linear", 1, lookback=4).fit(values_with_gaps)
    assert forecaster._state[0].intervals.origin_counts[0] == (400 - 11) // 5


def test_long_layout_series_continue_from_their_own_ends():
    days, values = pd.date_range("2024-01-01", periods=206), generate_sine_series(206)
    spans = {"a": slice(0, 200), "b": slice(40, 195), "c": slice(0, 111)}
    parts = [
        pd.DataFrame({"unique_id": i, "ds": days[s], "y": values[s]}) for i, s in spans.items()
    ]
    for frame in pd.concat(parts[:2]), pd.concat(parts):
        forecast = create_test_forecaster("searchcast", 6).fit(frame).predict(level=80)
        assert list(forecast.columns) == ["ds", "unique_id", "y", "y-lo-80", "y-hi-80"]
        for name, rows in forecast.groupby("unique_id"):
            forecast_rows = slice(spans[name].stop, spans[name].stop + 6)
            assert list(rows.ds) == list(days[forecast_rows])
            assert np.abs(rows.y - values[forecast_rows]).max() < 0.25


def test_isolated_early_row_leaves_training_rows():
    values = np.r_[0.0, np.full(600, np.nan), generate_sine_series(100)]
    for model in "auto", "searchcast", "lagnet":
        assert np.isfinite(
            create_test_forecaster(model, 6).fit(values).forecast(level=90).bands[90]
        ).all()


@pytest.mark.parametrize(("rows", "series"), [(2500, 2), (120, 40), (36, 100)])
@pytest.mark.parametrize("model", ["auto", "searchcast"])
def test_intervals_cover_an_autoregression(model, rows, series):
    values = generate_ar1_series(rows + 2400 // series + 12, series)
    forecaster = create_test_forecaster(model, 12, lookback=32).fit(values[:rows])
    coverage = {50: [], 90: []}
    for origin in range(rows, len(values) - 11, 12):
        target = values[origin : origin + 12]
        for level, (lower, upper) in forecaster.forecast(values[:origin], [50, 90]).bands.items():
            coverage[level].append((lower <= target) & (target <= upper))
    assert 0.85 <= np.mean(coverage[90]) <= 0.95
    assert 0.42 <= np.mean(coverage[50]) <= 0.62


def test_intervals_widen_with_volatility():
    values = generate_ar1_series(400, 1)
    forecaster = create_test_forecaster("searchcast", 4).fit(values)
    base_width, volatile_width = (
        np.ptp(forecaster.forecast(v, 90).bands[90], 0) for v in (values, 5 * values)
    )
    np.testing.assert_allclose(volatile_width / base_width, 3, rtol=0.15)


def test_predict_sorts_and_validates_levels(caplog):
    forecaster = create_test_forecaster("searchcast", 4).fit(
        pd.Series(generate_sine_series(100), name="y")
    )
    forecast = forecaster.predict(level=np.array([95, 80, 80, 97.5]))
    order = ["y-lo-97.5", "y-lo-95", "y-lo-80", "y", "y-hi-80", "y-hi-95", "y-hi-97.5"]
    assert (np.diff(forecast[order]) > 0).all()
    assert "the 97.5% level needs errors from 39 held-out forecasts" in caplog.text
    for level, suggestion in (0.9, 90), (0.95, 95), (100, 90), (0, 90), ("90", 90), (np.nan, 90):
        with pytest.raises(ValueError, match=f"expected a percentage.*such as {suggestion}$"):
            forecaster.predict(level=level)


def test_predict_rejects_data_that_differs_from_the_fit():
    frame = data.generated(300, 3).set_axis(list("abc"), axis=1) * [1, 10, 100]
    forecaster = create_test_forecaster("laglayer", 4, lookback=24).fit(frame[:200])
    forecast, reordered = forecaster.predict(frame, 90), forecaster.predict(frame[list("cab")], 90)
    assert list(reordered.columns[::3]) == list("cab")
    pd.testing.assert_frame_equal(reordered[forecast.columns], forecast)
    assert len(forecaster.predict(frame[-24:], 90)) == 4
    for other, message in (
        (frame[-23:], "needs 24 rows"),
        (frame.rename(columns={"b": "d"}), "not fitted to: 'd'"),
        (frame[::2], "step is 2 hours, not 1 hour"),
    ):
        with pytest.raises(ValueError, match=message):
            forecaster.predict(other)
    with pytest.raises(FloatingPointError, match="overflows"):
        forecaster.predict(frame * 1e60)


def test_forecaster_rejects_invalid_arguments():
    with pytest.raises(RuntimeError, match="not fitted"):
        Forecaster(horizon=4).predict()
    for keywords, message in (
        ({"horizon": 0}, "horizon is 0"),
        ({"horizon": 10**6}, "past the limit of 4,096"),
        ({"horizon": 4, "depht": 2}, "no setting 'depht'"),
        ({"horizon": 4, "model": "arima"}, "expected one of"),
    ):
        with pytest.raises(ValueError, match=message):
            Forecaster(**keywords)
    with pytest.raises(ValueError, match="past the limit of 2,000,000"):
        Forecaster("searchcast", horizon=4000).fit(generate_ar1_series(3, 501))
    with pytest.raises(ValueError, match="past the limit of 20,000,000"):
        Forecaster(horizon=4000).fit(generate_ar1_series(3, 5001))
    with pytest.raises(ValueError, match="lookback 200 and horizon 4 needs"):
        create_test_forecaster("lagnet", 4, lookback=200).fit(generate_sine_series(100))


def test_plot_shows_durations_in_hours():
    frame = pd.DataFrame(
        {"y": np.arange(60.0) % 7}, pd.timedelta_range("0h", periods=60, freq="30min")
    )
    draw_forecast(Forecaster(horizon=4).fit(frame).forecast(), figure := Figure())
    (axes,) = figure.axes
    assert (axes.get_xlabel(), axes.lines[-1].get_xdata()[-1]) == ("hours", 31.5)
