"""The weights of the members, from their errors at the validation origins."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lagkernels.models.ensemble.model import RIDGE_MEMBERS
from lagkernels.utils.batching import split_into_batches

# What few validation rows leave the weights near. A member in two spaces splits its weight.
_PRIOR_WEIGHTS = {
    "naive": 0.3,
    "seasonal naive": 0.04,
    "long seasonal naive": 0.02,
    "drift": 0.03,
    "mean": 0.05,
    "theta": 0.23,
    "window ridge": 0.28,
    "step ridge": 0.32,
    "searchcast": 1.5,
}
# The last value of an intermittent series is mostly noise, and its errors are mostly chance.
_INTERMITTENT_PRIOR_WEIGHTS = _PRIOR_WEIGHTS | {"naive": 0.02, "mean": 0.3}
_INTERMITTENT_EVIDENCE_FRACTION = 0.25
_MAX_PRIOR_OFFSET = 0.8
# At this many independent forecasts, a regression has half of its prior weight.
_RIDGE_SAMPLE_SIZE = 6.0
# How far one independent forecast moves the shared weights, and those of its own series.
_SHARED_EVIDENCE, _SERIES_EVIDENCE = 0.5, 0.8
# Series share their shocks and change over time, so evidence does not grow without limit.
_MAX_EVIDENCE = 30.0
_MAX_POOLED_ERROR_COUNT = 30_000
_ITERATION_COUNT = 30
# Relative to the median member's. It bounds the influence of one series on the others.
_MAX_RELATIVE_ERROR = 10.0


def get_prior_weights(member_names: Sequence[str], sample_size: float) -> Tensor:
    """Return the weights [2, members] before validation: regular series, then intermittent.

    `sample_size` is the number of independent validation forecasts over all series.
    """
    families = [name.removesuffix(" (log)") for name in member_names]
    reliability = (sample_size + 0.1) / (sample_size + _RIDGE_SAMPLE_SIZE)
    tables = _PRIOR_WEIGHTS, _INTERMITTENT_PRIOR_WEIGHTS
    weights = torch.tensor([[table[name] for name in families] for table in tables])
    for index, name in enumerate(families):
        weights[:, index] *= (reliability if name in RIDGE_MEMBERS else 1) / families.count(name)
    return weights / weights.sum(1, keepdim=True)


def compute_prior_offsets(member_names: Sequence[str], windows: Tensor) -> Tensor:
    """Return logits [series, members] that favour naive for a random walk and the mean for noise.

    Successive changes in windows [series, rows] have the correlation 0 in the first case and -0.5
    in the second. Few validation origins cannot tell these apart, but all the rows can.
    """
    changes = windows.diff(prepend=windows[:, :1]).nan_to_num_()
    changes = (changes / changes.abs().amax(1, keepdim=True)).float()
    correlation = (changes[:, 1:] * changes[:, :-1]).sum(1) / changes.square().sum(1)
    offsets = _MAX_PRIOR_OFFSET * (4 * correlation + 1).nan_to_num().clamp(-1, 1)
    signs = [{"naive": 1, "mean": -1}.get(name, 0) for name in member_names]
    return offsets[:, None] * offsets.new_tensor(signs)


def fit_weights(
    errors: Tensor,
    series_indices: Tensor,
    sample_sizes: Tensor,
    intermittent_mask: Tensor,
    prior: Tensor,
    prior_offsets: Tensor,
) -> Tensor:
    """Fit weights that all series of a kind share, and tilt them by each series' own errors.

    Args:
        errors: [origins, members, horizon], scale-free, with NaN where unobserved.
        series_indices: [origins], the series of each origin.
        sample_sizes: [series], the number of independent forecasts in each series' errors.
        intermittent_mask: [series]. These are weighted by squared error, the others by absolute.
        prior: [2, members], from `get_prior_weights`.
        prior_offsets: [series, members], from `compute_prior_offsets`.

    Returns:
        [series + 2, members]. The last rows are the shared weights: regular, then intermittent.
    """
    sample_sizes = sample_sizes * torch.where(intermittent_mask, _INTERMITTENT_EVIDENCE_FRACTION, 1)
    is_intermittent = intermittent_mask[series_indices, None]
    totals = errors.new_empty(errors.shape[:2])
    for batch in split_into_batches(len(errors), errors.shape[1:].numel()):
        sizes = errors[batch].abs()
        totals[batch] = sizes.square().nansum(2).where(is_intermittent[batch], sizes.nansum(2))
    counts = (~errors[:, :1].isnan()).sum(2).to(totals)
    sums = totals.new_zeros(len(sample_sizes), errors.shape[1] + 1)
    sums.index_put_((series_indices,), torch.cat([totals, counts], 1), accumulate=True)
    losses = sums[:, :-1] / sums[:, -1:].clamp(min=1)
    losses = losses.sqrt().where(intermittent_mask[:, None], losses) + 1e-9
    typical_losses = losses.sort().values[:, errors.shape[1] // 2]

    shared = []
    for is_squared, group_prior in zip((False, True), prior, strict=True):
        rows = (is_intermittent[:, 0] == is_squared).nonzero()[:, 0]
        rows = rows[:: 1 + len(rows) * errors.shape[2] // _MAX_POOLED_ERROR_COUNT]
        pooled = (errors[rows] / typical_losses[series_indices[rows], None, None]).mT.flatten(0, 1)
        pooled = pooled[~pooled[:, 0].isnan()]
        pooled /= (pooled.abs().amax(1, keepdim=True) / _MAX_RELATIVE_ERROR).clamp(min=1)
        evidence = _SHARED_EVIDENCE * float(sample_sizes[intermittent_mask == is_squared].sum())
        shared.append(_stack_members(pooled, group_prior, min(evidence, _MAX_EVIDENCE), is_squared))
    logits = torch.stack(shared)
    series_evidence = (_SERIES_EVIDENCE * sample_sizes[:, None]).clamp(max=_MAX_EVIDENCE)
    tilts = series_evidence * (losses / typical_losses[:, None]).log()
    return torch.cat([logits[intermittent_mask.long()] + prior_offsets - tilts, logits]).softmax(1)


def _stack_members(errors: Tensor, prior: Tensor, evidence: float, is_squared: bool) -> Tensor:
    """Logits that minimise evidence * log(loss) + KL(weights, prior), by mirror descent."""
    logits = log_prior = prior.log()
    rate = 1 / (2 + evidence / 2)
    for _ in range(_ITERATION_COUNT if len(errors) else 0):
        combined = errors @ logits.softmax(0)
        direction = combined if is_squared else combined.sign()
        gradient = direction @ errors / (direction @ combined + 1e-3 * len(errors))
        logits = logits.lerp(log_prior - evidence * gradient, rate)
    return logits
