"""Fitted effects, their removal from a history, and their values at the forecast steps."""

import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from lagkernels.data import Dataset
from lagkernels.forecaster.effects.features import Design, Inputs, Term
from lagkernels.forecaster.effects.inputs import collect_inputs
from lagkernels.utils.array_types import BoolArray, FloatArray, IntArray
from lagkernels.utils.formatting import format_names

_logger = logging.getLogger(__name__)

_BATCH_VALUE_COUNT = 1 << 22
# It keeps a covariate far outside its fitted range from overflowing a multiplicative effect.
_MAX_LOG_EFFECT = np.log(1e4)


class Adjustment(NamedTuple):
    """A value is its adjusted value times `factors` plus `offsets`. Both are [rows, series]."""

    factors: FloatArray
    offsets: FloatArray

    @classmethod
    def from_effects(cls, effects: FloatArray, log_mask: BoolArray) -> "Adjustment":
        """Convert effects [series, rows], which are logarithms where `log_mask` [series] is set."""
        factors = np.exp((effects.T * log_mask).clip(-_MAX_LOG_EFFECT, _MAX_LOG_EFFECT))
        return cls(factors, effects.T * ~log_mask)

    def remove_from(self, values: FloatArray) -> FloatArray:
        """Return `values` without the effects."""
        return (values - self.offsets) / self.factors

    def apply_to(self, adjusted: FloatArray) -> FloatArray:
        """Return `adjusted` with the effects."""
        return adjusted * self.factors + self.offsets


class Effects(NamedTuple):
    """A regression per series on covariates, holidays and the calendar.

    Attributes:
        design: Builds the features.
        terms: Those that at least one series uses.
        coefficients: [series, features] for each term; 0 where a series does not use it.
        centers: [series], the median effect in the history, so that adjusting keeps the level.
        log_mask: [series], whether the effects multiply the series.
    """

    design: Design
    terms: list[Term]
    coefficients: list[FloatArray]
    centers: FloatArray
    log_mask: BoolArray

    @property
    def used_mask(self) -> BoolArray:
        """[series]: whether the series has any effect."""
        masks = [block.any(axis=1) for block in self.coefficients]
        return np.asarray(np.any([np.zeros_like(self.log_mask), *masks], axis=0))

    @property
    def feature_count(self) -> int:
        """The number of features of all terms."""
        return sum(block.shape[1] for block in self.coefficients)

    def compute_by_term(self, inputs: Inputs, series_indices: IntArray) -> Iterator[FloatArray]:
        """Yield each term's effect [series, rows] on the fitted series at `series_indices`."""
        for term, block in zip(self.terms, self.coefficients, strict=True):
            features, coefficients = self.design.build_features(term, inputs), block[series_indices]
            if len(features) == 1:
                yield coefficients @ features[0].T
            else:
                yield (features @ coefficients[..., None])[..., 0]

    def compute_adjustment(
        self,
        dataset: Dataset,
        fitted_names: Sequence[str],
        row_count: int,
        future: dict[str, FloatArray],
        horizon: int,
    ) -> Adjustment:
        """Return the effects on the last `row_count` rows of `dataset` and on `horizon` more.

        Args:
            dataset: Any of the fitted series, and new ones, which have no effect.
            fitted_names: The series of this model, in order.
            row_count: The number of rows of history.
            future: From `inputs.collect_future`.
            horizon: The number of forecast steps.
        """
        indices = pd.Index(fitted_names).get_indexer(dataset.table.columns)
        if self.terms and (indices < 0).any():
            _logger.warning(
                "forecast without the effects of %s, which were not fitted to them: %s",
                self.format_sources(),
                format_names(dataset.table.columns[indices < 0]),
            )
        effects = np.zeros((len(indices), row_count + horizon))
        used_positions = np.flatnonzero(self.used_mask[indices] & (indices >= 0))
        for batch in split_batches(used_positions, effects.shape[1] * self.feature_count):
            inputs = collect_inputs(self.design, dataset, batch, row_count, future, horizon)
            effects[batch] = sum(self.compute_by_term(inputs, indices[batch]))
            effects[batch] -= self.centers[indices[batch], None]
        return Adjustment.from_effects(effects, self.log_mask[indices])

    def format_sources(self) -> str:
        """Return the names of the covariates and the calendar terms that are in use."""
        names = (repr(term.source) if term.is_covariate else term.source for term in self.terms)
        return ", ".join(dict.fromkeys(names))


def split_batches(series_indices: IntArray, values_per_series: int) -> Iterator[IntArray]:
    """Yield parts of `series_indices` whose features have a bounded size."""
    batch_size = max(_BATCH_VALUE_COUNT // max(values_per_series, 1), 1)
    for start in range(0, len(series_indices), batch_size):
        yield series_indices[start : start + batch_size]
