from itertools import islice

import pytest
import torch
from torch.testing import assert_close

from lagkernels import data, models, training
from lagkernels.training.solvers import laglayer
from lagkernels.training.solvers.lbfgs import iterate_lbfgs
from lagkernels.training.solvers.moments import Segments


@pytest.fixture
def series():
    values = torch.tensor(data.generated(1500, 2).to_numpy())
    return (values - values.mean(0)) / values.std(0)


def compute_validation_mse(fit, series):
    return training.score(fit.model, data.Windows(series[1200 - 48 :].float(), 48, 12)).mse


def test_lbfgs_minimizes_the_rosenbrock_function():
    def compute_rosenbrock(x):
        return (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2

    points = list(
        islice(iterate_lbfgs(compute_rosenbrock, torch.tensor([-1.2, 1.0]).double()), 2000)
    )
    assert len(points) < 2000
    assert_close(points[-1], torch.ones(2).double())


def test_equivalent_design_matrix_preserves_the_mse_up_to_a_constant(series):
    segments, offsets = Segments(series), []
    lags, scale, targets = laglayer.build_equivalent_design_matrix(
        segments.filled, segments.compute_origin_mask(48, 12), 48, 12
    )
    for model in (models.LagLayerModel(48, 12, 2).requires_grad_(False) for _ in range(2)):
        residuals = lags @ model.net.weight.T + scale * model.net.bias - targets
        mse = training.score(model, data.Windows(series.float(), 48, 12)).mse
        offsets.append(mse - residuals.square().sum().item() / 12)
    assert offsets[0] == pytest.approx(offsets[1], abs=1e-5)


@pytest.mark.parametrize("options", [{}, {"per_variable": True}, {"history_scale": False}])
def test_moment_solver_matches_the_accuracy_of_adam(series, options):
    solved, trained = (
        training.fit("laglayer", series, 1200, 12, lookback=48, recipe=recipe, **options)
        for recipe in (None, training.Recipe(solver="adam"))
    )
    assert solved.epochs == 0 < trained.epochs
    assert compute_validation_mse(solved, series) < 1.01 * compute_validation_mse(trained, series)


def test_adam_setting_selects_adam_or_raises(series):
    assert training.fit("laglayer", series, 1200, 12, recipe=training.Recipe(epochs=2)).epochs == 2
    with pytest.raises(ValueError, match="epochs is a setting for Adam"):
        training.fit(
            "laglayer", series, 1200, 12, recipe=training.Recipe(solver="moments", epochs=2)
        )
    with pytest.raises(ValueError, match=r"fits only auto, .* searchcast, laglayer"):
        training.fit("lagnet", series, 1200, 12, recipe=training.Recipe(solver="moments"))


def test_adam_setting_at_its_default_value_selects_adam():
    assert training.parse_fit_config("laglayer", 2, {"lookback": 8}).solver_name == "laglayer"
    assert training.parse_fit_config("laglayer", 2, {"epochs": 20}).solver_name == "adam"
    with pytest.raises(ValueError, match="epochs is a setting for Adam"):
        training.parse_fit_config("searchcast", 2, {"epochs": 20})


@pytest.mark.parametrize(
    ("settings", "solver", "cause"),
    [
        ({}, "moments", None),
        ({"patience": 5}, "adam", "patience"),  # its default value
        ({"epochs": 1}, "adam", "epochs"),
        ({"epochs": 1, "solver": "adam"}, "adam", None),
    ],
)
def test_evaluate_reports_the_solver_and_logs_an_implicit_switch(settings, solver, cause, caplog):
    config = training.parse_fit_config("laglayer", 2, settings | {"lookback": 4})
    result, _ = training.evaluate_model(config, data.generated(30, 1))
    assert (result.solver, result.epochs > 0) == (solver, solver == "adam")
    causes = [message.partition("only Adam uses ")[2].split(";")[0] for message in caplog.messages]
    assert causes == ([cause] if cause else [])
