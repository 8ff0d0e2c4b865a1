"""Copies rows to the layout of the tensor-core kernels: contiguous, aligned and zero-padded."""

import torch
import triton.language as tl
from torch import Tensor

from lagkernels.ops.common.sizes import ALIGNMENT, ceil_div, round_up
from lagkernels.ops.common.triton_utils import jit_kernel
from lagkernels.ops.lag.problem import LagProblem
from lagkernels.ops.lag.triton.tile_config import split_rows

_BLOCK_ROWS, _BLOCK_COLUMNS = 32, 64


@jit_kernel(aligned=("packed_source", "derivative", "aligned", "partial_sums", "pitch"))
def align_rows_kernel(
    packed_source: tl.tensor | None,
    strided_source: tl.tensor | None,
    derivative: tl.tensor | None,
    aligned: tl.tensor | None,
    partial_sums: tl.tensor | None,
    derivative_scale: tl.tensor,
    row_stride: tl.tensor,
    channel_stride: tl.tensor,
    map_stride: tl.tensor,
    column_stride: tl.tensor,
    row_count: tl.tensor,
    channel_count: tl.tensor,
    map_count: tl.tensor,
    length: tl.tensor,
    pitch: tl.tensor,
    rows_per_split: tl.tensor,
    RELU: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """One program copies BLOCK_COLUMNS columns of one map, for one split of the rows.

    It multiplies them by the activation's derivative and sums them for dbias, so that the
    tensor-core kernels can load their tiles without a pass through registers. The input is
    `packed_source` if it has the layout of `aligned`, which allows 16-byte loads, and otherwise
    `strided_source`.
    """
    program_id, block_count = tl.program_id(0), tl.cdiv(pitch, BLOCK_COLUMNS)
    column = program_id % block_count * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    map_index = (program_id // block_count % (channel_count * map_count)).to(tl.int64)
    split = (program_id // block_count // (channel_count * map_count)).to(tl.int64)

    column_sums = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    for start in range(
        0, tl.minimum(rows_per_split, row_count - split * rows_per_split).to(tl.int32), BLOCK_ROWS
    ):
        row = (split * rows_per_split + start + tl.arange(0, BLOCK_ROWS))[:, None]
        row_index = row * channel_count * map_count + map_index
        target_offsets = row_index * pitch + column
        store_mask = (row < row_count) & (column < pitch)
        if packed_source is not None:
            source = packed_source + target_offsets
            derivative_offsets = target_offsets
            mask = store_mask
        else:
            source = (
                strided_source
                + map_index // map_count * channel_stride
                + map_index % map_count * map_stride
            )
            source += row * row_stride + column.to(tl.int64) * column_stride
            derivative_offsets = row_index * length + column
            mask = (row < row_count) & (column < length)
        value = tl.load(source, mask, 0.0).to(tl.float32)
        if derivative is not None:
            scale = (
                tl.load(derivative + derivative_offsets, mask, 0.0).to(tl.float32)
                * derivative_scale
            )
            # As in torch, ReLU zeroes even an infinite gradient, such as that of sqrt at 0.
            value = tl.where(scale == 0, 0.0, value) if RELU else value * scale
        if aligned is not None:
            tl.store(aligned + target_offsets, value, store_mask)
        column_sums += value
    if partial_sums is not None:
        row_index = split * channel_count * map_count + map_index
        tl.store(partial_sums + row_index * pitch + column, tl.sum(column_sums, 0), column < pitch)


class RowAligner:
    """Launches `align_rows_kernel` for tensors [rows, channels, map_count, length] of `problem`."""

    def __init__(self, problem: LagProblem, map_count: int, length: int) -> None:
        self._shape = (problem.row_count, problem.channel_count, map_count, length)
        self._is_relu = problem.activation == "relu"
        self._pitch = round_up(length, ALIGNMENT)
        programs_per_split = (
            problem.channel_count * map_count * ceil_div(self._pitch, _BLOCK_COLUMNS)
        )
        # These programs are small: an SM runs about 4 in place of one tensor-core program.
        self._split_count, self._rows_per_split = split_rows(
            problem.row_count, ceil_div(programs_per_split, 4), _BLOCK_ROWS, problem.dtype.itemsize
        )
        self._program_count = programs_per_split * self._split_count

    def align_rows(
        self,
        source: Tensor,
        derivative: Tensor | None = None,
        derivative_scale: float = 1.0,
        needs_sums: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Compute `source * derivative * derivative_scale` in the aligned layout.

        Args:
            source: [rows, channels, map_count, length] values, with any strides.
            derivative: The activation's derivative, of the same shape, or None for no scaling.
            derivative_scale: A factor on `derivative`.
            needs_sums: Whether to sum the result over each split of the rows.

        Returns:
            The result [rows, channels, map_count, pitch], which is `source` if no copy is needed,
            and the float32 partial sums [split_count, channels, map_count, pitch] or None.
        """
        row_count, channel_count, map_count, length = self._shape
        is_packed = (
            length == self._pitch and source.is_contiguous() and source.data_ptr() % ALIGNMENT == 0
        )
        if derivative is not None and derivative.data_ptr() % ALIGNMENT:
            derivative = derivative.clone()  # a saved-tensor hook may return any view
        aligned = partial_sums = None
        if not is_packed or derivative is not None:
            aligned = source.new_empty((row_count, channel_count, map_count, self._pitch))
        if needs_sums:
            shape = (self._split_count, channel_count, map_count, self._pitch)
            partial_sums = source.new_empty(shape, dtype=torch.float32)
        if aligned is not None or needs_sums:
            channel_stride = map_count * length
            strides: tuple[int, ...] = channel_count * channel_stride, channel_stride, length, 1
            if not source.is_contiguous():
                source = source.resolve_neg().reshape(self._shape)
                strides = source.stride()
            scalars = {
                "derivative_scale": derivative_scale,
                "row_stride": strides[0],
                "channel_stride": strides[1],
                "map_stride": strides[2],
                "column_stride": strides[3],
                "row_count": row_count,
                "channel_count": channel_count,
                "map_count": map_count,
                "length": length,
                "pitch": self._pitch,
                "rows_per_split": self._rows_per_split,
                "RELU": self._is_relu and derivative is not None,
                "BLOCK_ROWS": _BLOCK_ROWS,
                "BLOCK_COLUMNS": _BLOCK_COLUMNS,
            }
            align_rows_kernel.launch_grid(
                self._program_count,
                scalars,
                packed_source=source if is_packed else None,
                strided_source=None if is_packed else source,
                derivative=derivative if derivative is None else derivative.contiguous(),
                aligned=aligned,
                partial_sums=partial_sums,
            )
        return source if aligned is None else aligned, partial_sums
