"""Fixtures for all tests.

Triton's interpreter needs a separate process, so `make test` runs pytest twice: with
TRITON_INTERPRET=1 for the tests marked `triton`, and without it for the rest. Where there is a
GPU, the second run selects the marked tests too, on CUDA tensors.
"""

import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"

pytest.register_assert_rewrite("python_tests.support.oracle")
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")

if IS_INTERPRETED:
    from python_tests.support import cuda_on_host, triton_interpreter

    cuda_on_host.install_emulator()
    triton_interpreter.patch_interpreter()


def pytest_collection_modifyitems(config, items):
    def is_selected(item):
        if item.get_closest_marker("triton"):
            return IS_INTERPRETED or torch.cuda.is_available()
        return not IS_INTERPRETED

    config.hook.pytest_deselected(items=[item for item in items if not is_selected(item)])
    items[:] = filter(is_selected, items)


@pytest.fixture(autouse=True)
def _seed_generator():
    torch.manual_seed(0)


@pytest.fixture
def fresh_dispatcher(monkeypatch):
    """Reset the cached kernels, self-checks, timings and warnings, as in a new process."""
    from lagkernels.ops.common import backends, dispatch, routing
    from lagkernels.ops.lag import autotune, fallbacks

    for op in dispatch._ops:
        monkeypatch.setattr(op, "_cache", {})
    monkeypatch.setattr(backends, "_warning_keys", set())
    monkeypatch.setattr(routing, "_failure_reasons", {})
    monkeypatch.setattr(autotune, "_timings", {})
    monkeypatch.setattr(autotune, "_warm_up_keys", set())
    monkeypatch.setattr(fallbacks, "_flags", {})


@pytest.fixture
def _fill_new_tensors_with_nan():
    """Enable deterministic mode, which fills new tensors with NaN and exposes missing stores."""
    was_enabled = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(was_enabled)


@pytest.fixture
def run_cli(capsys):
    """A function that runs the command and returns its exit status, stdout and stderr."""
    from lagkernels.cli import main  # here, since `make gpu-check` runs without typer

    def run_command(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main(list(map(str, arguments)))
        return exit_info.value.code, *capsys.readouterr()

    return run_command


@pytest.fixture
def data_directory():
    if not os.environ.get("LAGKERNELS_DATA"):
        pytest.skip("LAGKERNELS_DATA does not name a directory of real data")
    return Path(os.environ["LAGKERNELS_DATA"])
