"""Tile sizes, chosen from the compiler's resource reports, and the splitting of row sums."""

from collections.abc import Sequence
from typing import NamedTuple

from lagkernels.ops.common.sizes import ceil_div, round_up
from lagkernels.ops.common.triton_utils import H100_SM_COUNT


class Tile(NamedTuple):
    """A program has `height` × `width` accumulators and adds `depth` terms in each iteration."""

    height: int
    width: int
    depth: int
    warp_count: int
    stage_count: int

    @property
    def chunk_count(self) -> int:
        """The number of chunks in the epilogue, so that a thread handles 16 values at a time."""
        return self.height * self.width // (32 * self.warp_count * 16)


# By the operands' size in bytes, largest first. All fit the 99 KB of shared memory of sm_89.
MATMUL_TILES: dict[int, tuple[Tile, ...]] = {
    2: (Tile(64, 128, 32, 4, 4), Tile(64, 64, 32, 4, 4)),
    4: (Tile(128, 64, 32, 8, 3), Tile(64, 32, 32, 4, 3)),
}
GRADIENT_TILES = {
    2: (Tile(128, 128, 64, 8, 3), Tile(64, 64, 32, 4, 4)),
    4: (Tile(64, 64, 32, 4, 3),),
}

# Needs the shared memory of sm_90. One program occupies an SM, so nothing overlaps its prologue
# and epilogue, and it is faster only in a long loop.
LONG_MATMUL_TILE = Tile(128, 256, 64, 8, 3)

# By the operands' size in bytes. The rounding error of a running sum of equal terms is proportional
# to its length: up to 4e-6 in the 256 iterations of a float32 split.
_MAX_ROWS_PER_SPLIT = {2: 1 << 16, 4: 1 << 13}
_MIN_ROWS_PER_SPLIT = 256  # below this, storing partial sums costs more than computing them


def get_nominal_row_count(channel_count: int) -> int:
    """Return the row count that tiles are selected for. The actual one would cause recompiles."""
    return max(8192 // channel_count, 32)


def select_tile(tiles: Sequence[Tile], matrix_shape: tuple[int, int], matrix_count: int) -> Tile:
    """Return the largest tile with over 60% utilisation and a program per SM, or else the smallest.

    Args:
        tiles: The candidates, largest first.
        matrix_shape: The height and width of each result matrix.
        matrix_count: The number of result matrices.
    """
    height, width = matrix_shape
    for tile in tiles[:-1]:
        tile_count = ceil_div(height, tile.height) * ceil_div(width, tile.width)
        utilisation = height * width / (tile_count * tile.height * tile.width)
        if tile_count * matrix_count >= H100_SM_COUNT and utilisation > 0.6:
            return tile
    return tiles[-1]


def split_rows(
    row_count: int, programs_per_split: int, block_rows: int, itemsize: int
) -> tuple[int, int]:
    """Split a sum over rows, to occupy every SM and to bound the rounding error.

    Args:
        row_count: The number of rows to sum.
        programs_per_split: The number of programs that each split takes.
        block_rows: The rows per loop iteration.
        itemsize: The operands' size in bytes.

    Returns:
        The number of splits, and the rows per split, a multiple of `block_rows`.
    """
    split_count = max(
        2 * H100_SM_COUNT // programs_per_split,
        ceil_div(row_count, _MAX_ROWS_PER_SPLIT[itemsize]),
        1,
    )
    rows_per_split = round_up(
        max(ceil_div(row_count, split_count), _MIN_ROWS_PER_SPLIT), block_rows
    )
    return ceil_div(row_count, rows_per_split), rows_per_split
