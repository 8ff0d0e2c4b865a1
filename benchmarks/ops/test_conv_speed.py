"""Times the causal convolution beside `torch.fft` and `F.conv1d`."""

import functools

import pytest
import torch

from benchmarks.harness import REPETITIONS, create_autograd_call, parametrize_implementations
from lagkernels import causal_conv, reference
from python_tests.support.cases import HAS_GPU, create_conv_case
from python_tests.support.oracle import assert_close

# (rows, C, L, K)
CPU_SHAPES = [
    *((1, 256, length, length) for length in (256, 1024, 4096, 16384)),
    (1, 100, 3000, 3000),
    (8, 128, 1024, 1024),
    (1, 2, 4096, 4096),
    (4, 256, 2048, 128),
    (1, 768, 2048, 4),
]
GPU_SHAPES = [
    *((64, 768, length, length) for length in (256, 1024)),
    *((1, 256, length, length) for length in (4096, 16384)),
    (8, 768, 2048, 4),
]
DTYPE = torch.bfloat16 if HAS_GPU else torch.float32
MAX_CONV1D_TAPS = 256  # above this it is over ten times slower than torch.fft


def convolve_by_fft(x, k, bias):
    length = x.shape[-1]
    min_size = length + k.shape[-1] - 1
    sizes = (factor << shift for factor in (1, 3, 5, 9, 15, 375) for shift in range(1, 20))
    size = min(size for size in sizes if size >= min_size)
    dtype = torch.promote_types(x.dtype, torch.float32)  # torch.fft has no bfloat16
    y = torch.fft.irfft(torch.fft.rfft(x.to(dtype), size) * torch.fft.rfft(k.to(dtype), size), size)
    return (y[..., :length] + bias[:, None]).to(x.dtype)


def convolve_by_conv1d(x, k, bias):
    weight, padding = k.flip(-1)[:, None], k.shape[-1] - 1
    y = torch.nn.functional.conv1d(x, weight, bias, padding=padding, groups=len(k))
    return y[..., : x.shape[-1]]


FUNCTIONS = {"lagkernels": causal_conv, "torch.fft": convolve_by_fft, "conv1d": convolve_by_conv1d}


@functools.lru_cache(maxsize=3)
def create_verified_call(shape, mode, implementation):
    torch.manual_seed(0)
    case = create_conv_case(*shape[1:], rows=shape[0])
    with torch.device("cuda" if HAS_GPU else "cpu"):
        tensors = case.create_arguments(DTYPE, torch.get_default_device(), grad=False)
    grad = None if mode == "forward" else torch.randn_like(tensors["x"])
    # The reference would take minutes for long filters.
    oracle = reference.causal_conv if shape[3] < MAX_CONV1D_TAPS else convolve_by_fft
    float64_tensors = {name: t.double() for name, t in tensors.items()}
    expected = create_autograd_call(
        oracle, float64_tensors, grad if grad is None else grad.double()
    )()
    call = create_autograd_call(FUNCTIONS[implementation], tensors, grad)
    for name, value in call().items():
        assert_close(value, expected[name], label=name)
    return call


@parametrize_implementations(FUNCTIONS)
@pytest.mark.parametrize("repetition", REPETITIONS)
@pytest.mark.parametrize("mode", ["forward", "with backward"])
@pytest.mark.parametrize("shape", GPU_SHAPES if HAS_GPU else CPU_SHAPES, ids=str)
def test_conv_speed(measure_call, shape, mode, repetition, implementation):
    if implementation == "conv1d" and shape[3] > MAX_CONV1D_TAPS:
        pytest.skip("torch.fft is the faster peer")
    measure_call(
        create_verified_call(shape, mode, implementation),
        table=f"Causal convolution, {mode}",
        case="{} × {} × {}, K = {}".format(*shape),
        contender=implementation,
    )
