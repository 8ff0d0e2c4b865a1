"""`lagkernels backtest`."""

import io
import json
from pathlib import Path

import pandas as pd
import pytest

from lagkernels import Forecaster, data
from lagkernels.training.shared_settings import distribute_settings
from python_tests.forecaster.test_backtest import generate_sales

COMMAND = "backtest", "sales.csv", "--horizon=4", "--origin-count=2", "--model=theta", "--id=store"


@pytest.fixture(autouse=True)
def _sales_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = generate_sales(**{"=1+$x^$": (0, 120), "007": (0, 120)})
    frame.loc[frame.store == "007", "sales"] = 5
    frame.to_csv("sales.csv", index=False)


def test_json_has_the_scores_of_the_library_and_null_for_an_undefined_one(run_cli):
    exit_status, stdout, stderr = run_cli(*COMMAND, "--json", "--per-series", "--level=50")
    assert exit_status == 0, stderr
    result = json.loads(stdout)
    expected = Forecaster("theta", horizon=4, id="store").backtest("sales.csv", 2, level=50).scores
    assert list(result["models"]) == ["theta", "seasonal-naive"]
    for row in expected.drop(columns="seconds").to_dict("records"):
        scores = result["models"][row.pop("model")]
        assert scores.pop("seconds") > 0
        assert scores == row
    assert result["series"]["007"]["theta"] == {"mae": 0, "rmse": 0, "mase": None, "coverage": 1}
    assert "origin 2 of 2: seasonal-naive" in stderr


def test_outputs_keep_names_as_text_and_the_file_is_read_once(run_cli, monkeypatch):
    paths, read_series = [], data.read_series
    monkeypatch.setattr(
        data, "read_series", lambda path, options: paths.append(path) or read_series(path, options)
    )
    exit_status, stdout, stderr = run_cli(*COMMAND, "-o", "o.csv", "--plot=o.svg", "--per-series")
    assert exit_status == 0, stderr
    assert paths == [Path("sales.csv")]
    forecasts = pd.read_csv("o.csv", dtype=str)
    assert list(forecasts)[:6] == ["time", "series", "origin", "step", "actual", "theta"]
    assert sorted(forecasts.series) == ["'=1+$x^$"] * 8 + ["007"] * 8
    assert "=1+$x^$" in Path("o.svg").read_text()
    rows = [line.split() for line in stdout.splitlines()]
    assert ["007", "theta", "0.000", "0.000", "-", "100.0%"] in rows
    assert [row[0] for row in rows[-3:]] == ["model", "theta", "seasonal-naive"]


def test_csv_on_standard_output_moves_the_scores_to_standard_error(run_cli):
    _, stdout, stderr = run_cli(*COMMAND, "-o", "-", "--max=50")
    assert pd.read_csv(io.StringIO(stdout))[["theta", "seasonal-naive"]].max().tolist() == [50, 50]
    assert "90% coverage" in stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--plot=sales.csv"], "cannot plot to sales.csv"),
        (["-o", "./sales.csv"], "sales.csv is an input"),
        (["-o", "out.xlsx"], "name a .csv file"),
        (["--set=depth=2"], "model 'theta' has no setting 'depth'"),
        (["--set=lagnet.depth=2"], "is for the model 'lagnet'"),
        (["--epochs=2"], "epochs is a setting for Adam"),
        (["-o", "old.csv", "--origin-count=29"], "too short"),
    ],
)
def test_error_leaves_all_files_unchanged(arguments, message, run_cli, tmp_path):
    Path("old.csv").write_text("old")
    contents = {path: path.read_bytes() for path in tmp_path.iterdir()}
    exit_status, stdout, stderr = run_cli(*COMMAND, *arguments)
    assert (exit_status, stdout) == (1, "")
    assert message in stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == contents


def test_each_setting_goes_to_the_models_that_take_it():
    settings = {"LagNet.Epochs": 1, "epochs": 2, "Depth": 3, "periods": 7, "lookback": 30}
    names = ["auto", "LagNet", "linear", "lagnet", "seasonal-naive"]
    assert distribute_settings(names, settings | {"linear": {"lookback": 9}}) == {
        "auto": {"periods": 7, "lookback": 30},
        "lagnet": {"epochs": 1, "depth": 3, "lookback": 30},
        "linear": {"epochs": 2, "lookback": 9},
        "seasonal-naive": {"periods": 7},
    }
