"""One step of training."""

import torch
from torch import Tensor, nn

from lagkernels.data import Windows
from lagkernels.training import distributed
from lagkernels.training.losses import mask_missing_targets
from lagkernels.training.recipe import Recipe
from lagkernels.training.solvers.gradient.fused_step import compute_fused_gradients
from lagkernels.training.solvers.gradient.optimizer import Adam


class TrainingStep:
    """Gather, forward, loss, backward, clipping and Adam, with no device synchronization.

    Args:
        model: Maps [batch, lookback, channels] to [batch, horizon, channels].
        windows: The training windows, on the model's device.
        recipe: The loss, the precision and the optimizer's settings.
    """

    def __init__(self, model: nn.Module, windows: Windows, recipe: Recipe) -> None:
        self._windows, self._recipe, device = windows, recipe, windows.series.device
        self._optimizer = Adam(
            model.named_parameters(), recipe.weight_decay, recipe.max_gradient_norm
        )
        model.zero_grad()
        self._world_size, is_cuda = distributed.get_world_size(), device.type == "cuda"
        if self._world_size > 1:
            # A static graph lets parameters go unused, with no search for them on each step.
            model = nn.parallel.DistributedDataParallel(model, static_graph=True)
        self._model = model
        use_bfloat16 = (
            recipe.mixed_precision and is_cuda and torch.cuda.get_device_capability(device)[0] >= 8
        )
        # A cached cast would be left out of a CUDA graph, and go stale.
        self._autocast = torch.autocast(
            device.type, torch.bfloat16, use_bfloat16, cache_enabled=False
        )
        dtype = torch.float32 if is_cuda else torch.float64  # as the fused kernels require
        self.learning_rate = torch.tensor(recipe.learning_rate, dtype=dtype, device=device)
        """Update it in place: a CUDA graph would capture a Python float as a constant."""

    def __call__(self, batch_indices: Tensor) -> Tensor:
        """Update the model on the windows `batch_indices` [batch], and return the loss.

        Every rank receives the whole batch and computes one shard. The batch loss is the mean of
        the ranks' return values.
        """
        windows = self._windows
        if self._recipe.loss == "mse" and windows.series.is_cpu:
            mse = compute_fused_gradients(self._model, windows, batch_indices)
            if mse is not None:
                self._optimizer.step(self.learning_rate)
                return windows.series.new_full((), mse)
        local_indices = (
            distributed.shard_tensor(batch_indices) if self._world_size > 1 else batch_indices
        )
        # A rank with an empty shard must join the all-reduce, so it runs one window at weight 0.
        history, target = windows.gather_batch(
            local_indices if len(local_indices) else batch_indices[:1]
        )
        with self._autocast:
            forecast = self._model(history)
            if windows.has_missing_values:
                forecast, target = mask_missing_targets(forecast, target)
            loss = self._recipe.compute_loss(forecast, target)
        if windows.has_missing_values or self._world_size > 1:
            # Rescale the mean over this shard to a mean over the batch's observed targets.
            element_count = len(local_indices) * target[0].numel() * self._world_size
            loss = loss * (
                element_count / windows.target_counts.index_select(0, batch_indices).sum()
            )
        loss.backward()
        self._optimizer.step(self.learning_rate)
        # A copy, because a reduced loss may be a view that keeps a whole batch alive.
        return loss.detach().clone()
