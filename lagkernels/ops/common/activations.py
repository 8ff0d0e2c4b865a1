"""The activations that kernels can fuse."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda z: z,
    "gelu": F.gelu,
    "relu": F.relu,
}


def validate_activation(activation: str | None) -> None:
    """Raise ValueError unless `activation` is None, "gelu" or "relu"."""
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation is {activation!r}; expected None, 'gelu' or 'relu'")
