"""The BDS statistic against statsmodels 0.15, its pairwise definition and known processes."""

import math
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lagkernels import data, diagnostics, models
from lagkernels.diagnostics.plots import PLOTS
from lagkernels.utils.plotting import render_figure

T = np.arange(500.0)


def compute_pairwise_bds(x):
    observed = x[np.isfinite(x)]
    radius, count = 1.5 * observed.std(ddof=1), len(observed)

    def compute_neighbor_fraction(points):
        neighbor_mask = np.abs(points[:, None] - points).max(-1) < radius
        return neighbor_mask[np.triu_indices(len(points), 1)].mean()

    pairs = np.column_stack([x[:-1], x[1:]])
    pairs = pairs[np.isfinite(pairs).all(1)]
    row_sums = (np.abs(observed[:, None] - observed) < radius).sum(1)
    k = (row_sums**2 - 3 * row_sums + 2).sum() / (count * (count - 1) * (count - 2))
    std = 2 * abs(k - compute_neighbor_fraction(observed[:, None]) ** 2)
    effect = compute_neighbor_fraction(pairs) - compute_neighbor_fraction(pairs[:, 1:]) ** 2
    return math.sqrt(len(pairs)) * effect / std


def generate_logistic_map(row_count):
    """Deterministic, with no linear autocorrelation."""
    x = np.full(row_count, 0.3)
    for row in range(1, row_count):
        x[row] = 4 * x[row - 1] * (1 - x[row - 1])
    return x


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (np.sin(T * T), -0.556119243324604),
        (np.sin(T) + np.sin(T * T), -4.458311597346875),
        (np.round(2 * np.sin(T / 3) + np.sin(T * T)), 38.95535011049585),
    ],
    ids=["chirp", "sine", "ties"],
)
def test_bds_statistic_matches_statsmodels(values, expected):
    assert diagnostics.compute_bds_statistic(values) == pytest.approx(expected, rel=1e-9)


@settings(max_examples=30)
@given(st.sampled_from([32, 33, 34, 64, 65, 150]), st.sampled_from([0, 0.2]), st.integers(0, 999))
def test_bds_statistic_matches_the_pairwise_definition(count, missing_fraction, seed):
    generator = np.random.default_rng(seed)
    x = generator.standard_t(3, count).round(seed % 3)
    x[generator.random(count) < missing_fraction] = math.nan
    assert diagnostics.compute_bds_statistic(x) == pytest.approx(compute_pairwise_bds(x), abs=1e-8)


def test_bds_statistic_is_standard_normal_for_independent_values():
    samples = np.random.default_rng(0).normal(size=(200, 1000))
    statistics = [diagnostics.compute_bds_statistic(x) for x in samples]
    assert (np.mean(statistics), np.std(statistics)) == pytest.approx((0, 1), abs=0.2)


@pytest.mark.parametrize("values", [[], [1, 2], [3] * 9, [math.nan] * 9, [1, math.nan, 2] * 2])
def test_bds_statistic_is_nan_for_degenerate_values(values):
    assert math.isnan(diagnostics.compute_bds_statistic(values))


def test_bds_statistic_rejects_a_matrix():
    with pytest.raises(ValueError, match=r"shape \[3, 3\]; expected \[n\]"):
        diagnostics.compute_bds_statistic(np.eye(3))


def test_bds_statistic_uses_linear_memory():
    x = np.random.default_rng(0).normal(size=200_000)
    tracemalloc.start()
    try:
        statistic = diagnostics.compute_bds_statistic(x)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert abs(statistic) < 4
    assert peak_bytes < 40 * x.nbytes


def test_bds_test_scores_the_first_and_last_step_of_each_series():
    series = torch.randn(600, 3).cumsum(0)
    series[:, 1], series[150:, 2] = 5, math.nan
    windows = data.Windows(series, 4, 3)
    actual = diagnostics.run_bds_test(lambda x: x[:, -1:].expand(-1, 3, -1), windows)
    walk = series[3:, 0]
    expected = {
        f"step {step}": compute_pairwise_bds((walk[step:] - walk[:-step])[:594].double().numpy())
        for step in (1, 3)
    }
    assert actual.loc[0].to_dict() == pytest.approx(expected)
    assert abs(expected["step 1"]) < 3 < expected["step 3"]
    assert actual.loc[1:].isna().all(axis=None)


@pytest.mark.parametrize("horizon", [1, 2])
def test_explain_detects_nonlinear_dependence_in_residuals(horizon, tmp_path):
    noise = np.random.default_rng(0).normal(size=800)
    table = pd.DataFrame({"noise": noise, "chaos": generate_logistic_map(800), "constant": 0.0})
    model = models.build("dlinear", 8, horizon, 3)
    torch.nn.utils.vector_to_parameters(torch.zeros(999), model.parameters())
    windows = data.Windows(torch.tensor(table.to_numpy()).float(), 8, horizon)
    tables, findings = diagnostics.explain(model, table, windows)
    statistics = tables["bds"]["step 1"]
    assert (list(statistics.index), tables["bds"].shape[1]) == (["noise", "chaos"], horizon)
    assert abs(statistics["noise"]) < 3
    assert statistics["chaos"] > 5
    assert findings["bds"]["median"]["step 1"] == pytest.approx(statistics.mean())
    image = render_figure(lambda figure: PLOTS["bds"](figure, tables["bds"]), tmp_path / "a.svg")
    assert b"chaos" in image
