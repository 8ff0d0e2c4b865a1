"""The base class of the CPU and CUDA back ends of the ridge solve."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lagkernels import _native
from lagkernels.ops.common.arguments import check_null_address
from lagkernels.ops.common.cpu_utils import get_native_dtype
from lagkernels.ops.common.interfaces import Tensors
from lagkernels.ops.ridge.errors import validate_solution
from lagkernels.ops.ridge.problem import RidgeProblem


class NativeKernel(ABC):
    """Implements the `Kernel` protocol. A subclass provides the launch, `_solve_systems`."""

    def __init__(
        self,
        problem: RidgeProblem,
        instruction_set: str = "portable",
        route: _native.RidgeRoute | None = None,
    ) -> None:
        gram_count, penalty_count, feature_count, target_count = problem[:4]
        has_alphas_per_gram, self._validates_solution, dtype, self._shape = problem[4:]
        self._plan = _native.RidgePlan(
            *problem[:4], has_alphas_per_gram, get_native_dtype(dtype), instruction_set, route
        )
        (self._saved_size,) = problem.saved_shape
        # In this axis order one matrix product sums over both axes that follow F.
        self._interleaved_shape = (gram_count, feature_count, penalty_count, target_count)
        self._factors_offset = math.prod(self._interleaved_shape) * dtype.itemsize

    @abstractmethod
    def _solve_systems(self, device_tensor: Tensor, *addresses: int) -> bool:
        """Run on the device of `device_tensor`, with the `addresses` of a C++ RidgeArgs.

        Returns:
            True if the output is known to be finite.
        """

    def forward(self, tensors: Any, save: bool) -> tuple[Tensor, Tensor | None]:
        gram, rhs, alphas = tensors
        if gram.itemsize == 2:  # the native code would read it as float32, out of bounds
            raise TypeError(
                f"gram has dtype {gram.dtype}; expected float32 or float64, as when this graph "
                "was traced"
            )
        out = gram.new_empty(*self._shape)
        saved, solutions_address, factors_address = None, 0, 0
        if save:
            saved = gram.new_empty(self._saved_size)
            solutions_address = saved.data_ptr()
            factors_address = solutions_address + self._factors_offset
        # `:=` keeps a copy alive until the kernel returns.
        is_finite = self._solve_systems(
            gram,
            (gram := gram.contiguous()).data_ptr() or check_null_address(gram),
            (rhs := rhs.contiguous()).data_ptr() or check_null_address(rhs),
            (alphas := alphas.contiguous()).data_ptr() or check_null_address(alphas),
            out.data_ptr(),
            solutions_address,
            factors_address,
        )
        # Back substitution propagates any non-finite value to a solution's first row.
        if self._validates_solution and not is_finite and not out[..., :1, :].isfinite().all():
            validate_solution(out, gram, rhs, alphas)
        return out, saved

    def backward(self, grad: Tensor, tensors: Any, saved: Any, needs: Sequence[bool]) -> Tensors:
        """With Z = (gram + alpha I)⁻¹ grad: dgram = -Σ sym(Z Wᵀ), drhs = Σ Z, dalpha = -⟨Z, W⟩."""
        gram, rhs, alphas = tensors
        gram_count, feature_count, penalty_count, target_count = self._interleaved_shape
        grad, saved = grad.contiguous(), saved.contiguous()
        z = grad.new_empty(*self._interleaved_shape)
        factors_address = saved.data_ptr() + self._factors_offset
        self._solve_systems(grad, 0, grad.data_ptr(), 0, 0, z.data_ptr(), factors_address)
        # Torch op overhead dominates a small call, so each view takes one op.
        width = penalty_count * target_count
        dgram = drhs = dalphas = None
        if needs[0]:
            w = saved.as_strided(
                (gram_count, width, feature_count), (feature_count * width, 1, width)
            )
            z_matrix = z.view(gram_count, feature_count, width)
            half_dgram = gram.new_empty(gram_count, feature_count, feature_count)
            # With `out`, autocast does not change the dtype of the product.
            torch.baddbmm(half_dgram, z_matrix, w, beta=0, alpha=-0.5, out=half_dgram)
            dgram = (half_dgram + half_dgram.mT).view_as(gram)
        if needs[1]:
            drhs = z.sum(2).view_as(rhs)
        if needs[2]:
            z.mul_(saved.as_strided(self._interleaved_shape, z.stride()))
            dalphas = z.sum((1, 3)).view_as(alphas) if alphas.dim() > 1 else z.sum((0, 1, 3))
            dalphas.neg_()
        return dgram, drhs, dalphas
