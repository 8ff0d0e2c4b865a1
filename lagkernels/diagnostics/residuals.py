"""The BDS test for dependence in forecast residuals (the SearchCast paper's appendix C)."""

import math

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike, NDArray
from torch import nn

from lagkernels.data import Windows
from lagkernels.utils.modes import use_eval_mode

Indices = NDArray[np.intp]

# Two values are neighbours if they differ by less than this many standard deviations.
_RADIUS_IN_STD = 1.5
# With fewer residuals, the statistic is far from its asymptotic normal distribution.
_MIN_RESIDUAL_COUNT = 200
# Series are standardised, so residuals with a smaller standard deviation are rounding error.
_MIN_RESIDUAL_STD = 1e-5


@torch.no_grad()
def run_bds_test(model: nn.Module, windows: Windows) -> pd.DataFrame:
    """Compute the BDS statistic of each series' residuals, at the first and the last step.

    Args:
        model: Maps [batch, lookback, channels] to [batch, horizon, channels]. Runs in eval mode.
        windows: Windows of standardised series. Each gives one residual per series and step.

    Returns:
        A row per channel, and the columns "step 1" and "step {horizon}". An entry is NaN if it has
        under 200 observed residuals, or if they are constant.
    """
    steps = sorted({0, windows.horizon - 1})
    with use_eval_mode(model):
        batches = [
            (target[:, steps] - model(history)[:, steps]).cpu()
            for history, target in windows.iterate_batches(min(256, windows.max_batch_size))
        ]
    residuals = torch.cat(batches).permute(1, 2, 0).numpy()  # [steps, channels, windows]
    return pd.DataFrame(
        {
            f"step {step + 1}": [
                compute_bds_statistic(x) if _is_testable(x) else math.nan for x in step_residuals
            ]
            for step, step_residuals in zip(steps, residuals, strict=True)
        }
    )


def _is_testable(residuals: NDArray[np.floating]) -> bool:
    observed = residuals[np.isfinite(residuals)]
    return len(observed) >= _MIN_RESIDUAL_COUNT and bool(observed.std() > _MIN_RESIDUAL_STD)


def compute_bds_statistic(values: ArrayLike) -> float:
    """Compute the Brock-Dechert-Scheinkman statistic at embedding dimension 2.

    It is asymptotically N(0, 1) for independent, identically distributed values. The definition is
    that of `statsmodels.tsa.stattools.bds`, in O(n log n) time and O(n) memory.

    Args:
        values: [n], in time order. NaN is skipped, with the consecutive pairs that contain it.

    Returns:
        The statistic, or NaN if there are under 2 consecutive pairs or its variance is 0.

    Raises:
        ValueError: `values` is not one-dimensional.
    """
    x = np.asarray(values, np.float64)
    if x.ndim != 1:
        raise ValueError(f"values has shape {list(x.shape)}; expected [n]")
    observed_mask = np.isfinite(x)
    pair_mask = observed_mask[:-1] & observed_mask[1:]
    observed, previous, current = x[observed_mask], x[:-1][pair_mask], x[1:][pair_mask]
    count, pair_count = len(observed), len(current)
    if pair_count < 2 or observed.min() == observed.max():
        return math.nan
    radius = _RADIUS_IN_STD * float(observed.std(ddof=1))

    # The asymptotic standard deviation is 2 |K - C²|, where C is the probability that one other
    # value is a neighbour, and K that two are.
    starts, stops = _find_neighbor_ranges(observed, radius)
    neighbor_counts = stops - starts - 1.0
    c = neighbor_counts.mean() / (count - 1)
    k = (neighbor_counts * (neighbor_counts - 1)).mean() / ((count - 1) * (count - 2))
    std = 2 * abs(k - c**2)

    # Neighbours in both coordinates lie in a rectangle of ranks. Each count includes the point.
    starts, stops = _find_neighbor_ranges(previous, radius)
    min_ranks, rank_limits = _find_neighbor_ranges(current, radius)
    ranks = current.argsort().argsort()[previous.argsort()]
    joint_count = _count_ranks_below(ranks, starts, stops, rank_limits)
    joint_count -= _count_ranks_below(ranks, starts, stops, min_ranks)
    c2 = (joint_count / pair_count - 1) / (pair_count - 1)
    c1 = ((rank_limits - min_ranks).mean() - 1) / (pair_count - 1)
    return float(math.sqrt(pair_count) * (c2 - c1**2) / std) if std else math.nan


def _find_neighbor_ranges(x: NDArray[np.float64], radius: float) -> tuple[Indices, Indices]:
    """Return, for each value, the start and stop in sorted x of the values within `radius`."""
    sorted_x = np.sort(x)
    return sorted_x.searchsorted(x - radius, "right"), sorted_x.searchsorted(x + radius, "left")


def _count_ranks_below(ranks: Indices, starts: Indices, stops: Indices, limits: Indices) -> int:
    """Return Σ_i count(ranks[starts[i] : stops[i]] < limits[i]), with a wavelet matrix.

    Each level stably partitions `ranks` by one bit, from the highest. A range follows the elements
    whose bits so far equal its limit's, and counts those that first differ by a 0.
    """
    total, bounds = 0, np.stack([starts, stops])
    for bit in reversed(range(len(ranks).bit_length())):
        zero_mask, limit_bits = (ranks >> bit & 1) == 0, limits >> bit & 1
        zero_counts = np.concatenate([[0], zero_mask.cumsum()])
        zero_bounds = zero_counts[bounds]
        total += int((zero_bounds[1] - zero_bounds[0]) @ limit_bits)
        bounds = np.where(limit_bits, zero_counts[-1] + bounds - zero_bounds, zero_bounds)
        ranks = np.concatenate([ranks[zero_mask], ranks[~zero_mask]])
    return total
