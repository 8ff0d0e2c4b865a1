"""Copies of a tensor with non-contiguous layouts."""

import math

import torch


def copy_with_offset(tensor):
    """Return a slice like `x[..., 1:]`, of storage that is padded with NaN."""
    return torch.nn.functional.pad(tensor, (1, 2), value=math.nan)[..., 1:-2]


def copy_with_stride_two(tensor):
    return torch.stack([tensor, torch.full_like(tensor, math.nan)], -1)[..., 0]


def copy_transposed(tensor):
    order = list(reversed(range(tensor.dim())))
    return tensor.permute(order).contiguous().permute(order)


def expand_first_row(tensor):
    return tensor[:1].expand(tensor.shape)
