"""Parsing of `--frequency` into the periods that it divides time into."""

import re
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lagkernels.data.io.cell_patterns import MONTH_NAMES
from lagkernels.data.time_index.frequency import (
    DAY,
    FIRST_MONDAY,
    HOUR,
    MINUTE,
    SECOND,
    WEEK,
    FixedFrequency,
    Grid,
    MonthlyFrequency,
    Ticks,
)
from lagkernels.utils.array_types import IntArray

_WEEKDAY_NAMES = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")
_TICKS_PER_UNIT = {
    "us|microseconds?": 1,
    "(?-i:ms)|milliseconds?": 1000,
    "s|secs?|seconds?": SECOND,
    "t|mins?|minutes?": MINUTE,
    "h|hours?|hourly": HOUR,
    "d|days?|daily": DAY,
    f"w|weeks?|weekly|w-(?:{'|'.join(_WEEKDAY_NAMES)})": WEEK,
}
_MONTHS_PER_UNIT = {
    "(?-i:M|MS)|me|mo|months?|monthly": 1,
    f"q|q[se](?:-(?:{'|'.join(MONTH_NAMES)}))?|quarters?|quarterly": 3,
    f"y|y[se](?:-(?:{'|'.join(MONTH_NAMES)}))?|years?|yearly": 12,
}
_MAX_STEP_TICKS = 1000 * 366 * DAY


class PeriodGrids(NamedTuple):
    """Two grids with the same step indices.

    Attributes:
        starts: The start of each period.
        labels: The time that represents each period in the table.
        is_anchored: Whether the frequency fixes the labels, as "ME" does.
    """

    starts: Grid
    labels: Grid
    is_anchored: bool = False

    def find_period_indices(self, ticks: Ticks) -> IntArray:
        """Return the step index of the period that contains each of `ticks`."""
        nearest = self.starts.find_step_indices(ticks)
        return np.asarray(nearest - (self.starts.compute_ticks(nearest) > ticks))


def parse_frequency(text: str) -> PeriodGrids | float:
    """Parse a frequency such as "15min", "1 day", "ME" or "10".

    Returns:
        The periods, or the step as a number if `text` has no time unit.

    Raises:
        ValueError: If `text` is not a positive count and a known unit.
    """
    match = re.fullmatch(r"(\d+(?:\.\d+)?)? ?([a-zA-Z-]*)", text.strip())
    if match and match[0] and (count := float(match[1] or 1)):
        unit = match[2]
        if unit.lower() in ("", "step", "steps"):
            return count
        if unit.lower() == "b" and count == 1:
            weekdays = FixedFrequency(DAY, FIRST_MONDAY, np.arange(5))
            return PeriodGrids(weekdays, weekdays, is_anchored=True)
        step = round(count * _get_unit_size(_TICKS_PER_UNIT, unit), 3)
        if 0 < step <= _MAX_STEP_TICKS and step.is_integer():
            return _build_fixed_periods(int(step), unit.lower().partition("-")[2])
        month_count = count * _get_unit_size(_MONTHS_PER_UNIT, unit)
        if 0 < month_count * 30 * DAY <= _MAX_STEP_TICKS and month_count.is_integer():
            return _build_monthly_periods(int(month_count), unit.lower())
    raise ValueError(
        f"--frequency is {text!r}; expected a count and a unit, such as 30s, 15min, 1h, 1D, B, 1W, "
        "W-SUN, 1M, ME, 1Q or 1Y"
    )


def _get_unit_size(sizes: dict[str, int], unit: str) -> int:
    return next((size for names, size in sizes.items() if re.fullmatch(names, unit, re.I)), 0)


def _build_fixed_periods(step: int, last_weekday: str) -> PeriodGrids:
    if not last_weekday:
        return PeriodGrids(FixedFrequency(step, FIRST_MONDAY), FixedFrequency(step, FIRST_MONDAY))
    labels = FixedFrequency(step, FIRST_MONDAY + _WEEKDAY_NAMES.index(last_weekday) * DAY)
    return PeriodGrids(FixedFrequency(step, labels.origin + DAY - step), labels, is_anchored=True)


def _build_monthly_periods(month_count: int, unit: str) -> PeriodGrids:
    """As in pandas, YS-JUL starts in July and YE-JUN ends in June."""
    unit, _, month_name = unit.partition("-")
    is_end = unit in ("me", "qe", "ye")
    origin = MONTH_NAMES.index(month_name) + is_end if month_name else 0
    starts = MonthlyFrequency(month_count, origin, days=(1,), roll_direction=0, time_of_day=0)
    if is_end:
        ends = replace(starts, origin=origin + month_count - 1, days=(31,))
        return PeriodGrids(starts, ends, is_anchored=True)
    return PeriodGrids(starts, starts, is_anchored=unit in ("ms", "qs", "ys"))
