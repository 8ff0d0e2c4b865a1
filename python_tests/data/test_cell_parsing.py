"""Numbers, dates and labels in other formats, and the advice when a cell is invalid."""

import numpy as np
import pandas as pd
import pytest

from lagkernels.data import ReadOptions, read_series

DAYS = pd.date_range("2022-01-25", periods=40)
VALUES = np.arange(40) % 7 + 100.5
FULLWIDTH = {code: code + 0xFEE0 for code in range(0x21, 0x7F)}


@pytest.fixture
def read_columns(tmp_path):
    def write_and_read(columns, separator=",", **options):
        pd.DataFrame(columns).to_csv(tmp_path / "table.csv", sep=separator, index=False)
        return read_series(tmp_path / "table.csv", ReadOptions(**options))

    return write_and_read


@pytest.mark.parametrize("separator", ",\t;")
def test_three_decimals_beside_integers_need_the_decimal_option(read_columns, separator):
    columns = {"date": DAYS[:4].strftime("%d.%m.%Y"), "y": ["1.250", "987", "2.100", "950"]}
    with pytest.raises(ValueError, match=r"line 2, column 'y': '1.250' is ambiguous.*--decimal"):
        read_columns(columns, separator)
    assert list(read_columns(columns, separator, decimal=",").table.y) == [1250, 987, 2100, 950]
    assert list(read_columns(columns, separator, decimal=".").table.y) == [1.25, 987, 2.1, 950]


@pytest.mark.parametrize(
    "cells", [["1.250", "2.100"], ["1.250", "7", "0.125"], ["1.250", "7", "2.1"]]
)
def test_three_decimals_that_cannot_be_thousands_are_read(read_columns, cells):
    assert list(read_columns({"y": cells}).table.y) == list(map(float, cells))


@pytest.mark.parametrize("separator", ",;")
@pytest.mark.parametrize(("decimal", "other_mark"), [",.", ".,"])
def test_column_that_contradicts_the_decimal_option_is_rejected(
    read_columns, separator, decimal, other_mark
):
    columns = {"date": DAYS[:3], "y": ["7", f"1{other_mark}5", f"2{other_mark}25"]}
    with pytest.raises(
        ValueError, match=f"line 3, column 'y': .* does not match --decimal {decimal}"
    ):
        read_columns(columns, separator, decimal=decimal)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["10.10K", "9.57K", "1.2M", "950", "2.5B", "3k"], [10_100, 9570, 1.2e6, 950, 2.5e9, 3000]),
        (["$1.5M", "($0.25K)", "-$2K"], [1.5e6, -250, -2000]),
        (["1,5K", "2,25M", "7"], [1500, 2.25e6, 7]),
        (["1.5万", "2.25亿", "7"], [15_000, 2.25e8, 7]),
        (["９００．００", "938.25", "－１２", "１，２００．５"], [900, 938.25, -12, 1200.5]),
        (["１２０", "80", "126.25"], [120, 80, 126.25]),
        (["5.5", ":", "...", "7"], [5.5, np.nan, np.nan, 7]),
    ],
)
def test_number_formats_are_parsed(read_columns, cells, expected):
    table = read_columns({"date": DAYS[: len(cells)], "y": cells}).table
    np.testing.assert_array_equal(table.y, expected)


@pytest.mark.parametrize(
    ("frequency", "template"),
    [
        ("D", "{0.year}年{0.month}月{0.day}日"),
        ("D", "{0:%Y}年{0:%m}月{0:%d}日（月）"),
        ("D", "{0.year}년 {0.month}월 {0.day}일"),
        ("MS", "{0.year}年{0.month}月"),
        ("YS", "{0.year}年"),
        ("5h", "{0.year}年{0.month}月{0.day}日 {0:%H:%M}"),
        ("50min", "{0.year}年{0.month}月{0.day}日{0.hour}時{0.minute}分"),
        ("5h", "{0.year}年{0.month}月{0.day}日 {0:%p}{0:%I}:00:00"),
        ("D", "{0:%Y/%m/%d}"),
    ],
)
@pytest.mark.parametrize("translation", [{}, FULLWIDTH], ids=["ascii", "fullwidth"])
def test_cjk_dates_are_parsed(read_columns, frequency, template, translation):
    times = pd.date_range("2022-01-01", periods=40, freq=frequency)
    cells = [template.format(time).replace("AM", "上午").replace("PM", "下午") for time in times]
    table = read_columns(
        {"日期": [cell.translate(translation) for cell in cells], "销量": VALUES}
    ).table
    assert (list(table), list(table.index)) == (["销量"], list(times))


def test_date_format_applies_to_cjk_dates_as_written(read_columns):
    columns = {"日期": DAYS.strftime("%Y年%m月%d日"), "y": VALUES}
    assert list(read_columns(columns, date_format="%Y年%m月%d日").table.index) == list(DAYS)


@pytest.mark.parametrize(
    "label", ["PM2.5", "ESTAT:UNE_RT_M(1.0)", "ISO 9001", "2015=100", "15-24 years"]
)
def test_label_with_digits_is_classified_as_text(read_columns, caplog, label):
    assert read_columns({"date": DAYS, "y": VALUES, "parameter": label}).names == ["y"]
    assert "'parameter' contains text" in caplog.text
    columns = {"date": DAYS.append(DAYS), "y": np.tile(VALUES, 2)}
    columns["parameter"] = np.repeat([label, f"{label}0"], 40)
    assert read_columns(columns).names == [label, f"{label}0"]


@pytest.mark.parametrize(
    ("frequency", "template", "expected"),
    [("MS", "%Y-%m", pd.Timestamp("2003-05-01")), ("YS", "%Y", 2040)],
)
@pytest.mark.parametrize("name", ["TIME_PERIOD", "year"])
def test_export_timestamp_is_not_the_time(read_columns, frequency, template, expected, name):
    periods = pd.date_range("2000", periods=40, freq=frequency).strftime(template)
    columns = {"LAST UPDATE": "06/06/25 23:00:00", "geo": np.repeat(["AA", "BB"], 40)}
    columns |= {"unit": "Index", name: np.tile(periods, 2), "OBS_VALUE": np.tile(VALUES, 2)}
    dataset = read_columns(columns | {"OBS_FLAG": ["p"] + [""] * 79})
    assert (dataset.names, dataset.future(1)[0]) == (["AA", "BB"], expected)


def test_constant_date_with_times_of_day_is_the_time(read_columns):
    times = pd.date_range("2022-01-25", periods=24, freq="h")
    for columns in {"time": times.time}, {"hour": times.hour}:
        dataset = read_columns({"date": "2022-01-25", **columns, "y": VALUES[:24]})
        assert list(dataset.table.index) == list(times)


@pytest.mark.parametrize(
    ("cells", "options"),
    [
        ([f"{value} kg" for value in VALUES], {}),
        ([f"EUR {value}" for value in np.arange(40) + 0.5], {}),
        ([*VALUES[:39], "<0.5"], {}),
        ([*VALUES[:39], "512B"], {}),
        (["north", "south"] * 20, {"values": ["y"]}),
        ([*range(39), "soon"], {"time": "y"}),
    ],
    ids=["unit", "currency code", "bound", "bytes", "text", "time"],
)
def test_error_does_not_advise_missing_for_a_value(read_columns, cells, options):
    with pytest.raises(ValueError, match=r"line \d+, column 'y'") as error:
        read_columns({"date": DAYS, "y": cells, "z": VALUES}, **options)
    assert "--missing" not in str(error.value)
