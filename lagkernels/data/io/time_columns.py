"""The time of each row, from date columns or from counters.

A counter is a numeric column that gives the position of its row: a row number, a step number or a
calendar field such as `year`.
"""

import logging
import re
from datetime import UTC

import numpy as np
import pandas as pd

from lagkernels.data.io.cell_patterns import (
    MONTH_NAMES,
    TIME_NAME,
    is_date,
    is_duration,
    matches_most,
    normalize_cells,
    raise_for_invalid_cells,
    sample_cells,
    strip_cells,
)
from lagkernels.data.io.date_parser import parse_dates
from lagkernels.data.io.number_parser import parse_numbers
from lagkernels.data.io.options import ReadOptions
from lagkernels.data.io.raw_table import Dialect, RawTable
from lagkernels.data.time_index.encoding import TimeColumn, TimeEncoding
from lagkernels.data.time_index.frequency import DAY, HOUR, MINUTE, SECOND
from lagkernels.utils.array_types import FloatArray

_log = logging.getLogger(__name__)

_ROW_NUMBER_NAME = re.compile(r"#|index|idx|row|n[or]?\.?|t|unnamed: 0|column 1", re.I)
_DATE_NAME = re.compile(r"date|^(day|week|month|quarter|period)$", re.I)
_MAX_BY_CALENDAR_FIELD = {
    "year": 9999,
    "quarter": 4,
    "month": 12,
    "week": 53,
    "weekday": 7,
    "day": 31,
    "hour": 24,
    "minute": 59,
    "second": 60,
}
_NUMBERS_BY_CALENDAR_FIELD = {
    "month": {name: i for i, name in enumerate(MONTH_NAMES, 1)},
    "quarter": {f"q{i}": i for i in range(1, 5)},
}
_EXCEL_UNIX_EPOCH = 25_569  # The serial day number of 1970-01-01.


def convert_month_names(cells: pd.DataFrame) -> pd.DataFrame:
    """Return `cells` with numbers for "March" or "Q1" in a column `month` or `quarter`."""
    for name in cells.columns:
        numbers = _NUMBERS_BY_CALENDAR_FIELD.get(name.lower())
        if numbers and cells[name].dtype.kind == "O":
            texts = strip_cells(cells[name]).str.lower()
            if texts.str.fullmatch(r"[a-z]+\.?|q\d").all() and texts.str[:3].isin(numbers).all():
                cells = cells.assign(**{name: texts.str[:3].map(numbers).astype(np.int64)})
    return cells


def parse_time_columns(
    cells: pd.DataFrame, names: list[str], date_format: str | None
) -> TimeColumn:
    """Parse the time of each row.

    Args:
        cells: The columns of the source.
        names: One column of dates, periods, durations or numbers; or a date and a time of day.
        date_format: A `strptime` format; None infers it.

    Returns:
        The times.

    Raises:
        ValueError: If a cell is missing, invalid or ambiguous.
    """
    column = cells[names[0]]
    if isinstance(column.dtype, pd.PeriodDtype):
        column = column.dt.to_timestamp()
    if column.dtype.kind == "M" and len(names) == 1:
        raise_for_invalid_cells(column, column.isna(), "is not a date")
        return TimeColumn.from_dates(pd.DatetimeIndex(column))
    is_timedelta = column.dtype.kind == "m"
    if len(names) > 1:
        days = strip_cells(column).str.replace("[T ]00?:00(:00)?$", "", regex=True)
        column = (days + " " + strip_cells(cells[names[1]])).rename(names[0])
    elif is_timedelta or (not date_format and matches_most(sample_cells(column), is_duration)):
        durations = pd.to_timedelta(
            column if is_timedelta else strip_cells(column), errors="coerce"
        )
        raise_for_invalid_cells(column, durations.isna(), "is not a duration")
        return TimeColumn.from_durations(pd.TimedeltaIndex(durations))
    elif not date_format and matches_most(sample_cells(column), _is_number):
        if column.dtype.kind not in "fiu":
            has_digit = normalize_cells(strip_cells(column)).str.contains(r"\d")
            raise_for_invalid_cells(column, ~has_digit, "is not a time")
        return _convert_numeric_times(column, parse_numbers([column], Dialect(), ReadOptions())[0])
    # The long layout repeats each date, so only its first occurrence is parsed.
    codes, _ = pd.factorize(column, use_na_sentinel=False)
    first_rows = np.flatnonzero(np.diff(np.maximum.accumulate(codes), prepend=-1))
    ticks, local_ticks, encoding = parse_dates(strip_cells(column.iloc[first_rows]), date_format)
    ticks = ticks[codes]
    return TimeColumn(ticks, local_ticks[codes] if encoding.zone else ticks, encoding)


def add_time_of_day(
    times: TimeColumn, cells: pd.DataFrame, counters: dict[str, FloatArray]
) -> tuple[list[str], TimeColumn]:
    """Add the `counters` named `hour` and `minute` to `times`, if all of those are at midnight.

    Returns:
        The names of the added counters, and the new times.

    Raises:
        ValueError: If one of their values is missing.
    """
    units = {"hour": HOUR, "minute": MINUTE}
    names = [name for name in counters if name.lower() in units]
    if not names or times.encoding.scale or (times.local_ticks % DAY).any():
        return [], times
    for name in names:
        _validate_numeric_times(cells[name], counters[name])
    offsets = sum(counters[name].astype(np.int64) * units[name.lower()] for name in names)
    return names, TimeColumn(times.ticks + offsets, times.local_ticks + offsets, times.encoding)


def infer_times_from_counters(
    cells: pd.DataFrame, counters: dict[str, FloatArray], id_names: list[str]
) -> tuple[list[str], TimeColumn | None]:
    """Derive the times of a table that has no date column.

    Args:
        cells: The columns of the source.
        counters: The values of the columns that `is_counter_column` accepted.
        id_names: The columns that may be ids.

    Returns:
        The names of the counters that were used, and the times, or None if there are none.

    Raises:
        ValueError: If a counter has a missing value, or calendar fields form an invalid date.
    """
    names = {name.lower(): name for name in counters if name.lower() in _MAX_BY_CALENDAR_FIELD}
    if "year" in names and names.keys() & {"quarter", "month", "week"}:
        dates = _assemble_dates(pd.DataFrame({field: counters[n] for field, n in names.items()}))
        raise_for_invalid_cells(cells[names["year"]], dates.isna(), "is part of an invalid date")
        return list(names.values()), TimeColumn.from_dates(pd.DatetimeIndex(dates))
    for name in sorted(counters, key=lambda name: bool(_ROW_NUMBER_NAME.fullmatch(name))):
        # An hour or week number that wraps around cannot order the rows by itself.
        is_cyclic = name.lower() in _MAX_BY_CALENDAR_FIELD.keys() - {"year"}
        if not (is_cyclic and cells[[name, *id_names]].duplicated().any()):
            return [name], _convert_numeric_times(cells[name], counters[name])
    # The integer index of a frame may have years, or come from a slice of a longer frame.
    increments = np.diff(cells.index)
    has_offset = cells.index.name == "row" and cells.index[0]
    if has_offset and len(set(increments)) == 1 and increments[0] > 0:
        return [], TimeColumn.from_numbers(cells.index.to_numpy(np.int64))
    return [], None


def is_counter_name(name: str) -> bool:
    """Return whether a column `name` suggests a calendar field, a time or a row number."""
    return bool(
        name.lower() in _MAX_BY_CALENDAR_FIELD
        or TIME_NAME.fullmatch(name)
        or _ROW_NUMBER_NAME.fullmatch(name)
    )


def is_counter_column(
    name: str, values: dict[str, FloatArray], table: RawTable, *, has_times: bool
) -> bool:
    """Return whether `values[name]` is a counter, by its name or by its constant increments.

    Args:
        name: The column to test.
        values: The remaining numeric columns. The last one is never a counter.
        table: The source.
        has_times: Whether another column gives the times.
    """
    has_column_order = bool(table.dialect.separator or table.index_names)
    is_first = has_column_order and name == table.cells.columns[0]
    if len(values) == 1 or not (is_first or is_counter_name(name)):
        return False
    column = values[name][~np.isnan(values[name])]
    if not len(increments := np.diff(column)):
        return False
    is_integer = (column % 1 == 0).all()
    is_monotonic = (increments > 0).all() or (increments < 0).all()
    if name.lower() in _MAX_BY_CALENDAR_FIELD:
        is_in_range = column.max() <= _MAX_BY_CALENDAR_FIELD[name.lower()]
        return bool(is_integer and (is_in_range or np.mean(increments >= 0) > 0.8 or is_monotonic))
    if TIME_NAME.fullmatch(name) or name in table.index_names:
        is_mostly_increasing = np.mean(increments > 0) > 0.8
        return bool(is_monotonic or (not has_times and (is_integer or is_mostly_increasing)))
    if len(increments) < 3:
        return False
    # A row number may skip rows that were filtered out, or be shuffled with its rows.
    if _ROW_NUMBER_NAME.fullmatch(name) and is_integer and pd.Index(column).is_unique:
        return bool(is_monotonic or np.ptp(column) < 2 * len(column))
    if has_times:  # Then a column with constant increments is a linear trend.
        return False
    median = np.median(increments)
    return bool(median and np.isclose(increments, median, rtol=0.02, atol=0).mean() > 0.9)


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"-?[\d.,]+(?:[eE][-+]?\d+)?", cell)) and not is_date(cell)


def _validate_numeric_times(column: pd.Series, values: FloatArray) -> None:
    """Raise for NaN, and for values that would overflow int64 ticks."""
    raise_for_invalid_cells(column, ~(abs(values) < 2**62), "is not a time")


def _convert_numeric_times(column: pd.Series, values: FloatArray) -> TimeColumn:
    """Return step numbers, unless the name and range indicate spreadsheet dates or Unix times."""
    _validate_numeric_times(column, values)
    name, minimum, maximum = str(column.name), values.min(), values.max()
    may_be_date = _DATE_NAME.search(name) or (TIME_NAME.fullmatch(name) and (values % 1).any())
    if may_be_date and 20_000 < minimum <= maximum < 60_000:
        _log.warning("column %r is read as a spreadsheet's day numbers", name)
        ticks = np.rint((values - _EXCEL_UNIX_EPOCH) * (DAY / SECOND)).astype(np.int64) * SECOND
        return TimeColumn.from_ticks(ticks, TimeEncoding())
    for units_per_second in (1, 10**3, 10**6, 10**9):
        if 3e8 < minimum / units_per_second <= maximum / units_per_second < 4e9:
            _log.warning("column %r is read as Unix time", name)
            ticks = np.rint(values * (SECOND / units_per_second)).astype(np.int64)
            return TimeColumn.from_ticks(ticks, TimeEncoding(UTC))
    return TimeColumn.from_numbers(values)


def _assemble_dates(fields: pd.DataFrame) -> pd.Series:
    """Combine the column `year` with other calendar fields. An invalid date is NaT."""
    if "week" in fields and "day" not in fields:
        texts = fields.year.map("{:.0f} ".format) + fields.week.map("{:.0f} 1".format)
        return pd.to_datetime(texts, format="%G %V %u", errors="coerce")
    defaults = {"day": 1, "month": fields.get("quarter", 1) * 3 - 2}
    fields = fields.assign(**{name: fields.get(name, value) for name, value in defaults.items()})
    fields = fields.drop(columns=["quarter", "week", "weekday"], errors="ignore")
    return pd.to_datetime(fields, errors="coerce")
