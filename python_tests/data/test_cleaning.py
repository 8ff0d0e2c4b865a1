import numpy as np
import pandas as pd
import pytest
import torch

from lagkernels import data
from lagkernels.data.anomalies import remove_anomalies
from lagkernels.data.gap_filling import fill_gaps
from lagkernels.data.seasonality import select_periods

NAN = float("nan")


def generate_noise(row_count, series_count=1):
    return torch.from_numpy(np.random.default_rng(0).normal(size=(series_count, row_count)))


@pytest.mark.parametrize(
    ("frequency", "expected"),
    [
        *(("min", (60, 1440)), ("15min", (96, 672)), ("h", (24, 168)), ("D", (7, 365))),
        *(("B", (5, 261)), ("W", (52,)), ("MS", (12,)), ("QS", (4,)), ("YS", ())),
    ],
)
def test_calendar_periods_follow_the_frequency(frequency, expected):
    index = pd.date_range("2000-01-03", periods=40, freq=frequency)
    assert data.read_series(pd.Series(np.arange(40.0), index)).calendar_periods == expected


@pytest.mark.parametrize("period", [2, 5, 24, 100])
def test_select_periods_detects_a_period_without_a_calendar(period):
    series = 3 * torch.cos(2 * torch.pi * torch.arange(800) / period) + generate_noise(800)
    assert select_periods(series, ()) == (period,)


def test_select_periods_drops_calendar_periods_that_do_not_fit():
    assert select_periods(generate_noise(300), (24, 168)) == (24,)
    assert select_periods(generate_noise(340), (24, 168)) == (24, 168)
    assert select_periods(generate_noise(340), (24, 168), max_period=100) == (24,)


def test_remove_anomalies_keeps_legitimate_large_changes():
    series, rows = generate_noise(156, 5), torch.arange(156)
    series[0, 20::52] += 100  # recurs at the period
    series[1, ::10] += 100  # is frequent
    series[2] = 1.1**rows
    series[3] = (rows % 17 == 0) * (1 + 9 * (rows == 68))  # is intermittent
    series[4, -3:] += torch.tensor([40, 90, 150])  # starts a trend
    assert remove_anomalies(series, (52,)).values is series


def test_remove_anomalies_finds_runs_and_shifts_beside_gaps():
    noise = generate_noise(200)
    series = noise.clone()
    series[0, 50:52], series[0, 52:60] = 500, NAN
    series[0, 120:] += 100
    values, outlier_mask, shift_mask = remove_anomalies(series, ())
    assert outlier_mask.nonzero()[:, 1].tolist() == [50, 51]
    assert shift_mask.nonzero()[:, 1].tolist() == [120]
    assert (values - noise - 100).nan_to_num().abs().max() < 4


def test_fill_gaps_continues_season_and_trend():
    rows = torch.arange(60.0)
    expected = torch.stack([10 * (rows % 5) + rows, rows])
    series = expected.clone()
    series[:, :2] = series[:, 20:23] = series[:, 40] = NAN
    filled = fill_gaps(series, (5,))
    torch.testing.assert_close(filled[:, 2:], expected[:, 2:])
    assert filled[:, :2].isnan().all()
    assert not fill_gaps(series, (5,), fill_start=True).isnan().any()
    assert fill_gaps(series, (5,), max_length=2)[0].isnan().nonzero()[:, 0].tolist() == [
        0,
        1,
        20,
        21,
        22,
    ]
