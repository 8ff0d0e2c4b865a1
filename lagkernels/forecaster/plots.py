"""The plot of a forecast."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from lagkernels.forecaster.result import Forecast
from lagkernels.utils import plotting
from lagkernels.utils.array_types import FloatArray

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MAX_PANEL_COUNT = 12
_HISTORY_COLOR, _FORECAST_COLOR = "0.25", "tab:blue"


def render_forecast(forecast: Forecast, path: Path) -> bytes:
    """Return the plot of `forecast` in the image format that the suffix of `path` names."""
    return plotting.render_figure(partial(draw_forecast, forecast), path)


def draw_forecast(forecast: Forecast, figure: "Figure") -> None:
    """Draw one panel per series on `figure`, for at most 12 evenly spaced series."""
    names = forecast.dataset.names
    draw_panels(figure, names, range(len(names)), partial(_draw_panel, forecast))


def draw_panels(
    figure: "Figure",
    names: Sequence[str],
    series_indices: Sequence[int],
    draw_panel: Callable[["Axes", int], None],
) -> None:
    """Call `draw_panel` for at most 12 evenly spaced `series_indices`; add titles and a legend."""
    series_count = len(series_indices)
    panel_count = min(series_count, _MAX_PANEL_COUNT)
    column_count = 1 if panel_count <= 3 else 2
    row_count = math.ceil(panel_count / column_count)
    figure.set_size_inches(7 + 3 * column_count, 2 + 1.9 * row_count)
    positions = np.linspace(0, series_count - 1, panel_count).round().astype(int).tolist()
    for panel_number, series in enumerate((series_indices[i] for i in positions), 1):
        axes = figure.add_subplot(row_count, column_count, panel_number)
        draw_panel(axes, series)
        axes.set_title(plotting.format_label(names[series]), loc="left", fontsize="medium")
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", alpha=0.25)
    handles, labels = figure.axes[0].get_legend_handles_labels()
    entries = dict(zip(labels, handles, strict=True))  # One per label.
    figure.legend(entries.values(), entries, loc="outside lower center", ncols=6, frameon=False)
    if panel_count < series_count:
        figure.suptitle(f"{panel_count} of {series_count:,} series")


def convert_to_axis_units(times: pd.Index) -> pd.Index:
    """Return durations as hours, since Matplotlib has no axis for them, and other times as is."""
    return times.total_seconds() / 3600 if isinstance(times, pd.TimedeltaIndex) else times


def format_time_axis(axes: "Axes", times: pd.Index) -> None:
    """Set the ticks of the x axis for the type of `times`."""
    from matplotlib import dates, ticker

    if isinstance(times, pd.TimedeltaIndex):
        axes.set_xlabel("hours")
    elif isinstance(times, pd.DatetimeIndex):
        locator = dates.AutoDateLocator(times.tz, minticks=3, maxticks=8)  # type: ignore[no-untyped-call]
        axes.xaxis.set_major_locator(locator)
        formatter = dates.ConciseDateFormatter(locator, times.tz)  # type: ignore[no-untyped-call]
        # By default days are bare numbers, under the name of the last tick's month.
        formatter.formats[2] = formatter.zero_formats[2] = "%b-%d"
        formatter.offset_formats[2] = "%Y"
        axes.xaxis.set_major_formatter(formatter)
    else:
        axes.xaxis.set_major_locator(ticker.MaxNLocator("auto", integer=True))


def draw_observed_values(axes: "Axes", times: pd.Index, values: FloatArray, label: str) -> None:
    """Draw `values` as a line. One between two NaNs has no line segment, so it gets a marker."""
    missing_mask = np.pad(np.isnan(values), 1, constant_values=True)
    axes.plot(
        convert_to_axis_units(times),
        values,
        ".-",
        color=_HISTORY_COLOR,
        linewidth=1,
        markevery=(missing_mask[:-2] & missing_mask[2:]).tolist(),
        label=label,
    )


def _draw_panel(forecast: Forecast, axes: "Axes", series: int) -> None:
    dataset, horizon = forecast.dataset, len(forecast.values)
    history_times = dataset.past(series)[-max(4 * horizon, 60) :]
    history = dataset.table.iloc[: dataset.ends[series], series].to_numpy()[-len(history_times) :]
    format_time_axis(axes, history_times)
    draw_observed_values(axes, history_times, history, "history")
    history_times = convert_to_axis_units(history_times)
    forecast_times = convert_to_axis_units(dataset.future(horizon, series))
    # Start at the last observed row, so that a horizon of 1 has a line and a band too.
    times = history_times[-1:].append(forecast_times)
    marker = "." if horizon <= 12 else ""
    line = np.r_[history[-1], forecast.values[:, series]]
    axes.plot(
        times,
        line,
        color=_FORECAST_COLOR,
        marker=marker,
        markevery=slice(1, None),
        label="forecast",
    )
    for i, (level, band) in enumerate(forecast.bands.items()):
        edges = (np.r_[history[-1], edge[:, series]] for edge in band)
        axes.fill_between(
            times,
            *edges,
            color=_FORECAST_COLOR,
            alpha=0.25 / (1 + i),
            linewidth=0,
            label=f"{level:g}%",
        )
    axes.set_xlim(history_times[0], forecast_times[-1])  # includes leading missing values
