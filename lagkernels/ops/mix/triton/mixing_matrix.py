"""One row's mixing matrix, padded to BLOCK_PATCHES × BLOCK_PATCHES, for forward and backward."""

import triton
import triton.language as tl

from lagkernels.ops.common.triton_utils import compute_keep_mask


@triton.jit
def get_matrix_indices(
    patch_count: tl.tensor, BLOCK_PATCHES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return each element's offset in an N × N matrix, and the mask of elements within it."""
    i, j = tl.arange(0, BLOCK_PATCHES)[:, None], tl.arange(0, BLOCK_PATCHES)[None, :]
    return i * patch_count + j, (i < patch_count) & (j < patch_count)


@triton.jit
def compute_softmax_statistics(
    logits: tl.tensor, basis_count: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return the largest logit and the softmax's denominator. Scalar loops serve any K."""
    max_logit, denominator = tl.load(logits).to(tl.float32), 0.0
    for k in range(1, basis_count):
        max_logit = tl.maximum(max_logit, tl.load(logits + k).to(tl.float32))
    for k in range(basis_count):
        denominator += tl.exp(tl.load(logits + k).to(tl.float32) - max_logit)
    return max_logit, denominator


@triton.jit
def compute_basis_weight(
    logit_pointer: tl.tensor, max_logit: tl.tensor, denominator: tl.tensor
) -> tl.tensor:
    """Return the softmax of the logit at `logit_pointer`."""
    return tl.exp(tl.load(logit_pointer).to(tl.float32) - max_logit) / denominator


@triton.jit
def load_basis(
    bases: tl.tensor, k: tl.tensor, patch_count: tl.tensor, BLOCK_PATCHES: tl.constexpr
) -> tl.tensor:
    """Load bases[k] as float32, padded with zeros."""
    index, mask = get_matrix_indices(patch_count, BLOCK_PATCHES)
    bases += tl.cast(k, tl.int64) * patch_count * patch_count
    return tl.load(bases + index, mask, 0.0).to(tl.float32)


@triton.jit
def compute_mixing_matrix(
    logits: tl.tensor,
    bases: tl.tensor,
    max_logit: tl.tensor,
    denominator: tl.tensor,
    basis_count: tl.tensor,
    patch_count: tl.tensor,
    BLOCK_PATCHES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the scores, which are the weighted sum of the bases, and their row-wise softmax."""
    scores = tl.zeros((BLOCK_PATCHES, BLOCK_PATCHES), tl.float32)
    for k in range(basis_count):
        scores += compute_basis_weight(logits + k, max_logit, denominator) * load_basis(
            bases, k, patch_count, BLOCK_PATCHES
        )
    masked_scores = tl.where(
        tl.arange(0, BLOCK_PATCHES)[None, :] < patch_count, scores, float("-inf")
    )
    exponentials = tl.exp(masked_scores - tl.max(masked_scores, 1)[:, None])
    return scores, exponentials / tl.sum(exponentials, 1)[:, None]


@triton.jit
def apply_dropout_mask(
    matrix: tl.tensor,
    seed: tl.tensor | None,
    keep_threshold: tl.tensor,
    row: tl.tensor,
    patch_count: tl.tensor,
) -> tl.tensor:
    """Return `matrix` times the dropout mask of `row`. The caller applies the gain."""
    if seed is not None:
        index, _ = get_matrix_indices(patch_count, matrix.shape[0])
        matrix *= compute_keep_mask(seed, row, index, keep_threshold).to(tl.float32)
    return matrix
