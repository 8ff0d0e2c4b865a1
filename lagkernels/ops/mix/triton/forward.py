"""The mixer's output."""

import triton.language as tl

from lagkernels.ops.common.triton_utils import jit_kernel
from lagkernels.ops.mix.triton.mixing_matrix import (
    apply_dropout_mask,
    compute_mixing_matrix,
    compute_softmax_statistics,
)
from lagkernels.ops.mix.triton.value_matmul import multiply_values


@jit_kernel(aligned=("values", "out"))
def mix_forward_kernel(
    values: tl.tensor,
    logits: tl.tensor,
    bases: tl.tensor,
    seed: tl.tensor | None,
    out: tl.tensor,
    first_row: tl.tensor,
    keep_threshold: tl.tensor,
    gain: tl.tensor,
    basis_count: tl.tensor,
    patch_count: tl.tensor,
    vector_count: tl.tensor,
    BLOCK_PATCHES: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    VECTOR_SIZE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """One program builds one row's matrix in registers and multiplies the row's values by it.

    The loop is memory-bound, with pipelined 16-byte loads and 16-byte stores. Programs are small,
    so that on each SM several transfer values while another builds its matrix.
    """
    row = first_row + tl.program_id(0).to(tl.int64)
    row_logits = logits + row * basis_count
    max_logit, denominator = compute_softmax_statistics(row_logits, basis_count)
    _, matrix = compute_mixing_matrix(
        row_logits, bases, max_logit, denominator, basis_count, patch_count, BLOCK_PATCHES
    )
    matrix = apply_dropout_mask(matrix, seed, keep_threshold, row, patch_count)
    multiply_values(
        values,
        None,
        out,
        matrix,
        gain,
        True,
        row,
        patch_count,
        vector_count,
        BLOCK_COLUMNS,
        VECTOR_SIZE,
        PRECISION,
    )
