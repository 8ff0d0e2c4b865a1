"""The features of each term of the regression. Arrays are [series or 1, rows, ...]."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lagkernels.data.holiday_calendar import find_holidays
from lagkernels.forecaster.effects.encoding import Encoding
from lagkernels.utils.array_types import FloatArray, IntArray

DAY_OF_MONTH, YEARLY, HOLIDAYS = "day of month", "day of year", "holidays"
TIME_OF_YEAR = "time of year"
DAYS_PER_YEAR = 365.2425

_YEARLY_HARMONIC_COUNT = 10
_MIN_ROWS_FOR_TIME_OF_DAY = 8


class Term(NamedTuple):
    """Features that validation keeps or drops together.

    Attributes:
        source: The name of a covariate, or `DAY_OF_MONTH`, `YEARLY` or `HOLIDAYS`.
        kind: Which features of the source.
        is_covariate: Whether `source` is a column, which may have any name.
    """

    source: str
    kind: str
    is_covariate: bool = False

    @property
    def is_automatic(self) -> bool:
        """Whether the term is tried without a request."""
        return not self.is_covariate and self.source != HOLIDAYS


class Inputs(NamedTuple):
    """What is known of some rows without their targets.

    Attributes:
        covariates: [series or 1, rows] by name, with no missing value.
        days: [series or 1, rows], the local time in days since 1970; None without dates.
    """

    covariates: dict[str, FloatArray]
    days: FloatArray | None


class Design(NamedTuple):
    """Builds features from `Inputs`.

    Attributes:
        encodings: By the name of each covariate.
        region: The code of the holidays, or None.
        holiday_names: The holidays in the history.
        step_days: The length of a step in days; 0 without dates.
    """

    encodings: dict[str, Encoding]
    region: str | None
    holiday_names: list[str]
    step_days: float

    @property
    def lag_windows(self) -> tuple[int, ...]:
        """The numbers of previous rows whose means are features."""
        if not self.has_time_of_day:
            return 1, 4
        return tuple(round(day_count / self.step_days) for day_count in (1 / 8, 1, 3))

    @property
    def has_time_of_day(self) -> bool:
        """Whether a day has enough rows for an effect to vary within it."""
        return 0 < self.step_days * _MIN_ROWS_FOR_TIME_OF_DAY <= 1

    @property
    def month_count(self) -> int:
        """The calendar months in a step; 0 unless that is a whole number."""
        count = self.step_days * 12 / DAYS_PER_YEAR
        return round(count) if abs(count - round(count)) < 1e-9 else 0

    def list_terms(self) -> list[Term]:
        """Return the terms that apply, with the main effects before their refinements."""
        varying = [name for name, encoding in self.encodings.items() if encoding.scale]
        requested = [Term(name, "main", True) for name in varying]
        requested += [Term(HOLIDAYS, "main")] * bool(self.holiday_names)
        has_days = 0 < self.step_days <= 1
        terms = requested + [Term(n, "nonlinear", True) for n in varying if self.encodings[n].knots]
        if self.holiday_names:
            terms += [
                Term(HOLIDAYS, "names"),
                *[Term(HOLIDAYS, "adjacent")] * (not self.month_count),
            ]
        terms += [term._replace(kind="time of day") for term in requested if self.has_time_of_day]
        terms += [term._replace(kind="weekend") for term in requested if has_days]
        terms += [Term(name, "lagged", True) for name in varying]
        terms += [Term(name, TIME_OF_YEAR, True) for name in varying if has_days]
        terms += [Term(YEARLY, "main"), Term(DAY_OF_MONTH, "main")] * has_days
        # Without covariates, the ensemble's recent daily profile already follows the year.
        return terms + [Term(YEARLY, "time of day")] * (self.has_time_of_day and bool(varying))

    def build_features(self, term: Term, inputs: Inputs) -> FloatArray:
        """Return [series or 1, rows, features]."""
        if term.kind == "lagged":
            encoding = self.encodings[term.source]
            signal = encoding.compute_signal(inputs.covariates[term.source])
            means = [_compute_trailing_mean(signal, window) for window in self.lag_windows]
            basis = np.concatenate(list(map(encoding.expand_signal, means)), axis=-1)
            return _multiply_pairwise(basis, self._build_daily_basis(inputs, 1))
        if term.kind == "time of day":
            basis = self._build_basis(term, inputs)
            return _multiply_pairwise(basis, self._build_daily_basis(inputs, 3)[..., 1:])
        if term.kind == TIME_OF_YEAR:
            assert inputs.days is not None
            harmonics = _compute_harmonics(inputs.days / DAYS_PER_YEAR, 1)
            return _multiply_pairwise(self._build_basis(term, inputs), harmonics)
        if term.kind == "weekend":
            assert inputs.days is not None
            is_weekend = (inputs.days[..., None] + 3) % 7 >= 5  # 1970-01-01 was a Thursday.
            daily_basis = self._build_daily_basis(inputs, 2) * is_weekend
            return _multiply_pairwise(self._build_basis(term, inputs), daily_basis)
        if term.is_covariate:
            encoding = self.encodings[term.source]
            if encoding.categories:
                return encoding.compute_indicators(inputs.covariates[term.source])
            return self._build_basis(term, inputs)[..., : 1 if term.kind == "main" else None]
        return self._build_calendar_features(term, inputs)

    def count_holidays(self, days: FloatArray, names: Sequence[str] | None) -> FloatArray:
        """Return [..., names]: the holidays in the step from each of `days`; None is one total."""
        assert self.region is not None
        starts = np.floor(days).astype(np.int64)
        stops = starts + max(round(self.step_days), 1)
        if self.month_count:
            months = convert_to_months(days)
            starts, stops = (
                (months + offset).astype("M8[D]").astype(np.int64)
                for offset in (0, self.month_count)
            )
        by_name = find_holidays(self.region, *get_year_range(days))
        no_days = np.empty(0, np.int64)
        groups = [np.unique(np.concatenate([no_days, *by_name.values()]))]
        groups = groups if names is None else [by_name.get(name, no_days) for name in names]
        counts = [group.searchsorted(stops) - group.searchsorted(starts) for group in groups]
        return np.stack(counts, axis=-1).astype(np.float64)

    def _build_basis(self, term: Term, inputs: Inputs) -> FloatArray:
        """The few features of a source that are multiplied with the time of day, week or year."""
        if term.is_covariate:
            encoding = self.encodings[term.source]
            return encoding.expand_signal(encoding.compute_signal(inputs.covariates[term.source]))
        assert inputs.days is not None
        if term.source == HOLIDAYS:
            return self.count_holidays(inputs.days, None)
        return _compute_harmonics(inputs.days / DAYS_PER_YEAR, 3)

    def _build_daily_basis(self, inputs: Inputs, harmonic_count: int) -> FloatArray:
        """A constant, followed by the harmonics of the day if it has enough rows."""
        if inputs.days is None or not self.has_time_of_day:
            return np.ones((1, 1, 1))
        harmonics = _compute_harmonics(inputs.days, harmonic_count)
        return np.concatenate([np.ones_like(harmonics[..., :1]), harmonics], axis=-1)

    def _build_calendar_features(self, term: Term, inputs: Inputs) -> FloatArray:
        days = inputs.days
        assert days is not None
        if term.source == YEARLY:
            return _compute_harmonics(days / DAYS_PER_YEAR, _YEARLY_HARMONIC_COUNT)
        if term.source == DAY_OF_MONTH:
            # The last day of any month counts as the 31st.
            day_numbers = np.where(get_day_of_month(days + 1) == 1, 31, get_day_of_month(days))
            return np.asarray(day_numbers[..., None] == np.arange(1, 32), np.float64)
        if term.kind == "adjacent":
            shifts = max(self.step_days, 1) * np.array([-1, 1])
            return np.concatenate([self.count_holidays(days + s, None) for s in shifts], axis=-1)
        return self.count_holidays(days, self.holiday_names if term.kind == "names" else None)


def get_year_range(days: FloatArray) -> tuple[int, int]:
    """Return the year of the first of `days`, and the year after that of the last."""
    years = convert_to_months(np.array([days.min(), days.max()])).astype("M8[Y]")
    return int(years[0].astype(np.int64)) + 1970, int(years[1].astype(np.int64)) + 1971


def convert_to_months(days: FloatArray) -> NDArray[np.datetime64]:
    """Return the calendar month of each of `days` since 1970."""
    return np.floor(days).astype(np.int64).astype("M8[D]").astype("M8[M]")


def get_day_of_month(days: FloatArray) -> IntArray:
    """Return the day of the month, from 1, of `days` since 1970."""
    first_days = convert_to_months(days).astype("M8[D]").astype(np.int64)
    return np.floor(days).astype(np.int64) - first_days + 1


def _compute_harmonics(cycles: FloatArray, count: int) -> FloatArray:
    angles = 2 * np.pi * (cycles[..., None] % 1) * np.arange(1, count + 1)
    return np.concatenate([np.sin(angles), np.cos(angles)], axis=-1)


def _multiply_pairwise(left: FloatArray, right: FloatArray) -> FloatArray:
    products = left[..., :, None] * right[..., None, :]
    return products.reshape(*products.shape[:2], -1)


def _compute_trailing_mean(signal: FloatArray, window: int) -> FloatArray:
    """The mean of the `window` rows before each row. The first row stands for earlier ones."""
    totals = np.pad(signal, ((0, 0), (window + 1, 0)), mode="edge").cumsum(axis=1)
    return np.asarray((totals[:, window:-1] - totals[:, : -window - 1]) / window)
