"""Each variant of a CSV file gives the table of the clean file, or an error with the cause."""

import gzip
import os
import subprocess
import sys
import zipfile

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lagkernels.data import generated, read_table
from lagkernels.data.io import limits

CLEAN = (generated(40, 2) * [1, 3000]).round(2).set_axis(["load", "price"], axis=1)
CLEAN.index = pd.date_range("2021-03-01", periods=40)
TEXT = CLEAN.to_csv(index_label="date", lineterminator="\n")
LINES = TEXT.splitlines()


@pytest.fixture
def read_content(tmp_path):
    def write_and_read(content, name="table.csv", **options):
        if isinstance(content, pd.DataFrame):
            content = content.to_csv(index=False)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(tmp_path / name, **options)

    return write_and_read


def replace_line(number, *lines):
    return "\n".join([*LINES[: number - 1], *lines, *LINES[number:]])


def prepend_columns(**columns):
    return pd.DataFrame(columns | {name: CLEAN[name].to_numpy() for name in CLEAN})


def assert_clean(table):
    np.testing.assert_array_equal(table, CLEAN)


@settings(max_examples=60)
@given(
    separator=st.sampled_from(",;\t|"),
    decimal=st.sampled_from(".,"),
    date_format=st.sampled_from(
        [
            None,
            *("%Y-%m-%d", "%Y/%m/%d %H:%M", "%Y-%m-%dT%H:%M:%SZ", "%Y%m%d", "%d.%m.%Y"),
            *("%m/%d/%y", "%d/%m/%Y %I:%M %p", "%d-%b-%y", "%B %d, %Y", "%a %d %b %Y"),
        ]
    ),
    has_header=st.booleans(),
    title=st.sampled_from(["", "Plant 7\n", "\ufeffExport, March 2021\n\n", "# a\n# b; c\n"]),
    newest_first=st.booleans(),
    has_row_numbers=st.booleans(),
    newline=st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    convert_case=st.sampled_from([str, str.upper, str.lower]),
)
def test_dialect_variants_give_the_clean_table(
    read_content,
    separator,
    decimal,
    date_format,
    has_header,
    title,
    newest_first,
    has_row_numbers,
    newline,
    convert_case,
):
    frame = prepend_columns(**{"date": CLEAN.index.strftime(date_format)} if date_format else {})
    frame = frame[::-1] if newest_first and (date_format or has_row_numbers) else frame
    text = frame.to_csv(
        sep=separator,
        decimal=decimal,
        header=has_header,
        index=has_row_numbers,
        lineterminator=newline,
    )
    table = read_content(convert_case(title + text if has_header else text))
    assert_clean(table)
    assert not date_format or list(table.index.tz_localize(None)) == list(CLEAN.index)
    assert not has_header or list(table) == [convert_case("load"), convert_case("price")]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("anything", range(1, 41)),
        ("", np.arange(40) ** 2),
        ("Jahr", range(1980, 2020)),
        ("seconds", 1_600_000_000 + 3600 * np.arange(40)),
        ("serial", (45000 + np.arange(40) / 24).round(4)),
        ("hour", np.arange(40) % 24),
        ("store_id", [7] * 40),
        ("site", ["north"] * 40),
        ("notes", [""] * 40),
    ],
)
def test_non_series_column_is_ignored_with_a_warning(read_content, caplog, name, values):
    assert_clean(read_content(prepend_columns(**{name: values}), as_is=True))
    assert repr(name or "column 1") in caplog.text


def test_constant_monotonic_and_same_named_series_are_kept(read_content):
    frame = prepend_columns(
        zero=0, total=CLEAN.price.abs().cumsum().round().to_numpy(), T=CLEAN.load.values
    )
    frame.columns = ["zero", "total", "T", "twin", "twin"]
    np.testing.assert_array_equal(read_content(frame), frame)


@pytest.mark.parametrize("header", ["load\n", ""])
def test_single_column_is_read_with_or_without_header(read_content, header):
    table = read_content(header + CLEAN.load.to_csv(index=False, header=False))
    np.testing.assert_array_equal(table, CLEAN[["load"]])


@pytest.mark.parametrize("index", [True, False])
def test_column_numbers_are_read_as_the_header(read_content, index):
    assert_clean(read_content(CLEAN.set_axis([0, 1], axis=1).to_csv(index=index)))


def test_numbers_are_column_names_if_the_first_header_cell_is_empty(read_content):
    assert list(read_content(CLEAN.set_axis([101, 205], axis=1).to_csv())) == ["101", "205"]


def test_counts_that_look_like_days_or_months_are_series(read_content):
    counts = np.arange(40) * 7 % 11
    assert list(read_content(prepend_columns(date=CLEAN.index, day=counts * 9))) == [
        "day",
        "load",
        "price",
    ]
    assert list(read_content(prepend_columns(visits=200_001 + counts))) == [
        "visits",
        "load",
        "price",
    ]


def test_first_data_row_that_resembles_column_numbers_is_kept(read_content):
    assert read_content("a,b\n0,1\n5,3\n2,8\n").to_dict("list") == {"a": [0, 5, 2], "b": [1, 3, 8]}


@pytest.mark.parametrize("marks", [",.", ".,", " ,", "'."])
def test_grouped_thousands_are_parsed(read_content, marks):
    formatted = CLEAN.map(lambda value: f"{value:,}".translate(str.maketrans(",.", marks)))
    assert_clean(read_content(formatted.to_csv(sep=";")))


@pytest.mark.parametrize(("separator", "group", "decimal"), [",,.", ";.,"])
def test_decimal_option_resolves_grouped_integers(read_content, separator, group, decimal):
    sales = pd.DataFrame({"date": CLEAN.index[:2], "sales": [f"10{group}674", f"1{group}250"]})
    text = sales.to_csv(sep=separator, index=False)
    with pytest.raises(ValueError, match=r"line 2.*ambiguous.*--decimal"):
        read_content(text)
    assert list(read_content(text, decimal=decimal).sales) == [10674, 1250]
    assert list(read_content(text, decimal=group).sales) == [10.674, 1.25]
    with pytest.raises(ValueError, match="--decimal is 'comma'"):
        read_content(text, decimal="comma")


@pytest.mark.parametrize("is_transposed", [False, True])
def test_pivot_of_months_by_years_is_rejected(read_content, is_transposed):
    months = pd.date_range("2021-01", periods=12, freq="MS").strftime("%B")
    pivot = pd.DataFrame(CLEAN.load.to_numpy()[:36].reshape(12, 3), months, [2021, 2022, 2023])
    with pytest.raises(ValueError, match="dates are in the header"):
        read_content(
            pivot.T.to_csv(index_label="Year")
            if is_transposed
            else pivot.to_csv(index_label="Month")
        )


def test_without_dates_only_a_row_with_separators_is_a_missing_step(read_content):
    table = read_content("a,b\n5,2\n\n3,7\n  \n,\n4,1\n8,1\n")
    np.testing.assert_array_equal(table.a, [5, 3, np.nan, 4, 8])


def test_named_pipe_is_rejected(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match=r"is a stream.*save it to a file"):
        read_table(tmp_path / "pipe")


def test_row_of_dashes_is_skipped(read_content):
    assert_clean(read_content(replace_line(1, LINES[0], ",-,-")))


def test_spreadsheet_day_numbers_are_parsed_as_months(read_content):
    months = pd.date_range("2021-01-01", periods=40, freq="MS")
    table = read_content(prepend_columns(Month=(months - pd.Timestamp("1899-12-30")).days))
    assert list(table.index) == list(months)


def test_read_table_does_not_import_torch():
    code = "import sys, lagkernels.data as d; d.read_table([1]); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_ambiguous_column_uses_the_decimal_mark_of_other_columns(read_content):
    rows = [("1.250", "0,5"), ("987", "1,25"), ("2.100", "7")]
    assert list(read_content("a;b\n" + "\n".join(map(";".join, rows))).a) == [1250, 987, 2100]


@pytest.mark.parametrize(
    ("frequency", "template"),
    [
        *(
            ("MS", date_format)
            for date_format in ("%d/%m/%Y", "%m/%d/%Y", "%Y-%m", "%b-%y", "%Y%m", "%m.%Y")
        ),
        ("ME", "%Y-%m-%d"),
        ("B", "%Y-%m-%d"),
    ],
)
def test_month_and_weekday_formats_are_parsed(read_content, frequency, template):
    dates = pd.date_range("2021-01-01", periods=40, freq=frequency)
    assert list(read_content(prepend_columns(when=dates.strftime(template))).index) == list(dates)


def test_time_is_assembled_from_several_columns(read_content):
    times = pd.date_range("2021-03-13", periods=40, freq="h")
    for columns in (
        {"Date": times.strftime("%d/%m/%Y"), "Time": times.strftime("%H.%M.%S")},
        {"Date": times.date, "Hour": times.hour},
        {"year": times.year, "month": times.month, "day": times.day, "hour": times.hour},
    ):
        table = read_content(prepend_columns(**columns)[::-1])
        assert_clean(table)
        assert list(table.index) == list(times)


def test_hourly_offsets_across_dst_change_give_utc_times(read_content):
    times = pd.date_range("2021-03-27", periods=40, freq="h", tz="UTC")
    assert list(read_content(prepend_columns(t=times.tz_convert("Europe/Berlin"))).index) == list(
        times
    )


def test_daily_offsets_across_dst_change_keep_every_row(read_content):
    assert_clean(read_content(prepend_columns(t=CLEAN.index.tz_localize("Europe/Berlin"))))


def test_spaces_are_detected_as_separator(read_content):
    assert_clean(read_content(TEXT.replace(",", "  ")))


def test_gzip_file_is_read_unless_truncated(read_content):
    compressed = gzip.compress(TEXT.encode())
    assert_clean(read_content(compressed, "table.CSV.GZ"))
    with pytest.raises(ValueError, match=r"not a valid \.gz file"):
        read_content(compressed[:-20], "table.csv.gz")


def test_as_is_keeps_file_order_gaps_and_repeats(read_content):
    rows = [5, 4, 4, *range(10, 40)]
    np.testing.assert_array_equal(
        read_content(CLEAN.iloc[rows].to_csv(), as_is=True), CLEAN.iloc[rows]
    )


INVALID_CONTENT_BY_MESSAGE = {
    "line 2, column 'price': 'oops' is not a plain": replace_line(2, "2021-03-01,1,oops"),
    "line 9, column 'load': 'inf' is not .*--missing": replace_line(9, "2021-03-08,inf,1"),
    "line 9, column 'load': '1,5' has a different decimal": replace_line(9, '2021-03-08,"1,5",1'),
    "line 9, column 'date': '2021-02-30' is not a date": replace_line(9, "2021-02-30,1,1"),
    "line 9, column 'date': 'soon' is not a date": replace_line(9, "soon,,1"),
    "line 9, column 'date': '' is not a date": replace_line(9, ",1,1"),
    "'Am 01 Lenz 2021' is not a date.*--date-format": prepend_columns(
        Tag=CLEAN.index.strftime("Am %d Lenz %Y")
    ),
    "line 9, column 'date': '2021-03-08 25:00' is not a date": replace_line(
        9, "2021-03-08 25:00,1,1"
    ),
    "line 9, column 'date': .* has no offset": prepend_columns(
        date=[f"{d} 00:00{'+01:00' * (i != 7)}" for i, d in enumerate(CLEAN.index.date)]
    ),
    "line 9, column 'load': 'x' is not a plain number.*--missing": replace_line(
        9, "2021-03-08,x,1"
    ),
    "'\\$1' is not a plain number": prepend_columns(cost=["$1", "€2"] * 20),
    "dates are in the header": CLEAN.T.to_csv(),
    "header on line 1 has 3 cells, but line 9 has 4": replace_line(9, "2021-03-08,1,5,1"),
    "header on line 1 has 1 cells.*decimal commas": "load\n1,5\n2,25\n7,5\n",
    "'12 kg' is not a plain number": prepend_columns(weight=["12 kg"] * 40),
    "'1,250' is ambiguous": "a\tb\n1,250\t3\n987\t1\n2,100\t8\n",
    "'1.250' is ambiguous": "a;b\n1.250;3\n987;1\n2.100;8\n",
    "'01/02/2021' is ambiguous.*-format": "date,y\n01/02/2021,4\n02/11/2021,1\n03/04/2021,8\n",
    "no column of numbers that could be a series": pd.DataFrame({"date": CLEAN.index}),
    "line 3, column 'y'.*not a plain number": "date,y\n2021-01,1\n2021-02,2¹\n2021-03,3\n",
    "no rows of numbers": LINES[0],
    "is empty": "\n",
    "not UTF-8": TEXT.encode("utf-16"),
}


@pytest.mark.parametrize("message", INVALID_CONTENT_BY_MESSAGE)
def test_invalid_file_error_names_the_cause(read_content, message):
    with pytest.raises(ValueError, match=f"table.csv: .*{message}"):
        read_content(INVALID_CONTENT_BY_MESSAGE[message])


def test_trend_and_large_counts_are_series_in_a_dated_table(tmp_path):
    path = tmp_path / "counts.csv"
    rows = [f"{190_001 + day % 5},2024-01-{day:02},{2.5 * day}" for day in range(1, 29)]
    path.write_text("\n".join(["visits,date,trend", *rows]))
    assert list(read_table(path).columns) == ["visits", "trend"]


@pytest.mark.parametrize(
    ("content", "expected_warning"),
    [
        (TEXT + "Total,3.5,1\n", "line 42 ('Total') is a total"),
        (TEXT + "\nSource: the meter, 2021; all rights reserved, thanks, bye\n", "line 43"),
        (CLEAN.to_csv(index=False) + "Sum,8\n", "line 42 ('Sum') is a total"),
        (replace_line(1, LINES[0], ",MW,EUR"), "line 2 has no numbers"),
        (replace_line(1, LINES[0], "YYYY-MM-DD,MW,EUR"), "line 2 has no numbers"),
        (
            replace_line(1, "Price,load,price", "Ticker,AAPL,AAPL", "Date,,"),
            "line 3 has no numbers",
        ),
        (replace_line(9, LINES[0], LINES[8]), "line 9 repeats the header"),
    ],
    ids=["total", "source", "sum", "units", "all units", "tickers", "joined"],
)
def test_units_totals_and_notes_are_skipped(read_content, caplog, content, expected_warning):
    table = read_content(content)
    assert_clean(table)
    assert list(table) == ["load", "price"]
    assert expected_warning in caplog.text


@pytest.mark.parametrize("template", ["${:,}", "{} €", "{}%", "{:+}", "{:.7e}"])
def test_currency_percent_and_exponent_formats_are_parsed(read_content, template):
    assert_clean(read_content(CLEAN.map(template.format).to_csv()))


@pytest.mark.parametrize("negative", ["({:,})", "{}-", "−{}"])
def test_accounting_negatives_are_parsed(read_content, negative):
    assert_clean(read_content(CLEAN.map(lambda v: negative.format(-v) if v < 0 else v).to_csv()))


@pytest.mark.parametrize("decimal", ".,")
@pytest.mark.parametrize("row", [0, 190, 299])  # Also after the lines that determine the dialect.
@pytest.mark.parametrize("missing_token", ["", "NaN", "n/a", "#DIV/0!", "-", "x", "-200", "-200.0"])
def test_missing_tokens_and_markers_become_nan(read_content, caplog, decimal, row, missing_token):
    clean = generated(300, 2).round(2)
    formatted = clean.astype(object).map(str)
    formatted.iloc[row, 0], clean.iloc[row, 0] = missing_token, np.nan
    table = read_content(formatted.to_csv(sep=";").replace(".", decimal), missing=["x", -200])
    np.testing.assert_array_equal(table, clean)
    assert ("1 missing value in 'generated 1'" if row else "starting later") in caplog.text


@pytest.mark.parametrize(("header", "empty"), [("y", ""), ("y", '""'), ("y,z", ",")])
def test_empty_row_is_a_missing_step_without_dates(read_content, header, empty):
    rows = [",".join([cell] * len(header.split(","))) for cell in ("5", "3", "8")]
    table = read_content("\n".join([header, *rows[:2], empty, rows[2], empty, ""]))
    np.testing.assert_array_equal(table.y, [5, 3, np.nan, 8])


@pytest.mark.parametrize("chunk_row_count", [7, 229])
def test_chunk_size_does_not_change_the_table(read_content, monkeypatch, chunk_row_count):
    monkeypatch.setattr("lagkernels.data.io.csv_reader._CHUNK_CELL_COUNT", 3 * chunk_row_count - 1)
    clean = generated(230, 2).round(1)
    clean.iloc[210, 0] = clean.iloc[220, 1] = -1
    text = clean.to_csv(float_format="%g").replace(",-1,", ",−1,").replace(",-1\n", ",(1)\n")
    np.testing.assert_array_equal(read_content(text), clean)
    with pytest.raises(ValueError, match="line 227"):
        read_content(text.replace("\n2020-01-10 09:00:00,", "\n2020-01-10 09:00:00,4,"))


def test_extra_cell_after_the_head_lines_is_rejected(read_content):
    with pytest.raises(ValueError, match="line 302"):
        read_content(generated(300, 2).to_csv() + "2020-01-13 12:00:00,1,5,2\n")


@pytest.mark.parametrize(
    "template",
    [
        *("%Y-%m-%dT%H:%M:%S.%f", "%m/%d/%Y %I:%M:%S %p", "%d %b %Y, %I%p", "%d.%m.%Y %H:%M"),
        *(
            "%a %b %d %H:%M:%S %Y",
            "%Y%m%d%H%M",
            "%Y%m%d %H:%M",
            "%Y-%m-%d %H:%M CET",
            "%y-%m-%d %H:%M",
        ),
        *("%B %d, %Y at %I:%M\u202f%p", "%Y%m%d%H", "%Y%m%dT%H%M%S"),
    ],
)
def test_time_of_day_formats_are_parsed(read_content, template):
    times = pd.date_range("2021-03-27", periods=40, freq="5h")
    assert list(read_content(prepend_columns(when=times.strftime(template))).index) == list(times)


@pytest.mark.parametrize(
    ("frequency", "format_time"),
    [
        ("QS", lambda t: f"{t.year}Q{t.quarter}"),
        ("QS", lambda t: f"Q{t.quarter} {t.year}"),
        ("QS", lambda t: f"{t.year}-Q{t.quarter}"),
        ("W-MON", lambda t: f"{t:%G-W%V}"),
        ("MS", lambda t: f"{t:%B %Y}"),
        ("h", lambda t: round((t - pd.Timestamp("1899-12-30")) / pd.Timedelta(days=1), 6)),
        ("h", lambda t: int(t.timestamp())),
        ("h", lambda t: int(t.timestamp() * 1000)),
    ],
)
def test_periods_serial_numbers_and_unix_times_are_parsed(read_content, frequency, format_time):
    times = pd.date_range("2020-10-01", periods=40, freq=frequency)
    assert list(
        read_content(prepend_columns(date=list(map(format_time, times)))).index.tz_localize(None)
    ) == list(times)


def test_quarter_month_and_week_columns_are_combined_with_the_year(read_content):
    quarters = pd.date_range("2011-04-01", periods=40, freq="QS")
    assert list(
        read_content(prepend_columns(Year=quarters.year, Quarter=quarters.quarter)).index
    ) == list(quarters)
    named_months = prepend_columns(Year=quarters.year, Month=quarters.month_name())
    assert list(read_content(named_months).index) == list(quarters)
    weeks = pd.date_range("2020-10-05", periods=40, freq="W-MON")
    iso_calendar = weeks.isocalendar()
    assert list(
        read_content(
            prepend_columns(year=iso_calendar.year.array, week=iso_calendar.week.array)
        ).index
    ) == list(weeks)


@pytest.mark.parametrize("time_of_day", ["", " 10:30"])
def test_date_format_resolves_day_and_month_order(read_content, time_of_day):
    text = "date,y\n" + "".join(f"01/{n:02}/2021{time_of_day},{n % 5}\n" for n in range(1, 13))
    with pytest.raises(ValueError, match=r"line 3.*ambiguous.*--date-format"):
        read_content(text, as_is=True)
    for suffix in {"", time_of_day and " %H:%M"}:
        assert read_content(text, date_format="%d/%m/%Y" + suffix).index[-1] == pd.Timestamp(
            "2021-12-01" + time_of_day
        )
        assert read_content(text, date_format="%m/%d/%Y" + suffix).index[-1] == pd.Timestamp(
            "2021-01-12" + time_of_day
        )
    with pytest.raises(ValueError, match=r"line 2.*does not match --date-format"):
        read_content(text, date_format="%Y-%m-%d")
    with pytest.raises(ValueError, match="--date-format %Q is not valid"):
        read_content(text, date_format="%Q")


def test_custom_date_format_is_applied(read_content):
    for date_format in ("day %j of %Y", "%d%m%Y", "%Y_%m_%d %H:%M:%S%z"):
        frame = prepend_columns(when=CLEAN.index.tz_localize("UTC").strftime(date_format))
        assert list(read_content(frame, date_format=date_format).index.tz_localize(None)) == list(
            CLEAN.index
        )


def test_time_and_value_options_select_columns(read_content, caplog):
    frame = prepend_columns(ordered=CLEAN.index[::-1], shipped=CLEAN.index, hour=3, note="12 kg")
    table = read_content(frame, time="Shipped", values=["price", "hour"])
    assert list(table) == ["price", "hour"]
    assert list(table.index) == list(CLEAN.index)
    assert not caplog.text
    with pytest.raises(
        ValueError, match="--value 'cost' is not a column; the columns are 'ordered', "
    ):
        read_content(frame, values=["cost"])
    with pytest.raises(ValueError, match="'load' is given for two"):
        read_content(frame, time="load", values=["load"])


def test_zip_and_parquet_files_are_read_unless_truncated(tmp_path):
    with zipfile.ZipFile(tmp_path / "table.zip", "w") as archive:
        archive.writestr("directory/table.csv", TEXT)
    CLEAN.to_parquet(tmp_path / "table.parquet")
    for name in ("table.zip", "table.parquet"):
        assert_clean(table := read_table(tmp_path / name))
        assert list(table.index) == list(CLEAN.index)
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-30])
        with pytest.raises(ValueError, match=f"cannot read .*{name}"):
            read_table(tmp_path / name)


@pytest.mark.parametrize(
    ("limit_names", "size"),
    [
        (["MAX_CELLS", "MAX_TEXT_CELLS"], 100),
        (["MAX_FILE_BYTES", "MAX_PARQUET_BYTES"], 100),
        (["MAX_SERIES"], 1),
        (["MAX_COLUMNS"], 1),
    ],
)
def test_file_above_a_limit_is_rejected(read_content, monkeypatch, limit_names, size):
    for limit_name in limit_names:
        monkeypatch.setattr(limits, limit_name, size)
    for content, name in ((TEXT, "table.csv"), (CLEAN.to_parquet(), "table.parquet")):
        with pytest.raises(ValueError, match=f"above the limit of {size}"):
            read_content(content, name)
