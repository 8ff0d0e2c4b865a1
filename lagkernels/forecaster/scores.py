"""The error measures of a backtest."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from lagkernels.utils.array_types import FloatArray


def compute_mase_scale(history: FloatArray, period: int) -> FloatArray:
    """Return [series]: the mean absolute change of `history` [rows, series] over `period` rows.

    It is NaN, so that MASE omits the series, if the change is 0 or was never observed.
    """
    changes = history[period:] - history[:-period]
    observed_mask = ~np.isnan(changes)
    totals = np.abs(changes, out=changes).sum(axis=0, where=observed_mask)
    scale: FloatArray = np.where(totals > 0, totals, np.nan) / observed_mask.sum(axis=0).clip(min=1)
    return scale


def get_band_names(model_name: str, level: float) -> tuple[str, str]:
    """Return the column names of the lower and the upper bound of a model's interval."""
    return f"{model_name}-lo-{level:g}", f"{model_name}-hi-{level:g}"


def compute_scores(
    forecasts: pd.DataFrame, model_name: str, level: float, group_indices: ArrayLike
) -> pd.DataFrame:
    """Score one model on the rows that have an actual value.

    Args:
        forecasts: With the columns actual, mase_scale, `model_name` and its bounds.
        model_name: The column to score.
        level: The level of the intervals, in percent.
        group_indices: [rows], the group of each row.

    Returns:
        The columns mae, rmse, mase and coverage, with a row per group. A score is NaN if it is
        defined for no row.
    """
    actual, groups = forecasts["actual"], np.asarray(group_indices)
    lower, upper = (forecasts[name] for name in get_band_names(model_name, level))
    errors = (forecasts[model_name] - actual).abs()
    # Squares are relative to the largest error of the group, so that tiny units do not underflow.
    max_errors = errors.groupby(groups).max()
    units = max_errors.where(max_errors > 0, 1)
    terms = {
        "mae": errors,
        "rmse": (errors / units.loc[groups].to_numpy()) ** 2,
        "mase": errors / forecasts["mase_scale"],
        "coverage": actual.between(lower, upper)
        .astype(float)
        .where(errors.notna() & lower.notna()),
    }
    scores = pd.DataFrame(terms).groupby(groups).mean()
    return scores.assign(rmse=scores["rmse"] ** 0.5 * units)
