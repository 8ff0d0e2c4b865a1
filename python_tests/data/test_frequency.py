"""The inferred grid reproduces the input times, and the forecast times continue it."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pandas.tseries import offsets

from lagkernels.data import ReadOptions, read_series

STEP_BY_FREQUENCY = {
    "250ms": "0.25 seconds",
    "s": "1 second",
    "7min": "7 minutes",
    "h": "1 hour",
    "25h": "25 hours",
    "D": "1 day",
    "B": "1 day, 5 a week",
    offsets.CustomBusinessDay(weekmask="Sun Mon Tue Wed Thu"): "1 day, 5 a week",
    offsets.CustomBusinessDay(weekmask="Mon Wed Fri"): "1 day, 3 a week",
    "bh": "1 hour, 40 a week",
    "W-TUE": "1 week",
    "2W": "2 weeks",
    "4W": "4 weeks",
    "30D": "30 days",
    "SMS": "2 a month",
    "SME": "2 a month",
    **dict.fromkeys(("MS", "ME", "BMS", "BME", pd.DateOffset(months=1)), "1 month"),
    **dict.fromkeys(("WOM-1MON", "WOM-3FRI", "WOM-4SUN"), "1 month"),
    offsets.LastWeekOfMonth(weekday=3): "1 month",
    **dict.fromkeys(("QS", "QE", "QE-FEB", "BQE"), "3 months"),
    **dict.fromkeys(("YS", "YE-JUN"), "1 year"),
}


def read_times(times, **options):
    return read_series(
        pd.DataFrame({"t": times, "y": np.arange(len(times)) % 7}), ReadOptions(**options)
    )


def assert_future_continues(times, horizon=12):
    dataset = read_times(times[:-horizon])
    assert list(dataset.table.index) == list(times[:-horizon])
    assert list(dataset.future(horizon)) == list(times[-horizon:])
    return dataset


@pytest.mark.parametrize("frequency", STEP_BY_FREQUENCY, ids=str)
@settings(max_examples=6)
@given(
    start=st.integers(0, 27),
    zone=st.sampled_from([None, "America/New_York"]),
    dropped_rows=st.sets(st.integers(1, 78), max_size=5),
    is_shuffled=st.booleans(),
)
def test_frequency_is_inferred_with_gaps_in_any_row_order(
    frequency, start, zone, dropped_rows, is_shuffled
):
    times = pd.date_range(f"1965-03-{start + 1} 09:00", periods=100, freq=frequency, tz=zone)
    frame = pd.DataFrame({"y": np.arange(80.0) ** 2}, times[:80])
    source = frame.drop(frame.index[list(dropped_rows)])
    dataset = read_series(source.sample(frac=1, random_state=0) if is_shuffled else source)
    assert dataset.step == STEP_BY_FREQUENCY[frequency]
    assert list(dataset.table.index) == list(times[:80])
    np.testing.assert_array_equal(dataset.table, source.reindex(frame.index))
    assert list(dataset.future(20)) == list(times[80:])


@pytest.mark.parametrize("frequency", ["h", "D", "W", "MS", "ME", "QE", "YS"])
@pytest.mark.parametrize("row_count", [2, 3])
def test_frequency_is_inferred_from_two_or_three_rows(frequency, row_count):
    assert_future_continues(pd.date_range("2021-07-01", periods=row_count + 12, freq=frequency))


def test_weekday_grid_is_inferred_from_two_weeks(caplog):
    dataset = assert_future_continues(pd.bdate_range("2024-01-01", periods=22))
    assert dataset.future(1)[0] == pd.Timestamp("2024-01-15")
    assert "1 day, 5 a week" in caplog.text


def test_trading_hours_continue_across_dst_change():
    days = pd.bdate_range("2024-02-20", "2024-03-12")
    minutes = pd.timedelta_range("09:30:00", "15:30:00", freq="30min")
    times = pd.DatetimeIndex(np.add.outer(days.values, minutes.values).ravel())
    for horizon in (12, 40):  # The change is in the past, then in the future.
        assert_future_continues(times.tz_localize("America/New_York"), horizon)


@pytest.mark.parametrize("start", ["2021-03-20", "2021-10-24"])
@pytest.mark.parametrize("frequency", ["15min", "h", "6h", "24h", "D"])
def test_zoned_times_continue_across_dst_change(caplog, start, frequency):
    times = pd.date_range(start, periods=1000, freq=frequency, tz="Europe/Berlin")
    assert assert_future_continues(times).future(1).tz == times.tz
    assert not caplog.text


def test_local_hours_continue_across_dst_change():
    assert_future_continues(
        pd.date_range("2021-03-20", periods=60, freq="6h").tz_localize("Europe/Berlin")
    )


def test_offsets_in_text_give_the_newest_offset():
    times = pd.date_range("2021-10-30", periods=60, freq="h", tz="Europe/Berlin")
    assert str(read_times(times.astype(str)).future(1)[0]) == "2021-11-01 11:00:00+01:00"


def test_naive_dst_changes_give_one_gap_and_one_merged_row(caplog):
    times = pd.date_range("2021-03-01", "2021-11-01", freq="h", tz="Europe/Berlin").tz_localize(
        None
    )
    dataset = read_times(times)
    assert (dataset.step, dataset.future(1)[0]) == ("1 hour", pd.Timestamp("2021-11-01 01:00"))
    assert "1 repeated row merged by the mean, first at 2021-10-31 02:00" in caplog.text
    assert "1 missing step of 1 hour inserted with no value" in caplog.text


def test_duplicated_table_is_merged():
    frame = pd.DataFrame({"y": np.arange(30.0) % 4}, pd.date_range("2024", periods=30))
    np.testing.assert_array_equal(read_series(pd.concat([frame, frame])).table, frame)


@pytest.mark.parametrize(
    ("frequency", "seconds"), [("s", 0.05), ("min", 3), ("h", 200), ("D", 900)]
)
@pytest.mark.parametrize("is_rounded", [False, True])
def test_jittered_times_are_rounded_to_the_grid(caplog, frequency, seconds, is_rounded):
    times = pd.date_range("2024-01-01", periods=500, freq=frequency)
    noise = np.random.default_rng(0).uniform(-seconds, seconds, 500)
    dataset = read_times(
        times + pd.to_timedelta(noise.round(0 if is_rounded and seconds > 1 else 3), unit="s")
    )
    assert list(dataset.table.index) == list(times)
    assert not dataset.table.isna().any(axis=None)
    assert "rounded to the nearest step" in caplog.text


def test_daily_rows_at_random_hours_are_floored_to_days():
    days = pd.date_range("2024-01-01", periods=60)
    hours = pd.to_timedelta(np.random.default_rng(0).integers(0, 24, 60), unit="h")
    assert list(read_times(days + hours).table.index) == list(days)


def test_one_row_off_the_grid_does_not_set_the_step():
    times = pd.date_range("2024-01-01", periods=50, freq="h")
    source = times.insert(20, times[19] + pd.Timedelta("20min"))
    assert list(read_times(source, duplicates="mean").table.index) == list(times)
    with pytest.raises(
        ValueError, match=r"row 20 falls on the step 2024-01-01 19:00.*--duplicates"
    ):
        read_times(source)


def test_newest_rows_determine_the_weekday():
    sundays = pd.date_range("2020-01-05", periods=100, freq="W")
    dataset = read_times((sundays[:60] - pd.Timedelta(days=1)).append(sundays[60:]))
    assert list(dataset.table.index) == list(sundays)


@pytest.mark.parametrize("keep_ratio", [0.15, 0.5])
@pytest.mark.parametrize("frequency", ["h", "D", "MS"])
def test_sparse_rows_keep_their_grid(frequency, keep_ratio):
    times = pd.date_range("1980-01-01", periods=600, freq=frequency)
    sparse_times = times[np.random.default_rng(1).random(600) < keep_ratio]
    assert list(read_times(sparse_times).table.index) == list(
        times[(times >= sparse_times[0]) & (times <= sparse_times[-1])]
    )


@pytest.mark.parametrize(
    ("numbers", "expected_next"),
    [(range(1980, 2020), 2020), ([5, 10, 20, 25], 30), (np.arange(40) / 10, 4.0)],
)
def test_step_numbers_are_continued(numbers, expected_next):
    assert read_times(numbers, time="t").future(1)[0] == expected_next


def test_irregular_times_are_rejected_unless_as_is(caplog):
    seconds = np.random.default_rng(0).exponential(600, 200).cumsum().round()
    times = pd.Timestamp("2024") + pd.to_timedelta(seconds, unit="s")
    with pytest.raises(ValueError, match=r"not evenly spaced.*--as-is"):
        read_times(times)
    assert list(read_times(times, as_is=True).frame([[1.0]]).iloc[0].items()) == [
        ("step", 200),
        ("y", 1),
    ]
    assert "numbered and not dated" in caplog.text


def test_as_is_still_dates_the_forecast():
    times = pd.date_range("2024-01-01", periods=30).delete(10)
    dataset = read_times(times, as_is=True)
    assert list(dataset.table.index) == list(times)
    assert dataset.future(1)[0] == pd.Timestamp("2024-01-31")


@pytest.mark.parametrize("frequency", ["min", "D", "MS"])
@pytest.mark.parametrize("outlier", ["2999-01-01", "1900-01-01"])
def test_outlier_date_error_names_its_row(frequency, outlier):
    times = list(pd.date_range("2024-01-01", periods=200, freq=frequency).astype(str))
    times[50] = outlier + times[50][10:]
    # pandas 2 parses no year past 2262.
    with pytest.raises(ValueError, match=f"{outlier}.* on row 50|row 50.*{outlier}.* not a date"):
        read_times(times)


@pytest.mark.parametrize("step", ["1ns", "500ns", "1500ns"])
def test_step_in_nanoseconds_is_rejected_with_the_minimum(step):
    times = pd.date_range("2024-01-01", periods=60, freq=step)
    for source in times, times - times[0], times.astype(str):
        with pytest.raises(ValueError, match="minimum step of 1 microsecond"):
            read_times(source)


def test_nanosecond_jitter_on_a_longer_step_is_dropped():
    times = pd.date_range("2024-01-01", periods=60, freq="ms")
    assert list(read_times(times + pd.to_timedelta(np.arange(60) % 7, "ns")).table.index) == list(
        times
    )


@pytest.mark.parametrize("layout", ["index", "column", "arrow", "file"])
def test_durations_are_sorted_and_continued(tmp_path, layout):
    durations = pd.timedelta_range(0, periods=62, freq="h")
    frame = pd.DataFrame({"y": np.arange(60.0) % 7}, durations[:60])
    source = frame.drop(durations[10:15])[::-1]
    source.to_csv(tmp_path / "durations.csv")
    column = source.reset_index(names="elapsed")
    arrow = column.convert_dtypes(dtype_backend="pyarrow")
    sources = {
        "index": source,
        "column": column,
        "arrow": arrow,
        "file": tmp_path / "durations.csv",
    }
    dataset = read_series(sources[layout])
    np.testing.assert_array_equal(dataset.table, source.reindex(frame.index))
    assert (dataset.step, list(dataset.future(2))) == ("1 hour", list(durations[60:]))


def test_duration_column_is_ignored_in_a_dated_table(caplog):
    days = pd.date_range("2024-01-01", periods=30)
    frame = pd.DataFrame({"wait": days - days[0], "date": days, "y": np.arange(30) % 7})
    assert list(read_series(frame).table.index) == list(days)
    assert "'wait' contains durations" in caplog.text
