"""The plot of the table of `Forecaster.compute_effects`."""

import pandas as pd
from matplotlib.figure import Figure

from lagkernels.utils.plotting import format_label

_MAX_PANEL_COUNT, _MAX_BAR_COUNT = 12, 31


def average_effects(table: pd.DataFrame) -> "pd.Series[float]":
    """Return the mean effect over the series of `table`, indexed by source and value."""
    return table.groupby(["source", "value"], sort=False)["effect"].mean()


def plot_effects(figure: Figure, table: pd.DataFrame) -> None:
    """Draw a panel per source, with a bar for each of its values."""
    figure.suptitle("Mean effect, in the units of the series")
    groups = list(average_effects(table).groupby("source", sort=False))[:_MAX_PANEL_COUNT]
    panels = [(source, effects.droplevel("source")[:_MAX_BAR_COUNT]) for source, effects in groups]
    heights = [0.7 + 0.2 * len(effects) for _, effects in panels] or [1]
    figure.set_size_inches(8, 0.6 + sum(heights))
    grid = figure.add_gridspec(len(heights), height_ratios=heights)
    for index, (source, effects) in enumerate(panels):
        axes = figure.add_subplot(grid[index])
        axes.barh(range(len(effects)), effects.to_numpy())
        axes.set_yticks(range(len(effects)), list(map(format_label, effects.index)))
        axes.axvline(0, color="0.25", linewidth=0.8)
        axes.invert_yaxis()
        axes.set_title(format_label(source), loc="left", fontsize="medium")
