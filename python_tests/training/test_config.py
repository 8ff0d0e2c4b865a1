"""Parsing of settings, and the tables of models and solvers."""

import math

import numpy as np
import pytest

from lagkernels import Forecaster, data, models, training
from lagkernels.training.solvers.base import Solver
from lagkernels.training.solvers.registry import SOLVERS


@pytest.mark.parametrize(
    ("model_name", "name", "value", "expected"),
    [
        ("lagnet", "depth", "3", 3),
        ("lagnet", "depth", 3.0, 3),
        ("lagnet", "depth", np.int64(3), 3),
        ("lagnet", "hidden", None, None),
        ("lagnet", "per_variable", "Yes", True),
        ("lagnet", "per_variable", np.False_, False),
        ("lagnet", "learning_rate", "1e-2", 0.01),
        ("lagnet", "max_gradient_norm", "inf", math.inf),
        ("searchcast", "tail", ["1", "7"], [1, 7]),
        ("searchcast", "sigma", (1, 0.5), (1.0, 0.5)),
        ("searchcast", "scope", "global", "global"),
        ("searchcast", "scope", ["local", "global"], ["local", "global"]),
    ],
)
def test_parse_fit_config_converts_to_the_annotated_type(model_name, name, value, expected):
    settings = training.parse_fit_config(model_name, 4, {name: value}).get_settings()
    assert repr(settings) == repr({name: expected})


@pytest.mark.parametrize(
    ("model_name", "name", "value", "expected"),
    [
        *(("lagnet", "depth", value, "an integer") for value in (2.5, "x", "", None, [1], "inf")),
        ("lagnet", "per_variable", 2, "true or false"),
        ("lagnet", "learning_rate", "fast", "a number"),
        ("lagnet", "activation", 1, "text"),
        ("searchcast", "tail", ["1", "x"], "an integer, or a list of those"),
        ("searchcast", "scope", "both", "'local' or 'global', or a list of those"),
    ],
)
def test_parse_fit_config_names_the_expected_type(model_name, name, value, expected):
    with pytest.raises(ValueError, match=f"^{name} is .*; expected {expected}$"):
        training.parse_fit_config(model_name, 4, {name: value})


@pytest.mark.parametrize("model_name", models.MODELS)
def test_parse_fit_config_accepts_every_default_option(model_name):
    options = models.get_model_spec(model_name).resolve_options({})
    assert training.parse_fit_config(model_name, 4, options).options == options


class LastValueModel(models.Model):
    def forecast(self, x):
        return x[:, [-1] * self.horizon]


class NoOpSolver(Solver):
    def fit_model(self, data):
        return self.build_model(data)

    def refit_model(self, model, data):
        pass


def test_new_model_and_solver_need_only_table_entries(monkeypatch, tmp_path):
    monkeypatch.setattr("lagkernels.models.base.LastValueModel", LastValueModel, raising=False)
    spec = models.ModelSpec("base", "LastValueModel", 8, solver_name="no-op", supports_adam=False)
    monkeypatch.setitem(models.MODELS, "last-value", spec)
    monkeypatch.setitem(SOLVERS, "no-op", NoOpSolver)
    table = data.generated(100, 2)
    assert training.evaluate(table, "last-value", 3)[0].lookback == 8
    Forecaster("last-value", horizon=3).fit(table).save(tmp_path / "saved")
    forecast = Forecaster.load(tmp_path / "saved").forecast(level=80)
    np.testing.assert_allclose(forecast.values, table.to_numpy()[[-1] * 3], atol=1e-5)
