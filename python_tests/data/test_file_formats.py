"""Separators, encodings, workbooks and Parquet give the table of a clean CSV file."""

import csv
import gzip
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from lagkernels import Forecaster
from lagkernels.data import ReadOptions, generated, read_series, read_table, to_csv
from lagkernels.data.io import limits
from lagkernels.utils import files

DAYS = pd.date_range("2024-01-01", periods=30, name="date")
WIDE = generated(30, 2).round(2).set_axis(["a", "b"], axis=1).set_axis(DAYS)
ROWS = [["date", "a", "b"], *WIDE.itertuples(name=None)]


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def build_long_frame(ids):
    columns = {"unique_id": np.repeat(ids, 30), "ds": DAYS.append(DAYS)}
    return pd.DataFrame(columns | {"y": WIDE.to_numpy().T.flatten()})


def assert_table(table, names=("a", "b")):
    assert (list(table), list(table.index)) == (list(names), list(DAYS))
    np.testing.assert_array_equal(table, WIDE)


def write_workbook(**sheets):
    workbook = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        sheet.sheet_state = "hidden" if name == "hidden" else "visible"
        for row in rows:
            sheet.append(row)
    workbook.save("book.xlsx")
    return "book.xlsx"


@settings(max_examples=60)
@given(
    separator=st.sampled_from(",;\t|"),
    inner_separator=st.sampled_from([",", ", ", ";", "|"]),
    part_count=st.integers(1, 5),
    decimal=st.sampled_from(".,"),
    title=st.sampled_from(["", "Sales, by store, all regions\n", "a|b|c\n\n"]),
)
def test_separators_inside_ids_do_not_split_cells(
    separator, inner_separator, part_count, decimal, title
):
    ids = [inner_separator.join(["CA"] * part_count + [suffix]) for suffix in "12"]
    with open("long.csv", "w") as file:
        file.write(
            title + build_long_frame(ids).to_csv(sep=separator, decimal=decimal, index=False)
        )
    assert_table(read_table("long.csv"), ids)


def test_single_quotes_are_removed_and_apostrophes_are_kept():
    frame = build_long_frame(["a", "b, c"])
    frame.to_csv("long.csv", index=False, quotechar="'", quoting=csv.QUOTE_NONNUMERIC)
    assert_table(read_table("long.csv"), ["a", "b, c"])
    build_long_frame(["'t Hoekje", "Wendy's"]).to_csv("long.csv", index=False)
    assert_table(read_table("long.csv"), ["'t Hoekje", "Wendy's"])


@pytest.mark.parametrize("line_number", [1, 2, 25_000])
def test_nul_byte_error_names_its_line(tmp_path, line_number):
    lines = ["a,b", *["1.25,2.125"] * 25_000]
    lines[line_number - 1] += "\0"
    (tmp_path / "nul.csv").write_text("\n".join(lines))
    with pytest.raises(ValueError, match=f"line {line_number} has a NUL byte; remove it"):
        read_table("nul.csv")


@pytest.mark.parametrize("name", ["table.csv", "table.csv.gz"])
@pytest.mark.parametrize(
    ("encoding", "header"),
    [("cp1252", "Temperatur °C"), ("utf-16", "sales"), ("UTF-16-LE", "sales"), ("gbk", "销量")],
)
def test_encoding_is_required_and_applied(name, encoding, header):
    WIDE.rename(columns={"a": header}).to_csv(name, encoding=encoding)
    with pytest.raises(ValueError, match=r"--encoding, such as cp1252.*utf-16"):
        read_table(name)
    assert_table(read_table(name, encoding=encoding), [header, "b"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-be"])
@pytest.mark.parametrize("has_header", [True, False])
def test_byte_order_mark_is_removed_with_explicit_encoding(tmp_path, encoding, has_header):
    (tmp_path / "table.csv").write_text("\ufeff" + WIDE.to_csv(header=has_header), encoding)
    dataset = read_series("table.csv", ReadOptions(encoding=encoding))
    np.testing.assert_array_equal(dataset.table, WIDE)
    assert dataset.frame([[1, 2]]).columns[0] == "date"


@pytest.mark.parametrize("encoding", ["ansii", "base64"])
def test_unknown_encoding_is_rejected(encoding):
    with pytest.raises(ValueError, match=f"--encoding is '{encoding}'"):
        ReadOptions(encoding=encoding)


@pytest.mark.parametrize(
    "rows",
    [
        ROWS,
        [["Sales report"], [], ["Exported", DAYS[0]], [], *ROWS],
        [*ROWS[:9], [], *ROWS[9:], [], ["Total", 1.5, 2], ["Source: our shop"]],
        [[], *([None, None, *row] for row in ROWS)],
        [ROWS[0], *([f"{day:%d.%m.%Y}", str(a), b] for day, a, b in ROWS[1:])],
    ],
    ids=["plain", "title", "empty rows and footer", "offset", "text cells"],
)
@pytest.mark.parametrize("decimal", [None, "."])
def test_workbook_is_read_like_csv(rows, decimal):
    assert_table(read_table(write_workbook(data=rows), decimal=decimal))


@pytest.mark.parametrize("decimal", [None, ","])
def test_workbook_numbers_are_never_ambiguous(decimal):
    path = write_workbook(data=[["y"], [1.125], [987], [2.375], ["#DIV/0!"], [950]])
    np.testing.assert_array_equal(
        read_table(path, decimal=decimal).y, [1.125, 987, 2.375, np.nan, 950]
    )


def test_workbook_times_keep_midnight_and_errors_name_the_row():
    hours = pd.date_range("2024-01-01", periods=30, freq="h")
    rows = [[], ["time", "wrapped\nname"], *map(list, zip(hours, WIDE.a, strict=True))]
    table = read_table(write_workbook(data=rows))
    assert (list(table), list(table.index)) == (["wrapped name"], list(hours))
    rows[8][1] = "oops"
    with pytest.raises(ValueError, match="line 9, column 'wrapped name': 'oops'"):
        read_table(write_workbook(data=rows))


def test_sheet_is_required_only_if_several_have_a_table():
    notes, other = [["Notes"], ["Exported", DAYS[0]]], [ROWS[0], *ROWS[11:]]
    assert_table(read_table(write_workbook(notes=notes, hidden=other, data=ROWS)))
    path = write_workbook(other=other, data=ROWS)
    with pytest.raises(ValueError, match="sheets 'other', 'data'; name one with --sheet"):
        read_table(path)
    assert_table(read_table(path, sheet="Data"))
    with pytest.raises(ValueError, match=r"--sheet 'x' is not a sheet; the sheets are .*'data'"):
        read_table(path, sheet="x")
    with pytest.raises(ValueError, match="sheet 'Sheet' is empty"):
        read_table(path, sheet="Sheet")


@pytest.mark.parametrize("name", ["book.xlsx", "book.xls", "book.ods"])
def test_damaged_workbook_is_rejected(name):
    WIDE.to_csv(name)
    with pytest.raises(ValueError, match=r"not a readable .* workbook"):
        read_table(name)


def test_sheet_and_encoding_flags_override_saved_options(run_cli):
    path = write_workbook(other=ROWS[:20], data=ROWS)
    arguments = "--horizon=2", "--model=laglayer", "--lookback=2", "--sheet=data"
    status, expected, _ = run_cli("forecast", path, *arguments, "--save=model")
    assert (status, expected.splitlines()[1][:10]) == (0, "2024-01-31")
    assert to_csv(Forecaster.load("model").predict(path)) == expected
    assert "2024-01-20" in run_cli("forecast", path, "--load=model", "--sheet=other")[1]
    WIDE.to_csv("table.csv", encoding="utf-16")
    assert run_cli("forecast", "table.csv", "--load=model", "--encoding=utf-16")[1] == expected
    assert "windows of 2 series" in run_cli("evaluate", path, *arguments)[1]


def test_parquet_binary_ids_are_named_in_hexadecimal():
    build_long_frame(np.array([b"\xfe\x02", b"\xff\x01"], object)).to_parquet("long.parquet")
    dataset = read_series("long.parquet")
    assert_table(dataset.table, ["fe02", "ff01"])
    assert to_csv(dataset.frame([[1, 2]])).splitlines()[1] == "2024-01-31,fe02,1"


@pytest.mark.parametrize("name", ["sales", "sales.parquet"])
def test_parquet_directory_is_one_table(tmp_path, name):
    (directory := tmp_path / name).mkdir()
    with pytest.raises(ValueError, match="directory with no Parquet files"):
        read_table(name)
    build_long_frame(["a", "b"]).to_parquet(name, partition_cols=["unique_id"])
    (directory / "_SUCCESS").touch()
    assert_table(read_table(name))
    with pytest.raises(ValueError, match="is an input; write outside it"):
        files.check_outputs([directory / "forecast.csv"], [directory])
    WIDE.to_parquet(directory / "unique_id=b" / "other.parquet")
    with pytest.raises(ValueError, match=r"other\.parquet has different columns"):
        read_table(name)


@pytest.mark.parametrize("name", ["a.csv.gz", "a.csv.bz2", "a.csv.xz", "a.zip"])
@pytest.mark.parametrize("buffered_bytes", [100, 1 << 20])
def test_byte_limit_applies_to_decompressed_text(tmp_path, monkeypatch, name, buffered_bytes):
    monkeypatch.setattr("lagkernels.data.io.text_files._MAX_BUFFERED_BYTES", buffered_bytes)
    WIDE.assign(note="x" * 1000).to_csv(name)
    assert_table(read_table(name))
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 20_000)
    monkeypatch.setattr(pd, "read_csv", None)
    assert (tmp_path / name).stat().st_size < 20_000
    with pytest.raises(ValueError, match=r"uncompressed size .* above the limit of 20,000"):
        read_table(name)


@pytest.mark.parametrize(
    ("cell", "options"),
    [
        ("x" * 1000, {}),
        ("x" * 1000, {"use_dictionary": False, "compression": "zstd"}),
        ("x" * 1000, {"use_dictionary": False, "column_encoding": {"n.b": "DELTA_BYTE_ARRAY"}}),
        (["x" * 1000], {}),
        ({"key": "x" * 1000}, {"row_group_size": 7}),
    ],
    ids=["dictionary", "plain", "delta", "list", "struct"],
)
def test_byte_limit_applies_to_decoded_parquet(tmp_path, monkeypatch, cell, options):
    table = pa.table({"date": DAYS, "a": WIDE.a, "b": WIDE.b, "n.b": [cell] * 30})
    parquet.write_table(
        table, "table.parquet", store_schema=False, write_statistics=False, **options
    )
    assert_table(read_table("table.parquet"))
    monkeypatch.setattr(limits, "MAX_PARQUET_BYTES", 29_000)
    assert (tmp_path / "table.parquet").stat().st_size < 29_000
    with pytest.raises(ValueError, match=r"uncompressed size .* above the limit of 29,000"):
        read_table("table.parquet")


def test_workbook_limits_are_checked_before_loading(monkeypatch):
    monkeypatch.setattr("python_calamine.CalamineWorkbook", None)
    workbook = openpyxl.Workbook()
    workbook.active["A1"] = workbook.active["CA1000000"] = 1
    workbook.save("stray.xlsx")
    with pytest.raises(ValueError, match="1,000,000 rows of 79 columns, above the limit"):
        read_table("stray.xlsx")
    with zipfile.ZipFile("strings.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", f"<sst><si><t>{'x' * 30_000}</t></si></sst>")
        archive.writestr("xl/worksheets/sheet1.xml", '<c t="s"><v>0</v></c>' * 20_000)
    with pytest.raises(ValueError, match=r"uncompressed size .* above the limit of 500,000,000"):
        read_table("strings.xlsx")
    monkeypatch.setattr(limits, "MAX_WORKBOOK_BYTES", 3000)
    with pytest.raises(ValueError, match=r"uncompressed size .* above the limit of 3,000"):
        read_table(write_workbook(data=ROWS))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("date,y\n" + "1" * 11_000_000, "line 2 is above the limit of 10,000,000 characters"),
        ("s," * 100_000 + "s\n" + "1.5," * 100_000 + "1.5", "100,001 series, above the limit"),
        ("s," * 999 + "s\n" + "1," * 999 + "1\n" + "\n" * 200_000, "limit of 200,000,000"),
    ],
    ids=["line", "columns", "cells"],
)
def test_text_limits_are_checked_before_parsing(tmp_path, monkeypatch, text, message):
    (tmp_path / "large.csv.gz").write_bytes(gzip.compress(text.encode(), 1))
    monkeypatch.setattr(pd, "read_csv", None)
    with pytest.raises(ValueError, match=message):
        read_table("large.csv.gz")


def test_time_column_does_not_count_as_a_series(monkeypatch):
    monkeypatch.setattr(limits, "MAX_COLUMNS", 2)
    WIDE.to_csv("table.csv")
    WIDE.to_parquet("table.parquet")
    for source in "table.csv", "table.parquet", WIDE.reset_index():
        assert_table(read_table(source))
