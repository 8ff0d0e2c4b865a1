"""DLinear, TimeMixer, TimeKAN and their lag variants, compared with plain PyTorch."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from lagkernels import models, training
from lagkernels.nn import LagLayer
from python_tests.support.reference_models import (
    apply_kan_block,
    apply_mixer_block,
    forecast_dlinear,
    forecast_multiscale,
)


def assert_matches_reference(model, compute_reference):
    """Compare the output and every gradient."""
    x = torch.randn(3, model.lookback, model.channels, dtype=torch.float64, requires_grad=True)
    for parameter in model.double().eval().parameters():  # no scale of 1 or bias of 0
        parameter.data += 0.1 * torch.randn_like(parameter)
    results, output_gradient = (
        [],
        torch.randn(3, model.horizon, model.channels, dtype=torch.float64),
    )
    for y in model(x), compute_reference(x):
        results.append((y, *torch.autograd.grad(y, [x, *model.parameters()], output_gradient)))
    assert_close(*results, atol=1e-5, rtol=1e-5)  # the filter matrices were built in float32


SIZE_STRATEGIES = {
    "lookback": st.integers(8, 40),
    "horizon": st.integers(1, 9),
    "channels": st.integers(1, 3),
}
WINDOW_STRATEGY = st.sampled_from([1, 5, 25])
limit_examples = settings(max_examples=8, deadline=None, derandomize=True)


@pytest.mark.parametrize("model_class", [models.DLinear, models.DLagLayer])
@limit_examples
@given(sizes=st.fixed_dictionaries(SIZE_STRATEGIES), window=WINDOW_STRATEGY)
def test_dlinear_matches_reference(model_class, sizes, window):
    model = model_class(**sizes, window=window)
    assert_matches_reference(model, lambda x: forecast_dlinear(model, x, window))


@pytest.mark.parametrize("model_class", [models.TimeMixer, models.LagTimeMixer])
@limit_examples
@given(
    sizes=st.fixed_dictionaries(SIZE_STRATEGIES), scales=st.integers(1, 4), window=WINDOW_STRATEGY
)
def test_timemixer_matches_reference(model_class, sizes, scales, window):
    options = {"window": window} if scales > 1 else {}  # unused with one scale
    model = model_class(**sizes, scales=scales, width=4, hidden=6, **options)
    apply_block = partial(apply_mixer_block, window=window)
    assert_matches_reference(model, lambda x: forecast_multiscale(model, x, apply_block))


@pytest.mark.parametrize("model_class", [models.TimeKAN, models.LagTimeKAN])
@limit_examples
@given(
    sizes=st.fixed_dictionaries(SIZE_STRATEGIES), scales=st.integers(1, 4), order=st.integers(0, 2)
)
def test_timekan_matches_reference(model_class, sizes, scales, order):
    model = model_class(**sizes, scales=scales, order=order, width=4)
    apply_block = partial(apply_kan_block, order=order)
    assert_matches_reference(model, lambda x: forecast_multiscale(model, x, apply_block))


@pytest.mark.parametrize(
    ("base", "variant", "predictor_count"),
    [("dlinear", "dlaglayer", 2), ("timemixer", "lag-timemixer", 4), ("timekan", "lag-timekan", 1)],
)
def test_lag_variant_differs_only_in_predictors(base, variant, predictor_count):
    dense, lag = (dict(models.build(n, 96, 5, 3).named_modules()) for n in (base, variant))
    assert dense.keys() == lag.keys()
    differences = [
        (type(dense[n]), type(lag[n])) for n in lag if n and type(dense[n]) is not type(lag[n])
    ]
    assert differences == [(torch.nn.Linear, LagLayer)] * predictor_count
    assert training.recipe_for(base) == training.recipe_for(variant) != training.Recipe()


def test_embedding_applies_dropout():
    x = torch.randn(2, 16, 3)
    for dropout in 0, 0.1:
        model = models.TimeKAN(16, 4, 3, dropout=dropout)
        assert torch.equal(model(x), model(x)) == (dropout == 0)


def test_one_cycle_schedule_matches_torch():
    recipe, steps = training.recipe_for("timekan"), 100
    optimizer = torch.optim.SGD([torch.zeros(1)])
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, 10 * steps, pct_start=0.2)
    expected_rates = []
    for _ in range(10 * steps):
        expected_rates += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    actual_rates = [recipe.get_learning_rate(epoch) for epoch in range(1, 11)]
    assert actual_rates == pytest.approx(expected_rates[steps // 2 :: steps], abs=1e-4)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("dlinear", {"window": 4}, "window is 4; expected an odd"),
        ("timemixer", {"window": -1}, "window is -1"),
        ("timemixer", {"scales": 5}, "scales is 5, but a lookback of 15 can be halved into 4"),
        ("timekan", {"order": -1}, "order is -1"),
        ("timekan", {"dropout": 2}, "dropout is 2"),
    ],
)
def test_model_rejects_invalid_option(name, options, message):
    with pytest.raises(ValueError, match=message):
        models.build(name, 15, 4, 1, **options)
