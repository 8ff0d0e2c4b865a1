"""Times the ridge solve and torch's batched Cholesky, in float64."""

import functools

import pytest
import torch

from benchmarks.baselines.ridge import IMPLEMENTATIONS, generate_systems, solve_by_triangular_solves
from benchmarks.harness import create_autograd_call, parametrize_implementations
from python_tests.support.cases import HAS_GPU
from python_tests.support.oracle import assert_close

# (grams, penalties, F, H)
CPU_SHAPES = [
    (320, 21, 32, 24),
    (100, 21, 97, 24),
    (7, 21, 337, 24),
    (1, 21, 721, 24),
    (1, 1, 2049, 720),
    (1, 1, 9, 24),
]
GPU_SHAPES = [(321, 21, 97, 24), (320, 21, 32, 24), (1, 21, 721, 24)]
SHAPES = GPU_SHAPES if HAS_GPU else CPU_SHAPES
BACKWARD_SHAPES = [(320, 21, 32, 24), (321, 21, 97, 24) if HAS_GPU else (1, 4, 337, 24)]


@functools.lru_cache(maxsize=1)
def create_inputs(shape, with_backward):
    """Return the arguments, the output gradient, and torch's results."""
    torch.manual_seed(0)
    options = {"dtype": torch.float64, "device": "cuda" if HAS_GPU else "cpu"}
    tensors = generate_systems(*shape, **options)
    grad = torch.randn(shape, **options) if with_backward else None
    return tensors, grad, create_autograd_call(solve_by_triangular_solves, tensors, grad)()


def create_verified_call(shape, with_backward, implementation):
    tensors, grad, expected = create_inputs(shape, with_backward)
    call = create_autograd_call(IMPLEMENTATIONS[implementation], tensors, grad)
    for name, value in call().items():
        assert_close(value, expected[name], label=name)
    return call


@parametrize_implementations(IMPLEMENTATIONS)
@pytest.mark.parametrize(
    ("shape", "with_backward"),
    [*((shape, False) for shape in SHAPES), *((shape, True) for shape in BACKWARD_SHAPES)],
    ids=str,
)
def test_ridge_speed(measure_call, shape, with_backward, implementation):
    gram_count, penalty_count, feature_count, target_count = shape
    call = graph_call = create_verified_call(shape, with_backward, implementation)
    if implementation == "lagkernels":  # its check synchronises, which graph capture forbids
        unchecked = functools.partial(IMPLEMENTATIONS[implementation], check=False)
        graph_call = create_autograd_call(unchecked, *create_inputs(shape, with_backward)[:2])
    measure_call(
        call,
        graph_call=None if implementation == "cholesky_solve" else graph_call,  # synchronises
        table="Ridge solve, " + ("with backward" if with_backward else "forward"),
        case=f"{gram_count * penalty_count} × {feature_count} → {target_count}",
        contender=implementation,
    )
