"""`duplicates`, `fill_gaps`, `frequency` and the markers of missing values."""

import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lagkernels import Forecaster
from lagkernels.data import ReadOptions, read_series, read_table, to_csv

DAYS = pd.date_range("2024-01-01", periods=60)
DAILY = pd.DataFrame({"date": DAYS, "y": np.arange(60) % 7 + 20.5})


def generate_transactions(seed=0, zone=None, count=400, day_count=60):
    rng = np.random.default_rng(seed)
    seconds = np.sort(rng.integers(0, day_count * 86_400, count))
    times = pd.Timestamp("2024-02-20", tz=zone) + pd.to_timedelta(seconds, "s")
    return pd.DataFrame({"time": times, "amount": rng.integers(1, 5000, count) / 100})


def repeat_row(frame, index, *values):
    return pd.concat([frame, frame.iloc[[index] * len(values)].assign(y=values)], ignore_index=True)


def test_conflicting_rows_need_the_duplicates_option():
    frame = repeat_row(DAILY.assign(y=10.0), 5, np.nan, 30)
    with pytest.raises(ValueError, match=r"row 61 repeats the time 2024-01-06 .*--duplicates"):
        read_table(frame)
    for method, expected in ("sum", 40), ("Mean", 20), ("last", 30):
        assert list(read_table(frame, duplicates=method).y[4:7]) == [10, expected, 10]


def test_equal_or_complementary_rows_are_merged_unless_summed(caplog):
    frame = repeat_row(DAILY, 5, 25.5, np.nan)
    np.testing.assert_array_equal(read_table(frame).y, DAILY.y)
    assert read_table(frame, duplicates="sum").y.iloc[5] == 51
    assert "1 missing value excluded from the sums of 'y'" in caplog.text


@pytest.mark.parametrize("step", ["15min", "h"])
@pytest.mark.parametrize("is_end_label", [False, True])
@pytest.mark.parametrize(
    ("zone", "day"), [("Europe/Berlin", "10-27"), ("America/Chicago", "11-03")]
)
def test_only_the_repeated_hour_of_a_dst_change_is_averaged(step, is_end_label, zone, day):
    times = pd.date_range(f"2024-{day}", periods=99, freq=step, tz=zone).tz_localize(None)
    frame = pd.DataFrame(
        {"date": times + int(is_end_label) * times.diff()[1], "y": np.arange(99.0)}
    )
    np.testing.assert_array_equal(read_table(frame).y, frame.groupby("date").y.mean())
    third_row = repeat_row(frame, frame.date.duplicated().argmax(), -1)
    for conflicting in third_row, frame.assign(date=frame.date + pd.Timedelta(days=50)):
        with pytest.raises(ValueError, match="--duplicates"):
            read_table(conflicting)


def test_omitted_zero_days_need_the_fill_gaps_option():
    counts = DAILY.assign(y=np.where(np.arange(60) % 3 == 1, 0, np.arange(60) % 5 + 1.0))
    counts.loc[3, "y"] = np.nan
    source = counts[counts.y != 0]
    with pytest.raises(ValueError, match=r"20 of its 60 steps.*'y'.*--fill-gaps zero"):
        read_table(source)
    np.testing.assert_array_equal(read_table(source, fill_gaps="zero").y, counts.y)
    expected = counts.y.replace(0, np.nan)
    np.testing.assert_array_equal(read_table(source, fill_gaps="missing").y, expected)
    for offset in -1, 0.5:  # The file has zeros, or no counts.
        np.testing.assert_array_equal(
            read_table(source.assign(y=source.y + offset)).y, expected + offset
        )


def test_zero_gaps_run_from_the_first_row_of_a_series_to_the_end_of_the_data():
    sparse = DAILY.iloc[[10, 11, 13, 30]].assign(unique_id="b", y=2)
    dataset = read_series(
        pd.concat([DAILY.assign(unique_id="a"), sparse]), ReadOptions(fill_gaps="zero")
    )
    expected = np.r_[[np.nan] * 10, 2 * np.isin(np.arange(10, 60), [10, 11, 13, 30])]
    np.testing.assert_array_equal(dataset.table.b, expected)
    assert dataset.future(1, series=1)[0] == pd.Timestamp("2024-03-01")


@settings(max_examples=60)
@given(
    frequencies=st.sampled_from(
        [
            *(("1D", "D"), ("daily", "D"), ("1H", "h"), ("90 minutes", "90min"), ("B", "B")),
            *(("W-SUN", "W-SUN"), ("w-tue", "W-TUE"), ("1M", "MS"), ("ME", "ME")),
            *(("1Q", "QS"), ("QE-FEB", "QE-FEB"), ("YS-APR", "YS-APR"), ("1 year", "YS")),
        ]
    ),
    method=st.sampled_from(["mean", "last"]),
    zone=st.sampled_from([None, "America/New_York", "Asia/Kolkata"]),
    seed=st.integers(0, 9),
)
def test_frequency_matches_pandas_resample(frequencies, method, zone, seed):
    frequency, alias = frequencies
    is_short = alias in ("h", "90min")
    frame = generate_transactions(
        seed, zone, day_count=(12 if alias == "90min" else 30) if is_short else 400
    )
    expected = frame.set_index("time").amount.resample(alias).agg(method)
    table = read_table(frame.sample(frac=1, random_state=0), frequency=frequency, duplicates=method)
    assert list(table.index) == list(expected.index)
    np.testing.assert_allclose(table.amount, expected)


def test_transactions_become_a_daily_series(run_cli, tmp_path):
    frame = generate_transactions(count=150)
    frame["customer"] = [f"c{index % 40}" for index in range(150)]
    frame["time"] = frame.time.dt.floor("D")
    frame.to_csv(path := tmp_path / "sales.csv", index=False)
    options = {"frequency": "1D", "duplicates": "sum", "fill_gaps": "zero"}
    expected = frame.set_index("time").amount.resample("D").sum()
    pd.testing.assert_series_equal(
        read_table(path, **options).amount.set_axis(expected.index), expected
    )
    with pytest.raises(ValueError, match=r"values are sums.*--fill-gaps zero"):
        read_table(path, frequency="1D", duplicates="sum")

    flags = "--frequency=1D", "--duplicates=sum", "--fill-gaps=zero"
    model = tmp_path / "model"
    status, output, _ = run_cli("forecast", path, "--horizon=2", *flags, "--save", model)
    assert (status, output) == (0, to_csv(Forecaster(horizon=2, **options).fit(path).predict()))
    assert pd.Timestamp(pd.read_csv(io.StringIO(output)).time[0]) == expected.index.shift()[-1]
    assert run_cli("forecast", path, "--load", model)[1] == output


def test_sum_keeps_panel_series_separate():
    frame = pd.concat([DAILY.assign(city="a"), DAILY.assign(city="b", y=1)])
    table = read_table(frame, frequency="1M", duplicates="sum")
    assert (list(table), list(table.b)) == (["a", "b"], [31, 29])


@pytest.mark.parametrize(
    ("start", "end", "expected"),
    [("01-01", "05-31", [31, 29, 31, 30, 31]), ("01-02", "05-30", [29, 31, 30])],
)
def test_sum_drops_an_incomplete_first_or_last_period(caplog, start, end, expected):
    frame = pd.DataFrame({"y": 1}, pd.date_range(f"2024-{start}", f"2024-{end}"))
    assert list(read_table(frame, frequency="1M", duplicates="sum").y) == expected
    assert ("last period, 2024-05-01, is incomplete" in caplog.text) == (len(expected) == 3)
    assert len(read_table(frame, frequency="1M", duplicates="mean")) == 5


@pytest.mark.parametrize(
    ("alias", "frequency"), [("W-TUE", "1W"), ("BME", "1M"), ("QE-FEB", "1Q"), ("D", "1D")]
)
def test_frequency_keeps_times_that_already_have_that_step(alias, frequency):
    times = pd.date_range("2000-01-01 09:30", periods=61, freq=alias, tz="Europe/Berlin")
    dataset = read_series(DAILY.assign(date=times[:60]), ReadOptions(frequency=frequency))
    assert [*dataset.table.index, *dataset.future(1)] == list(times)


def test_frequency_overrides_the_inferred_step():
    weekdays = DAILY[DAYS.day_of_week < 5]
    assert read_series(weekdays).step == "1 day, 5 a week"
    assert read_table(weekdays, frequency=DAYS.freq).y.isna().sum() == 16
    weeks = read_table(DAILY, frequency="1W", duplicates="last")
    assert (weeks.index[1], weeks.y.iloc[1]) == (pd.Timestamp("2024-01-08"), 26.5)


@pytest.mark.parametrize(
    ("times", "frequency"), [(np.arange(60), 10), (pd.to_timedelta(np.arange(60), "h"), "10h")]
)
def test_frequency_divides_numbers_and_durations_from_zero(times, frequency):
    table = read_table(pd.DataFrame({"time": times, "y": 1}), frequency=frequency, duplicates="sum")
    assert (list(table.index), list(table.y)) == (list(times[::10]), [10] * 6)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (
            DAILY.assign(y=1),
            {"frequency": "1W"},
            "row 1 falls on the step 2024-01-01.*--duplicates",
        ),
        (generate_transactions(), {}, "not evenly spaced.*--frequency.*--duplicates"),
        (DAILY, {"frequency": "1s"}, "gap of 86,399 steps.*longer --frequency"),
        (DAILY, {"frequency": "7"}, "has no unit"),
        (DAILY.y, {"frequency": "1D"}, "needs a column of times"),
        (DAILY.assign(date=range(60)), {"frequency": "1D"}, "needs dates"),
        (DAILY, {"duplicates": "max"}, "--duplicates is 'max'; expected one of sum, mean, last"),
        (DAILY, {"fill_gaps": 0}, "--fill-gaps is 0; expected one of missing, zero"),
        (DAILY, {"fill_gaps": "zero", "as_is": True}, "--fill-gaps cannot apply"),
        *((DAILY, {"frequency": text}, "expected a count") for text in ("1m", "0D", "", "1.5M")),
    ],
)
def test_invalid_options_are_rejected(source, options, message):
    with pytest.raises(ValueError, match=message):
        read_table(source, **options)


@pytest.mark.parametrize("marker", [-999, -9999, -999.9])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_distant_marker_is_missing_unless_disabled(caplog, marker, dtype):
    frame = DAILY.assign(y=DAILY.y.mask(DAILY.index == 59, marker).astype(dtype))
    np.testing.assert_array_equal(read_table(frame).y, [*DAILY.y[:59], np.nan])
    assert f"{marker} is far below the other values, so it is read as missing in 'y'" in caplog.text
    for options in {"as_is": True}, {"missing": "none"}:
        assert read_table(frame, **options).y.iloc[-1] == pytest.approx(marker)


def test_marker_is_detected_per_series_before_aggregation():
    balance = DAILY.assign(unique_id="balance", y=np.arange(-999, -939))
    sensor = repeat_row(DAILY, 0, -999).assign(unique_id="sensor")
    table = read_table(pd.concat([balance, sensor]), duplicates="sum")
    assert list(table.iloc[0]) == [-999, 20.5]
    with pytest.raises(ValueError, match="all its values are missing"):
        read_table(DAILY.assign(y=-999))


def test_fit_rejects_a_dataset_that_was_read_with_other_options():
    frame = DAILY.assign(z=DAILY.y)
    forecaster = Forecaster("laglayer", horizon=2, values=["z"])
    with pytest.raises(ValueError, match=r"values is \('z',\), but the Dataset was read with None"):
        forecaster.fit(read_series(frame))
    dataset = read_series(frame, ReadOptions(values="z", missing=-1))
    assert list(forecaster.fit(dataset).predict()) == ["date", "z"]
