"""The mean effect of each value of each covariate and calendar term, as a table."""

import calendar
from collections.abc import Sequence

import numpy as np
import pandas as pd

from lagkernels.data import Dataset
from lagkernels.forecaster.effects import features
from lagkernels.forecaster.effects.features import Design, Inputs
from lagkernels.forecaster.effects.inputs import collect_inputs
from lagkernels.forecaster.effects.model import Adjustment, Effects
from lagkernels.utils.array_types import FloatArray, IntArray

_COLUMNS = ["series", "source", "value", "effect", "row_count"]
_MAX_VALUE_COUNT = 10


def summarize_effects(
    effects: Effects | None, dataset: Dataset, fitted_names: Sequence[str]
) -> pd.DataFrame:
    """Return the table of `Forecaster.compute_effects` for the fitted series in `dataset`."""
    if effects is None:
        return pd.DataFrame(columns=_COLUMNS)
    design, records = effects.design, []
    sources = [(name, True) for name in design.encodings]
    sources += [(features.HOLIDAYS, False)] * bool(design.holiday_names)
    term_sources = [(term.source, term.is_covariate) for term in effects.terms]
    indices = pd.Index(fitted_names).get_indexer(dataset.table.columns)
    for position in np.flatnonzero(indices >= 0).tolist():
        values = dataset.table.iloc[: dataset.ends[position], position].to_numpy()
        inputs = collect_inputs(design, dataset, np.array([position]), len(values))
        by_term = list(effects.compute_by_term(inputs, indices[position, None]))
        mask = ~np.isnan(values)
        for source in dict.fromkeys(sources + term_sources):
            total = np.zeros((1, len(values)))
            total += sum(e for e, key in zip(by_term, term_sources, strict=True) if key == source)
            adjustment = Adjustment.from_effects(total, effects.log_mask[indices[position, None]])
            changes = (values - adjustment.remove_from(values[:, None])[:, 0])[mask]
            codes, labels = _label_rows(design, inputs, *source)
            by_code = pd.Series(changes).groupby(codes[mask]).agg(["mean", "size"])
            records += [
                (dataset.table.columns[position], source[0], labels[code], mean, size)
                for code, mean, size in by_code.itertuples()
            ]
    return pd.DataFrame(records, columns=_COLUMNS)


def _label_rows(
    design: Design, inputs: Inputs, source: str, is_covariate: bool
) -> tuple[IntArray, list[str]]:
    """For the rows of one series, indices into the labels that are returned with them."""
    if is_covariate:
        values, categories = inputs.covariates[source][0], design.encodings[source].categories
        if categories:
            return values.astype(np.int64).clip(0), [text or "(empty)" for text in categories]
        return _label_numbers(values)
    assert inputs.days is not None
    days = inputs.days[0]
    if source == features.DAY_OF_MONTH:
        return features.get_day_of_month(days), list(map(str, range(32)))
    if source == features.YEARLY:
        return features.convert_to_months(days).astype(np.int64) % 12, list(calendar.month_abbr[1:])
    counts = design.count_holidays(days, design.holiday_names)
    codes = np.where(counts.any(axis=1), counts.argmax(axis=1) + 1, 0)
    return codes, ["(none)", *design.holiday_names]


def _label_numbers(values: FloatArray) -> tuple[IntArray, list[str]]:
    distinct, codes = np.unique(values, return_inverse=True)
    if len(distinct) <= _MAX_VALUE_COUNT:
        return codes, [f"{value:g}" for value in distinct]
    edges = np.unique(np.quantile(values, np.linspace(0, 1, _MAX_VALUE_COUNT + 1)))
    labels = [f"{edges[i]:.4g} to {edges[i + 1]:.4g}" for i in range(len(edges) - 1)]
    return edges[1:-1].searchsorted(values), labels
