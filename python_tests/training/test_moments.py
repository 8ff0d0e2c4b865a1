import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from lagkernels.models.searchcast import Setting
from lagkernels.training.solvers.moments import (
    Segments,
    center_moments,
    compute_frequency_noise,
    compute_window_moments,
    window_sums,
)
from lagkernels.training.solvers.moments.normalization import create_local_feature_function
from python_tests.support import reference_searchcast as reference

DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]


@pytest.mark.parametrize("device", DEVICES)
@settings(max_examples=60)
@given(
    channels=st.integers(1, 4),
    lookback=st.integers(1, 20),
    horizon=st.integers(1, 9),
    extra_row_count=st.integers(0, 90),
    origin_density=st.sampled_from([0.0, 0.5, 0.95, 1.0]),
    method=st.sampled_from(["standard", "robust"]),
    data=st.data(),
)
def test_window_moments_match_materialized_windows(
    monkeypatch, device, channels, lookback, horizon, extra_row_count, origin_density, method, data
):
    monkeypatch.setattr(window_sums, "_CHUNK_VALUES", 100)
    monkeypatch.setattr(window_sums, "_CHUNK_BOUNDARIES", 7)
    tail, lag_count = sorted(data.draw(st.integers(1, lookback)) for _ in range(2))
    x = (
        torch.randn(channels, lookback + horizon + extra_row_count, dtype=torch.float64).cumsum(1)
        / 3
    )
    mask = torch.rand(x.shape) < origin_density
    mask[:, -horizon:] = False
    compute_features = create_local_feature_function(method, [1, tail])
    moments = compute_window_moments(
        x.to(device), mask.to(device), lookback, horizon, compute_features
    )

    history, target, _ = reference.build_windows(x, mask, lookback, horizon)
    assert moments.window_count == len(history)
    if not len(history):
        assert not any(field.any() for field in moments)
        return
    design, center, _ = reference.normalize_history(
        history, None, Setting(0, lag_count, "local", method, tail, "", 0, 0)
    )
    design, target = torch.cat((design[:, :-1].flip(1), design[:, -1:]), 1), target - center
    expected = design.T @ design, design.T @ target, target.square().sum(0)
    assert_close(
        center_moments(moments, lag_count, 2), expected, atol=1e-7, rtol=1e-9, check_device=False
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("size", [1, 2, 7, 12])
def test_frequency_noise_matches_the_monte_carlo_mean(device, size):
    rows = torch.randn(5, size, dtype=torch.float64).cumsum(1)
    noise_gram = compute_frequency_noise((rows.T @ rows).to(device)).cpu()
    assert_close(noise_gram, reference.compute_noise_gain(rows, "frequency"))
    factors = 1 + torch.randn(40_000, 5, size // 2 + 1, dtype=torch.float64)
    noisy = torch.fft.irfft(torch.fft.rfft(rows) * factors, size).flatten(0, 1)
    assert (noisy.T @ noisy / 40_000 - rows.T @ rows - noise_gram).norm() < 0.03 * noise_gram.norm()


def test_origin_mask_excludes_long_gaps_and_rows_outside_the_span():
    series = torch.arange(300.0)[:, None].repeat(1, 3)
    series[50:53, 0] = series[150:180, 0] = series[:100, 1] = series[298:, 1] = series[:, 2] = (
        torch.nan
    )
    segments = Segments(series)
    assert segments.filled[0, 49:54].tolist() == [49, 49, 49, 49, 53]
    assert (segments.spans.tolist(), segments.compute_median_span()) == ([300, 198, 0], 300)
    origins = [row.nonzero()[:, 0].tolist() for row in segments.compute_origin_mask(10, 5)]
    assert origins == [[*range(9, 145), *range(189, 295)], [*range(109, 293)], []]


def test_origin_mask_allows_gaps_that_occur_in_every_window():
    working_hours = torch.randn(240, 1).where(torch.arange(240)[:, None] % 24 < 8, torch.nan)
    assert Segments(working_hours).compute_origin_mask(24, 8).sum() == 224 - 31


def test_diagonal_scan_matches_the_row_loop():
    matrix = torch.randn(7, 12, dtype=torch.float64)
    expected = window_sums._sum_diagonals_by_row(matrix.clone())
    assert torch.equal(window_sums._sum_diagonals_by_scan(matrix), expected)
