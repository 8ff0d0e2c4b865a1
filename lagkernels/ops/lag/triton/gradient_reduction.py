"""Reduces the partial sums to the parameters' gradients, in a fixed order."""

import triton
import triton.language as tl
from torch import Tensor

from lagkernels.ops.common.interfaces import Tensors
from lagkernels.ops.common.triton_utils import jit_kernel
from lagkernels.ops.lag.problem import LagProblem
from lagkernels.ops.lag.triton.dense import DensePartialGradients
from lagkernels.ops.lag.triton.partial_gradients import (
    ALPHA,
    BETA,
    LOWER,
    SEGMENT_COUNT,
    UPPER,
    PartialGradients,
)


@triton.jit
def _sum_strided_vectors(
    pointers: tl.tensor,
    mask: tl.tensor,
    run_count: tl.tensor,
    run_stride: tl.tensor,
    run_length: tl.tensor,
    stride: tl.tensor,
) -> tl.tensor:
    """Sum the vectors at `pointers + (run * run_stride + j) * stride`, for j < run_length."""
    total = tl.zeros((16, pointers.shape[0]), tl.float32)
    for start in range(0, run_count * run_length, 16):
        index = (start + tl.arange(0, 16))[:, None]
        run = index // run_length
        offset = (run.to(tl.int64) * run_stride + index - run * run_length) * stride
        total += tl.load(pointers[None, :] + offset, (run < run_count) & mask[None, :], 0.0)
    return tl.sum(total, 0)


@triton.jit
def _sum_block_diagonal(
    partial_sums: tl.tensor,
    block_diagonal: tl.tensor,
    h_block_count: tl.tensor,
    l_block_count: tl.tensor,
    split_count: tl.tensor,
) -> tl.tensor:
    """Sum one segment over the tiles with h_block - l_block == block_diagonal."""
    h_block, l_block = tl.maximum(block_diagonal, 0), tl.maximum(-block_diagonal, 0)
    tile_count = tl.minimum(h_block_count - h_block, l_block_count - l_block)
    sums_stride = SEGMENT_COUNT * partial_sums.shape[0]
    pointers = (
        partial_sums + (h_block * l_block_count + l_block).to(tl.int64) * split_count * sums_stride
    )
    return _sum_strided_vectors(
        pointers,
        tl.full(partial_sums.shape, 1, tl.int1),
        tile_count,
        (l_block_count + 1) * split_count,
        split_count,
        sums_stride,
    )


@jit_kernel(aligned=("partial_sums", "bias_partial_sums", "bias_pitch"))
def reduce_gradients_kernel(
    partial_sums: tl.tensor | None,
    bias_partial_sums: tl.tensor | None,
    dk: tl.tensor | None,
    dalpha: tl.tensor | None,
    dbeta: tl.tensor | None,
    dbias: tl.tensor | None,
    gain: tl.tensor,
    first_pair: tl.tensor,
    total_maps_out: tl.tensor,
    maps_in: tl.tensor,
    horizon: tl.tensor,
    lookback: tl.tensor,
    split_count: tl.tensor,
    bias_split_count: tl.tensor,
    bias_pitch: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """One program reduces a block of dk for one pair of maps, and one of dbeta or of dalpha and
    dbias.

    dbeta and dalpha together have as many blocks as dk, so one launch computes all four gradients.
    """
    h_block_count, l_block_count = tl.cdiv(horizon, BLOCK_SIZE), tl.cdiv(lookback, BLOCK_SIZE)
    pair_index = (tl.program_id(0) // (h_block_count + l_block_count)).to(tl.int64)
    pair = first_pair + pair_index
    block = tl.program_id(0) % (h_block_count + l_block_count) - l_block_count  # negative for dbeta
    t = tl.arange(0, BLOCK_SIZE)
    sums_stride = split_count.to(tl.int64) * (SEGMENT_COUNT * BLOCK_SIZE)
    h, l = block * BLOCK_SIZE + t, (block + l_block_count) * BLOCK_SIZE + t
    if partial_sums is not None:
        pair_sums = partial_sums + pair_index * h_block_count * l_block_count * sums_stride + t

    if dk is not None:
        total = _sum_block_diagonal(
            pair_sums + LOWER * BLOCK_SIZE, block, h_block_count, l_block_count, split_count
        )
        total += _sum_block_diagonal(
            pair_sums + UPPER * BLOCK_SIZE, block + 1, h_block_count, l_block_count, split_count
        )
        lag_count, lag = lookback + horizon - 1, lookback - 1 + h
        tl.store(dk + pair * lag_count + lag, total * gain, (lag >= 0) & (lag < lag_count))
    if block < 0:
        if dbeta is not None:
            pointers = pair_sums + BETA * BLOCK_SIZE + (block + l_block_count) * sums_stride
            total = _sum_strided_vectors(
                pointers,
                t >= 0,
                h_block_count,
                l_block_count * split_count,
                split_count,
                SEGMENT_COUNT * BLOCK_SIZE,
            )
            tl.store(dbeta + pair * lookback + l, total * gain, l < lookback)
    else:
        if dalpha is not None:
            pointers = pair_sums + ALPHA * BLOCK_SIZE + block * l_block_count * sums_stride
            total = _sum_strided_vectors(
                pointers,
                t >= 0,
                l_block_count,
                split_count,
                split_count,
                SEGMENT_COUNT * BLOCK_SIZE,
            )
            tl.store(dalpha + pair * horizon + h, total * gain, h < horizon)
        if dbias is not None:  # noqa: SIM102 - a compile-time condition, unlike the next
            if pair % maps_in == 0:
                map_index = pair // maps_in
                pointers = bias_partial_sums + map_index * bias_pitch + h
                total = _sum_strided_vectors(
                    pointers, h < bias_pitch, bias_split_count, total_maps_out, 1, bias_pitch
                )
                tl.store(dbias + map_index * horizon + h, total * gain, h < horizon)


def reduce_gradients(
    problem: LagProblem,
    layout: PartialGradients | DensePartialGradients,
    pairs: range,
    partial_sums: Tensor | None,
    bias_partial_sums: Tensor | None,
    grads: Tensors,
    gain: float,
) -> None:
    """Write the parameters' gradients for one group of pairs of maps.

    Args:
        problem: The sizes of the call.
        layout: The producer of `partial_sums`, which gives their block and split counts.
        pairs: One of `layout.pair_groups`.
        partial_sums: [programs, SEGMENT_COUNT, block_size], or None if only dbias is needed.
        bias_partial_sums: [splits, channels, maps_out, pitch] from `RowAligner`, or None.
        grads: The outputs dk, dalpha, dbeta and dbias. Each may be None.
        gain: A factor on every gradient.
    """
    bias_shape = (0,) if bias_partial_sums is None else bias_partial_sums.shape
    dk, dalpha, dbeta, dbias = grads
    scalars = {
        "gain": gain,
        "first_pair": pairs.start,
        "total_maps_out": problem.channel_count * problem.maps_out,
        "maps_in": problem.maps_in,
        "horizon": problem.horizon,
        "lookback": problem.lookback,
        "split_count": layout.split_count,
        "bias_split_count": bias_shape[0],
        "bias_pitch": bias_shape[-1],
        "BLOCK_SIZE": layout.block_size,
    }
    reduce_gradients_kernel.launch_grid(
        len(pairs) * sum(layout.block_counts),
        scalars,
        partial_sums=partial_sums,
        bias_partial_sums=bias_partial_sums,
        dk=dk,
        dalpha=dalpha,
        dbeta=dbeta,
        dbias=dbias,
    )
