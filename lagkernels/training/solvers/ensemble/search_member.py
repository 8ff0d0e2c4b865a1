"""SearchCast as a member of the ensemble, for long horizons.

There, the regressions can afford only a sample of the windows, while SearchCast's moments cover
all of them at a cost that hardly depends on the horizon.
"""

import torch
from torch import Tensor

from lagkernels.models import SearchCast, get_model_spec
from lagkernels.training.solvers.ensemble.splits import Panel
from lagkernels.training.solvers.searchcast import fit_cells, search_cells

_MIN_HORIZON = 64
_MIN_ROW_COUNT, _MIN_HORIZON_COUNT = 1000, 5
# The search reads every value many times.
_MAX_VALUE_COUNT = 20_000_000
_ANCHOR_WEIGHT, _MAX_ANCHOR_ERROR_RATIO = 0.8, 1.5


def is_search_useful(panel: Panel, lookback: int, horizon: int) -> bool:
    """Return whether the horizon is long, and the series long enough to search on."""
    min_length = max(_MIN_ROW_COUNT, _MIN_HORIZON_COUNT * horizon)
    is_affordable = panel.observed.numel() <= _MAX_VALUE_COUNT
    return (
        min(horizon, lookback) >= _MIN_HORIZON
        and int(panel.lengths.median()) >= min_length
        and is_affordable
    )


def _compute_deviation(series: Tensor) -> Tensor:
    """[series, 1], without overflow. It is NaN for a series that does not vary."""
    centered = series - series.nanmean(1, keepdim=True)
    peak = centered.nan_to_num().abs().amax(1, keepdim=True)
    return (centered / peak).square().nanmean(1, keepdim=True).sqrt() * peak


def standardize_rows(series: Tensor, train_row_count: int) -> tuple[Tensor, Tensor]:
    """Return series [series, rows] as the solver's input [rows, series], and log2 of their scales.

    Both are float32, whose range the scales themselves can exceed. As for the `searchcast`
    model, a scale is that of the training rows, if those vary.
    """
    centered = series - series.nanmean(1, keepdim=True)
    deviation = _compute_deviation(series[:, :train_row_count])
    deviation = deviation.where(deviation > 0, _compute_deviation(series))
    log_scales = deviation.where(deviation > 0, 1).log2().float()
    return (centered / log_scales.to(series.dtype).exp2()).float().mT, log_scales[:, 0]


def fit_search_member(
    series: Tensor, train_row_count: int, lookback: int, horizon: int
) -> SearchCast:
    """Search on standardised series [rows, series], and fit on the first `train_row_count` rows."""
    lookback = min(lookback, get_model_spec("searchcast").default_lookback)
    model = SearchCast(lookback, horizon, series.shape[1]).to(series.device, torch.float32)
    search_cells(model, series, train_row_count)
    fit_cells(model, series[:train_row_count])
    return model.eval()


def anchor_weights(weights: Tensor, errors: Tensor, series_indices: Tensor, index: int) -> None:
    """Move most of each series' weight to SearchCast, in place, unless it fails on that series.

    A validation split holds few independent long forecasts, too few to trust the fitted weights.

    Args:
        weights: [series, members].
        errors: [origins, members, horizon], in each series' own unit, with NaN where unobserved.
        series_indices: [origins], the series of each origin.
        index: SearchCast's among the members.
    """
    sums = errors.new_zeros(weights.shape).index_add_(0, series_indices, errors.square().nansum(2))
    is_accurate = sums[:, index].sqrt() <= _MAX_ANCHOR_ERROR_RATIO * sums.amin(1).sqrt()
    weights *= 1 - _ANCHOR_WEIGHT * is_accurate[:, None]
    weights[:, index] += _ANCHOR_WEIGHT * is_accurate
