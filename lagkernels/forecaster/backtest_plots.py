"""The plot of a backtest."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import pandas as pd

from lagkernels import data
from lagkernels.forecaster import plots
from lagkernels.forecaster.scores import get_band_names

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MIN_ROW_COUNT = 60


def draw_backtest(
    dataset: data.Dataset,
    forecasts: pd.DataFrame,
    model_names: Sequence[str],
    level: float,
    figure: "Figure",
) -> None:
    """Draw the actual values, each model's forecasts and the first model's intervals.

    Args:
        dataset: All rows.
        forecasts: As in `BacktestRun`.
        model_names: The columns of `forecasts` to draw.
        level: The level of the intervals, in percent.
        figure: An empty figure.
    """

    def draw_panel(axes: "Axes", series: int) -> None:
        rows = forecasts[forecasts["series"] == series]
        is_as_is = dataset.read_options.as_is
        times = dataset.table.index if is_as_is else dataset.past(series)
        actual = dataset.table.iloc[: len(times), series].to_numpy()
        origin_row = int((times == rows["origin"].iloc[0]).argmax())
        start = max(min(origin_row - 2 * rows["step"].max(), len(times) - _MIN_ROW_COUNT), 0)
        plots.format_time_axis(axes, times)
        plots.draw_observed_values(axes, times[start:], actual[start:], "actual")
        for _, steps in rows.groupby("origin"):
            step_times = plots.convert_to_axis_units(pd.Index(steps["time"]))
            marker = "." if len(steps) <= 12 else ""
            for index, name in reversed(list(enumerate(model_names))):
                axes.plot(
                    step_times, steps[name], f"C{index}", marker=marker, linewidth=1.2, label=name
                )
            lower, upper = (steps[name] for name in get_band_names(model_names[0], level))
            label = f"{model_names[0]}, {level:g}%"
            axes.fill_between(
                step_times, lower, upper, color="C0", alpha=0.2, linewidth=0, label=label
            )

    scored_series = forecasts["series"][forecasts["actual"].notna()].unique().tolist()
    plots.draw_panels(figure, dataset.names, scored_series, draw_panel)
