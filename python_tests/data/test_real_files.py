"""The public files in the directory LAGKERNELS_DATA need no read option except `missing`."""

import pandas as pd
import pytest

from lagkernels.data import ReadOptions, read_series, read_table

MARKERS = {"weather.csv.gz": -9999, "messy/AirQualityUCI.csv": -200}


@pytest.mark.parametrize(
    ("name", "shape", "step", "expected_next"),
    [
        ("ETTh1.csv.gz", (17_420, 7), "1 hour", "2018-06-26 20:00"),
        ("ETTm2.csv.gz", (69_680, 7), "15 minutes", "2018-06-26 20:00"),
        ("beijing_air.csv.gz", (35_064, 132), "1 hour", "2017-03-01"),
        ("exchange_rate.csv.gz", (7588, 8), "1 day", "2010-10-11"),
        ("m4_hourly.csv.gz", (1008, 414), "1 step", 1008),
        ("national_illness.csv.gz", (966, 7), "1 week", "2020-07-07"),
        ("solar_last_10608_rows.csv.gz", (10_608, 137), "10 minutes", "2007-01-01"),
        ("weather.csv.gz", (52_704, 21), "10 minutes", "2021-01-01 00:10"),
        ("messy/AirQualityUCI.csv", (9357, 13), "1 hour", "2005-04-04 15:00"),
        ("messy/ILINet.csv", (1305, 11), "1 week", "2022-10-16"),
        ("messy/pjm_in_zone_long.csv", (8784, 5), "1 hour", "2024-10-01 04:00Z"),
        ("messy/web_visits_dayfirst.csv", (421, 1), "1 day", "2021-08-26"),
    ],
)
def test_real_file_has_expected_shape_step_and_end(
    data_directory, name, shape, step, expected_next
):
    dataset = read_series(data_directory / name, ReadOptions(missing=MARKERS.get(name, ())))
    assert (dataset.table.shape, dataset.step) == (shape, step)
    assert dataset.ends == [shape[0]] * shape[1]
    assert dataset.future(1)[0] == (
        expected_next if step == "1 step" else pd.Timestamp(expected_next)
    )
    assert dataset.table.min(axis=None) > -200


def test_as_is_gives_the_benchmark_shape_of_weather(data_directory):
    assert read_table(data_directory / "weather.csv.gz", as_is=True).shape == (52_696, 21)
