"""The fused pass of LagNet and LagLayer equals their layer-by-layer path."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

from lagkernels import _native, models, training
from lagkernels.data import Windows
from lagkernels.models.fused_pass import find_fused_pass
from lagkernels.training.solvers.gradient.fused_step import compute_fused_gradients
from python_tests.support.cases import use_thread_count
from python_tests.support.oracle import assert_close


def create_reference_copy(model):
    reference = copy.deepcopy(model).double()
    for module in reference.modules():
        if hasattr(module, "backend"):
            module.backend = "reference"
    return reference


def draw_model(rng, backend):
    lookback, horizon, hidden = (rng.randint(24, 150) for _ in range(3))
    names = "per_variable", "horizon_scale", "history_scale"
    options = {name: rng.random() < 0.6 for name in names} | {"backend": backend}
    if depth := rng.choice([0, 2, 2, 3]):
        activation = rng.choice(["gelu", "relu"])
        options |= {"depth": depth, "maps": rng.randint(1, 4), "hidden": hidden}
        options["activation"] = activation
    name = "lagnet" if depth else "laglayer"
    model = models.build(name, lookback, horizon, rng.choice([1, 3, 7, 20]), **options)
    model.revin.unbiased = rng.random() < 0.5
    for parameter in model.parameters():
        parameter.data *= 0.5 + torch.rand_like(parameter)
        parameter.requires_grad_(rng.random() < 0.85)
    return model


@pytest.mark.parametrize("instruction_set", _native.get_instruction_sets())
def test_forecast_loss_and_gradients_match_the_reference(instruction_set):
    rng = random.Random(instruction_set)
    for _ in range(15):
        model = draw_model(rng, f"cpu:{instruction_set}")
        reference = create_reference_copy(model)
        windows = Windows(torch.randn(400, model.channels) + 2, model.lookback, model.horizon)
        indices = torch.randint(len(windows), (rng.choice([1, 5, 37]),))
        history, target = windows.gather_batch(indices)
        expected = reference(history.double())
        expected_loss = (expected - target).square().mean()
        with use_thread_count(rng.choice([1, 2, 3])):
            loss = compute_fused_gradients(model, windows, indices)
            for x in history, history.contiguous():
                forecast = find_fused_pass(model, x).compute_forecast(x)
                assert_close(forecast, expected)
        assert loss == pytest.approx(expected_loss.item(), rel=1e-5)
        if expected_loss.requires_grad:
            expected_loss.backward()
        for actual, exact in zip(model.parameters(), reference.parameters(), strict=True):
            assert (actual.grad is None) == (exact.grad is None)
            if exact.grad is not None:
                assert_close(actual.grad, exact.grad)


def test_gradients_of_many_tiles_match_the_reference():
    model = models.LagNet(24, 24, 7, maps=1)
    reference, windows = create_reference_copy(model), Windows(torch.randn(3000, 7), 24, 24)
    history, target = windows.gather_batch(indices := torch.arange(len(windows)))
    assert compute_fused_gradients(model, windows, indices)
    (reference(history.double()) - target).square().mean().backward()
    for actual, exact in zip(model.parameters(), reference.parameters(), strict=True):
        assert_close(actual.grad, exact.grad)


@torch.no_grad()
def test_rows_are_independent_at_any_level():
    model, x = models.LagNet(30, 24, 3), torch.randn(2, 4, 30, 3) + 1e4
    expected = create_reference_copy(model)(x.double())
    x[0, 1, 5, 2] = expected[0, 1, :, 2] = torch.nan
    torch.testing.assert_close(model(x), expected.float(), atol=2e-3, rtol=0, equal_nan=True)
    assert model(x[:0]).shape == (0, 4, 24, 3)


@torch.no_grad()
@pytest.mark.parametrize("index", [0, -1])
def test_spike_among_zeros_is_normalized_accurately(index):
    model, x = models.LagNet(2048, 24, 1), torch.zeros(1, 2048, 1)
    x[:, index] = 37
    assert_close(model(x), create_reference_copy(model)(x.double()))


@torch.no_grad()
@pytest.mark.parametrize("shape", [(1, 30, 3), (1, 60, 3), (1, 48, 2)])
def test_forecast_method_rejects_another_shape(shape):
    with pytest.raises((RuntimeError, ValueError), match=r"shape|size"):
        models.LagNet(48, 24, 3, per_variable=True).forecast(torch.ones(shape))


def test_training_equals_the_layer_by_layer_path():
    windows = Windows(torch.randn(200, 3).cumsum(0), 32, 24)
    fused = models.LagNet(32, 24, 3)
    layered, calls = copy.deepcopy(fused), []
    layered.register_forward_hook(lambda *_: calls.append(None))
    recipe = training.recipe_for("lagnet", epochs=2, batch_size=50)
    epochs = [training.train(model, windows, windows, recipe) for model in (fused, layered)]
    assert len(calls) == 12
    torch.testing.assert_close(*epochs, rtol=1e-4, atol=0)
    torch.testing.assert_close(fused.state_dict(), layered.state_dict(), rtol=0, atol=1e-4)


CHANGES = {
    "layer hook": lambda model: model.net[1].register_forward_hook(lambda *_: None),
    "RevIN hook": lambda model: model.revin.register_forward_pre_hook(lambda *_: None),
    "pruning": lambda model: prune.l1_unstructured(model.net[2], "k", 0.5),
    "parametrization": lambda model: parametrize.register_parametrization(
        model.net[1], "k", nn.Tanh()
    ),
    "inserted module": lambda model: model.net.insert(2, nn.Dropout()),
    "other reshape": lambda model: setattr(model.net[-1], "start_dim", 1),
    "float64": lambda model: model.net[1].double(),
    "wrong size": lambda model: setattr(model.net[1], "alpha", nn.Parameter(torch.ones(3))),
    "named route": lambda model: setattr(model.net[1], "backend", "cpu:dense"),
}
TRAINING_CHANGES = {
    "gradient hook": lambda model: model.net[1].k.register_hook(lambda grad: grad),
    "replaced method": lambda model: setattr(model, "forecast", model.forecast),
    "tied parameters": lambda model: setattr(model.net[2], "k", model.net[1].k),
    "amplification": lambda model: model.net[1].k.data[..., 0].fill_(float("inf")),
}


@pytest.mark.parametrize("name", CHANGES | TRAINING_CHANGES)
def test_changed_model_runs_layer_by_layer(name):
    model, windows = models.LagNet(24, 24, 2, maps=1), Windows(torch.randn(60, 2), 24, 24)
    assert compute_fused_gradients(model, windows, torch.arange(3))
    model.zero_grad()
    (CHANGES | TRAINING_CHANGES)[name](model)
    assert (find_fused_pass(model, windows.series) is None) == (name in CHANGES)
    assert compute_fused_gradients(model, windows, torch.arange(3)) is None
    assert all(parameter.grad is None for parameter in model.parameters())


def test_window_index_out_of_range_raises():
    model, windows = models.LagNet(24, 24, 1), Windows(torch.randn(50, 1), 24, 24)
    with pytest.raises(IndexError, match="indices span 0 to 3; expected 0 to 2"):
        compute_fused_gradients(model, windows, torch.arange(4))
