"""The CUDA kernels of typical calls, compiled by NVRTC for each architecture."""

import functools
import importlib.metadata

import pytest
import torch

from lagkernels.ops.common import cuda_driver, nvrtc
from lagkernels.ops.common.interfaces import RouteError
from lagkernels.ops.lag.cuda import direct, fft, tensor_core
from lagkernels.ops.lag.cuda.launcher import CallPlan
from lagkernels.ops.lag.problem import LagProblem
from python_tests.support.triton_compiler import MAX_SHARED_BYTES, inspect_cubin

pytestmark = pytest.mark.cuda_source

BF16, FP16, FP32, FP64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
# Planner, maps, length, activation, dtype of x and dtype of the parameters.
CALLS = [
    (tensor_core, 12, 720, None, BF16, BF16),
    (tensor_core, 1, 4096, "relu", FP16, FP32),
    (fft, 12, 720, "gelu", FP32, FP32),
    (direct, 1, 8, None, FP64, FP64),
]
SM90_CALLS = [
    *((tensor_core, 4, length, "gelu", BF16, FP32) for length in (96, 336, 1024, 2048)),
    (fft, 1, 4096, None, BF16, BF16),
    (fft, 2, 336, None, FP64, FP64),
]


@pytest.fixture(autouse=True, scope="module")
def _use_the_installed_nvrtc():
    """A CPU build of torch does not load it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.version, "cuda", importlib.metadata.version("nvidia-cuda-nvrtc"))
        nvrtc.load_library()


@functools.cache
def compile_kernel(header, kernel_type, architecture):
    source = cuda_driver.generate_source(header, kernel_type)
    return inspect_cubin(nvrtc.compile_source(source, architecture), "TensorCore" in kernel_type)


def plan_kernels(
    monkeypatch, architecture, planner, maps, length, activation, dtype, parameter_dtype
):
    monkeypatch.setattr(cuda_driver, "get_multiprocessor_count", lambda _: 132)
    monkeypatch.setattr(
        cuda_driver, "get_max_shared_bytes", lambda _: MAX_SHARED_BYTES[architecture]
    )
    problem = LagProblem(8768, 1, maps, maps, length, length, activation, dtype, (), None)
    forward, backward = CallPlan(problem, parameter_dtype), CallPlan(problem, parameter_dtype)
    planner.plan_forward(forward, True)
    planner.plan_backward(backward, [True] * 5)
    return forward.launches + backward.launches


@pytest.mark.parametrize(
    ("architecture", "call"),
    [
        # By default, the architectures other than sm_90 take every second call.
        *(
            pytest.param(
                architecture,
                call,
                marks=pytest.mark.exhaustive if architecture != 90 and index % 2 else (),
            )
            for offset, architecture in enumerate(MAX_SHARED_BYTES)
            for index, call in enumerate(CALLS, offset)
        ),
        *(pytest.param(90, call, marks=pytest.mark.exhaustive) for call in SM90_CALLS),
    ],
    ids=lambda x: "-".join(map(str, [x[0].__name__, *x[1:5]])) if isinstance(x, tuple) else None,
)
def test_lag_kernels_fit_and_forward_does_not_spill(monkeypatch, architecture, call):
    for header, kernel_type, _, _, shared_bytes in plan_kernels(monkeypatch, architecture, *call):
        report = compile_kernel(header, kernel_type, architecture)
        # The report includes the 1 KB that the driver reserves from sm_90 on.
        assert shared_bytes + report.shared <= MAX_SHARED_BYTES[architecture] + 1024 * (
            architecture >= 90
        )
        if not kernel_type.startswith(
            ("TensorCoreBackward", "TensorCorePrepare", "TensorCoreFinish")
        ):
            assert report.spilled_bytes == 0, kernel_type


@pytest.mark.parametrize(
    ("prefix", "product_count", "max_instructions"),
    [("TensorCoreForward", 72, 460), ("TensorCoreBackward", 144, 1250)],
)
def test_tensor_core_loop_at_720_is_short_and_in_registers(
    monkeypatch, prefix, product_count, max_instructions
):
    kernels = plan_kernels(monkeypatch, 90, *CALLS[0])
    ((header, kernel_type, *_),) = [kernel for kernel in kernels if kernel[1].startswith(prefix)]
    (loop,) = compile_kernel(header, kernel_type, 90).loops
    assert sum(line.startswith("HMMA") for line in loop) == product_count
    assert len(loop) <= max_instructions
    assert not any(line.startswith("STL") for line in loop)


@pytest.mark.parametrize("architecture", MAX_SHARED_BYTES)
@pytest.mark.parametrize("compute_type", ["float", "double"])
def test_ridge_kernel_does_not_spill(architecture, compute_type):
    report = compile_kernel("ridge/cuda.h", f"RidgeKernel<{compute_type}>", architecture)
    assert report.spilled_bytes == 0
    # Shared memory allows three blocks of 128 threads at F = 97; registers must allow them too.
    assert 3 * 128 * report.registers <= 65536


def test_unknown_architecture_raises_with_the_log():
    with pytest.raises(RouteError, match=r"cannot compile for sm_7: .*architecture"):
        nvrtc.compile_source("", 7)


def test_cache_compiles_once_and_tolerates_an_unwritable_directory(monkeypatch, tmp_path):
    sources, compile_source = [], nvrtc.compile_source
    monkeypatch.setattr(
        nvrtc, "compile_source", lambda *args: sources.append(args) or compile_source(*args)
    )
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    source = cuda_driver.generate_source("lag/cuda/direct.h", "SumSpans<float>")
    cubins = [nvrtc.compile_cached(source, architecture) for architecture in (80, 80, 90)]
    assert (len(sources), cubins[0] == cubins[1] != cubins[2]) == (2, True)
    monkeypatch.setenv("XDG_CACHE_HOME", str(next(tmp_path.glob("*/*.cubin"))))
    assert nvrtc.compile_cached(source, 80) == cubins[0]


@pytest.mark.parametrize(("architecture", "expected"), [(103, b"\x7fELF"), (120, b"sm_100")])
def test_card_newer_than_nvrtc_gets_a_cubin_of_its_generation_or_ptx(
    monkeypatch, architecture, expected
):
    assert {80, 90, 100} < set(nvrtc.get_supported_architectures())
    monkeypatch.setattr(nvrtc, "get_supported_architectures", lambda: [80, 90, 100])
    image = nvrtc.compile_source("__global__ void run() {}", architecture)
    assert expected in image
    assert image.startswith(b"\x7fELF") == (architecture == 103)
