"""The mixer's gradients.

With w the softmax of the logits, S the scores, A their softmax, M the mask and G the gradient:

    dvalues = (M A)ᵀ G                dA = M (G valuesᵀ)        dS = A (dA - Σ_j A dA)
    dbases[k] = Σ_rows w[k] dS        dlogits[k] = w[k] Σ_ij dS (bases[k] - S)

The partial sums of dbases are [split_count, K, N, N].
"""

import triton.language as tl

from lagkernels.ops.common.triton_utils import jit_kernel
from lagkernels.ops.mix.triton.mixing_matrix import (
    apply_dropout_mask,
    compute_basis_weight,
    compute_mixing_matrix,
    compute_softmax_statistics,
    get_matrix_indices,
    load_basis,
)
from lagkernels.ops.mix.triton.value_matmul import multiply_values


@jit_kernel(aligned=("grad", "values", "dvalues"))
def mix_backward_kernel(
    grad: tl.tensor,
    values: tl.tensor | None,
    logits: tl.tensor,
    bases: tl.tensor,
    seed: tl.tensor | None,
    dvalues: tl.tensor | None,
    dlogits: tl.tensor | None,
    partial_sums: tl.tensor | None,
    row_count: tl.tensor,
    split_count: tl.tensor,
    keep_threshold: tl.tensor,
    gain: tl.tensor,
    basis_count: tl.tensor,
    patch_count: tl.tensor,
    vector_count: tl.tensor,
    BLOCK_PATCHES: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    VECTOR_SIZE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    SINGLE_PASS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """One program loops over one split of the rows, and accumulates its dbases in registers.

    With SINGLE_PASS, one pass over a row's gradient and values serves all three gradients. Each
    further GROUP_SIZE bases take the next program, whose loads of the same rows hit the cache.
    """
    group_count = tl.num_programs(0) // split_count
    split = (tl.program_id(0) // group_count).to(tl.int64)
    first_basis = tl.program_id(0) % group_count * GROUP_SIZE
    is_first_group = first_basis == 0  # which writes dvalues and dlogits
    accumulators = (tl.zeros((BLOCK_PATCHES, BLOCK_PATCHES), tl.float32),) * GROUP_SIZE
    row = split
    for _ in tl.range(tl.cdiv(row_count - split, split_count).to(tl.int32), disable_licm=True):
        # Both equal N. If the compiler could prove it, it would keep the matrix's indices and mask
        # in registers during multiply_values, and spill.
        patches_before = tl.where(row >= split, patch_count, 0)
        patches_after = tl.where(row < row_count, patch_count, 0)
        row_logits = logits + row * basis_count
        max_logit, denominator = compute_softmax_statistics(row_logits, basis_count)
        scores, matrix = compute_mixing_matrix(
            row_logits, bases, max_logit, denominator, basis_count, patches_before, BLOCK_PATCHES
        )
        masked_matrix = apply_dropout_mask(matrix, seed, keep_threshold, row, patches_before)
        matmul_arguments = (masked_matrix.T, gain, is_first_group, row, patch_count, vector_count)
        if SINGLE_PASS or values is None or dvalues is None:
            dmatrix = multiply_values(
                grad,
                values,
                dvalues,
                *matmul_arguments,
                BLOCK_COLUMNS,
                VECTOR_SIZE,
                PRECISION,
                True,
            )
        else:
            multiply_values(
                grad, None, dvalues, *matmul_arguments, BLOCK_COLUMNS, VECTOR_SIZE, PRECISION, True
            )
            dmatrix = multiply_values(
                grad, values, None, *matmul_arguments, BLOCK_COLUMNS, VECTOR_SIZE, PRECISION
            )

        if BLOCK_PATCHES > 32:  # too large to keep in registers during multiply_values
            scores, matrix = compute_mixing_matrix(
                row_logits, bases, max_logit, denominator, basis_count, patches_after, BLOCK_PATCHES
            )
        elif seed is None:  # Triton 3.9 would spill the scores
            scores, _matrix = compute_mixing_matrix(
                row_logits, bases, max_logit, denominator, basis_count, patches_after, BLOCK_PATCHES
            )
        dmatrix = apply_dropout_mask(dmatrix, seed, keep_threshold, row, patches_after)
        dscores = matrix * (dmatrix - tl.sum(matrix * dmatrix, 1)[:, None]) * gain
        if dlogits is not None:
            for k in range(tl.where(is_first_group, basis_count, 0)):
                dweight = tl.sum(
                    dscores * (load_basis(bases, k, patches_after, BLOCK_PATCHES) - scores)
                )
                tl.store(
                    dlogits + row * basis_count + k,
                    compute_basis_weight(row_logits + k, max_logit, denominator) * dweight,
                )
        if partial_sums is not None:
            for basis_offset in tl.static_range(GROUP_SIZE):
                # Sums past the last basis repeat it, and are not stored.
                w = compute_basis_weight(
                    row_logits + tl.minimum(first_basis + basis_offset, basis_count - 1),
                    max_logit,
                    denominator,
                )
                # A concatenation, since Triton cannot unpack a tuple with *.
                accumulators = accumulators[1:] + (accumulators[0] + w * dscores,)  # noqa: RUF005
        row += split_count

    if partial_sums is not None:
        index, matrix_mask = get_matrix_indices(patch_count, BLOCK_PATCHES)
        for basis_offset in tl.static_range(GROUP_SIZE):
            basis_sums = (
                partial_sums
                + (split * basis_count + first_basis + basis_offset) * patch_count * patch_count
            )
            tl.store(
                basis_sums + index,
                accumulators[basis_offset],
                matrix_mask & (first_basis + basis_offset < basis_count),
            )
