import io
import os
import re
import socket
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from lagkernels import Forecaster, data, training
from lagkernels.forecaster.plots import draw_forecast


@pytest.fixture
def run_forecast(run_cli, tmp_path, monkeypatch):
    """Runs the command in a directory that holds in.csv."""
    monkeypatch.chdir(tmp_path)
    frame = data.generated(200, 3).set_axis(["load", "$x_{$ €", "c"], axis=1)
    frame.rename_axis("date").to_csv("in.csv")
    return partial(run_cli, "forecast")


def parse_csv(text):
    return pd.read_csv(io.StringIO(text))


def forbid_training(monkeypatch):
    monkeypatch.setattr(training, "fit_model", lambda *_, **__: pytest.fail("fit_model was called"))


def test_forecast_writes_to_standard_output_or_files(run_forecast):
    code, out, err = run_forecast("in.csv", "--horizon", 5, "--level", 90)
    assert (code, out) == (0, data.to_csv(Forecaster(horizon=5).fit("in.csv").predict(level=90)))
    assert out.startswith("date,load,load-lo-90,load-hi-90,$x_{$ €,")
    assert out.splitlines()[1].startswith("2020-01-09")
    assert "5 steps, 3 series" in err
    code, empty_output, _ = run_forecast(
        "in.csv", "--horizon=5", "--level=90", "-o", "o.csv", "--plot=p.svg"
    )
    assert (code, empty_output, Path("o.csv").read_text("utf-8")) == (0, "", out)
    assert all(text in Path("p.svg").read_text("utf-8") for text in ("$x_{$ €", "history", "90%"))
    assert sorted(os.listdir()) == ["in.csv", "o.csv", "p.svg"]


def test_clean_file_prints_one_line_with_the_validation_result(run_forecast):
    code, _, err = run_forecast("in.csv", "--horizon", 5, "--level", 90)
    (line,) = err.splitlines()
    assert code == 0
    assert re.fullmatch(
        r"auto, .* 3 series: .*%; period 24; validation MAE 0\.\d\d of seasonal naive", line
    )


def test_quantiles_and_bounds_are_written_and_bounds_are_saved(run_forecast):
    options = "in.csv", "--value=load", "--quantile=0.9", "--quantile=0.025"
    _, out, err = run_forecast(*options, "--horizon=24", "--min=-0.2", "--max=0.1", "--save=m")
    values = parse_csv(out).set_index("date")
    assert list(values) == ["load", "load-q-2.5", "load-q-90"]
    assert (values.min(axis=None), values.max(axis=None)) == (-0.2, 0.1)
    assert "forecast clipped at the bounds: 'load'" in err
    assert run_forecast(*options, "--load=m")[1] == out
    assert parse_csv(run_forecast(*options, "--load=m", "--min=-inf")[1]).load.min() < -0.2


def test_plot_limits_the_panel_count():
    from matplotlib.figure import Figure

    result = Forecaster("laglayer", horizon=1).fit(data.generated(40, 50)).forecast(level=80)
    draw_forecast(result, figure := Figure())
    assert (len(figure.axes), figure.get_suptitle()) == (12, "12 of 50 series")
    history, future = figure.axes[-1].lines
    assert figure.axes[-1].get_title("left") == "generated 50"
    assert history.get_ydata()[-1] == result.dataset.table.iloc[-1, -1]
    assert future.get_ydata()[-1] == result.values[-1, -1]


@pytest.mark.parametrize(
    ("times", "expected_time", "notice"),
    [
        (pd.bdate_range(end="2024-05-31", periods=60), "2024-06-03", "5 a week"),
        (pd.date_range(end="2024-12-01", periods=60, freq="MS"), "2025-01-01", ""),
        (pd.date_range(end="2024-03-31", periods=60).delete(30), "2024-04-01", "1 missing step"),
        (pd.date_range(end="2024-03-31", periods=60)[np.r_[:31, 30:60]], "2024-04-01", "repeated"),
        (
            pd.date_range(end="2024-10-27 12:00", periods=60, freq="h", tz="Europe/Berlin"),
            "2024-10-27 13:00+01:00",
            "",
        ),
    ],
    ids=["weekdays", "months", "gap", "repeat", "clock change"],
)
def test_forecast_continues_the_calendar(run_forecast, times, expected_time, notice):
    pd.DataFrame({"when": times, "y": np.sin(times.day_of_year + times.hour)}).to_csv(
        "a.csv", index=False
    )
    code, out, err = run_forecast("a.csv", "--horizon", 2)
    assert (code, pd.Timestamp(parse_csv(out).when[0])) == (0, pd.Timestamp(expected_time))
    assert notice in err


def test_forecast_numbers_steps_without_dates(run_forecast):
    data.generated(60, 2).to_csv("a.csv", index=False)
    actual = parse_csv(run_forecast("a.csv", "--horizon", 2)[1])
    assert list(actual) == ["step", "generated 1", "generated 2"]
    assert list(actual.step) == [60, 61]


def test_load_forecasts_new_rows_without_training(run_forecast, monkeypatch):
    rows = pd.read_csv("in.csv", parse_dates=["date"])
    rows.loc[[50, 198], "load"] = -200
    rows[:150].to_csv("old.csv", index=False)
    rows[["c", "date", "load", "$x_{$ €"]].to_csv("new.csv", index=False, date_format="%H %d%m%Y")
    Path("lagnet.toml").write_text("depth = 3\nepochs = 5\n")
    fit_options = (
        "--horizon=4",
        "--model=LagNet",
        "--config=lagnet.toml",
        "--epochs=1",
        "--missing=-200",
    )
    code, first, _ = run_forecast("old.csv", *fit_options, "--save", "m", "--level", 90)
    saved = Forecaster.load("m")
    assert (code, saved.settings) == (0, {"depth": 3, "epochs": 1})

    forbid_training(monkeypatch)
    assert run_forecast("old.csv", "--load", "m", "--level", 90)[1] == first
    matching_options = f"--lookback={saved.model.lookback}", "--set=maps=4"
    assert (
        run_forecast("old.csv", *fit_options, *matching_options, "--load", "m", "--level", 90)[1]
        == first
    )
    actual = parse_csv(run_forecast("new.csv", "--load", "m", "--date-format", "%H %d%m%Y")[1])
    assert list(actual) == ["date", "c", "load", "$x_{$ €"]
    np.testing.assert_allclose(
        actual.load, saved.predict(rows.replace(-200, np.nan)).load, rtol=1e-5
    )
    for option in (
        *("--horizon=5", "--model=searchcast", "--lookback=9", "--seed=1", "--missing=-1"),
        *("--set=depth=2", "--set=maps=2", "--epochs=20"),
    ):
        code, out, err = run_forecast("old.csv", "--load", "m", option)
        assert (code, out, "but the saved model has" in err) == (1, "", True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-o link.csv", "is an input"),
        ("--save=~/in.csv", "is an input"),
        ("--load m --save m", "is an input"),
        ("-o a --save ./a", "another output"),
        ("--plot nowhere/a.png", "no directory"),
        ("--plot a.txt", "ending in .png"),
        ("-o a.xlsx", "plain CSV"),
        ("--level 0.9", "such as 90"),
        ("--quantile 90", "such as 0.9"),
        ("--min 5 --max 1", "minimum below the maximum"),
        ("--set series_group=1", "--model searchcast"),
        ("--epochs 3", "a setting for Adam"),
        ("--set seed=1", "no setting 'seed'"),
        ("--horizon 100000", "past the limit"),
        ("--horizon 300", "needs 301 rows"),
        ("--load in.csv", "not a saved forecaster"),
        ("--load nothing", "No such file"),
    ],
)
def test_forecast_rejects_invalid_options_before_training(
    run_forecast, monkeypatch, options, message
):
    forbid_training(monkeypatch)
    monkeypatch.setenv("HOME", os.getcwd())
    Path("link.csv").symlink_to("in.csv")
    code, out, err = run_forecast("in.csv", "--horizon", 4, *options.split())
    assert (code, out, message in err) == (1, "", True)
    assert sorted(os.listdir()) == ["in.csv", "link.csv"]


def test_interval_does_not_take_the_name_of_a_series(run_forecast):
    pd.DataFrame({"y": np.sin(np.arange(60)), "y-lo-90": 7}).to_csv("a.csv", index=False)
    _, output, errors = run_forecast("a.csv", "--horizon", 1, "--level", 90)
    assert output.startswith("step,y,y-lo-90 (2),y-hi-90,y-lo-90,y-lo-90-lo-90,")
    assert parse_csv(output)["y-lo-90"][0] == 7
    assert "is called 'y-lo-90 (2)'" in errors


def test_forecast_preserves_the_scale_of_tiny_values(run_forecast):
    values = np.sin(np.arange(100.0))
    pd.DataFrame({"y": values * 1e-170}).to_csv("a.csv", index=False)
    actual = parse_csv(run_forecast("a.csv", "--horizon", 3)[1]).y * 1e170
    np.testing.assert_allclose(actual, np.sin(np.arange(100.0, 103)), atol=0.05)


def test_forecast_requires_horizon(run_forecast):
    code, _, err = run_forecast("in.csv")
    assert (code, "--horizon" in err) == (2, True)


def test_interrupt_preserves_existing_files(run_forecast, monkeypatch):
    def raise_interrupt(_):
        raise KeyboardInterrupt

    Path("o.csv").write_text("earlier")
    monkeypatch.setattr(os, "fsync", raise_interrupt)
    code, _, err = run_forecast("in.csv", "--horizon", 2, "-o", "o.csv", "--save", "m")
    assert (code, err.splitlines()[-1]) == (130, "interrupted")
    assert (sorted(os.listdir()), Path("o.csv").read_text()) == (["in.csv", "o.csv"], "earlier")


def test_two_processes_match_one_and_only_rank_0_writes(run_forecast):
    runs = [], ["--model=searchcast"], ["--model=lagnet", "--epochs=2", "--set=batch_size=16"]
    runs = [["in.csv", "--horizon=6", "--level=90", "--device=cpu", *run] for run in runs]
    with ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in runs]
        ports = [str(server.getsockname()[1]) for server in servers]
    # All runs in each process, so that torch is imported only twice.
    script = (
        "import os\nfrom lagkernels.cli import app\n"
        f"for os.environ['MASTER_PORT'], run in zip({ports}, {runs}):\n"
        "    app(['forecast', *run, '--save', os.environ['RANK']], standalone_mode=False)"
    )
    group_environment = os.environ | {
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", script],
            env=group_environment | {"RANK": rank},
            stdout=subprocess.PIPE,
        )
        for rank in "01"
    ]
    try:
        first, second = (process.communicate(timeout=300)[0].decode() for process in processes)
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]
    assert (second, sorted(os.listdir())) == ("", ["0", "in.csv"])
    for run, shared in zip(runs, first.split("date,")[1:], strict=True):
        expected = parse_csv(run_forecast(*run)[1])
        pd.testing.assert_frame_equal(parse_csv(f"date,{shared}"), expected, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "options", "expected_time"),
    [
        ("messy/AirQualityUCI.csv", ["--missing", -200], "2005-04-04 15:00"),
        ("messy/web_visits_dayfirst.csv", [], "2021-08-26"),
        ("messy/ILINet.csv", [], "2022-10-16"),
    ],
)
def test_forecast_of_real_files_is_dated_and_competitive_with_naive(
    data_directory, run_forecast, name, options, expected_time
):
    code, out, _ = run_forecast(data_directory / name, "--horizon", 7, "--lookback", 64, *options)
    assert (code, pd.Timestamp(parse_csv(out).iloc[0, 0])) == (0, pd.Timestamp(expected_time))
    values = parse_csv(out).iloc[:, 1:]
    history = data.read_table(data_directory / name, missing=options[1:])[values.columns]
    assert (abs(values - history.mean()) < 2 * (history.max() - history.min())).all(axis=None)

    # Out of sample, from the last 10 origins that are one horizon apart.
    forecaster, errors = Forecaster(horizon=7, lookback=64).fit(history[:-70]), []
    for origin in range(len(history) - 70, len(history), 7):
        forecasts = (
            forecaster.forecast(history[:origin]).values,
            history[:origin].ffill().to_numpy()[-1],
        )
        errors.append([abs(history[origin:][:7] - y) / history.std() for y in forecasts])
    mae, naive_mae = np.nanmean(errors, axis=(0, 2, 3))
    assert mae < 1.1 * naive_mae


def test_load_compares_the_solver_and_accepts_default_settings(run_forecast):
    run_forecast("in.csv", "--horizon=2", "--model=laglayer", "--save=m")
    assert (
        run_forecast("in.csv", "--load=m", "--set=solver=moments", "--set=per_variable=no")[0] == 0
    )
    code, _, err = run_forecast(
        "in.csv", "--load=m", "--epochs=20"
    )  # the default, but only for Adam
    assert (code, "solver is 'adam', but the saved model has 'moments'" in err) == (1, True)
