"""The lag op's GPU routes, and the selection among them when a call names no back end.

The fastest route depends on the GPU, so the first call of each configuration times all routes at
three row counts. Other batch sizes interpolate those timings. Forward and backward select
independently, since all routes save the same slope.
"""

import contextlib
import ctypes
import itertools
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lagkernels.ops.common import routing
from lagkernels.ops.common.arguments import get_dot_precision
from lagkernels.ops.common.interfaces import Kernel, RouteError, Tensors
from lagkernels.ops.common.routing import PassRunner, RoutedKernel
from lagkernels.ops.common.sizes import ALIGNMENT, round_up
from lagkernels.ops.lag.fallbacks import warn_of_amplification
from lagkernels.ops.lag.problem import LagProblem
from lagkernels.utils.torch_compat import enqueue_cuda_sleep

TOEPLITZ, DENSE = "triton", "triton:dense"
TENSOR_CORE_FFT, FFT, DIRECT = "cuda:tensor_core", "cuda", "cuda:direct"
GPU_ROUTES = {
    TOEPLITZ: "lagkernels.ops.lag.triton",
    DENSE: "lagkernels.ops.lag.triton",
    TENSOR_CORE_FFT: "lagkernels.ops.lag.cuda",
    FFT: "lagkernels.ops.lag.cuda",
    DIRECT: "lagkernels.ops.lag.cuda",
}
"""The module of each route. A route that is added here is self-checked, timed and tested."""

_TIMING_ELEMENT_COUNT = 1 << 25  # of x and y together; enough to saturate a GPU
_MAX_DIRECT_PRODUCTS = 1 << 29  # above this, direct sums are slower on any GPU and are not timed
_MAX_TINY_SIZE = 128  # up to this many rows, inputs and outputs, a single launch is fastest
_MIN_FFT_LENGTH = 32  # below this, an FFT has no fewer operations than a product
# By dot precision: the FFT is faster if L·H > factor·N·log2(N), with N = (L + H) / 2.
_FFT_BREAK_EVEN_FACTORS = {"tf32x3": 22, "tf32": 63, None: 140}


class Timing(NamedTuple):
    """The duration of one call on the host and on the device, which run concurrently."""

    row_count: int
    host_seconds: float
    device_seconds: float


_timings: dict[tuple[Any, ...], dict[str, list[Timing]]] = {}
_timing_lock = threading.Lock()
_warm_up_keys: set[tuple[Any, ...]] = set()


def _get_free_bytes(device: torch.device) -> int:
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def _time_call(call: Callable[[], object], device: torch.device) -> tuple[float, float]:
    """Return the minimum host seconds and the minimum device seconds over a few calls."""

    def measure_host_seconds() -> float:
        start_time = time.perf_counter()
        call()
        return time.perf_counter() - start_time

    host_seconds = min(measure_host_seconds(), measure_host_seconds())  # the first may compile
    with torch.cuda.device(device):
        events = [torch.cuda.Event(enable_timing=True) for _ in range(4)]
        # The device idles until all calls are queued, so that it never waits for the host.
        enqueue_cuda_sleep(int(min(6 * host_seconds + 2e-4, 0.01) * 2e9))
        events[0].record()
        for event in events[1:]:
            host_seconds = min(host_seconds, measure_host_seconds())
            event.record()
        events[-1].synchronize()
    return host_seconds, min(a.elapsed_time(b) for a, b in itertools.pairwise(events)) / 1e3


def _resize_rows(tensor: Tensor | None, problem: LagProblem, row_count: int) -> Tensor | None:
    """Return the first `row_count` rows of a batched tensor, repeating them if necessary."""
    if tensor is None:
        return None
    tensor = tensor.detach().reshape(problem.row_count, -1)
    if row_count <= problem.row_count:
        return tensor[:row_count]
    return tensor[torch.arange(row_count, device=tensor.device) % problem.row_count]


def estimate_seconds(timings: list[Timing], row_count: int, includes_host: bool) -> float:
    """Estimate the duration of a call with `row_count` rows.

    Args:
        timings: One route's timings, by increasing row count. Device time is interpolated linearly
            between them, and is proportional to the row count beyond the last.
        row_count: The rows of the call.
        includes_host: Whether host time is a lower bound. It is not in a CUDA graph.
    """
    seconds = timings[-1].device_seconds * row_count / timings[-1].row_count
    if row_count <= timings[0].row_count:
        seconds = timings[0].device_seconds
    for low, high in itertools.pairwise(timings):
        if low.row_count < row_count <= high.row_count:
            fraction = (row_count - low.row_count) / (high.row_count - low.row_count)
            seconds = low.device_seconds + (high.device_seconds - low.device_seconds) * fraction
    return max(seconds, min(timing.host_seconds for timing in timings) * includes_host)


def select_route_by_heuristic(problem: LagProblem, routes: list[str]) -> str:
    """Return one of `routes`, from the lengths and the dtype of `problem` alone.

    It prefers the routes that do not need cuBLAS and whose speed is predictable without timing.
    """
    mean_length = (problem.lookback + problem.horizon) / 2
    factor = _FFT_BREAK_EVEN_FACTORS[get_dot_precision(problem.dtype)]
    break_even = factor * mean_length * math.log2(2 + mean_length)
    order = [FFT, TOEPLITZ] if problem.lookback * problem.horizon > break_even else [TOEPLITZ, FFT]
    return next((route for route in (*order, DIRECT, DENSE) if route in routes), routes[0])


class AutotunedKernel(RoutedKernel):
    """A `RoutedKernel` that selects the lag route with the lowest estimated duration."""

    _problem: LagProblem

    def _get_selection_key(self, pass_key: Any, layout: Any) -> Any:
        # Another layout of x or the gradient uses other kernels, which a warm-up must load.
        is_deterministic = torch.are_deterministic_algorithms_enabled()
        precision = get_dot_precision(self._problem.dtype)
        return pass_key, layout, precision, is_deterministic, routing.is_capturing()

    def _get_expiry_flag(self, kernel: Kernel) -> ctypes.c_int:
        flag = getattr(kernel, "fallback_flag", ctypes.c_int())
        # A route that was selected despite its flag, or by the heuristic, does not expire.
        is_final = flag.value or torch.are_deterministic_algorithms_enabled()
        return ctypes.c_int() if is_final else flag

    def _choose_route(
        self, routes: list[str], run_pass: PassRunner, batched_tensors: Tensors, pass_key: Any
    ) -> str:
        p = self._problem
        is_tiny = max(p.row_count, p.maps_in * p.lookback, p.maps_out * p.horizon) <= _MAX_TINY_SIZE
        if DIRECT in routes and (
            not p.row_count or (is_tiny and p.channel_count <= _MAX_TINY_SIZE)
        ):
            return DIRECT
        if not p.row_count or torch.are_deterministic_algorithms_enabled():
            return select_route_by_heuristic(p, routes)
        # An FFT route's fallback to direct sums is correct, but slower than a dense route.
        routes = [r for r in routes if not _has_fallen_back(self._get_kernel(r))] or routes
        if len(routes) < len(self._routes) and any(map(_has_fallen_back, self._kernels.values())):
            warn_of_amplification()

        # Sizes that round to the same half octave share their timings.
        sizes = (p.channel_count, p.maps_in, p.maps_out, p.lookback, p.horizon)
        precision = get_dot_precision(p.dtype)
        configuration = p.device, *self._dtypes[:4], p.activation, pass_key, precision
        key = (*configuration, *(round(2 * math.log2(size)) for size in sizes), *self._routes)
        is_capturing = routing.is_capturing()
        if not is_capturing:
            with _timing_lock:
                if key not in _timings:
                    _timings[key] = self._time_routes(routes, run_pass, batched_tensors, pass_key)
        timings = {r: t for r, t in _timings.get(key, {}).items() if r in routes}
        if not timings:
            return select_route_by_heuristic(p, routes)

        def find_fastest_route(includes_host: bool) -> str:
            return min(
                timings, key=lambda r: estimate_seconds(timings[r], p.row_count, includes_host)
            )

        eager_route, graph_route = find_fastest_route(True), find_fastest_route(False)
        if is_capturing:
            return graph_route
        # Load the kernels that a capture will launch: cuBLAS cannot initialise during one.
        layout = tuple(t is None or t.is_contiguous() for t in batched_tensors)
        warm_up_key = (p._replace(row_count=0, shape=()), configuration, layout, graph_route)
        if graph_route != eager_route and warm_up_key not in _warm_up_keys:
            _warm_up_keys.add(warm_up_key)
            with self._skip_on_failure(graph_route):
                run_pass(self._get_kernel(graph_route), *batched_tensors)
        return eager_route

    @contextlib.contextmanager
    def _skip_on_failure(self, route: str) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:  # another route may need less memory
            pass
        except RouteError as error:
            self._disable_route(route, str(error))

    def _is_candidate(self, route: str, pass_key: Any) -> bool:
        p = self._problem
        saves_gelu_slope = p.activation == "gelu" and pass_key is True
        if route == TENSOR_CORE_FFT and p.dtype == torch.float16 and saves_gelu_slope:
            return False  # the saved slope's error would use up the gradients' tolerance
        if route == DENSE:
            return p.get_matrix_bytes() <= _get_free_bytes(p.device) / 4
        return route not in (FFT, TENSOR_CORE_FFT) or min(p.lookback, p.horizon) >= _MIN_FFT_LENGTH

    def _time_routes(
        self, routes: list[str], run_pass: PassRunner, batched_tensors: Tensors, pass_key: Any
    ) -> dict[str, list[Timing]]:
        """Time the candidate routes that fit in memory. Their outputs are discarded."""
        p, routes = (
            self._problem,
            [route for route in routes if self._is_candidate(route, pass_key)],
        )
        # Triton's routes pad their copies. Unpadded lengths would let short rows use gigabytes.
        input_length, output_length = (
            round_up(p.lookback, ALIGNMENT),
            round_up(p.horizon, ALIGNMENT),
        )
        row_element_count = p.channel_count * (
            p.maps_in * input_length + p.maps_out * output_length
        )
        max_row_count = max(_TIMING_ELEMENT_COUNT // row_element_count, p.row_count)
        row_counts = sorted({max(max_row_count // divisor, 1) for divisor in (1, 24, 576)})
        max_direct_row_count = _MAX_DIRECT_PRODUCTS // (p.pair_count * p.lookback * p.horizon)
        timings = {}
        for route in routes if len(routes) > 1 else ():
            route_row_counts = [
                n for n in row_counts if route != DIRECT or n <= max_direct_row_count
            ]
            with self._skip_on_failure(route):
                if route_row_counts and self._passes_self_check(route):
                    timings[route] = [
                        self._time_route(route, run_pass, batched_tensors, n)
                        for n in route_row_counts
                    ]
        return timings

    def _time_route(
        self, route: str, run_pass: PassRunner, batched_tensors: Tensors, row_count: int
    ) -> Timing:
        p = self._problem
        shape = (row_count, p.channel_count * p.maps_out * p.horizon)
        kernel = self._op.create_kernel(route, p._replace(row_count=row_count, shape=shape))
        tensors = [_resize_rows(t, p, row_count) for t in batched_tensors]
        return Timing(row_count, *_time_call(lambda: run_pass(kernel, *tensors), p.device))


def _has_fallen_back(kernel: Any) -> bool:
    flag = getattr(kernel, "fallback_flag", None)
    return flag is not None and flag.value != 0
