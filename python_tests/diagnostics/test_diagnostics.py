"""Each analysis against a known answer or a direct implementation of its formula."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from lagkernels import data, diagnostics, models, training
from lagkernels.diagnostics.seasonal_adjustment import compute_stl_season, iterate_adjustments

GRADIENT_MODEL_NAMES = [name for name, spec in models.MODELS.items() if spec.supports_adam]


def build_random_model(name, lookback=16, horizon=3, channels=2, **options):
    options |= {"patch": 4, "width": 8} if name == "tstruct" else {}
    model = models.build(name, lookback, horizon, channels, **options).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return model


@pytest.mark.parametrize("name", GRADIENT_MODEL_NAMES)
def test_mean_jacobian_matches_autograd_with_no_cross_series_terms(name, monkeypatch):
    monkeypatch.setattr(diagnostics.sensitivity, "_TRACES_PER_PASS", 8)  # 2 steps, and then 1
    model, windows = build_random_model(name), data.Windows(torch.randn(20, 2), 16, 3)
    history, _ = next(windows.iterate_batches(2))
    full_jacobian = torch.stack(
        [torch.autograd.functional.jacobian(model, x[None]) for x in history]
    )
    within_series = full_jacobian[:, 0, :, :, 0].diagonal(dim1=2, dim2=4)
    assert_close(within_series.abs().sum(), full_jacobian.abs().sum())
    with torch.no_grad():
        jacobian, magnitude = diagnostics.mean_jacobian(model.train(), windows)
    assert_close(jacobian, within_series.mean((0, 3)))
    assert_close(magnitude, within_series.abs().mean((0, 3)))
    assert model.training
    assert all(p.requires_grad and p.grad is None for p in model.parameters())


@pytest.mark.parametrize(
    ("name", "options"),
    [("linear", {}), ("laglayer", {"per_variable": True}), ("dlinear", {}), ("dlaglayer", {})],
)
def test_effective_matrix_reproduces_the_forecast(name, options):
    model, x = build_random_model(name, **options), torch.randn(16, 2) + 3
    # Biases, and RevIN's deviation, are the same for x and -x.
    expected = (model(x[None]) - model(-x[None]))[0].T / 2
    assert_close((diagnostics.effective_matrix(model) @ x.T[..., None])[..., 0], expected)


def test_jacobian_and_errors_ignore_an_entirely_missing_series():
    series, two_series_model, one_series_model = (
        torch.randn(40, 2),
        build_random_model("lagnet"),
        build_random_model("lagnet", channels=1),
    )
    one_series_model.load_state_dict(two_series_model.state_dict())
    series[:, 1] = series[-9:-4, 0] = math.nan
    both_windows, single_windows = data.Windows(series, 16, 3), data.Windows(series[:, :1], 16, 3)
    assert_close(
        diagnostics.mean_jacobian(two_series_model, both_windows),
        diagnostics.mean_jacobian(one_series_model, single_windows),
    )
    errors = diagnostics.error_by_step(two_series_model, both_windows)
    assert errors.notna().all(axis=None)
    pd.testing.assert_frame_equal(
        errors, diagnostics.error_by_step(one_series_model, single_windows), rtol=1e-4
    )


def test_explain_recovers_the_autoregressive_lag_of_each_series():
    values = np.random.default_rng(0).normal(size=(3000, 2))
    for row in range(12, len(values)):
        values[row] += 0.9 * values[[row - 12, row - 5], [0, 1]]
    table = pd.DataFrame(values, columns=["twelve", "five"])
    options = {"scope": "global", "noise": "none", "series_group": 1, "step_group": 1}
    _, model = training.evaluate(table, "searchcast", 2, lookbacks=[2, 5, 12], **options)
    *_, test = data.split_windows(table, "70/10/20", model.lookback, 2, model.weight.device)
    tables, findings = diagnostics.explain(model, table, test)
    assert set(tables["importance"]["twelve"].nlargest(2).index) == {-11, -10}
    assert set(tables["importance"]["five"].nlargest(2).index) == {-4, -3}
    pd.testing.assert_frame_equal(tables["jacobian"], tables["matrix"], atol=1e-5)
    assert tables["settings"].loc["twelve", "lookback"].tolist() == [12, 12]
    assert findings["power_law"]["exponent_by_series"]["twelve"] == pytest.approx(0, abs=1e-9)
    assert tables["error-by-lookback"][1].idxmin() == 12


def test_inapplicable_analyses_return_none_or_empty():
    assert diagnostics.effective_matrix(build_random_model("lagnet")) is None
    assert diagnostics.learned_structures(build_random_model("tstruct", mixer="linear")) is None
    assert diagnostics.scale_profiles(build_random_model("linear")).empty
    assert diagnostics.power_law([96, 97], [2048, 1]) is None


def test_history_importance_averages_magnitudes_over_steps():
    matrix = torch.tensor([[1.0, 0, -4], [-1, 0, 2]])
    assert diagnostics.history_importance(matrix).tolist() == [1, 0, 3]


def test_scale_profiles_average_magnitudes_over_variables():
    model = build_random_model("laglayer", 3, 2, per_variable=True, horizon_scale=False)
    model.net.beta.data = torch.tensor([[1.0, 2, 3], [-1, 4, 5]])
    rows = diagnostics.scale_profiles(model).to_numpy().tolist()
    assert rows == [["net", "beta", 1, 1], ["net", "beta", 2, 3], ["net", "beta", 3, 4]]


def test_error_by_step_matches_the_naive_error_on_linear_trends():
    ramps = torch.arange(300.0)[:, None] * torch.tensor([1, 3])
    errors = diagnostics.error_by_step(
        lambda x: x[:, -1:].expand(-1, 3, -1), data.Windows(ramps, 4, 3)
    )
    assert errors.to_dict("list") == {"mse": [5, 20, 45], "mae": [2, 4, 6]}


def test_learned_structures_returns_bases_and_softmax_priors():
    model = build_random_model("tstruct", depth=2, bases=2)
    mixer = model.layers[1].mixer
    mixer.prior.data = torch.tensor([[0, 0], [0, math.log(3)]])
    bases, priors = diagnostics.learned_structures(model)
    assert torch.equal(bases[1], mixer.bases)
    assert_close(priors[1], torch.tensor([[0.5, 0.5], [0.25, 0.75]]))


@settings(max_examples=10)
@given(st.integers(2, 5), st.integers(2, 4), st.integers(2, 30), st.integers(2, 12))
def test_patch_spectra_match_the_paper_equations(patch_count, patch, window_count, channel_count):
    lookback = patch_count * patch
    series = torch.randn(lookback + window_count - 1, channel_count).cumsum(0)
    x = series.double().unfold(0, lookback, 1)
    x = ((x - x.mean(-1, True)) / x.std(-1, keepdim=True)).unflatten(-1, (patch_count, patch))
    x = x / x.norm(dim=-1, keepdim=True)
    rows = (x @ x.mT).flatten(-2)
    rows = rows / rows.norm(dim=-1, keepdim=True)
    spectra = diagnostics.patch_spectra(series, lookback, patch)
    for axis, stacked in ("windows", rows.transpose(0, 1)), ("series", rows):
        energy = torch.linalg.svdvals(stacked).square().mean(0)
        expected, actual = energy / energy.sum(), spectra[axis, "real"]
        assert_close(actual.energy, expected[: len(actual.energy)], atol=1e-5, rtol=0)
        assert actual.kappa == len(expected) / (
            1 + int((expected.cumsum(0) >= 0.95).int().argmax())
        )


def test_patch_spectra_skip_missing_and_constant_series():
    series = torch.tensor([1.0, -1, 1, -1, 1, 1, -1, -1]).repeat(40)[:, None] * torch.ones(4)
    series[:, 1], series[:, 2], series[::50, 3] = 0.1, math.nan, math.nan
    spectra = diagnostics.patch_spectra(series, 48, 8)
    # The period is the patch, so all windows have the same matrix, shuffled or not.
    assert [spectra["windows", source].kappa for source in ("real", "shuffled")] == [36, 36]
    assert spectra["windows", "gaussian"].kappa < 4
    assert spectra["series", "real"].kappa == 2
    assert diagnostics.patch_spectra(series[:, 1:3], 48, 8) == {}
    with pytest.raises(ValueError, match="fits in the 320 rows"):
        diagnostics.patch_spectra(series)


def test_kappa_on_etth1_matches_the_published_values(data_directory):
    table = data.read_table(data_directory / "ETTh1.csv.gz", as_is=True)
    kappas = [s.kappa for s in diagnostics.patch_spectra(torch.tensor(table.to_numpy())).values()]
    assert kappas == pytest.approx([5.59, 2.80, 2.61, 1.75, 1.17, 1.00], rel=0.02)


def test_power_law_recovers_factor_and_exponent():
    horizons = np.array([24, 48, 96, 720])
    assert diagnostics.power_law(horizons, 30 * horizons**-0.4) == pytest.approx((30, -0.4))


@settings(max_examples=10)
@given(st.integers(30, 90), st.integers(1, 100))
def test_autocorrelation_matches_pearson_on_observed_pairs(row_count, lags):
    table = data.generated(row_count, 3).reset_index(drop=True) + 1e6
    table.iloc[::7, 0] = table.iloc[:12, 1] = math.nan
    expected = [
        pd.Series([x.corr(x.shift(lag), min_periods=8) for _, x in table.items()]).mean()
        for lag in range(1, lags + 1)
    ]
    actual = diagnostics.autocorrelation(table.assign(constant=0.1, missing=math.nan), lags)
    assert list(actual) == ["raw"]
    assert actual["raw"].tolist() == pytest.approx(expected, abs=1e-6, nan_ok=True)


def test_autocorrelation_removes_calendar_cycles():
    index = pd.date_range("2024-01-01", periods=168 * 40, freq="h")
    noise = np.random.default_rng(0).normal(size=len(index))
    # Noise, the daily cycle and the weekly cycle each have a variance of 1.
    daily, weekly = (2**0.5 * np.sin(2 * np.pi * np.arange(len(index)) / n) for n in (24, 168))
    actual = diagnostics.autocorrelation(pd.DataFrame(noise + daily + weekly, index), 168).loc[168]
    expected = {"raw": 2 / 3, "without daily cycle": 1 / 2, "without weekly cycle": 0}
    expected["without harmonics"] = 0
    # STL removes the daily cycle, and with it part of the noise.
    assert 0.45 < actual.pop("without STL season") < 0.65
    assert actual.to_dict() == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize(
    ("row_count", "period", "expected"),
    [
        (29, 7, [0.1233095202, 1.0457123601, 0.6671101687]),
        (500, 24, [-0.9640792292, -0.3031317826, -0.4379072651]),
    ],
)
def test_stl_season_matches_statsmodels(row_count, period, expected):
    t = np.arange(float(row_count))
    season = compute_stl_season(np.sin(t) + np.sin(t * t), period)
    assert season[[0, row_count // 2, -1]].tolist() == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    ("frequency", "zone", "period"), [("h", "Europe/Berlin", 24), ("B", None, 5), ("MS", None, 12)]
)
def test_stl_adjustment_removes_a_growing_cycle_with_gaps(frequency, zone, period):
    index = pd.date_range("2024-04-01", periods=40 * period, freq=frequency, tz=zone)
    t = np.arange(len(index))
    cycle = (1 + t / len(t)) * np.sign(np.sin(2 * np.pi * (t + 0.25) / period))
    table = pd.DataFrame({"complete": cycle, "gaps": cycle, "missing": math.nan}, index)
    table.iloc[50:53, 1] = math.nan
    adjusted = dict(iterate_adjustments(table))
    assert all(variant.isna().equals(table.isna()) for variant in adjusted.values())
    stl_std = adjusted.pop("without STL season").std().max()
    assert stl_std < 0.1 < 0.25 < min(variant.std().min() for variant in adjusted.values())


def test_explain_reports_the_autocorrelation_at_lag_720():
    table, windows = data.generated(1500, 2), data.Windows(torch.randn(20, 2), 16, 3)
    tables, findings = diagnostics.explain(build_random_model("linear"), table, windows)
    expected = tables["autocorrelation"].loc[720].to_dict()
    assert findings["autocorrelation"] == {"lag": 720, "correlation": expected}
    assert "without STL season" in expected
    assert "bds" not in tables.keys() | findings.keys()
