"""The reader of workbooks. A sheet is converted to text, so that the rules for CSV apply."""

import csv
import datetime
import io
import re
import zipfile
import zlib
from itertools import islice
from pathlib import Path
from typing import TextIO

import pandas as pd
import python_calamine as calamine

from lagkernels.data.io import limits
from lagkernels.data.io.cell_patterns import is_value
from lagkernels.data.io.csv_reader import parse_text
from lagkernels.data.io.excel_limits import validate_workbook_size
from lagkernels.data.io.options import ReadOptions
from lagkernels.data.io.raw_table import RawTable
from lagkernels.utils.formatting import format_names

_HEAD_ROW_COUNT = 200
_MIN_TABLE_ROW_COUNT = 5
_THREE_DECIMALS = re.compile(r"-?\d{1,3}\.\d{3}")


def read_workbook(path: Path, options: ReadOptions) -> RawTable:
    """Return the cells of the sheet `options.sheet`, indexed by their row numbers in the sheet.

    Raises:
        ValueError: If the workbook is damaged or above a size limit, if the sheet is unknown,
            ambiguous or empty, or if `parse_text` rejects it.
    """
    with _convert_sheet(path, options.sheet, options.decimal or ".") as file:
        return parse_text(file, options, "\t")


def _convert_sheet(path: Path, sheet_name: str | None, decimal_mark: str) -> TextIO:
    """Return tab-separated text whose line N is row N of the sheet."""
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                validate_workbook_size(archive)
        with calamine.CalamineWorkbook.from_path(path) as workbook:
            sheet = _select_sheet(workbook, sheet_name)
    except (calamine.CalamineError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"it is not a readable {path.suffix} workbook ({error})") from error
    if not sheet.height:
        raise ValueError(f"sheet {sheet.name!r} is empty")
    limits.validate_cell_count(sheet.height, sheet.width, limit=limits.MAX_WORKBOOK_CELLS)
    file = io.TextIOWrapper(io.BytesIO(), "utf-8")
    writer = csv.writer(file, delimiter="\t", lineterminator="\n")
    writer.writerows(
        [_format_cell(cell, decimal_mark) for cell in row] for row in sheet.iter_rows()
    )
    return file


def _select_sheet(
    workbook: calamine.CalamineWorkbook, sheet_name: str | None
) -> calamine.CalamineSheet:
    """Return the sheet `sheet_name`, or the only visible one that has a table."""

    def load_sheet(name: str) -> calamine.CalamineSheet:
        return workbook.get_sheet_by_name(name, load_merged_cells=False)

    worksheets = [s for s in workbook.sheets_metadata if s.typ == calamine.SheetTypeEnum.WorkSheet]
    if sheet_name is not None:
        for sheet in worksheets:
            if sheet.name.strip().casefold() == sheet_name.strip().casefold():
                return load_sheet(sheet.name)
        names = format_names((sheet.name for sheet in worksheets), 20)
        raise ValueError(f"--sheet {sheet_name!r} is not a sheet; the sheets are {names}")
    sheets = [
        load_sheet(s.name) for s in worksheets if s.visible == calamine.SheetVisibleEnum.Visible
    ]
    candidates = list(filter(_has_table, sheets)) or [sheet for sheet in sheets if sheet.height]
    if len(candidates) > 1:
        names = format_names((sheet.name for sheet in candidates), 20)
        raise ValueError(f"it has data in the sheets {names}; name one with --sheet")
    if not candidates:
        raise ValueError("it is empty")
    return candidates[0]


def _has_table(sheet: calamine.CalamineSheet) -> bool:
    """Return False for a sheet of notes, which has few rows with a number or a date."""
    rows = islice(sheet.iter_rows(), _HEAD_ROW_COUNT) if sheet.height else ()
    return sum(any(is_value(str(cell)) for cell in row) for row in rows) >= _MIN_TABLE_ROW_COUNT


def _format_cell(cell: object, decimal_mark: str) -> str:
    if isinstance(cell, float):
        text = repr(cell).removesuffix(".0")
        # A fourth decimal shows that the point of 1.125 does not group thousands.
        return (f"{text}0" if _THREE_DECIMALS.fullmatch(text) else text).replace(".", decimal_mark)
    if isinstance(cell, datetime.timedelta):
        return str(pd.Timedelta(cell))
    return str(cell).replace("\r", "").replace("\n", " ")
