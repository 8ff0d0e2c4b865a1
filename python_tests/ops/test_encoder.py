"""The fused encoder layer, which only TStruct uses."""

import random

import pytest
import torch

from lagkernels.ops.encoder import apply_encoder_layer
from lagkernels.ops.encoder.problem import DENSE_LAYER_NAMES, PARAMETER_NAMES
from python_tests.support.cases import KERNEL_TARGETS, use_thread_count
from python_tests.support.oracle import assert_matches, assert_same_bits, run_forward_backward

parametrize_kernels = pytest.mark.parametrize("target", KERNEL_TARGETS[1:-1])
DROPOUT_NAMES = "embedding_dropout_p", "mixer_dropout_p", "mlp_dropout_p"


def create_arguments(shape, width, hidden_size=20, router_size=5, basis_count=3, dtype=None):
    """Return x of `shape` and all parameters by name, as leaves."""
    channel_count, patch_count, input_size = shape[-3:]
    tensors = {
        "x": torch.randn(shape),
        "prior": torch.randn(channel_count, basis_count),
        "bases": torch.randn(basis_count, patch_count, patch_count),
    }
    output_sizes = width, router_size, basis_count, width, hidden_size, width
    input_sizes = input_size, width, router_size, width, width, hidden_size
    for layer, *weight_shape in zip(DENSE_LAYER_NAMES, output_sizes, input_sizes, strict=True):
        tensors[f"{layer}_weight"] = torch.randn(weight_shape) / weight_shape[1] ** 0.5
        tensors[f"{layer}_bias"] = torch.randn(weight_shape[0])
    return {name: t.to(dtype).requires_grad_() for name, t in tensors.items()}


def bind_seeded_op(backend, has_mixer_residual=True, **options):
    def run_op(x, **parameters):
        with torch.random.fork_rng():
            torch.manual_seed(5)
            return apply_encoder_layer(
                x,
                [parameters.get(name) for name in PARAMETER_NAMES],
                has_mixer_residual=has_mixer_residual,
                backend=backend,
                **options,
            )

    return run_op


@parametrize_kernels
def test_kernel_matches_the_reference_on_random_calls(target):
    rng = random.Random(0)
    for _ in range(40):
        batch_size, channel_count, patch_count, input_size, width, *layer_sizes = (
            round(limit ** rng.random()) for limit in (12, 5, 110, 70, 280, 280, 40, 18)
        )
        options = {name: rng.choice([0.0, 0.3]) for name in DROPOUT_NAMES}
        omitted_names = {f"{name}_bias" for name in DENSE_LAYER_NAMES if rng.random() < 0.3}
        if rng.random() < 0.5:
            omitted_names |= {"embedding_weight", "embedding_bias"}
            input_size, options["embedding_dropout_p"] = width, 0.0
        shape = batch_size - 1, channel_count, patch_count, input_size
        tensors = {
            name: t.requires_grad_(rng.random() < 0.8)
            for name, t in create_arguments(shape, width, *layer_sizes, torch.float64).items()
            if name not in omitted_names
        }
        options["has_mixer_residual"] = rng.random() < 0.5
        run_kernel = bind_seeded_op(target.backend, **options)
        with use_thread_count(rng.choice([1, 2, 3])):
            results = assert_matches(run_kernel, bind_seeded_op("reference", **options), tensors)
            with torch.no_grad():  # which keeps the activations in scratch memory
                assert torch.equal(run_kernel(**tensors), results["output"])


@parametrize_kernels
@pytest.mark.parametrize(
    ("shape", "width", "router_scale"),
    [((90, 7, 15, 48), 64, 1), ((5, 3, 7, 9), 33, 1e-4), ((5, 3, 7, 9), 17, 3)],
)
def test_float32_kernel_is_accurate_and_deterministic(target, shape, width, router_scale):
    tensors = create_arguments(shape, width, hidden_size=48, router_size=16)
    for name in "router_input_weight", "router_input_bias":
        tensors[name].data *= router_scale
    tensors["widen_weight"] = tensors["widen_weight"].detach().T.contiguous().T.requires_grad_()
    options, grad = dict.fromkeys(DROPOUT_NAMES, 0.2), torch.randn(width).expand(*shape[:-1], -1)
    run_kernel = bind_seeded_op(target.backend, **options)
    with use_thread_count(2):
        results = assert_matches(run_kernel, bind_seeded_op("reference", **options), tensors, grad)
        assert_same_bits(results, run_forward_backward(run_kernel, tensors, grad)[0])


@parametrize_kernels
def test_nan_changes_only_its_own_series(target):
    tensors, run_kernel = create_arguments((6, 2, 5, 7), 11), bind_seeded_op(target.backend)
    expected, grad = run_forward_backward(run_kernel, tensors)
    tensors["x"].data[2, 1, 3, 4] = torch.nan
    actual, _ = run_forward_backward(run_kernel, tensors, grad)
    for name in "output", "x":
        expected[name].data[2, 1] = torch.nan
        torch.testing.assert_close(actual[name], expected[name], rtol=0, atol=0, equal_nan=True)


def test_double_backward_matches_finite_differences():
    tensors = create_arguments((1, 2, 3, 2), 3, 4, 2, 2, torch.float64)
    run_op, x = bind_seeded_op(None, mlp_dropout_p=0.3), tensors.pop("x")
    assert torch.autograd.gradgradcheck(lambda x: run_op(x, **tensors), [x], fast_mode=True)


def test_error_names_the_invalid_shape():
    tensors = create_arguments((1, 2, 3, 4), 6) | {"narrow_weight": torch.zeros(6, 21)}
    with pytest.raises(ValueError, match=r"narrow_weight has shape \[6, 21\]; expected \[6, 20\]"):
        bind_seeded_op(None)(**tensors)
