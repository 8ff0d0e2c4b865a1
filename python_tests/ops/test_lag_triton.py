"""Edge cases of the Triton lag kernels' tiles, weight tables and partial sums."""

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder

import lagkernels
from lagkernels import reference
from lagkernels.ops.common.triton_utils import is_sm90
from lagkernels.ops.lag.problem import build_problem
from lagkernels.ops.lag.triton import create_kernel, partial_gradients, tile_config
from python_tests.support.oracle import assert_close

pytestmark = [pytest.mark.triton, pytest.mark.usefixtures("_fill_new_tensors_with_nan")]

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
INPUT_NAMES = ("x", "k", "alpha", "beta", "bias")
HALF_DTYPES = [torch.float16, torch.bfloat16]


def create_inputs(row_count, lookback, horizon, maps=(1, 1), channels=(), dtype=torch.float32):
    """Return seeded x, k, alpha, beta, bias and the output gradient, by name."""
    generator = torch.Generator().manual_seed(0)
    shapes = {
        "x": (row_count, *channels, maps[1], lookback),
        "k": (*channels, *maps, lookback + horizon - 1),
        "alpha": (*channels, *maps, horizon),
        "beta": (*channels, *maps, lookback),
        "bias": (*channels, maps[0], horizon),
        "grad": (row_count, *channels, maps[0], horizon),
    }
    tensors = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    tensors["k"] /= (lookback * maps[1]) ** 0.5
    return {name: tensor.to(DEVICE, dtype) for name, tensor in tensors.items()}


def compute_results(function, tensors, needs, **options):
    leaves = {
        n: tensors[n].detach().requires_grad_(n in needs) for n in INPUT_NAMES if n in tensors
    }
    differentiated = {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}
    y = function(**leaves, **options)
    grads = (
        torch.autograd.grad(y, list(differentiated.values()), tensors["grad"])
        if differentiated
        else ()
    )
    return {"y": y, **dict(zip(differentiated, grads, strict=True))}


def run_triton(tensors, activation=None, needs=INPUT_NAMES, backend="triton"):
    dtype = tensors["x"].dtype
    with torch.autocast(DEVICE, dtype, enabled=tensors["k"].dtype != dtype):
        return compute_results(
            lagkernels.lag_maps, tensors, needs, activation=activation, backend=backend
        )


def assert_matches_reference(
    tensors, activation=None, needs=INPUT_NAMES, backends=("triton", "triton:dense")
):
    float64_tensors = {name: tensor.double() for name, tensor in tensors.items()}
    expected = compute_results(reference.lag_maps, float64_tensors, needs, activation=activation)
    for backend in backends:
        for name, actual in run_triton(tensors, activation, needs, backend).items():
            assert actual.dtype == tensors.get(name, tensors["x"]).dtype
            assert_close(actual, expected[name], tensors["x"].dtype, f"{name} by {backend}")


@pytest.mark.parametrize(
    ("dtype", "tile"),
    [
        (torch.float16, tile_config.LONG_MATMUL_TILE),
        (torch.bfloat16, tile_config.MATMUL_TILES[2][0]),
        (torch.float32, tile_config.MATMUL_TILES[4][0]),
    ],
    ids=str,
)
def test_large_tiles_match_reference(monkeypatch, dtype, tile):
    """Problems large enough to select these tiles would take too long in the interpreter."""
    if tile is tile_config.LONG_MATMUL_TILE and DEVICE == "cuda" and not is_sm90():
        pytest.skip("this tile needs the shared memory of sm_90")

    def select_largest_tile(options, *_):
        return options[0] if options in tile_config.GRADIENT_TILES.values() else tile

    monkeypatch.setattr(tile_config, "select_tile", select_largest_tile)
    assert_matches_reference(
        create_inputs(tile.width + 3, 131, 136, dtype=dtype), "gelu", backends=["triton"]
    )


@pytest.mark.parametrize(("lookback", "horizon"), [(200, 70), (64, 129), (1, 65), (65, 1)])
def test_diagonals_across_tiles_match_reference(lookback, horizon):
    assert_matches_reference(create_inputs(3, lookback, horizon))


def test_map_pairs_use_separate_tables():
    assert_matches_reference(
        create_inputs(3, 35, 16, maps=(3, 2), channels=(2,), dtype=torch.bfloat16), "gelu"
    )


def test_split_row_sums_match_reference():
    assert tile_config.split_rows(600, programs_per_split=4, block_rows=32, itemsize=4)[0] == 3
    assert_matches_reference(create_inputs(600, 65, 70), needs=INPUT_NAMES[1:])


def test_long_sum_of_equal_terms_stays_accurate(monkeypatch):
    monkeypatch.setattr(tile_config, "H100_SM_COUNT", 0)  # as if other maps occupied every SM
    row_count, term = 2**16, 0.1
    x, k, bias = (torch.ones(shape, device=DEVICE) for shape in ((row_count, 1), 1, 1))
    tensors = x, k, None, None, bias
    kernel = create_kernel(build_problem(tensors, False, None), [])
    _, dk, _, _, dbias = kernel.backward(x * term, tensors, None, [False, True, False, False, True])
    for name, total in {"k": dk, "bias": dbias}.items():
        assert_close(total, torch.tensor([row_count * term]), label=name)


def test_several_pair_groups_match_reference(monkeypatch):
    monkeypatch.setattr(partial_gradients, "_MAX_GROUP_BYTES", 5 * 2048)  # 12 pairs as 5, 5 and 2
    assert_matches_reference(create_inputs(2, 70, 9, maps=(2, 3), channels=(2,)))


def test_partial_sums_use_bounded_memory(monkeypatch):
    sizes = []
    monkeypatch.setattr(
        partial_gradients.compute_partial_gradients_kernel,
        "launch_grid",
        lambda *_, partial_sums, **__: sizes.append(partial_sums.nbytes),
    )
    x = torch.empty(8, 862, 12, 720, device="meta")
    k = torch.empty(862, 12, 12, 1439, device="meta")
    launcher = partial_gradients.PartialGradients(
        build_problem((x, k, None, None, None), True, None)
    )
    for pairs in launcher.pair_groups:
        launcher.compute_partial_sums(pairs, x, x, k, None, None, [True, False, False])
    assert max(sizes) <= 2**28 < sum(sizes)


@pytest.mark.parametrize("name", INPUT_NAMES)
def test_single_gradient_matches_reference(name):
    assert_matches_reference(create_inputs(5, 19, 32, maps=(2, 1)), needs=[name])


@pytest.mark.parametrize("omitted", [["alpha"], ["beta"], ["alpha", "beta", "bias"]], ids=str)
def test_float16_without_scales_matches_reference(omitted):
    tensors = create_inputs(5, 19, 23, maps=(1, 2), dtype=torch.float16)
    assert_matches_reference(
        {name: tensor for name, tensor in tensors.items() if name not in omitted}
    )


@pytest.mark.parametrize(
    "factors",
    [
        {"k": 1e3, "alpha": 1e2, "beta": 1e2, "x": 1e-4, "grad": 1e-4},  # weights overflow
        {"k": 1e-3, "alpha": 1e-3, "beta": 1e-2, "x": 1e4, "grad": 1e4},  # weights underflow
        {"k": 1e-3, "beta": 1e3, "x": 1e3, "grad": 1e-3},  # beta * x overflows
    ],
    ids=["large", "small", "scaled input"],
)
def test_float16_handles_out_of_range_intermediates(factors):
    tensors = create_inputs(4, 20, 12, maps=(1, 2))
    tensors["bias"].zero_()
    tensors = {name: (t * factors.get(name, 1)).half() for name, t in tensors.items()}
    assert_matches_reference(tensors, needs=["x"])


def test_float16_handles_tiny_float32_weights():
    tensors = create_inputs(4, 20, 12)
    half_tensors = {name: (tensors[name] * 1e4).half() for name in ("x", "grad")}
    assert_matches_reference({**half_tensors, "k": tensors["k"] * 1e-8})


def test_float16_handles_all_zero_parameters():
    tensors = create_inputs(4, 20, 12, maps=(2, 2), dtype=torch.float16)
    tensors["k"][0] = tensors["alpha"][0, 0] = tensors["beta"][1, 1] = 0
    assert_matches_reference(tensors)


def test_float16_gradient_times_derivative_does_not_overflow():
    tensors = create_inputs(1, 8, 8, dtype=torch.float16)
    tensors["grad"].fill_(65000)
    tensors["bias"].fill_(1.41)  # where GELU is steepest
    tensors["k"] *= 0.01
    assert_matches_reference(tensors, "gelu", needs=["x"])


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("autocast", [False, True])
def test_weight_rounding_preserves_relu_derivatives(dtype, autocast):
    tensors = create_inputs(96, 32, 128, dtype=torch.float32 if autocast else dtype)
    assert_matches_reference(
        tensors | {name: tensors[name].to(dtype) for name in ("x", "grad")}, "relu"
    )


@pytest.mark.parametrize("nonfinite_value", [torch.inf, torch.nan])
@pytest.mark.parametrize("horizon", [16, 19])
def test_inactive_relu_zeroes_nonfinite_gradients(nonfinite_value, horizon):
    tensors = create_inputs(3, 16, horizon)
    z = reference.lag_maps(*(tensors[name] for name in INPUT_NAMES))
    tensors["grad"][z < -0.01] = nonfinite_value
    assert_matches_reference(tensors, "relu")


@pytest.mark.parametrize("length", [16, 19])
def test_padding_does_not_read_the_next_row(length):
    tensors = create_inputs(3, length, length, dtype=torch.bfloat16)
    expected = run_triton(tensors, needs=["x"])
    tensors["x"][1] = tensors["grad"][1] = torch.nan
    for name, actual in run_triton(tensors, needs=["x"]).items():
        assert actual[1].isnan().all()
        assert torch.equal(actual[::2], expected[name][::2])


def test_offsets_beyond_32_bits_match_reference():
    """Three rows 2^30 elements apart. Only their pages are touched, so this needs no memory."""
    tensors = create_inputs(3, 16, 16, dtype=torch.bfloat16)
    torch.use_deterministic_algorithms(False)  # its NaN fill would touch every page
    storage = torch.empty(2**31 + 32, dtype=torch.bfloat16, device=DEVICE)
    for offset, name in ((0, "x"), (16, "grad")):
        tensors[name] = storage.as_strided((3, 1, 16), (2**30, 0, 1), offset).copy_(tensors[name])
    assert_matches_reference(tensors)


@pytest.mark.parametrize("api", ["old", "new"])
def test_tf32_follows_the_setting_on_each_call(api):
    tensors, matmul = create_inputs(16, 64, 16), torch.backends.cuda.matmul
    float32_results, original_precision = run_triton(tensors), matmul.fp32_precision
    name, enabled_value, disabled_value = (
        ("allow_tf32", True, False) if api == "old" else ("fp32_precision", "tf32", "ieee")
    )
    setattr(matmul, name, enabled_value)
    try:
        tf32_results = run_triton(tensors, needs=["x", "k"])
    finally:
        setattr(matmul, name, disabled_value)
        matmul.fp32_precision = original_precision
    for name, value in tf32_results.items():
        assert 1e-5 < (value - float32_results[name]).norm() / float32_results[name].norm() < 2e-3
    assert_matches_reference(tensors)


@pytest.mark.skipif(DEVICE == "cuda", reason="only the interpreter exposes addresses")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_tiles_start_on_16_byte_boundaries(monkeypatch, dtype):
    """The compiler assumes this alignment, and a GPU would fault without it."""
    original_load, start_addresses = InterpreterBuilder.create_masked_load, []

    def record_load(builder, pointers, *rest):
        if pointers.data.ndim == 2:
            along_rows = pointers.data[0, 1] - pointers.data[0, 0] == dtype.itemsize
            start_addresses.append(pointers.data[:, 0] if along_rows else pointers.data[0])
        return original_load(builder, pointers, *rest)

    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", record_load)
    run_triton(create_inputs(3, 48, 67, maps=(1, 2), dtype=dtype), needs=[])
    assert len(start_addresses) == 16
    assert not any((addresses % 16).any() for addresses in start_addresses)


@triton.jit
def _copy_kernel(source, target, COUNT: tl.constexpr):
    tl.store(target + tl.arange(0, COUNT), tl.load(source + tl.arange(0, COUNT)))


@pytest.mark.skipif(DEVICE == "cuda", reason="a test of the interpreter")
@pytest.mark.parametrize("sizes", [(7, 8), (8, 7)], ids=["load", "store"])
def test_interpreter_rejects_out_of_bounds_access(sizes):
    with pytest.raises(triton.TritonError, match="out of bounds"):
        _copy_kernel[(1,)](*(torch.zeros(9)[:size] for size in sizes), 8)


def test_too_many_lags_raise():
    x, k = (torch.ones(1, device=DEVICE).expand(size) for size in (2**27, 2**27 + 1))
    with pytest.raises(RuntimeError, match=r"k has 134217729 lags, .* at most 2\^27"):
        lagkernels.lag_linear(x, k, backend="triton")


def test_unknown_variant_raises():
    tensors = create_inputs(1, 4, 4)
    with pytest.raises(ValueError, match="no variant 'fft'"):
        lagkernels.lag_maps(tensors["x"], tensors["k"], backend="triton:fft")
