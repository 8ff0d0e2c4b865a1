"""Parsing of a text column as dates."""

import logging
import re
import warnings
from datetime import timedelta, timezone

import numpy as np
import pandas as pd

from lagkernels.data.io.cell_patterns import (
    TEXT_DTYPE,
    is_date,
    normalize_cells,
    raise_for_invalid_cells,
)
from lagkernels.data.time_index.encoding import TimeColumn, TimeEncoding
from lagkernels.data.time_index.frequency import MINUTE, SECOND, Ticks
from lagkernels.utils.array_types import IntArray
from lagkernels.utils.formatting import format_names

_log = logging.getLogger(__name__)

_NAT = np.iinfo(np.int64).min
_ISO_DATE = r"\d{4}-\d\d-\d\d(?:[T ](?:[01]\d|2[0-3]):\d\d(?::\d\d(?:\.\d+)?)?)?"
_SPACE = "[ \xa0\u202f]"
_MERIDIEM = rf"{_SPACE}?[ap]\.?m\.?"
_UTC_OFFSET = r"(?i:z|utc|gmt|(?:utc|gmt)?[+-]\d\d?(?::?\d\d)?)"
_DATE_PARTS = (
    rf"(?i)^(?P<day>.*?)(?:(?:,? at |,?{_SPACE}+|[t_])"
    rf"(?P<time>\d\d?(?::\d\d(?::\d\d(?:[.,]\d+)?)?(?:{_MERIDIEM})?|\.\d\d\.\d\d|{_MERIDIEM}))"
    rf" ?(?P<zone>{_UTC_OFFSET}|[a-z]{{2,3}}t)?(?P<year> \d{{4}})?)?$"
)
_YEAR_LAST = r"^(?:[A-Za-z]+,? )?(\d\d?)[-/.] ?(\d\d?)[-/.] ?(\d{4}|\d\d)\b\.?"
# Formats that pandas rejects or misreads.
_DAY_REWRITES = {
    r"^([A-Za-z]+)[- ]'?(\d\d)$": r"1 \1 \2",  # Dec-24
    r"^(\d{4})[Mm]?(\d\d)$": r"\1-\2",  # 202412, 2024M12
    r"^(\d{8})(\d\d)$": r"\1T\2:00",  # 2024123123
    r"^(\d\d)\.(\d{4})$": r"\2-\1",  # 12.2024
    r"^([Qq]\d)\W(\d{4})$": r"\2\1",  # Q4 2024
    r"^(\d{4})\W([Qq]\d)$": r"\1\2",  # 2024 Q4
}
_ISO_WEEK = r"^(\d{4})\W?[Ww](\d\d?)$"
_INVALID_DATE = "is not a date; write dates like 2024-12-31 23:00, or give --date-format"


def parse_dates(cells: "pd.Series[str]", date_format: str | None) -> TimeColumn:
    """Parse a column of dates, with optional times of day and UTC offsets.

    Args:
        cells: Stripped text, indexed by line or row.
        date_format: A `strptime` format; None infers it.

    Returns:
        The times. If they have UTC offsets, their zone is the offset of the newest.

    Raises:
        ValueError: If `date_format` or a cell is invalid, the order of day and month is
            ambiguous, or only some cells have an offset.
    """
    texts = cells if date_format else normalize_cells(cells)
    if not date_format and texts.str.fullmatch(_ISO_DATE).all():
        local_ticks, zones = _parse_ticks(texts, "ISO8601"), None
    elif date_format and re.search("%[HIXc]", date_format) and "%z" not in date_format.lower():
        local_ticks, zones = _parse_ticks(cells, date_format), None
    else:
        local_ticks, zones = _parse_by_parts(texts, date_format)
    problem = f"does not match --date-format {date_format}" if date_format else _INVALID_DATE
    raise_for_invalid_cells(cells, local_ticks == _NAT, problem)
    if zones is None or (zones == "").all():
        return TimeColumn.from_ticks(local_ticks, TimeEncoding())
    codes, names = pd.factorize(zones)
    if not all(re.fullmatch(_UTC_OFFSET, name) for name in names):
        if not any(re.search(r"\d", name) for name in names):
            _log.warning("times are read as written, without their zone (%s)", format_names(names))
            return TimeColumn.from_ticks(local_ticks, TimeEncoding())
        has_offset = zones.astype(TEXT_DTYPE).str.fullmatch(_UTC_OFFSET)
        raise_for_invalid_cells(cells, ~has_offset, "has no offset from UTC, but other rows do")
    offsets = np.array([_parse_utc_offset(name) for name in names])[codes]
    ticks = local_ticks - offsets
    zone = timezone(timedelta(microseconds=int(offsets[ticks.argmax()])))
    return TimeColumn(ticks, local_ticks, TimeEncoding(zone))


def matches_date_format(sample: list[str], date_format: str) -> bool:
    """Return whether `date_format` parses any cell of `sample`."""
    return bool((_parse_ticks(pd.Series(sample, dtype=object), date_format) != _NAT).any())


def _parse_ticks(texts: "pd.Series[str]", date_format: str) -> Ticks:
    """Return `_NAT` for each cell that does not match `date_format`."""
    try:
        with warnings.catch_warnings(action="ignore"):
            dates = pd.to_datetime(texts, format=date_format, errors="coerce", utc=True)
    except (ValueError, re.error) as error:
        raise ValueError(f"--date-format {date_format} is not valid: {error}") from error
    return TimeColumn.from_dates(pd.DatetimeIndex(dates).tz_convert(None)).ticks.copy()


def _parse_utc_offset(zone: str) -> int:
    if not (match := re.search(r"([+-])(\d\d??):?(\d\d)?$", zone)):
        return 0
    return int(f"{match[1]}1") * (int(match[2]) * 60 + int(match[3] or 0)) * MINUTE


def _parse_by_parts(
    cells: "pd.Series[str]", date_format: str | None
) -> "tuple[Ticks, pd.Series[str]]":
    """Return local ticks and zones. Each distinct day and time of day is parsed only once."""
    # With this dtype `extract` runs in RE2. With `TEXT_DTYPE`, pandas would loop in Python.
    arrow_dtype = pd.api.types.pandas_dtype("large_utf8[pyarrow]")
    parts = cells.astype(arrow_dtype).str.extract(_DATE_PARTS).fillna("")
    codes, distinct_times = pd.factorize(parts["time"])
    time_ticks = np.array([_parse_time_of_day(text) for text in distinct_times])[codes]
    codes, distinct_days = pd.factorize(parts["day"] + parts["year"])
    days = pd.Series(list(distinct_days), dtype=object)
    if date_format:
        day_ticks = _parse_ticks(days, re.sub(r"\W*T?%[HI].*", "", date_format))[codes]
    else:
        day_ticks = _parse_days(cells, days, codes)[codes]
    is_invalid = (day_ticks == _NAT) | (time_ticks < 0)
    return np.where(is_invalid, _NAT, day_ticks + time_ticks), parts["zone"]


def _parse_time_of_day(text: str) -> int:
    """Return the ticks since midnight, or -1 if `text` is invalid. 24:00 is the end of the day."""
    hour, minute, second, fraction, *_ = *re.findall(r"\d+", text), "0", "0", "0", "0"
    hours = int(hour)
    if (meridiem := re.sub("[^ap]", "", text.lower())) and hours <= 12:
        hours = hours % 12 + 12 * (meridiem == "p")
    if hours > 24 or int(minute) > 59 or int(second) > 60:
        return -1
    return ((hours * 60 + int(minute)) * 60 + int(second)) * SECOND + int(f"{fraction:0<6}"[:6])


def _parse_days(cells: "pd.Series[str]", days: "pd.Series[str]", codes: IntArray) -> Ticks:
    """Parse the distinct `days` of `cells`. `codes` has the index into `days` of each cell.

    For 01/02/2024, use the only field order that makes all days valid, or else contiguous.
    """
    if days.str.match(_ISO_WEEK).all():
        return _parse_ticks(days.str.replace(_ISO_WEEK, r"\1 \2 1", regex=True), "%G %V %u")
    for pattern, replacement in _DAY_REWRITES.items():
        days = days.str.replace(pattern, replacement, regex=True)
    raise_for_invalid_cells(cells, ~days.map(is_date).to_numpy(bool)[codes], _INVALID_DATE)
    if not days.str.match(_YEAR_LAST).any():
        return _parse_unambiguous_days(days)

    candidates = [_parse_in_order(days, 3, month, day) for day, month in ((1, 2), (2, 1))]
    valid_candidates = [ticks for ticks in candidates if _NAT not in ticks]
    contiguous_candidates = list(filter(_is_contiguous, valid_candidates))
    if not contiguous_candidates and days.str.fullmatch(r"\d\d\W\d\d\W\d\d").all():
        year_first_ticks = _parse_in_order(days, 1, 2, 3)
        if _NAT not in year_first_ticks and _is_contiguous(year_first_ticks):
            return year_first_ticks
    if not valid_candidates:
        return min(candidates, key=lambda ticks: np.sum(ticks == _NAT))
    candidates = contiguous_candidates or valid_candidates
    raise_for_invalid_cells(
        cells,
        (candidates[0] != candidates[-1])[codes],
        "is ambiguous, as the day or the month may come first; give the order with --date-format, "
        "such as %d/%m/%Y or %m/%d/%Y",
    )
    return candidates[0]


def _is_contiguous(ticks: Ticks) -> bool:
    """Compare the median interval with the mean, which swapped days and months inflate."""
    intervals = np.diff(np.unique(ticks))
    return len(intervals) < 4 or bool(0.6 < np.median(intervals) / intervals.mean() < 1.2)


def _parse_in_order(days: "pd.Series[str]", year: int, month: int, day: int) -> Ticks:
    """Parse `days` with the fields at the 1-based positions `year`, `month` and `day`."""

    # ISO order prevents pandas from swapping day and month row by row.
    def format_iso_date(match: re.Match[str]) -> str:
        century = "" if len(match[year]) == 4 else 19 if match[year] >= "69" else 20
        return f"{century}{match[year]}-{match[month]:0>2}-{match[day]:0>2}"

    return _parse_unambiguous_days(days.str.replace(_YEAR_LAST, format_iso_date, regex=True))


def _parse_unambiguous_days(days: "pd.Series[str]") -> Ticks:
    ticks = _parse_ticks(days, "ISO8601")
    # The general parser would accept a month above 12 or a missing year, so those stay invalid.
    is_invalid = days.str.match(r"\d{4}-(?:1[3-9]|[2-9]\d)-|\D*\d\d?\D*$").to_numpy(bool)
    retry_mask = (ticks == _NAT) & ~is_invalid
    ticks[retry_mask] = _parse_ticks(days[retry_mask], "mixed")
    return ticks
