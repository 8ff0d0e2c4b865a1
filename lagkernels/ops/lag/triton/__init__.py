"""The lag op on tensor cores.

    row_alignment       x or the output gradient -> rows that start on 16-byte boundaries
    weight_packing      k, alpha, beta -> tables from which a Toeplitz tile loads like a dense one
    toeplitz_matmul     y from x, and dx from the output gradient
    partial_gradients   the output gradient and x -> each tile's partial sums of dk, dalpha, dbeta
    gradient_reduction  the partial sums -> the parameters' gradients

The variant "dense" builds the matrices and uses cuBLAS for all three matmuls.

No kernel uses atomics or autotuning, so the results are bitwise reproducible.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lagkernels.ops.common.interfaces import Kernel, Tensors
from lagkernels.ops.common.triton_utils import use_device, validate_variants
from lagkernels.ops.lag.problem import LagProblem
from lagkernels.ops.lag.triton.dense import DenseMatmul, DensePartialGradients
from lagkernels.ops.lag.triton.gradient_reduction import reduce_gradients
from lagkernels.ops.lag.triton.partial_gradients import PartialGradients
from lagkernels.ops.lag.triton.row_alignment import RowAligner
from lagkernels.ops.lag.triton.toeplitz_matmul import ToeplitzMatmul


def _make_contiguous(tensors: Tensors) -> Tensors:
    return [t if t is None else t.contiguous() for t in tensors]


class _TritonLagKernel:
    def __init__(self, problem: LagProblem, is_dense: bool) -> None:
        self._problem = problem
        # GELU's derivative reaches 1.13, so its product with a gradient is halved to fit float16.
        self._gain = 2.0 if problem.dtype == torch.float16 and problem.activation == "gelu" else 1.0
        self._x_aligner = RowAligner(problem, problem.maps_in, problem.lookback)
        self._grad_aligner = RowAligner(problem, problem.maps_out, problem.horizon)
        matmul_class = DenseMatmul if is_dense else ToeplitzMatmul
        self._y_matmul = matmul_class(problem, transposed=False)
        self._dx_matmul = matmul_class(problem, transposed=True)
        self._partial_gradients = (
            DensePartialGradients(problem) if is_dense else PartialGradients(problem)
        )

    def forward(self, tensors: Tensors, save: bool) -> tuple[Tensor, Tensor | None]:
        x = tensors[0]
        assert x is not None
        y = x.new_empty(self._problem.shape)
        derivative = torch.empty_like(y) if save and self._problem.activation else None
        if self._problem.row_count:
            k, alpha, beta, bias = _make_contiguous(tensors[1:])
            with use_device(x):
                aligned_x, _ = self._x_aligner.align_rows(x)
                self._y_matmul.compute_output(
                    aligned_x, y, k, alpha, beta, bias=bias, derivative=derivative
                )
        return y, derivative

    def backward(
        self, grad: Tensor, tensors: Tensors, saved: Tensor | None, needs: Sequence[bool]
    ) -> Tensors:
        grads = [
            t.new_empty(t.shape) if is_needed and t is not None else None
            for t, is_needed in zip(tensors, needs, strict=True)
        ]
        if not self._problem.row_count:
            return [g if g is None else g.zero_() for g in grads]
        x, (k, alpha, beta) = tensors[0], _make_contiguous(tensors[1:4])
        assert x is not None
        with use_device(x):
            dz, bias_partial_sums = self._grad_aligner.align_rows(
                grad, saved, 1 / self._gain, needs_sums=needs[4]
            )
            if grads[0] is not None:
                self._dx_matmul.compute_output(dz, grads[0], k, beta, alpha, gain=self._gain)
            partial_gradients = self._partial_gradients
            aligned_x = self._x_aligner.align_rows(x)[0] if any(needs[1:4]) else None
            for pairs in partial_gradients.pair_groups if any(needs[1:]) else ():
                partial_sums = None  # frees those of the previous group
                if aligned_x is not None:
                    partial_sums = partial_gradients.compute_partial_sums(
                        pairs, dz, aligned_x, k, alpha, beta, needs[1:4]
                    )
                reduce_gradients(
                    self._problem,
                    partial_gradients,
                    pairs,
                    partial_sums,
                    bias_partial_sums,
                    grads[1:],
                    self._gain,
                )
        return grads


class _Float32DenseKernel:
    """The dense route for half-precision tensors whose matrix must be float32."""

    def __init__(self, problem: LagProblem) -> None:
        self._dtype = problem.dtype
        self._float32_kernel = _TritonLagKernel(
            problem._replace(dtype=torch.float32), is_dense=True
        )

    def forward(self, tensors: Any, save: bool) -> tuple[Tensor, Tensor | None]:
        y, derivative = self._float32_kernel.forward(
            [tensors[0].detach().float(), *tensors[1:]], save
        )
        return y.to(self._dtype), None if derivative is None else derivative.to(self._dtype)

    def backward(
        self, grad: Tensor, tensors: Any, saved: Tensor | None, needs: Sequence[bool]
    ) -> Tensors:
        float32_tensors = [tensors[0].float(), *tensors[1:]]
        dx, *parameter_grads = self._float32_kernel.backward(
            grad.float(), float32_tensors, saved, needs
        )
        return None if dx is None else dx.to(self._dtype), *parameter_grads


def create_kernel(problem: LagProblem, variants: list[str]) -> Kernel:
    """Return the Triton kernel for `problem`.

    Args:
        problem: The sizes of the call.
        variants: `[]` for the Toeplitz route, or `["dense"]` for cuBLAS.

    Raises:
        ValueError: If `variants` is anything else.
    """
    validate_variants(variants, "dense")
    if variants and problem.get_matrix_dtype() != problem.dtype:
        return _Float32DenseKernel(problem)
    return _TritonLagKernel(problem, is_dense=bool(variants))
