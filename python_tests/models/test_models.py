"""Properties that every model must have."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from lagkernels import models, reference, training

# SearchCast has no weights until it is fitted, and has its own tests.
GRADIENT_TRAINED_MODELS = [name for name, spec in models.MODELS.items() if spec.supports_adam]
REVIN_MODELS = [name for name in GRADIENT_TRAINED_MODELS if name not in ("dlinear", "dlaglayer")]
parametrize_models = pytest.mark.parametrize("name", GRADIENT_TRAINED_MODELS)


@pytest.mark.parametrize(
    ("name", "horizon", "options", "expected_count"),
    [
        ("laglayer", 96, {}, 479),
        ("laglayer", 720, {}, 2351),
        ("laglayer", 96, {"per_variable": True}, 7 * 479),
        ("laglayer", 96, {"horizon_scale": False, "history_scale": False}, 191 + 96),
        ("lagnet", 96, {}, 3544),
        ("lagnet", 96, {"per_variable": True}, 7 * 3544),
        ("lagnet", 96, {"depth": 1}, 479),
        ("lagnet", 96, {"horizon_scale": False, "history_scale": False}, 8 * 191 + 5 * 96),
        ("lagnet", 720, {"depth": 4, "maps": 12}, 909_912),
        ("linear", 96, {}, 96 * 96 + 96),
        ("dlinear", 96, {}, 2 * (96 * 96 + 96)),
        ("dlaglayer", 96, {}, 958),
        # The paper's 75.4K, 59.3K, 12.8K and 4.0K count 64 calendar weights, and in TimeMixer 64
        # of a LayerNorm that is never called.
        ("timemixer", 96, {}, 75_369),
        ("lag-timemixer", 96, {}, 59_213),
        ("timekan", 96, {}, 12_779),
        ("lag-timekan", 96, {}, 3946),
    ],
)
def test_model_has_expected_parameter_count(name, horizon, options, expected_count):
    model = models.build(name, 96, horizon, 7, **options)
    assert sum(p.numel() for p in model.parameters()) == expected_count


def test_lagnet_matches_paper_equations():
    model, x = models.LagNet(12, 5, 3, depth=3, maps=2, hidden=7), torch.randn(4, 12, 3)
    variance, mean = torch.var_mean(x, 1, correction=0, keepdim=True)
    std = (variance + 1e-5).sqrt()
    first, second, last = (layer.state_dict() for layer in model.net[1:-1])
    z = F.gelu(reference.lag_maps(((x - mean) / std).mT[:, :, None], **first))
    assert z.shape == (4, 3, 2, 7)
    z = reference.lag_maps(F.gelu(reference.lag_maps(z, **second)), **last)
    assert_close(model(x), z[:, :, 0].mT * std + mean)


@pytest.mark.parametrize("name", REVIN_MODELS)
def test_forecast_is_equivariant_to_offset_and_scale(name):
    model, x = models.build(name, 48, 5, 3).eval(), torch.randn(4, 48, 3)
    assert model(x).shape == (4, 5, 3)
    assert_close((model(100 * x + 1000) - 1000) / 100, model(x), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", models.MODELS)
def test_model_conforms_to_interface(name):
    """The interface that training, the forecaster and the diagnostics depend on."""
    x = torch.randn(4, 96, 3)
    if name in GRADIENT_TRAINED_MODELS:
        model = models.build(name, 96, 5, 3)
        for parameter in model.parameters():  # a zero factor zeroes the other's gradient
            parameter.data += 0.01
        model(x).square().sum().backward()
        assert all(p.grad.abs().sum() > 0 for p in model.parameters())
    else:
        model = training.fit(name, torch.randn(400, 3).cumsum(0) / 10, 300, 5, lookback=96).model
    lookback, x = model.lookback, x[:, -model.lookback :]
    y = model.eval()(x.clone())
    assert y.shape == (4, 5, 3)
    assert torch.equal(model(input_copy := x.clone()), y)
    assert torch.equal(input_copy, x)

    rebuilt = models.build(name, lookback, 5, 3).eval()
    rebuilt.load_state_dict(model.state_dict())
    assert torch.equal(rebuilt(x.clone()), y)
    assert torch.equal(pickle.loads(pickle.dumps(model))(x.clone()), y)
    assert_close(rebuilt.double()(x.double()).float(), y)

    assert_close(model(x.mT.contiguous().mT), y)
    assert_close(model(x[0]), y[0])
    assert_close(model(x.unflatten(0, (2, 2))), y.unflatten(0, (2, 2)))
    assert model(x[:0]).shape == (0, 5, 3)
    assert model(torch.ones_like(x)).isfinite().all()
    with torch.inference_mode():
        assert_close(model(x), y)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.dist(model(x), y) < 0.05 * y.norm()

    # Neither another window nor another series has any effect.
    corrupted = x.clone()
    corrupted[0], corrupted[:, :, 0] = torch.inf, torch.inf
    assert_close(model(corrupted)[1:, :, 1:], y[1:, :, 1:])

    for shape in (4, lookback - 1, 3), (4, lookback, 2), (4, 3, lookback):
        with pytest.raises(ValueError, match=rf"channels\], which is \[\.\.\., {lookback}, 3\]"):
            model(torch.zeros(shape))


def build_on_meta(name, **options):
    with torch.device("meta"):
        return models.build(name, 48, 5, 3, **options).eval()


def fill_with_nan(model):
    """Simulate the uninitialised memory that `to_empty` allocates."""
    for tensor in *model.to_empty(device="cpu").parameters(), *model.buffers():
        tensor.detach().fill_(torch.nan)
    return model


@parametrize_models
@pytest.mark.parametrize("assign", [False, True])
def test_load_state_dict_initializes_a_model_from_the_meta_device(name, assign):
    source, x = models.build(name, 48, 5, 3).eval(), torch.randn(2, 48, 3)
    model = build_on_meta(name) if assign else fill_with_nan(build_on_meta(name))
    model.load_state_dict(source.state_dict(), assign=assign)
    assert torch.equal(model(x), source(x))


@pytest.mark.parametrize(
    ("name", "options"),
    [*((name, {}) for name in GRADIENT_TRAINED_MODELS), ("tstruct", {"mixer": "attention"})],
)
def test_reset_parameters_initializes_a_model_from_the_meta_device(name, options):
    model = fill_with_nan(build_on_meta(name, **options))
    for module in model.modules():
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    assert_close(list(model.buffers()), list(models.build(name, 48, 5, 3, **options).buffers()))


@parametrize_models
def test_model_exports_with_dynamic_batch_size(name):
    options = {"depth": 1, "scales": 2} if "scales" in models.get_option_types(name) else {}
    model, batch = models.build(name, 96, 5, 3, **options).eval(), {0: torch.export.Dim("batch")}
    program = torch.export.export(model, (torch.randn(4, 96, 3),), dynamic_shapes=(batch,))
    x = torch.randn(50, 96, 3)
    assert_close(program.module()(x), model(x))


def test_lagnet_compiles_with_fullgraph():
    model, x = models.LagNet(12, 5, 3), torch.randn(4, 12, 3)
    assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(x), model(x))


def test_registry_errors_list_valid_names():
    assert models.get_model_class("LagNet") is models.LagNet
    with pytest.raises(ValueError, match=r"'lagnot'; expected one of .*lagnet"):
        models.get_model_class("lagnot")
    with pytest.raises(ValueError, match="no option 'depth'; it has per_variable"):
        models.build("laglayer", 8, 4, 1, depth=3)
