"""Flags that tell the host, without synchronising, that an FFT route has used direct sums.

A kernel sets a flag in host memory, which later calls read. There is one flag for each route and
operator shape, independent of the batch size.
"""

import ctypes
from typing import Any

from lagkernels.ops.common import backends, cuda_driver
from lagkernels.ops.lag.problem import LagProblem

_FLAGS_PER_ALLOCATION = 1024

_flags: dict[tuple[Any, ...], ctypes.c_int] = {}
_unused_flags: list[ctypes.c_int] = []


def get_fallback_flag(problem: LagProblem, variant: str) -> ctypes.c_int:
    """Return the flag of the CUDA route `variant` for the operator shape of `problem`."""
    key = variant, problem._replace(row_count=0, shape=())
    if key not in _flags:
        if not _unused_flags:
            block = cuda_driver.allocate_host_integers(problem.device, _FLAGS_PER_ALLOCATION)
            offsets = range(0, ctypes.sizeof(block), ctypes.sizeof(ctypes.c_int))
            _unused_flags.extend(ctypes.c_int.from_buffer(block, offset) for offset in offsets)
        _flags.setdefault(key, _unused_flags.pop())
    return _flags[key]


def count_fallbacks() -> int:
    """Return the number of flags that are set."""
    return sum(flag.value for flag in list(_flags.values()))


def warn_of_amplification() -> None:
    """Warn once that the FFT's amplification guard has selected a slower route."""
    backends.warn_once(
        "lagkernels uses a slower route than the FFT for a lag op, because the ranges of k, alpha "
        "and beta would amplify the FFT's rounding error past the op's error bound"
    )
