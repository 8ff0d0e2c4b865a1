"""Random calls of every CPU kernel, for `make test-sanitized`. A finding ends the process."""

import random
from pathlib import Path

import pytest
import torch

from lagkernels import _native
from python_tests.models import test_fused_pass
from python_tests.nn import test_modules
from python_tests.ops import test_adaptation, test_encoder
from python_tests.support.cases import Target, use_thread_count
from python_tests.support.oracle import TOLERANCES, assert_matches
from python_tests.support.random_cases import (
    CASE_GENERATORS,
    draw_conv_case,
    draw_lag_case,
    draw_linear_case,
    draw_ridge_case,
)
from python_tests.support.strides import (
    copy_transposed,
    copy_with_offset,
    copy_with_stride_two,
    expand_first_row,
)

CALL_COUNT = 50
CPU_ROUTES = {
    draw_conv_case: _native.ConvRoute.__members__,
    draw_lag_case: _native.LagRoute.__members__,
    draw_ridge_case: _native.RidgeRoute.__members__,
}
KERNEL_PARAMETERS = [
    pytest.param(draw_case, backend, id=f"{draw_case.__name__}-{backend}")
    for draw_case in CASE_GENERATORS
    for name in _native.get_instruction_sets()
    for backend in (
        f"cpu:{name}",
        *(f"cpu:{name}:{route}" for route in CPU_ROUTES.get(draw_case, ())),
    )
]
LAYOUTS = [torch.clone, torch.clone, copy_with_offset, copy_with_stride_two, copy_transposed]


def test_native_module_is_built_with_sanitizers():
    module = Path(_native.__file__).read_bytes()
    assert b"__asan_report_store" in module
    assert b"__ubsan_handle" in module


def has_stable_relative_error(shape, dtype):
    """In a result with very few elements, cancellation can make the relative error large."""
    return dtype == torch.float64 or shape.numel() >= 8


@pytest.mark.parametrize(("draw_case", "backend"), KERNEL_PARAMETERS)
def test_kernels_match_the_reference_on_random_calls(draw_case, backend):
    rng = random.Random(backend)
    for _ in range(CALL_COUNT):
        case = draw_case(rng, 30_000_000)
        shape = case.oracle(**case.create_arguments(device="meta")).shape
        dtypes = [
            d
            for d in TOLERANCES
            if has_stable_relative_error(shape, d)
            and (draw_case != draw_linear_case or d.itemsize > 2)
        ]
        dtype, thread_count = rng.choice(dtypes), rng.choice([1, 2, 3, 5])
        tensors = {}
        for name, t in case.create_arguments(dtype, grad=False).items():
            layout = rng.choice(LAYOUTS + [expand_first_row] * (name in case.batched_names))
            requires_grad = rng.random() < 0.7 and has_stable_relative_error(t.shape, dtype)
            tensors[name] = layout(t).requires_grad_(requires_grad)
        grad = rng.choice([*LAYOUTS, expand_first_row])(torch.randn(shape).to(dtype))

        def run_op(case=case, **tensors):
            return case.op(**tensors, backend=backend)

        try:
            with use_thread_count(thread_count):
                assert_matches(run_op, case.oracle, tensors, grad)
        except AssertionError as error:
            error.add_note(f"{case.name}, {case.rows} rows, {dtype}, {thread_count} threads")
            raise


@pytest.mark.parametrize("instruction_set", _native.get_instruction_sets())
def test_fused_network(instruction_set):
    test_fused_pass.test_forecast_loss_and_gradients_match_the_reference(instruction_set)


@pytest.mark.parametrize("instruction_set", _native.get_instruction_sets())
@pytest.mark.parametrize("module", [test_adaptation, test_encoder], ids=["adaptation", "encoder"])
def test_tstruct_kernels(module, instruction_set):
    module.test_kernel_matches_the_reference_on_random_calls(Target(f"cpu:{instruction_set}"))


@pytest.mark.parametrize("shape", [(0, 5, 2), (3, 1, 2), (300, 50, 7)])
def test_revin_kernel(shape):
    test_modules.test_revin_kernel_matches_gradient_path_and_isolates_nan(torch.float32, shape)
