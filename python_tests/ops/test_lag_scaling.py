"""Every FFT route meets the error bound for parameters and rows of any range."""

import functools
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lagkernels import _native
from lagkernels.ops.lag.fallbacks import count_fallbacks
from python_tests.support.cases import HAS_GPU, create_lag_case
from python_tests.support.oracle import (
    assert_close,
    assert_matches,
    copy_to_float64,
    run_forward_backward,
)

pytestmark = [
    pytest.mark.usefixtures("fresh_dispatcher"),
    pytest.mark.filterwarnings("ignore:lagkernels uses a slower route"),
]

DEVICE = "cuda" if HAS_GPU else "cpu"
parametrize_routes = pytest.mark.parametrize(
    ("route", "dtype"),
    [
        (None, torch.float32),
        ("cpu:fft", torch.float64),
        *((f"cpu:{name}:fft", torch.float32) for name in _native.get_instruction_sets()),
        pytest.param("cuda", torch.float32, marks=pytest.mark.triton),
        pytest.param("cuda:tensor_core", torch.bfloat16, marks=pytest.mark.triton),
    ],
    ids=str,
)
CASE = create_lag_case(201, 200, maps=(2, 2), optional=("alpha", "beta"), rows=17)


def create_arguments(route, dtype, case=CASE):
    return case.create_arguments(dtype, DEVICE if str(route).startswith("cuda") else "cpu")


def scale_tensors(tensors, **factors):
    for name, factor in factors.items():
        tensors[name].data *= torch.as_tensor(factor).to(tensors[name].device)


def add_exponential_factor(tensors, rate, pair=slice(None)):
    """Scale k, alpha and beta by exponentials whose product is 1, so the matrix is unchanged."""
    horizon, lookback = tensors["alpha"].shape[-1], tensors["beta"].shape[-1]
    exponents = {
        "k": -torch.arange(1.0 - lookback, horizon),
        "alpha": torch.arange(float(horizon)),
        "beta": -torch.arange(float(lookback)),
    }
    for name, exponent in exponents.items():
        tensors[name].data[pair] *= torch.exp(rate * exponent).to(tensors[name].device)


def check_values(route, tensors, case=CASE):
    """Compare with the reference, and return whether a slower route replaced the FFT."""
    fallback_count = count_fallbacks()
    with warnings.catch_warnings(record=True, action="always") as warning_records:
        assert_matches(functools.partial(case.op, backend=route), case.oracle, tensors)
    return count_fallbacks() > fallback_count or any(
        "amplify" in str(w.message) for w in warning_records
    )


@parametrize_routes
@pytest.mark.parametrize(("rate", "falls_back"), [(0.002, False), (0.04, True), (-0.08, True)])
def test_guard_falls_back_only_for_large_cancelling_scales(route, dtype, rate, falls_back):
    tensors = create_arguments(route, dtype)
    add_exponential_factor(tensors, rate * (2 if dtype == torch.float64 else 1))
    assert check_values(route, tensors) == falls_back


@parametrize_routes
def test_guard_detects_a_single_amplified_pair(route, dtype):
    tensors = create_arguments(route, dtype)
    add_exponential_factor(tensors, 0.08, pair=(1, 0))
    assert check_values(route, tensors)


@parametrize_routes
@pytest.mark.parametrize("scale", ["alpha", "beta"])
def test_guard_covers_the_gradient_of_a_zero_scale(route, dtype, scale):
    """The output is exactly 0, while the other scale masks k's huge lags in this gradient."""
    tensors = create_arguments(route, dtype)
    masked_lags = torch.arange(400) >= 350
    scale_tensors(tensors, k=1 + 1e9 * masked_lags, **{scale: 0.0})
    if scale == "alpha":
        scale_tensors(tensors, beta=torch.arange(201) >= 60)
    else:
        scale_tensors(tensors, alpha=torch.arange(200) < 140)
    assert check_values(route, tensors)


@parametrize_routes
@pytest.mark.parametrize(
    "factors",
    [
        {"k": 0.0},
        {"alpha": 0.0},
        {"k": 1e-30},
        {"k": 1e-12, "alpha": 1e12},
        {"k": 1e-15, "beta": 1e20, "x": 1e-10},
    ],
    ids=str,
)
def test_uniformly_tiny_or_huge_parameters_keep_the_fft(route, dtype, factors):
    tensors = create_arguments(route, dtype)
    scale_tensors(tensors, **factors)
    assert not check_values(route, tensors)


@parametrize_routes
def test_scales_that_cross_zero_keep_the_fft(route, dtype):
    tensors = create_arguments(route, dtype)
    for name in "alpha", "beta":
        tensors[name].data.normal_()[..., ::7] = 0
    assert not check_values(route, tensors)


@parametrize_routes
def test_rows_near_the_largest_float_do_not_overflow(route, dtype):
    tensors = create_arguments(route, dtype)
    tensors["x"].data.uniform_(0, 1e37)
    scale_tensors(tensors, k=0.1)
    assert_close(CASE.op(**tensors, backend=route), CASE.oracle(**copy_to_float64(tensors)))


@parametrize_routes
def test_infinite_parameter_reaches_only_the_outputs_that_use_it(route, dtype):
    tensors = create_arguments(route, dtype)
    tensors["k"].data[0, 0, -1] = torch.inf
    is_finite = CASE.op(**tensors, backend=route).isfinite().cpu()
    assert torch.equal(is_finite, CASE.oracle(**copy_to_float64(tensors)).isfinite())


@parametrize_routes
@settings(max_examples=8)
@given(
    deviations=st.tuples(*[st.sampled_from([0.0, 1.0, 4.0])] * 3),
    rate=st.floats(-0.03, 0.03),
    k_rate=st.sampled_from([0.0, 0.1, -0.1]),
)
def test_random_ranges_meet_the_error_bound(route, dtype, deviations, rate, k_rate):
    torch.manual_seed(0)
    tensors = create_arguments(route, dtype)
    for name, deviation in zip(("k", "alpha", "beta"), deviations, strict=True):
        scale_tensors(tensors, **{name: torch.exp(deviation * torch.randn(tensors[name].shape))})
    scale_tensors(tensors, k=torch.exp(k_rate * torch.arange(-200.0, 200)))
    add_exponential_factor(tensors, rate)
    check_values(route, tensors)


@pytest.mark.triton
@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
@pytest.mark.parametrize(
    ("route", "dtype"), [("cuda", torch.float32), ("cuda:tensor_core", torch.bfloat16)], ids=str
)
def test_graph_replay_guards_parameters_that_change_after_the_capture(route, dtype):
    tensors, graph = create_arguments(route, dtype), torch.cuda.CUDAGraph()
    function, stream = functools.partial(CASE.op, backend=route), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        grad = run_forward_backward(function, tensors)[1]
    with torch.cuda.graph(graph, stream=stream):
        captured = run_forward_backward(function, tensors, grad)[0]
    add_exponential_factor(tensors, 0.08)
    graph.replay()
    expected, _ = run_forward_backward(CASE.oracle, copy_to_float64(tensors), grad)
    for name, value in captured.items():
        assert_close(value, expected[name], label=name)
