"""The scaled Toeplitz matmul: y from x or, transposed, dx from the output gradient."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lagkernels.ops.common.arguments import get_dot_precision
from lagkernels.ops.common.sizes import ALIGNMENT, ceil_div, round_up
from lagkernels.ops.common.triton_utils import is_sm90, jit_kernel, split_columns, wait_for_dot
from lagkernels.ops.lag.problem import LagProblem
from lagkernels.ops.lag.triton import tile_config
from lagkernels.ops.lag.triton.weight_packing import pack_weights_kernel


@triton.jit
def apply_activation(z: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the activation of `z` and its derivative. Both propagate NaN as torch does."""
    if ACTIVATION == "gelu":
        normal_cdf = 0.5 + 0.5 * tl.erf(z * 0.7071067811865476)
        value = z * normal_cdf
        derivative = normal_cdf + z * tl.exp(-0.5 * z * z) * 0.3989422804014327
    else:
        value, derivative = tl.where(z < 0, 0.0, z), tl.where(z <= 0, 0.0, 1.0)
    return value, derivative


@triton.jit
def _store_transposed(
    target: tl.tensor,
    value: tl.tensor,
    row_index: tl.tensor,
    mask: tl.tensor,
    o: tl.tensor,
    length: tl.tensor,
) -> None:
    """Store value[o, row_index] at target[row_index, o]. One compilation serves all lengths."""
    value = value.to(target.dtype.element_ty)
    if length % 8 == 0:
        aligned_length = length // 8 * 8  # equals length, and proves the 16-byte alignment
        tl.store(target + (row_index * aligned_length + o), value, mask & (o < aligned_length))
    else:
        tl.store(target + (row_index * length + o), value, mask & (o < length))


@jit_kernel(
    aligned=(
        "source",
        "table",
        "scales",
        "target",
        "derivative",
        "pitch",
        "padded_outputs",
        "padded_inputs",
    )
)
def multiply_toeplitz_kernel(
    source: tl.tensor,
    table: tl.tensor,
    scales: tl.tensor | None,
    bias: tl.tensor | None,
    target: tl.tensor,
    derivative: tl.tensor | None,
    gain: tl.tensor,
    row_count: tl.tensor,
    channel_count: tl.tensor,
    maps_out: tl.tensor,
    maps_in: tl.tensor,
    out_length: tl.tensor,
    pitch: tl.tensor,
    padded_outputs: tl.tensor,
    padded_inputs: tl.tensor,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    CHUNK_COUNT: tl.constexpr,
    COPY_COUNT: tl.constexpr,
    NORMALISE: tl.constexpr,
    SPLIT_WEIGHTS: tl.constexpr,
    WAIT_FOR_DOT: tl.constexpr,
    ACTIVATION: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """One program computes a BLOCK_OUTPUTS × BLOCK_ROWS tile of one output map, as W @ sourceᵀ.

    Both tiles are loaded by pipelined 16-byte copies, as in a dense GEMM, in one loop over all
    input maps. W is the left operand, which tensor cores read from registers: it is scaled there,
    once for all BLOCK_ROWS rows, and one accumulator serves all pairs of maps.
    """
    # Consecutive programs read the same rows, which therefore hit the L2 cache.
    program_id = tl.program_id(0)
    block_count = padded_outputs // BLOCK_OUTPUTS
    row_block_count = (row_count - 1) // BLOCK_ROWS + 1
    o = program_id % block_count * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    map_out = program_id // block_count % maps_out
    first_row = (program_id // block_count // maps_out % row_block_count).to(tl.int64) * BLOCK_ROWS
    channel = (program_id // block_count // maps_out // row_block_count).to(tl.int64)
    map_index = channel * maps_out + map_out
    i, table_width = tl.arange(0, BLOCK_INPUTS), padded_outputs + padded_inputs

    # Rows past the end repeat the last, which is cheaper than a mask.
    clamped_rows = tl.minimum(first_row + tl.arange(0, BLOCK_ROWS), row_count - 1)
    row_offsets = (clamped_rows * channel_count + channel) * maps_in * pitch
    source_offsets = row_offsets[None, :] + i[:, None]
    # The multiplication by COPY_COUNT lets the compiler prove the alignment.
    table_rows = o % COPY_COUNT * table_width + padded_outputs - o // COPY_COUNT * COPY_COUNT
    table_offsets = table_rows[:, None] + i[None, :]
    table += map_index * maps_in * COPY_COUNT * table_width
    if scales is not None:
        scales += map_index * maps_in * (table_width + 16)
    if NORMALISE:
        bound = 0.0
        for map_in in range(maps_in):
            bound = tl.maximum(
                bound, tl.load(scales + table_width + map_in * (table_width + 16).to(tl.int64))
            )
        inverse_bound = 1 / bound
        gain *= bound

    accumulator = tl.zeros((BLOCK_OUTPUTS, BLOCK_ROWS), tl.float32)
    start, step_count = 0, maps_in * (padded_inputs // BLOCK_INPUTS)
    tl.assume(step_count > 0)  # if the loop could be empty, ptxas would wait after every dot
    for step in range(step_count):
        start = tl.multiple_of(start, BLOCK_INPUTS)
        x = tl.load(source + start + source_offsets, i[:, None] < pitch - start, 0.0)
        w = tl.load(table + start + table_offsets)
        if scales is not None:
            out_scale = tl.load(scales + o)[:, None]
            if NORMALISE:
                out_scale *= inverse_bound
            w = w * out_scale * tl.load(scales + padded_outputs + start + i)[None, :]
        accumulator = tl.dot(w.to(x.dtype), x, accumulator, input_precision=PRECISION)
        if SPLIT_WEIGHTS:
            accumulator = tl.dot((w - w.to(x.dtype)).to(x.dtype), x, accumulator)
        if WAIT_FOR_DOT:
            accumulator = wait_for_dot(accumulator, step)

        is_last_block = start + BLOCK_INPUTS == padded_inputs
        start = tl.where(is_last_block, 0, start + BLOCK_INPUTS)
        source += tl.where(is_last_block, pitch, 0)
        table += tl.where(is_last_block, COPY_COUNT * table_width, 0)
        if scales is not None:
            scales += tl.where(is_last_block, table_width + 16, 0)

    if bias is not None:
        bias_values = tl.load(bias + map_index * out_length + o, o < out_length).to(tl.float32)[
            :, None
        ]
    # In chunks of rows: for the whole tile, the addresses and derivatives would spill registers.
    chunks = split_columns(accumulator, CHUNK_COUNT)
    for chunk in tl.range(CHUNK_COUNT, disable_licm=True):
        z, chunks = chunks[0] * gain, chunks[1:] + chunks[CHUNK_COUNT - 1 :]
        if bias is not None:
            z += bias_values
        row = (
            first_row
            + chunk * (BLOCK_ROWS // CHUNK_COUNT)
            + tl.arange(0, BLOCK_ROWS // CHUNK_COUNT)
        )
        row_index = (row * channel_count * maps_out + map_index)[None, :]
        mask = (row < row_count)[None, :]
        if ACTIVATION is not None:
            z, dy_dz = apply_activation(z, ACTIVATION)
            if derivative is not None:
                _store_transposed(derivative, dy_dz, row_index, mask, o[:, None], out_length)
        _store_transposed(target, z, row_index, mask, o[:, None], out_length)


class _LaunchPlan(NamedTuple):
    table_dtype: torch.dtype
    table_shape: tuple[int, ...]
    scales_shape: tuple[int, ...] | None
    program_count: int
    packing_scalars: dict[str, Any]
    matmul_scalars: dict[str, Any]


class LagMatmul(ABC):
    """The matmul of `problem` in one direction: y from x or, if `transposed`, dx from dz."""

    def __init__(self, problem: LagProblem, transposed: bool) -> None:
        self._problem = problem
        self._transposed = transposed
        self._activation = None if transposed else problem.activation
        sides = (problem.maps_out, problem.horizon), (problem.maps_in, problem.lookback)
        self._maps_out, self._out_length = sides[transposed]
        self._maps_in, self._in_length = sides[not transposed]

    @abstractmethod
    def compute_output(
        self,
        source: Tensor,
        target: Tensor,
        k: Tensor | None,
        out_scale: Tensor | None,
        in_scale: Tensor | None,
        *,
        bias: Tensor | None = None,
        derivative: Tensor | None = None,
        gain: float = 1.0,
    ) -> None:
        """Write `activation(gain * W @ source + bias)` to `target`. All tensors are contiguous.

        Args:
            source: [rows, channels, maps_in, pitch], from `RowAligner`.
            target: [rows, channels, maps_out, out_length].
            k: [pairs, out_length + in_length - 1].
            out_scale: [pairs, out_length]: alpha, or beta if transposed.
            in_scale: [pairs, in_length]: beta, or alpha if transposed.
            bias: [channels, maps_out, out_length].
            derivative: Receives the activation's derivative, in the shape of `target`.
            gain: A factor on the matmul.
        """


class ToeplitzMatmul(LagMatmul):
    """Launches `pack_weights_kernel` and `multiply_toeplitz_kernel`."""

    def __init__(self, problem: LagProblem, transposed: bool) -> None:
        super().__init__(problem, transposed)
        self._plans: dict[tuple[bool, torch.dtype], _LaunchPlan] = {}

    def _select_tile(self, table_dtype: torch.dtype) -> tile_config.Tile:
        tiles = tile_config.MATMUL_TILES[table_dtype.itemsize]
        is_long = self._in_length > 128 and self._maps_in * self._in_length >= 1024
        if table_dtype.itemsize == 2 and is_long and is_sm90():
            tiles = (tile_config.LONG_MATMUL_TILE, *tiles)
        channel_count = self._problem.channel_count
        shape = self._out_length, tile_config.get_nominal_row_count(channel_count)
        return tile_config.select_tile(tiles, shape, channel_count * self._maps_out)

    def _create_plan(self, has_scales: bool, parameter_dtype: torch.dtype) -> _LaunchPlan:
        """Runs at the first launch, when the tensors' device is current."""
        problem = self._problem
        is_rounded = problem.dtype != torch.float32 and (
            has_scales or parameter_dtype != problem.dtype
        )
        normalise = is_rounded and problem.dtype == torch.float16
        # ReLU's derivative jumps at 0, so weights rounded to half precision would flip enough
        # derivatives to exceed the gradients' tolerance. A second dot adds the rounding residual.
        split_weights = is_rounded and self._activation == "relu"
        table_dtype = torch.float32 if split_weights else problem.dtype
        tile, copy_count = self._select_tile(table_dtype), ALIGNMENT // table_dtype.itemsize
        padded_outputs = round_up(self._out_length, tile.height)
        padded_inputs = round_up(self._in_length, tile.depth)
        table_width = padded_outputs + padded_inputs
        tiles_per_map = padded_outputs // tile.height * ceil_div(problem.row_count, tile.width)
        common_scalars = {
            "maps_out": self._maps_out,
            "maps_in": self._maps_in,
            "out_length": self._out_length,
            "padded_outputs": padded_outputs,
            "padded_inputs": padded_inputs,
            "COPY_COUNT": copy_count,
            "NORMALISE": normalise,
        }
        needs_scales = has_scales or normalise
        return _LaunchPlan(
            table_dtype=table_dtype,
            table_shape=(problem.pair_count, copy_count, table_width),
            scales_shape=(problem.pair_count, table_width + 16) if needs_scales else None,
            program_count=problem.channel_count * self._maps_out * tiles_per_map,
            packing_scalars=dict(
                common_scalars,
                transposed=int(self._transposed),
                in_length=self._in_length,
                BLOCK_SIZE=512,
            ),
            matmul_scalars=dict(
                common_scalars,
                row_count=problem.row_count,
                channel_count=problem.channel_count,
                pitch=round_up(self._in_length, ALIGNMENT),
                BLOCK_OUTPUTS=tile.height,
                BLOCK_ROWS=tile.width,
                BLOCK_INPUTS=tile.depth,
                CHUNK_COUNT=tile.chunk_count,
                SPLIT_WEIGHTS=split_weights,
                WAIT_FOR_DOT=(needs_scales or split_weights) and is_sm90(),
                ACTIVATION=self._activation,
                num_warps=tile.warp_count,
                num_stages=tile.stage_count,
            ),
        )

    def compute_output(
        self,
        source: Tensor,
        target: Tensor,
        k: Tensor | None,
        out_scale: Tensor | None,
        in_scale: Tensor | None,
        *,
        bias: Tensor | None = None,
        derivative: Tensor | None = None,
        gain: float = 1.0,
    ) -> None:
        assert k is not None
        key = out_scale is not None or in_scale is not None, k.dtype
        plan = self._plans.get(key) or self._plans.setdefault(key, self._create_plan(*key))
        table = source.new_empty(plan.table_shape, dtype=plan.table_dtype)
        scales = None
        if plan.scales_shape:
            scales = source.new_empty(plan.scales_shape, dtype=torch.float32)
        pack_weights_kernel.launch_grid(
            plan.table_shape[0],
            plan.packing_scalars,
            k=k,
            out_scale=out_scale,
            in_scale=in_scale,
            table=table,
            scales=scales,
        )
        precision = get_dot_precision(self._problem.dtype)
        multiply_toeplitz_kernel.launch_grid(
            plan.program_count,
            dict(plan.matmul_scalars, gain=gain, PRECISION=precision),
            source=source,
            table=table,
            scales=scales,
            bias=bias,
            target=target,
            derivative=derivative,
        )
