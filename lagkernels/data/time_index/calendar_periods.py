"""The seasonal periods that a calendar implies."""

import numpy as np
import pandas as pd

from lagkernels.data.time_index.frequency import (
    DAY,
    HOUR,
    WEEK,
    FixedFrequency,
    Grid,
    MonthlyFrequency,
)

MAX_PERIOD = 1500
MAX_PERIOD_COUNT = 2
_YEAR = 365.25 * DAY


def get_calendar_periods(grid: Grid) -> tuple[int, ...]:
    """Return the lengths in rows of the day, the week and the year.

    Args:
        grid: A grid of dates or durations.

    Returns:
        The two shortest that are whole numbers from 2 to `MAX_PERIOD`, in ascending order. The
        hour is a candidate too if the week exceeds `MAX_PERIOD`.
    """
    if isinstance(grid, MonthlyFrequency):
        lengths = [12 * len(grid.days) / grid.step]
    elif grid.slots is not None:
        week = len(grid.slots)
        day_count = len(np.unique(grid.slots * grid.step // DAY))
        lengths = [week / day_count, week, round(week * _YEAR / WEEK)]
    else:
        lengths = [DAY / grid.step, WEEK / grid.step, round(_YEAR / grid.step)]
        if WEEK / grid.step > MAX_PERIOD:
            lengths.append(HOUR / grid.step)
    periods = {int(length) for length in lengths if length % 1 == 0 and 2 <= length <= MAX_PERIOD}
    return tuple(sorted(periods)[:MAX_PERIOD_COUNT])


def infer_index_periods(index: pd.Index) -> tuple[int, ...]:
    """Return `get_calendar_periods` for the median step of an index; none unless it holds dates."""
    if not isinstance(index, pd.DatetimeIndex) or len(index) < 2:
        return ()
    step = index.to_series().diff().median() // pd.Timedelta(microseconds=1)
    return get_calendar_periods(FixedFrequency(step)) if step > 0 else ()
