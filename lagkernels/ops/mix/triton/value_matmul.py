"""The loop over one row's N × D values, which dominates the run time."""

import triton
import triton.language as tl


@triton.jit
def multiply_values(
    source: tl.tensor,
    other_source: tl.tensor | None,
    target: tl.tensor | None,
    matrix: tl.tensor,
    gain: tl.tensor,
    should_store: tl.tensor,
    row: tl.tensor,
    patch_count: tl.tensor,
    vector_count: tl.tensor,
    BLOCK_COLUMNS: tl.constexpr,
    VECTOR_SIZE: tl.constexpr,
    PRECISION: tl.constexpr,
    LOW_REGISTERS: tl.constexpr = False,
) -> tl.tensor:
    """Store `gain * matrix @ source` to `target` if `should_store`, for one row.

    D is `vector_count * VECTOR_SIZE`, from which the compiler proves the alignment. LOW_REGISTERS
    means that the caller keeps other tiles in registers.

    Returns:
        `source @ other_sourceᵀ`, or zeros if `other_source` is None.
    """
    dtype: tl.constexpr = source.dtype.element_ty
    # Weights are at most 1, so scaling by 2^15 fits float16 and keeps small ones from underflow.
    scale: tl.constexpr = 2.0**15 if dtype == tl.float16 else 1.0
    weights, gain = (matrix * scale).to(dtype), gain / scale
    width = vector_count.to(tl.int64) * VECTOR_SIZE
    patch, column = tl.arange(0, matrix.shape[0])[:, None], tl.arange(0, BLOCK_COLUMNS)[None, :]
    offsets = patch * width + column

    products = tl.zeros(matrix.shape, tl.float32)
    for start in range(0, width, BLOCK_COLUMNS):
        start_offset = row * patch_count * width + start
        mask = (patch < patch_count) & (column < width - start)
        tile = tl.load(source + start_offset + offsets, mask, 0.0)
        if other_source is not None:
            other_tile = tl.load(other_source + start_offset + offsets, mask, 0.0)
            products = tl.dot(tile, other_tile.T, products, input_precision=PRECISION)
        if target is not None:
            if LOW_REGISTERS and dtype == tl.float32 and matrix.shape[0] > 32:
                # As the left operand, both TF32 parts of the matrix would spill on sm_90.
                mixed = tl.dot(tile.T, weights.T, input_precision=PRECISION).T
            else:
                mixed = tl.dot(weights, tile, input_precision=PRECISION)
            tl.store(target + start_offset + offsets, mixed * gain, mask & should_store)
    return products
