"""Assignment of source rows to the periods of `--frequency`."""

import logging
from typing import NamedTuple

import numpy as np
import pandas as pd

from lagkernels.data.io.column_roles import ParsedColumns
from lagkernels.data.time_index.encoding import TimeColumn, TimeEncoding
from lagkernels.data.time_index.frequency import (
    HOUR,
    FixedFrequency,
    Grid,
    MonthlyFrequency,
    Ticks,
    fit_monthly_grid,
    round_to_grid,
)
from lagkernels.data.time_index.periods import PeriodGrids, parse_frequency
from lagkernels.utils.array_types import BoolArray, IntArray

_log = logging.getLogger(__name__)

_MIN_OTHER_PERIOD_COUNT = 2


class Resampling(NamedTuple):
    """Per source row, the label of its period as a tick of `grid`, in `encoding`."""

    ticks: Ticks
    encoding: TimeEncoding
    grid: Grid


def resample_rows(
    columns: ParsedColumns, frequency: str, *, is_summed: bool
) -> tuple[ParsedColumns, Resampling]:
    """Assign each source row to the period that contains it.

    Args:
        columns: The parsed source.
        frequency: The value of `--frequency`.
        is_summed: Whether the rows of a period will be summed. If so, the rows of an incomplete
            first or last period are dropped.

    Returns:
        The remaining rows, and their periods.

    Raises:
        ValueError: If the source has no times, or `frequency` does not apply to their type.
    """
    if (times := columns.times) is None:
        raise ValueError("--frequency needs a column of times; name it with --time")
    periods = _build_periods(frequency, times.encoding)
    is_local = isinstance(periods.starts, MonthlyFrequency) or periods.starts.step > HOUR
    for use_local in () if periods.is_anchored else (is_local, False):
        ticks = times.local_ticks if use_local else times.ticks
        if grid := _find_exact_grid(periods.labels, ticks):
            return columns, Resampling(ticks, times.encoding._replace(is_local=use_local), grid)

    ticks = times.local_ticks if is_local else times.ticks
    encoding = times.encoding._replace(is_local=is_local)
    if not is_local:  # In UTC a repeated hour stays distinct, but the offset may be 30 minutes.
        utc_offset = int((times.local_ticks - times.ticks)[times.ticks.argmax()])
        assert isinstance(periods.starts, FixedFrequency)
        grid = FixedFrequency(periods.starts.step, periods.starts.origin - utc_offset)
        periods = PeriodGrids(grid, grid)
    indices = periods.find_period_indices(ticks)
    if is_summed and not (mask := _mask_complete_periods(periods, ticks, indices, encoding)).all():
        indices = indices[mask]
        columns = columns._replace(
            times=TimeColumn(times.ticks[mask], times.local_ticks[mask], times.encoding),
            ids=columns.ids[mask],
            values={name: values[mask] for name, values in columns.values.items()},
            covariates={
                n: c._replace(values=c.values[mask]) for n, c in columns.covariates.items()
            },
        )
    return columns, Resampling(periods.labels.compute_ticks(indices), encoding, periods.labels)


def _build_periods(frequency: str, encoding: TimeEncoding) -> PeriodGrids:
    """Return the periods in ticks of `encoding`. For numbers and durations, they start at 0."""
    periods = parse_frequency(frequency)
    option = f"--frequency {frequency}"
    if isinstance(periods, float):
        if not encoding.scale:
            raise ValueError(f"{option} has no unit; add one, such as {frequency}D or {frequency}h")
        step = round(periods * encoding.scale, 3)
        if not (1 <= step < 2**62 and step.is_integer()):
            raise ValueError(f"{option} is not a multiple of {1 / encoding.scale:g}")
        return PeriodGrids(FixedFrequency(int(step)), FixedFrequency(int(step)))
    if encoding.scale:
        raise ValueError(
            f"{option} needs dates, but the times are numbers; give a number without a unit, or "
            "name the column of dates with --time"
        )
    if not encoding.is_duration:
        return periods
    if periods.is_anchored or isinstance(periods.starts, MonthlyFrequency):
        raise ValueError(f"{option} needs dates; for durations give a step such as 1D")
    return PeriodGrids(FixedFrequency(periods.starts.step), FixedFrequency(periods.starts.step))


def _find_exact_grid(grid: Grid, ticks: Ticks) -> Grid | None:
    """Return a grid with the step of `grid` that contains all `ticks`, which keeps their phase."""
    ticks = np.sort(pd.unique(ticks))
    if isinstance(grid, FixedFrequency):
        grid = FixedFrequency(grid.step, int(ticks[-1] % grid.step))
    else:
        grid, _ = fit_monthly_grid(ticks, grid.step, allow_weekday_anchor=True)
    return grid if np.array_equal(round_to_grid(grid, ticks), ticks) else None


def _mask_complete_periods(
    periods: PeriodGrids, ticks: Ticks, period_indices: IntArray, encoding: TimeEncoding
) -> BoolArray:
    """Return False for the rows of an incomplete first or last period.

    A partial sum would look like a drop in level. A period is incomplete if the margin without
    rows at its outer end is at least twice as long as in every other period.
    """
    extents = pd.Series(ticks).groupby(period_indices).agg(["min", "max"])
    indices = extents.index.to_numpy()
    leading = extents["min"].to_numpy() - periods.starts.compute_ticks(indices)
    trailing = periods.starts.compute_ticks(indices + 1) - extents["max"].to_numpy()
    is_complete = np.ones(len(ticks), bool)
    for name, position, margins in ("first", 0, leading), ("last", -1, trailing):
        others = np.delete(margins, position)
        if len(others) >= _MIN_OTHER_PERIOD_COUNT and margins[position] >= max(2 * others.max(), 1):
            label = encoding.format_tick(periods.labels.compute_ticks(indices[[position]])[0])
            _log.warning("the %s period, %s, is incomplete, so its sum is dropped", name, label)
            is_complete &= period_indices != indices[position]
    return is_complete
