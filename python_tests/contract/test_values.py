"""Every op and back end is accurate for any shape and layout, and its rows are independent."""

import math

import pytest
import torch

from python_tests.support.cases import (
    BACKEND_TARGETS,
    CASES,
    KERNEL_TARGETS,
    NARROW_CASES,
    TYPICAL_CASES,
    parametrize_cases,
)
from python_tests.support.oracle import (
    TOLERANCES,
    assert_close,
    assert_matches,
    assert_same_bits,
    run_forward_backward,
)
from python_tests.support.strides import (
    copy_transposed,
    copy_with_offset,
    copy_with_stride_two,
    expand_first_row,
)


def replace_first_argument(tensors, value):
    return {**tensors, next(iter(tensors)): value}


def get_first_argument(tensors):
    return next(iter(tensors.values()))


@parametrize_cases(CASES, KERNEL_TARGETS)
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.usefixtures("_fill_new_tensors_with_nan")
def test_output_and_gradients_match_the_oracle(case, target, dtype):
    tensors = case.create_arguments(dtype, target.device)
    expected_error = None
    if str(target.backend).startswith("triton") and dtype == torch.float64:
        expected_error = "no float64 kernel"
    if target.backend == "cuda:tensor_core" and dtype.itemsize > 2:
        expected_error = "its kernels take float16 and bfloat16"
    if expected_error:
        with pytest.raises(RuntimeError, match=expected_error):
            target.bind_op(case)(**tensors)
        return
    actual = assert_matches(target.bind_op(case), case.oracle, tensors)
    assert {t.dtype for t in actual.values()} == {dtype}
    assert actual["output"].device == get_first_argument(tensors).device
    with torch.no_grad():
        assert torch.equal(target.bind_op(case)(**tensors), actual["output"])


@parametrize_cases(TYPICAL_CASES, KERNEL_TARGETS)
@pytest.mark.usefixtures("_fill_new_tensors_with_nan")
def test_backward_computes_each_gradient_alone(case, target):
    tensors = case.create_arguments(target.dtype, target.device, rows=3)
    for required_name in tensors:
        leaves = {
            name: t.detach().requires_grad_(name == required_name) for name, t in tensors.items()
        }
        assert_matches(target.bind_op(case), case.oracle, leaves)


@parametrize_cases(TYPICAL_CASES, KERNEL_TARGETS)
@pytest.mark.usefixtures("_fill_new_tensors_with_nan")
def test_op_accepts_empty_batch(case, target):
    assert_matches(
        target.bind_op(case),
        case.oracle,
        case.create_arguments(target.dtype, target.device, rows=0),
    )


@parametrize_cases(TYPICAL_CASES, BACKEND_TARGETS)
@pytest.mark.parametrize("batch_shape", [(), (2, 3), (2, 1, 3)], ids=str)
def test_op_accepts_any_number_of_batch_axes(case, target, batch_shape):
    tensors = case.create_arguments(target.dtype, target.device, rows=math.prod(batch_shape))
    for name in case.batched_names:
        tensors[name] = tensors[name].view((*batch_shape, *tensors[name].shape[1:]))
    assert_matches(target.bind_op(case), case.oracle, tensors)


@parametrize_cases(TYPICAL_CASES, KERNEL_TARGETS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "layout", [copy_with_offset, copy_with_stride_two, copy_transposed, expand_first_row]
)
def test_op_accepts_any_strides_and_keeps_its_inputs(case, target, layout, dtype):
    if dtype == torch.float32 and target.dtype != dtype:
        dtype = torch.float16
    contiguous_tensors = case.create_arguments(dtype, target.device, grad=False)
    # Equal bases would make a gradient vanish, and its relative error meaningless.
    strided_names = case.batched_names if layout is expand_first_row else contiguous_tensors
    tensors = {
        n: (layout(t) if n in strided_names else t).requires_grad_()
        for n, t in contiguous_tensors.items()
    }
    grad = layout(torch.randn_like(case.oracle(**contiguous_tensors)))
    original_values = {name: t.clone() for name, t in {**tensors, "grad": grad}.items()}
    assert_matches(target.bind_op(case), case.oracle, tensors, grad)
    assert_same_bits({**tensors, "grad": grad}, original_values)


@parametrize_cases(TYPICAL_CASES, BACKEND_TARGETS)
@pytest.mark.parametrize(
    "loss",
    [
        lambda y: y.sum(),
        lambda y: torch.cat([y, y * 2], -1).square().sum(),
        lambda y: y.transpose(0, -1).contiguous().cumsum(0).square().sum(),
        lambda y: y.mul_(3).square().sum(),
    ],
    ids=["sum", "cat", "transpose", "in-place"],
)
def test_backward_accepts_gradients_of_downstream_ops(case, target, loss):
    tensors = case.create_arguments(target.dtype, target.device)
    assert_matches(
        lambda **t: loss(target.bind_op(case)(**t)), lambda **t: loss(case.oracle(**t)), tensors
    )


@parametrize_cases(TYPICAL_CASES, KERNEL_TARGETS)
@pytest.mark.parametrize("extreme_value", [math.nan, math.inf, 1e30])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter
def test_rows_are_independent(case, target, extreme_value):
    tensors = case.create_arguments(target.dtype, target.device)
    expected, grad = run_forward_backward(target.bind_op(case), tensors)
    for t in grad, *(tensors[name] for name in case.batched_names):
        t.data[4].view(-1)[1] = extreme_value
    actual, _ = run_forward_backward(
        target.bind_op(case, **case.nonblocking_options), tensors, grad
    )
    other_rows = torch.arange(case.rows) != 4
    for name in "output", *case.batched_names:
        assert torch.equal(actual[name][other_rows], expected[name][other_rows])
    assert not actual["output"][4].abs().max() < 1e20


@parametrize_cases(NARROW_CASES, KERNEL_TARGETS)
def test_op_accepts_more_rows_than_the_grid_limit(case, target):
    if target.is_simulated and target.backend != "cuda":
        pytest.skip("too slow to interpret or emulate")
    tensors = case.create_arguments(target.dtype, target.device, rows=128 * 862)
    # Terms of one sign expose accumulated rounding error.
    grad = torch.full_like(case.oracle(**tensors), 0.1)
    assert_matches(target.bind_op(case), case.oracle, tensors, grad)


@parametrize_cases(TYPICAL_CASES, KERNEL_TARGETS)
def test_op_accepts_offsets_above_32_bits(case, target):
    if target.is_interpreted:
        pytest.skip("the interpreter copies each argument's whole storage")
    tensors = case.create_arguments(torch.bfloat16, target.device, rows=17, grad=False)
    rows = get_first_argument(tensors)
    # On a CPU, only the pages that are touched take memory.
    strided_rows = rows.new_empty(17, 2**27 + 8)[:, : rows[0].numel()].view(rows.shape).copy_(rows)
    tensors = {
        name: t.requires_grad_()
        for name, t in replace_first_argument(tensors, strided_rows).items()
    }
    assert_matches(target.bind_op(case), case.oracle, tensors)


@parametrize_cases(TYPICAL_CASES, KERNEL_TARGETS)
def test_first_call_equals_cached_call(case, target):
    tensors = case.create_arguments(
        target.dtype, target.device, rows=23
    )  # unique, so not yet cached
    first_results, grad = run_forward_backward(target.bind_op(case), tensors)
    for name, value in run_forward_backward(target.bind_op(case), tensors, grad)[0].items():
        assert_close(value, first_results[name], label=name)
