"""The lag op's CUDA kernels with a host thread for each of a block's, for `make
test-sanitized-gpu`. A sanitizer report terminates the process.
"""

import functools
import os
from pathlib import Path

import pytest
import torch

from lagkernels.ops.common import cuda_driver, routing
from lagkernels.ops.lag.cuda import tensor_core
from python_tests.support import cuda_on_host
from python_tests.support.cases import create_lag_case
from python_tests.support.oracle import assert_matches

pytestmark = pytest.mark.triton

BF16, FP32, TENSOR_CORE = torch.bfloat16, torch.float32, "cuda:tensor_core"
CASES = [
    ("cuda:direct", FP32, create_lag_case(70, 9, maps=(2, 1), activation="gelu", rows=3)),
    ("cuda", FP32, create_lag_case(9, 35, maps=(2, 2), channels=2, activation="gelu", rows=3)),
    ("cuda", BF16, create_lag_case(1000, 441, maps=(1, 2), rows=3)),  # 3 warps, an inner pass
    (TENSOR_CORE, BF16, create_lag_case(33, 40, maps=(2, 1), activation="relu", rows=11)),
    (TENSOR_CORE, BF16, create_lag_case(40, 33, maps=(1, 2), rows=19)),
    (TENSOR_CORE, BF16, create_lag_case(1025, 50, maps=(1, 2), rows=5)),  # warps exchange tiles
]


def test_emulator_is_built_with_the_sanitizer():
    symbol = b"__tsan_write" if os.environ["LAGKERNELS_SANITIZE"] == "thread" else b"__asan_report"
    assert symbol in Path(cuda_on_host.load_driver()._name).read_bytes()


@pytest.mark.parametrize(("route", "dtype", "case"), CASES, ids=lambda x: getattr(x, "name", None))
def test_kernels_match_the_reference(route, dtype, case, monkeypatch):
    monkeypatch.setattr(routing, "check_route", lambda *_: None)  # which would double the time
    # A block takes several tasks, and a backward task several chunks.
    monkeypatch.setattr(cuda_driver, "get_multiprocessor_count", lambda _: 1)
    monkeypatch.setattr(tensor_core, "_MAX_CHUNK_ROWS", 2)
    assert_matches(
        functools.partial(case.op, backend=route), case.oracle, case.create_arguments(dtype)
    )
