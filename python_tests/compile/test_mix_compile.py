"""Checks the compiler's output for the Triton mixer's launches, on three architectures."""

import random

import pytest
import torch

from lagkernels.ops.common.triton_utils import H100_SM_COUNT
from lagkernels.ops.mix.problem import build_problem
from lagkernels.ops.mix.triton import create_kernel, tile_config
from python_tests.support.triton_compiler import (
    compile_for_architecture,
    find_faults,
    get_access_widths,
    inspect_kernel,
    needs_compiler,
    record_grids,
    record_specializations,
)

pytestmark = needs_compiler

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
# rows, bases, patches, width
TRAFFIC, ELECTRICITY, ETT = (13792, 4, 30, 512), (20544, 4, 15, 512), (448, 4, 15, 128)
LARGEST, UNALIGNED = (1000, 32, 64, 256), (1000, 5, 30, 21)


def create_inputs(sizes, dtype, dropout_p=0.1, autocast=False):
    """Return meta tensors, which launch like real ones at any size, and their problem."""
    row_count, basis_count, patch_count, width = sizes
    parameter_options = {"dtype": FP32 if autocast else dtype, "device": "meta"}
    tensors = [
        torch.empty(row_count, patch_count, width, dtype=dtype, device="meta"),
        torch.empty(row_count, basis_count, **parameter_options),
        torch.empty(basis_count, patch_count, patch_count, **parameter_options),
        torch.empty((), dtype=torch.int64, device="meta") if dropout_p else None,
    ]
    return tensors, build_problem(tensors, dropout_p)


def run_forward_backward(sizes, dtype, **options):
    tensors, problem = create_inputs(sizes, dtype, **options)
    kernel = create_kernel(problem, [])
    kernel.backward(kernel.forward(tensors, True)[0], tensors, None, (True, True, True, False))


def compile_kernels(architecture, *args, **options):
    with compile_for_architecture(architecture) as launches:
        run_forward_backward(*args, **options)
    return [launch.kernel for launch in launches]


# Not in test_every_launch.py: the largest tiles, with aligned values.
CASES = {
    "sm_90 largest fp16 autocast": (90, LARGEST, FP16, {"autocast": True}),
    "sm_90 largest fp32": (90, LARGEST, FP32, {}),
    "sm_89 largest fp32": (89, LARGEST, FP32, {}),
    "sm_80 largest fp32": (80, LARGEST, FP32, {}),
}


@pytest.mark.parametrize(("architecture", "sizes", "dtype", "options"), CASES.values(), ids=CASES)
def test_launches_compile_without_faults(architecture, sizes, dtype, options):
    for kernel in compile_kernels(architecture, sizes, dtype, **options):
        assert not find_faults(kernel, architecture, uses_tensor_cores=True), kernel.name


def test_unaligned_width_accesses_single_values():
    """Patches then start at any address, so a wider access could fault."""
    for kernel in compile_kernels(90, UNALIGNED, BF16):
        assert find_faults(kernel, 90, uses_tensor_cores=True) == {
            "no 16-byte copies",
            "unpipelined loads",
        }
        assert get_access_widths(kernel)["load"] == {2, 8}  # 8 for the seed
        assert get_access_widths(kernel)["store"] <= {2, 4}  # 4 for the partial sums


@pytest.mark.parametrize("sizes", [TRAFFIC, ELECTRICITY], ids=str)
def test_kernels_use_expected_access_widths(sizes):
    forward, backward = map(get_access_widths, compile_kernels(90, sizes, BF16))
    assert forward == {"copy": {16}, "store": {16}, "load": {2, 8}}
    assert backward == {"copy": {16}, "store": {2, 4, 16}, "load": {2, 8}}


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize("sizes", [TRAFFIC, ELECTRICITY], ids=str)
def test_backward_programs_fit_one_wave(sizes, dtype):
    """A second wave, mostly empty, would take nearly as long as the first."""
    tile = tile_config.select_tile(create_inputs(sizes, dtype)[1])
    report = inspect_kernel(compile_kernels(90, sizes, dtype)[1])
    assert tile.programs_per_sm * tile.warp_count * 32 * report.registers <= 65536
    assert (
        tile.programs_per_sm * (report.shared + 1024) <= 228 * 1024
    )  # the driver reserves 1 KB each
    assert (
        0.9 * H100_SM_COUNT < get_grids(sizes, dtype)[1][0] / tile.programs_per_sm <= H100_SM_COUNT
    )


def get_grids(sizes, dtype=BF16):
    with record_grids() as launches:
        run_forward_backward(sizes, dtype)
    return launches


def test_small_problem_launches_one_program_per_row():
    assert get_grids(ETT) == [(448,), (448,)]


@pytest.mark.parametrize("sizes", [TRAFFIC, ELECTRICITY], ids=str)
def test_backward_reads_its_tiles_in_one_pass(sizes):
    assert len(inspect_kernel(compile_kernels(90, sizes, BF16)[1]).loops) == 1


def test_split_count_bounds_programs_and_rows_per_split():
    tile = tile_config.select_tile(create_inputs(LARGEST, BF16)[1])
    assert 8 * tile.get_split_count(5000, group_count=8) <= H100_SM_COUNT
    assert 2**25 / tile.get_split_count(2**25, group_count=1) <= 512


def test_grids_are_one_dimensional():
    assert all(len(grid) == 1 and grid[0] < 2**31 for grid in get_grids((2**32, 32, 2, 1)))


def test_fifty_shapes_compile_16_kernels():
    choose_random = random.Random(0).choice
    with record_specializations() as specializations:
        for _ in range(50):
            row_count = choose_random([1, 7, 16, 448, 13792, 70001])
            basis_count = choose_random([1, 4, 5, 16, 32, 100])
            run_forward_backward(
                (
                    row_count,
                    basis_count,
                    choose_random([1, 10, 15, 16, 30, 64]),
                    choose_random([1, 21, 24, 128, 512]),
                ),
                BF16,
            )
    # Three sizes of matrix, each for aligned widths and for the rest. Backward has two
    # tiles of each smaller size.
    assert [len(variants) for variants in specializations.values()] == [6, 10]
