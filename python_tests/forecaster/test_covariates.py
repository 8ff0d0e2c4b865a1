"""Covariates, holidays and calendar effects, from the fit to the saved model and the backtest."""

import io
import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from lagkernels import Forecaster, data
from lagkernels.forecaster import api, truncation

HORIZON = 7


def generate_sales(row_count=140, lift=30, seed=0):
    """Return a frame whose last `HORIZON` targets are empty, and their expected values."""
    rng = np.random.default_rng(seed)
    promo = (rng.random(row_count) < 0.25).astype(int)
    promo[-HORIZON:] = [0, 1, 0, 0, 1, 1, 0]
    expected = 50.0 + 5 * (np.arange(row_count) % 7) + lift * promo
    y = expected + rng.normal(0, 0.3, row_count)
    y[-HORIZON:] = np.nan
    dates = pd.date_range("2024-01-01", periods=row_count)
    return pd.DataFrame({"date": dates, "y": y, "promo": promo}), expected[-HORIZON:]


def generate_stores():
    (a, expected_a), (b, expected_b) = generate_sales(), generate_sales(lift=-20, seed=1)
    frame = pd.concat([a.assign(store="a"), b.assign(store="b")], ignore_index=True)
    return frame, np.r_[expected_a, expected_b]


def fit_forecaster(frame, covariates="promo", **options):
    return Forecaster(horizon=HORIZON, covariates=covariates, **options).fit(frame)


@pytest.fixture(scope="module")
def store_forecaster():
    """Fitted without the future rows."""
    return fit_forecaster(generate_stores()[0].dropna())


def test_trailing_rows_give_the_future_values(run_cli, tmp_path):
    frame, _ = generate_sales()
    frame["y"] = (3.0 * frame["promo"])[:-HORIZON]
    frame.to_csv(path := tmp_path / "sales.csv", index=False)
    status, stdout, _ = run_cli("forecast", path, "--horizon=7", "--covariate=PROMO")
    forecast = pd.read_csv(io.StringIO(stdout), parse_dates=["date"])
    assert (status, list(forecast)) == (0, ["date", "y"])
    assert forecast["date"].tolist() == frame["date"][-HORIZON:].tolist()
    assert_allclose(forecast["y"], [0, 3, 0, 0, 3, 3, 0], atol=0.1)
    assert "--covariate" in run_cli("forecast", path, "--horizon=7")[2]


@pytest.mark.parametrize(
    "spellings", [("No", "YES"), ("FALSE", "true"), ("", "x"), ("None", "Flyer"), ("0,5", "1,5")]
)
def test_covariate_spellings_give_the_same_forecast(spellings, tmp_path):
    frame, expected = generate_sales()
    frame["promo"] = np.take(spellings, frame["promo"])
    frame.loc[::2, "promo"] = frame["promo"].str.swapcase()
    frame.to_csv(path := tmp_path / "sales.csv", sep=";", decimal=",", index=False)
    assert_allclose(fit_forecaster(path).predict()["y"], expected, atol=1)


def test_series_have_their_own_effects_of_a_shared_covariate():
    frame, expected = generate_sales()
    forecast = fit_forecaster(frame.assign(z=frame["y"] - 50 * frame["promo"] + 100)).predict()
    assert_allclose(forecast["y"], expected, atol=1)
    assert_allclose(forecast["z"], expected - 50 * frame["promo"][-HORIZON:] + 100, atol=1)


def test_future_covariates_are_matched_by_time_and_id(store_forecaster):
    frame, expected = generate_stores()
    future = frame[frame["y"].isna()].drop(columns="y")
    shared = future[future["store"] == "a"].drop(columns="store")
    as_words = shared.assign(promo=shared["promo"].map({0: "no", 1: "Yes"}))
    for source in future[::-1].rename(columns=str.upper), shared, as_words, shared[["promo"]]:
        assert_allclose(store_forecaster.predict(future_covariates=source)["y"], expected, atol=1)
    future.loc[future["store"] == "b", "promo"] = 0
    expected[HORIZON:] += 20 * shared["promo"]
    assert_allclose(
        store_forecaster.predict(frame, future_covariates=future)["y"], expected, atol=1
    )
    with pytest.raises(ValueError, match="repeats a step with another value of 'promo'"):
        store_forecaster.predict(future_covariates=future.drop(columns="store"))


def test_missing_future_value_names_the_column_and_the_first_time(store_forecaster):
    with pytest.raises(ValueError, match=r"'promo' has no value at 2024-05-13 for 'a'"):
        store_forecaster.predict()
    frame, _ = generate_stores()
    frame["promo"] = frame["promo"].mask(frame.index.isin([277, 279]))
    with pytest.raises(ValueError, match=r"'promo' has no value at 2024-05-17 for 'b'"):
        store_forecaster.predict(frame)


@pytest.mark.parametrize(
    ("future", "message"),
    [
        ({"date": ["2024-05-13"], "price": [1]}, "none of the covariates 'promo'"),
        ({"date": ["2024-05-13"], "promo": ["maybe"]}, "'promo' has 'maybe'"),
        ({"step": range(7), "promo": 1}, "of another type"),
    ],
)
def test_invalid_future_covariates_are_rejected(store_forecaster, future, message):
    with pytest.raises(ValueError, match=message):
        store_forecaster.predict(future_covariates=future)


def test_future_times_are_converted_to_the_zone_of_the_history():
    frame, expected = generate_sales()
    frame["date"] = pd.date_range("2024-06-01", periods=len(frame), freq="h", tz="Europe/Berlin")
    forecaster, future = fit_forecaster(frame.dropna(), periods=7), frame[-HORIZON:]
    for dates in future["date"].dt.tz_convert("UTC"), future["date"].dt.tz_localize(None):
        forecast = forecaster.predict(future_covariates=future.assign(date=dates))
        assert_allclose(forecast["y"], expected, atol=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"covariates": "price"}, "--covariate 'price' is not a column"),
        ({"covariates": "y", "values": "y"}, "'y' is given for --covariate and"),
        ({"holidays": "XX"}, "--holidays is 'XX'"),
        ({"holidays": "DE-XX"}, "--holidays is 'DE-XX'"),
        ({"holidays": "DE", "as_is": True}, "--holidays needs rows on a grid of dates"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        fit_forecaster(generate_sales()[0], **options)


def test_useless_covariates_and_past_gaps_are_reported(caplog):
    frame, expected = generate_sales()
    frame["noise"] = np.random.default_rng(3).normal(size=len(frame))
    frame["opening"] = (frame.index >= len(frame) - 2).astype(int)
    frame["promo"] = frame["promo"].mask(frame.index.isin([20, 21]))
    frame.loc[60, "promo"] = -999
    frame.loc[40, "y"] = 1e9
    forecaster = fit_forecaster(frame, ["promo", "noise", "opening"])
    assert_allclose(forecaster.predict()["y"], expected, atol=1.5)
    assert "with the effects of 'promo':" in forecaster.summary
    for notice in "'noise' does not help", "'opening' is constant", "'promo' has 3 missing values":
        assert notice in caplog.text


def test_unseen_category_counts_as_the_most_frequent(caplog):
    frame, expected = generate_sales()
    frame["promo"] = frame["promo"].map({0: "regular", 1: "flyer"})
    frame.loc[len(frame) - 1, "promo"] = "radio"
    assert_allclose(fit_forecaster(frame).predict()["y"], expected, atol=1)
    assert "1 future value in a category that the fit did not see" in caplog.text


def test_nonlinear_and_multiplicative_effects_are_learned():
    rng, row_count = np.random.default_rng(0), 400
    temperature, promo = rng.uniform(0, 36, row_count), rng.random(row_count) < 0.3
    expected = pd.DataFrame({"load": 100 + 3 * abs(temperature - 18)})
    expected["sales"] = np.geomspace(20, 400, row_count) * (1 + promo)
    frame = (expected * rng.normal(1, 0.005, expected.shape))[:-HORIZON].reindex(expected.index)
    forecaster = fit_forecaster(frame.assign(t=temperature, promo=promo), ["t", "promo"])
    assert_allclose(forecaster.predict()[["load", "sales"]], expected[-HORIZON:], rtol=0.04)


def test_effect_varies_with_the_time_of_day_and_follows_earlier_rows():
    rng, dates = np.random.default_rng(0), pd.date_range("2024-01-01", periods=1200, freq="h")
    signal = pd.Series(rng.normal(size=len(dates)), dates)
    expected = 10 * signal * np.sin(dates.hour * np.pi / 12) + 9 * signal.rolling(3).mean().shift()
    frame = pd.DataFrame({"y": (expected + rng.normal(0, 0.1, len(dates)))[:-HORIZON], "x": signal})
    assert_allclose(fit_forecaster(frame, "x").predict()["y"], expected[-HORIZON:], atol=0.5)


def test_covariates_stay_aligned_when_leading_rows_are_dropped(monkeypatch):
    monkeypatch.setattr(truncation, "select_row_count", lambda *_: 100)
    frame, expected = generate_sales()
    assert_allclose(fit_forecaster(frame).predict()["y"], expected, atol=1)


def test_summed_rows_average_the_covariate_and_leave_the_future_unfilled():
    frame, _ = generate_stores()
    frame = pd.concat([frame.drop(index=[5, 132]), frame[:3]])
    options = data.ReadOptions(id="store", covariates="promo", duplicates="sum", fill_gaps="zero")
    dataset = data.read_series(frame, options)
    assert dataset.ends == [133, 133]
    assert dataset.table["a"].iloc[[5, 132]].tolist() == [0, 0]
    assert_array_equal(dataset.covariates["promo"].values[0, :3], frame["promo"][:3])


def test_other_models_report_that_they_ignore_covariates(caplog):
    frame, _ = generate_sales()
    forecast = fit_forecaster(frame, model="theta").predict()
    assert "theta cannot use covariates" in caplog.text
    plain = Forecaster("theta", horizon=HORIZON).fit(frame[["date", "y"]].dropna())
    pd.testing.assert_frame_equal(forecast, plain.predict())


def generate_daily_series(effect, start="2021-01-01", end="2024-02-15"):
    dates = pd.date_range(start, end, name="date")
    return pd.Series(100 + effect(dates) + np.random.default_rng(0).normal(size=len(dates)), dates)


def test_day_of_month_peak_is_forecast_on_its_date():
    series = generate_daily_series(lambda dates: 100 * (dates.day == 1))
    forecast = Forecaster(horizon=28).fit(series).predict().iloc[:, 0]
    assert_allclose(forecast, 100 + 100 * (forecast.index.day == 1), atol=3)


def test_yearly_term_anticipates_a_turn():
    def compute_effect(dates):
        return 60 * np.exp(-(((dates.day_of_year.to_numpy() - 65) / 20) ** 2))

    forecaster = Forecaster(horizon=45, periods=1).fit(generate_daily_series(compute_effect))
    forecast = forecaster.predict().iloc[:, 0]
    assert_allclose(forecast, 100 + compute_effect(forecast.index), atol=3)


def test_holidays_follow_a_moving_date_after_loading(tmp_path):
    good_fridays = pd.to_datetime(["2021-04-02", "2022-04-15", "2023-04-07", "2024-03-29"])
    series = generate_daily_series(lambda dates: -60 * dates.isin(good_fridays), end="2024-03-26")
    Forecaster(horizon=HORIZON, holidays="de").fit(series).save(tmp_path / "model")
    forecast = Forecaster.load(tmp_path / "model").predict().iloc[:, 0]
    assert_allclose(forecast, [100, 100, 40, 100, 100, 100, 100], atol=3)


def test_series_without_calendar_effects_are_forecast_as_without_the_regression(monkeypatch):
    walks = np.random.default_rng(0).normal(size=(800, 2)).cumsum(axis=0)
    frame = pd.DataFrame(walks, pd.date_range("2021-01-01", periods=len(walks)))
    actual = Forecaster(horizon=HORIZON).fit(frame).predict(level=90)
    monkeypatch.setattr(api, "fit_effects", lambda _, dataset: (None, dataset.table))
    expected = Forecaster(horizon=HORIZON).fit(frame).predict(level=90)
    pd.testing.assert_frame_equal(actual, expected, check_exact=True)


def test_saved_model_keeps_its_effects_and_future_rows(run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame, _ = generate_stores()
    frame["promo"] = frame["promo"].map({0: "none", 1: "flyer"})
    forecaster = fit_forecaster(frame)
    forecaster.save("model")
    expected = forecaster.predict(level=90)
    pd.testing.assert_frame_equal(Forecaster.load("model").predict(level=90), expected)
    frame.dropna().to_csv("past.csv", index=False)
    frame[frame["y"].isna()].drop(columns="y").to_csv("future.csv", index=False)
    command = "forecast", "past.csv", "--load=model", "--future-covariates=future.csv"
    assert_allclose(pd.read_csv(io.StringIO(run_cli(*command)[1]))["y"], expected["y"], rtol=1e-5)
    assert "but the saved model has None" in run_cli(*command, "--holidays=DE")[2]
    assert run_cli(*command, "-o", "future.csv")[0] == 1


def test_backtest_reads_later_covariates_but_no_later_targets():
    frame, _ = generate_stores()
    frame["promo"] = frame["promo"].mask(frame.index == 125)
    is_late = frame["date"] >= "2024-04-29"

    def run_backtest(frame):
        backtest = Forecaster(horizon=HORIZON, covariates="promo").backtest(frame, 2, refit=False)
        return backtest.forecasts.query("time >= '2024-04-29' and time <= '2024-05-05'")

    expected = run_backtest(frame)
    assert (expected["auto"] - expected["actual"]).abs().median() < 0.6
    changed_targets = run_backtest(frame.assign(y=frame["y"] + 1000 * is_late * frame["promo"]))
    assert_array_equal(changed_targets.filter(like="auto"), expected.filter(like="auto"))
    changed_covariates = run_backtest(frame.assign(promo=frame["promo"].mask(is_late, 1)))
    assert (changed_covariates["auto"] - expected["auto"]).abs().max() > 15


def test_backtest_compares_with_a_forecaster_that_has_no_covariates():
    forecaster = Forecaster(horizon=HORIZON, covariates="promo")
    backtest = forecaster.backtest(generate_sales()[0], 2, compare=[Forecaster(horizon=HORIZON)])
    with_covariates, without_covariates, _ = backtest.scores["mae"]
    assert with_covariates < 1 < 5 < without_covariates


def test_monthly_rows_count_the_holidays_of_their_month():
    months = pd.date_range("2005-01-31", "2024-01-31", freq="ME")
    good_fridays = pd.date_range("2005", "2024", freq=pd.offsets.Easter()) - pd.Timedelta(days=2)
    has_good_friday = months.to_period().isin(good_fridays.to_period("M"))
    noise = np.random.default_rng(0).normal(0, 0.3, len(months))
    series = pd.Series(100 - 20 * has_good_friday + noise, months)
    forecast = Forecaster(horizon=3, holidays="DE").fit(series).predict()
    assert_allclose(forecast.iloc[:, 0], [100, 80, 100], atol=2)


def test_explain_writes_the_effect_of_each_covariate(run_cli, tmp_path):
    frame, _ = generate_sales()
    frame["promo"] = frame["promo"].map({0: "none", 1: "=$a$"})
    frame.assign(constant=1).to_csv(path := tmp_path / "sales.csv", index=False)
    status, stdout, stderr = run_cli(
        "explain", path, "--horizon=7", "--covariate=promo,constant", "-o", tmp_path / "why"
    )
    assert status == 0, stderr
    assert "constant: no effect" in stdout
    effects = json.loads((tmp_path / "why/explanation.json").read_text())["effects"]
    assert effects["promo"] == pytest.approx({"none": 0, "=$a$": 30}, abs=0.5)
    assert pd.read_csv(tmp_path / "why/effects.csv")["value"].tolist() == ["none", "'=$a$", "1"]
    assert (tmp_path / "why/effects.png").read_bytes().startswith(b"\x89PNG")
