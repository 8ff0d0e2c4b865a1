"""Forecast error metrics."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from lagkernels.data import Windows
from lagkernels.models.tstruct import TStruct
from lagkernels.nn.fusion import has_hooks
from lagkernels.training import distributed
from lagkernels.training.noise import Noise
from lagkernels.utils.derived_weights import reuse_derived_weights
from lagkernels.utils.modes import use_eval_mode


class Scores(NamedTuple):
    """Means over the observed targets of all windows, steps and series."""

    mse: float
    mae: float


def score(
    forecast: Callable[[Tensor], Tensor],
    windows: Windows,
    batch_size: int = 256,
    *,
    noise: Noise | None = None,
    sharded: bool = False,
) -> Scores:
    """Compute the MSE and the MAE of a forecast function over all windows.

    Args:
        forecast: Maps [batch, lookback, channels] to [batch, horizon, channels]. A module runs in
            eval mode, and its mode is restored.
        windows: The histories and targets.
        batch_size: The maximum number of windows per call of `forecast`.
        noise: Noise to add to the histories.
        sharded: Whether each rank scores one shard. Every rank must then make the same call.

    Returns:
        The means over the observed targets.

    Raises:
        ValueError: If no window has an observed input and target, or the output shape is wrong.
    """
    if sharded:
        distributed.check_ranks_agree(windows.series, lookback=windows.lookback, noise=noise)
    target_count, device = windows.target_counts.sum(), windows.series.device
    if not target_count:
        raise ValueError(
            f"0 of {len(windows)} windows can be scored: each lacks an observed input or target"
        )
    indices = torch.arange(len(windows), device=device)
    indices = distributed.shard_tensor(indices) if sharded else indices
    totals = torch.zeros(2, dtype=torch.float64, device=device)
    # A hook or a wrapper may change parameters between batches.
    is_constant = type(forecast) is TStruct and not any(map(has_hooks, forecast.modules()))
    weight_cache = reuse_derived_weights() if is_constant else nullcontext()
    with torch.no_grad(), use_eval_mode(forecast), weight_cache:
        for batch_indices in (
            indices.split(min(batch_size, windows.max_batch_size)) if len(indices) else ()
        ):
            history, target = windows.gather_batch(batch_indices)
            prediction = forecast(
                noise.add_to_histories(history, batch_indices) if noise else history
            )
            if prediction.shape != target.shape:
                raise ValueError(
                    f"the forecast has shape {list(prediction.shape)}; "
                    f"expected {list(target.shape)}"
                )
            error = (prediction - target).abs_()
            if windows.has_missing_values:
                error.masked_fill_(target.isnan(), 0)
            absolute_sum = error.sum()
            totals += torch.stack((error.mul_(error).sum(), absolute_sum))
    return Scores(
        *((distributed.all_reduce_sum(totals) if sharded else totals) / target_count).tolist()
    )
