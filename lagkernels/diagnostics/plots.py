"""The plot of each table of an `Explanation`. `PLOTS[name](figure, table)` draws one."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.ticker import LogLocator, MaxNLocator

from lagkernels.diagnostics.effect_plots import plot_effects
from lagkernels.diagnostics.lookback_analysis import power_law
from lagkernels.utils.plotting import format_label

_POSITION_LABEL = "history position (0 is the newest)"
_MAX_LINE_COUNT, _MAX_TICK_COUNT = 10, 30


def _plot_matrix(title: str, figure: Figure, table: pd.DataFrame, signed: bool = True) -> None:
    (axes,) = _create_panels(figure, title, size=(8, 5))
    # Clip the colour range, so that a few large weights do not compress it.
    color_limit = float(np.quantile(table.abs(), 0.995)) or 1.0
    colormap, color_min = ("RdBu_r", -color_limit) if signed else ("magma", 0.0)
    image = _draw_heatmap(axes, table, cmap=colormap, vmin=color_min, vmax=color_limit)
    figure.colorbar(image, extend="both" if signed else "max")
    axes.set(xlabel=_POSITION_LABEL, ylabel="forecast step")
    # With a long lookback the spine would hide the last column, which is often the largest.
    axes.spines[:].set_position(("outward", 3))


def _plot_importance(figure: Figure, table: pd.DataFrame) -> None:
    (axes,) = _create_panels(figure, "History importance", size=(8, 4))
    if table.shape[1] > _MAX_LINE_COUNT:
        low, high = table.quantile([0.1, 0.9], axis=1).to_numpy()
        axes.fill_between(table.index, low, high, alpha=0.3, label="middle 80% of the series")
        table = table.mean(axis=1).to_frame("mean")
    _draw_lines(axes, table, xlabel=_POSITION_LABEL, ylabel="mean magnitude over forecast steps")
    if table.max().max() > 20 * np.median(table) > 0:  # the last position often dominates
        _set_log_scale(axes, "y", base=10)
    else:
        axes.set_ylim(0)


def _plot_scales(figure: Figure, table: pd.DataFrame) -> None:
    scales = table["magnitude"].groupby("scale")
    panels = _create_panels(figure, "Learned scales", column_count=len(scales))
    for axes, (scale, values) in zip(panels, scales, strict=True):
        side = "output" if scale == "alpha" else "input"
        by_layer = values.droplevel("scale").unstack("layer")
        _draw_lines(
            axes, by_layer, xlabel=f"{side} position (1 is the earliest)", ylabel=f"mean |{scale}|"
        )


def _plot_errors(figure: Figure, table: pd.DataFrame) -> None:
    (axes,) = _create_panels(figure, "Test error at each step", size=(8, 4))
    errors = table.rename(columns=str.upper)
    _draw_lines(axes, errors, xlabel="forecast step", ylabel="error (standardised)", ylim=0)


def _plot_bds(figure: Figure, table: pd.DataFrame) -> None:
    (axes,) = _create_panels(figure, "BDS statistic of the test residuals", size=(8, 5))
    axes.axvspan(-1.96, 1.96, color="grey", alpha=0.3, label="95% range for independent residuals")
    axes.plot(table.to_numpy(), range(len(table)), "o", label=list(table.columns))
    _label_series(axes, table.index)
    axes.set(xlabel="BDS statistic", ylim=(len(table) - 0.5, -0.5))
    figure.legend(loc="outside lower center", ncols=3, fontsize="small")


def _plot_structures(figure: Figure, table: pd.DataFrame) -> None:
    layers, bases, _ = table.index[-1]
    panels = _create_panels(
        figure, "Shared structures, before the softmax", layers, bases, (3, 2.9)
    )
    color_limit = table.abs().max().max()
    for axes, (key, basis) in zip(panels, table.groupby(["layer", "basis"]), strict=True):
        image = _draw_heatmap(
            axes, basis.droplevel([0, 1]), cmap="RdBu_r", vmin=-color_limit, vmax=color_limit
        )
        axes.set(title="layer {}, basis {}".format(*key), xlabel="from patch", ylabel="to patch")
    figure.colorbar(image, ax=panels)


def _plot_priors(figure: Figure, table: pd.DataFrame) -> None:
    layers = table.groupby("layer")
    panels = _create_panels(
        figure, "Each series' prior weight on each basis", column_count=len(layers)
    )
    for axes, (layer, weights) in zip(panels, layers, strict=True):
        image = _draw_series_heatmap(axes, weights.droplevel("layer"), vmin=0, vmax=1)
        axes.set(title=f"layer {layer}", xlabel="basis")
    figure.colorbar(image, ax=panels)


def _plot_spectrum(figure: Figure, table: pd.DataFrame) -> None:
    sides = dict.fromkeys(name.split()[0] for name in table.columns)
    panels = _create_panels(
        figure, "Spectrum of the relationships between patches", column_count=len(sides)
    )
    for axes, side in zip(panels, sides, strict=True):
        energies = table.filter(like=side).dropna().rename(columns=lambda name: name.split()[1])
        axes.axhline(0.95, color="grey", linestyle=":")
        _draw_lines(
            axes, energies.cumsum(), xlabel="components", ylabel="fraction of the energy", ylim=0
        )
        axes.set_title(f"across {side}")


def _plot_autocorrelation(figure: Figure, table: pd.DataFrame) -> None:
    (axes,) = _create_panels(figure, "Autocorrelation, as a mean over the series", size=(9, 4))
    axes.axhline(0, color="grey", linestyle=":")
    # Dashed, since the deseasonalised curves often overlap.
    styles = ["-", "-", (0, (2, 3)), ":", "--", "-."]
    colors = ["tab:blue", "tab:orange", "tab:green", "tab:red", "tab:purple", "tab:brown"]
    axes.set_prop_cycle(color=colors, linestyle=styles)
    _draw_lines(axes, table, xlabel="lag in rows", ylabel="correlation")


def _plot_lookbacks(figure: Figure, table: pd.DataFrame) -> None:
    (axes,) = _create_panels(figure, "Chosen lookback against horizon", size=(7, 4.5))
    shortest, longest = table["shortest"], table["longest"]
    if (shortest < longest).any():
        axes.fill_between(table.index, shortest, longest, alpha=0.2, label="range of the series")
    axes.plot(table.index, table["typical"], "o", label="geometric mean over the series")
    if law := power_law(table.index, table["typical"]):
        axes.plot(table["power law"], label=f"{law.factor:.1f} · horizon^{law.exponent:.2f}")
    axes.set(xlabel="last step of the group", ylabel="lookback")
    _set_log_scale(axes, "x", "y")
    axes.set_ylim(shortest.min() / 1.5, longest.max() * 1.5)
    for axis in axes.xaxis, axes.yaxis:  # Powers of 2 alone may give under 2 ticks.
        axis.set_major_locator(LogLocator(2, (1, 1.5), numticks=20))
    axes.legend(fontsize="small")


def _plot_settings(figure: Figure, table: pd.DataFrame) -> None:
    """Draw a panel for the lookback and each varying setting. The title lists the constant ones."""
    cells = table.drop(columns=["first_step", "last_step", "validation_mse"])
    constant_names = [name for name in cells if name != "lookback" and cells[name].nunique() == 1]
    subtitle = ", ".join(
        f"{name} {_format_setting(cells[name].iloc[0])}" for name in constant_names
    )
    cells, last_steps = cells.drop(columns=constant_names), table["last_step"].unique()
    title = "Chosen settings of each series" + (
        f"\neverywhere: {subtitle}" if constant_names else ""
    )
    panels = _create_panels(figure, title, row_count=cells.shape[1], size=(10, 3.5))
    for axes, (name, values) in zip(panels, cells.items(), strict=True):
        levels, ranks = np.unique(values, return_inverse=True)
        grid = pd.DataFrame(ranks.reshape(-1, len(last_steps)), table.index[:: len(last_steps)])
        colormap = colormaps["viridis"].resampled(len(levels))
        image = _draw_series_heatmap(axes, grid, cmap=colormap, vmin=-0.5, vmax=len(levels) - 0.5)
        figure.colorbar(image).set_ticks(range(len(levels)), labels=[*map(_format_setting, levels)])
        ticks = range(0, len(last_steps), -(-len(last_steps) // 8))
        axes.set_xticks(ticks, last_steps[ticks])
        axes.set(title=name, xlabel="last step of the group")


def _format_setting(setting: str | float) -> str:
    return setting if isinstance(setting, str) else f"{setting:.4g}"


def _plot_error_by_lookback(figure: Figure, table: pd.DataFrame) -> None:
    (axes,) = _create_panels(figure, "Validation error against lookback", size=(8, 4.5))
    table = table.dropna(axis=1)  # Short series leave the later groups unscored.
    sample = table.iloc[:, np.unique(np.linspace(0, table.shape[1] - 1, 6).round().astype(int))]
    labelled = sample.rename(columns=lambda step: f"group from step {step}")
    _draw_lines(axes, labelled, xlabel="lookback", ylabel="best validation MSE")
    _set_log_scale(axes, "x")


def _create_panels(
    figure: Figure,
    title: str,
    row_count: int = 1,
    column_count: int = 1,
    size: tuple[float, float] = (6, 4),
) -> list[Axes]:
    """Create a grid of axes. `size` is the width and height of one panel, in inches."""
    figure.set_size_inches(size[0] * column_count, size[1] * row_count)
    figure.suptitle(title)
    return list(figure.subplots(row_count, column_count, squeeze=False).flat)


def _draw_lines(axes: Axes, table: pd.DataFrame, **properties: Any) -> None:
    axes.plot(table.index, table.to_numpy(), marker="." if len(table) <= 40 else "", linewidth=1.2)
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    axes.set(**properties)
    # Explicit labels: Matplotlib omits automatic ones that start with an underscore.
    handles, labels = axes.get_legend_handles_labels()
    lines = axes.lines[-table.shape[1] :]
    axes.legend([*lines, *handles], [*map(format_label, table.columns), *labels], fontsize="small")


def _set_log_scale(axes: Axes, *axis_names: str, base: int = 2) -> None:
    for name in axis_names:
        getattr(axes, f"set_{name}scale")("log", base=base)
        # The default tick labels are mathtext, which `render_figure` disables.
        getattr(axes, f"{name}axis").set_major_formatter("{x:g}")
        getattr(axes, f"{name}axis").set_minor_formatter("")


def _draw_heatmap(axes: Axes, table: pd.DataFrame, **color_options: Any) -> AxesImage:
    """Draw a table whose index and columns are consecutive integers."""
    (left, right), (top, bottom) = table.columns.to_numpy()[[0, -1]], table.index[[0, -1]]
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    extent = left - 0.5, right + 0.5, bottom + 0.5, top - 0.5
    return axes.imshow(table.to_numpy(float), aspect="auto", extent=extent, **color_options)


def _draw_series_heatmap(axes: Axes, table: pd.DataFrame, **color_options: Any) -> AxesImage:
    """Draw a heatmap with a row per series."""
    image = _draw_heatmap(
        axes, table.reset_index(drop=True), interpolation="nearest", **color_options
    )
    _label_series(axes, table.index)
    return image


def _label_series(axes: Axes, names: pd.Index) -> None:
    """Label the y axis with at most `_MAX_TICK_COUNT` evenly spaced names."""
    ticks = range(0, len(names), -(-len(names) // _MAX_TICK_COUNT))
    axes.set_yticks(ticks, [format_label(names[i]) for i in ticks], fontsize="x-small")


PLOTS: dict[str, Callable[..., None]] = {
    "jacobian": partial(_plot_matrix, "Mean Jacobian on test windows"),
    "jacobian-magnitude": partial(_plot_matrix, "Mean magnitude of the Jacobian", signed=False),
    "matrix": partial(_plot_matrix, "Effective matrix, as a mean over the series"),
    "importance": _plot_importance,
    "scales": _plot_scales,
    "errors": _plot_errors,
    "bds": _plot_bds,
    "structures": _plot_structures,
    "priors": _plot_priors,
    "lookbacks": _plot_lookbacks,
    "settings": _plot_settings,
    "error-by-lookback": _plot_error_by_lookback,
    "spectrum": _plot_spectrum,
    "autocorrelation": _plot_autocorrelation,
    "effects": plot_effects,
}
