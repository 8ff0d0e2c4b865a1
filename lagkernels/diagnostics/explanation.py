"""All analyses that apply to a model and its data, as labelled tables."""

from collections.abc import Sequence
from statistics import geometric_mean
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lagkernels import models
from lagkernels.data import Windows
from lagkernels.diagnostics import (
    correlation,
    lookback_analysis,
    residuals,
    sensitivity,
    structures,
)

# The TStruct paper uses 30 patches of 24 steps. Short series get fewer and shorter patches.
_MAX_PATCH_COUNT, _MAX_PATCH_LENGTH, _MIN_PATCH_LENGTH = 30, 24, 4
_DEFAULT_MAX_LAG = 1024
# The lag that the SearchCast paper tabulates.
_SUMMARY_LAG = 720


class Explanation(NamedTuple):
    """The result of `explain`."""

    tables: dict[str, pd.DataFrame]
    """One table per analysis. The keys are keys of `plots.PLOTS`."""
    findings: dict[str, Any]
    """Summary values, serialisable as JSON."""


def explain(model: models.Model, table: pd.DataFrame, test: Windows, seed: int = 0) -> Explanation:
    """Run every analysis that applies to `model` and for which `table` has enough rows.

    Args:
        model: A model that was fitted to `table`.
        table: The series [rows, channels], with NaN for missing values.
        test: The test windows of `table`, from `data.split_windows`.
        seed: Seeds the sampling of windows and series for the patch spectra.

    Returns:
        The tables and the summary values.

    Raises:
        ValueError: No test window has both an observed history and an observed target, or the
            model is not differentiable.
    """
    if isinstance(model, models.Ensemble):
        raise ValueError(f"explain needs gradients, and {type(model).__name__} has none")
    explanation, series_names = Explanation({}, {}), [str(name) for name in table.columns]
    _add_sensitivity(explanation, model, test, series_names)
    _add_bds_test(explanation, model, test, series_names)
    _add_structures(explanation, model, series_names)
    if isinstance(model, models.SearchCast):
        _add_search_result(explanation, model, series_names)
    _add_spectra(explanation, table, seed)
    _add_autocorrelation(explanation, table, model.lookback)
    return explanation


def _add_sensitivity(
    explanation: Explanation, model: models.Model, test: Windows, series_names: list[str]
) -> None:
    tables, findings = explanation
    steps = pd.RangeIndex(1, model.horizon + 1, name="step")
    positions = pd.RangeIndex(1 - model.lookback, 1, name="position")
    # SearchCast's Jacobian is large and nearly constant across windows.
    trace_count = 32 if isinstance(model, models.SearchCast) else 512
    jacobian, magnitude = sensitivity.mean_jacobian(model, test, trace_count)
    tables["jacobian"] = _build_frame(jacobian, steps, positions)
    tables["jacobian-magnitude"] = _build_frame(magnitude, steps, positions)
    matrix = sensitivity.effective_matrix(model)
    if matrix is not None:
        tables["matrix"] = _build_frame(matrix.mean(0), steps, positions)
    importance = sensitivity.history_importance(magnitude[None] if matrix is None else matrix)
    columns = series_names if len(importance) > 1 else ["all series"]
    tables["importance"] = _build_frame(importance.T, positions, columns)
    top_indices = importance.mean(0).argsort(descending=True)[:3]
    findings["important_positions"] = positions[top_indices.tolist()].tolist()
    if len(scales := sensitivity.scale_profiles(model)):
        tables["scales"] = scales.set_index(["layer", "scale", "position"])
    tables["errors"] = sensitivity.error_by_step(model, test)


def _add_bds_test(
    explanation: Explanation, model: models.Model, test: Windows, series_names: list[str]
) -> None:
    statistics = residuals.run_bds_test(model, test).set_axis(pd.Index(series_names, name="series"))
    statistics = statistics.dropna(how="all").dropna(axis=1, how="all")
    if not statistics.empty:
        explanation.tables["bds"] = statistics
        explanation.findings["bds"] = {"median": statistics.median().to_dict()}


def _add_structures(explanation: Explanation, model: models.Model, series_names: list[str]) -> None:
    if (learned := structures.learned_structures(model)) is None:
        return
    layers, bases, patches = (range(1, size + 1) for size in learned.bases.shape[:3])
    index = pd.MultiIndex.from_product([layers, bases, patches], names=["layer", "basis", "patch"])
    explanation.tables["structures"] = _build_frame(learned.bases.flatten(0, 2), index, patches)
    index = pd.MultiIndex.from_product([layers, series_names], names=["layer", "series"])
    explanation.tables["priors"] = _build_frame(learned.priors.flatten(0, 1), index, bases)


def _add_search_result(
    explanation: Explanation, model: models.SearchCast, series_names: list[str]
) -> None:
    tables, findings = explanation
    cells = model.cells.explode("series").sort_values(["series", "first_step"])
    cells["series"] = [series_names[channel] for channel in cells["series"]]
    tables["settings"] = cells.set_index("series")
    tables["error-by-lookback"] = model.error_by_lookback.sort_index()

    by_horizon = cells.rename(columns={"last_step": "horizon"}).groupby("horizon")["lookback"]
    lookbacks = pd.DataFrame(by_horizon.agg(shortest="min", typical=geometric_mean, longest="max"))
    tables["lookbacks"] = lookbacks
    if law := lookback_analysis.power_law(cells["last_step"], cells["lookback"]):
        lookbacks["power law"] = law.factor * lookbacks.index**law.exponent
        exponents = {
            name: series_law.exponent
            for name, group in cells.groupby("series")
            if (series_law := lookback_analysis.power_law(group["last_step"], group["lookback"]))
        }
        findings["power_law"] = law._asdict() | {"exponent_by_series": exponents}


def _add_spectra(explanation: Explanation, table: pd.DataFrame, seed: int) -> None:
    max_lookback = len(table) // 2
    patch_count = min(_MAX_PATCH_COUNT, max_lookback // _MIN_PATCH_LENGTH)
    if patch_count < 3:
        return
    patch_length = min(_MAX_PATCH_LENGTH, max_lookback // patch_count)
    series = torch.tensor(((table - table.mean()) / table.std()).to_numpy(np.float32))
    spectra = structures.patch_spectra(series, patch_count * patch_length, patch_length, seed=seed)
    if not spectra:
        return
    energies = {}
    kappas: dict[str, dict[str, float]] = {}
    for (axis, source), spectrum in spectra.items():
        energies[f"{axis} {source}"] = pd.Series(spectrum.energy.numpy())
        kappas.setdefault(axis, {})[source] = spectrum.kappa
    tables, findings = explanation
    frame = pd.DataFrame(energies)
    tables["spectrum"] = frame.set_axis(pd.RangeIndex(1, len(frame) + 1, name="component"))
    findings["spectrum"] = {"patches": patch_count, "patch": patch_length, "kappa95": kappas}


def _add_autocorrelation(explanation: Explanation, table: pd.DataFrame, lookback: int) -> None:
    max_lag = min(max(lookback, _DEFAULT_MAX_LAG), len(table) // 2)
    correlations = correlation.autocorrelation(table, max_lag).dropna(axis=1, how="all")
    if correlations.empty:
        return
    explanation.tables["autocorrelation"] = correlations
    if len(defined := correlations.loc[:_SUMMARY_LAG].dropna(how="all")):
        explanation.findings["autocorrelation"] = {
            "lag": int(defined.index[-1]),
            "correlation": defined.iloc[-1].dropna().to_dict(),
        }


def _build_frame(
    values: Tensor, index: pd.Index, columns: pd.Index | Sequence[Any]
) -> pd.DataFrame:
    return pd.DataFrame(values.cpu().numpy(), index, pd.Index(columns))
