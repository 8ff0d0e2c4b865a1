"""The limits of the ridge solve's CUDA kernel."""

import pytest
import torch

from lagkernels import ridge_solve
from lagkernels.ops.ridge.problem import MAX_CUDA_FEATURES
from python_tests.support.cases import HAS_GPU, create_ridge_case
from python_tests.support.oracle import assert_matches

DEVICE = "cuda" if HAS_GPU else "cpu"


@pytest.mark.parametrize("backend", ["cpu", pytest.param("cuda", marks=pytest.mark.triton)])
def test_registered_op_rejects_half_tensors_before_launch(backend):
    case, device = create_ridge_case(3, 2, 1), DEVICE if backend == "cuda" else "cpu"
    op, arguments = case.create_registered_call(
        case.create_arguments(torch.bfloat16, device, grad=False), backend
    )
    with pytest.raises(
        (TypeError, RuntimeError), match=r"gram has dtype torch\.bfloat16; expected float32 or"
    ):
        op(*arguments)


@pytest.mark.triton
@pytest.mark.parametrize(("dtype", "max_features"), MAX_CUDA_FEATURES.items(), ids=str)
def test_kernel_accepts_max_features_and_rejects_one_more(dtype, max_features):
    case = create_ridge_case(max_features, 200, 2, rows=2)
    assert_matches(
        lambda **t: case.op(**t, backend="cuda"), case.oracle, case.create_arguments(dtype, DEVICE)
    )
    oversized_arguments = create_ridge_case(max_features + 1, 3, 2, rows=3).create_arguments(
        dtype, DEVICE
    )
    assert_matches(ridge_solve, case.oracle, oversized_arguments)
    with pytest.raises(
        RuntimeError,
        match=f"F is {max_features + 1}, and its kernel takes at most {max_features}",
    ):
        ridge_solve(**oversized_arguments, backend="cuda")
