"""Tests specific to the lag op. contract/ has the tests that all ops share."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lagkernels import lag_linear, lag_maps, reference
from python_tests.support.cases import (
    BACKEND_TARGETS,
    LAG_KERNEL_TARGETS,
    create_lag_case,
    use_thread_count,
)
from python_tests.support.oracle import (
    assert_close,
    assert_matches,
    assert_same_bits,
    copy_to_float64,
    run_forward_backward,
)

parametrize_kernels = pytest.mark.parametrize("target", LAG_KERNEL_TARGETS)
CPU_KERNEL_TARGETS = [kernel for kernel in LAG_KERNEL_TARGETS if kernel.id.startswith("cpu")]
parametrize_cpu_kernels = pytest.mark.parametrize("target", CPU_KERNEL_TARGETS)
parametrize_native_kernels = pytest.mark.parametrize(
    "target", [kernel for kernel in LAG_KERNEL_TARGETS if kernel.id.startswith(("cpu", "cuda"))]
)


def test_reference_matches_the_formula():
    C, M, N, L, H = 2, 3, 2, 4, 3
    tensors = create_lag_case(L, H, maps=(N, M), channels=C).create_arguments(
        torch.float64, rows=1, grad=False
    )
    (x,), k, alpha, beta, bias = tensors.values()
    y = bias.clone()
    for c, m, n, h, l in torch.cartesian_prod(*map(torch.arange, (C, M, N, H, L))).tolist():
        y[c, m, h] += alpha[c, m, n, h] * k[c, m, n, L - 1 + h - l] * beta[c, m, n, l] * x[c, n, l]
    assert_close(reference.lag_maps(x, k, alpha, beta, bias), y)
    first_pair = [t[:, 0, :1] for t in (k, alpha, beta)]
    assert_close(
        reference.lag_linear(x[:, 0], *(t[:, 0] for t in first_pair), bias[:, 0]),
        reference.lag_maps(x[:, :1], *(t[:, None] for t in first_pair), bias[:, :1])[:, 0],
    )


def test_first_lag_maps_the_newest_value_to_the_first_step():
    y = lag_linear(torch.tensor([1.0, 10.0, 100.0]), torch.tensor([1.0, 2.0, 3.0, 4.0]))
    assert y.tolist() == [123, 234]


@parametrize_native_kernels
@settings(max_examples=60)
@given(
    lookback=st.integers(1, 300),
    horizon=st.integers(1, 300),
    maps=st.none() | st.tuples(st.integers(1, 5), st.integers(1, 5)),
    channels=st.none() | st.integers(1, 9),
    optional=st.sets(st.sampled_from(["alpha", "beta", "bias"])),
    rows=st.integers(3, 70),
    thread_count=st.integers(1, 4),
)
def test_kernel_matches_the_reference_on_random_shapes(
    target, lookback, horizon, thread_count, **options
):
    torch.manual_seed(0)
    case = create_lag_case(lookback, horizon, **options)
    with use_thread_count(thread_count):
        assert_matches(
            target.bind_op(case), case.oracle, case.create_arguments(target.dtype, target.device)
        )


@parametrize_cpu_kernels
@pytest.mark.parametrize(
    "case",
    [
        create_lag_case(14113, 3),
        create_lag_case(5, 14113),
        create_lag_case(1500, 2100, rows=9),
        # The partial sums exceed the cache.
        create_lag_case(200, 190, maps=(4, 5), activation="gelu", rows=301),
        create_lag_case(720, 96, maps=(6, 2), rows=2),  # threads split the maps, not the rows
    ],
    ids=lambda case: case.name,
)
def test_kernel_matches_the_reference_on_large_shapes(case, target):
    assert_matches(target.bind_op(case), case.oracle, case.create_arguments())


def copy_with_axis_order(tensor, order):
    """Return a copy whose axes are stored in `order`."""
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype).copy_(tensor.detach())


@pytest.mark.parametrize(
    "target", [kernel for kernel in CPU_KERNEL_TARGETS if "fft" not in kernel.id]
)
@pytest.mark.parametrize("has_long_output", [False, True], ids=["long input", "long output"])
@pytest.mark.parametrize(
    ("lengths", "maps", "rows", "order"),
    [
        pytest.param((4500, 3), (3, 2), 5, (0, 1, 2), id="split by length"),
        pytest.param((70, 5), (1, 2), 300, (0, 1, 2), id="split by rows"),
        pytest.param((9, 2), (1, 1), 40000, (0, 1, 2), id="more slices than threads"),
        pytest.param((131, 5), (2, 1), 1100, (1, 2, 0), id="rows are contiguous"),
        pytest.param((37, 19), (17, 18), 3, (0, 2, 1), id="maps are contiguous"),
        pytest.param((3, 1), (1, 3), 500, (2, 1, 0), id="rows shorter than a vector"),
    ],
)
def test_work_partition_is_deterministic_and_keeps_rows_independent(
    target, has_long_output, lengths, maps, rows, order
):
    direction = -1 if has_long_output else 1
    case = create_lag_case(
        *lengths[::direction], maps=maps[::direction], activation="gelu", rows=rows
    )
    tensors, op = case.create_arguments(), target.bind_op(case)
    x = tensors["x"] = copy_with_axis_order(tensors["x"], order).requires_grad_()
    grad = copy_with_axis_order(torch.randn_like(op(**tensors)), order)
    with use_thread_count(3):
        first_results = assert_matches(op, case.oracle, tensors, grad)
        assert_same_bits(run_forward_backward(op, tensors, grad)[0], first_results)
        x.detach()[1] = grad[1] = math.nan
        nan_results, _ = run_forward_backward(op, tensors, grad)
    other_rows = torch.arange(rows) != 1
    for name in "output", "x":
        assert torch.equal(nan_results[name][other_rows], first_results[name][other_rows]), name


@pytest.mark.parametrize("target", [kernel for kernel in CPU_KERNEL_TARGETS if "fft" in kernel.id])
@pytest.mark.parametrize("thread_count", [1, 3])
@pytest.mark.parametrize(
    "case",
    [
        create_lag_case(300, 41, channels=37, rows=1),
        create_lag_case(33, 270, maps=(5, 3), channels=4, activation="gelu", rows=2),
        create_lag_case(90, 90, maps=(7, 9), optional=(), rows=2),
    ],
    ids=lambda case: case.name,
)
def test_fft_with_a_pair_in_each_lane_matches_the_reference(target, thread_count, case):
    """Few rows and many pairs select that layout."""
    op = target.bind_op(case)
    with use_thread_count(thread_count):
        for dtype in torch.float64, torch.bfloat16, torch.float32:
            assert_matches(op, case.oracle, tensors := case.create_arguments(dtype))
        tensors["k"].data *= 1e-15
        tensors["x"] = (tensors["x"].detach().mT.contiguous().mT * 1e20).requires_grad_()
        if "bias" in tensors:
            tensors["bias"].requires_grad_(False)
        assert_matches(op, case.oracle, tensors)


@pytest.mark.parametrize("target", [kernel for kernel in CPU_KERNEL_TARGETS if "thin" in kernel.id])
@pytest.mark.parametrize("direction", [1, -1], ids=["long input", "long output"])
@pytest.mark.parametrize(
    ("lengths", "options"),
    [
        ((1001, 1), {"maps": (5, 6), "rows": 2}),
        ((1001, 1), {"maps": (6, 7), "rows": 1, "optional": ()}),
        ((803, 3), {"maps": (7, 5), "channels": 2, "activation": "gelu", "rows": 5}),
        ((203, 21), {"maps": (4, 5), "rows": 1}),
    ],
    ids=["folded scales", "no scales", "two blocks of rows", "long sums"],
)
def test_direct_sums_match_the_reference(target, direction, lengths, options):
    """Few rows and many pairs select that variant of the thin route, above all in bfloat16."""
    case = create_lag_case(*lengths[::direction], **options)
    op = target.bind_op(case)
    for dtype, thread_count in (torch.float64, 1), (torch.float32, 1), (torch.bfloat16, 3):
        with use_thread_count(thread_count):
            assert_matches(op, case.oracle, tensors := case.create_arguments(dtype))
    for required_name in tensors:
        for name, tensor in tensors.items():
            tensor.requires_grad_(name == required_name)
        assert_matches(op, case.oracle, tensors)


def test_million_lags_run_without_a_dense_matrix():
    length = 500_000
    x, k = torch.randn(2, length), torch.randn(2 * length - 1)
    spectrum = torch.fft.rfft(x.double(), 2 * length) * torch.fft.rfft(k.double(), 2 * length)
    assert_close(lag_linear(x, k), torch.fft.irfft(spectrum)[:, length - 1 : -1])


@pytest.mark.parametrize(
    "target", [BACKEND_TARGETS[1], *(k for k in LAG_KERNEL_TARGETS if k.values[0].device == "cuda")]
)
def test_op_supports_more_than_2_to_the_31_outputs(target):
    case = create_lag_case(2, 1024)
    tensors = case.create_arguments(torch.bfloat16, target.device, rows=2**21 + 3)
    y = target.bind_op(case)(**tensors)
    (dx,) = torch.autograd.grad(y, tensors["x"], y.detach())
    last_rows = copy_to_float64({**tensors, "x": tensors["x"][-5:]})
    expected, _ = run_forward_backward(case.oracle, last_rows, y[-5:].detach())
    assert_close(y[-5:], expected["output"])
    assert_close(dx[-5:], expected["x"])


@parametrize_kernels
def test_bfloat16_sums_accumulate_in_float32(target):
    shapes = {"x": (4096, 1), "k": (1,), "alpha": (1,), "beta": (1,), "bias": (1,)}
    tensors = {
        name: torch.ones(shape, dtype=torch.bfloat16, device=target.device, requires_grad=True)
        for name, shape in shapes.items()
    }
    lag_linear(**tensors, backend=target.backend).sum().backward()
    assert [t.grad.item() for t in list(tensors.values())[1:]] == [4096] * 4


@parametrize_kernels
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_relu_matches_the_reference(target, dtype):
    if target.backend == "cuda:tensor_core" and dtype == torch.float32:
        pytest.skip("the route has no float32 kernel")
    case = create_lag_case(40, 33, maps=(2, 2), activation="relu")
    tensors = case.create_arguments(dtype, target.device)
    # Within rounding error of z = 0 either slope is valid, so the gradient is masked there.
    z = reference.lag_maps(**copy_to_float64(tensors))
    assert_matches(
        target.bind_op(case), case.oracle, tensors, torch.randn_like(z) * (z.abs() > 0.05)
    )


@parametrize_native_kernels
def test_inactive_relu_blocks_an_infinite_gradient(target):
    case = create_lag_case(9, 7, maps=(1, 2), activation="relu")
    tensors = case.create_arguments(target.dtype, target.device)
    grad = torch.where(case.oracle(**copy_to_float64(tensors)) > 0, 1.0, math.inf)
    assert_matches(target.bind_op(case), case.oracle, tensors, grad)


def evaluate_activation(z, activation, target):
    """Return the activation and its slope at exactly `z`, which is passed as the bias."""
    bias = z[None].to(target.device).requires_grad_()
    zeros = bias.new_zeros(1, 1), bias.new_zeros(1, 1, len(z))
    y = lag_maps(*zeros, bias=bias, activation=activation, backend=target.backend)
    return y[0].detach().cpu(), torch.autograd.grad(y.sum(), bias)[0][0].cpu()


@parametrize_native_kernels
@pytest.mark.parametrize("activation", ["gelu", "relu"])
def test_activation_and_slope_are_accurate_elementwise(target, activation):
    z = torch.cat([torch.linspace(-15, 15, 3001), torch.tensor([0, 1e-30, 1e30, -1e30, math.nan])])
    z = z.to(target.dtype)
    tolerance = 4e-7 if target.dtype == torch.float32 else torch.finfo(target.dtype).eps
    value, slope = evaluate_activation(z, activation, target)
    z_float64 = z.double().requires_grad_()
    expected = getattr(torch.nn.functional, activation)(z_float64)
    (expected_slope,) = torch.autograd.grad(expected.sum(), z_float64)
    assert ((value - expected).abs() <= tolerance * z.abs())[:-1].all()
    assert (slope - expected_slope)[:-1].abs().max() < tolerance
    assert value[-1].isnan()


@pytest.mark.parametrize(
    "target", [kernel for kernel in CPU_KERNEL_TARGETS if "fft" not in kernel.id]
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("scale", [1.0, 1.5, 0.3, 1e-3])
def test_half_precision_is_read_and_rounded_as_torch_does(target, dtype, scale):
    x = torch.arange(-(2**15), 2**15).short().view(dtype)[:, None]
    k = torch.tensor([scale], dtype=dtype)
    y = lag_linear(x, k, backend=target.backend)
    torch.testing.assert_close(y, x * k, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"x": [5], "k": [4]}, r"k has 4 lags; expected L\+H-1, at least 5"),
        ({"x": [2, 0], "k": [4]}, "x has shape .* a length L of at least 1"),
        ({"x": [], "k": [4]}, r"x has shape \[\]; expected \[..., L\]"),
        ({"x": [2, 5], "k": [3, 8]}, r"x has shape \[2, 5\]; expected .* \[..., 3, L\]"),
        ({"x": [5], "k": [8], "alpha": [5]}, r"alpha has shape \[5\]; expected \[4\]"),
        ({"x": [5], "k": [8], "beta": [4]}, r"beta has shape \[4\]; expected \[5\]"),
        ({"x": [3, 5], "k": [3, 8], "bias": [4]}, r"bias has shape \[4\]; expected \[3, 4\]"),
    ],
)
def test_lag_linear_rejects_invalid_shapes(shapes, message):
    with pytest.raises(ValueError, match=message):
        lag_linear(**{name: torch.zeros(shape) for name, shape in shapes.items()})


def test_lag_maps_rejects_invalid_arguments():
    x, k = torch.zeros(3, 5), torch.zeros(4, 2, 8)
    with pytest.raises(ValueError, match=r"expected \[..., N, L\], which is \[..., 2, L\]"):
        lag_maps(x, k)
    with pytest.raises(ValueError, match="expected no empty axis"):
        lag_maps(x[:2], k[:0])
    with pytest.raises(ValueError, match="activation is 'tanh'; expected None, 'gelu' or 'relu'"):
        lag_maps(x[:2], k, activation="tanh")
