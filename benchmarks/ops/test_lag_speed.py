"""Times the lag op and its peers, with scales and bias, after checking their values."""

import functools
from typing import NamedTuple

import pytest
import torch

from benchmarks.baselines.lag import IMPLEMENTATIONS, create_linear_call
from benchmarks.harness import REPETITIONS, create_autograd_call, parametrize_implementations
from lagkernels import reference
from python_tests.support.cases import HAS_GPU, create_lag_case
from python_tests.support.oracle import assert_close


class Shape(NamedTuple):
    rows: int
    maps: int
    lookback: int
    horizon: int
    dtype: torch.dtype = torch.float32

    def __str__(self):
        suffix = "" if self.dtype == torch.float32 else ", bf16"
        return f"{self.rows} × {self.maps} × {self.lookback} → {self.horizon}{suffix}"


CPU_SHAPES = [
    Shape(8192, 1, 96, 96),
    Shape(8192, 1, 96, 720),
    Shape(8192, 1, 720, 720),
    Shape(1024, 1, 4096, 4096),
    Shape(2048, 12, 96, 96),
    Shape(1024, 12, 192, 192),
    Shape(1024, 12, 336, 336),
    Shape(512, 12, 720, 720),
    # Similar sizes that are multiples of neither the FFT size nor the SIMD width.
    Shape(8191, 1, 100, 100),
    Shape(8191, 1, 700, 700),
    Shape(2047, 12, 100, 100),
    Shape(1023, 12, 350, 350),
    Shape(511, 12, 700, 700),
    # Short maps, which take the dense route; few rows; and the call overhead.
    Shape(8192, 1, 24, 24),
    Shape(8192, 1, 96, 1),
    Shape(32, 4, 96, 96),
    Shape(1, 1, 720, 720),
    Shape(2, 1, 8, 8),
]

GPU_SHAPES = [
    Shape(55168, 1, 96, 720, torch.bfloat16),
    Shape(8768, 12, 720, 720, torch.bfloat16),
    Shape(8768, 12, 720, 720),
    Shape(4096, 1, 4096, 4096, torch.bfloat16),
    Shape(3001, 7, 900, 900, torch.bfloat16),
    Shape(1792, 4, 96, 96, torch.bfloat16),
    Shape(2, 1, 8, 8),
]


@functools.lru_cache(maxsize=1)
def create_inputs(shape):
    """Return the op's tensors, an output gradient, and the float64 results."""
    torch.manual_seed(0)
    case = create_lag_case(
        shape.lookback, shape.horizon, maps=(shape.maps, shape.maps), rows=shape.rows
    )
    with torch.device("cuda" if HAS_GPU else "cpu"):
        tensors = case.create_arguments(shape.dtype, torch.get_default_device(), grad=False)
    grad = tensors["x"].new_empty(shape.rows, shape.maps, shape.horizon).normal_()
    float64_tensors = {name: t.double() for name, t in tensors.items()}
    expected = (
        create_linear_call(float64_tensors, grad.double())()
        | create_autograd_call(reference.lag_maps, float64_tensors, grad.double())()
    )
    return tensors, grad, expected


@functools.lru_cache(maxsize=len(IMPLEMENTATIONS))
def create_verified_call(shape, mode, implementation):
    tensors, grad, expected = create_inputs(shape)
    call = IMPLEMENTATIONS[implementation](tensors, None if mode == "forward" else grad)
    is_lagkernels = implementation.startswith("lagkernels")
    for name, value in call().items():
        # A peer may sum its parameters' gradients in half precision, so those are not checked.
        if is_lagkernels or name in ("output", "x") or shape.dtype == torch.float32:
            assert_close(value.flatten(), expected[name].flatten(), label=name)
    return call


@parametrize_implementations(IMPLEMENTATIONS)
@pytest.mark.parametrize("repetition", REPETITIONS)
@pytest.mark.parametrize("mode", ["forward", "with backward"])
@pytest.mark.parametrize("shape", GPU_SHAPES if HAS_GPU else CPU_SHAPES, ids=str)
def test_lag_speed(measure_call, shape, mode, repetition, implementation):
    if implementation.endswith("tensor_core") and shape.dtype == torch.float32:
        pytest.skip("this route takes only half precision")
    measure_call(
        create_verified_call(shape, mode, implementation),
        case=str(shape),
        table=f"Lag op, {mode}",
        contender=implementation,
    )


@pytest.mark.skipif(HAS_GPU, reason="page faults are a cost of the CPU")
@parametrize_implementations(name for name in IMPLEMENTATIONS if name != "compiled")
@pytest.mark.parametrize("repetition", REPETITIONS)
@pytest.mark.parametrize("shape", [Shape(6007, 1, 700, 700)], ids=str)
def test_lag_speed_with_kept_outputs(measure_call, shape, repetition, implementation):
    """No output is freed, so each is newly mapped memory."""
    call, outputs = create_verified_call(shape, "forward", implementation), []
    measure_call(
        lambda: outputs.append(call()),
        case=str(shape),
        table="Newly mapped output of the lag op",
        contender=implementation,
    )
    outputs.clear()
