"""The result of `Forecaster.backtest`."""

import os
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lagkernels import data
from lagkernels.data.io.table_adapter import TableType, convert_frame
from lagkernels.forecaster.backtest_plots import draw_backtest
from lagkernels.forecaster.scores import compute_scores
from lagkernels.utils import files, plotting


class BacktestRun(NamedTuple):
    """What `run_backtest` measured.

    Attributes:
        dataset: All rows.
        forecasts: As `Backtest.forecasts`, but with series indices and the column mase_scale.
        seconds: The time of all fits and forecasts, by model name.
        level: The level of the intervals, in percent.
    """

    dataset: data.Dataset
    forecasts: pd.DataFrame
    seconds: dict[str, float]
    level: float


class Backtest:
    """The forecasts and scores that `Forecaster.backtest` returns.

    Each frame is a pandas frame, or a polars or Arrow table if the input was one.
    """

    def __init__(
        self, run: BacktestRun, table_type: TableType | None, source_path: Path | None
    ) -> None:
        self._run, self._table_type, self._source_path = run, table_type, source_path

    def __repr__(self) -> str:
        return f"Backtest with the scores\n{self.scores}"

    @cached_property
    def forecasts(self) -> Any:
        """A row per series, origin and step.

        The columns are time, series, origin (the time of the last row of the history), step (from
        1), actual, and for each model NAME, `NAME-lo-LEVEL` and `NAME-hi-LEVEL`.
        """
        frame, layout = self._run.forecasts.drop(columns="mase_scale"), self._run.dataset.layout
        frame["series"] = self._get_series_names(frame["series"])
        time_columns = dict.fromkeys(("time", "origin"), layout.time_label)
        for name in time_columns:
            if layout.period_frequency and frame[name].dtype.kind == "M":
                frame[name] = frame[name].dt.to_period(layout.period_frequency)
        return convert_frame(frame, self._table_type, time_columns)

    @cached_property
    def scores(self) -> Any:
        """A row per model, with the columns model, mae, rmse, mase, coverage and seconds."""
        scores = self._compute_scores(np.zeros(len(self._run.forecasts), np.int64))
        scores["seconds"] = list(self._run.seconds.values())
        return convert_frame(scores.reset_index(drop=True), self._table_type, {})

    @cached_property
    def series_scores(self) -> Any:
        """A row per scored series and model: series, model, mae, rmse, mase and coverage."""
        scores = self._compute_scores(self._run.forecasts["series"]).dropna(subset="mae")
        scores.insert(0, "series", self._get_series_names(scores.index))
        return convert_frame(scores.reset_index(drop=True), self._table_type, {})

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Plot the actual values and each model's forecasts, for up to 12 series.

        Args:
            path: A PNG, SVG, PDF or JPEG file to write.

        Raises:
            ValueError: If `path` has another suffix, is the input or is not writable.
        """
        output_path = Path(path).expanduser()
        files.check_outputs([output_path], [self._source_path])
        files.write_files_atomically({output_path: self.render_plot(output_path)})

    def render_plot(self, path: Path) -> bytes:
        """Return the content of the file that `plot` writes."""
        dataset, forecasts, seconds, level = self._run
        draw = partial(draw_backtest, dataset, forecasts, list(seconds), level)
        return plotting.render_figure(draw, path)

    def _compute_scores(self, group_indices: Any) -> pd.DataFrame:
        """A row per group and model, indexed by the group."""
        _, forecasts, seconds, level = self._run
        scores = {name: compute_scores(forecasts, name, level, group_indices) for name in seconds}
        return pd.concat(scores, names=["model"]).reset_index("model").sort_index(kind="stable")

    def _get_series_names(self, series_indices: Any) -> pd.Index:
        return self._run.dataset.table.columns.take(series_indices)
