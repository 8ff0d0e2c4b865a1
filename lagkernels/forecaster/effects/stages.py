"""The steps that effects add to the fit and to the forecast of a `Pipeline`."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np

from lagkernels.data import Dataset, ReadOptions
from lagkernels.data.io.future_covariates import read_future_covariates
from lagkernels.forecaster.effects.inputs import collect_future
from lagkernels.forecaster.effects.model import Adjustment, Effects
from lagkernels.forecaster.pipeline import Pipeline
from lagkernels.utils.formatting import format_names

_logger = logging.getLogger(__name__)


def attach_effects(pipeline: Pipeline, effects: Effects | None, dataset: Dataset) -> Pipeline:
    """Add `effects` to `pipeline`, which was fitted to the series of `dataset` without them."""
    if effects is None:
        return pipeline
    # Removing an effect can change the sign of a value.
    nonnegative_mask = pipeline.nonnegative_mask.copy()
    is_nonnegative = np.fmin.reduce(dataset.table.to_numpy()) >= 0
    nonnegative_mask[effects.used_mask] = is_nonnegative[effects.used_mask]
    return pipeline._replace(effects=effects, nonnegative_mask=nonnegative_mask)


def match_covariates(pipeline: Pipeline, dataset: Dataset) -> Dataset:
    """Return `dataset` with the covariates of `pipeline`, whose names may differ in letter case.

    Raises:
        ValueError: If `dataset` lacks one of them.
    """
    names = pipeline.effects.design.encodings if pipeline.effects else {}
    available = {name.casefold(): value for name, value in dataset.covariates.items()}
    if absent_names := [name for name in names if name.casefold() not in available]:
        raise ValueError(
            f"the data lacks the covariates {format_names(absent_names)} that the model was fitted "
            "to; name them with --covariate"
        )
    covariates = {n: dataset.covariates.get(n) or available[n.casefold()] for n in names}
    return replace(dataset, covariates=covariates)


def restrict_effects(dataset: Dataset, options: ReadOptions, shared: ReadOptions) -> Dataset:
    """Return `dataset`, which was read with `shared`, as a forecaster with `options` may see it.

    A backtest can thus compare a forecaster with one that has no covariates, or other holidays.
    """
    if shared.covariates and not options.covariates:
        dataset = replace(dataset, covariates={})
    if options.holidays != shared.holidays:
        read_options = replace(dataset.read_options, holidays=options.holidays)
        dataset = replace(dataset, read_options=read_options)
    return dataset


def compute_adjustment(
    pipeline: Pipeline, dataset: Dataset, row_count: int, future_source: Any, options: ReadOptions
) -> Adjustment | None:
    """Return the effects on the last `row_count` rows and on the forecast; None if there are none.

    Args:
        pipeline: The fitted model.
        dataset: The history.
        row_count: The number of rows that the forecast reads.
        future_source: The argument `future_covariates` of `predict`.
        options: How to read `future_source`.

    Raises:
        ValueError: If a covariate lacks a future value, or `future_source` is invalid or is given
            with no covariate named.
    """
    effects, horizon, overrides = pipeline.effects, pipeline.model.horizon, {}
    dataset = match_covariates(pipeline, dataset)
    if future_source is not None:
        if dataset.covariates:
            overrides = read_future_covariates(future_source, dataset, horizon, options)
        elif options.covariates:
            _logger.warning("this model uses no covariates, so their future values are ignored")
        else:
            raise ValueError(
                "--future-covariates is given, but the model has no covariates; name their columns "
                "with --covariate when fitting"
            )
    if effects is None:
        return None
    future = collect_future(effects.design, dataset, horizon, overrides)
    if not effects.terms:
        return None
    return effects.compute_adjustment(dataset, pipeline.series_names, row_count, future, horizon)
