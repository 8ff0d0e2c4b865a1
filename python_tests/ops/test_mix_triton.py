"""Edge cases of the Triton mixer's tiles, row splits, basis groups and dropout mask."""

import pytest
import torch
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder

import lagkernels
from lagkernels import reference
from lagkernels.ops.common import dropout
from lagkernels.ops.mix import MIX_OP
from lagkernels.ops.mix.problem import MAX_TRITON_PATCHES, build_problem
from lagkernels.ops.mix.triton import create_kernel, tile_config
from python_tests.support.oracle import assert_matches, assert_same_bits, run_forward_backward

pytestmark = [pytest.mark.triton, pytest.mark.usefixtures("_fill_new_tensors_with_nan")]

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
SEED = 0x3EDC_BA98_F654_3210  # the low word has its sign bit set
needs_interpreter = pytest.mark.skipif(DEVICE == "cuda", reason="patches the interpreter")


def create_inputs(row_count, basis_count, patch_count, width, dtype=FP32):
    shapes = {
        "values": (row_count, patch_count, width),
        "logits": (row_count, basis_count),
        "bases": (basis_count, patch_count, patch_count),
    }
    return {
        name: torch.randn(shape).to(DEVICE, dtype).requires_grad_()
        for name, shape in shapes.items()
    }


def create_triton_mixer(dropout_p=0.0, seed=SEED):
    def run_mixer(values, logits, bases):
        seed_tensor = torch.tensor(seed, device=DEVICE) if dropout_p else None
        return MIX_OP((values, logits, bases, seed_tensor), (dropout_p,), "triton")

    return run_mixer


def create_reference_mixer(dropout_p=0.0):
    seed = torch.tensor(SEED) if dropout_p else None
    return lambda **tensors: reference.basis_mix(**tensors, dropout_p=dropout_p, seed=seed)


def assert_matches_reference(tensors, dropout_p=0.0, grad=None):
    return assert_matches(
        create_triton_mixer(dropout_p), create_reference_mixer(dropout_p), tensors, grad
    )


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize(
    ("patch_count", "width"),
    [(2, 8), (16, 264), (17, 33), (32, 136), (33, 72), (MAX_TRITON_PATCHES, 65)],
)
def test_tile_boundaries_match_reference(patch_count, width, dtype):
    assert_matches_reference(create_inputs(2, 3, patch_count, width, dtype), dropout_p=0.25)


@pytest.mark.parametrize(
    ("basis_count", "patch_count"), [(8, 5), (9, 5), (5, 17), (33, 3), (5, 33)]
)
def test_several_basis_groups_match_reference(basis_count, patch_count):
    assert_matches_reference(create_inputs(2, basis_count, patch_count, 4), dropout_p=0.25)


@pytest.mark.gpu_sanitizer
def test_programs_with_several_rows_match_reference(monkeypatch):
    """Problems large enough for this would take too long in the interpreter."""
    monkeypatch.setattr(tile_config, "MAX_PROGRAM_COUNT", 4)
    monkeypatch.setattr(tile_config.Tile, "get_split_count", lambda *_: 3)
    assert_matches_reference(create_inputs(7, 9, 6, 10), dropout_p=0.25)
    assert_matches_reference(
        create_inputs(7, 4, 30, 128, torch.bfloat16), dropout_p=0.25
    )  # aligned, so read in one pass


@pytest.mark.parametrize(
    "frozen", [["values"], ["logits"], ["bases"], ["values", "logits"]], ids=str
)
def test_gradient_subsets_match_reference(frozen):
    tensors = create_inputs(2, 9, 5, 8)
    assert_matches_reference(
        {name: t.detach() if name in frozen else t for name, t in tensors.items()}, dropout_p=0.25
    )


def test_zero_width_gives_zero_gradients():
    actual = assert_matches_reference(create_inputs(3, 2, 5, 0), dropout_p=0.25)
    assert not actual["logits"].any()
    assert not actual["bases"].any()


@pytest.mark.parametrize("seed", [0, SEED, 2**62 - 1])
@pytest.mark.parametrize(("patch_count", "dropout_p"), [(15, 0.3), (30, 0.05), (64, 0.9), (7, 1.0)])
def test_dropout_mask_equals_reference(patch_count, dropout_p, seed):
    """With identity matrices for values and gradient, the results are the matrices themselves."""
    identity = torch.eye(patch_count, device=DEVICE).expand(2, -1, -1)
    tensors = create_inputs(2, 1, patch_count, patch_count) | {
        "values": identity.clone().requires_grad_()
    }
    actual, _ = run_forward_backward(create_triton_mixer(dropout_p, seed), tensors, identity)
    mask = dropout.apply_dropout(torch.ones(identity.shape), dropout_p, torch.tensor(seed), 2) != 0
    assert torch.equal(actual["output"].cpu() != 0, mask)
    assert torch.equal(actual["values"].cpu() != 0, mask.mT)


def test_float16_products_do_not_overflow():
    """The gradient of the matrix is near 1e6, and those of the arguments fit."""
    tensors = create_inputs(2, 2, 6, 64, FP16)
    tensors["values"].data.mul_(4).add_(100)
    assert_matches_reference(tensors, grad=100 + 4 * torch.randn(2, 6, 64))


def test_float16_dropout_gain_does_not_overflow():
    """Only this seed's few kept weights, which are near 1e5 after the gain, reach the output."""
    dropout_p, tensors = 1 - 2.0**-17, create_inputs(40, 1, 64, 8, FP16)
    mask = dropout.apply_dropout(torch.ones(40, 64, 64), dropout_p, torch.tensor(SEED), 2)
    assert mask.any()
    tensors["bases"].data[0] = 20.0 * (mask.sum(0) > 0)
    tensors["values"].data.mul_(0.01)
    assert_matches_reference({name: t.detach() for name, t in tensors.items()}, dropout_p)


def test_float16_weights_do_not_underflow():
    tensors = create_inputs(2, 1, 2, 8, FP16)
    tensors["bases"].data[0] = torch.tensor([0.0, -17.0])  # a weight of 4e-8
    tensors["values"].data.mul_(torch.tensor([[0.0], [1e4]], device=DEVICE))
    assert_matches_reference({name: t.detach() for name, t in tensors.items()})


@pytest.mark.parametrize("width", [16, 19])
def test_padding_does_not_read_the_next_row(width):
    tensors = create_inputs(3, 2, 5, width, BF16)
    expected, grad = run_forward_backward(create_triton_mixer(), tensors)
    tensors["values"].data[1] = grad[1] = torch.nan
    actual, _ = run_forward_backward(create_triton_mixer(), tensors, grad)
    for name in "output", "values", "logits":
        assert actual[name][1].isnan().all()
        assert torch.equal(actual[name][::2], expected[name][::2])


def test_tf32_follows_the_setting_on_each_call():
    tensors, matmul = create_inputs(2, 3, 16, 16), torch.backends.cuda.matmul
    (float32_results, grad) = run_forward_backward(create_triton_mixer(), tensors)
    original_precision = matmul.fp32_precision
    matmul.fp32_precision = "tf32"
    try:
        tf32_results, _ = run_forward_backward(create_triton_mixer(), tensors, grad)
    finally:
        matmul.fp32_precision = original_precision
    for name, value in tf32_results.items():
        assert 1e-5 < (value - float32_results[name]).norm() / float32_results[name].norm() < 5e-3
    assert_same_bits(run_forward_backward(create_triton_mixer(), tensors, grad)[0], float32_results)


@needs_interpreter
def test_offsets_beyond_32_bits_address_the_last_row(monkeypatch):
    """Only the last row's programs run, so only its pages are touched and take memory."""
    row_count, small = 2**26 + 1, create_inputs(1, 2, 4, 8, BF16)
    expected, grad = run_forward_backward(create_triton_mixer(), small)
    torch.use_deterministic_algorithms(False)  # its NaN fill would touch every page

    def copy_to_last_row(row):
        large = row.new_empty((row_count, *row.shape[1:]))
        large[-1:] = row.detach()
        return large

    def launch_single_program(kernel, grid):
        assert grid == (row_count,)
        return lambda *args, **options: kernel.run(*args, grid=(1,), warmup=False, **options)

    def select_last_program(builder, *_):
        builder.grid_dim, builder.grid_idx = (row_count, 1, 1), (row_count - 1, 0, 0)

    monkeypatch.setattr(InterpretedFunction, "__getitem__", launch_single_program)
    monkeypatch.setattr(InterpreterBuilder, "set_grid_idx", select_last_program)
    monkeypatch.setattr(tile_config.Tile, "get_split_count", lambda *_: row_count)
    tensors = (
        copy_to_last_row(small["values"]),
        copy_to_last_row(small["logits"]),
        small["bases"],
        None,
    )
    kernel = create_kernel(build_problem(tensors, 0.0), [])
    assert torch.equal(kernel.forward(tensors, False)[0][-1:], expected["output"])
    grads = kernel.backward(copy_to_last_row(grad), tensors, None, (True, True, False, False))
    assert torch.equal(grads[0][-1:], expected["values"])
    assert torch.equal(grads[1][-1:], expected["logits"])


def test_too_many_patches_raise():
    with pytest.raises(RuntimeError, match=f"N is {MAX_TRITON_PATCHES + 1}, and its kernel takes"):
        lagkernels.basis_mix(**create_inputs(1, 1, MAX_TRITON_PATCHES + 1, 1), backend="triton")


def test_unknown_variant_raises():
    with pytest.raises(ValueError, match="no variant 'fft'"):
        lagkernels.basis_mix(**create_inputs(1, 1, 1, 1), backend="triton:fft")
