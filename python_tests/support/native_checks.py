"""Runs CUDA C++ on host threads under sanitizers."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

CSRC, NATIVE = Path(__file__).parents[2] / "csrc", Path(__file__).parents[1] / "native"

parametrize_sanitizers = pytest.mark.parametrize("sanitizer", ["thread", "address,undefined"])


def _run_command(*command):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


def run_sanitized(driver, sanitizer, build_directory, *compiler_flags):
    """Build and run the program native/`driver` under `sanitizer`, and return its output.

    A sanitizer report or a nonzero exit status fails the test.
    """
    if sys.platform != "linux":
        pytest.skip("the host threads need Linux")
    program = build_directory / "driver"
    _run_command(
        *(os.environ.get("CXX", "c++"), "-std=c++17", "-O1", "-g1", "-pthread", f"-I{CSRC}"),
        *(f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all"),
        *(NATIVE / driver, *compiler_flags, "-o", program),
    )
    return _run_command(program)
