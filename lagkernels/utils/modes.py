"""Context managers that override the caller's grad, autocast and training modes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn


@contextmanager
def use_default_modes() -> Iterator[None]:
    """Enable gradients, disable inference mode and autocast, and create tensors on the CPU."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for device_type in "cpu", "cuda":
            stack.enter_context(torch.autocast(device_type, enabled=False))
        if torch.get_default_device().type != "cpu":  # a device context slows every op
            stack.enter_context(torch.device("cpu"))
        yield


@contextmanager
def use_eval_mode(model: object) -> Iterator[None]:
    """Put a module in eval mode, and restore each submodule's `training` flag on exit.

    Args:
        model: The module. For any other object the context does nothing.
    """
    if not isinstance(model, nn.Module):
        yield
        return
    training_flags = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        model.train(training_flags[0][1])  # an override of `train` may have other side effects
        for module, training in training_flags:
            module.training = training
