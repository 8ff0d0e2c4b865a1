import json
from pathlib import Path

import pandas as pd
import pytest

from lagkernels import data
from lagkernels.utils import plotting

COMMON_TABLES = {
    "jacobian",
    "jacobian-magnitude",
    "importance",
    "errors",
    "spectrum",
    "autocorrelation",
}
FAST_OPTIONS = "--horizon=4", "--lookback=8", "--device=cpu"


@pytest.fixture
def run_explain(run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data.generated(200, 2).set_axis(["=1+1", "_$a^$"], axis=1).to_csv("series.csv")
    return lambda *arguments: run_cli("explain", "series.csv", *FAST_OPTIONS, *arguments)


@pytest.fixture
def disable_rendering(monkeypatch):
    """Rendering takes most of the time."""
    monkeypatch.setattr(plotting, "render_figure", lambda draw, path: b"")


def list_stems(output_directory, suffix):
    return {path.stem for path in Path(output_directory).glob(f"*.{suffix}")}


def test_explain_analyzes_the_model_that_evaluate_scores(run_explain, run_cli):
    options = "--model=laglayer", "--set=per_variable=true", "--seed=2"
    code, out, _ = run_explain(*options)
    output_directory = Path("series-laglayer-4")
    assert code == 0
    assert (
        list_stems(output_directory, "csv")
        == list_stems(output_directory, "png")
        == COMMON_TABLES | {"matrix", "scales"}
    )
    assert all(path.read_bytes().startswith(b"\x89PNG") for path in output_directory.glob("*.png"))
    mse = json.loads(run_cli("evaluate", "series.csv", *FAST_OPTIONS, *options, "--json")[1])["mse"]
    assert json.loads((output_directory / "explanation.json").read_text())["mse"] == mse
    assert pd.read_csv(output_directory / "errors.csv")["mse"].mean() == pytest.approx(
        mse, rel=1e-5
    )
    assert f"test MSE {mse:.4f}" in out
    assert list(pd.read_csv(output_directory / "importance.csv")) == ["position", "'=1+1", "_$a^$"]
    matrix = pd.read_csv(output_directory / "matrix.csv", index_col="step")
    assert (list(matrix.index), list(map(int, matrix))) == ([1, 2, 3, 4], list(range(-7, 1)))


@pytest.mark.parametrize(
    ("options", "model_tables"),
    [
        (
            ("--model=tstruct", "--set=patch=2", "--set=depth=2", "--set=bases=1", "--epochs=1"),
            {"structures", "priors"},
        ),
        (
            ("--model=searchcast", "--set=step_group=2", "--set=scope=local,global"),
            {"settings", "lookbacks", "error-by-lookback"},
        ),
    ],
    ids=["tstruct", "searchcast"],
)
def test_explain_writes_model_specific_plots_despite_missing_values(
    run_explain, monkeypatch, options, model_tables
):
    table = pd.read_csv("series.csv", index_col=0)
    table.iloc[::9, 0] = table.iloc[:40, 1] = None
    table.to_csv("series.csv")
    draw = plotting.render_figure
    monkeypatch.setattr(
        plotting,
        "render_figure",
        lambda f, path: draw(f, path) if path.stem in model_tables else b"",
    )
    assert run_explain("-o", "out", *options)[0] == 0
    assert list_stems("out", "png") - {"matrix"} == COMMON_TABLES | model_tables
    for name in model_tables | {"jacobian", "errors"}:
        assert pd.read_csv(f"out/{name}.csv").notna().all(axis=None)
        assert "\n=" not in Path(f"out/{name}.csv").read_text().replace(",", "\n")


@pytest.mark.usefixtures("disable_rendering")
def test_explain_replaces_earlier_output_and_keeps_other_files(run_explain):
    run_explain("-o", "deep/out", "--epochs=1")
    Path("deep/out/notes.csv").write_text("mine")
    assert run_explain("-o", "deep/out", "--epochs=1", "--model=linear")[0] == 0
    assert list_stems("deep/out", "csv") == COMMON_TABLES | {"matrix", "notes"}


@pytest.mark.usefixtures("disable_rendering")
def test_explain_resolves_the_output_directory(run_explain, run_cli, monkeypatch):
    monkeypatch.setenv("HOME", str(Path("home").resolve()))
    run_explain("--model=laglayer", "--output=~/why")
    for year in 2023, 2024:
        data.generated(60, 1).to_csv(f"sales.{year}.csv.gz")
        run_cli("explain", f"sales.{year}.csv.gz", *FAST_OPTIONS, "--model=laglayer")
    directories = {str(path.parent) for path in Path().rglob("explanation.json")}
    assert directories == {"home/why", "sales.2023-laglayer-4", "sales.2024-laglayer-4"}


@pytest.mark.parametrize(
    ("existing_name", "output", "message"),
    [
        ("errors.csv", ".", "errors.csv is not from an earlier explanation"),
        ("explanation.json", ".", "explanation.json is not from an earlier explanation"),
        ("out", "out", "out is a file"),
        ("out", "out/below", "out is a file"),
    ],
)
def test_explain_overwrites_no_other_file(run_explain, existing_name, output, message):
    Path(existing_name).write_text("[]")
    code, _, err = run_explain("-o", output)
    assert (code, Path(existing_name).read_text()) == (1, "[]")
    assert message in err
    assert "epoch" not in err


@pytest.mark.parametrize(
    "table", [data.generated(21, 1), data.generated(60, 2) * 0], ids=["short", "constant"]
)
@pytest.mark.usefixtures("disable_rendering")
def test_explain_skips_analyses_with_insufficient_rows(run_explain, table):
    table.to_csv("series.csv")
    assert run_explain("-o", "out", "--horizon=1", "--epochs=1")[0] == 0
    assert "spectrum" not in list_stems("out", "csv")
    assert pd.read_csv("out/jacobian.csv").notna().all(axis=None)
