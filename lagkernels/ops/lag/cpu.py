"""The lag op on the C++ kernels of csrc/lag."""

import functools
import math

import torch

from lagkernels import _native
from lagkernels.ops.common import cpu_utils
from lagkernels.ops.lag.fallbacks import warn_of_amplification
from lagkernels.ops.lag.problem import LagProblem

# A plan holds the FFT's tables, and is independent of the row count.
create_plan = functools.lru_cache(maxsize=64)(_native.CpuLag)


class CpuKernel:
    """The `Kernel` of the lag op on a CPU. With `route` None, each call takes the cheapest."""

    def __init__(self, problem: LagProblem, instruction_set: str, route: str | None) -> None:
        row_count, channel_count, maps_in, maps_out, lookback, horizon, *_ = problem
        activation, dtype, shape = problem.activation, problem.dtype, problem.shape
        plan = create_plan(
            channel_count,
            maps_in,
            maps_out,
            lookback,
            horizon,
            cpu_utils.get_native_activation(activation),
            cpu_utils.get_native_dtype(dtype),
            instruction_set,
            getattr(_native.LagRoute, route) if route else None,
        )
        # `empty_like` parses no shape, which matters in a small call.
        is_small = math.prod(shape) <= 1024
        template = torch.empty(shape if is_small else 0, dtype=dtype, device="cpu")
        allocate_output = (
            functools.partial(torch.empty_like, template)
            if is_small
            else functools.partial(template.new_empty, *shape)
        )
        self.forward, self.backward = plan.create_kernel_functions(
            row_count, allocate_output, warn_of_amplification
        )


def create_kernel(problem: LagProblem, variants: list[str]) -> CpuKernel:
    """Create the CPU kernel for `problem`.

    Args:
        problem: The validated sizes and options of a call.
        variants: The rest of the `backend` string: an instruction set, a route, or both.

    Raises:
        ValueError: If a variant is unknown.
    """
    return CpuKernel(
        problem, *cpu_utils.parse_variants(variants, tuple(_native.LagRoute.__members__))
    )
