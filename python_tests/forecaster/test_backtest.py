"""`Forecaster.backtest`: its origins, its isolation from later rows, and its scores."""

import numpy as np
import pandas as pd
import pytest

from lagkernels import Forecaster

HORIZON, WEEKLY_PATTERN = 4, np.array([0, 9, 2, 14, 5, 30, 21])
DATES = pd.date_range("2024-01-01", periods=120)


def generate_sales(**row_ranges):
    """Return a long frame with one weekly series per name, on its (start, stop) rows of DATES."""
    generator, frames = np.random.default_rng(0), []
    for name, (start, stop) in row_ranges.items():
        rows = np.arange(start, stop)
        sales = 100 + WEEKLY_PATTERN[rows % 7] + generator.normal(size=len(rows))
        frames.append(pd.DataFrame({"date": DATES[rows], "store": name, "sales": sales}))
    return pd.concat(frames, ignore_index=True)


def run_backtest(frame, origin_count=3, model="seasonal-naive", **arguments):
    return Forecaster(model, horizon=HORIZON).backtest(frame, origin_count, **arguments)


def get_origins(backtest, series):
    return list(backtest.forecasts.query("series == @series").origin.unique())


def test_forecasts_equal_those_of_a_fit_on_the_earlier_rows():
    frame = generate_sales(a=(0, 120), b=(30, 120))
    forecasts = run_backtest(frame, 2, "auto", origin_stride=9, level=80).forecasts
    assert list(forecasts.origin.unique()) == [DATES[-14], DATES[-5]]
    assert list(forecasts.step) == [1, 2, 3, 4] * 4
    for origin, rows in forecasts.groupby("origin"):
        expected = Forecaster(horizon=HORIZON).fit(frame[frame.date <= origin]).predict(level=80)
        actual = rows[["time", "series", "auto", "auto-lo-80", "auto-hi-80"]]
        assert actual.to_numpy().tolist() == expected.to_numpy().tolist()
    sales = frame.set_index(["date", "store"]).sales
    assert list(forecasts.actual) == list(sales[zip(forecasts.time, forecasts.series, strict=True)])


@pytest.mark.parametrize(
    ("model", "refit", "stop"),
    [("auto", True, 120), ("auto", False, 116), ("auto", True, 80), ("laglayer", True, 114)],
)
def test_rows_after_an_origin_do_not_affect_its_forecast(model, refit, stop):
    frame, origin = generate_sales(a=(0, 120), b=(0, stop), c=(113, 120)), DATES[111]
    frame.loc[frame.date.between(DATES[110], DATES[112]), "sales"] = np.nan  # spans the origin
    changed = frame.assign(sales=frame.sales.where(frame.date <= origin, -7 * frame.sales))
    before, after = (
        run_backtest(rows, 2, model, refit=refit).forecasts.drop(columns="actual")
        for rows in (frame, changed)
    )
    is_first = before.origin == origin
    assert is_first.any()
    pd.testing.assert_frame_equal(before[is_first], after[is_first], check_exact=True)
    assert (before[model] != after[model])[~is_first].all()


def test_scores_match_their_definitions_and_skip_missing_values():
    frame = generate_sales(a=(0, 120), b=(0, 120))
    frame.loc[[20, 117], "sales"] = np.nan
    backtest = run_backtest(frame, model="theta", level=50)
    assert backtest.forecasts.actual.isna().sum() == 1
    rows = backtest.forecasts.dropna()
    table = frame.pivot(index="date", columns="store", values="sales")
    scales = [table[row.series][: row.origin].diff(7).abs().mean() for row in rows.itertuples()]
    rows = rows.assign(scale=scales)
    for scores, subset in [
        (backtest.scores, rows),
        (backtest.series_scores.query("series == 'a'"), rows.query("series == 'a'")),
    ]:
        assert list(scores.model) == ["theta", "seasonal-naive"]
        for score in scores.itertuples():
            errors = (subset[score.model] - subset.actual).abs()
            bounds = subset[f"{score.model}-lo-50"], subset[f"{score.model}-hi-50"]
            assert score.mae == pytest.approx(errors.mean())
            assert score.rmse == pytest.approx((errors**2).mean() ** 0.5)
            assert score.mase == pytest.approx((errors / subset.scale).mean())
            assert 0 < score.coverage == pytest.approx(subset.actual.between(*bounds).mean())
    assert (backtest.scores.seconds > 0).all()


def test_mase_omits_a_series_with_a_zero_scale_and_reports_it(caplog):
    frame = generate_sales(a=(0, 120), b=(0, 120))
    frame.loc[(frame.store == "b") & (frame.date < DATES[-2]), "sales"] = 0
    backtest = run_backtest(frame)
    a, b = backtest.series_scores.itertuples()
    assert np.isnan(b.mase)
    assert backtest.scores.mase[0] == pytest.approx(a.mase)
    assert backtest.scores.mae[0] == pytest.approx((a.mae + b.mae) / 2)
    assert "from season to season: 'b'" in caplog.text


def test_rmse_does_not_underflow():
    values = generate_sales(a=(0, 120)).sales.to_numpy()
    expected = run_backtest(values).scores.rmse[0]
    assert run_backtest(values * 1e-170).scores.rmse[0] * 1e170 == pytest.approx(expected)


def test_series_share_dated_origins_unless_their_ends_are_aligned(caplog):
    frame = generate_sales(full=(0, 120), ended=(0, 60), stopped=(0, 114), late=(113, 120))
    backtest = run_backtest(frame)
    assert get_origins(backtest, "full") == list(DATES[[107, 111, 115]])
    assert get_origins(backtest, "late") == [DATES[115]]
    assert list(backtest.forecasts.query("series == 'stopped'").time) == list(DATES[108:114])
    assert list(backtest.series_scores.series) == ["full", "late", "stopped"]
    assert "after the origins: 'ended'; --align-ends" in caplog.text
    assert get_origins(run_backtest(frame, align_ends=True), "ended") == list(DATES[[47, 51, 55]])


def test_numbered_series_of_different_lengths_count_from_their_own_ends():
    frame = generate_sales(long=(0, 120), short=(0, 60))
    frame = frame.assign(step=frame.groupby("store").cumcount() + 1).drop(columns="date")
    backtest = run_backtest(frame, 2)
    assert get_origins(backtest, "long") == [112, 116]
    assert get_origins(backtest, "short") == [52, 56]


def test_trailing_rows_without_values_are_not_targets():
    frame = generate_sales(a=(0, 120))
    frame.loc[110:, "sales"] = np.nan
    assert run_backtest(frame).forecasts.time.iloc[-1] == DATES[109]


@pytest.mark.parametrize(
    ("index", "as_is"),
    [
        (pd.period_range("2020-01", periods=40, freq="M"), False),
        (pd.date_range("2024-03-30", periods=40, freq="h", tz="Europe/Berlin"), False),
        (pd.timedelta_range(0, periods=40, freq="min"), False),
        (DATES[:41].delete(37), True),
    ],
    ids=["periods", "zone", "durations", "as_is"],
)
def test_times_are_those_of_the_actual_values(index, as_is, tmp_path):
    series = pd.Series(np.arange(40.0) ** 1.5, index, name="y")
    backtest = Forecaster("seasonal-naive", horizon=HORIZON, as_is=as_is).backtest(series, 2)
    assert list(backtest.forecasts.time) == list(index[-8:])
    assert list(backtest.forecasts.origin.unique()) == list(index[[-9, -5]])
    assert list(backtest.forecasts.actual) == list(series.iloc[-8:])
    backtest.plot(tmp_path / "plot.svg")
    assert "seasonal-naive, 90%" in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize(("model", "has_late_series"), [("theta", True), ("laglayer", False)])
def test_refit_false_fits_once_and_gives_all_models_the_same_series(model, has_late_series):
    frame = generate_sales(a=(0, 120), late=(113, 120))
    forecasts = run_backtest(frame, 2, model, refit=False).forecasts
    assert ("late" in set(forecasts.series)) == has_late_series
    forecaster = Forecaster(model, horizon=HORIZON, id="store").fit(frame[frame.date <= DATES[111]])
    history = frame[frame.store.isin(forecasts.series) & (frame.date <= DATES[115])]
    actual = forecasts[model][forecasts.origin == DATES[115]]
    assert list(actual) == list(forecaster.predict(history).sales)


def test_compare_adds_models_and_changes_no_forecaster():
    frame = generate_sales(a=(0, 120))
    first = Forecaster("theta", horizon=HORIZON, periods=14).fit(frame)
    other, expected = Forecaster("theta", horizon=HORIZON), first.predict()
    backtest = first.backtest(frame, 1, compare=[other, "auto"])
    assert list(backtest.scores.model) == ["theta", "theta (2)", "auto", "seasonal-naive"]
    assert list(backtest.forecasts["seasonal-naive"]) == pytest.approx(list(frame.sales[102:106]))
    pd.testing.assert_frame_equal(first.predict(), expected)
    with pytest.raises(RuntimeError, match="not fitted"):
        other.predict()


def test_each_kind_of_notice_is_logged_once(caplog):
    frame = generate_sales(a=(0, 120))
    frame.loc[[100, 109], "sales"] = 1e5
    run_backtest(frame, model="theta")
    assert caplog.text.count("outliers treated as missing: 'sales' at 2024-04-10") == 1
    assert "outliers treated as missing: 1 similar note omitted" in caplog.text
    Forecaster("theta", horizon=HORIZON).fit(frame)
    assert caplog.text.count("'sales' at 2024-04-10") == 2


def test_origin_without_intervals_has_no_coverage(caplog):
    backtest = run_backtest(generate_sales(a=(0, 12)), 1, "searchcast")
    assert backtest.scores.mae.notna().all()
    assert np.isnan(backtest.scores.coverage[0])
    assert "searchcast has too few rows for intervals" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"origin_count": 0}, "origin_count is 0"),
        ({"origin_stride": 0}, "origin_stride is 0"),
        ({"level": [80, 90]}, "expected one percentage"),
        ({"origin_count": 30}, "120 rows before the end, but the series have 120 rows"),
        ({"origin_count": 29}, "at origin 1 of 29: the series are too short.*lower --origin-count"),
        ({"compare": [Forecaster(horizon=5)]}, "expected horizon=4"),
        ({"compare": ["arima"]}, "model is 'arima'"),
    ],
)
def test_backtest_rejects_invalid_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        run_backtest(generate_sales(a=(0, 120)), **arguments)
