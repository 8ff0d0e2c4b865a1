"""The tables from which `multiply_toeplitz_kernel` loads its weight tiles.

Each row of a Toeplitz tile is a slice of `k` that starts one element before that of the row above,
so it is seldom aligned. Among the copies of `k` shifted by 0 to 7 elements (0 to 3 in float32), one
has that slice on a 16-byte boundary. For each pair of maps, with table_width = padded_outputs +
padded_inputs:

    table [COPY_COUNT, table_width]  [s, t] is the weight from i to o = i + padded_outputs + s - t
    scales [table_width + 16]        the output scales, the input scales, and an upper bound

In float16, k·alpha·beta may overflow or underflow although the result does not. So the table is
normalised by a power of two, and the product of the scales, divided by the bound, is below 1.
"""

import triton
import triton.language as tl

from lagkernels.ops.common.triton_utils import jit_kernel


@triton.jit
def load_scale(
    scale: tl.tensor | None, pair: tl.tensor, index: tl.tensor, length: tl.tensor
) -> tl.tensor:
    """Load scale[pair, index] as float32: 1 if `scale` is None, and 0 from `length` on."""
    if scale is None:
        value = (index < length).to(tl.float32)
    else:
        value = tl.load(scale + pair * length + index, index < length, 0.0).to(tl.float32)
    return value


@triton.jit
def _compute_power_of_two_bound(
    values: tl.tensor | None, pair: tl.tensor, length: tl.tensor, BLOCK_SIZE: tl.constexpr
) -> tl.tensor:
    """Return a power of two above max(abs(values[pair]), 2^-30). The floor avoids underflow."""
    max_magnitude = tl.full((BLOCK_SIZE,), 2.0**-30, tl.float32)
    for start in range(0, length, BLOCK_SIZE):
        block = load_scale(values, pair, start + tl.arange(0, BLOCK_SIZE), length)
        max_magnitude = tl.maximum(max_magnitude, tl.abs(block))
    exponent = tl.max(max_magnitude).to(tl.int32, bitcast=True) & 0x7F800000
    return 2 * exponent.to(tl.float32, bitcast=True)


@jit_kernel()
def pack_weights_kernel(
    k: tl.tensor,
    out_scale: tl.tensor | None,
    in_scale: tl.tensor | None,
    table: tl.tensor,
    scales: tl.tensor | None,
    transposed: tl.tensor,
    maps_out: tl.tensor,
    maps_in: tl.tensor,
    out_length: tl.tensor,
    in_length: tl.tensor,
    padded_outputs: tl.tensor,
    padded_inputs: tl.tensor,
    COPY_COUNT: tl.constexpr,
    NORMALISE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """One program writes `table` and `scales` for one pair of maps.

    If `transposed`, the tables are those of the transposed operator, which computes dx.
    """
    pair_index = tl.program_id(0).to(tl.int64)
    map_in, map_out = pair_index % maps_in, pair_index // maps_in % maps_out
    transposed_pair = pair_index - map_out * maps_in - map_in + map_in * maps_out + map_out
    pair = tl.where(transposed != 0, transposed_pair, pair_index)
    lag_count, table_width = out_length + in_length - 1, padded_outputs + padded_inputs

    normaliser = 1.0
    if NORMALISE:
        normaliser = _compute_power_of_two_bound(k, pair, lag_count, BLOCK_SIZE) * 2.0**-15
    for start in range(0, table_width, BLOCK_SIZE):
        t = start + tl.arange(0, BLOCK_SIZE)
        for shift in tl.static_range(COPY_COUNT):
            diagonal = t - padded_outputs - shift
            lag = tl.where(transposed != 0, out_length - 1 + diagonal, in_length - 1 - diagonal)
            weight = tl.load(k + pair * lag_count + lag, (lag >= 0) & (lag < lag_count), 0.0).to(
                tl.float32
            )
            tl.store(
                table + (pair_index * COPY_COUNT + shift) * table_width + t,
                weight / normaliser,
                t < table_width,
            )
        if scales is not None:
            scale_pointers = scales + pair_index * (table_width + 16) + t
            tl.store(
                scale_pointers,
                load_scale(out_scale, pair, t, out_length) * normaliser,
                t < padded_outputs,
            )
            tl.store(
                scale_pointers + padded_outputs,
                load_scale(in_scale, pair, t, in_length),
                t < padded_inputs,
            )
    if NORMALISE:
        bound = _compute_power_of_two_bound(out_scale, pair, out_length, BLOCK_SIZE) * normaliser
        bound *= _compute_power_of_two_bound(in_scale, pair, in_length, BLOCK_SIZE)
        tl.store(scales + pair_index * (table_width + 16) + table_width, bound)
