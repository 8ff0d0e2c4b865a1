"""All ops at once, from Python threads and from DataLoader workers."""

import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch.utils.data import DataLoader

from lagkernels.ops.common import dispatch
from python_tests.support.cases import (
    create_lag_case,
    create_linear_case,
    create_mix_case,
    create_ridge_case,
    use_thread_count,
)
from python_tests.support.oracle import assert_close, assert_matches, run_forward_backward
from python_tests.support.random_cases import draw_small_calls


def test_ops_are_thread_safe_during_cache_eviction(monkeypatch):
    # One thread clears the kernel cache while others read it.
    monkeypatch.setattr(dispatch, "_MAX_CACHE_ENTRIES", 8)
    calls = []
    for case, tensors in draw_small_calls(random.Random(0), 80):
        calls += [(case, tensors, *run_forward_backward(case.oracle, tensors))] * 4

    def check_call(call):
        case, tensors, expected, grad = call
        for name, value in run_forward_backward(case.op, tensors, grad)[0].items():
            assert_close(value, expected[name], label=f"{case.name}: {name}")

    random.Random(0).shuffle(calls)
    switch_interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with use_thread_count(2), ThreadPoolExecutor(6) as pool:
            list(pool.map(check_call, calls))
    finally:
        sys.setswitchinterval(switch_interval)


def check_large_calls(_=None):
    """Each is large enough that its kernel uses all available threads."""
    cases = [
        create_lag_case(200, 200, rows=300),
        create_mix_case(3, 15, 64, rows=100),
        create_linear_case(100, 100, rows=300),
        create_ridge_case(60, 8, 2, rows=20),
    ]
    for case in cases:
        assert_matches(case.op, case.oracle, case.create_arguments())
    return len(cases)


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_ops_run_in_dataloader_workers(start_method):
    with use_thread_count(2):
        check_large_calls()  # OpenMP's pool now exists, and a forked worker that used it would hang
        loader = DataLoader(
            range(2),
            num_workers=1,
            collate_fn=check_large_calls,
            multiprocessing_context=start_method,
            timeout=300,
        )
        assert list(loader) == [4, 4]
