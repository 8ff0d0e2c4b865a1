"""The mixer on tensor cores.

    forward   logits, bases and values -> the output
    backward  those and the output gradient -> dvalues, dlogits, and partial sums of dbases

Both recompute a row's mixing matrix and dropout mask on the chip. Neither uses atomics or
autotuning, so the results are bitwise reproducible.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from lagkernels.ops.common import dropout
from lagkernels.ops.common.arguments import get_dot_precision
from lagkernels.ops.common.interfaces import Kernel, Tensors
from lagkernels.ops.common.sizes import ALIGNMENT, ceil_div
from lagkernels.ops.common.triton_utils import is_sm90, use_device, validate_variants
from lagkernels.ops.mix.problem import MixProblem
from lagkernels.ops.mix.triton import tile_config
from lagkernels.ops.mix.triton.backward import mix_backward_kernel
from lagkernels.ops.mix.triton.forward import mix_forward_kernel


def _make_contiguous(tensor: Tensor | None, aligned: bool = False) -> Tensor:
    """Return `tensor`, or a copy if it is not contiguous or, with `aligned`, is misaligned."""
    assert tensor is not None
    tensor = tensor.contiguous()
    return tensor.clone() if aligned and tensor.data_ptr() % ALIGNMENT else tensor


class _TritonMixKernel:
    def __init__(self, problem: MixProblem) -> None:
        self._problem = problem
        self._tile = tile = tile_config.select_tile(problem)
        self._is_empty = problem.row_count * problem.width == 0
        self._scalars = {
            "keep_threshold": dropout.compute_keep_threshold(problem.dropout_p),
            "gain": dropout.compute_keep_scale(problem.dropout_p),
            "basis_count": problem.basis_count,
            "patch_count": problem.patch_count,
            "vector_count": problem.width // tile.vector_size,
            "BLOCK_PATCHES": tile.patches,
            "BLOCK_COLUMNS": tile.columns,
            "VECTOR_SIZE": tile.vector_size,
            "num_warps": tile.warp_count,
            "num_stages": tile.stage_count,
        }
        self._max_registers = 0

    def forward(self, tensors: Tensors, save: bool) -> tuple[Tensor, None]:
        problem, (values, logits, bases, seed) = self._problem, tensors
        assert values is not None
        out = values.new_empty(problem.shape)
        if not self._is_empty:
            values = _make_contiguous(values, aligned=True)
            logits = _make_contiguous(logits)
            bases = _make_contiguous(bases)
            precision = get_dot_precision(problem.dtype)
            with use_device(values):
                for first_row in range(0, problem.row_count, tile_config.MAX_PROGRAM_COUNT):
                    mix_forward_kernel.launch_grid(
                        min(problem.row_count - first_row, tile_config.MAX_PROGRAM_COUNT),
                        dict(self._scalars, first_row=first_row, PRECISION=precision),
                        values=values,
                        logits=logits,
                        bases=bases,
                        seed=seed,
                        out=out,
                    )
        return out, None

    def backward(
        self, grad: Tensor, tensors: Tensors, saved: Tensor | None, needs: Sequence[bool]
    ) -> Tensors:
        if self._is_empty:
            return [
                t.new_zeros(t.shape) if is_needed and t is not None else None
                for t, is_needed in zip(tensors, needs, strict=True)
            ]
        problem, tile, (values, logits, bases, seed) = self._problem, self._tile, tensors
        logits, bases = _make_contiguous(logits), _make_contiguous(bases)
        group_count = ceil_div(problem.basis_count, tile.group_size) if needs[2] else 1
        split_count = tile.get_split_count(problem.row_count, group_count)
        dvalues = grad.new_empty(problem.shape) if needs[0] else None
        dlogits = logits.new_empty(logits.shape) if needs[1] else None
        partial_sums = None
        if needs[2]:
            partial_sums = bases.new_empty((split_count, *bases.shape), dtype=torch.float32)
        with use_device(grad):
            # Other architectures would spill at the register limit of sm_90.
            self._max_registers = self._max_registers or (tile.max_registers if is_sm90() else 255)
            scalars = dict(
                self._scalars,
                row_count=problem.row_count,
                split_count=split_count,
                GROUP_SIZE=tile.group_size,
                SINGLE_PASS=tile.single_pass,
                PRECISION=get_dot_precision(problem.dtype),
                maxnreg=self._max_registers,
            )
            mix_backward_kernel.launch_grid(
                split_count * group_count,
                scalars,
                grad=_make_contiguous(grad, aligned=True),
                values=_make_contiguous(values, aligned=True) if needs[1] or needs[2] else None,
                logits=logits,
                bases=bases,
                seed=seed,
                dvalues=dvalues,
                dlogits=dlogits,
                partial_sums=partial_sums,
            )
        dbases = None if partial_sums is None else partial_sums.sum(0).to(bases.dtype)
        return dvalues, dlogits, dbases, None


def create_kernel(problem: MixProblem, variants: list[str]) -> Kernel:
    """Return the Triton kernel for `problem`.

    Args:
        problem: The sizes of the call.
        variants: Must be empty: the mixer has one Triton route.

    Raises:
        ValueError: If `variants` is anything else.
    """
    validate_variants(variants)
    return _TritonMixKernel(problem)
