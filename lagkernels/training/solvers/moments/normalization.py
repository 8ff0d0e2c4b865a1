"""The per-window features and the scaling of SearchCast's local and global normalisations."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from lagkernels.models.searchcast import VARIANCE_EPSILON
from lagkernels.training.solvers.moments.window_sums import FeatureFunction

_MEDIAN_CHUNK_VALUES = 1 << 22


def create_local_feature_function(method: str, tails: Sequence[int]) -> FeatureFunction:
    """Return a function that computes, per tail, the centre and then the scale of each window.

    Args:
        method: "standard" centres on the mean, "robust" on the lower median.
        tails: The numbers of most recent values to use.
    """

    def compute_features(x: Tensor, lookback: int) -> list[Tensor]:
        window_count = x.shape[1] - lookback + 1
        prefix_sums = F.pad(torch.stack((x, x * x)).cumsum(-1), (1, 0))
        features = []
        for tail in tails:
            sums = prefix_sums[..., -window_count:] - prefix_sums[..., -window_count - tail : -tail]
            mean, mean_square = sums.div_(tail)
            variance = mean_square.addcmul(mean, mean, value=-1).clamp_(min=0)
            is_robust = method == "robust"
            center = _compute_rolling_median(x[:, lookback - tail :], tail) if is_robust else mean
            features += [center, variance.add_(VARIANCE_EPSILON).sqrt_()]
        return features

    return compute_features


def _compute_rolling_median(x: Tensor, tail: int) -> Tensor:
    chunks = x.unfold(1, tail, 1).split(max(1, _MEDIAN_CHUNK_VALUES // (len(x) * tail)), 1)
    return torch.cat([chunk.median(-1).values for chunk in chunks], 1)


def compute_global_features(x: Tensor, lookback: int) -> list[Tensor]:
    """The global scope's `FeatureFunction`: 0 as the centre, and an intercept as the scale."""
    ones = torch.ones_like(x[:, lookback - 1 :])
    return [0 * ones, ones]


def compute_global_scaling(x: Tensor, mask: Tensor, method: str) -> tuple[Tensor, Tensor]:
    """Return the centre and the scale of each series, both [channels, 1].

    Args:
        x: Standardised series [channels, rows].
        mask: [channels, rows], True for the values to use.
        method: "standard" for the mean and standard deviation, "robust" for the median and
            interquartile range.
    """
    values = x.where(mask, torch.nan)
    if method == "robust":
        levels = x.new_tensor([0.25, 0.5, 0.75])
        lower, center, upper = torch.stack([row.nanquantile(levels) for row in values], 1)[
            ..., None
        ]
        scale = upper - lower
    else:
        center = values.nanmean(1, keepdim=True)
        scale = (values - center).square().nanmean(1, keepdim=True).sqrt()
    # x is standardised, so a scale under 1e-6 means that the masked values are constant.
    return center.nan_to_num(), scale.where(scale > 1e-6, 1)
