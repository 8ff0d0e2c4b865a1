"""Formatting of a forecast frame as CSV text."""

import re
from functools import cache

import pandas as pd

from lagkernels.data.io.cell_patterns import convert_to_text
from lagkernels.data.io.raw_table import deduplicate_names

# All but tab and line feed. Terminals interpret them, and an unquoted carriage return ends a row.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def to_csv(frame: pd.DataFrame) -> str:
    """Format a frame as CSV, with ISO dates, decimal points and at least 7 significant digits.

    Control characters are escaped, and text that a spreadsheet would run as a formula gets a
    leading apostrophe.

    Args:
        frame: A result of `Dataset.frame` or `Forecaster.predict`.

    Returns:
        The text, with the time in the first column, also if it was the index.
    """
    if not isinstance(frame.index, pd.RangeIndex) or frame.index.name is not None:
        levels = [frame.index.get_level_values(i) for i in range(frame.index.nlevels)]
        is_time = [
            isinstance(level, pd.PeriodIndex) or level.dtype.kind in "Mm" for level in levels
        ]
        time_index, default_name = 0, "step"
        if any(is_time):
            time_index = is_time.index(True)
            default_name = "time" if levels[time_index].dtype.kind == "m" else "date"
        frame = frame.rename_axis([level.name or default_name for level in levels])
        frame = frame.reset_index(allow_duplicates=True)
        frame = frame.iloc[:, sorted(range(frame.shape[1]), key=lambda i: i != time_index)]
    columns = [_format_column(c, is_time=i == 0) for i, (_, c) in enumerate(frame.items())]
    header = deduplicate_names(_escape_cell(str(name)) for name in frame.columns)
    return pd.concat(columns, axis=1).to_csv(index=False, header=header, lineterminator="\n")


def escape_control_characters(text: str) -> str:
    r"""Return `text` with control characters as escapes, such as \r and \x1b."""
    return _CONTROL_CHARACTER.sub(lambda match: repr(match[0])[1:-1], text)


def _format_column(column: pd.Series, *, is_time: bool) -> pd.Series:
    if isinstance(column.dtype, pd.PeriodDtype):
        return pd.Series(pd.PeriodIndex(column).to_timestamp(), column.index)
    if column.dtype.kind == "f" and not is_time:
        return column.map(_format_number, na_action="ignore")
    if column.dtype.kind in "fiubMm":
        return column
    return convert_to_text(column).map(cache(_escape_cell))  # An id repeats for every step.


def _format_number(value: float) -> str:
    """Use 7 to 15 significant digits, so that a large value keeps 4 decimals."""
    digit_count = min(max(7, len(f"{abs(value):.0f}") + 4), 15)
    return f"{value + 0.0:.{digit_count}g}"


def _escape_cell(text: str) -> str:
    """Escape control characters, and prefix an apostrophe to a spreadsheet formula."""
    text = escape_control_characters(text)
    is_formula = re.match(r"\s*[-+=@－＋＝＠]|\t", text) and not re.fullmatch(r"[-+][\d.]+", text)
    return f"'{text}" if is_formula else text
