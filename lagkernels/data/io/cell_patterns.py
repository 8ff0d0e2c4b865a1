"""Classification and normalization of text cells."""

import re
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

# In Arrow buffers a cell needs no Python object, and regular expressions run in C++.
TEXT_DTYPE = pd.StringDtype("pyarrow")
MISSING_TOKENS = frozenset(
    {"", "-", "--", "–", "—", ".", "..", "?", "na", "n/a", "n.a.", "<na>", "nan", "none", "null"}
    | {":", "...", "…"}  # From statistical offices.
    | {"\\n", "#n/a", "#div/0!", "#value!", "#num!", "#ref!"}  # From databases and spreadsheets.
)
TIME_NAME = re.compile(r"date|date.?time|time|time.?stamp|time.?idx|epoch|ds|ts|period|step", re.I)
MONTH_NAMES = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_DATE_WORD = rf"(?:{'|'.join(MONTH_NAMES)}|mon|tue|wed|thu|fri|sat|sun)[a-z]*"
_VALUE_WORD = rf"{_DATE_WORD}|[ap]m|at|utc|gmt|st|nd|rd|th|[etzqw]"
_VALUE = re.compile(
    rf"(?=.*\d)(?:\W*\d|(?:{_DATE_WORD}\W+)+\d|q\d\W\d)(?:[\d\W]|{_VALUE_WORD})*+", re.I
)
_YEAR, _MONTH = r"(?:19|20)\d\d", r"(?:0[1-9]|1[0-2])"
_DATE = re.compile(
    rf"""
      \d{{1,4}} ([-/.]) \s? \d\d? \1 \s? \d{{1,4}} (?!\d)               # 2024-12-31, 31.12.24
    | (?=.*\d) .* {_DATE_WORD}                                        # 31 Dec 2024
    | (?: \d{{4}} [-/] \d\d? | \d\d? [-/] \d{{4}} | {_MONTH}\.{_YEAR} ) $   # 2024-12, 12/2024
    | \d{{4}} [-/\s]? [qw] \d | q \d \W \d                            # 2024Q4, Q4 2024
    | {_YEAR} {_MONTH} (?: (?:0[1-9]|[12]\d|3[01]) (?:[t\s].* | (?:\d\d){{0,3}}) )? $  # 20241231
    """,
    re.IGNORECASE | re.VERBOSE,
)
_TIME_OF_DAY = re.compile(r"\d\d?(?::\d\d(?::\d\d(?:\.\d+)?)?|\.\d\d\.\d\d)(?: ?[ap]m)?", re.I)
_SCALED_NUMBER = re.compile(r"\W*\d+[.,]\d+[kKMB万亿億]")
_DURATION = re.compile(r"-?\d+ days?(?:,? \+?\d\d?:\d\d:\d\d(?:\.\d+)?)?")
_FULLWIDTH = {code + 0xFEE0: code for code in range(0x21, 0x7F)} | {0x3000: 0x20, 0xFFE5: 0xA5}
_CJK_DATE = re.compile(
    r"(?P<year>\d{4}) ?[年년](?: ?(?P<month>\d\d?) ?[月월](?: ?(?P<day>\d\d?) ?[日일号])?)?"
    r" ?(?:\(\w{1,3}\)|(?:星期|周)\w|\w曜日)? ?(?P<meridiem>[上下]午|午[前後]|오[전후])? ?"
    r"(?:(?P<hour>\d\d?)[:時时点시]"
    r"(?: ?(?P<minute>\d\d?)[:分분]?(?: ?(?P<second>\d\d?)[秒초]?)?)?)?"
)
_SAMPLE_SIZE = 50


def normalize_cell(cell: str) -> str:
    """Convert fullwidth characters to ASCII, and a date such as 2022年1月31日 to 2022-01-31.

    NFKC is not used, because it would turn the footnote mark of 12¹ into a digit.
    """
    if cell.isascii():
        return cell
    cell = cell.translate(_FULLWIDTH)
    if not (match := _CJK_DATE.fullmatch(cell)):
        return cell
    date = f"{match['year']}-{match['month'] or 1:0>2}-{match['day'] or 1:0>2}"
    if not match["hour"]:
        return date
    time = f"{match['hour']}:{match['minute'] or 0:0>2}:{match['second'] or 0:0>2}"
    if meridiem := match["meridiem"]:
        time += " pm" if meridiem in ("下午", "午後", "오후") else " am"
    return f"{date} {time}"


def normalize_cells(texts: "pd.Series[str]") -> "pd.Series[str]":
    """Apply `normalize_cell` to `texts`. Only cells with CJK characters are visited in Python."""
    is_cjk = texts.str.contains("[\u3000-\uffef]", na=False).to_numpy(bool)
    if is_cjk.any():
        texts = texts.copy()
        texts[is_cjk] = np.array(list(map(normalize_cell, texts[is_cjk])), object)
    return texts


def is_missing(cell: str) -> bool:
    """Return whether `cell` is one of `MISSING_TOKENS`, in any case."""
    return cell.lower() in MISSING_TOKENS


def is_value(cell: str) -> bool:
    """Return whether `cell` looks like a number, a date or a time rather than a name."""
    cell = normalize_cell(cell)
    return bool(
        _VALUE.fullmatch(cell)
        or (_DATE.match(cell) and cell[0].isdigit())
        or _SCALED_NUMBER.fullmatch(cell)
    )


def is_date(cell: str) -> bool:
    """Return whether `cell` starts with something that looks like a date."""
    return is_value(cell) and bool(_DATE.match(normalize_cell(cell)))


def is_time_of_day(cell: str) -> bool:
    """Return whether `cell` is a time without a date, such as 23:00."""
    return bool(_TIME_OF_DAY.fullmatch(normalize_cell(cell)))


def is_duration(cell: str) -> bool:
    """Return whether `cell` is a pandas or Python timedelta, such as 1 days 02:00:00."""
    return bool(_DURATION.fullmatch(cell))


def convert_to_text(column: pd.Series) -> "pd.Series[str]":
    """Return `column` as `TEXT_DTYPE`, with "" for missing cells."""
    try:
        texts = column.astype(TEXT_DTYPE)
    except ValueError:  # Binary ids, such as UUIDs, are not UTF-8.
        texts = column.astype(object).map(_format_bytes).astype(TEXT_DTYPE)
    return texts.fillna("")


def strip_cells(column: pd.Series) -> "pd.Series[str]":
    """Return `convert_to_text(column)` without surrounding whitespace."""
    return convert_to_text(column).str.strip()


def _format_bytes(cell: object) -> object:
    return cell.hex() if isinstance(cell, bytes) else cell


def sample_cells(column: pd.Series, missing_markers: Sequence[str] = ()) -> list[str]:
    """Return up to 50 distinct cells from all over `column`, excluding missing values.

    Types are inferred from this sample, so a few invalid cells fail later, with their line.
    """
    for stride in (len(column) // _SAMPLE_SIZE + 1, 1):
        cells = strip_cells(column.iloc[::stride]).unique()
        if sample := [cell for cell in cells if not (is_missing(cell) or cell in missing_markers)]:
            break
    return sample[:: len(sample) // _SAMPLE_SIZE + 1]


def matches_most(sample: list[str], predicate: Callable[[str], object]) -> bool:
    """Return whether `predicate` is true for over 80% of `sample`."""
    return sum(bool(predicate(cell)) for cell in sample) > 0.8 * len(sample)


def raise_for_invalid_cells(cells: pd.Series, invalid_mask: ArrayLike, problem: str) -> None:
    """Report the first invalid cell, if there is one.

    Args:
        cells: A column whose index is named "line" or "row".
        invalid_mask: [rows], true for the invalid cells.
        problem: The end of the message, such as "is not a date".

    Raises:
        ValueError: With the cell's line or row, column and text, and the count of further ones.
    """
    if len(rows := np.flatnonzero(np.asarray(invalid_mask, bool))):
        text, other_count = str(cells.iloc[rows[0]]), len(rows) - 1
        raise ValueError(
            f"{cells.index.name} {cells.index[rows[0]]}, column {cells.name!r}: {text[:60]!r} "
            + (f"{problem} ({other_count:,} more in this column)" if other_count else problem)
        )
