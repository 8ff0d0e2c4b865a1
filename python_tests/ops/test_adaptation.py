"""The channel adaptation op, which only `PCAHead` uses."""

import random

import pytest
import torch

from lagkernels.ops.adaptation import ADAPTATION_OP
from lagkernels.ops.adaptation.reference import adapt_channels
from python_tests.support.cases import KERNEL_TARGETS, use_thread_count
from python_tests.support.oracle import assert_matches

parametrize_kernels = pytest.mark.parametrize("target", KERNEL_TARGETS[1:-1])


def create_arguments(batch_size, channel_count, basis_count, rank, output_size, dtype):
    shapes = {
        "projected": (batch_size, channel_count, output_size + basis_count * rank),
        "weights": (channel_count, basis_count),
        "up": (basis_count, rank, output_size),
    }
    return {name: torch.randn(shape, dtype=dtype) for name, shape in shapes.items()}


def bind_op(backend):
    return lambda projected, weights, up: ADAPTATION_OP((projected, weights, up), (), backend)


@parametrize_kernels
def test_kernel_matches_the_reference_on_random_calls(target):
    rng = random.Random(0)
    for _ in range(60):
        batch_size, *sizes = (round(limit ** rng.random()) for limit in (90, 9, 9, 40, 300))
        tensors = create_arguments(batch_size - 1, *sizes, torch.float64)
        for tensor in tensors.values():
            tensor.requires_grad_(rng.random() < 0.7)
        with use_thread_count(rng.choice([1, 2, 3])):
            assert_matches(bind_op(target.backend), adapt_channels, tensors)


@parametrize_kernels
def test_float32_kernel_accepts_many_rows_and_strided_arguments(target):
    tensors = create_arguments(3000, 7, 4, 3, 21, torch.float32)
    tensors = {name: t.mT.contiguous().mT.requires_grad_() for name, t in tensors.items()}
    grad = torch.randn(7, 21).expand(3000, -1, -1)
    with use_thread_count(2):
        assert_matches(bind_op(target.backend), adapt_channels, tensors, grad)


def test_error_names_the_invalid_shape():
    tensors = create_arguments(1, 2, 3, 4, 5, torch.float32) | {"projected": torch.zeros(2, 16)}
    with pytest.raises(ValueError, match=r"projected has shape \[2, 16\]; expected \[..., 2, 17\]"):
        bind_op(None)(**tensors)
