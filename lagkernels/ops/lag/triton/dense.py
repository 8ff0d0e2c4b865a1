"""The dense route: one kernel builds the L × H matrices, and cuBLAS multiplies them.

It uses more memory, but cuBLAS's inner loop applies no scales and is tuned for each GPU.
"""

from collections.abc import Sequence

import torch
import triton.language as tl
from torch import Tensor

from lagkernels.ops.common.sizes import ALIGNMENT, ceil_div, round_up
from lagkernels.ops.common.triton_utils import jit_kernel
from lagkernels.ops.lag.problem import LagProblem
from lagkernels.ops.lag.triton.partial_gradients import SEGMENT_COUNT, store_partial_sums
from lagkernels.ops.lag.triton.toeplitz_matmul import LagMatmul, apply_activation
from lagkernels.ops.lag.triton.weight_packing import load_scale

_BLOCK_SIZE = 64
_ACTIVATION_BLOCK_SIZE = 1024


@jit_kernel(aligned=("matrix", "pitch"))
def build_matrix_kernel(
    k: tl.tensor,
    out_scale: tl.tensor | None,
    in_scale: tl.tensor | None,
    matrix: tl.tensor,
    transposed: tl.tensor,
    maps_out: tl.tensor,
    maps_in: tl.tensor,
    out_length: tl.tensor,
    in_length: tl.tensor,
    pitch: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """One program writes a square tile of `matrix`, with zeros in the padding.

    `matrix` is [channels, maps_out, out_length, maps_in, pitch].
    """
    program_id = tl.program_id(0)
    column_block_count = tl.cdiv(pitch, BLOCK_SIZE)
    row_block_count = tl.cdiv(out_length, BLOCK_SIZE)
    i = program_id % column_block_count * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    o = program_id // column_block_count % row_block_count * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    pair_index = (program_id // column_block_count // row_block_count).to(tl.int64)
    map_in, map_out = pair_index % maps_in, pair_index // maps_in % maps_out
    transposed_pair = pair_index - map_out * maps_in - map_in + map_in * maps_out + map_out
    pair = tl.where(transposed != 0, transposed_pair, pair_index)

    diagonal, row_mask = o[:, None] - i[None, :], (o < out_length)[:, None]
    lag = tl.where(transposed != 0, out_length - 1 - diagonal, in_length - 1 + diagonal)
    k += pair * (out_length + in_length - 1)
    weights = tl.load(k + lag, row_mask & (i < in_length)[None, :], 0.0).to(tl.float32)
    weights *= load_scale(out_scale, pair, o, out_length)[:, None]
    weights *= load_scale(in_scale, pair, i, in_length)[None, :]
    row_index = (pair_index // maps_in * out_length + o) * maps_in + map_in
    tl.store(
        matrix + (row_index[:, None] * pitch + i[None, :]), weights, row_mask & (i < pitch)[None, :]
    )


@jit_kernel(aligned=("y", "derivative"))
def apply_activation_kernel(
    y: tl.tensor,
    derivative: tl.tensor | None,
    element_count: tl.tensor,
    ACTIVATION: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Activate `y` in place. Only the last program uses a mask, which prevents 16-byte accesses."""
    start = tl.program_id(0).to(tl.int64) * BLOCK_SIZE
    index = start + tl.arange(0, BLOCK_SIZE)
    if start + BLOCK_SIZE <= element_count:
        value, dy_dz = apply_activation(tl.load(y + index).to(tl.float32), ACTIVATION)
        tl.store(y + index, value)
        if derivative is not None:
            tl.store(derivative + index, dy_dz)
    else:
        value, dy_dz = apply_activation(
            tl.load(y + index, index < element_count).to(tl.float32), ACTIVATION
        )
        tl.store(y + index, value, index < element_count)
        if derivative is not None:
            tl.store(derivative + index, dy_dz, index < element_count)


@jit_kernel(aligned=("gradient", "partial_sums", "dz_pitch", "x_pitch"))
def sum_gradient_tiles_kernel(
    gradient: tl.tensor,
    k: tl.tensor,
    alpha: tl.tensor | None,
    beta: tl.tensor | None,
    partial_sums: tl.tensor,
    maps_in: tl.tensor,
    horizon: tl.tensor,
    lookback: tl.tensor,
    dz_pitch: tl.tensor,
    x_pitch: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    NEEDS_K: tl.constexpr,
    NEEDS_ALPHA: tl.constexpr,
    NEEDS_BETA: tl.constexpr,
) -> None:
    """One program computes the partial sums of a square tile of the dense weight's `gradient`.

    `gradient` is [channels, maps_out, dz_pitch, maps_in, x_pitch].
    """
    program_id, l_block_count = tl.program_id(0), tl.cdiv(lookback, BLOCK_SIZE)
    tile_count = tl.cdiv(horizon, BLOCK_SIZE) * l_block_count
    pair, first_l = (program_id // tile_count).to(tl.int64), program_id % l_block_count * BLOCK_SIZE
    h = program_id % tile_count // l_block_count * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    l = first_l + tl.arange(0, BLOCK_SIZE)
    row_index = (pair // maps_in * dz_pitch + h) * maps_in + pair % maps_in
    mask = (h < dz_pitch)[:, None] & (l < x_pitch)[None, :]
    gradient_tile = tl.load(gradient + (row_index[:, None] * x_pitch + l[None, :]), mask, 0.0).to(
        tl.float32
    )
    tile_sums = partial_sums + program_id.to(tl.int64) * (SEGMENT_COUNT * BLOCK_SIZE)
    tile_position = (pair, h, first_l, horizon, lookback)
    store_partial_sums(
        tile_sums,
        gradient_tile,
        k,
        alpha,
        beta,
        *tile_position,
        2,
        NEEDS_K,
        NEEDS_ALPHA,
        NEEDS_BETA,
    )


def _view_by_channel(tensor: Tensor, problem: LagProblem) -> Tensor:
    """View a contiguous tensor as [channels, rows, values], or [rows, values] for one channel."""
    tensor = tensor.detach() if tensor.requires_grad else tensor
    if problem.channel_count == 1:  # each view costs a microsecond
        return tensor.view(problem.row_count, -1)
    return tensor.view(problem.row_count, problem.channel_count, -1).transpose(0, 1)


def _create_matrices(prototype: Tensor, problem: LagProblem, height: int, width: int) -> Tensor:
    return prototype.new_empty((problem.channel_count, height, width)[problem.channel_count == 1 :])


class DenseMatmul(LagMatmul):
    """Launches `build_matrix_kernel`, cuBLAS and `apply_activation_kernel`."""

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
        assert gain == 1  # only float16 has another gain, and this route computes it in float32
        problem, pitch = self._problem, round_up(self._in_length, ALIGNMENT)
        matrix = _create_matrices(
            source, problem, self._maps_out * self._out_length, self._maps_in * pitch
        )
        tile_count = ceil_div(self._out_length, _BLOCK_SIZE) * ceil_div(pitch, _BLOCK_SIZE)
        scalars = {
            "transposed": int(self._transposed),
            "maps_out": self._maps_out,
            "maps_in": self._maps_in,
            "out_length": self._out_length,
            "in_length": self._in_length,
            "pitch": pitch,
            "BLOCK_SIZE": _BLOCK_SIZE,
            "num_warps": 8,
        }
        build_matrix_kernel.launch_grid(
            problem.pair_count * tile_count,
            scalars,
            k=k,
            out_scale=out_scale,
            in_scale=in_scale,
            matrix=matrix,
        )
        # Autocast does not apply to a call with `out`.
        rows, out = _view_by_channel(source, problem), _view_by_channel(target, problem)
        if bias is None:
            torch.matmul(rows, matrix.mT, out=out)
        else:
            bias = bias.detach() if bias.dtype is matrix.dtype else bias.detach().to(matrix.dtype)
            if problem.channel_count == 1:  # cuBLAS then adds the bias in the same pass
                torch.addmm(bias.view(-1), rows, matrix.mT, out=out)
            else:
                torch.baddbmm(bias.view(problem.channel_count, 1, -1), rows, matrix.mT, out=out)
        if self._activation:
            element_count = target.numel()
            apply_activation_kernel.launch_grid(
                ceil_div(element_count, _ACTIVATION_BLOCK_SIZE),
                {
                    "element_count": element_count,
                    "ACTIVATION": self._activation,
                    "BLOCK_SIZE": _ACTIVATION_BLOCK_SIZE,
                },
                y=target,
                derivative=derivative,
            )


class DensePartialGradients:
    """`PartialGradients` by cuBLAS, in one group: the sums are far smaller than the matrix."""

    block_size, split_count = _BLOCK_SIZE, 1

    def __init__(self, problem: LagProblem) -> None:
        self._problem = problem
        self.block_counts = (
            ceil_div(problem.horizon, _BLOCK_SIZE),
            ceil_div(problem.lookback, _BLOCK_SIZE),
        )
        self.pair_groups = [range(problem.pair_count)]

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
        """See `PartialGradients.compute_partial_sums`."""
        problem = self._problem
        program_count = len(pairs) * self.block_counts[0] * self.block_counts[1]
        dz_pitch, x_pitch = (
            round_up(problem.horizon, ALIGNMENT),
            round_up(problem.lookback, ALIGNMENT),
        )
        gradient = _create_matrices(
            x, problem, problem.maps_out * dz_pitch, problem.maps_in * x_pitch
        )
        torch.matmul(_view_by_channel(dz, problem).mT, _view_by_channel(x, problem), out=gradient)
        shape = (program_count, SEGMENT_COUNT.value, _BLOCK_SIZE)
        partial_sums = x.new_empty(shape, dtype=torch.float32)
        scalars = {
            "maps_in": problem.maps_in,
            "horizon": problem.horizon,
            "lookback": problem.lookback,
            "dz_pitch": dz_pitch,
            "x_pitch": x_pitch,
            "BLOCK_SIZE": _BLOCK_SIZE,
            "NEEDS_K": needs_grad[0],
            "NEEDS_ALPHA": needs_grad[1],
            "NEEDS_BETA": needs_grad[2],
            "num_warps": 8,
            "maxnreg": 255,  # or ptxas may spill a few registers to fit another block
        }
        sum_gradient_tiles_kernel.launch_grid(
            program_count,
            scalars,
            gradient=gradient,
            k=k,
            alpha=alpha,
            beta=beta,
            partial_sums=partial_sums,
        )
        return partial_sums
