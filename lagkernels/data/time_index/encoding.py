"""Conversion between integer ticks and dates, durations or numbers."""

from datetime import tzinfo
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from lagkernels.data.time_index.frequency import (
    DAY,
    HOUR,
    FixedFrequency,
    Grid,
    Ticks,
    has_exact_step,
    infer_frequency,
)
from lagkernels.utils.array_types import FloatArray, IntArray
from lagkernels.utils.formatting import format_count


class TimeEncoding(NamedTuple):
    """The meaning of ticks. The default is dates with no time zone.

    Attributes:
        zone: The time zone of dates.
        is_local: Whether ticks are local time in `zone` rather than UTC.
        scale: If set, times are numbers, and a tick is a number times `scale`.
        is_duration: Whether ticks are durations in microseconds.
    """

    zone: tzinfo | None = None
    is_local: bool = False
    scale: int | None = None
    is_duration: bool = False

    def decode_ticks(self, ticks: Ticks) -> pd.Index:
        """Return `ticks` as an index of dates, durations or numbers."""
        if self.scale:
            return pd.Index(ticks if self.scale == 1 else ticks / self.scale)
        if self.is_duration:
            return pd.TimedeltaIndex(ticks.astype("m8[us]"))
        dates = pd.DatetimeIndex(ticks.astype("M8[us]"))
        if self.zone is None:
            return dates
        if self.is_local:
            return dates.tz_localize(self.zone, np.ones(len(dates), bool), "shift_forward")
        return dates.tz_localize("UTC").tz_convert(self.zone)

    def format_tick(self, tick: np.int64) -> str:
        """Return the decoded `tick` as text for a message."""
        return str(self.decode_ticks(np.array([tick])).astype(str)[0])

    def format_step(self, grid: Grid) -> str:
        """Return the step of `grid` as text, such as "15 minutes" or "0.5 steps"."""
        return format_count(grid.step / self.scale, "step") if self.scale else str(grid)


class TimeColumn(NamedTuple):
    """The time of each source row.

    Attributes:
        ticks: [rows]; in UTC for dates with a time zone.
        local_ticks: [rows], in local time.
        encoding: The meaning of `ticks`.
    """

    ticks: Ticks
    local_ticks: Ticks
    encoding: TimeEncoding

    @classmethod
    def from_ticks(cls, ticks: Ticks, encoding: TimeEncoding) -> Self:
        """Wrap `ticks` that have no UTC offset."""
        return cls(ticks, ticks, encoding)

    @classmethod
    def from_dates(cls, dates: pd.DatetimeIndex) -> Self:
        """Encode `dates`. Raises ValueError if their step needs nanosecond resolution."""
        _validate_resolution(dates)
        local_ticks = dates.tz_localize(None).to_numpy("M8[us]").view(np.int64)
        utc = local_ticks if dates.tz is None else dates.tz_convert(None).to_numpy("M8[us]")
        return cls(utc.view(np.int64), local_ticks, TimeEncoding(dates.tz))

    @classmethod
    def from_durations(cls, durations: pd.TimedeltaIndex) -> Self:
        """Encode `durations`. Raises ValueError if their step needs nanosecond resolution."""
        _validate_resolution(durations)
        ticks = durations.to_numpy("m8[us]").view(np.int64)
        return cls.from_ticks(ticks, TimeEncoding(is_duration=True))

    @classmethod
    def from_numbers(cls, values: FloatArray | IntArray) -> Self:
        """Encode finite `values` [rows], scaled by a power of 10 unless they are integers."""
        digit_count = len(str(int(abs(values).max())))
        decimal_count = max(13 - digit_count, 6 if digit_count < 12 else 1)
        scale = 1 if (values % 1 == 0).all() else 10**decimal_count
        return cls.from_ticks(np.rint(values * scale).astype(np.int64), TimeEncoding(scale=scale))

    def infer_grids(
        self, rows_by_id: list[IntArray], *, allow_weekday_anchor: bool
    ) -> tuple[Ticks, TimeEncoding, list[Grid]]:
        """Infer the grids, in UTC or in local time.

        Across a daylight saving change, hours are evenly spaced in UTC, but days and working hours
        in local time.

        Args:
            rows_by_id: The row indices of each id.
            allow_weekday_anchor: As for `infer_frequency`.

        Returns:
            The ticks [rows] that the grids apply to, their encoding, and a grid per id.

        Raises:
            ValueError: If the times have no regular step.
        """
        is_dated = not self.encoding.scale

        def infer_from_ticks(ticks: Ticks) -> list[Grid]:
            return infer_frequency(
                ticks, rows_by_id, is_dated=is_dated, allow_weekday_anchor=allow_weekday_anchor
            )

        ticks = _floor_daily_ticks(self.local_ticks, rows_by_id) if is_dated else self.local_ticks
        grids = infer_from_ticks(ticks)
        if self.encoding.zone is not None:
            grid = grids[0]
            # The time base with fewer distinct times of day is the regular one.
            local_count, utc_count = (len(pd.unique(t % DAY)) for t in (ticks, self.ticks))
            if isinstance(grid, FixedFrequency) and grid.slots is None and grid.step % DAY:
                is_local = local_count < utc_count and grid.step > HOUR
            else:
                is_local = local_count <= utc_count
            if not is_local:
                return self.ticks, self.encoding, infer_from_ticks(self.ticks)
        return ticks, self.encoding._replace(is_local=True), grids


def _validate_resolution(times: pd.DatetimeIndex | pd.TimedeltaIndex) -> None:
    """Ticks drop nanoseconds, which is harmless only if the step is much longer."""
    if times.unit != "ns":
        return
    nanoseconds = np.asarray(times.dropna().array.view("i8"))
    if (nanoseconds % 1000).any() and len(intervals := np.diff(np.unique(nanoseconds))):
        step = int(np.median(intervals))
        if step < 10_000 and step % 1000:
            raise ValueError(
                f"its step of {step:,} nanoseconds is not a multiple of the minimum step of 1 "
                "microsecond; replace the times by step numbers"
            )


def _floor_daily_ticks(ticks: Ticks, rows_by_id: list[IntArray]) -> Ticks:
    """Floor `ticks` to midnight if each id has at most one row a day, at irregular times."""
    sample = np.sort(pd.unique(ticks[max(rows_by_id, key=len)]))
    if len(pd.unique(sample % DAY)) < 3 or has_exact_step(np.diff(sample).astype(np.int64)):
        return ticks
    is_daily = all(np.diff(np.sort(ticks[rows] // DAY)).all() for rows in rows_by_id)
    return ticks // DAY * DAY if is_daily else ticks
