"""The reader of delimited text files."""

import csv
import logging
from itertools import islice, zip_longest
from pathlib import Path
from typing import IO, Any, TextIO

import numpy as np
import pandas as pd

from lagkernels.data.io import limits
from lagkernels.data.io.cell_patterns import TEXT_DTYPE, TIME_NAME, is_date, is_missing, strip_cells
from lagkernels.data.io.header_detection import (
    NO_ROWS_MESSAGE,
    drop_footer_rows,
    drop_repeated_headers,
    find_header,
)
from lagkernels.data.io.number_parser import infer_decimal_mark
from lagkernels.data.io.options import ReadOptions
from lagkernels.data.io.raw_table import Dialect, RawTable, deduplicate_names
from lagkernels.data.io.separators import detect_dialect
from lagkernels.data.io.text_files import open_text, validate_text
from lagkernels.utils.array_types import BoolArray

_log = logging.getLogger(__name__)

_HEAD_LINE_COUNT = 200
_MAX_HEAD_LENGTH = 10_000_000
_SAMPLE_ROW_COUNT = 40
_CHUNK_CELL_COUNT = 2_000_000
_COMMON_MISSING_TOKENS = ["", "NA", "N/A", "#N/A", "n/a", "NaN", "nan", "NULL", "null"]


def read_csv(path: Path, options: ReadOptions) -> RawTable:
    """Return the cells of a plain or compressed text file, as `parse_text` does."""
    with open_text(path, options.encoding) as file:
        return parse_text(file, options)


def parse_text(file: TextIO, options: ReadOptions, separator: str | None = None) -> RawTable:
    """Split delimited text into named columns.

    Args:
        file: A seekable text stream.
        options: The read options.
        separator: The cell separator; None detects it.

    Returns:
        The cells below the header, indexed by line number. A column of plain decimals is float64,
        and any other is text. A column without a name is called "column N".

    Raises:
        ValueError: If the text is not a table of numbers, or is above a size limit.
    """
    line_count, head = validate_text(file), _read_head(file)
    try:
        separator, quote = (separator, '"') if separator else detect_dialect(head)
        reader = csv.reader(head, delimiter=separator, quotechar=quote, skipinitialspace=True)
        head_rows = [[cell.strip() for cell in row] for row in reader]
        column_count = _validate_column_count(head_rows)
        header_line, skip_count = find_header(head_rows, options.missing_markers)
        limits.validate_cell_count(
            line_count - skip_count, column_count, limit=limits.MAX_TEXT_CELLS
        )
        dialect = Dialect(separator, options.required_decimal or "", quote)
        cells, decimal = _parse_body(file, dialect, head_rows, skip_count, text_columns=set())
    except (csv.Error, pd.errors.ParserError) as error:
        cause = str(error).rpartition("error: ")[2].strip()
        qualifier = f" separated by {separator!r}" if separator else ""
        raise ValueError(f"it is not a table{qualifier}: {cause}") from error
    is_filled = np.array(
        [c.notna() if c.dtype.kind == "f" else c != "" for _, c in cells.items()], bool
    )
    rows = drop_footer_rows(cells, np.flatnonzero(is_filled.any(axis=0)), options.missing_markers)
    if not len(rows):
        raise ValueError(NO_ROWS_MESSAGE)
    header = head_rows[header_line - 1] if header_line else None
    names = _name_columns(header, header_line, is_filled[:, : rows[-1] + 1], cells.index)
    cells = cells[list(names)].set_axis(list(names.values()), axis=1)
    # Empty rows may be missing steps, unless the file is double-spaced.
    is_double_spaced = len(rows) > 2 and np.diff(rows).min() > 1
    cells = cells.iloc[rows if is_double_spaced else slice(rows[0], rows[-1] + 1)]
    if len(cells) > len(rows) and len(names) > 1:  # A missing step would have its separators.
        file.seek(0)
        empty_lines = [number for number, line in enumerate(file, 1) if not line.strip(" \n")]
        cells = cells[~cells.index.isin(np.setdiff1d(empty_lines, skip_count + 1 + rows))]
    cells = drop_repeated_headers(cells)
    unique_names = deduplicate_names(cells.columns)
    return RawTable(
        cells.set_axis(unique_names, axis=1),
        labels={name: name for name in unique_names},
        dialect=dialect._replace(decimal=decimal),
    )


def _read_head(file: IO[str]) -> list[str]:
    """Return the first lines, without a byte order mark; fewer if they are long."""
    head, length = [file.readline().removeprefix("\ufeff")], 0
    for line in islice(file, _HEAD_LINE_COUNT - 1):
        head.append(line)
        if (length := length + len(line)) > _MAX_HEAD_LENGTH:
            break
    return head


def _validate_column_count(rows: list[list[str]]) -> int:
    """Return the column count, which is checked before any work per column."""
    column_count = max(map(len, rows))
    cells = rows[0] + rows[-1]
    has_time_column = any(not cell or TIME_NAME.fullmatch(cell) or is_date(cell) for cell in cells)
    limits.validate_column_count(column_count - has_time_column)
    return column_count


def _parse_body(
    file: IO[str],
    dialect: Dialect,
    head_rows: list[list[str]],
    skip_count: int,
    text_columns: set[int],
) -> tuple[pd.DataFrame, str]:
    """Return the rows after `skip_count` lines, and the decimal mark of the float columns.

    A column is parsed as floats if `head_rows` has plain decimals in it, unless it is in
    `text_columns`, where an earlier attempt failed. `dialect.decimal` overrides the inferred mark.
    """
    column_count = max(map(len, head_rows))
    samples = zip_longest(*head_rows[skip_count:][-_SAMPLE_ROW_COUNT:], fillvalue="")
    marks = [infer_decimal_mark([c for c in sample if not is_missing(c)]) for sample in samples]
    decimal = dialect.decimal or ("," if "," in marks and "." not in marks else ".")
    if decimal == dialect.separator:  # Such numbers are quoted, and are parsed as text.
        decimal, marks = ".", []
    float_columns = {i for i, mark in enumerate(marks) if mark == decimal} - text_columns

    missing_tokens: dict[Any, list[str]] = dict.fromkeys(float_columns, _COMMON_MISSING_TOKENS)
    chunks: list[pd.DataFrame] = []
    file.seek(0)
    # In chunks, because the parser creates a Python string for every text cell.
    for chunk in pd.read_csv(
        file,
        sep=dialect.separator,
        quotechar=dialect.quote,
        decimal=decimal,
        names=range(column_count),
        index_col=False,
        skiprows=skip_count,
        chunksize=_CHUNK_CELL_COUNT // column_count + 1,
        low_memory=False,
        dtype={i: TEXT_DTYPE for i in range(column_count) if i not in float_columns},
        na_values=missing_tokens,
        keep_default_na=False,
        skip_blank_lines=False,
        skipinitialspace=True,
    ):
        if failed_columns := {i for i in float_columns if chunk[i].dtype.kind not in "fi"}:
            chunks.clear()
            # After a second failure all columns are text, which bounds the attempts at three.
            text_columns = text_columns | (float_columns if text_columns else failed_columns)
            return _parse_body(file, dialect, head_rows, skip_count, text_columns)
        columns = [
            column.astype(float) if i in float_columns else strip_cells(column)
            for i, column in chunk.items()
        ]
        chunks.append(pd.concat(columns, axis=1))
    cells = pd.concat(chunks)
    cells.index = pd.RangeIndex(skip_count + 1, skip_count + 1 + len(cells), name="line")
    return cells, decimal if float_columns else ""


def _name_columns(
    header: list[str] | None, header_line: int, is_filled: BoolArray, line_numbers: pd.Index
) -> dict[int, str]:
    """Name, by position, each column with a header or a cell. `is_filled` is [columns, rows]."""
    last_column = np.flatnonzero(is_filled.any(axis=1))[-1]
    if header is None:
        _log.warning("there is no header, so the first row is read as data")
        header = [""] * (last_column + 1)
    elif len(header) <= last_column:
        raise ValueError(
            f"the header on line {header_line} has {len(header)} cells, but line "
            f"{line_numbers[is_filled[last_column].argmax()]} has {last_column + 1}; name every "
            "column, and put numbers that contain the separator (such as decimal commas) in quotes"
        )
    return {
        i: name or f"column {i + 1}" for i, name in enumerate(header) if name or is_filled[i].any()
    }
