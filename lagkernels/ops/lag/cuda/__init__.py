"""The lag op on the CUDA kernels of csrc/lag/cuda.

direct        direct sums, for small calls and for parameters for which an FFT is inaccurate
fft           an FFT in shared memory, in float32 or float64
tensor_core   an FFT on tensor cores, in float16
"""

from lagkernels.ops.common.interfaces import Kernel
from lagkernels.ops.lag.cuda import direct, fft, tensor_core
from lagkernels.ops.lag.cuda.launcher import CudaKernel
from lagkernels.ops.lag.problem import LagProblem

_PLANNERS = {"": fft, "direct": direct, "tensor_core": tensor_core}


def create_kernel(problem: LagProblem, variants: list[str]) -> Kernel:
    """Create the CUDA kernel for `problem`.

    Args:
        problem: The validated sizes and options of a call.
        variants: The rest of the `backend` string: "direct", "tensor_core" or none.

    Raises:
        ValueError: If a variant is unknown.
    """
    variant = ":".join(variants)
    if variant not in _PLANNERS:
        raise ValueError(
            f"back end 'cuda' has no variant {variant!r}; expected 'direct', 'tensor_core' or none"
        )
    planner = _PLANNERS[variant]
    return CudaKernel(problem, variant, planner.plan_forward, planner.plan_backward)
