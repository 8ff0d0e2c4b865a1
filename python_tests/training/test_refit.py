"""A refit repeats the selected fit on other rows."""

import copy
import math

import pytest
import torch
from torch.testing import assert_close

from lagkernels import data, models, training

SERIES, _ = data.standardised(data.generated(150, 2), 100)
RECIPE = training.Recipe(
    epochs=8, patience=2, batch_size=16, schedule="one-cycle", learning_rate=0.2
)


@pytest.mark.parametrize(
    ("model_name", "keywords"),
    [
        ("searchcast", {}),
        ("laglayer", {}),
        ("laglayer", {"per_variable": True}),
        ("lagnet", {"recipe": RECIPE}),
        ("tstruct", {"recipe": RECIPE, "patch": 4, "width": 4}),
    ],
)
def test_refit_on_the_training_rows_reproduces_the_selected_model(model_name, keywords):
    result = training.fit(model_name, SERIES, 100, 4, lookback=16, seed=3, **keywords)
    expected = copy.deepcopy(result.model.state_dict())
    result.refit(SERIES)
    assert not all(map(torch.equal, result.model.state_dict().values(), expected.values()))
    result.refit(SERIES[:100])
    assert_close(result.model.state_dict(), expected, atol=0, rtol=0)
    assert not result.model.training


def test_refit_stops_at_the_best_epoch(capsys):
    # Fitting a cycle makes the forecast of noise worse with each epoch.
    series = torch.cat([torch.arange(100.0).sin(), torch.randn(100)])[:, None]
    recipe = training.Recipe(patience=2, batch_size=16)
    result = training.fit("linear", series, 100, 4, lookback=8, recipe=recipe, progress=True)
    capsys.readouterr()
    result.refit(series)
    assert capsys.readouterr().err.count("training loss") == result.epochs - 2


@pytest.mark.parametrize("model_name", ["laglayer", "linear"])
def test_failed_refit_leaves_the_model_unchanged(model_name):
    recipe = training.Recipe(epochs=1) if model_name == "linear" else None
    result = training.fit(model_name, SERIES, 100, 4, lookback=16, recipe=recipe)
    expected = copy.deepcopy(result.model.state_dict())
    for series, message in (SERIES[:, :1], r"expected \[rows, 2\]"), (SERIES[:19], "20 rows"):
        with pytest.raises(ValueError, match=message):
            result.refit(series)
    with pytest.raises(FloatingPointError):
        result.refit(SERIES * 1e30)
    assert_close(result.model.state_dict(), expected, atol=0, rtol=0)


def test_refit_rejects_a_module_without_a_selection():
    with pytest.raises(ValueError, match=r"refit\(series\) on the result of training\.fit"):
        training.refit(models.LagNet(16, 4, 2), SERIES)


def test_train_without_validation_detects_a_nonfinite_last_update():
    model, windows = models.LinearModel(16, 4, 2), data.Windows(SERIES[:20], 16, 4)
    model.net.bias.register_hook(lambda gradient: gradient * math.nan)
    with pytest.raises(FloatingPointError, match="diverged in epoch 1/1"):
        training.train(model, windows, None, stop_epoch=1)
