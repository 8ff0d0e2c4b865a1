"""Dropout masks that any back end can regenerate from a seed, so that no mask is stored.

A tensor is viewed as rows of elements. All arithmetic is on unsigned 32-bit words:

    key  = hash(hash(row_low ^ seed_low) + row_high + seed_high)
    keep = hash(key + index * HASH_INCREMENT) >> 8 >= compute_keep_threshold(p)

csrc/cpu/dropout.h and the Triton kernels compute the same bits.
"""

import math

import torch
from torch import Tensor

SEED_LIMIT = 2**62
HASH_INCREMENT = 0x61C88647
HASH_MULTIPLIERS = (0x21F0AAAD, 0x735A2D97)  # below 2³¹, so that a product fits an int64
_UINT32_MASK = 0xFFFFFFFF


def validate_probability(p: float, name: str = "dropout_p") -> None:
    """Raise ValueError, naming the parameter `name`, unless `p` is a number from 0 to 1."""
    if not (isinstance(p, int | float) and 0 <= p <= 1):
        raise ValueError(f"{name} is {p!r}; expected a number from 0 to 1")


def draw_seed(p: float, like: Tensor) -> Tensor | None:
    """Draw a seed from torch's generator for the device of `like`.

    Returns:
        An int64 scalar on that device, since a CUDA graph would capture a Python integer as a
        constant. None if the dropout probability `p` is 0.

    Raises:
        ValueError: If `p` is not a number from 0 to 1.
    """
    validate_probability(p)
    if p == 0 or not isinstance(like, Tensor):
        return None
    return torch.randint(SEED_LIMIT, (), dtype=torch.int64, device=like.device)


def compute_keep_threshold(p: float) -> int:
    """Return the smallest 24-bit hash that keeps an element at dropout probability `p`."""
    return int(p * 2**24 + 0.5)


def compute_keep_scale(p: float) -> float:
    """Return the factor for the elements that are kept at dropout probability `p`."""
    return 1 / (1 - p) if p < 1 else 0.0


def _hash_uint32(word: Tensor) -> Tensor:
    word = word & _UINT32_MASK
    word = ((word ^ (word >> 16)) * HASH_MULTIPLIERS[0]) & _UINT32_MASK
    return ((word ^ (word >> 15)) * HASH_MULTIPLIERS[1]) & _UINT32_MASK


def apply_dropout(x: Tensor, p: float, seed: Tensor | None, row_axis_count: int) -> Tensor:
    """Apply dropout in plain PyTorch.

    Args:
        x: The input, of any shape.
        p: The dropout probability.
        seed: The result of `draw_seed`. None returns `x` itself.
        row_axis_count: The number of trailing axes of `x` that form one row.

    Returns:
        A tensor of the shape of `x`.
    """
    if seed is None:
        return x
    row = torch.arange(math.prod(x.shape[:-row_axis_count]), device=x.device)[:, None]
    index = torch.arange(math.prod(x.shape[-row_axis_count:]), device=x.device)
    key = _hash_uint32(_hash_uint32(row ^ seed) + (row >> 32) + (seed >> 32))
    keep_mask = (_hash_uint32(key + index * HASH_INCREMENT) >> 8) >= compute_keep_threshold(p)
    return x * keep_mask.reshape(x.shape) * compute_keep_scale(p)
