import copy
import dataclasses
import itertools
import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from lagkernels import data, models, training
from lagkernels.models.searchcast import Cell, SearchResult, Setting
from lagkernels.training.solvers.moments import Segments
from lagkernels.training.solvers.searchcast import search
from lagkernels.training.solvers.searchcast.folds import Folds
from lagkernels.training.solvers.searchcast.trial import FactorSpec, MomentSpec, Trial
from python_tests.support import reference_searchcast as reference

DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]
PREPROCESSING_CASES = [
    *itertools.product(("local", "global"), ("standard", "robust"), ("none", "time", "frequency"))
]


def standardize_series(values):
    return (values - values.mean(0)) / values.std(0)


def generate_series(row_count=500, channel_count=3):
    return standardize_series(torch.tensor(data.generated(row_count, channel_count).to_numpy()))


def generate_sine_series(periods, row_count=600, noise=0.3):
    sines = torch.sin(
        2 * torch.pi * torch.arange(row_count).double()[:, None] / torch.tensor(periods)
    )
    return sines + noise * torch.randn_like(sines)


def generate_opposed_ar_series(pair_count, row_count=600):
    """AR(1) series with coefficients 0.9 and -0.9, which no pooled regression can fit."""
    x, coefficients = (
        torch.randn(row_count, 2 * pair_count).double(),
        torch.tensor([0.9, -0.9]).repeat(pair_count),
    )
    for t in range(1, row_count):
        x[t] += coefficients * x[t - 1]
    return standardize_series(x)


def fit_searchcast(series, horizon=6, validation_row_count=100, **options):
    return training.fit(
        "searchcast", series, len(series) - validation_row_count, horizon, **options
    ).model


def compute_forecast(model, series):
    return model(data.fill_forward(series)[None, -model.lookback :].float())[0].detach().double()


@pytest.mark.parametrize(("scope", "method", "noise"), PREPROCESSING_CASES)
@pytest.mark.parametrize("pooled", [True, False])
def test_trial_errors_match_materialized_windows(scope, method, noise, pooled):
    x = (generate_series(300, 2) * torch.tensor([1.0, 3.0])).T
    folds = Folds(Segments(x.T), models.SearchCast(20, 6, 2, step_group=4).search_space, 6, 300)
    trial = Trial(folds, [0, 1], pooled=pooled, shard_channels=False, progress=False)
    tails = (0,) if scope == "global" else (1, 4, 16) if noise == "none" else (4,)
    lookbacks = [4, 9, 20] if noise == "none" else [9]
    trial.score_settings(
        MomentSpec(20, scope, method, tails),
        [FactorSpec(lookbacks, penalty, noise, 0.4) for penalty in (1e-5, 1)],
    )
    assert len(trial.settings) == (2 if noise != "none" else 6 if scope == "global" else 14)

    for setting, errors in zip(trial.settings, trial.errors, strict=True):
        residuals = []
        for channels, fold_index in itertools.product([[0, 1]] if pooled else [[0], [1]], range(3)):
            train, validation, train_rows = folds.compute_masks(fold_index, 20, channels)
            scaling = torch.stack(
                [reference.compute_statistics(x[c, train_rows[0]], method) for c in channels]
            )
            history, target, indices = reference.build_windows(x[channels], train, 20, 6)
            predict = reference.fit_regression(
                history, target, scaling[indices], setting, [setting.penalty]
            )
            history, target, indices = reference.build_windows(x[channels], validation, 20, 6)
            residuals.append(predict(history, scaling[indices])[0] - target)
        mse_by_step = torch.cat(residuals).square().mean(0)
        assert_close(errors, torch.stack((mse_by_step[:4].mean(), mse_by_step[4:].mean())))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("scope", "method", "noise"), PREPROCESSING_CASES)
@pytest.mark.parametrize(
    "pooling_options", [{"pooled": True}, {"pooled": False}, {"series_group": 2}]
)
def test_forecast_matches_the_reference_regression_of_each_cell(
    device, scope, method, noise, pooling_options
):
    series = generate_series(300) * torch.tensor([1.0, 3.0, 0.5]) + 1
    options = {"scope": scope, "method": method, "noise": noise, "lookbacks": (6, 12)}
    options |= {"tail": (1, 5)} if scope == "local" else {}
    model = fit_searchcast(
        series.to(device), step_group=4, penalty=(0.01, 1), **options, **pooling_options
    )
    cells = model.search_result.cells
    x, actual = series[:200].T, compute_forecast(model.cpu(), series)
    steps = sorted(
        (c, step)
        for cell in cells
        for c in cell.series
        for step in range(cell.first_step, cell.last_step)
    )
    assert steps == [(c, step) for c in range(3) for step in (1, 2, 3, 5)]
    for cell in cells:
        setting, channels = cell.setting, cell.series
        assert (setting.scope, setting.method, setting.noise) == (scope, method, noise)
        max_lookback = max(
            other.setting.lookback
            for other in cells
            if (other.series, other.setting.window_lookback) == (channels, setting.window_lookback)
        )
        origin_mask = Segments(x[channels].T).compute_origin_mask(max_lookback, 6)
        history, target, indices = reference.build_windows(
            x[channels], origin_mask, max_lookback, 6
        )
        scaling = torch.stack([reference.compute_statistics(x[c], method) for c in channels])
        predict = reference.fit_regression(
            history, target, scaling[indices], setting, [setting.penalty]
        )
        expected = predict(series.T[channels], scaling)[0].T
        steps = slice(cell.first_step - 1, cell.last_step)
        assert_close(actual[steps, channels], expected[steps], atol=2e-5, rtol=0)


def test_folds_expand_without_training_on_validation_targets():
    folds = Folds(
        Segments(torch.randn(4000, 1)), models.SearchCast(2048, 10, 1).search_space, 10, 3000
    )
    spans = [
        [mask.nonzero()[[0, -1], 1].tolist() for mask in folds.compute_masks(i, 100, [0])]
        for i in range(3)
    ]
    assert spans == [
        [[99, 989], [999, 1995], [0, 999]],
        [[99, 1986], [1996, 2992], [0, 1996]],
        [[99, 2983], [2993, 3989], [0, 2993]],
    ]


def test_search_selects_pooled_or_per_series_regressions(monkeypatch):
    assert len(fit_searchcast(generate_sine_series([24] * 4)).weight) == 1
    assert len(fit_searchcast(generate_opposed_ar_series(2), horizon=2).weight) == 4
    monkeypatch.setattr(search, "_MAX_SAMPLED_SERIES", 3)
    assert len(fit_searchcast(generate_opposed_ar_series(2), horizon=2).weight) == 4
    assert fit_searchcast(generate_sine_series([24] * 4)).cells.series.tolist() == [[0, 1, 2, 3]]


def test_search_scores_long_lookbacks_only_if_the_error_decreases():
    pattern = torch.randn(500, 1).double().repeat(16, 1)
    model = fit_searchcast(pattern + 0.5 * torch.randn_like(pattern), horizon=1)
    assert model.lookback > 720
    random_walk_model = fit_searchcast(
        standardize_series(torch.randn(8000, 1).double().cumsum(0)), horizon=1
    )
    assert random_walk_model.error_by_lookback.index[-1] == 720


def test_cells_agree_with_error_by_lookback(capsys):
    model = fit_searchcast(generate_series(), horizon=30, lookback=50, progress=True)
    assert "validation MSE" in capsys.readouterr().err
    cells, errors = model.cells, model.error_by_lookback
    assert cells[["first_step", "last_step"]].to_numpy().tolist() == [[1, 24], [25, 30]]
    assert cells.lookback.max() == model.lookback <= errors.index.max() == 50
    assert errors.min().tolist() == pytest.approx(cells.validation_mse.tolist())
    assert errors.idxmin().tolist() == cells.lookback.tolist()


def test_model_supports_state_dict_deepcopy_and_export():
    model = fit_searchcast(
        generate_series(), method=("standard", "robust"), series_group=1, lookback=24
    )
    x = torch.randn(5, model.lookback, 3)
    loaded = models.build("searchcast", 2048, 6, 3)
    with pytest.raises(RuntimeError, match=r"no weights yet.*training\.fit"):
        loaded(torch.zeros(1, 2048, 3))
    loaded.load_state_dict(model.state_dict())
    batch = {0: torch.export.Dim("batch")}
    exported = torch.export.export(model, (x[:2],), dynamic_shapes=(batch,)).module()
    for equivalent in loaded, copy.deepcopy(model), exported:
        assert_close(equivalent(x), model(x))
    assert loaded.cells.equals(model.cells)
    assert_close(loaded.double()(x.double() + 1e6).float() - 1e6, model(x), atol=0.07, rtol=0)


def test_extra_state_keeps_the_stored_field_order():
    setting = Setting(
        window_lookback=12,
        lookback=8,
        scope="local",
        method="robust",
        tail=4,
        noise="time",
        sigma=0.2,
        penalty=0.1,
    )
    cell = Cell(series=[0, 1], first_step=1, last_step=6, setting=setting, validation_mse=0.5)
    result = SearchResult([cell], {8: [0.5]})
    model, loaded = models.SearchCast(16, 6, 2), models.SearchCast(16, 6, 2)
    model.set_search_result(result)
    state = model.state_dict()
    assert list(state) == ["weight", "by_statistic", "bias", "_extra_state"]
    assert json.loads(state["_extra_state"].numpy().tobytes()) == {
        "cells": [[[0, 1], 1, 6, [12, 8, "local", "robust", 4, "time", 0.2, 0.1], 0.5]],
        "curves": [[8, [0.5]]],
    }
    loaded.load_state_dict(state)
    assert loaded.search_result == result


def test_search_space_is_sorted_and_frozen():
    space = models.SearchCast(16, 6, 2, lookbacks=[8, 4, 8], tail=2).search_space
    assert (space.lookbacks, space.tails, space.min_lookback) == ((4, 8), (2,), 2)
    with pytest.raises(dataclasses.FrozenInstanceError):
        space.tails = (1,)


def test_refit_keeps_the_settings_and_uses_all_rows():
    series = generate_series()
    model = fit_searchcast(series, lookbacks=24, tail=4, penalty=0.1, noise="none")
    cells, initial_weight = model.cells, model.weight.clone()
    training.refit(model, series)
    expected = fit_searchcast(
        series, validation_row_count=0, lookbacks=24, tail=4, penalty=0.1, noise="none"
    )
    assert model.cells.equals(cells)
    assert_close(model.weight, expected.weight)
    assert not torch.allclose(model.weight, initial_weight)


@pytest.mark.parametrize("model", ["searchcast", "laglayer"])
@pytest.mark.parametrize("kind", ["constant", "periodic", "duplicated", "high", "spike"])
def test_moment_solvers_forecast_degenerate_series(model, kind):
    periodic, t = generate_sine_series([24], 900, noise=0), torch.arange(900.0).double()[:, None]
    values, tolerance = {
        "constant": (torch.full_like(t, 7.0), 1e-5),
        "periodic": (periodic, 0.01),
        "duplicated": (periodic.repeat(1, 3), 0.01),
        "high": (1e9 + 1e-2 * periodic, 1e-4),
        "spike": ((t == 300).double(), 0.01),
    }[kind]
    scaler = data.Scaler.fit(values[:700].numpy())
    series = torch.from_numpy(scaler.standardize_values(values[:-12].numpy()))
    actual = compute_forecast(training.fit(model, series, 700, 12).model, series)
    assert_close(
        torch.from_numpy(scaler.restore_units(actual.numpy())), values[-12:], atol=tolerance, rtol=0
    )


def test_forecast_resolves_a_small_cycle_on_a_steep_trend():
    values = torch.arange(1000.0).double()[:, None] + 0.5 * generate_sine_series(
        [10], 1000, noise=0
    )
    series = standardize_series(values)
    residual = compute_forecast(fit_searchcast(series[:-6]), series[:-6]) - series[-6:]
    assert residual.abs().max() * values.std() < 0.1


@pytest.mark.parametrize(
    "options", [{}, {"pooled": False}, {"series_group": 1}, {"scope": "global"}]
)
def test_fit_handles_missing_values_and_unequal_spans(options):
    clean = generate_sine_series([24] * 4, 900, noise=0)
    series = clean[:-6] + 0.05 * torch.randn(894, 4)
    series[torch.rand(894, 4) < 0.02] = torch.nan
    series[300:420, 0] = series[:500, 1] = series[700:, 2] = series[:800, 3] = torch.nan
    residual = compute_forecast(fit_searchcast(series, lookback=48, **options), series) - clean[-6:]
    assert residual[:, [0, 1, 3]].square().mean() < 0.03


@settings(max_examples=25)
@given(horizon=st.integers(1, 60), extra_row_count=st.integers(0, 40), channels=st.integers(1, 3))
def test_fit_accepts_the_minimum_row_count_that_it_reports(horizon, extra_row_count, channels):
    min_row_count = max(horizon + 1, 8)
    series = torch.randn(min_row_count + extra_row_count, channels).double()
    with pytest.raises(ValueError, match=f"needs {min_row_count} training rows"):
        fit_searchcast(series[: min_row_count - 1], horizon, validation_row_count=0)
    actual = compute_forecast(fit_searchcast(series, horizon, validation_row_count=0), series)
    assert actual.shape == (horizon, channels)
    assert actual.abs().max() < 20


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scope": "nearby"}, "scope is 'nearby'; expected one or more of: local, global"),
        ({"penalty": (1, 0)}, r"penalty is \(1, 0\); expected .* above 0"),
        ({"tail": 2.5}, "tail is 2.5; expected a whole number"),
        ({"noise": ()}, "noise is"),
        ({"lookbacks": 400}, "lookbacks has 400, but the series are too short"),
        ({"lookbacks": 48, "lookback": 24}, "lookbacks has 48, but lookback is 24"),
        ({"lookbacks": 8, "tail": 16}, "tail is 16; expected at most the lookback, 8"),
        ({"recipe": training.Recipe(epochs=3)}, "epochs is a setting for Adam"),
    ],
)
def test_fit_rejects_invalid_options_by_name(options, message):
    with pytest.raises(ValueError, match=message):
        fit_searchcast(generate_series(), **options)


@pytest.mark.parametrize(("row_count", "series_group"), [(20, None), (24, None), (30, 1)])
def test_search_selects_seasonal_naive_with_drift_for_two_seasons(row_count, series_group):
    torch.manual_seed(0)
    series = torch.randn(12, 2).repeat(5, 1) + torch.arange(60)[:, None] * torch.tensor([0.1, 0])
    history = series[:row_count].clone()
    history[1, 0] = torch.nan
    model = training.fit("searchcast", history, row_count, 14, series_group=series_group).model
    assert set(model.cells.scope) == {"seasonal"}
    torch.testing.assert_close(model(history[None, -model.lookback :])[0], series[row_count:][:14])


def test_search_selects_no_period_for_short_random_walks():
    walks = torch.randn(40, 6, generator=torch.Generator().manual_seed(0)).cumsum(0)
    model = training.fit("searchcast", walks, 40, 12).model
    assert set(model.cells.scope) == {"local"}


@pytest.mark.parametrize(("row_count", "start", "stop"), [(60, 54, 55), (60, 38, 39), (40, 25, 40)])
def test_search_selects_no_period_for_an_outlier_or_level_shift(row_count, start, stop):
    series = torch.randn(row_count, 1, generator=torch.Generator().manual_seed(0))
    series[start:stop] += 15
    model = training.fit("searchcast", series, row_count, 12).model
    assert set(model.cells.scope) == {"local"}
