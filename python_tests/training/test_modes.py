"""Fitting, forecasting and diagnostics do not depend on the caller's torch modes."""

import functools

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from lagkernels import Forecaster, data, diagnostics, models, training

TABLE = data.generated(120, 2)
CONTEXTS = {
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu"),
    "default_device": lambda: torch.device("meta"),
}
parametrize_contexts = pytest.mark.parametrize("context", CONTEXTS.values(), ids=CONTEXTS)


def compute_forecast(model_name):
    settings = {"epochs": 1, "batch_size": 32} if model_name == "lagnet" else {}
    forecaster = Forecaster(model_name, horizon=4, lookback=8, device="cpu", **settings)
    return forecaster.fit(TABLE).predict(level=80).to_numpy()


get_expected_forecast = functools.cache(compute_forecast)


@parametrize_contexts
@pytest.mark.parametrize("model_name", ["searchcast", "laglayer", "lagnet"])
def test_forecaster_ignores_the_enclosing_context(context, model_name):
    with context():
        forecast = compute_forecast(model_name)
    np.testing.assert_array_equal(forecast, get_expected_forecast(model_name))


@parametrize_contexts
def test_evaluate_train_and_mean_jacobian_ignore_the_enclosing_context(context):
    recipe, windows = (
        training.Recipe(epochs=1, batch_size=32),
        data.Windows(torch.randn(60, 2), 8, 4),
    )
    model, expected_model = models.LagNet(8, 4, 2), models.LagNet(8, 4, 2)
    expected_model.load_state_dict(model.state_dict())

    def compute_results(model):
        return (
            training.evaluate(TABLE, "lagnet", 4, lookback=8, recipe=recipe, device="cpu")[0].mse,
            training.train(model, windows, windows, recipe),
            diagnostics.mean_jacobian(model, windows),
        )

    with context():
        results = compute_results(model)
    assert_close(results, compute_results(expected_model), atol=0, rtol=0)


def test_error_by_step_uses_eval_mode():
    model = models.TStruct(16, 4, 2, patch=4, width=8)
    windows = data.Windows(torch.randn(60, 2), 16, 4)
    errors = diagnostics.error_by_step(model, windows)
    assert model.training
    assert errors.equals(diagnostics.error_by_step(model.eval(), windows))
