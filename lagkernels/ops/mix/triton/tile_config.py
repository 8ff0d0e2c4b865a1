"""Tile sizes, chosen from the compiler's resource reports, and the splitting of rows."""

from typing import NamedTuple

from lagkernels.ops.common.sizes import ALIGNMENT, ceil_div
from lagkernels.ops.common.triton_utils import H100_SM_COUNT
from lagkernels.ops.mix.problem import MixProblem

MAX_PROGRAM_COUNT = 2**31 - 1
_MAX_ROWS_PER_SPLIT = 512  # rounding error grows with the length of a running sum


class Tile(NamedTuple):
    """A program moves `patches` × `columns` values per iteration, `vector_size` per access."""

    patches: int
    columns: int
    warp_count: int
    stage_count: int
    group_size: int
    """The number of bases whose gradients a backward program accumulates in registers."""
    programs_per_sm: int
    """The number of backward programs that are resident on one SM of an H100."""
    single_pass: bool = False
    """Whether both matmuls of backward fit one loop. If not, it reads the gradient twice."""
    vector_size: int = 1

    @property
    def max_registers(self) -> int:
        """The register limit of a backward thread at which `programs_per_sm` programs fit."""
        # An SM has four register files of 16,384 registers.
        warps_per_file = ceil_div(self.programs_per_sm * self.warp_count, 4)
        return min(16384 // (32 * warps_per_file) // 8 * 8, 255)

    def get_split_count(self, row_count: int, group_count: int) -> int:
        """Return the number of row splits in backward, each of which takes `group_count` programs.

        It is the number that run concurrently: more would only add partial sums to store and
        reduce.
        """
        concurrent_splits = max(H100_SM_COUNT * self.programs_per_sm // group_count, 1)
        return ceil_div(row_count, min(ceil_div(row_count, concurrent_splits), _MAX_ROWS_PER_SPLIT))


# By the values' size in bytes, smallest first. All fit the 99 KB of shared memory of sm_89.
_TILES = {
    2: (
        Tile(
            16, 64, warp_count=2, stage_count=4, group_size=4, programs_per_sm=6, single_pass=True
        ),
        Tile(
            16, 64, warp_count=2, stage_count=4, group_size=8, programs_per_sm=6, single_pass=True
        ),
        Tile(
            32, 64, warp_count=4, stage_count=4, group_size=4, programs_per_sm=3, single_pass=True
        ),
        Tile(
            32, 64, warp_count=4, stage_count=4, group_size=8, programs_per_sm=2, single_pass=True
        ),
        Tile(64, 64, warp_count=8, stage_count=3, group_size=4, programs_per_sm=1),
    ),
    4: (
        Tile(16, 32, warp_count=2, stage_count=4, group_size=8, programs_per_sm=4),
        Tile(32, 32, warp_count=4, stage_count=4, group_size=4, programs_per_sm=2),
        Tile(64, 16, warp_count=8, stage_count=4, group_size=2, programs_per_sm=1),
    ),
}


def select_tile(problem: MixProblem) -> Tile:
    """Return the smallest tile that holds the matrix of `problem`, with the fewest basis groups."""
    itemsize = problem.dtype.itemsize
    tile = min(
        (tile for tile in _TILES[itemsize] if tile.patches >= problem.patch_count),
        key=lambda tile: (tile.patches, ceil_div(problem.basis_count, tile.group_size)),
    )
    if problem.width * itemsize % ALIGNMENT:
        # Each value then needs its own address register: use a narrow tile and all 255 registers.
        return tile._replace(columns=16, programs_per_sm=8 // tile.warp_count, single_pass=False)
    return tile._replace(vector_size=ALIGNMENT // itemsize)
