"""The ridge solve on the C++ kernel of csrc/ridge."""

import torch

from lagkernels import _native
from lagkernels.ops.common.cpu_utils import parse_variants
from lagkernels.ops.ridge.native import NativeKernel
from lagkernels.ops.ridge.problem import RidgeProblem


class CpuKernel(NativeKernel):
    """The `Kernel` of the ridge solve on a CPU."""

    def _solve_systems(self, device_tensor: torch.Tensor, *addresses: int) -> bool:
        return self._plan.solve_on_cpu(torch.get_num_threads(), *addresses)


def create_kernel(problem: RidgeProblem, variants: list[str]) -> CpuKernel:
    """Create the CPU kernel for `problem`.

    Args:
        problem: The validated sizes and options of a call.
        variants: The rest of the `backend` string: an instruction set, a route, or both.

    Raises:
        ValueError: If a variant is unknown.
    """
    routes = _native.RidgeRoute.__members__
    instruction_set, route = parse_variants(variants, tuple(routes))
    return CpuKernel(problem, instruction_set, routes[route] if route else None)
