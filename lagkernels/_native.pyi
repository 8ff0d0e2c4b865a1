"""The compiled module; see csrc/module.cpp.

Unless documented otherwise, tensors are passed as addresses, with 0 for an absent one. The caller
validates their shapes and dtypes. A strided tensor's address is followed by its strides in
elements, or None if contiguous.
"""

from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any

openmp: bool
"""Whether the CPU kernels were built with OpenMP. Otherwise they use one thread."""

def get_instruction_sets() -> list[str]:
    """Return the builds of the CPU kernels that this processor supports, fastest first."""

def build_signature(*tensors: object) -> bytes | None:
    """Return a value that identifies each torch tensor's shape, dtype and device, and each None.

    Returns None if a kernel cannot read an argument as it is: if it is not a plain, dense tensor
    with allocated storage, or is one lazily negated element. Also if the ranks sum to about 100.
    """

def get_cuda_headers() -> dict[str, str]:
    """Return the source of the CUDA kernels, by path in csrc/."""

def choose_block_fft(min_points: int, max_points: int, /) -> list[int]:
    """Return the radices of the fastest shared-memory FFT with a size in this range.

    Raises:
        ValueError: If there is no such FFT.
    """

def get_cuda_ridge_workspace_size(feature_count: int, column_count: int, /) -> int:
    """Return the CUDA ridge kernel's shared memory size, in elements."""

def standardize_rows(*sizes_options_and_tensors: float) -> None:
    """Run RevIN's standardization on the fastest instruction set; see csrc/revin/bindings.cpp."""

class KernelSequence:
    """Loaded CUDA kernels that run in order; see csrc/cuda/launch.cpp."""

    def __init__(
        self, driver: list[int], context: int, launches: list[list[int]], fields: bytes, /
    ) -> None: ...
    def launch_kernels(self, stream: int, addresses: Sequence[int], /) -> int:
        """Enqueue the kernels on `stream`, and return the driver's status code."""

class Dtype(Enum):
    float32 = 0
    float64 = 1
    float16 = 2
    bfloat16 = 3

class Activation(Enum):
    none = 0
    gelu = 1
    relu = 2

class LagRoute(Enum):
    fft = 0
    dense = 1
    thin = 2

class CpuLag:
    """A plan of the lag op, for any row count; see csrc/lag/bindings.cpp."""

    def __init__(
        self,
        channel_count: int,
        maps_in: int,
        maps_out: int,
        lookback: int,
        horizon: int,
        activation: Activation,
        dtype: Dtype,
        instruction_set: str,
        route: LagRoute | None,
        /,
    ) -> None: ...
    def create_kernel_functions(
        self,
        row_count: int,
        allocate_output: Callable[[], object],
        on_fallback: Callable[[], None],
        /,
    ) -> tuple[Callable[..., Any], Callable[..., Any]]:
        """Return `Kernel.forward` and `Kernel.backward`, which take torch tensors by position.

        They call `on_fallback` if the FFT would be inaccurate, so that another route ran.
        """

    @staticmethod
    def run_network(
        layers: list[CpuLag], addresses: list[int], /, *arguments: object
    ) -> float | None:
        """Run a fused pass; see csrc/lag/network.h. None means that the FFT would be inaccurate."""

class ConvRoute(Enum):
    fft = 0
    direct = 1

class CpuConv:
    """A plan of the causal convolution, for any row count; see csrc/conv/bindings.cpp."""

    def __init__(self, *sizes_and_options: int | Dtype | str | ConvRoute | None) -> None: ...
    def run_pass(self, row_count: int, thread_count: int, /, *arguments: object) -> bool:
        """Run forward or backward, and return whether direct sums replaced the FFT."""

class CpuMix:
    """A plan of the mixer; see csrc/mix/bindings.cpp."""

    def __init__(self, *sizes_and_options: float | Dtype | str) -> None: ...
    def forward(self, thread_count: int, /, *tensors: int | tuple[int, ...] | None) -> None: ...
    def backward(self, thread_count: int, /, *tensors: int | tuple[int, ...] | None) -> None: ...

class CpuLinear:
    """A plan of the fused linear layer; see csrc/linear/bindings.cpp."""

    def __init__(self, *sizes_and_options: float | Activation | Dtype | str) -> None: ...
    def forward(self, thread_count: int, /, *tensors: int) -> None: ...
    def backward(self, thread_count: int, /, *tensors: int) -> None: ...

class CpuEncoder:
    """A plan of the fused encoder layer; see csrc/encoder/bindings.cpp."""

    def __init__(self, *sizes_and_options: Sequence[object] | bool | Dtype | str) -> None: ...
    def forward(self, thread_count: int, /, *tensors: int | list[int]) -> None: ...
    def backward(self, thread_count: int, /, *tensors: int | list[int]) -> None: ...

class CpuAdaptation:
    """A plan of the channel adaptation; see csrc/adaptation/bindings.cpp."""

    def __init__(self, *sizes_and_options: int | Dtype | str) -> None: ...
    def forward(self, thread_count: int, /, *tensors: int) -> None: ...
    def backward(self, thread_count: int, /, *tensors: int) -> None: ...

class RidgeRoute(Enum):
    lanes = 0
    blocked = 1
    together = 2

class RidgePlan:
    """A plan of the ridge solve; see csrc/ridge/bindings.cpp."""

    def __init__(self, *sizes_and_options: int | Dtype | str | RidgeRoute | None) -> None: ...
    def solve_on_cpu(self, thread_count: int, /, *tensors: int) -> bool:
        """Solve all systems, and return whether the output is finite."""
