"""Regular time grids, and their inference from timestamps.

Times are integer ticks: microseconds since 1970 for dates. A grid numbers its points with step
indices. `find_step_indices` rounds ticks to step indices, and `compute_ticks` is the inverse.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import TypeVar

import numpy as np
import pandas as pd

from lagkernels.utils.array_types import BoolArray, IntArray
from lagkernels.utils.formatting import format_count

Ticks = IntArray
T = TypeVar("T")

SECOND = 1_000_000
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
WEEK = 7 * DAY
FIRST_MONDAY = 4 * DAY  # 1970-01-05
_MEAN_MONTH = 30.436875 * DAY
_UNITS = {"week": WEEK, "day": DAY, "hour": HOUR, "minute": MINUTE, "second": SECOND}
_ROUND_STEPS = np.array(
    [count * 10**power for power in range(6) for count in (1, 2, 5)]
    + [count * unit for unit in (SECOND, MINUTE) for count in (1, 2, 3, 5, 10, 15, 20, 30)]
    + [count * HOUR for count in (1, 2, 3, 4, 6, 8, 12, 24, 168, 336)]
)
_MIN_MATCH_RATIO = 0.85  # The fraction of the intervals or ticks that must fit a grid.
_PHASE_SAMPLE_SIZE = 25  # The number of newest ticks that determine the phase.


@dataclass(frozen=True)
class FixedFrequency:
    """A grid with a fixed step.

    Attributes:
        step: The step in ticks.
        origin: The tick from which steps and weeks are counted.
        slots: The steps of each week that belong to the grid; None includes all.
    """

    step: int
    origin: int = 0
    slots: IntArray | None = field(default=None, compare=False)

    def find_step_indices(self, ticks: Ticks) -> IntArray:
        """Return the step index of the grid point nearest to each of `ticks`."""
        step_indices = (ticks - self.origin + self.step // 2) // self.step
        if self.slots is None:
            return step_indices
        weeks, slots = np.divmod(step_indices, WEEK // self.step)
        return np.asarray(weeks * len(self.slots) + np.searchsorted(self.slots, slots))

    def compute_ticks(self, step_indices: IntArray) -> Ticks:
        """Return the tick of the grid point at each of `step_indices`."""
        if self.slots is None:
            return self.origin + step_indices * self.step
        weeks, slot_indices = np.divmod(step_indices, len(self.slots))
        return np.asarray(self.origin + weeks * WEEK + self.slots[slot_indices] * self.step)

    def __str__(self) -> str:
        unit = next((unit for unit, size in _UNITS.items() if self.step % size == 0), "second")
        text = format_count(self.step / _UNITS[unit], unit)
        return text if self.slots is None else f"{text}, {len(self.slots)} a week"


@dataclass(frozen=True)
class MonthlyFrequency:
    """A grid of calendar days.

    Attributes:
        step: The step in months.
        origin: The month of step index 0, counted from January 1970.
        days: The days of the month. 31 is the last day of any month.
        roll_direction: 1 or -1 moves a day forward or backward to a working day; 0 keeps it.
        time_of_day: The ticks since midnight.
        weekday: If set (0 is Monday), days roll to this weekday: day 15 gives the third one.
    """

    step: int
    origin: int
    days: tuple[int, ...]
    roll_direction: int
    time_of_day: int
    weekday: int | None = None

    def find_step_indices(self, ticks: Ticks) -> IntArray:
        """Return the step index of the grid point nearest to each of `ticks`."""
        elapsed = ticks - _compute_origin_tick(self)
        return np.asarray(np.rint(elapsed * (len(self.days) / self.step / _MEAN_MONTH)), np.int64)

    def compute_ticks(self, step_indices: IntArray) -> Ticks:
        """Return the tick of the grid point at each of `step_indices`."""
        cycles, day_indices = np.divmod(step_indices, len(self.days))
        months = (self.origin + cycles * self.step).astype("M8[M]")
        days = months.astype("M8[D]") + np.take(self.days, day_indices) - 1
        days = np.minimum(days, (months + 1).astype("M8[D]") - 1)
        if self.roll_direction:
            mask = np.arange(7) < 5 if self.weekday is None else np.arange(7) == self.weekday
            is_forward = self.roll_direction > 0
            days = np.busday_offset(days, 0, "forward" if is_forward else "backward", mask)
        return np.asarray(days.astype(np.int64) * DAY + self.time_of_day)

    def __str__(self) -> str:
        if len(self.days) > 1:
            return f"{len(self.days)} a month"
        if self.step % 12:
            return format_count(self.step, "month")
        return format_count(self.step // 12, "year")


Grid = FixedFrequency | MonthlyFrequency


def infer_frequency(
    ticks: Ticks, rows_by_id: list[IntArray], *, is_dated: bool, allow_weekday_anchor: bool
) -> list[Grid]:
    """Infer one step for all ids, and a phase for each.

    Args:
        ticks: [rows].
        rows_by_id: The row indices of each id.
        is_dated: Whether the ticks are microseconds rather than scaled numbers.
        allow_weekday_anchor: Whether to consider monthly grids such as third Fridays.

    Returns:
        A grid per id.

    Raises:
        ValueError: If no id has two distinct ticks, or the ticks have no regular step.
    """
    intervals, samples = _collect_intervals(ticks, rows_by_id)
    if not len(intervals):
        raise ValueError("no series has two different times, so the step cannot be inferred")
    modal_step, is_exact = _compute_mode(intervals), has_exact_step(intervals)
    if is_dated and modal_step >= 9 * DAY:
        # Over a short span, steps of exactly 4 or 13 weeks also stay on one week of the month.
        allow_weekday_anchor = allow_weekday_anchor and bool((intervals % modal_step).any())
        if monthly_grids := _infer_monthly_grids(
            ticks,
            samples,
            intervals,
            require_match=is_exact,
            allow_weekday_anchor=allow_weekday_anchor,
        ):
            return monthly_grids
    step = modal_step if is_exact else _estimate_step(intervals, is_dated)
    grids = _fit_samples(lambda s: FixedFrequency(step, _infer_origin(s, step, is_dated)), samples)
    if is_dated and step >= SECOND and DAY % step == 0 and (intervals > 1.5 * step).any():
        if len(set(grids)) == 1:
            steps = [grids[0].find_step_indices(pd.unique(ticks))]
        else:
            steps = [g.find_step_indices(ticks[r]) for g, r in zip(grids, rows_by_id, strict=True)]
        slots = _infer_weekly_slots(np.concatenate(steps), DAY // step)
        grids = [replace(grid, slots=slots) for grid in grids]
    return list(grids)


def has_exact_step(intervals: Ticks) -> bool:
    """Return whether most of the positive `intervals` are multiples of their mode."""
    modal_step = _compute_mode(intervals)
    match_ratio = np.mean(intervals % modal_step == 0)
    return bool(match_ratio >= _MIN_MATCH_RATIO and np.mean(intervals == modal_step) > 0.1)


def fit_monthly_grid(
    ticks: Ticks, step: int, days: tuple[int, ...] = (), *, allow_weekday_anchor: bool = False
) -> tuple[MonthlyFrequency, float]:
    """Select the monthly grid that contains the most of the newest dates.

    Args:
        ticks: The sorted ticks of one id.
        step: The step in months.
        days: The days of the month; empty tries the last, the modal and the first day.
        allow_weekday_anchor: Whether to consider grids such as third Fridays.

    Returns:
        The grid, and the fraction of those dates that it contains.
    """
    ticks = ticks[-_PHASE_SAMPLE_SIZE:]
    origin = _compute_mode(ticks.astype("M8[us]").astype("M8[M]").astype(np.int64) % step)
    modal_day, time_of_day = _compute_mode(_get_days_of_month(ticks)), _compute_mode(ticks % DAY)
    candidates = [
        MonthlyFrequency(step, origin, candidate_days, direction, time_of_day)
        for direction in (0, 1, -1)
        for candidate_days in ([days] if days else [(31,), (modal_day,), (1,)])
    ]
    if allow_weekday_anchor:
        weekday = _compute_mode((ticks - FIRST_MONDAY) // DAY % 7)
        candidates += [
            MonthlyFrequency(step, origin, (day,), direction, time_of_day, weekday)
            for day, direction in ((1, 1), (8, 1), (15, 1), (22, 1), (31, -1))
        ]
    scored_grids = []
    for grid in candidates:
        match_ratio = float(np.mean(round_to_grid(grid, ticks) // DAY == ticks // DAY))
        if match_ratio == 1:
            return grid, match_ratio
        if grid.weekday is None or match_ratio >= _MIN_MATCH_RATIO:
            scored_grids.append((grid, match_ratio))
    return max(scored_grids, key=lambda pair: pair[1])


def round_to_grid(grid: Grid, ticks: Ticks) -> Ticks:
    """Return the tick of the point of `grid` nearest to each of `ticks`."""
    return grid.compute_ticks(grid.find_step_indices(ticks))


@lru_cache(maxsize=64)
def _compute_origin_tick(grid: MonthlyFrequency) -> int:
    return int(grid.compute_ticks(np.zeros(1, np.int64))[0])


def _collect_intervals(ticks: Ticks, rows_by_id: list[IntArray]) -> tuple[Ticks, list[bytes]]:
    """Return the positive intervals within all ids, and the bytes of each id's newest ticks."""
    intervals, count, samples = np.empty(len(ticks), np.int64), 0, []
    for rows in rows_by_id:
        id_ticks = np.sort(ticks[rows], kind="stable")  # Linear time if they are sorted already.
        differences = id_ticks[1:] - id_ticks[:-1]
        differences = differences[differences > 0]
        intervals[count : count + len(differences)] = differences
        count += len(differences)
        samples.append(id_ticks[-_PHASE_SAMPLE_SIZE:].tobytes())
    return intervals[:count], samples


def _fit_samples(fit: Callable[[Ticks], T], samples: list[bytes]) -> list[T]:
    """Fit each distinct sample once, since the series of a catalogue mostly share their dates."""
    fits = {sample: fit(np.frombuffer(sample, np.int64)) for sample in set(samples)}
    return [fits[sample] for sample in samples]


def _compute_mode(values: IntArray) -> int:
    distinct_values, counts = np.unique(values, return_counts=True)
    return int(distinct_values[counts.argmax()])


def _estimate_step(intervals: Ticks, is_dated: bool) -> int:
    """Return the step of ticks that jitter, or whose modal interval spans several steps."""
    gcd, median = int(np.gcd.reduce(intervals)), np.quantile(intervals, 0.5, method="lower")
    step = round(float(intervals[abs(intervals / median - 1) < 0.4].mean()))
    round_step = int(_ROUND_STEPS[abs(_ROUND_STEPS - step).argmin()])
    if is_dated and abs(round_step / step - 1) < 0.1:
        step = round_step
    multiples = np.maximum(np.rint(intervals / step), 1)
    if median > 4 * gcd and np.mean(abs(intervals / step - multiples) < 0.3) >= _MIN_MATCH_RATIO:
        return step
    if median <= 10 * gcd:
        return gcd
    raise ValueError(
        "its times are not evenly spaced; give a step with --frequency and combine the rows of a "
        "step with --duplicates, or pass --as-is to treat each row as one step"
    )


def _infer_origin(ticks: Ticks, step: int, is_dated: bool) -> int:
    """Use the modal phase of the newest ticks, or phase 0 if they jitter around it."""
    phases = (ticks[-_PHASE_SAMPLE_SIZE:] - FIRST_MONDAY) % step
    phase = _compute_mode(phases)
    if 2 * np.sum(phases == phase) <= len(phases):
        is_near_zero = np.median(np.minimum(phases, step - phases)) < 0.2 * step
        phase = 0 if is_dated and is_near_zero else int(phases[-1])
    return FIRST_MONDAY + phase


def _infer_weekly_slots(step_indices: IntArray, steps_per_day: int) -> IntArray | None:
    """Return the used steps of the week, or None if no weekday or time of day is always unused."""
    unused_days, p_value, _ = _find_unused_phases(np.unique(step_indices // steps_per_day), 7)
    is_weekend = list(np.flatnonzero(unused_days)) == [5, 6]
    if p_value > (0.1 if is_weekend else 1e-3):
        unused_days[:] = False
    unused_times, p_value, cycle_count = _find_unused_phases(np.unique(step_indices), steps_per_day)
    if p_value > 1e-3 or cycle_count < 2:
        unused_times[:] = False
    if not (unused_days.any() or unused_times.any()):
        return None
    return np.flatnonzero(np.outer(~unused_days, ~unused_times))


def _find_unused_phases(step_indices: IntArray, period: int) -> tuple[BoolArray, float, float]:
    """Find the phases modulo `period` that the sorted, distinct `step_indices` never have.

    Returns their mask [period], the probability that random gaps explain them, and the mean number
    of times that each is skipped.
    """
    span = step_indices[-1] - step_indices[0] + 1
    is_in_remainder = (np.arange(period) - step_indices[0]) % period < span % period
    expected_counts = span // period + is_in_remainder
    is_unused = (np.bincount(step_indices % period, minlength=period) == 0) & (expected_counts > 0)
    skip_count = expected_counts[is_unused].sum()
    gap_probability = (span - skip_count - len(step_indices) + 1) / (span - skip_count + 2)
    return is_unused, gap_probability**skip_count, skip_count / max(is_unused.sum(), 1)


def _infer_monthly_grids(
    ticks: Ticks,
    samples: list[bytes],
    intervals: Ticks,
    *,
    require_match: bool,
    allow_weekday_anchor: bool,
) -> list[Grid] | None:
    """Return a monthly grid per id, or None if a fixed step, such as four weeks, fits better."""
    months = np.rint(intervals / _MEAN_MONTH).astype(np.int64)
    is_whole_months = (months > 0) & (abs(intervals - months * _MEAN_MONTH) < WEEK)
    fit_grid: Callable[[Ticks], tuple[MonthlyFrequency, float]]
    if np.median(intervals) < 20 * DAY:
        days = _get_days_of_month(pd.unique(ticks))
        if len(distinct_days := np.unique(np.where(days >= 28, 31, days))) not in (2, 3):
            return None
        fit_grid = partial(fit_monthly_grid, step=1, days=tuple(map(int, distinct_days)))
        require_match = True
    elif is_whole_months.mean() >= _MIN_MATCH_RATIO:
        step = _compute_mode(months[months > 0])
        if np.mean(months % step == 0) < _MIN_MATCH_RATIO:
            step = int(np.gcd.reduce(months))
        fit_grid = partial(fit_monthly_grid, step=step, allow_weekday_anchor=allow_weekday_anchor)
    else:
        return None
    grids, match_ratios = zip(*_fit_samples(fit_grid, samples), strict=True)
    return None if require_match and np.mean(match_ratios) < _MIN_MATCH_RATIO else list(grids)


def _get_days_of_month(ticks: Ticks) -> IntArray:
    days = (ticks // DAY).astype("M8[D]")
    return np.asarray((days - days.astype("M8[M]")).astype(np.int64) + 1)
