"""Each tile's partial sums of the gradients of k, alpha and beta.

With D = dzᵀ x, the gradient that a dense weight would have:

    dk[L-1+h-l] = Σ alpha[h] D[h, l] beta[l], along a diagonal
    dalpha[h] = Σ_l D[h, l] k[L-1+h-l] beta[l]        dbeta[l] = Σ_h alpha[h] D[h, l] k[L-1+h-l]

The partial sums are [pairs, h blocks, l blocks, row splits, SEGMENT_COUNT, block_size]. Their size
grows as L × H, so the pairs of maps are processed in groups.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from lagkernels.ops.common.arguments import get_dot_precision
from lagkernels.ops.common.sizes import ALIGNMENT, ceil_div, round_up
from lagkernels.ops.common.triton_utils import jit_kernel, split_columns
from lagkernels.ops.lag.problem import LagProblem
from lagkernels.ops.lag.triton import tile_config
from lagkernels.ops.lag.triton.weight_packing import load_scale

# The segments of a tile's partial sums. Element t of LOWER is the sum over the diagonal h - l = t,
# and of UPPER over h - l = t - block_size.
LOWER, UPPER, ALPHA, BETA, SEGMENT_COUNT = (tl.constexpr(part) for part in range(5))

_MAX_GROUP_BYTES = 1 << 28  # of partial sums; enough programs for hundreds of waves


@triton.jit
def store_partial_sums(
    tile_sums: tl.tensor,
    weight_gradient: tl.tensor,
    k: tl.tensor,
    alpha: tl.tensor | None,
    beta: tl.tensor | None,
    pair: tl.tensor,
    h: tl.tensor,
    first_l: tl.tensor,
    horizon: tl.tensor,
    lookback: tl.tensor,
    CHUNK_COUNT: tl.constexpr,
    NEEDS_K: tl.constexpr,
    NEEDS_ALPHA: tl.constexpr,
    NEEDS_BETA: tl.constexpr,
) -> None:
    """Sum a square tile of D along its diagonals, rows and columns, into `tile_sums`."""
    BLOCK_SIZE: tl.constexpr = weight_gradient.shape[0]
    t = tl.arange(0, BLOCK_SIZE)
    out_scale, lag_count = load_scale(alpha, pair, h, horizon), lookback + horizon - 1
    zeros = tl.zeros((BLOCK_SIZE,), tl.float32)
    dalpha, lower, upper = zeros, zeros, zeros
    # In chunks of columns: for the whole tile, the addresses in k would spill registers.
    chunks = split_columns(weight_gradient, CHUNK_COUNT)
    for chunk in tl.range(CHUNK_COUNT, disable_licm=True):
        columns, chunks = chunks[0], chunks[1:] + chunks[CHUNK_COUNT - 1 :]
        j = chunk * (BLOCK_SIZE // CHUNK_COUNT) + tl.arange(0, BLOCK_SIZE // CHUNK_COUNT)
        in_scale = load_scale(beta, pair, first_l + j, lookback)[None, :]
        if NEEDS_ALPHA or NEEDS_BETA:
            # Broadcast before subtracting, or Triton 3.6 assumes that the rows are aligned.
            lag = lookback - 1 - first_l + h[:, None] - j[None, :]
            weighted = columns * tl.load(
                k + pair * lag_count + lag, (lag >= 0) & (lag < lag_count), 0.0
            )
            if NEEDS_ALPHA:
                dalpha += tl.sum(weighted * in_scale, 1)
            if NEEDS_BETA:
                tl.store(
                    tile_sums + BETA * BLOCK_SIZE + j, tl.sum(weighted * out_scale[:, None], 0)
                )
        if NEEDS_K:
            # Rotating each column by its index turns diagonals into rows.
            rotated_rows = t[:, None] + j[None, :]
            rotated = tl.gather(
                columns * out_scale[:, None] * in_scale, rotated_rows & (BLOCK_SIZE - 1), 0
            )
            lower += tl.sum(tl.where(rotated_rows < BLOCK_SIZE, rotated, 0.0), 1)
            upper += tl.sum(tl.where(rotated_rows < BLOCK_SIZE, 0.0, rotated), 1)
    if NEEDS_ALPHA:
        tl.store(tile_sums + ALPHA * BLOCK_SIZE + t, dalpha)
    if NEEDS_K:
        tl.store(tile_sums + LOWER * BLOCK_SIZE + t, lower)
        tl.store(tile_sums + UPPER * BLOCK_SIZE + t, upper)


@jit_kernel(aligned=("dz", "x", "partial_sums", "dz_pitch", "x_pitch"))
def compute_partial_gradients_kernel(
    dz: tl.tensor,
    x: tl.tensor,
    k: tl.tensor,
    alpha: tl.tensor | None,
    beta: tl.tensor | None,
    partial_sums: tl.tensor,
    row_count: tl.tensor,
    channel_count: tl.tensor,
    maps_out: tl.tensor,
    maps_in: tl.tensor,
    horizon: tl.tensor,
    lookback: tl.tensor,
    dz_pitch: tl.tensor,
    x_pitch: tl.tensor,
    rows_per_split: tl.tensor,
    first_pair: tl.tensor,
    pair_count: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    CHUNK_COUNT: tl.constexpr,
    NEEDS_K: tl.constexpr,
    NEEDS_ALPHA: tl.constexpr,
    NEEDS_BETA: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """One program computes a square tile of D for one pair of maps and one split of the rows.

    The loop is a plain GEMM that serves all three gradients. The tile is then summed along its
    diagonals, rows and columns on the chip, so D is never written to global memory.
    """
    h_block_count, l_block_count = tl.cdiv(horizon, BLOCK_SIZE), tl.cdiv(lookback, BLOCK_SIZE)
    tile_count = h_block_count * l_block_count
    split_count = ((row_count - 1) // rows_per_split + 1).to(tl.int32)
    tile = tl.program_id(0) % tile_count
    pair_index = (tl.program_id(0) // tile_count % pair_count).to(tl.int64)
    pair = first_pair + pair_index
    split = (tl.program_id(0) // tile_count // pair_count).to(tl.int64)
    t, first_l = tl.arange(0, BLOCK_SIZE), tile % l_block_count * BLOCK_SIZE
    h, l = tile // l_block_count * BLOCK_SIZE + t, first_l + t

    r = tl.arange(0, BLOCK_ROWS)
    dz_stride = (channel_count * maps_out).to(tl.int64) * dz_pitch
    x_stride = (channel_count * maps_in).to(tl.int64) * x_pitch
    dz += split * rows_per_split * dz_stride + pair // maps_in * dz_pitch
    x += (
        split * rows_per_split * x_stride
        + (pair // maps_in // maps_out * maps_in + pair % maps_in) * x_pitch
    )
    dz_offsets, x_offsets = r[None, :] * dz_stride + h[:, None], r[:, None] * x_stride + l[None, :]
    split_row_count = tl.minimum(rows_per_split, row_count - split * rows_per_split).to(tl.int32)

    tl.assume(split_row_count > 0)  # if the loop could be empty, ptxas would wait after each dot
    weight_gradient = tl.zeros((BLOCK_SIZE, BLOCK_SIZE), tl.float32)
    for start in range(0, split_row_count, BLOCK_ROWS):
        mask = r < split_row_count - start
        left = tl.load(dz + dz_offsets, mask[None, :] & (h[:, None] < dz_pitch), 0.0)
        right = tl.load(x + x_offsets, mask[:, None] & (l[None, :] < x_pitch), 0.0)
        weight_gradient = tl.dot(left, right, weight_gradient, input_precision=PRECISION)
        dz += BLOCK_ROWS * dz_stride
        x += BLOCK_ROWS * x_stride

    tile_sums = partial_sums + ((pair_index * tile_count + tile) * split_count + split) * (
        SEGMENT_COUNT * BLOCK_SIZE
    )
    tile_position = (pair, h, first_l, horizon, lookback)
    store_partial_sums(
        tile_sums,
        weight_gradient,
        k,
        alpha,
        beta,
        *tile_position,
        CHUNK_COUNT,
        NEEDS_K,
        NEEDS_ALPHA,
        NEEDS_BETA,
    )


class PartialGradients:
    """Launches `compute_partial_gradients_kernel` for `problem`, once for each of `pair_groups`."""

    def __init__(self, problem: LagProblem) -> None:
        self._problem = problem
        pair_count, itemsize = problem.pair_count, problem.dtype.itemsize
        matrix_count = pair_count * ceil_div(
            tile_config.get_nominal_row_count(problem.channel_count), 256
        )
        self._tile = tile_config.select_tile(
            tile_config.GRADIENT_TILES[itemsize], (problem.horizon, problem.lookback), matrix_count
        )
        self.block_size = size = self._tile.height
        self.block_counts = (ceil_div(problem.horizon, size), ceil_div(problem.lookback, size))
        tile_count = self.block_counts[0] * self.block_counts[1]
        self.split_count, self._rows_per_split = tile_config.split_rows(
            problem.row_count, pair_count * tile_count, self._tile.depth, itemsize
        )
        self._programs_per_pair = tile_count * self.split_count
        pair_bytes = max(self._programs_per_pair, 1) * SEGMENT_COUNT.value * size * 4
        group_size = max(_MAX_GROUP_BYTES // pair_bytes, 1)
        self.pair_groups = [
            range(start, min(start + group_size, pair_count))
            for start in range(0, pair_count, group_size)
        ]

    def compute_partial_sums(
        self,
        pairs: range,
        dz: Tensor,
        x: Tensor,
        k: Tensor | None,
        alpha: Tensor | None,
        beta: Tensor | None,
        needs_grad: Sequence[bool],
    ) -> Tensor:
        """Compute the partial sums of one group.

        Args:
            pairs: One of `pair_groups`.
            dz: The gradient of the pre-activation, from `RowAligner`.
            x: The input, from `RowAligner`.
            k, alpha, beta: The op's parameters, contiguous.
            needs_grad: Whether k, alpha and beta each need a gradient.

        Returns:
            float32 [programs, SEGMENT_COUNT, block_size].
        """
        problem, tile = self._problem, self._tile
        program_count = len(pairs) * self._programs_per_pair
        shape = (program_count, SEGMENT_COUNT.value, self.block_size)
        partial_sums = x.new_empty(shape, dtype=torch.float32)
        scalars = {
            "row_count": problem.row_count,
            "channel_count": problem.channel_count,
            "maps_out": problem.maps_out,
            "maps_in": problem.maps_in,
            "horizon": problem.horizon,
            "lookback": problem.lookback,
            "dz_pitch": round_up(problem.horizon, ALIGNMENT),
            "x_pitch": round_up(problem.lookback, ALIGNMENT),
            "rows_per_split": self._rows_per_split,
            "first_pair": pairs.start,
            "pair_count": len(pairs),
            "BLOCK_SIZE": self.block_size,
            "BLOCK_ROWS": tile.depth,
            "CHUNK_COUNT": tile.chunk_count,
            "NEEDS_K": needs_grad[0],
            "NEEDS_ALPHA": needs_grad[1],
            "NEEDS_BETA": needs_grad[2],
            "PRECISION": get_dot_precision(problem.dtype),
            "num_warps": tile.warp_count,
            "num_stages": tile.stage_count,
        }
        compute_partial_gradients_kernel.launch_grid(
            program_count,
            scalars,
            dz=dz,
            x=x,
            k=k,
            alpha=alpha,
            beta=beta,
            partial_sums=partial_sums,
        )
        return partial_sums
