"""The training loop: epochs, early stopping and divergence detection."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lagkernels.data import Windows
from lagkernels.training import distributed
from lagkernels.training.metrics import score
from lagkernels.training.progress import report_progress, track_progress
from lagkernels.training.recipe import Recipe, get_default_recipe
from lagkernels.training.solvers.gradient import cuda_graph as graphs
from lagkernels.training.solvers.gradient.step import TrainingStep
from lagkernels.utils.modes import use_default_modes
from lagkernels.utils.runtime import fork_seeded_rng, keep_freed_memory
from lagkernels.utils.validation import validate_sizes

# Clipped Adam seldom reaches NaN, so this multiple of the first batch's loss is divergence too.
_MAX_LOSS_RATIO = 1e3


class Epoch(NamedTuple):
    """The mean training loss of an epoch, and its validation MSE, or NaN without validation."""

    train_loss: float
    validation_mse: float


@use_default_modes()
def train(
    model: nn.Module,
    training: Windows,
    validation: Windows | None,
    recipe: Recipe | None = None,
    *,
    seed: int = 0,
    progress: bool = False,
    cuda_graph: bool = True,
    stop_epoch: int | None = None,
) -> list[Epoch]:
    """Train a module with Adam, in place, on the device of its windows.

    The module is left in eval mode. In a process group every rank must make the same call, and
    each computes a shard of every batch.

    Args:
        model: Maps [batch, lookback, channels] to [batch, horizon, channels].
        training: The training windows.
        validation: Selects the epoch whose weights are kept. None keeps the last weights.
        recipe: None is the recipe of the model's class, or `Recipe(mixed_precision=False)`.
        seed: Seeds the order of the windows and dropout.
        progress: Whether to report each epoch on standard error.
        cuda_graph: Whether a single process on a GPU replays the step from a CUDA graph.
        stop_epoch: Ends the run after this epoch, without shortening the schedule.

    Returns:
        The losses of each epoch.

    Raises:
        ValueError: If `recipe.solver` is "moments", or a split has no valid window.
        FloatingPointError: If training diverges.
    """
    recipe, device = recipe or get_default_recipe(model), training.series.device
    if recipe.solver == "moments":
        raise ValueError(
            "solver is 'moments', but training.train only runs Adam; call training.fit"
        )
    validate_sizes(stop_epoch=stop_epoch)
    last_epoch = min(recipe.epochs, stop_epoch or recipe.epochs)
    distributed.check_ranks_agree(training.series, lookback=training.lookback, recipe=recipe)
    for split_name, windows in ("training", training), ("validation", validation):
        if windows is not None and not windows.target_counts.any():
            raise ValueError(
                f"the {split_name} split has 0 valid windows of {len(windows)}: each lacks an "
                f"observed input (lookback={windows.lookback}) or target "
                f"(horizon={windows.horizon})"
            )
    window_indices = _select_training_windows(training, recipe, seed)
    batch_size = recipe.batch_size or min(
        recipe.get_batch_size(len(window_indices)), training.max_batch_size
    )
    batch_count = math.ceil(len(window_indices) / batch_size)
    if any(map(nn.parameter.is_lazy, model.parameters())):
        # The optimizer and DistributedDataParallel need the shapes that a first call sets.
        with fork_seeded_rng(seed, device), torch.no_grad():
            model.eval()(training.gather_batch(window_indices[:1].to(device))[0])
    step = TrainingStep(model, training, recipe)
    use_graph = (
        cuda_graph and graphs.supports_cuda_graphs(device) and distributed.get_world_size() == 1
    )
    run_step = (
        graphs.CudaGraphStep(step, min(batch_size, len(window_indices)), device)
        if use_graph
        else step
    )
    keep_freed_memory()
    epochs: list[Epoch] = []
    best_epoch, best_state, loss_limit = 0, {}, None
    # Each rank draws its own dropout masks, and uses the window order of rank 0.
    with fork_seeded_rng(seed ^ distributed.get_rank(), device):
        while len(epochs) < min(last_epoch, best_epoch + recipe.patience):
            label = f"epoch {len(epochs) + 1}/{last_epoch}"
            order = distributed.broadcast_tensor(
                window_indices[torch.randperm(len(window_indices))].to(device)
            )
            batches: Iterable[Tensor] = order.split(batch_size)
            if progress:
                batches = track_progress(batches, batch_count, label)
            step.learning_rate.fill_(recipe.get_learning_rate(len(epochs) + 1))
            model.train()
            # Preallocated, because small tensors that outlive their step fragment the heap.
            losses = training.series.new_empty(batch_count)
            for i, batch_indices in enumerate(batches):
                losses[i] = run_step(batch_indices)
            losses = distributed.all_reduce_sum(losses) / distributed.get_world_size()
            model.eval()
            loss, validation_mse = losses.mean().item(), math.nan
            summary = f"training loss {loss:.4g}"
            if validation is None:
                # No loss was computed after the last update.
                is_finite = all(p.isfinite().all() for p in model.parameters())
            else:
                validation_mse = score(model, validation, batch_size, sharded=True).mse
                summary, is_finite = (
                    f"{summary}, validation MSE {validation_mse:.4g}",
                    math.isfinite(validation_mse),
                )

            loss_limit = loss_limit or _MAX_LOSS_RATIO * max(1.0, losses[0].item())
            if not (loss < loss_limit and is_finite):
                raise FloatingPointError(
                    f"training diverged in {label} ({summary}); lower the learning rate from "
                    f"{recipe.learning_rate:g}, or look for extreme values in the series"
                )
            epochs.append(Epoch(loss, validation_mse))
            if (
                not best_epoch
                or validation is None
                or validation_mse < epochs[best_epoch - 1].validation_mse
            ):
                best_epoch = len(epochs)
                best_state = {name: value.clone() for name, value in model.state_dict().items()}
                summary += "" if validation is None else "  (best so far)"
            if progress:
                report_progress(f"{label}  {summary}")
    model.load_state_dict(best_state)
    return epochs


def _select_training_windows(windows: Windows, recipe: Recipe, seed: int) -> Tensor:
    """Return CPU indices of `recipe.training_fraction` of the windows that have a target."""
    valid_indices = windows.target_counts.nonzero().flatten().cpu()
    selected_count = max(1, round(recipe.training_fraction * len(valid_indices)))
    if recipe.subset == "random" and selected_count < len(valid_indices):
        with fork_seeded_rng(seed):
            valid_indices = valid_indices[torch.randperm(len(valid_indices))]
    return valid_indices[:selected_count]
