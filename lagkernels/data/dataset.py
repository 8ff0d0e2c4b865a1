"""Regular series, with the metadata that converts a forecast to the layout of the input."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from lagkernels.data.covariates import Covariate
from lagkernels.data.io.options import ReadOptions
from lagkernels.data.io.raw_table import deduplicate_names
from lagkernels.data.time_index.calendar_periods import get_calendar_periods
from lagkernels.data.time_index.encoding import TimeEncoding
from lagkernels.data.time_index.frequency import Grid, Ticks
from lagkernels.utils.array_types import IntArray


class Timeline(NamedTuple):
    """The time axis of one id: its `grid`, and the step index of its first forecast row."""

    grid: Grid
    end_index: int

    def compute_ticks(self, start: int, stop: int) -> Ticks:
        """Return the ticks [stop - start] of the steps at these offsets from `end_index`."""
        return self.grid.compute_ticks(self.end_index + np.arange(start, stop))


class Layout(NamedTuple):
    """The columns and the index of the input.

    Attributes:
        time_label: The label of the time column.
        ids: One row per id. In the wide layout, one row with no columns.
        value_labels: The labels of the value columns.
        series_indices: [series], indices into the flattened [ids, value columns]. A combination
            with no observed value is not a series.
        index_levels: The positions, in [time, *id columns], of the levels of the input's index.
        period_frequency: The frequency if the times were pandas periods, else None.
    """

    time_label: Hashable
    ids: pd.DataFrame
    value_labels: list[Hashable]
    series_indices: IntArray
    index_levels: list[int]
    period_frequency: str | None


@dataclass(frozen=True, eq=False)
class Dataset:
    """Series on a regular time grid, as returned by `read_series`.

    Attributes:
        table: float64 [rows, series], oldest row first, with NaN for missing values.
        ends: Per series, the exclusive end row of its history.
        step: The frequency, such as "15 minutes", "1 month" or "1 day, 5 a week".
        time_encoding: Converts the ticks of `timelines` to dates, durations or numbers.
        timelines: The time axis of each id. The wide layout has one.
        layout: The columns and the index of the input.
        read_options: The options that were passed to `read_series`.
        covariates: By column name, the values [ids, rows], which may continue after `ends`.
        allows_missing_future: Whether a covariate's missing values after `ends` are filled like
            earlier ones, as in a backtest, instead of being an error.
    """

    table: pd.DataFrame
    ends: list[int]
    step: str
    time_encoding: TimeEncoding
    timelines: list[Timeline]
    layout: Layout
    read_options: ReadOptions = field(default_factory=ReadOptions)
    covariates: dict[str, Covariate] = field(default_factory=dict)
    allows_missing_future: bool = False

    @property
    def names(self) -> list[str]:
        """A unique name per series: its column, its id, or "id/column"."""
        return list(self.table.columns)

    @property
    def calendar_periods(self) -> tuple[int, ...]:
        """The lengths in rows of up to two of the day, week and year; none if times are numbers."""
        return () if self.time_encoding.scale else get_calendar_periods(self.timelines[0].grid)

    def past(self, series: int = 0) -> pd.Index:
        """Return the times of a series' history, also if `table` is indexed by row number.

        Args:
            series: The position of the series in `names`.

        Returns:
            An index of length `ends[series]`.
        """
        if isinstance(self.table.index, pd.DatetimeIndex):
            return self.table.index[: self.ends[series]]
        return self._compute_times(series, -self.ends[series], 0)

    def future(self, horizon: int, series: int = 0) -> pd.Index:
        """Return the times that follow a series' history.

        Args:
            horizon: The number of steps.
            series: The position of the series in `names`.

        Returns:
            An index of length `horizon`.
        """
        return self._compute_times(series, 0, horizon)

    def frame(
        self,
        forecast: ArrayLike,
        bands: Mapping[float, tuple[ArrayLike, ArrayLike]] | None = None,
        quantiles: Mapping[float, ArrayLike] | None = None,
    ) -> pd.DataFrame:
        """Convert a forecast to a frame in the layout of the input.

        Args:
            forecast: [horizon, series].
            bands: Maps each level in percent to its lower and upper bounds, each [horizon, series].
            quantiles: Maps each probability to its quantile [horizon, series].

        Returns:
            `horizon` rows per id, with the time, the id columns, and each value column NAME
            followed by `NAME-lo-LEVEL`, `NAME-hi-LEVEL` and `NAME-q-PERCENT`. An index of the
            input is the index.

        Raises:
            ValueError: If `forecast` or a bound has another shape.
        """
        layout, horizon = self.layout, len(np.asarray(forecast))
        bands, quantiles = bands or {}, quantiles or {}
        suffixes = [f"-{side}-{level:g}" for level in bands for side in ("lo", "hi")]
        suffixes += [f"-q-{100 * probability:.12g}" for probability in quantiles]
        column_names = self._build_column_names(suffixes)
        arrays = [forecast, *chain(*bands.values()), *quantiles.values()]
        blocks = [self._reshape_to_layout(array, horizon) for array in arrays]
        values = pd.DataFrame(np.stack(blocks, axis=-1).reshape(len(blocks[0]), -1))

        future_ticks = {line: line.compute_ticks(0, horizon) for line in set(self.timelines)}
        ticks = np.concatenate([future_ticks[timeline] for timeline in self.timelines])
        times = self.time_encoding.decode_ticks(ticks)
        if layout.period_frequency and isinstance(times, pd.DatetimeIndex):
            times = times.to_period(layout.period_frequency)
        ids = layout.ids.iloc[np.arange(len(layout.ids)).repeat(horizon)].reset_index(drop=True)
        frame = pd.concat([times.to_frame(index=False), ids, values], axis=1, ignore_index=True)
        labels = [layout.time_label, *ids.columns, *column_names]
        if levels := layout.index_levels:
            frame = frame.set_index(levels).rename_axis([labels[i] for i in levels])
        return frame.set_axis([labels[int(i)] for i in frame.columns], axis=1)

    def _build_column_names(self, suffixes: Sequence[str]) -> list[Hashable]:
        """Return each value label followed by its band names, which are renamed on a collision."""
        layout, labels = self.layout, self.layout.value_labels
        input_names = [*{*map(str, [layout.time_label, *layout.ids.columns, *labels])}]
        band_names = [f"{label}{suffix}" for label in labels for suffix in suffixes]
        unique_names = iter(deduplicate_names(input_names + band_names)[len(input_names) :])
        return [name for label in labels for name in (label, *islice(unique_names, len(suffixes)))]

    def _compute_times(self, series: int, start: int, stop: int) -> pd.Index:
        id_index = int(self.layout.series_indices[series]) // len(self.layout.value_labels)
        return self.time_encoding.decode_ticks(self.timelines[id_index].compute_ticks(start, stop))

    def _reshape_to_layout(self, forecast: ArrayLike, horizon: int) -> np.ndarray:
        """Convert [horizon, series] to [ids * horizon, value columns]."""
        values, layout = np.asarray(forecast), self.layout
        if values.shape != (horizon, len(self.ends)):
            raise ValueError(
                f"the forecast has shape {list(values.shape)}; expected {[horizon, len(self.ends)]}"
            )
        padded = np.full((horizon, len(layout.ids), len(layout.value_labels)), np.nan)
        padded.reshape(horizon, -1)[:, layout.series_indices] = values
        return padded.swapaxes(0, 1).reshape(-1, len(layout.value_labels))
