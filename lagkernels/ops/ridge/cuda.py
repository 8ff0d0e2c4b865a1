"""The ridge solve on the CUDA kernel of csrc/ridge."""

import struct

import torch

from lagkernels import _native
from lagkernels.ops.common import cuda_driver
from lagkernels.ops.common.sizes import round_up
from lagkernels.ops.ridge.native import NativeKernel
from lagkernels.ops.ridge.problem import RidgeProblem

_MAX_THREADS, _MAX_COLUMNS, _STRIP_COLUMNS = 192, 128, 8


class CudaKernel(NativeKernel):
    """The `Kernel` of the ridge solve on a GPU. The first call compiles and loads it."""

    def __init__(self, problem: RidgeProblem) -> None:
        super().__init__(problem)
        self._problem = problem
        self._kernels: cuda_driver.KernelSequence | None = None

    def _solve_systems(self, device_tensor: torch.Tensor, *addresses: int) -> bool:
        p = self._problem
        if p.gram_count * p.penalty_count * p.feature_count * p.target_count:
            self._kernels = self._kernels or self._load_kernel(device_tensor.device)
            self._kernels.launch_kernels(addresses)
        return False

    def _load_kernel(self, device: torch.device) -> cuda_driver.KernelSequence:
        p = self._problem

        def get_shared_bytes(column_count: int) -> int:
            size = _native.get_cuda_ridge_workspace_size(p.feature_count, column_count)
            return size * p.dtype.itemsize

        # The kernel solves for `column_count` right-hand sides at a time.
        column_count = min(p.target_count, _MAX_COLUMNS)
        max_bytes = cuda_driver.get_max_shared_bytes(device)
        while column_count > _STRIP_COLUMNS and get_shared_bytes(column_count) > max_bytes:
            column_count -= _STRIP_COLUMNS
        thread_count = min(round_up(max(p.feature_count, column_count), 32), _MAX_THREADS)
        kernel_type = f"RidgeKernel<{'double' if p.dtype == torch.float64 else 'float'}>"
        launch = cuda_driver.Launch(
            "ridge/cuda.h",
            kernel_type,
            p.gram_count * p.penalty_count,
            thread_count,
            get_shared_bytes(column_count),
        )
        # RidgeKernel::Arguments in csrc/ridge/cuda.h.
        fields = struct.pack(
            "6q",
            p.gram_count,
            p.penalty_count,
            p.feature_count,
            p.target_count,
            p.has_batched_alphas,
            column_count,
        )
        return cuda_driver.KernelSequence(device, [launch], fields)


def create_kernel(problem: RidgeProblem, variants: list[str]) -> CudaKernel:
    """Create the CUDA kernel for `problem`.

    Args:
        problem: The validated sizes and options of a call.
        variants: The rest of the `backend` string: there must be none.

    Raises:
        ValueError: If a variant is unknown.
    """
    if variants:
        raise ValueError(f"back end 'cuda' has no variant {':'.join(variants)!r}; expected none")
    return CudaKernel(problem)
