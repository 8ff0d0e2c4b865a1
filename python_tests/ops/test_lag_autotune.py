"""The choice among the lag op's GPU routes, which run on the host against a fake clock."""

import sys
import time
from types import SimpleNamespace

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from lagkernels.ops.common import backends, routing
from lagkernels.ops.common.dispatch import record_routes
from lagkernels.ops.common.interfaces import RouteError
from lagkernels.ops.lag import LAG_OP, autotune, cuda
from lagkernels.ops.lag.autotune import DENSE, DIRECT, FFT, TENSOR_CORE_FFT, TOEPLITZ, Timing
from lagkernels.ops.lag.problem import build_problem
from python_tests.support import cuda_on_host
from python_tests.support.cases import HAS_GPU, create_lag_case, use_deterministic_algorithms
from python_tests.support.oracle import assert_matches, assert_same_bits, run_forward_backward

pytestmark = [
    pytest.mark.triton,
    pytest.mark.skipif(HAS_GPU, reason="the contract suite runs the real autotuner"),
]

CASE = create_lag_case(37, 33, maps=(1, 1), activation="gelu", rows=3)
# Seconds on the host, on the device, and on the device for each row.
COSTS = {
    "forward": {
        TOEPLITZ: (0, 5, 1),
        FFT: (0, 1, 1),
        DENSE: (0, 21, 0),
        TENSOR_CORE_FFT: (0, 0, 0.1),
        DIRECT: (0, 9, 9),
    },
    "backward": {
        TOEPLITZ: (0, 1, 0),
        FFT: (0, 2, 1),
        DENSE: (0, 21, 0),
        TENSOR_CORE_FFT: (0, 50, 0),
        DIRECT: (0, 9, 9),
    },
}


class FakeGpu:
    """Records the routes that execute, and those that are timed. Timed calls do not execute."""

    def __init__(self, monkeypatch):
        self.executed_routes, self.timed_routes, self.free_bytes, self.is_capturing = (
            [],
            [],
            2**30,
            False,
        )
        self.errors, self.costs = {}, {name: dict(costs) for name, costs in COSTS.items()}
        self._is_timing, create_kernel = False, LAG_OP.create_kernel

        def create_instrumented_kernel(route, problem):
            kernel = create_kernel(route, problem)
            for name in COSTS:
                setattr(
                    kernel,
                    name,
                    self._instrument_method(route, name, problem.row_count, getattr(kernel, name)),
                )
            return kernel

        cuda_on_host.prefer_gpu_routes(monkeypatch)
        monkeypatch.setattr(LAG_OP, "create_kernel", create_instrumented_kernel)
        monkeypatch.setattr(routing, "check_route", lambda *_: None)
        monkeypatch.setattr(routing, "is_capturing", lambda: self.is_capturing)
        monkeypatch.setattr(autotune, "_TIMING_ELEMENT_COUNT", (48 + 48) * 576)
        monkeypatch.setattr(autotune, "_MAX_TINY_SIZE", 8)
        monkeypatch.setattr(autotune, "_time_call", self._time_call)
        monkeypatch.setattr(autotune, "_get_free_bytes", lambda _: self.free_bytes)

    def _instrument_method(self, route, name, row_count, method):
        def run_method(*arguments):
            if route in self.errors:
                raise self.errors[route]
            (self.timed_routes if self._is_timing else self.executed_routes).append(route)
            host_seconds, fixed_seconds, seconds_per_row = self.costs[name][route]
            return (
                (host_seconds, fixed_seconds + seconds_per_row * row_count)
                if self._is_timing
                else method(*arguments)
            )

        return run_method

    def _time_call(self, call, device):
        self._is_timing = True
        try:
            return call()
        finally:
            self._is_timing = False


@pytest.fixture
def gpu(monkeypatch, fresh_dispatcher):
    return FakeGpu(monkeypatch)


def run_inference(case=CASE, dtype=torch.float32, rows=None):
    return case.op(**case.create_arguments(dtype, rows=rows, grad=False))


def test_each_pass_selects_its_fastest_route_without_side_effects(gpu):
    tensors = CASE.create_arguments()
    grad, state = torch.randn(3, 1, 33), torch.get_rng_state()
    with record_routes() as routes:
        first = assert_matches(CASE.op, CASE.oracle, tensors, grad)
    assert_same_bits(run_forward_backward(CASE.op, tensors, grad)[0], first)
    assert (gpu.executed_routes, routes) == ([FFT, TOEPLITZ] * 2, {FFT, TOEPLITZ})
    assert len(gpu.timed_routes) == 2 * 4 * 3  # passes, routes, row counts
    assert torch.equal(torch.get_rng_state(), state)


def test_new_batch_size_or_similar_shape_is_not_timed(gpu):
    for rows in 1, 19, 21, 100:
        run_inference(rows=rows)
    assert gpu.executed_routes == [FFT, FFT, DENSE, DENSE]
    run_inference(create_lag_case(36, 33, maps=(1, 1), activation="gelu", rows=3))
    assert len(gpu.timed_routes) == 12


def test_other_dtype_or_size_is_timed(gpu):
    run_inference()
    run_inference(dtype=torch.bfloat16)
    run_inference(create_lag_case(70, 33, maps=(1, 1), activation="gelu", rows=3))
    assert (gpu.executed_routes, len(gpu.timed_routes)) == (
        [FFT, TENSOR_CORE_FFT, FFT],
        12 + 15 + 12,
    )


def test_short_rows_are_timed_on_no_more_memory_than_long_ones(gpu, monkeypatch):
    row_counts = []
    monkeypatch.setattr(
        autotune.AutotunedKernel,
        "_time_route",
        lambda *arguments: row_counts.append(arguments[-1]) or Timing(arguments[-1], 1, 1),
    )
    for length in 9, 16:
        run_inference(create_lag_case(length, length))
    assert row_counts == [3, 72, 1728] * 3 * 2  # no FFT is tried at these lengths


def test_tiny_call_uses_direct_sums_without_timing(gpu):
    run_inference(create_lag_case(8, 8, rows=2))
    assert (gpu.executed_routes, gpu.timed_routes) == ([DIRECT], [])


def test_deterministic_mode_uses_the_heuristic_even_after_timing(gpu):
    run_inference()
    with use_deterministic_algorithms():
        run_inference()
        run_inference(dtype=torch.bfloat16)
    assert (gpu.executed_routes, len(gpu.timed_routes)) == ([FFT, TOEPLITZ, TOEPLITZ], 12)


def test_capture_uses_the_lowest_device_time_after_a_warm_up(gpu):
    gpu.costs["forward"][DENSE] = 100, 0.5, 0
    run_inference()
    run_inference(rows=4)
    assert gpu.executed_routes == [DENSE, FFT, FFT]
    gpu.is_capturing = True
    run_inference()
    run_inference(dtype=torch.bfloat16)  # with no warm-up
    assert (gpu.executed_routes[3:], len(gpu.timed_routes)) == ([DENSE, TOEPLITZ], 12)


def test_new_route_needs_only_a_module_and_a_table_entry(gpu, monkeypatch):
    module = SimpleNamespace(create_kernel=lambda problem, _: cuda.create_kernel(problem, []))
    monkeypatch.setitem(sys.modules, "new_route", module)
    monkeypatch.setitem(LAG_OP.route_modules, "cuda:new", "new_route")
    monkeypatch.setattr(LAG_OP, "routes", tuple(LAG_OP.route_modules))
    gpu.costs["forward"]["cuda:new"] = 0, 0.5, 0
    run_inference()
    with use_deterministic_algorithms():
        run_inference()
    assert gpu.executed_routes == ["cuda:new", TOEPLITZ]


def test_traced_graph_uses_the_fastest_route(gpu):
    def run_step(*tensors):
        return torch.autograd.grad(CASE.op(*tensors).sum(), tensors)

    tensors = CASE.create_arguments(rows=30).values()
    graph = make_fx(run_step, tracing_mode="fake")(*tensors)
    assert not gpu.timed_routes
    graph(*(t.detach() for t in tensors))
    assert gpu.executed_routes == [DENSE, TOEPLITZ]


def test_dense_route_is_skipped_when_its_matrix_does_not_fit(gpu):
    gpu.free_bytes = 4 * 48 * 48 * 4 - 1
    run_inference(rows=50)
    assert (gpu.executed_routes, set(gpu.timed_routes)) == ([FFT], {TOEPLITZ, FFT, DIRECT})


@pytest.mark.parametrize(
    ("failing_routes", "expected_route"), [([FFT], TOEPLITZ), ([FFT, TOEPLITZ], DENSE)]
)
def test_route_that_runs_out_of_memory_is_skipped(gpu, failing_routes, expected_route):
    gpu.errors = dict.fromkeys(failing_routes, torch.OutOfMemoryError())
    run_inference()
    assert gpu.executed_routes == [expected_route]


@pytest.mark.parametrize("fails_from_the_start", [True, False])
def test_route_that_fails_to_launch_is_disabled_with_one_warning(gpu, fails_from_the_start):
    if not fails_from_the_start:
        run_inference()
    gpu.errors[FFT] = RouteError("unsupported toolchain")
    with pytest.warns(
        RuntimeWarning, match="disabled route 'cuda'.*unsupported toolchain"
    ) as warning_records:
        for rows in 3, 3, 4:
            run_inference(rows=rows)
    assert (gpu.executed_routes[-3:], len(warning_records)) == ([TOEPLITZ] * 3, 1)


def test_amplified_parameters_move_later_calls_to_a_dense_route(gpu):
    tensors = CASE.create_arguments()
    tensors["k"].data *= torch.exp(-0.5 * torch.arange(-36.0, 33))
    tensors["alpha"].data *= torch.exp(0.5 * torch.arange(33.0))
    tensors["beta"].data *= torch.exp(-0.5 * torch.arange(37.0))
    with pytest.warns(RuntimeWarning, match="would amplify") as warning_records, torch.no_grad():
        outputs = [CASE.op(**tensors) for _ in range(3)]
    assert (gpu.executed_routes, len(warning_records)) == ([FFT, TOEPLITZ, TOEPLITZ], 1)
    torch.testing.assert_close(outputs[0], outputs[2], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("missing_backend", "timed_routes"), [("cuda", {TOEPLITZ, DENSE}), ("triton", {FFT, DIRECT})]
)
def test_missing_backend_is_skipped_after_a_warning(
    gpu, monkeypatch, missing_backend, timed_routes
):
    monkeypatch.setattr(
        backends, "get_unavailable_reason", lambda name: name == missing_backend and "no library"
    )
    with pytest.warns(RuntimeWarning, match=f"because back end '{missing_backend}' .* no library"):
        run_inference()
    assert set(gpu.timed_routes) == timed_routes


def test_float64_above_the_fft_limit_uses_direct_sums(gpu):
    run_inference(dtype=torch.float64)
    run_inference(create_lag_case(15000, 2, rows=1), torch.float64)
    assert gpu.executed_routes == [FFT, DIRECT]


@pytest.mark.parametrize(
    ("lengths", "dtype", "route"),
    [
        ((96, 720), torch.bfloat16, TOEPLITZ),
        ((720, 720), torch.bfloat16, TOEPLITZ),
        ((96, 96), torch.float32, TOEPLITZ),
        ((720, 720), torch.float32, FFT),
        ((4096, 4096), torch.bfloat16, FFT),
        ((8000, 8000), torch.float32, TOEPLITZ),
    ],
)
def test_heuristic_selects_the_fft_for_long_inputs_that_fit(lengths, dtype, route):
    x, k = (torch.empty(size, dtype=dtype) for size in (lengths[0], sum(lengths) - 1))
    problem = build_problem((x, k, None, None, None), False, None)
    routes = [route for route in autotune.GPU_ROUTES if not problem.get_unsupported_reason(route)]
    assert autotune.select_route_by_heuristic(problem, routes) == route


@pytest.mark.parametrize(
    ("row_count", "includes_host", "expected"),
    [(1, False, 2), (55, False, 11), (400, False, 80), (55, True, 15), (400, True, 80)],
)
def test_estimate_interpolates_device_time_and_overlaps_the_host(
    row_count, includes_host, expected
):
    timings = [Timing(10, 15, 2), Timing(100, 16, 20)]
    assert autotune.estimate_seconds(timings, row_count, includes_host) == expected


def test_timer_returns_minimum_host_and_device_time(monkeypatch):
    clocks = {"host": 0.0, "device": 0.0}
    costs = iter([(1000, 0), (7, 0), (6, 9), (8, 2), (9, 5)])

    class FakeEvent:
        def __init__(self, enable_timing):
            self.synchronize = lambda: None

        def record(self):
            self.time = clocks["device"]

        def elapsed_time(self, end):
            return end.time - self.time

    def advance_clocks():
        for name, cost in zip(clocks, next(costs), strict=True):
            clocks[name] += cost

    monkeypatch.setattr(torch.cuda, "Event", FakeEvent)
    monkeypatch.setattr(autotune, "enqueue_cuda_sleep", lambda _: None)
    monkeypatch.setattr(torch.cuda, "device", torch.device)
    monkeypatch.setattr(time, "perf_counter", lambda: clocks["host"])
    assert autotune._time_call(advance_clocks, "cpu") == (6, 2e-3)
