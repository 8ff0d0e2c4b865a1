"""What the contract suite does not cover of the causal convolution."""

import functools
import random

import pytest
import torch
from torch.testing import assert_close

from lagkernels import _native, causal_conv, nn, reference
from lagkernels.ops.conv import gpu
from python_tests.support.cases import HAS_GPU, create_conv_case, use_thread_count
from python_tests.support.oracle import assert_matches
from python_tests.support.random_cases import draw_conv_case
from python_tests.support.strides import copy_transposed

CPU_BACKENDS = [
    f"cpu:{name}:{route}" for name in _native.get_instruction_sets() for route in ("fft", "direct")
]


@pytest.mark.parametrize("backend", ["reference", "cpu:fft", "cpu:direct"])
def test_first_tap_weighs_the_current_step(backend):
    x, k = torch.tensor([[1.0, 10, 100, 1000]]), torch.tensor([[1.0, 2, 3]])
    expected = torch.tensor([[1.5, 12.5, 123.5, 1230.5]])
    actual = causal_conv(x, k, torch.tensor([0.5]), backend=backend)
    assert_close(actual, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_random_shapes_match_the_reference(backend):
    rng = random.Random(backend)
    for _ in range(25):
        case = draw_conv_case(rng, 10_000_000)
        tensors = case.create_arguments(torch.float64, grad=False)
        tensors["x"] = rng.choice([torch.clone, copy_transposed])(tensors["x"])
        for tensor in tensors.values():
            tensor.requires_grad_(rng.random() < 0.8)
        with use_thread_count(rng.choice([1, 2, 3])):
            assert_matches(functools.partial(case.op, backend=backend), case.oracle, tensors)


@pytest.mark.parametrize("backend", ["cpu:fft", "cpu:direct"])
def test_long_sums_of_like_terms_stay_accurate(backend):
    for case in create_conv_case(1, 5000, 5000, rows=1), create_conv_case(16, 30, 3, rows=20_000):
        tensors = {
            name: t.detach().abs().requires_grad_() for name, t in case.create_arguments().items()
        }
        grad = torch.full_like(tensors["x"], 0.1)
        assert_matches(functools.partial(case.op, backend=backend), case.oracle, tensors, grad)


@pytest.mark.usefixtures("fresh_dispatcher")
@pytest.mark.parametrize(("index", "value"), [(-1, 1e4), (0, 1e20)], ids=["last tap", "huge"])
def test_filter_that_defeats_the_fft_takes_direct_sums(index, value):
    tensors = create_conv_case(1, 4096, 4096, has_bias=False, rows=2).create_arguments()
    tensors["k"].data[:, index] = value
    with pytest.warns(RuntimeWarning, match="slower direct sums"):
        run_fft = functools.partial(causal_conv, backend="cpu:fft")
        assert_matches(run_fft, reference.causal_conv, tensors)


def test_fft_does_not_overflow_near_the_largest_float():
    x, k = torch.full((1, 1, 300), 1e37), torch.full((1, 300), 1 / 300)
    expected = reference.causal_conv(x.double(), k.double()).float()
    assert_close(causal_conv(x, k, backend="cpu:fft"), expected, atol=1e32, rtol=0)


@pytest.mark.parametrize("backend", ["cpu", "cuda"])
@pytest.mark.parametrize(
    ("x_shape", "k_shape", "message"),
    [
        ((2, 3, 4), (3, 5), r"x has shape \[2, 3, 4\]; expected \[..., 3, L\] with L at least 5"),
        ((2, 4), (3, 2), r"x has shape \[2, 4\]; expected \[..., 3, L\]"),
        ((3, 4), (3, 0), r"k has shape \[3, 0\]; expected \[C, K\]"),
    ],
)
def test_wrong_shape_is_named(backend, x_shape, k_shape, message):
    with pytest.raises(ValueError, match=message):
        causal_conv(torch.ones(x_shape), torch.ones(k_shape), backend=backend)


@pytest.mark.triton
@pytest.mark.parametrize("backend", ["triton", "cuda:direct"])
def test_gpu_backends_run_it_as_the_lag_op(backend):
    case = create_conv_case(2, 21, 17, rows=3)
    tensors = case.create_arguments(device="cuda" if HAS_GPU else "cpu")
    assert_matches(functools.partial(case.op, backend=backend), case.oracle, tensors)


@pytest.mark.parametrize("device", ["cpu", *["cuda"] * HAS_GPU])
@pytest.mark.parametrize(
    ("dtype", "tap_count", "has_bias"),
    [(torch.float32, 4100, False), (torch.float32, 4094, True), (torch.bfloat16, 70, True)],
)
def test_gpu_path_beyond_the_lag_op_length_matches_the_reference(
    monkeypatch, device, dtype, tap_count, has_bias
):
    monkeypatch.delattr(gpu, "lag_linear")
    case = create_conv_case(1, 4100, tap_count, has_bias=has_bias, rows=2)
    tensors = case.create_arguments(dtype, device)
    tensors["k"].data[:, -1] = 1e4  # takes an FFT in float32 past the bound

    def run_gpu_path(x, k, bias=None):
        return gpu.convolve_long_filter(x, k, bias, None)

    output = assert_matches(run_gpu_path, case.oracle, tensors)["output"]
    assert output.dtype == dtype
    assert output.is_contiguous()


@pytest.mark.parametrize("length", [3, 40])
def test_module_equals_a_padded_conv1d(length):
    module, conv = nn.CausalConv(4, 6), torch.nn.Conv1d(4, 4, 6, padding=5, groups=4)
    conv.load_state_dict({"weight": module.k.flip(-1)[:, None], "bias": module.bias})
    x = torch.randn(2, 4, length)
    assert_close(module(x), conv(x)[..., :length])
