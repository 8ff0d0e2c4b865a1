"""LagLayer, LagMaps and RevIN."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from lagkernels import reference
from lagkernels.nn import LagLayer, LagMaps, RevIN


def randomize_parameters(module):
    """Scales other than 1 expose a missing or swapped scale."""
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter)
    return module


@pytest.mark.parametrize("batch", [(), (0,), (3,), (2, 3)])
@pytest.mark.parametrize("bias", [True, False])
def test_lag_layer_matches_linear_interface(batch, bias):
    arguments = 7, 5, bias, "cpu", torch.float64
    layer, dense = randomize_parameters(LagLayer(*arguments)), torch.nn.Linear(*arguments)
    assert layer.extra_repr() == dense.extra_repr()
    assert (layer.weight.shape, layer.weight.dtype) == (dense.weight.shape, dense.weight.dtype)
    x = torch.randn(*batch, 7, dtype=torch.float64)
    assert_close(layer(x), F.linear(x, layer.weight, layer.bias))


def test_lag_layer_supports_transformer_fast_path():
    block = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    block.linear1 = LagLayer(8, 16)
    x = torch.randn(2, 5, 8)
    with torch.no_grad():
        assert_close(block.eval()(x), block.train()(x))


@pytest.mark.parametrize(
    ("option", "parameter_name"), [("horizon_scale", "alpha"), ("history_scale", "beta")]
)
def test_lag_layer_omits_disabled_scale(option, parameter_name):
    layer = randomize_parameters(LagLayer(7, 5, **{option: False}))
    assert set(layer.state_dict()) == {"k", "alpha", "beta", "bias"} - {parameter_name}
    assert f"{option}=False" in repr(layer)
    x = torch.randn(3, 7)
    assert_close(layer(x), reference.lag_linear(x, **layer.state_dict()))


@pytest.mark.parametrize("channels", [None, 2])
@pytest.mark.parametrize("activation", [None, "gelu", "relu"])
def test_lag_maps_matches_reference(channels, activation):
    maps = randomize_parameters(
        LagMaps(7, 5, 3, 4, activation=activation, channels=channels).double()
    )
    x = torch.randn(6, 2, 3, 7, dtype=torch.float64)
    assert maps(x).shape == (6, 2, 4, 5)
    assert_close(maps(x), reference.lag_maps(x, **maps.state_dict(), activation=activation))


def test_lag_layer_applies_one_operator_per_channel():
    layer, x = LagLayer(7, 5, channels=3), torch.randn(4, 3, 7)
    for c in range(3):
        assert_close(layer(x)[:, c], F.linear(x[:, c], layer.weight[c], layer.bias[c]))


def test_reset_parameters_initializes_meta_module():
    maps = randomize_parameters(LagMaps(100, 90, 4, 2, device="meta").to_empty(device="cpu"))
    maps.reset_parameters()
    assert (maps.alpha == 1).all()
    assert (maps.beta == 1).all()
    for parameter in (maps.k, maps.bias):
        assert 0.045 < parameter.abs().max() <= (100 * 4) ** -0.5


def test_lag_layer_supports_deepcopy_after_forward():
    layer, x = LagLayer(7, 5), torch.randn(7)
    assert_close(layer(x), copy.deepcopy(layer)(x))


@pytest.mark.parametrize(
    ("module", "shape", "expected"),
    [
        # With no scales and no bias, the op alone would infer a horizon of 6.
        (LagLayer(7, 5, False, horizon_scale=False, history_scale=False), (3, 6), "7"),
        (LagLayer(7, 5), (), "7"),
        (LagLayer(7, 5, channels=2), (3, 7), "2, 7"),
        (LagMaps(7, 5, 3, 4), (2, 7), "3, 7"),
    ],
)
def test_lag_modules_reject_invalid_input_shape(module, shape, expected):
    with pytest.raises(ValueError, match=rf"x has shape .*in_features.*\[\.\.\., {expected}\]"):
        module(torch.zeros(shape))


@pytest.mark.parametrize("name", ["in_features", "out_features", "in_maps", "out_maps", "channels"])
@pytest.mark.parametrize("size", [0, 2.5])
def test_lag_maps_rejects_invalid_size(name, size):
    sizes = {"in_features": 7, "out_features": 5, "in_maps": 1, "out_maps": 1}
    with pytest.raises(ValueError, match=f"{name} is {size}"):
        LagMaps(**sizes | {name: size})


def test_lag_modules_pass_backend_to_op():
    for module in (LagLayer(7, 5, backend="unknown"), LagMaps(7, 5, 1, 1, backend="unknown")):
        with pytest.raises(ValueError, match="unknown"):
            module(torch.zeros(1, 7))


def test_revin_standardizes_over_time_and_restores():
    revin, x = RevIN(), 50 + 3 * torch.randn(4, 20, 3, dtype=torch.float64)
    z, statistics = revin(x)
    assert_close(z, F.layer_norm(x.mT, (20,), eps=1e-5).mT)
    assert_close(revin.restore(z[:, :5], statistics), x[:, :5])


@pytest.mark.parametrize("noise_std", [0, 1])
def test_revin_passes_gradcheck(noise_std):
    def normalize_and_restore(x):
        z, statistics = RevIN()(x)
        return RevIN().restore(z.tanh(), statistics)

    x = 2 + noise_std * torch.randn(2, 6, 2, dtype=torch.float64)
    assert torch.autograd.gradcheck(normalize_and_restore, x.requires_grad_())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(0, 5, 2), (33, 1), (2, 3, 7, 2), (300, 50, 7), (2, 5000, 3)])
def test_revin_kernel_matches_gradient_path_and_isolates_nan(dtype, shape):
    revin, x = RevIN(unbiased=True), 3 + torch.randn(shape, dtype=dtype)
    x[..., :1, 1:2] = torch.nan
    for windows in x, x.mT.contiguous().mT:
        expected = revin(windows.clone().requires_grad_())
        assert_close(revin(windows), expected, equal_nan=True)


@pytest.mark.parametrize("length", [7, 720, 65_536])
def test_revin_is_accurate_for_spikes_and_exact_for_constants(length):
    x = torch.zeros(length, 3)
    x[0, 0] = x[-1, 1] = x[:, 2] = 1234.567
    z, (mean, std) = RevIN()(x)
    expected_z, expected_statistics = RevIN()(x.double().requires_grad_())
    assert not z[:, 2].any()
    for actual, expected in zip((z, mean, std), (expected_z, *expected_statistics), strict=True):
        assert_close(actual, expected.float(), rtol=5e-6, atol=0)


def test_revin_does_not_overflow_in_float16():
    z, _ = RevIN()((400 * torch.randn(2, 96, 3)).half())
    assert (z.float().std(1) - 1).abs().max() < 0.02


@pytest.mark.parametrize("unbiased", [False, True])
@pytest.mark.parametrize("length", [1, 2, 97])
@pytest.mark.parametrize("offset", [0, 5000])
def test_revin_inference_path_matches_gradient_path(unbiased, length, offset):
    revin, x = RevIN(unbiased=unbiased), offset + torch.randn(3, length, 4)
    x[0] = offset
    expected_z, statistics = revin(x.double().requires_grad_())
    with torch.no_grad():
        z, fused_statistics = revin(x)
    # A float32 mean of 5000 has a rounding error of 2e-4.
    assert_close(fused_statistics, statistics, check_dtype=False, rtol=1e-3, atol=1e-6)
    assert_close(revin.restore(z, fused_statistics), x)
    assert (z[0] == 0).all()
    assert ((z - expected_z) * statistics.std).abs().max() < 1e-6 + 2e-7 * offset
