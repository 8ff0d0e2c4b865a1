"""Detection of the titles, header, units, totals and notes around the rows of a text file."""

import logging
import re
from collections.abc import Sequence
from functools import partial
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lagkernels.data.io.cell_patterns import MONTH_NAMES, TIME_NAME, is_date, is_missing, is_value

_log = logging.getLogger(__name__)

NO_ROWS_MESSAGE = "it has no rows of numbers; expected a header, then a row per time step"
_SAMPLE_ROW_COUNT = 20
_MAX_FOOTER_ROW_COUNT = 10
_TOTAL_LABEL = re.compile(r"(grand )?(total|sum|mean|average|min|max)\w*:?", re.I)


class _HeaderCandidate(NamedTuple):
    """The greatest is the header: a title has fewer cells, and an invalid data row fewer words."""

    cell_count: int
    word_count: int
    has_time_name: bool
    line_number: int


def find_header(rows: list[list[str]], missing_markers: Sequence[str]) -> tuple[int, int]:
    """Locate the header and the first data row.

    Args:
        rows: The stripped cells of the first lines.
        missing_markers: Words that stand for missing values.

    Returns:
        The line number of the header, or 0 if there is none, and the line count above the data.

    Raises:
        ValueError: If the table is transposed, or has no numbers.
    """
    is_word = partial(_is_word, missing_markers=missing_markers)
    if _is_transposed(next(filter(any, rows), [])):
        raise ValueError("its dates are in the header; transpose it so that each time is a row")
    sample_rows = list(filter(any, rows))[-_SAMPLE_ROW_COUNT:]
    columns = list(zip_longest(*sample_rows, fillvalue=""))
    value_indices = [
        i
        for i, cells in enumerate(columns)
        if sum(map(is_value, cells)) >= max(1, sum(map(is_word, cells)))
    ]
    if not value_indices:
        raise ValueError(NO_ROWS_MESSAGE)

    candidates: list[_HeaderCandidate] = []
    for line_number, row in enumerate(rows, 1):
        filled_cells = [cell for cell in row if cell]
        if filled_cells and not candidates:
            # Arrays and frames without column names are saved under the header 0, 1, 2, ...
            if len(row) > 1 and row[not row[0] :] == list(map(str, range(len(filled_cells)))):
                _log.warning(
                    "line %d numbers the columns, so it is read as the header", line_number
                )
                return line_number, line_number
            # Numbers are column names if the cell above the dates is empty.
            if not row[0] and all(row[1:]) and all(map(is_date, columns[0][1:])):
                candidates.append(
                    _HeaderCandidate(len(columns), len(filled_cells), False, line_number)
                )
                continue
        # A single year may be a title, but below a header a row with one value is data.
        has_header = any(2 * candidate.cell_count > len(value_indices) for candidate in candidates)
        threshold = 0 if has_header else len(value_indices) / 2
        value_cells = [row[i] for i in value_indices if i < len(row)]
        if not any(map(is_word, value_cells)) and sum(map(is_value, value_cells)) > threshold:
            break
        if words := {cell for cell in filled_cells if _is_word(cell)}:
            cell_count = min(len(filled_cells), len(columns))
            has_time_name = any(map(TIME_NAME.fullmatch, words))
            candidates.append(_HeaderCandidate(cell_count, len(words), has_time_name, line_number))
    header_line = skip_count = max(candidates).line_number if candidates else 0
    for line_number in (c.line_number for c in candidates if c.line_number > header_line):
        if any(map(is_value, rows[line_number - 1])):
            break
        _log.warning("line %d has no numbers, so it is skipped as a row of units", line_number)
        skip_count = line_number
    return header_line, skip_count


def drop_footer_rows(
    cells: pd.DataFrame, rows: NDArray[np.intp], missing_markers: Sequence[str]
) -> NDArray[np.intp]:
    """Return the positions `rows` of the non-empty rows of `cells`, less final totals and notes."""
    for _ in range(min(_MAX_FOOTER_ROW_COUNT, len(rows) - 1)):
        row = cells.iloc[rows[-1]].dropna().astype(str)
        row = row[row != ""]
        label = row.iloc[0]
        is_note = not any(map(is_value, row)) and (cells.shape[1] > 1 or " " in label)
        if (
            not (_is_word(label, missing_markers) and (is_note or _TOTAL_LABEL.fullmatch(label)))
            or any(map(_is_formatted_date, row))
            or (cells[row.index[0]] == label).sum() > 2  # A label that recurs is an id.
        ):
            break
        _log.warning("line %d (%r) is a total or a note, and is skipped", row.name, label[:40])
        rows = rows[:-1]
    return rows


def drop_repeated_headers(cells: pd.DataFrame) -> pd.DataFrame:
    """Return `cells` without the rows that equal its column names, as in concatenated files."""
    is_header = np.ones(len(cells), bool)
    for name, column in cells.items():
        is_header &= column.isin([name]).to_numpy()
        if is_value(str(name)) or not is_header.any():
            return cells
    _log.warning("line %d repeats the header, and is skipped", cells.index[is_header][0])
    return cells[~is_header]


def _is_transposed(header: list[str]) -> bool:
    """Return whether `header` has dates, or months or years after a label that is not a time."""
    years = [int(cell) for cell in header if re.fullmatch(r"(19|20)\d\d", cell)]
    has_label = bool(header) and _is_word(header[0]) and not TIME_NAME.fullmatch(header[0])
    return (
        sum(map(_is_formatted_date, header)) > 2 + len(header) / 2
        or (has_label and {cell[:3].lower() for cell in header}.issuperset(MONTH_NAMES))
        or (has_label and len(years) > 2 and set(np.diff(years)) in ({1}, {-1}))
    )


def _is_word(cell: str, missing_markers: Sequence[str] = ()) -> bool:
    return not (is_value(cell) or is_missing(cell) or cell in missing_markers)


def _is_formatted_date(cell: str) -> bool:
    """Exclude dates that are also numbers, such as 20241231 and 12.2024."""
    return is_date(cell) and not cell.replace(".", "", 1).isdigit()
