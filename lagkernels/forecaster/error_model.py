"""The distribution of forecast errors by series and step, from which quantiles are read."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lagkernels.training.solvers.base import ScaledErrors
from lagkernels.utils.array_types import BoolArray, FloatArray, IntArray

MIN_PROBABILITY = 0.0005

_LOWER_PROBABILITIES = np.array(
    [MIN_PROBABILITY, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4]
)
_PROBABILITIES = np.r_[_LOWER_PROBABILITIES, 0.5, 1 - _LOWER_PROBABILITIES[::-1]]
# The prior counts as this many errors beyond a quantile.
_PRIOR_TAIL_COUNT = 2.0
# The prior of the growth with the step counts as this many independent forecasts.
_GROWTH_PRIOR_COUNT = 10.0
# The variance of the logarithm of a mean absolute error, times its independent forecasts.
_LOG_ERROR_VARIANCE = 0.4
_MIN_BETWEEN_VARIANCE = 0.03
# A mean absolute error is at least this, so that no interval has zero width.
_MIN_MEAN_ERROR = 1e-5
# Relative to a series' mean. It keeps one error from setting the growth of all series.
_MAX_RELATIVE_ERROR = 10.0
_MIN_OWN_SHAPE_SIZE = 20
# Errors at new origins exceed those that the weights and the levels were fitted to. This margin
# applies to every series, and each adds the uncertainty of its own level.
_OPTIMISM_MARGIN = 1.06
# Fewer series than this cannot show how much their levels differ.
_MIN_SERIES_COUNT = 5


class ErrorModel(NamedTuple):
    """An error's quantile is its scale times `factors` times `shapes`.

    The arrays have a column per series, and then one per group for new series.

    Attributes:
        probabilities: [probabilities], in ascending order.
        shapes: [probabilities, series + 2]: quantiles in units of the mean absolute error.
        factors: [horizon, series + 2]: the mean absolute error, smooth in the step.
        origin_counts: [series + 2]: the number of forecasts behind each column's quantiles.
    """

    probabilities: FloatArray
    shapes: NDArray[np.float32]
    factors: NDArray[np.float32]
    origin_counts: IntArray

    def compute_offsets(
        self, probability: float, columns: IntArray, scale: FloatArray, extra: FloatArray
    ) -> FloatArray:
        """Return [horizon, columns]: the quantile of the error, whose size never falls.

        Args:
            probability: From `MIN_PROBABILITY` to 1 - `MIN_PROBABILITY`.
            columns: The columns of this model to use.
            scale: [horizon or 1, columns], the scale at the origin.
            extra: [columns], the mean absolute value of a further, independent error.
        """
        position = np.interp(probability, self.probabilities, range(len(self.probabilities)))
        index = min(int(position), len(self.probabilities) - 2)
        lower, upper = self.shapes[index : index + 2, columns]
        mean_errors = np.hypot(np.maximum.accumulate(self.factors[:, columns] * scale), extra)
        offsets: FloatArray = mean_errors * (lower + (position - index) * (upper - lower))
        return offsets


def fit_error_model(sample: ScaledErrors) -> ErrorModel | None:
    """Fit each series' errors, shrunk toward its group's. None if nothing predicts their size."""
    series_count, horizon = len(sample.sample_sizes), sample.errors.shape[1]
    observed_mask = ~np.isnan(sample.errors)
    if not sample.is_relative and not observed_mask.any():
        return None
    totals, counts = np.zeros((2, series_count + 2, horizon))
    np.add.at(totals, sample.series_indices, np.abs(np.nan_to_num(sample.errors), dtype=float))
    np.add.at(counts, sample.series_indices, observed_mask.astype(float))
    sizes = np.r_[sample.sample_sizes, 0, 0] * counts.any(axis=1)
    own_counts = np.bincount(
        sample.series_indices[observed_mask.any(axis=1)], minlength=series_count + 2
    )
    origin_counts = own_counts.copy()
    groups = np.r_[sample.group_indices, 0, 1]

    factors = np.empty((series_count + 2, horizon))
    shapes = np.empty((len(_PROBABILITIES), series_count + 2))
    for group in (0, 1):
        mask = groups == group
        # A group without errors learns from the other.
        source = mask if sizes[mask].any() else np.ones_like(mask)
        growth = _fit_growth(totals[source], counts[source], sizes[source], sample.is_relative)
        level, variance = _fit_levels(
            totals[source].sum(axis=1),
            (counts[source] * growth).sum(axis=1),
            sizes[source],
            sample.is_relative,
        )
        fitted = np.ones_like(factors)
        fitted[source] = level[:, None] * growth
        rows = source[sample.series_indices]
        indices = sample.series_indices[rows]
        shapes[:, mask] = _fit_shapes(
            sample.errors[rows] / fitted[indices], indices, sizes, source
        )[:, mask]
        fitted[source] *= _OPTIMISM_MARGIN * np.exp(2 * variance)[:, None]
        factors[mask] = fitted[mask]
        if sample.is_relative:
            origin_counts[mask] = own_counts[source].sum()
    return ErrorModel(
        _PROBABILITIES, shapes.astype(np.float32), factors.T.astype(np.float32), origin_counts
    )


def _fit_growth(
    totals: FloatArray, counts: FloatArray, sizes: FloatArray, is_relative: bool
) -> FloatArray:
    """[series, horizon]: a shared quadratic in log(step) and a slope per series, in logarithms."""
    log_steps = np.log(np.arange(1, totals.shape[1] + 1))
    prior = log_steps * (0 if is_relative else 0.5)
    means = totals.sum(axis=1) / np.maximum(counts.sum(axis=1), 1)
    relative = totals / np.maximum(counts, 1) / np.maximum(means, _MIN_MEAN_ERROR)[:, None]
    relative = relative.clip(1 / _MAX_RELATIVE_ERROR, _MAX_RELATIVE_ERROR)
    weights = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1) * sizes[:, None]
    step_weights = weights.sum(axis=0)
    pooled = ((weights * relative).sum(axis=0) + 1e-12) / (step_weights + 1e-12)
    centered = (log_steps - log_steps.mean()) / (log_steps.std() or 1)
    design = np.stack([np.ones_like(centered), centered, centered**2 - 1], axis=1)
    gram = design.T * step_weights @ design + np.diag([1e-9, 1, 4]) * _GROWTH_PRIOR_COUNT / 4
    shared = prior + design @ np.linalg.solve(
        gram, design.T * step_weights @ (np.log(pooled) - prior)
    )

    centers = weights @ centered / np.maximum(sizes, 1e-12)
    offsets = centered - centers[:, None]
    slopes = (weights * offsets * (np.log(relative) - shared)).sum(axis=1)
    slopes /= (weights * offsets**2).sum(axis=1) + _GROWTH_PRIOR_COUNT
    growth: FloatArray = np.exp(shared + slopes[:, None] * offsets)
    return growth


def _fit_levels(
    totals: FloatArray, expected_totals: FloatArray, sizes: FloatArray, is_relative: bool
) -> tuple[FloatArray, FloatArray]:
    """Per series, the mean absolute error by empirical Bayes, and the variance of its logarithm."""
    levels = np.log(np.maximum(totals / np.maximum(expected_totals, 1e-12), _MIN_MEAN_ERROR))
    known_levels, precisions = levels[sizes > 0], sizes / _LOG_ERROR_VARIANCE
    if len(known_levels) >= _MIN_SERIES_COUNT:
        center = np.median(known_levels)
        spread = (1.48 * np.median(np.abs(known_levels - center))) ** 2
        noise = np.median(1 / precisions[sizes > 0])
        between = max(spread - noise, spread / 3, _MIN_BETWEEN_VARIANCE)
    else:
        center, between = (0.0, 0.25) if is_relative else (np.median(known_levels), 10.0)
    variance = 1 / (precisions + 1 / between)
    levels = center + (levels - center) * precisions * variance
    if len(known_levels):
        levels[sizes == 0] = np.median(levels[sizes > 0])
    return np.exp(levels), np.minimum(variance, 0.2)


def _fit_shapes(
    errors: FloatArray, series_indices: IntArray, sizes: FloatArray, mask: BoolArray
) -> FloatArray:
    """[probabilities, series]: the group's quantiles, updated by a series' own if it has many."""
    # Student's t with 4 degrees of freedom, whose mean absolute value is 1.
    root = np.sqrt(4 * _PROBABILITIES * (1 - _PROBABILITIES))
    prior = (
        2 * np.sign(_PROBABILITIES - 0.5) * np.sqrt(np.abs(np.cos(np.arccos(root) / 3) / root - 1))
    )
    pooled = _update_shape(prior, errors, sizes[mask].sum())
    shapes = np.repeat(pooled[:, None], len(sizes), axis=1)
    if np.count_nonzero(sizes[mask]) > 1:
        edges = np.searchsorted(series_indices, np.arange(len(sizes) + 1))
        for index in np.flatnonzero(mask & (sizes >= _MIN_OWN_SHAPE_SIZE)):
            own_errors = errors[edges[index] : edges[index + 1]]
            shapes[:, index] = _update_shape(pooled, own_errors, sizes[index])
    return shapes


def _update_shape(prior: FloatArray, errors: FloatArray, sample_size: float) -> FloatArray:
    observed = errors[~np.isnan(errors)]
    if not len(observed):
        return prior
    tail_counts = sample_size * np.minimum(_PROBABILITIES, 1 - _PROBABILITIES)
    weights = tail_counts / (tail_counts + _PRIOR_TAIL_COUNT)
    shape = np.sort(prior + weights * (np.quantile(observed, _PROBABILITIES) - prior))
    # A bias on validation need not last, so the central half of the errors always includes 0.
    shape = np.where(_PROBABILITIES <= 0.25, np.minimum(shape, 1e-3 * prior), shape)
    shape = np.where(_PROBABILITIES >= 0.75, np.maximum(shape, 1e-3 * prior), shape)
    return np.sort(shape)
