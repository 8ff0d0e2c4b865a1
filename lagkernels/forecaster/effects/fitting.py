"""The fit of `Effects` to a dataset, and their removal from its series."""

import logging
from typing import NamedTuple

import numpy as np
import pandas as pd

from lagkernels.data import Dataset
from lagkernels.data.covariates import Covariate
from lagkernels.data.holiday_calendar import find_holidays
from lagkernels.forecaster import cleaning, history
from lagkernels.forecaster.effects import inputs
from lagkernels.forecaster.effects.encoding import Encoding, fit_encoding
from lagkernels.forecaster.effects.features import (
    DAY_OF_MONTH,
    DAYS_PER_YEAR,
    HOLIDAYS,
    TIME_OF_YEAR,
    YEARLY,
    Design,
    Term,
    get_year_range,
)
from lagkernels.forecaster.effects.model import Adjustment, Effects, split_batches
from lagkernels.forecaster.effects.regression import FOLD_COUNT, RegressionFit, fit_regression
from lagkernels.models.ensemble.normalization import detect_intermittent
from lagkernels.utils.array_types import FloatArray, IntArray
from lagkernels.utils.formatting import format_count

_logger = logging.getLogger(__name__)

_MODEL_NAME = "auto"
_MAX_ROW_COUNT = 1 << 15
# Beyond this, refinements of the main effects are omitted.
_MAX_FEATURE_COUNT = 400
_MIN_ROW_COUNT = 2 * FOLD_COUNT
_MIN_CYCLE_COUNT = 2.5
_MIN_DAY_COUNTS = {DAY_OF_MONTH: 180, YEARLY: 2 * DAYS_PER_YEAR}
# An automatic term is tried on all series only if its mean gain on this many is at least that.
_SAMPLE_SIZE, _MIN_SAMPLE_GAIN = 32, 0.03
# Series are fitted together if their lengths are within this ratio, so that they fill all folds.
_MAX_LENGTH_RATIO = 1.3


class _Problem(NamedTuple):
    dataset: Dataset
    design: Design
    periods: tuple[int, ...]
    feature_counts: dict[Term, int]


def fit_effects(model_name: str, dataset: Dataset) -> tuple[Effects | None, pd.DataFrame]:
    """Fit the effects of covariates, holidays and the calendar, and log those that are dropped.

    Args:
        model_name: Only `auto` uses effects.
        dataset: Its covariates are read only up to the end of each history.

    Returns:
        The effects, and the table without them. None and the table itself, if there are neither
        covariates nor effects.

    Raises:
        ValueError: If holidays are requested for rows that have no dates.
    """
    region = dataset.read_options.holidays
    if model_name != _MODEL_NAME:
        if dataset.covariates or region:
            _logger.warning(
                "%s cannot use covariates or holidays, and ignores them; auto uses them", model_name
            )
        return None, dataset.table
    design = _create_design(dataset)
    series_indices = np.arange(len(dataset.ends))
    # Random, because a fixed stride could select one store or one column of each id.
    sample = np.sort(np.random.default_rng(0).permutation(series_indices)[:_SAMPLE_SIZE])
    problem = _create_problem(dataset, design, sample)
    terms = list(problem.feature_counts)
    fit = _fit_series(problem, terms, sample)
    gains = dict(zip(terms, fit.gains.mean(axis=0), strict=True))
    passed = [term for term in terms if not term.is_automatic or gains[term] >= _MIN_SAMPLE_GAIN]
    has_failed_term = any(gains[term] and term not in passed for term in terms)
    if has_failed_term or len(sample) < len(series_indices):
        terms, fit = passed, _fit_series(problem, passed, series_indices)

    edges = np.cumsum([0, *(problem.feature_counts[term] for term in terms)])
    used = np.flatnonzero(fit.gains.any(axis=0))
    blocks = [fit.coefficients[:, edges[index] : edges[index + 1]] for index in used]
    centers = np.zeros(len(series_indices))
    effects = Effects(design, [terms[index] for index in used], blocks, centers, fit.log_mask)
    _report_unused_sources(effects)
    if not effects.terms:
        return effects if dataset.covariates else None, dataset.table
    return effects, _center_and_remove_effects(effects, dataset)


def _create_design(dataset: Dataset) -> Design:
    region, step_days = dataset.read_options.holidays, inputs.get_step_days(dataset)
    if region and not step_days:
        raise ValueError(
            "--holidays needs rows on a grid of dates; name the column of dates with --time, and "
            "leave out --as-is"
        )
    holiday_names: list[str] = []
    if region:
        id_indices, row_count = inputs.get_id_indices(dataset), len(dataset.table)
        first_days = inputs.compute_days(dataset, id_indices, -row_count, 1 - row_count)
        days = np.r_[first_days, inputs.compute_days(dataset, id_indices, -1, 0)]
        holiday_names = sorted(find_holidays(region, *get_year_range(days)))
    encodings = {name: _fit_encoding(name, dataset) for name in dataset.covariates}
    return Design(encodings, region, holiday_names, step_days)


def _fit_encoding(name: str, dataset: Dataset) -> Encoding:
    values, categories = dataset.covariates[name]
    target_mask = np.zeros(values.shape, bool)
    id_indices, row_count = inputs.get_id_indices(dataset), len(dataset.table)
    for id_index, column in zip(id_indices, dataset.table.to_numpy().T, strict=True):
        target_mask[id_index, :row_count] |= ~np.isnan(column)
    observed = Covariate(values[target_mask], categories)
    encoding = fit_encoding(name, observed)
    if count := np.isnan(observed.convert_values(name, encoding.categories)).sum():
        _logger.warning(
            "covariate %r has %s in the history, filled with its %s value",
            name,
            format_count(count, "missing value"),
            "previous" if encoding.knots else "most frequent",
        )
    return encoding


def _create_problem(dataset: Dataset, design: Design, sample: IntArray) -> _Problem:
    """Select the terms to try and the seasonal periods, from the series in `sample`."""
    row_count = min(len(dataset.table), _MAX_ROW_COUNT)
    probe = inputs.collect_inputs(design, dataset, sample[:1], 1)
    feature_counts: dict[Term, int] = {}
    for term in design.list_terms():
        count = design.build_features(term, probe).shape[2]
        is_too_large = sum(feature_counts.values()) + count > min(_MAX_FEATURE_COUNT, row_count / 4)
        is_too_short = row_count * design.step_days < _get_min_day_count(term)
        if not is_too_short and (term.kind == "main" or not is_too_large):
            feature_counts[term] = count
    periods: tuple[int, ...] = ()
    if feature_counts:
        values = _get_last_rows(dataset, sample, row_count)
        periods = cleaning.find_periods(values, dataset.calendar_periods)
    # Where a yearly term applies, subtracting the previous year would cancel it.
    is_daily = 0 < design.step_days <= 1
    periods = tuple(p for p in periods if not is_daily or p * design.step_days < 180)
    return _Problem(dataset, design, periods, feature_counts)


def _get_min_day_count(term: Term) -> float:
    if term.kind == TIME_OF_YEAR:
        return _MIN_DAY_COUNTS[YEARLY]
    return _MIN_DAY_COUNTS[term.source] if term.is_automatic else 0


def _get_last_rows(dataset: Dataset, series_indices: IntArray, row_count: int) -> FloatArray:
    values = dataset.table.iloc[:, series_indices].to_numpy()
    return history.get_last_rows(values, [dataset.ends[i] for i in series_indices], row_count)


def _fit_series(problem: _Problem, terms: list[Term], series_indices: IntArray) -> RegressionFit:
    """Fit `terms` to each of `series_indices`, in batches of similar length."""
    dataset, design, count = problem.dataset, problem.design, len(series_indices)
    feature_count = sum(problem.feature_counts[term] for term in terms)
    result = RegressionFit(
        np.zeros((count, feature_count)), np.zeros(count, bool), np.zeros((count, len(terms)))
    )
    if not terms:
        return result
    table = dataset.table.to_numpy()
    starts = [np.isnan(table[:, index]).argmin() for index in series_indices]
    lengths = (np.take(dataset.ends, series_indices) - starts).clip(1, _MAX_ROW_COUNT)
    groups = np.where(lengths < _MIN_ROW_COUNT, 0, np.log(lengths) // np.log(_MAX_LENGTH_RATIO))
    automatic_mask = [term.is_automatic for term in terms]
    min_day_counts = np.array(list(map(_get_min_day_count, terms)))
    for group in np.unique(groups[groups > 0]):
        row_count = int(lengths[groups == group].max())
        periods = [period for period in problem.periods if period * _MIN_CYCLE_COUNT <= row_count]
        size = feature_count * (row_count + FOLD_COUNT * feature_count)
        for batch in split_batches(np.flatnonzero(groups == group), size):
            values = _get_last_rows(dataset, series_indices[batch], row_count)
            value_counts = (~np.isnan(values)).sum(axis=0)[:, None]
            is_intermittent = detect_intermittent(cleaning.convert_to_tensor(values)).numpy()
            allowed_mask = value_counts * design.step_days >= min_day_counts
            allowed_mask &= value_counts >= _MIN_ROW_COUNT
            allowed_mask &= ~(is_intermittent[:, None] & automatic_mask)
            if not (mask := allowed_mask.any(axis=1)).any():
                continue
            rows = inputs.collect_inputs(design, dataset, series_indices[batch[mask]], row_count)
            blocks = [design.build_features(term, rows) for term in terms]
            fit = fit_regression(
                values.T[mask], blocks, automatic_mask, allowed_mask[mask], periods
            )
            result.coefficients[batch[mask]], result.log_mask[batch[mask]] = fit[:2]
            result.gains[batch[mask]] = fit.gains
    return result


def _center_and_remove_effects(effects: Effects, dataset: Dataset) -> pd.DataFrame:
    """Set `effects.centers` in place, and return a copy of the table without the effects."""
    table, row_count = dataset.table.to_numpy(copy=True), len(dataset.table)
    size = row_count * effects.feature_count
    for batch in split_batches(np.flatnonzero(effects.used_mask), size):
        rows = inputs.collect_inputs(effects.design, dataset, batch, row_count)
        totals = np.sum(list(effects.compute_by_term(rows, batch)), axis=0)
        for index, total in zip(batch.tolist(), totals, strict=True):
            values = table[: dataset.ends[index], index, None]
            total = total[None, row_count - len(values) :]
            effects.centers[index] = np.median(total[~np.isnan(values.T)])
            centered = total - effects.centers[index]
            adjustment = Adjustment.from_effects(centered, effects.log_mask[index, None])
            values[:] = adjustment.remove_from(values)
    return pd.DataFrame(table, dataset.table.index, dataset.table.columns, copy=False)


def _report_unused_sources(effects: Effects) -> None:
    used_sources = {(term.source, term.is_covariate) for term in effects.terms}
    for name, encoding in effects.design.encodings.items():
        if not encoding.scale:
            _logger.warning("covariate %r is constant in the history, so it is not used", name)
        elif (name, True) not in used_sources:
            _logger.warning("covariate %r does not help on validation, so it is not used", name)
    if effects.design.region and (HOLIDAYS, False) not in used_sources:
        _logger.warning("holidays do not help on validation, so they are not used")
