"""A forecast has the layout of its input: a wide or long frame, a series or an array."""

import dataclasses
import io
import json

import numpy as np
import pandas as pd
import pytest
import torch

from lagkernels.data import ReadOptions, generated, read_series, to_csv

DAYS = pd.date_range("2024-01-01", periods=30, unit="us")
WIDE = generated(30, 2).round(3).set_axis(["a", "b"], axis=1).set_axis(DAYS)
LONG = WIDE.reset_index(names="ds").melt("ds", var_name="unique_id", value_name="y")
FORECAST = np.array([[1.0, 10], [2, 20]])
BANDS = {80: (FORECAST - 1, FORECAST + 1), 97.5: (FORECAST - 2, FORECAST + 2)}


def build_long_frame(**times_by_id):
    columns_by_id = [
        {"unique_id": label, "ds": times, "y": np.arange(len(times)) % 7}
        for label, times in times_by_id.items()
    ]
    return pd.concat(map(pd.DataFrame, columns_by_id))


def test_read_options_round_trip_through_json():
    options = ReadOptions(
        time="ds", id="shop", values=["y"], date_format="%Y", missing=[-200, "x"], as_is=True
    )
    assert ReadOptions(**json.loads(json.dumps(dataclasses.asdict(options)))) == options
    assert ReadOptions(values="sales", missing=-200) == ReadOptions(
        values=["sales"], missing=["-200"]
    )


def test_wide_input_gives_wide_forecast():
    dataset = read_series(WIDE.assign(note="ok", When=DAYS).reset_index(drop=True))
    assert (dataset.names, dataset.ends, dataset.step) == (["a", "b"], [30, 30], "1 day")
    assert to_csv(dataset.frame(FORECAST, BANDS)).splitlines() == [
        "When,a,a-lo-80,a-hi-80,a-lo-97.5,a-hi-97.5,b,b-lo-80,b-hi-80,b-lo-97.5,b-hi-97.5",
        "2024-01-31,1,0,2,-1,3,10,9,11,8,12",
        "2024-02-01,2,1,3,0,4,20,19,21,18,22",
    ]
    with pytest.raises(ValueError, match=r"shape \[2, 1\]; expected \[2, 2\]"):
        dataset.frame(FORECAST[:, :1])


def test_wide_series_that_stops_early_is_forecast_from_the_last_row(caplog):
    dataset = read_series(WIDE.assign(a=WIDE.a[:-4], empty=np.nan))
    assert (dataset.names, dataset.ends) == (["a", "b"], [30, 30])
    assert list(dataset.frame(FORECAST)) == ["a", "b"]
    assert "stopping up to 4 steps early" in caplog.text
    assert "'empty' is empty" in caplog.text


@pytest.mark.parametrize(
    "index",
    [
        pd.date_range("2024-03-01", periods=32, unit="us"),
        pd.date_range("2024-03-01", periods=32, tz="Europe/Berlin", name="day", unit="us"),
        pd.period_range("2020Q1", periods=32, freq="Q"),
        pd.Index(range(1990, 2022), name="year"),
    ],
)
def test_time_index_is_restored_in_the_forecast(index):
    frame = read_series(WIDE.set_axis(index[:30]).set_axis([7, "b"], axis=1)).frame(FORECAST)
    pd.testing.assert_frame_equal(
        frame,
        pd.DataFrame(FORECAST, index[30:], [7, "b"]),
        check_freq=False,
        check_index_type=False,
    )


@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: frame.convert_dtypes(),
        lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
        lambda frame: frame.astype(str),
        lambda frame: frame.astype(object),
        lambda frame: frame.assign(ds=frame.ds.dt.date),
        lambda frame: frame.assign(ds=frame.ds.dt.strftime("%Y%m%d").astype(int)),
        lambda frame: frame.astype({"unique_id": "category", "ds": "datetime64[ns]"}),
        lambda frame: frame.sample(frac=1, random_state=0),
        lambda frame: frame.set_index(["unique_id", "ds"]),
        lambda frame: frame.set_index("ds", drop=False),
    ],
)
def test_dtype_and_row_order_do_not_change_the_table(convert):
    source = convert(LONG)
    original = source.copy()
    pd.testing.assert_frame_equal(read_series(source).table, WIDE, check_freq=False)
    pd.testing.assert_frame_equal(source, original)


@pytest.mark.parametrize("convert", [np.array, torch.tensor, list, pd.DataFrame])
def test_undated_input_keeps_every_column(convert):
    values = np.stack([np.arange(30.0), WIDE.b], axis=1)
    dataset = read_series(convert(values))
    np.testing.assert_array_equal(dataset.table, values)
    assert dataset.frame(FORECAST).to_dict("list") == {"step": [30, 31], 0: [1, 2], 1: [10, 20]}


def test_step_numbers_continue_an_index_of_numbers():
    assert list(read_series(WIDE.set_axis(range(1990, 2020))).future(2)) == [2020, 2021]


def test_pandas_series_keeps_its_name_and_float32_marker():
    assert read_series(WIDE.a).frame([[5.0]]).a.to_dict() == {pd.Timestamp("2024-01-31"): 5}
    values = np.array([1, -999.9, 3], np.float32)
    table = read_series(pd.Series(values), ReadOptions(missing=-999.9)).table
    np.testing.assert_array_equal(table, [[1], [np.nan], [3]])


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (np.ones((2, 3, 4)), r"shape \[2, 3, 4\]"),
        (np.ones(0), "is empty"),
        (np.full(5, np.nan), "no column of numbers"),
        (np.array([1, np.inf]), "row 1, column '0': 'inf' is not finite"),
        (WIDE[:1], "two different times"),
        (LONG.assign(ds=LONG.ds.mask(LONG.index == 3)), "row 3, column 'ds': 'NaT' is not a date"),
        (LONG.assign(unique_id=LONG.unique_id[1:]), "row 0, column 'unique_id'.*is empty"),
        (LONG.drop(columns="unique_id"), "row 30 repeats the time 2024-01-01 .*--id"),
        (
            build_long_frame(a=DAYS, b=pd.date_range("2023", periods=10, freq="W")),
            "'b' has a different frequency",
        ),
    ],
)
def test_invalid_source_error_names_the_cause(source, cause):
    with pytest.raises(ValueError, match=f"cannot read the data: .*{cause}"):
        read_series(source)


def test_long_input_gives_long_forecast():
    dataset = read_series(LONG[:-1])
    assert (dataset.names, dataset.ends) == (["a", "b"], [30, 29])
    assert to_csv(dataset.frame(FORECAST, {80: BANDS[80]})).splitlines() == [
        "ds,unique_id,y,y-lo-80,y-hi-80",
        "2024-01-31,a,1,0,2",
        "2024-02-01,a,2,1,3",
        "2024-01-30,b,10,9,11",
        "2024-01-31,b,20,19,21",
    ]


@pytest.mark.parametrize(
    ("name", "ids", "options"),
    [
        ("item_id", [7, 12], ReadOptions()),
        ("Store", [7, 12], ReadOptions()),
        ("city", ["NA", "Oslo"], ReadOptions()),
        ("code", ["1_A", "2nd"], ReadOptions()),
        ("age", ["0-17", "18+"], ReadOptions()),
        ("unique_id", ["007", "08"], ReadOptions()),
        ("Filiale", [7, 12], ReadOptions(id="filiale")),
    ],
)
def test_id_column_is_detected_under_any_name(tmp_path, name, ids, options):
    frame = pd.DataFrame({name: np.repeat(ids, 30), "day": LONG.ds, "note": "ok", "sold": LONG.y})
    frame.to_csv(tmp_path / "long.csv", index=False)
    for source in (frame, tmp_path / "long.csv"):
        dataset = read_series(source, options)
        np.testing.assert_array_equal(dataset.table, WIDE)
        assert dataset.names == list(map(str, ids))
        assert list(dataset.frame(FORECAST)) == ["day", name, "sold"]
    assert list(read_series(frame, options).frame(FORECAST)[name]) == list(np.repeat(ids, 2))


@pytest.mark.parametrize("options", [ReadOptions(), ReadOptions(id="shop,item")])
def test_several_id_and_value_columns_give_one_series_per_combination(options):
    frame = pd.concat([LONG.assign(shop=1, z=LONG.y * 2), LONG.assign(shop=2)])
    frame = frame.rename(columns={"unique_id": "item"})[["shop", "item", "ds", "y", "z"]]
    dataset = read_series(frame.set_index(["shop", "item", "ds"]), options)
    assert dataset.names == ["1/a/y", "1/a/z", "1/b/y", "1/b/z", "2/a/y", "2/b/y"]
    np.testing.assert_array_equal(dataset.table["1/b/z"], WIDE.b * 2)
    result = dataset.frame([range(6)])
    assert result.index.names == ["shop", "item", "ds"]
    assert result.index[2] == (2, "a", pd.Timestamp("2024-01-31"))
    np.testing.assert_array_equal(result, [[0, 1], [2, 3], [4, np.nan], [5, np.nan]])
    assert to_csv(result).splitlines()[::3] == ["ds,shop,item,y,z", "2024-01-31,2,a,4,"]


@pytest.mark.parametrize(
    ("frequency", "starts"),
    [
        ("min", ["1990-01-01", "2024-01-01"]),
        ("h", ["2024-01-01 00:00", "2024-01-01 00:17"]),
        ("7D", ["2024-01-01", "2024-01-04"]),
        (pd.DateOffset(months=3), ["2000-01-01", "2003-02-15"]),
    ],
)
def test_series_with_different_dates_or_phases_are_aligned_at_their_ends(frequency, starts):
    a, b = (
        pd.date_range(s, periods=n, freq=frequency) for s, n in zip(starts, (32, 22), strict=True)
    )
    dataset = read_series(build_long_frame(a=a[:-2], b=b[:-2]))
    assert (dataset.table.shape, dataset.ends) == ((30, 2), [30, 30])
    np.testing.assert_array_equal(dataset.table.b[10:], np.arange(20) % 7)
    assert list(dataset.frame(FORECAST).ds) == [*a[-2:], *b[-2:]]
    assert list(dataset.past(1)[10:]) == list(b[:-2])


@pytest.mark.parametrize("start", ["1990-01-01", "2024-01-01 00:17", "2024-01-01 00:30"])
@pytest.mark.parametrize("name", ["sensor", "meter_id", "city"])
def test_ids_are_found_where_no_time_repeats(start, name):
    a, b = (pd.date_range(first, periods=30, freq="h") for first in ("2024-01-01", start))
    assert read_series(build_long_frame(a=a, b=b).rename(columns={"unique_id": name})).names == [
        "a",
        "b",
    ]


def test_labels_within_one_date_range_are_not_ids():
    days = pd.bdate_range("2024-01-01", periods=30)
    frame = WIDE.set_axis(days).assign(
        day_id=days.day_of_week,
        batch_id=np.arange(30) // 12,
        name=days.month_name(),
        tags=[[1]] * 30,
    )
    assert read_series(frame).names == ["a", "b"]


def test_long_layout_continues_step_numbers_or_row_counts():
    frame = build_long_frame(H2=range(1, 31), H10=range(1, 21))
    assert read_series(frame).names == ["H2", "H10"]
    assert list(read_series(frame).frame(FORECAST).ds) == [31, 32, 21, 22]
    frame = frame.rename(columns={"unique_id": "shop", "ds": "week"})
    assert list(read_series(frame).frame(FORECAST).week) == [31, 32, 21, 22]
    assert list(read_series(frame.drop(columns="week")).frame(FORECAST).step) == [30, 31, 20, 21]


def test_id_case_variants_are_merged_unless_they_share_a_time(caplog):
    assert (
        read_series(build_long_frame(NORTH=DAYS[:2], North=DAYS[2:])).frame([[1]]).unique_id[0]
        == "North"
    )
    assert "'North', 'NORTH' are read as one series" in caplog.text
    assert read_series(build_long_frame(a=DAYS, A=DAYS)).names == ["A", "a"]


def test_to_csv_keeps_zones_and_precision():
    times = pd.date_range("2024-03-31 01:00", periods=2, freq="h", tz="Europe/Berlin")
    values = {"high": [1e6 + 0.01, 123456789012.25], "low": [1e-8 / 3, float(np.float32(0.1))]}
    assert to_csv(pd.DataFrame(values, times)).splitlines() == [
        "date,high,low",
        "2024-03-31 01:00:00+01:00,1000000.01,3.333333e-09",
        "2024-03-31 03:00:00+02:00,123456789012.25,0.1",
    ]


def test_to_csv_escapes_formulas():
    frame = build_long_frame(**{"=1+1": DAYS, "-5": DAYS}).rename(columns={"y": "@SUM(1,2)"})
    text = to_csv(read_series(frame).frame(FORECAST[:1]))
    parsed = pd.read_csv(io.StringIO(text), dtype=str)
    assert list(parsed) == ["ds", "unique_id", "'@SUM(1,2)"]
    assert list(parsed.unique_id) == ["-5", "'=1+1"]
