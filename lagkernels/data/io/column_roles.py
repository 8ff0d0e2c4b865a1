"""Assignment of the time, id and value roles to the columns of a source."""

import logging
import re
from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

import numpy as np
import pandas as pd

from lagkernels.data.covariates import Covariate, parse_categories
from lagkernels.data.io.cell_patterns import (
    MISSING_TOKENS,
    TIME_NAME,
    is_date,
    is_duration,
    is_time_of_day,
    matches_most,
    normalize_cell,
    sample_cells,
)
from lagkernels.data.io.date_parser import matches_date_format
from lagkernels.data.io.number_parser import parse_numbers
from lagkernels.data.io.options import ReadOptions
from lagkernels.data.io.raw_table import RawTable
from lagkernels.data.io.series_ids import (
    ID_NAME,
    find_id_columns_by_name,
    infer_id_columns,
    is_key_name,
)
from lagkernels.data.io.time_columns import (
    add_time_of_day,
    convert_month_names,
    infer_times_from_counters,
    is_counter_column,
    is_counter_name,
    parse_time_columns,
)
from lagkernels.data.time_index.encoding import TimeColumn
from lagkernels.utils.array_types import FloatArray
from lagkernels.utils.formatting import format_names

_log = logging.getLogger(__name__)

# 12, $12, 12%, 12 kg, 12K and 12.5kg, but not the ranges 0-17 and 18+
_QUANTITY = re.compile(
    r"(?!\d+\+$)[^\w[{]*\d(?:[\d\s.,'’]*(?:[eE][-+]?\d+|\W*| \D+|[kKM万亿億])$|\d*[.,]\d)"
)
# EUR 12 and R$12.50, but also the labels SKU 12 and PM2.5
_PREFIXED_QUANTITY = re.compile(r"[^[{]*\d[.,]\d|[A-Z]{3} \d")
_PERIOD_NAME = re.compile(r"time.?period", re.I)
_YEAR = re.compile(r"\b(?:19|20)\d\d\b")
_NONZERO_TIME_OF_DAY = re.compile(r"[1-9]\d?:\d\d|:0?[1-9]")


class _ColumnType(Enum):
    """Each value is the reason that is logged when a column of that type is ignored."""

    TEXT = "contains text"
    EMPTY = "is empty"
    DATE = "contains additional dates"
    TIME_OF_DAY = "contains times of day"
    DURATION = "contains durations"
    ID = "is named like an id"
    NUMBER = "counts rows or time"


_ColumnTypes = dict[str, _ColumnType]


class ParsedColumns(NamedTuple):
    """The columns of a source by role. All have one element per source row.

    Attributes:
        times: None if only the order of the rows is known.
        time_name: The source column of `times`. If that has no name, or `times` came from several
            counters, it is "date", "time" or "step".
        ids: The id columns, indexed by line or row. The wide layout has no columns.
        values: The value columns by name.
        covariates: The covariate columns by name.
    """

    times: TimeColumn | None
    time_name: str | None
    ids: pd.DataFrame
    values: dict[str, FloatArray]
    covariates: dict[str, Covariate]

    def format_location(self, row: int) -> str:
        """Return the location of the source row at position `row`, such as "line 12"."""
        return f"{self.ids.index.name} {self.ids.index[row]}"


def assign_column_roles(table: RawTable, options: ReadOptions) -> ParsedColumns:
    """Select and parse the time, id and value columns, and log each ignored column.

    Args:
        table: The cells of the source.
        options: The read options. Roles that they do not name are inferred.

    Returns:
        The parsed columns.

    Raises:
        ValueError: If an option names an unknown column or gives one two roles, a cell is invalid
            or ambiguous, or there is no value column.
    """
    cells = convert_month_names(table.cells)
    time_names = _resolve_names(cells, "--time", options.time)
    id_names = _resolve_names(cells, "--id", options.id)
    requested_names = [
        name for text in options.values or () for name in _resolve_names(cells, "--value", text)
    ]
    if overlap := {*time_names} & {*id_names} or {*time_names, *id_names} & {*requested_names}:
        raise ValueError(
            f"column {format_names(overlap)} is given for two of --time, --id and --value"
        )
    assigned_names = {*time_names, *id_names, *requested_names}
    covariate_names = _resolve_covariate_names(cells, options, assigned_names)
    assigned_names |= {*covariate_names}
    unassigned_names = [name for name in cells.columns if name not in assigned_names]
    id_names = id_names or find_id_columns_by_name(cells, unassigned_names)
    types = _infer_column_types(
        cells, [name for name in unassigned_names if name not in id_names], options.missing_markers
    )
    time_names = time_names or _find_date_columns(cells, types, options.date_format)
    if not (options.time or options.legacy_defaults):
        time_names = _refine_time_columns(table, types, time_names)
    types = {name: types[name] for name in types if name not in time_names}

    # Times are parsed first, because an invalid line is best reported by its first cell.
    times = None
    if time_names:
        cells = _drop_empty_rows(cells, time_names[0])
        times = parse_time_columns(cells, time_names, options.date_format)
    elif options.date_format:
        raise ValueError("no column matches --date-format; name the column of dates with --time")
    numeric_names = [name for name in types if types[name] is _ColumnType.NUMBER]
    parsed_names = requested_names + [
        name for name in numeric_names if not requested_names or is_counter_name(name)
    ]
    parsed_names += [n for n in covariate_names if _has_numbers(cells[n], options.missing_markers)]
    arrays = parse_numbers([cells[name] for name in parsed_names], table.dialect, options)
    values = dict(zip(parsed_names, arrays, strict=True))
    covariates = {
        name: Covariate(values.pop(name), None)
        if name in values
        else parse_categories(cells[name], options.missing_markers)
        for name in covariate_names
    }
    counters = {
        name: values.pop(name)
        for name in numeric_names
        if name in values and is_counter_column(name, values, table, has_times=times is not None)
    }
    if times is None:
        key_names = id_names or list(filter(is_key_name, types))
        time_names, times = infer_times_from_counters(cells, counters, key_names)
        if time_names:
            _log.warning(
                "column %s counts rows or time, so it is not a series", format_names(time_names)
            )
    else:
        added_names, times = add_time_of_day(times, cells, counters)
        time_names = time_names + added_names
    types = {name: types[name] for name in types if name not in time_names}

    if not options.id:
        candidates = [n for n in types if types[n] is _ColumnType.TEXT or is_key_name(n)]
        is_summed = options.duplicates == "sum"
        id_names = infer_id_columns(cells, times, id_names, candidates, is_summed=is_summed)
    if requested_names:
        values = {name: values[name] for name in values if name in requested_names}
    else:
        values = {name: values[name] for name in values if name not in id_names}
        ignored_types = {n: types[n] for n in types if n not in values and n not in id_names}
        _log_ignored_columns(ignored_types, options)
    values = _drop_empty_columns(values)
    is_unnamed = time_names == ["column 1"] or (len(time_names) > 1 and time_names[0] in counters)
    if is_unnamed and times is not None:
        encoding = times.encoding
        time_names = ["step" if encoding.scale else "time" if encoding.is_duration else "date"]
    return ParsedColumns(times, next(iter(time_names), None), cells[id_names], values, covariates)


def _resolve_names(cells: pd.DataFrame, flag: str, text: str | None) -> list[str]:
    """Return the column named `text`, in any case, or those of its comma-separated parts."""
    if text is None:
        return []
    for normalize in (str, str.casefold):
        if names := [name for name in cells.columns if normalize(name) == normalize(text.strip())]:
            return names[:1]
    if "," in text:
        return [name for part in text.split(",") for name in _resolve_names(cells, flag, part)]
    raise ValueError(
        f"{flag} {text!r} is not a column; the columns are {format_names(cells.columns, 20)}"
    )


def _resolve_covariate_names(
    cells: pd.DataFrame, options: ReadOptions, assigned_names: set[str]
) -> list[str]:
    texts = options.covariates or ()
    names = [name for text in texts for name in _resolve_names(cells, "--covariate", text)]
    if overlap := assigned_names & {*names}:
        raise ValueError(
            f"column {format_names(overlap)} is given for --covariate and for one of --time, --id "
            "and --value"
        )
    return list(dict.fromkeys(names))


def _has_numbers(column: pd.Series, missing_markers: Sequence[str]) -> bool:
    """Return whether a covariate is numeric: whether most of its distinct cells are quantities."""
    if column.dtype.kind in "fiub":
        return True
    if isinstance(column.dtype, pd.CategoricalDtype) and column.cat.categories.dtype.kind in "fiu":
        return False
    sample = sample_cells(column.drop_duplicates(), missing_markers)
    return 2 * sum(bool(_QUANTITY.match(normalize_cell(cell))) for cell in sample) > len(sample)


def _is_text(column: pd.Series, sample: list[str]) -> bool:
    """Return False for quantities such as 12 kg, so that they are rejected and not ignored.

    Cells that start with a letter are labels if they recur, or if the column is named like a key.
    """
    has_labels = is_key_name(str(column.name)) or 2 * len(sample) <= min(len(column), 40)
    patterns = [_QUANTITY] if has_labels else [_QUANTITY, _PREFIXED_QUANTITY]
    return matches_most(
        sample, lambda cell: not any(pattern.match(normalize_cell(cell)) for pattern in patterns)
    )


def _infer_column_types(
    cells: pd.DataFrame, names: list[str], missing_markers: Sequence[str]
) -> _ColumnTypes:
    types: _ColumnTypes = {}
    compact_date_names = []
    for name in names:
        column = cells[name]
        if column.dtype.kind == "M" or isinstance(column.dtype, pd.PeriodDtype):
            types[name] = _ColumnType.DATE
        elif column.dtype.kind == "m":
            types[name] = _ColumnType.DURATION
        elif ID_NAME.fullmatch(name):
            types[name] = _ColumnType.ID
        elif column.dtype.kind == "f":
            types[name] = _ColumnType.NUMBER
        elif not (sample := sample_cells(column, missing_markers)):
            types[name] = _ColumnType.EMPTY
        elif matches_most(sample, str.isdigit):
            types[name] = _ColumnType.NUMBER
            is_sorted = sample in (sorted(sample), sorted(sample)[::-1])
            may_be_date = is_counter_name(name) or len(sample[0]) > 6 or is_sorted
            if may_be_date and matches_most(sample, is_date):
                compact_date_names.append(name)
        elif matches_most(sample, is_time_of_day) and (
            _ColumnType.DATE in types.values() or ":" in sample[0]
        ):
            types[name] = _ColumnType.TIME_OF_DAY
        elif matches_most(sample, is_date):
            types[name] = _ColumnType.DATE
        elif matches_most(sample, is_duration):
            types[name] = _ColumnType.DURATION
        else:
            types[name] = _ColumnType.TEXT if _is_text(column, sample) else _ColumnType.NUMBER
    # If another column has dates, 190005 is a count and not May 1900.
    if compact_date_names and _ColumnType.DATE not in types.values():
        types[compact_date_names[0]] = _ColumnType.DATE
    return types


def _find_date_columns(
    cells: pd.DataFrame, types: _ColumnTypes, date_format: str | None
) -> list[str]:
    """Return the date column, if any, followed by its time-of-day column, if any."""
    date_names = [
        name
        for name in types
        if date_format and matches_date_format(sample_cells(cells[name]), date_format)
    ] or [name for name in types if types[name] is _ColumnType.DATE]
    date_names.sort(key=lambda name: not TIME_NAME.fullmatch(name))

    def is_date_like(name: str) -> bool:
        is_text = types[name] is _ColumnType.TEXT
        if TIME_NAME.fullmatch(name) and (is_text or date_format):
            return True
        return is_text and sum(bool(_YEAR.search(cell)) for cell in sample_cells(cells[name])) > 20

    # Such a column fails to parse later. Ignoring it would leave the order of the rows unknown.
    date_names = date_names or list(filter(is_date_like, types))
    time_names = [n for n in types if types[n] is _ColumnType.TIME_OF_DAY and n not in date_names]
    if date_names and time_names:
        sample = sample_cells(cells[date_names[0]])
        if not any(map(_NONZERO_TIME_OF_DAY.search, sample)):
            return [date_names[0], time_names[0]]
    return date_names[:1]


def _refine_time_columns(table: RawTable, types: _ColumnTypes, time_names: list[str]) -> list[str]:
    """Replace `time_names` if they are absent or constant and another column orders the rows.

    An empty result lets a counter such as `year` be found among the numeric columns.
    """
    cells = table.cells

    def is_varying(name: str) -> bool:
        column = cells[name]
        return column.iloc[[0, -1]].nunique() > 1 or column.nunique() > 1  # The first is O(1).

    # SDMX files call the column TIME_PERIOD, and write years as plain numbers.
    if names := [name for name in types if _PERIOD_NAME.fullmatch(name) and is_varying(name)]:
        return names[:1]
    if time_names and is_varying(time_names[0]):
        return time_names
    if names := [name for name in types if types[name] is _ColumnType.DATE and is_varying(name)]:
        return names[:1]
    if len(time_names) > 1:  # One day, with its times of day.
        return time_names
    for name in types:
        is_first = not time_names and name == cells.columns[0]
        if types[name] is _ColumnType.DURATION and (
            is_first or name in table.index_names or is_counter_name(name)
        ):
            return [name]
    names = [name for name in types if name.lower() == "year" or TIME_NAME.fullmatch(name)]
    has_counter = any(types[name] is _ColumnType.NUMBER and is_varying(name) for name in names)
    return [] if has_counter else time_names


def _log_ignored_columns(types: _ColumnTypes, options: ReadOptions) -> None:
    for name, column_type in types.items():
        is_aggregated = options.duplicates and column_type in (_ColumnType.TEXT, _ColumnType.ID)
        advice = "; for a series per value, name it with --id" if is_aggregated else ""
        _log.warning("column %r %s and is ignored%s", name, column_type.value, advice)


def _drop_empty_columns(values: dict[str, FloatArray]) -> dict[str, FloatArray]:
    observed_values = {}
    for name, column in values.items():
        if np.isnan(column).all():
            _log.warning("column %r is empty and is ignored", name)
        else:
            observed_values[name] = column
    if not observed_values:
        raise ValueError(
            "it has no column of numbers that could be a series; name one with --value"
        )
    return observed_values


def _drop_empty_rows(cells: pd.DataFrame, time_name: str) -> pd.DataFrame:
    def mask_missing(column: pd.Series) -> pd.Series:
        return column.isna() | (column.isin(MISSING_TOKENS) if column.dtype.kind == "O" else False)

    if not (is_empty := mask_missing(cells[time_name]).to_numpy(bool, copy=True)).any():
        return cells
    is_empty[is_empty] = cells[is_empty].apply(mask_missing).all(axis=1)
    return cells[~is_empty]
