"""Checks the compiler's output for the Triton lag op's launches, on three architectures."""

import random

import pytest
import torch
import triton
import triton.language as tl

from lagkernels.ops.common.triton_utils import H100_SM_COUNT
from lagkernels.ops.lag.problem import build_problem
from lagkernels.ops.lag.triton import create_kernel, tile_config
from python_tests.support.triton_addresses import find_misaligned_accesses
from python_tests.support.triton_compiler import (
    TENSOR_CORE_KERNELS,
    compile_for_architecture,
    find_faults,
    find_overwritten_operands,
    get_access_widths,
    inspect_kernel,
    needs_compiler,
    record_grids,
    record_specializations,
)

pytestmark = needs_compiler

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
# rows, maps, lookback, horizon
LONG, WIDE, SMALL = (8768, 12, 720, 720), (55168, 1, 96, 720), (224, 4, 96, 96)


def run_forward_backward(
    sizes, dtype, activation="gelu", scaled=True, autocast=False, needs=(True,) * 5
):
    """Run forward and backward on meta tensors, which launch like real ones at any size."""
    row_count, map_count, lookback, horizon = sizes

    def create_parameter(*shape):
        return torch.empty(map_count, *shape, dtype=FP32 if autocast else dtype, device="meta")

    tensors = [
        torch.empty(row_count, map_count, lookback, dtype=dtype, device="meta"),
        create_parameter(map_count, lookback + horizon - 1),
        create_parameter(map_count, horizon) if scaled else None,
        create_parameter(map_count, lookback) if scaled else None,
        create_parameter(horizon),
    ]
    kernel = create_kernel(build_problem(tensors, True, activation), [])
    y, derivative = kernel.forward(tensors, True)
    needs = [is_needed and t is not None for is_needed, t in zip(needs, tensors, strict=True)]
    if any(needs):
        kernel.backward(y, tensors, derivative, needs)


def compile_launches(architecture, *args, **options):
    with compile_for_architecture(architecture) as launches:
        run_forward_backward(*args, **options)
    return launches


FORWARD_ONLY, NO_DX = {"needs": (False,) * 5}, {"needs": (False, True, True, True, True)}
# Not in test_every_launch.py: the largest tiles, with each kind of scaling and activation.
CASES = {
    "sm_90 long bf16": (90, LONG, BF16, {}),
    "sm_90 long bf16 unscaled": (
        90,
        LONG,
        BF16,
        {"scaled": False, "activation": None, **FORWARD_ONLY},
    ),
    "sm_90 long fp16 autocast": (90, LONG, FP16, {"autocast": True, **FORWARD_ONLY}),
    "sm_90 long bf16 relu": (90, LONG, BF16, {"activation": "relu", **FORWARD_ONLY}),
    "sm_90 long fp32": (90, LONG, FP32, FORWARD_ONLY),
    "sm_89 long fp16": (89, LONG, FP16, FORWARD_ONLY),
    "sm_89 long fp32": (89, LONG, FP32, FORWARD_ONLY),
    "sm_80 long bf16": (80, LONG, BF16, FORWARD_ONLY),
}


@pytest.mark.parametrize(("architecture", "sizes", "dtype", "options"), CASES.values(), ids=CASES)
def test_launches_compile_without_faults(architecture, sizes, dtype, options):
    for kernel, *_ in compile_launches(architecture, sizes, dtype, **options):
        assert not find_faults(kernel, architecture, kernel.name in TENSOR_CORE_KERNELS), (
            kernel.name
        )


def test_kernels_use_expected_access_widths():
    widths = {
        kernel.name: get_access_widths(kernel) for kernel, *_ in compile_launches(90, LONG, BF16)
    }
    # The parameters may have any alignment, so a load of more than one value could fault.
    assert (
        widths["pack_weights_kernel"]["load"]
        == widths["compute_partial_gradients_kernel"]["load"]
        == {2}
    )
    assert widths["compute_partial_gradients_kernel"]["copy"] == {16}
    assert widths["align_rows_kernel"]["load"] == {16}
    assert widths["multiply_toeplitz_kernel"]["store"] == {
        2,
        16,
    }  # for odd lengths, and for the rest


@pytest.mark.parametrize(("scaled", "max_instructions"), [(False, 125), (True, 300)])
def test_inner_loop_is_short_and_waits_once(scaled, max_instructions):
    options = {"activation": "gelu" if scaled else None, "scaled": scaled}
    for kernel, *_ in compile_launches(
        90, LONG, BF16, **options, **({} if scaled else FORWARD_ONLY)
    ):
        for loop in inspect_kernel(kernel).loops:
            assert len(loop) <= max_instructions
            assert sum(line.startswith("HGMMA") for line in loop) == 4
            assert sum(line.startswith("WARPGROUP.DEPBAR") for line in loop) == 1


@triton.jit
def _gemm_kernel(w, x, y, length, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr):
    """A minimal dense GEMM: aligned, with no masks."""
    o, row, i = tl.arange(0, HEIGHT)[:, None], tl.arange(0, WIDTH)[None, :], tl.arange(0, DEPTH)
    accumulator = tl.zeros((HEIGHT, WIDTH), tl.float32)
    tl.assume(length > 0)
    for start in range(0, length, DEPTH):
        left = tl.load(w + start + (o * length + i[None, :]))
        accumulator = tl.dot(left, tl.load(x + start + (row * length + i[:, None])), accumulator)
    tl.store(y + (row * HEIGHT + o), accumulator)


@pytest.mark.parametrize(
    ("sizes", "tile"),
    [(LONG, tile_config.LONG_MATMUL_TILE), (WIDE, tile_config.MATMUL_TILES[2][0])],
    ids=str,
)
def test_unscaled_inner_loop_is_within_25_percent_of_gemm(sizes, tile):
    _, matmul = compile_launches(90, sizes, BF16, scaled=False, activation=None, **FORWARD_ONLY)
    tensor = torch.empty(0, dtype=BF16)
    options = {name: matmul.kwargs[name] for name in ("num_warps", "num_stages")}
    with compile_for_architecture(90) as launches:
        _gemm_kernel[(1,)](tensor, tensor, tensor, 720, *tile[:3], **options)
    (toeplitz,) = inspect_kernel(matmul.kernel).loops
    (dense,) = inspect_kernel(launches[0].kernel).loops
    assert sum("HGMMA" in line for line in toeplitz) == sum("HGMMA" in line for line in dense)
    assert len(toeplitz) <= 1.25 * len(dense)


def get_grids(sizes, **options):
    with record_grids() as launches:
        run_forward_backward(sizes, BF16, **options)
    return launches


def test_launch_count_depends_on_needed_gradients():
    assert len(get_grids(SMALL, **FORWARD_ONLY)) == 2
    assert len(get_grids(SMALL)) == 2 + 5
    assert len(get_grids(SMALL, activation=None, needs=(True, False, False, False, False))) == 2 + 2
    assert len(get_grids(SMALL, needs=(False, False, False, False, True))) == 2 + 2


@pytest.mark.parametrize("sizes", [(512, 12, 720, 720), (8192, 1, 96, 96), WIDE], ids=str)
def test_small_problems_occupy_every_sm(sizes):
    _, matmul, _, partial_gradients, _ = get_grids(sizes, **NO_DX)
    assert min(matmul[0], partial_gradients[0]) >= 0.9 * H100_SM_COUNT


def test_grids_are_one_dimensional():
    assert all(len(grid) == 1 and grid[0] < 2**31 for grid in get_grids((2**25, 1, 96, 96)))


def test_fifty_shapes_compile_14_kernels():
    choose_random = random.Random(0).choice
    lengths = [1, 2, 16, 24, 96, 97, 100, 192, 336, 350, 700, 720, 4096]
    with record_specializations() as specializations:
        for _ in range(50):
            row_count = choose_random([1, 7, 16, 33, 224, 1000, 8768, 70001])
            run_forward_backward(
                (
                    row_count,
                    choose_random([1, 4, 12]),
                    choose_random(lengths),
                    choose_random(lengths),
                ),
                BF16,
            )
    # A matmul per tile and direction; row alignment for x and the gradient, packed or strided.
    counts = {name.rpartition(".")[2]: len(variants) for name, variants in specializations.items()}
    assert counts == {
        "pack_weights_kernel": 1,
        "multiply_toeplitz_kernel": 6,
        "align_rows_kernel": 3,
        "compute_partial_gradients_kernel": 2,
        "reduce_gradients_kernel": 2,
    }


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_new_batch_size_does_not_recompile(dtype):
    with record_specializations() as specializations:
        for row_count in 1, 16, 33, 1000, 70001:
            run_forward_backward((row_count, 12, 720, 720), dtype)
    counts = {name.rpartition(".")[2]: len(variants) for name, variants in specializations.items()}
    assert counts.pop("multiply_toeplitz_kernel") == 2  # one for each direction
    assert set(counts.values()) == {1}


@triton.jit
def _gather_kernel(k, y, length, INDEX: tl.constexpr):
    """Loads a Toeplitz tile, whose rows start one element apart."""
    l, h = tl.arange(0, 64), tl.arange(0, 64)
    if INDEX == "subtracted first":
        w = tl.load(k + (length - l)[:, None] + h[None, :])
    elif INDEX == "false alignment hint":
        w = tl.load(k + tl.multiple_of(length - l, 16)[:, None] + h[None, :])
    else:
        w = tl.load(k + (length + h[None, :] - l[:, None]))
    tl.store(y + l[:, None] * 64 + h[None, :], w)


@pytest.mark.parametrize(
    ("index", "expected_count"),
    [
        ("broadcast first", 0),
        ("subtracted first", int(triton.__version__.startswith("3.6"))),
        ("false alignment hint", 1),
    ],
)
def test_alignment_check_detects_misaligned_loads(index, expected_count):
    k, y = (torch.empty(size, dtype=BF16, device="meta") for size in (128, 4096))
    with compile_for_architecture(90) as launches:
        _gather_kernel[(1,)](k, y, 64, index)
    assert len(find_misaligned_accesses(launches[0])) == expected_count


def test_bounds_check_detects_out_of_bounds_load():
    k, y = (torch.empty(size, dtype=BF16, device="meta") for size in (127, 4096))
    with compile_for_architecture(90) as launches:
        _gather_kernel[(1,)](k, y, 64, "broadcast first")
    with pytest.raises(Exception, match="out of bounds"):
        find_misaligned_accesses(launches[0])


@triton.jit
def _naive_toeplitz_kernel(k, x, y, length, PRECISION: tl.constexpr, SIZE: tl.constexpr):
    """A Toeplitz matmul that gathers its tile from k."""
    i = tl.arange(0, SIZE)
    tile_offsets = i[:, None] * SIZE + i[None, :]
    accumulator = tl.zeros((SIZE, SIZE), tl.float32)
    for start in range(0, length, SIZE):
        w = tl.load(k + (length - start + i[:, None] - i[None, :]))
        accumulator = tl.dot(
            w, tl.load(x + start * SIZE + tile_offsets), accumulator, input_precision=PRECISION
        )
    tl.store(y + tile_offsets, accumulator)


@pytest.mark.parametrize(
    ("fault", "dtype", "options"),
    [
        ("unpipelined loads", BF16, {}),
        ("no 16-byte copies", BF16, {"num_stages": 1}),
        ("spills", BF16, {"maxnreg": 64, "SIZE": 64, "num_warps": 2}),
        ("no tensor cores", FP32, {"PRECISION": "ieee", "SIZE": 16}),
        ("too much shared memory", FP32, {"num_stages": 16}),
    ],
)
def test_find_faults_detects_each_fault(fault, dtype, options):
    tensor = torch.empty(0, dtype=dtype)
    with compile_for_architecture(89) as launches:
        _naive_toeplitz_kernel[(1,)](
            tensor, tensor, tensor, 64, **{"PRECISION": "tf32", "SIZE": 32, **options}
        )
    assert fault in find_faults(launches[0].kernel, 89, uses_tensor_cores=True)


@pytest.mark.parametrize(("running_groups", "is_faulty"), [(0, False), (1, True)])
def test_operand_check_detects_overwritten_register(running_groups, is_faulty):
    loop = [
        "FMUL R90, R4, R5",
        "HGMMA.64x128x16.F32.BF16 R24, R88, gdesc[UR16], R24, gsb0",
        f"WARPGROUP.DEPBAR.LE gsb0, {running_groups:#x}",
    ]
    assert find_overwritten_operands(loop) == (loop[:1] if is_faulty else [])


def test_record_specializations_counts_each_variant():
    tensor = torch.empty(0)
    with record_specializations() as specializations:
        for length in (1, 16, 17, 32):
            _naive_toeplitz_kernel[(1,)](tensor, tensor, tensor, length, "tf32", 32)
    assert [len(variants) for variants in specializations.values()] == [3]
