"""TStruct, compared with the equations of its paper."""

import copy
import gc
import math
import weakref

import pytest
import torch
import torch.nn.functional as F

from lagkernels import training
from lagkernels.data import Windows
from lagkernels.models import TStruct
from lagkernels.nn import PCAHead, StructureMixer
from lagkernels.ops.common.dispatch import Op
from lagkernels.training.losses import compute_huber_fft_loss
from python_tests.support.oracle import assert_close

SMALL_OPTIONS = {"patch": 6, "width": 12, "hidden": 20, "bases": 3, "rank": 2}


def create_small_model(**options):
    """Perturb every parameter, because the head's low-rank term is initially 0."""
    model = TStruct(30, 7, 3, **SMALL_OPTIONS | options)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def compute_paper_forecast(model, x):
    """Equations 1 to 11 for one window [lookback, channels], a variable at a time."""
    forecasts = []
    for c, series in enumerate(x.T):
        mean, std = series.mean(), (series.var() + 1e-7).sqrt()
        e = model.embedding(((series - mean) / std).view(-1, model.patch))
        for layer in model.layers:
            mixer = layer.mixer
            weights = (mixer.prior[c] + mixer.router(e.mean(0))).softmax(0)
            z = (weights[:, None, None] * mixer.bases).sum(0).softmax(1) @ mixer.projection(e)
            z = z + e if len(model.layers) > 1 else z
            e = z + layer.narrow(F.gelu(layer.widen(z)))
        head, blend_weights = model.head, model.head.logits[c].softmax(0)[:, None, None]
        down, up = (blend_weights * head.down).sum(0), (blend_weights * head.up).sum(0)
        forecasts.append((head.base(e.flatten()) + down @ e.flatten() @ up) * std + mean)
    return torch.stack(forecasts, 1)


@pytest.mark.parametrize("depth", [1, 3])
def test_reference_backend_matches_paper_equations(depth):
    model = create_small_model(depth=depth, backend="reference").double().eval()
    x = torch.randn(2, 30, 3, dtype=torch.float64)
    assert_close(model(x)[1], compute_paper_forecast(model, x[1]))


@pytest.mark.parametrize("train", [False, True], ids=["folded", "with dropout"])
@pytest.mark.parametrize("batch", [0, 1, 40, 70])  # folds the head from 40, any layer at 70
@pytest.mark.parametrize("depth", [1, 2])
def test_fused_model_matches_reference_backend(train, batch, depth):
    fused_model, reference_model = (
        create_small_model(depth=depth),
        create_small_model(depth=depth, backend="reference").double(),
    )
    reference_model.load_state_dict(fused_model.state_dict())
    x, results = torch.randn(batch, 30, 3), []
    for model, inputs in (fused_model, x), (reference_model, x.double()):
        torch.manual_seed(3)
        out = model.train(train)(inputs)
        results.append((out, *torch.autograd.grad(out.square().sum(), list(model.parameters()))))
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("option_name", ["dropout", "mixer_dropout", "head_dropout"])
def test_dropout_applies_only_in_training_mode(option_name):
    model = create_small_model(
        **{"dropout": 0, "mixer_dropout": 0, "head_dropout": 0, option_name: 0.5}
    )
    x = torch.randn(4, 30, 3)
    assert not torch.equal(model(x), model(x))
    assert torch.equal(model.eval()(x), model(x))


def test_chunked_inference_matches_single_batch():
    model, x = create_small_model(depth=2).eval(), torch.randn(7000, 30, 3)
    with torch.no_grad():
        chunked_forecast = model(x)
    assert_close(chunked_forecast, model(x))


@pytest.mark.parametrize("grad_enabled", [False, True])
@pytest.mark.parametrize("depth", [1, 2])
def test_folded_inference_reflects_writes_to_data(depth, grad_enabled):
    model, x = create_small_model(depth=depth).eval(), torch.randn(70, 30, 3)
    with torch.set_grad_enabled(grad_enabled):
        model(x)
        for parameter in model.parameters():
            parameter.data.view(-1)[-1] += 1
            expected = compute_paper_forecast(copy.deepcopy(model).double(), x[0].double())
            assert_close(model(x)[0], expected)


@torch.no_grad()
def test_folded_inference_leaves_storages_resizable():
    model = create_small_model().eval()
    model(torch.randn(70, 30, 3))
    assert all(parameter.untyped_storage().resizable() for parameter in model.parameters())


@pytest.mark.parametrize("depth", [1, 2])
def test_inference_applies_the_bias_of_a_replaced_embedding(depth):
    model, x = create_small_model(depth=depth).eval(), torch.randn(70, 30, 3)
    model.embedding = torch.nn.Linear(*reversed(model.embedding.weight.shape))
    actual = model(x)
    model.embedding.register_forward_hook(lambda *_: None)  # which disables every fusion of it
    assert_close(actual, model(x))


def test_inference_reuses_folded_weights_until_a_parameter_changes(monkeypatch):
    model, x, calls = create_small_model().eval(), torch.randn(40, 30, 3), []
    build_projection = PCAHead.build_projection
    monkeypatch.setattr(
        PCAHead, "build_projection", lambda head: calls.append(None) or build_projection(head)
    )
    with torch.inference_mode():
        expected = model(x)
    with torch.no_grad():
        assert torch.equal(model(x), expected)
        assert len(calls) == 1
        assert_close(model.double()(x.double()), expected, torch.float32)
        assert len(calls) == 2
    model(x.double()).sum().backward()
    assert all(parameter.grad.any() for parameter in model.parameters())

    layer_reference = weakref.ref(model.layers[0])
    del model
    gc.collect()
    assert layer_reference() is None


@pytest.mark.parametrize("train", [False, True])
def test_eager_cpu_model_calls_one_op_per_layer(train, monkeypatch):
    op_names, call_op = [], Op.__call__
    monkeypatch.setattr(
        Op, "__call__", lambda op, *arguments: op_names.append(op.name) or call_op(op, *arguments)
    )
    create_small_model(depth=2).train(train)(torch.randn(2, 30, 3))
    assert op_names == ["encoder", "encoder", "linear", "adaptation"]


def test_default_model_matches_paper_initialization():
    model = TStruct(720, 96, 7)
    assert sum(p.numel() for p in model.parameters()) == 309_728
    bases = model.layers[0].mixer.bases.flatten(1)
    assert_close(bases @ bases.T, torch.eye(4))
    assert not model.head.up.any()
    assert 0.99 < model.head.down.abs().max() * (15 * 128 * 8) ** 0.5 <= 1


@pytest.mark.parametrize(
    "option", [{"mixer": "attention"}, {"mixer": "linear"}, {"head": "linear"}]
)
def test_ablation_replaces_module_and_has_gradients(option):
    model, x = create_small_model(rank=8, **option), torch.randn(4, 30, 3)
    module_types = {type(module) for module in model.modules()}
    assert (StructureMixer in module_types, PCAHead in module_types) == (
        "mixer" not in option,
        "head" not in option,
    )
    model(x).square().sum().backward()
    assert all(p.grad.any() for p in model.parameters())
    with torch.no_grad():
        assert_close(model.eval()(x)[:1], model(x[:1]))


@pytest.mark.parametrize("train", [False, True])
def test_model_compiles_with_fullgraph(train):
    model, x = create_small_model().train(train), torch.randn(40, 30, 3)
    results = []
    for module in torch.compile(model, fullgraph=True, backend="aot_eager"), model:
        torch.manual_seed(3)
        results.append(torch.autograd.grad(module(x).square().sum(), model.embedding.weight)[0])
    assert_close(*results)


@pytest.mark.parametrize("train", [False, True])
def test_autocast_matches_float32(train):
    model, x = (
        create_small_model(dropout=0, mixer_dropout=0, head_dropout=0).train(train),
        torch.randn(40, 30, 3),
    )
    with torch.autocast("cpu", torch.bfloat16):
        out = model(x)
        compute_huber_fft_loss(out, torch.zeros_like(out)).backward()
    assert_close(out, model(x), torch.bfloat16)


@pytest.mark.parametrize(
    ("lookback", "options", "message"),
    [
        (100, {}, "lookback is 100, which the patch of 48 does not divide; .* of 96 or 144, or"),
        (20, {}, "use a lookback of 48, or another patch"),
        (96, {"mixer": "mha"}, "mixer is 'mha'; expected one of structure, attention, linear"),
        (96, {"head": "mlp"}, "head is 'mlp'; expected one of pca, linear"),
        (96, {"mixer_dropout": 2}, "mixer_dropout is 2; expected a number from 0 to 1"),
        (96, {"patch": 0}, "patch is 0"),
    ],
)
def test_model_rejects_invalid_option(lookback, options, message):
    with pytest.raises(ValueError, match=message):
        TStruct(lookback, 4, 2, **options)


def test_mixer_and_head_reject_invalid_input_shape():
    with pytest.raises(ValueError, match=r"channels, patches, width\], which is \[..., 3, 5, 8\]"):
        StructureMixer(5, 8, 3)(torch.zeros(2, 1, 5, 8))
    with pytest.raises(ValueError, match=r"channels, in_features\], which is \[..., 3, 8\]"):
        PCAHead(8, 4, 3)(torch.zeros(2, 1, 8))


def test_huber_fft_loss_matches_closed_form():
    # A constant error of 2 over 4 steps has the spectrum [8, 0, 0].
    forecast, target = torch.full((5, 4, 3), 2.0), torch.zeros(5, 4, 3)
    huber = 0.1 * (2 - 0.05)
    assert compute_huber_fft_loss(forecast, target).item() == pytest.approx(
        0.8 * huber + 0.2 * 8 / 3
    )
    assert compute_huber_fft_loss(forecast, target, weight=1).item() == pytest.approx(huber)
    compute_huber_fft_loss(forecast.requires_grad_(), forecast.detach()).backward()
    assert not forecast.grad.any()  # and is not NaN, although |z| is not differentiable at 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("horizon", [1, 2, 7, 96])
def test_huber_fft_gradients_match_autograd(horizon, dtype):
    def compute_derivatives(compute_loss, forecast):
        loss = 3 * compute_loss(forecast.requires_grad_(), torch.zeros_like(forecast))
        (gradient,) = torch.autograd.grad(loss, forecast, retain_graph=True)
        (differentiable_gradient,) = torch.autograd.grad(loss, forecast, create_graph=True)
        direction = torch.arange(horizon)[:, None]
        return (
            loss,
            gradient,
            *torch.autograd.grad((differentiable_gradient * direction).sum(), forecast),
        )

    def compute_expected_loss(forecast, target):
        spectrum = torch.fft.rfft(forecast - target, dim=1)
        return 0.8 * F.huber_loss(forecast, target, delta=0.1) + 0.2 * spectrum.abs().mean()

    forecast = 0.2 * torch.randn(5, horizon, 3, dtype=dtype)
    actual = compute_derivatives(compute_huber_fft_loss, forecast)
    expected = compute_derivatives(compute_expected_loss, forecast.detach().double())
    # The second derivative divides by each bin's magnitude, which amplifies float32 rounding.
    for index in range(3 if dtype == torch.float64 else 2):
        assert_close(actual[index], expected[index])


@pytest.mark.parametrize("scale", [1e-22, 1e20])
def test_huber_fft_gradient_is_accurate_where_squares_leave_the_range(scale):
    forecast = (scale * torch.randn(2, 24, 3)).requires_grad_()
    actual, expected = (
        torch.autograd.grad(compute_huber_fft_loss(t, torch.zeros_like(t)), t)[0]
        for t in (forecast, forecast.double())
    )
    assert_close(actual, expected)


def test_default_recipe_matches_paper():
    recipe = training.recipe_for("TStruct", epochs=3)
    assert (recipe.epochs, recipe.get_batch_size(7825), recipe.max_gradient_norm) == (
        3,
        64,
        math.inf,
    )
    rates = [recipe.get_learning_rate(epoch) for epoch in range(1, 7)]
    assert rates == pytest.approx([8e-5, 2e-3, 2e-3, 2e-3, 1.6e-3, 1.28e-3])


def test_score_folds_the_weights_once_per_pass(monkeypatch):
    model = TStruct(16, 4, 2, patch=4, width=8, depth=1).eval()
    windows, calls = Windows(torch.randn(100, 2), 16, 4), []
    build_projection = PCAHead.build_projection
    monkeypatch.setattr(
        PCAHead, "build_projection", lambda head: calls.append(head) or build_projection(head)
    )
    for _ in range(2):
        model.embedding.weight.data *= 2
        expected = training.score(lambda x: model(x), windows, 20)
        calls.clear()
        assert (training.score(model, windows, 20), len(calls)) == (expected, 1)
