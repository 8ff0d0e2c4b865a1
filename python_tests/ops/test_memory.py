"""Memory use does not grow with the number of calls or of distinct shapes."""

import ctypes
import gc
import random

import pytest

from python_tests.support.oracle import run_forward_backward
from python_tests.support.random_cases import draw_small_calls

LIBC = ctypes.CDLL(None)


class MallocInfo(ctypes.Structure):
    _fields_ = (
        ("unused_1", ctypes.c_size_t * 4),
        ("hblkhd", ctypes.c_size_t),
        ("unused_2", ctypes.c_size_t * 2),
        ("uordblks", ctypes.c_size_t),
        ("unused_3", ctypes.c_size_t * 2),
    )


def get_allocated_bytes():
    """Return malloc's bytes in use. The resident size would hide a leak in reused pages."""
    gc.collect()
    LIBC.mallinfo2.restype = MallocInfo
    info = LIBC.mallinfo2()
    return info.uordblks + info.hblkhd


@pytest.mark.skipif(not hasattr(LIBC, "mallinfo2"), reason="needs glibc 2.33")
def test_memory_does_not_grow_over_10_000_calls():
    rng = random.Random(0)

    def run_calls(shape_count, repeat_count):
        for case, tensors in draw_small_calls(rng, shape_count):
            _, grad = run_forward_backward(case.op, tensors)
            for _ in range(repeat_count - 1):
                run_forward_backward(case.op, tensors, grad)

    run_calls(600, 1)  # fills the caches
    initial_bytes = get_allocated_bytes()
    run_calls(2500, 4)
    assert get_allocated_bytes() - initial_bytes < 10_000 * 100
