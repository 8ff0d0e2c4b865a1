"""The ridge solve's CUDA source, built for host threads with sanitizers."""

import pytest

from lagkernels.ops.ridge.problem import MAX_CUDA_FEATURES
from python_tests.support.native_checks import parametrize_sanitizers, run_sanitized

pytestmark = pytest.mark.cuda_source


@parametrize_sanitizers
def test_ridge_kernel_has_no_race_or_out_of_bounds_access(sanitizer, tmp_path):
    defines = [
        f"-DMAX_FEATURES_FLOAT{dtype.itemsize * 8}={max_features}"
        for dtype, max_features in MAX_CUDA_FEATURES.items()
    ]
    *case_lines, shared_bytes = run_sanitized(
        "ridge.cpp", sanitizer, tmp_path, *defines
    ).splitlines()
    assert len(case_lines) == 12
    for mismatch_count, residual_epsilons in map(str.split, case_lines):
        assert mismatch_count == "0"
        assert float(residual_epsilons) < 16
    # The smallest per-block limit, that of compute capabilities 8.6 and 8.9.
    assert int(shared_bytes) <= 99 * 1024
