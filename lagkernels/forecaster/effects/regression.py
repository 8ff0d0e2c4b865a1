"""A ridge regression per series, whose terms and penalties are selected by cross-validation.

Targets and features are first reduced by their mean over the previous cycles. The regression thus
explains the errors of a seasonal forecast, and no level or season is attributed to a feature.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from lagkernels.utils.array_types import BoolArray, FloatArray, IntArray

FOLD_COUNT = 4
# As numbers of rows, relative to the mean square of a term's features.
_WEAK_PENALTY, _DEFAULT_PENALTY, _STRONG_PENALTY = 0.05, 5.0, 200.0
_MAX_CYCLE_COUNT = 3
# With two periods, a forecast also carries over this part of the last short cycle's deviation.
_SHORT_CYCLE_WEIGHT = 0.7
# A requested term must lower the validation error by this many rows' worth, and by this fraction.
_MIN_GAIN_ROW_COUNT, _MIN_GAIN = 4.0, 0.002
# An automatic term must lower it by this fraction, and in all folds but one.
_MIN_AUTOMATIC_GAIN = 0.05
# Residuals above this multiple of their 90th percentile are down-weighted.
_OUTLIER_THRESHOLD, _REWEIGHTING_COUNT = 3.0, 3
# Values are clipped this many ranges from their median, so that reweighting can converge.
_MAX_RANGE_COUNT = 20.0
# Relative to the error with no term. A smaller error is rounding or the bias of the penalty.
_NEGLIGIBLE_ERROR = 1e-5


class RegressionFit(NamedTuple):
    """The result of `fit_regression`.

    Attributes:
        coefficients: [series, features], 0 for a dropped term.
        log_mask: [series], whether they apply to logarithms.
        gains: [series, terms]: the fraction of the validation error that each term removes.
    """

    coefficients: FloatArray
    log_mask: BoolArray
    gains: FloatArray


def fit_regression(
    values: FloatArray,
    blocks: Sequence[FloatArray],
    automatic_mask: Sequence[bool],
    allowed_mask: BoolArray,
    periods: Sequence[int],
) -> RegressionFit:
    """Fit each series, and drop the terms that do not lower its error on held-out blocks of rows.

    Args:
        values: [series, rows], with NaN where missing; at least two cycles and 8 rows.
        blocks: The features [series or 1, rows, features] of each term. Later ones drop first.
        automatic_mask: [terms], whether the term needs stronger evidence.
        allowed_mask: [series, terms], whether the term may be used.
        periods: The season lengths in rows, in ascending order; none if there is no season.
    """
    series_count, row_count = values.shape
    sizes = [1, *(block.shape[2] for block in blocks)]
    # The first feature absorbs a linear trend, which is left to the forecasting model.
    trend = np.arange(row_count, dtype=np.float64)[None, :, None]
    batch_size = max(map(len, blocks))
    features = np.concatenate(
        [np.broadcast_to(block, (batch_size, *block.shape[1:])) for block in (trend, *blocks)], 2
    )
    features = _subtract_previous_cycles(features, periods)
    targets, units, is_positive = _build_targets(values, periods)
    mask = ~np.isnan(targets[..., :1])
    targets, counts = np.nan_to_num(targets), np.maximum(mask.sum(axis=(1, 2, 3)), 1)

    penalties = np.where(np.c_[np.ones(series_count, bool), allowed_mask], _WEAK_PENALTY, np.inf)

    def solve_normal_equations(
        gram: FloatArray, moment: FloatArray, term_penalties: FloatArray
    ) -> FloatArray:
        return _solve_ridge(gram, moment, (term_penalties * scales).repeat(sizes, axis=1))

    # Values and logarithms share the weights, so that no outlier decides between them.
    residuals = abs(targets)
    for _ in range(_REWEIGHTING_COUNT):
        roots = mask * _compute_root_weights(residuals, counts, is_positive)
        grams, moments = _compute_moments(features, targets, roots)
        energies = np.add.reduceat(np.einsum("skff->sf", grams), np.cumsum([0, *sizes[:-1]]), 1)
        scales = np.maximum(energies / sizes / counts[:, None], 1e-10)
        fit = solve_normal_equations(
            grams.sum(1, keepdims=True), moments.sum(1, keepdims=True), penalties
        )
        residuals = abs(targets - features @ fit) * mask
    errors = (residuals * (roots == 1)).sum(axis=(1, 2)) * units
    log_mask = is_positive & (errors[:, 1] < errors[:, 0])
    targets, moments = (
        np.where(log_mask[:, None, None, None], array[..., 1:], array[..., :1])
        for array in (targets, moments)
    )
    squares = np.square(targets * roots).sum(axis=(2, 3))
    floor = _NEGLIGIBLE_ERROR * squares.mean(axis=1, keepdims=True) + 1e-30
    training = grams.sum(1, keepdims=True) - grams, moments.sum(1, keepdims=True) - moments

    def compute_fold_errors(trial_penalties: FloatArray) -> FloatArray:
        fit = solve_normal_equations(*training, trial_penalties)
        changes = (fit * (grams @ fit - 2 * moments)).sum(axis=(2, 3))
        return np.asarray(np.maximum(squares + changes, 0) + floor)

    penalties[:, 1:] = np.where(allowed_mask, _DEFAULT_PENALTY, np.inf)
    gains = _select_penalties(compute_fold_errors, penalties, automatic_mask, counts)
    fit = solve_normal_equations(
        grams.sum(1, keepdims=True), moments.sum(1, keepdims=True), penalties
    )
    coefficients = fit[:, 0, 1:, 0] * np.where(log_mask, 1, units[:, 0])[:, None]
    return RegressionFit(coefficients, log_mask & gains.any(axis=1), gains)


def _select_penalties(
    compute_fold_errors: Callable[[FloatArray], FloatArray],
    penalties: FloatArray,
    automatic_mask: Sequence[bool],
    row_counts: IntArray,
) -> FloatArray:
    """Set `penalties` [series, 1 + terms] in place, last term first, and return the gains."""
    errors, series = compute_fold_errors(penalties), np.arange(len(penalties))
    gains = np.zeros((len(penalties), len(automatic_mask)))
    for term in reversed(np.flatnonzero(np.isfinite(penalties[:, 1:]).any(axis=0)).tolist()):
        is_allowed, candidates = np.isfinite(penalties[:, term + 1]), [errors]
        # An automatic term may run on every series of a catalogue, so it tries one penalty.
        others = [] if automatic_mask[term] else [_WEAK_PENALTY, _STRONG_PENALTY]
        for penalty in (*others, np.inf):
            penalties[:, term + 1] = penalty
            candidates.append(compute_fold_errors(penalties))
        without, with_term = candidates[-1], np.stack(candidates[:-1], axis=1)
        best_indices = with_term.sum(axis=2).argmin(axis=1)
        best = with_term[series, best_indices]
        gain = 1 - best.sum(axis=1) / without.sum(axis=1)
        is_kept = is_allowed & (gain > (_MIN_GAIN_ROW_COUNT / row_counts).clip(_MIN_GAIN))
        if automatic_mask[term]:
            is_kept &= (gain > _MIN_AUTOMATIC_GAIN) & ((best >= without).sum(axis=1) <= 1)
        penalties[is_kept, term + 1] = np.take([_DEFAULT_PENALTY, *others], best_indices[is_kept])
        errors, gains[:, term] = np.where(is_kept[:, None], best, without), gain * is_kept
    return gains


def _build_targets(
    values: FloatArray, periods: Sequence[int]
) -> tuple[FloatArray, FloatArray, BoolArray]:
    """Scaled values and logarithms [series, folds, rows, 2], their units, and where logs exist."""
    # NaN sorts last. `nanquantile` would loop over the series in Python.
    last_indices = (~np.isnan(values)).sum(axis=1, keepdims=True) - 1
    indices = (last_indices * np.array([0, 0.05, 0.5, 0.95, 1])).astype(np.int64)
    quantiles = np.take_along_axis(np.sort(values), indices, axis=1)
    minimum, low, median, high, maximum = quantiles.T[..., None]
    unit = high - low + abs(median)
    unit = np.where(unit > 0, unit, np.where(maximum > minimum, maximum - minimum, 1))
    scaled = ((values - median) / unit).clip(-_MAX_RANGE_COUNT, _MAX_RANGE_COUNT)
    logarithms = np.log(np.where(minimum > 0, values, 1))
    # The geometric mean converts an error of the logarithm to the units of the values.
    units = np.c_[unit, np.exp(np.nanmean(logarithms, axis=1))]
    targets = _subtract_previous_cycles(np.stack([scaled, logarithms], axis=2), periods)
    return targets, units, minimum[:, 0] > 0


def _subtract_previous_cycles(array: FloatArray, periods: Sequence[int]) -> FloatArray:
    """Convert [series, rows, columns] to [series, folds, rows, columns], without the first rows."""
    if len(periods) > 1:
        array = array[:, periods[0] :] - _SHORT_CYCLE_WEIGHT * array[:, : -periods[0]]
    row_count, period = array.shape[1], max(periods, default=1)
    cycle_count = min(max(row_count // (6 * period), 1), _MAX_CYCLE_COUNT)
    start = cycle_count * period + (row_count - cycle_count * period) % FOLD_COUNT
    result = array[:, start:] * cycle_count
    for lag in range(period, cycle_count * period + 1, period):
        result -= array[:, start - lag : -lag]
    result /= cycle_count
    return result.reshape(len(array), FOLD_COUNT, -1, array.shape[2])


def _compute_root_weights(
    residuals: FloatArray, counts: IntArray, has_log: BoolArray
) -> FloatArray:
    """[series, folds, rows, 1]: factors that bound the absolute `residuals` of both targets."""
    # Rows without a target have the residual 0, so the percentile is counted from the top.
    ordered = np.sort(residuals.reshape(len(residuals), -1, 2).swapaxes(1, 2))
    percentiles = ordered[np.arange(len(ordered)), :, -1 - counts // 10]
    # In a sparse series, the percentile is about 0.
    limits = _OUTLIER_THRESHOLD * np.maximum(percentiles, ordered.sum(axis=2) / counts[:, None] / 4)
    limits[~has_log, 1] = np.inf
    ratios = residuals / (limits[:, None, None] + 1e-12)
    return np.asarray(1 / np.maximum(ratios[..., :1], ratios[..., 1:]).clip(1))


def _compute_moments(
    features: FloatArray, targets: FloatArray, roots: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Each fold's Gram matrix and its products with the targets, for the weights `roots` ** 2."""
    moments = features.swapaxes(2, 3) @ (targets * roots * roots)
    grams = np.empty((len(roots), FOLD_COUNT, features.shape[3], features.shape[3]))
    grams[:] = features.swapaxes(2, 3) @ features
    # Series may share their features, and few rows have a weight below 1, so those are corrected.
    features = np.broadcast_to(features, (len(roots), *features.shape[1:]))
    reduced_mask = roots[..., 0] < 1
    for series, fold in np.argwhere(reduced_mask.any(axis=2)).tolist():
        rows = reduced_mask[series, fold]
        reduced = features[series, fold, rows]
        grams[series, fold] -= reduced.T @ (reduced * (1 - roots[series, fold, rows] ** 2))
    return grams, moments


def _solve_ridge(grams: FloatArray, moments: FloatArray, penalties: FloatArray) -> FloatArray:
    """Solve [series, folds] systems. A feature whose penalty is infinite gets exactly 0."""
    columns = np.flatnonzero(np.isfinite(penalties).any(axis=0))
    active_mask = np.isfinite(penalties[:, None, columns])
    systems = grams.take(columns, axis=2).take(columns, axis=3)
    if not active_mask.all():
        systems *= active_mask[..., None] & active_mask[..., None, :]
    diagonal = np.arange(len(columns))
    systems[..., diagonal, diagonal] += np.where(active_mask, penalties[:, None, columns], 1)
    solution = np.zeros_like(moments)
    solution[:, :, columns] = np.linalg.solve(
        systems, moments[:, :, columns] * active_mask[..., None]
    )
    return solution
