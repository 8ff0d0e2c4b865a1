"""Timing and peak memory, for every benchmark. Runs on the GPU if there is one."""

import ctypes
import itertools
import math
import platform
import re
import statistics
import time
from pathlib import Path

import pytest
import torch

from lagkernels import _native
from lagkernels.utils.runtime import keep_freed_memory

HAS_GPU = torch.cuda.is_available()

# As in training. Otherwise page faults would depend on the order of the implementations.
keep_freed_memory()


def pytest_addoption(parser):
    parser.addoption("--smallest", action="store_true", help="one repetition of the smallest shape")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--smallest", False):
        parameters = {item: item.callspec.params for item in items}
        sizes = {item: math.prod(parameters[item].get("shape", ())[:3]) for item in items}
        min_size = min(sizes.values(), default=0)
        items[:] = [
            item
            for item in items
            if sizes[item] == min_size and not parameters[item].get("repetition")
        ]


def pytest_benchmark_update_machine_info(machine_info):
    processor = machine_info.get("cpu", {}).get("brand_raw", platform.machine())
    threads = f"{_native.get_instruction_sets()[0]}, {torch.get_num_threads()} threads"
    hardware = torch.cuda.get_device_name() if HAS_GPU else f"{processor} ({threads})"
    machine_info["summary"] = f"{hardware}, torch {torch.__version__}"


def _read_memory_status(field):
    return int(re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


def measure_peak_bytes(call):
    """Return the peak memory of `call`, its results included."""
    if HAS_GPU:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    # Torch's allocator does not track native allocations, so read the resident set size.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _read_memory_status("VmRSS")
    result = call()  # noqa: F841 - must be alive when VmHWM is read
    return _read_memory_status("VmHWM") - before


def time_graph_replay(call, call_count):
    """Return the median milliseconds per call, in a CUDA graph of `call_count` calls."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        call()
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(call_count):
            call()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(10)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(events)) / call_count


@pytest.fixture
def measure_call(benchmark):
    """A function that times `call` and records the labels `table`, `case` and `contender`.

    On a GPU it also times `graph_call` in a CUDA graph. That defaults to `call`; None skips it.
    """

    def record_call(call, **labels):
        def repeat_call(calls_per_round):
            for _ in range(calls_per_round):
                call()
            if HAS_GPU:
                torch.cuda.synchronize()

        graph_call, duration = labels.pop("graph_call", call), 0.1 if HAS_GPU else 0.5
        benchmark.extra_info.update(labels, peak_bytes=measure_peak_bytes(call))
        # Warm the caches, the allocator and the thread pool, and estimate the time of a call.
        start, warm_up_count = time.perf_counter(), 0
        while time.perf_counter() - start < 0.3 * duration:
            repeat_call(1)
            warm_up_count += 1
        seconds = (time.perf_counter() - start) / warm_up_count
        # Several calls per round amortise the timer and the GPU synchronisation.
        calls_per_round = benchmark.extra_info["calls"] = max(1, round(5e-3 / seconds))
        benchmark.pedantic(
            repeat_call,
            (calls_per_round,),
            rounds=max(2, round(duration / (calls_per_round * seconds))),
        )
        if HAS_GPU and graph_call and not benchmark.disabled:
            benchmark.extra_info["graph_ms"] = time_graph_replay(
                graph_call, min(calls_per_round, 10)
            )

    return record_call
