import json
import resource
from pathlib import Path

import numpy as np
import pytest
import torch

from lagkernels import data, models, reproduction, training

ROOT = Path(__file__).parents[2]
RECIPE = """
horizons = [2, 4]
lookback = 8
epochs = 1
batch_size = 64

[sets.Here]
maps = [2, 3]
published.lagnet = [0.5, 1.5]

[sets.absent]
lookback = 16
published.lagnet = [1, 2]
"""


@pytest.fixture
def run_reproduce(run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("sets").mkdir()
    # Reversed, so that a run which sorts the rows gets another score.
    data.generated(200, 2)[::-1].to_csv("sets/here.csv.gz")

    def run_command(*arguments, recipe=RECIPE):
        Path("recipe.toml").write_text(recipe)
        return run_cli("reproduce", "recipe.toml", "--data=sets", "--device=cpu", *arguments)

    return run_command


def read_records():
    return [json.loads(line) for line in Path("results.jsonl").read_text().splitlines()]


def test_every_shipped_recipe_cell_builds_its_model():
    cells = reproduction.read_recipes([ROOT / "models/recipes"])
    assert {cell.model for cell in cells} == set(models.MODELS) - {
        "linear",
        "auto",
        "theta",
        "seasonal-naive",
    }
    for cell in cells:
        config = training.parse_fit_config(cell.model, cell.horizon, cell.settings)
        assert cell.split == ("ett" if cell.data.startswith("ETT") else "70/10/20")
        lookback = config.resolve_settings()["lookback"]
        with torch.device("meta"):
            model = models.build(cell.model, lookback, cell.horizon, 2, **config.options)
        assert (model.lookback, model.horizon) == (lookback, cell.horizon)


def test_table_shows_evaluated_and_published_scores(run_reproduce):
    exit_status, stdout, stderr = run_reproduce("--seed=3")
    table, recipe = data.generated(200, 2)[::-1], training.Recipe(epochs=1, batch_size=64)
    fit_options = {"lookback": 8, "recipe": recipe, "seed": 3, "device": "cpu"}
    short_mse = training.evaluate(table, "lagnet", 2, maps=2, **fit_options)[0].mse
    long_mse = training.evaluate(table, "lagnet", 4, maps=3, **fit_options)[0].mse
    mean = (short_mse + long_mse) / 2
    scores = (
        f"{short_mse:.3f} / 0.500 | {long_mse:.3f} / 1.500 | {mean:.3f} / 1.000 | {mean - 1:+.1%}"
    )
    assert exit_status == 0
    assert f"| lagnet | Here | {scores} |" in stdout
    assert "Seed 3, on" in stdout
    assert "Results cover 2 of the 4 recipe cells." in stdout
    assert "absent" not in stdout
    assert "no file for absent" in stderr
    assert all(min(record["cpu_seconds"], record["threads"]) > 0 for record in read_records())


def test_seeds_reuse_records_and_report_mean_and_standard_deviation(run_reproduce):
    run_reproduce("--seed=2")
    exit_status, stdout, stderr = run_reproduce("--seed=1", "--seeds=3")
    scores = {(run["horizon"], run["seed"]): run["mse"] for run in read_records()}
    assert (exit_status, len(read_records())) == (0, 6)
    assert "4/4: lagnet on Here at horizon 4, seed 3" in stderr
    mse = np.array([[scores[horizon, seed] for seed in (1, 2, 3)] for horizon in (2, 4)])
    assert len(np.unique(mse)) == 6
    for values, published in (mse[0], 0.5), (mse[1], 1.5), (mse.mean(0), 1):
        assert f"| {values.mean():.3f} ± {values.std(ddof=1):.3f} / {published:.3f} |" in stdout
    assert "over seeds 1 to 3" in stdout


def test_table_marks_cells_with_fewer_seeds(run_reproduce, run_cli):
    run_reproduce("--horizon=2", "--seeds=2")
    run_reproduce("--horizon=4")
    first, second, third = (run["mse"] for run in read_records())
    stdout = run_cli("reproduce", "recipe.toml", "--seeds=2")[1]
    mean = ((first + second) / 2 + third) / 2
    assert f"/ 0.500 | {third:.3f} / 1.500 (1 seed) | {mean:.3f} / 1.000 |" in stdout


def test_interrupt_loses_only_the_running_cell(run_reproduce, monkeypatch, run_cli):
    evaluate, horizons = training.evaluate_model, []

    def evaluate_with_interrupt(config, table, **keywords):
        horizons.append(config.horizon)
        if len(horizons) == 2:
            raise KeyboardInterrupt
        return evaluate(config, table, **keywords)

    monkeypatch.setattr(training, "evaluate_model", evaluate_with_interrupt)
    assert run_reproduce()[0] == 130
    partial_table = run_cli("reproduce", "recipe.toml")[1]
    assert "| data | 2 | mean |" in partial_table
    assert "Results cover 1 of the 4" in partial_table
    assert run_reproduce()[1] == run_reproduce()[1]
    assert horizons == [2, 4, 4]


def test_runner_reruns_only_changed_settings_or_seeds(run_reproduce):
    run_reproduce()
    Path("results.jsonl").write_text(Path("results.jsonl").read_text().strip())  # no final newline
    run_reproduce(recipe=RECIPE.replace("[2, 3]", "[2, 5]").replace("0.5,", "0.6,"))
    run_reproduce("--seed=1", "--horizon=2", "--on=HERE")
    assert "overridden: maps=1." in run_reproduce("--set=maps=1", "--horizon=4")[1]
    runs = [(run["horizon"], int(run["settings"]["maps"]), run["seed"]) for run in read_records()]
    assert runs == [(2, 2, 0), (4, 3, 0), (4, 5, 0), (2, 2, 1), (4, 1, 0)]


def test_runner_keeps_one_record_per_data_checksum(run_reproduce):
    path = Path("sets/here.csv.gz")
    original, first_table = path.read_bytes(), run_reproduce("--horizon=2")[1]
    data.generated(200, 3).to_csv(path)
    _, second_table, progress = run_reproduce("--horizon=2")
    assert "its stored result is stale" in progress
    assert f"| {read_records()[1]['mse']:.3f} / 0.500 |" in second_table != first_table
    path.write_bytes(original)
    assert run_reproduce("--horizon=2")[1] == first_table
    assert len(read_records()) == 2


@pytest.mark.parametrize("change", ["version", "option default", "recipe default"])
def test_code_change_marks_a_cell_stale_until_rerun(run_reproduce, run_cli, monkeypatch, change):
    run_reproduce("--horizon=2")
    assert "stale" not in run_cli("reproduce", "recipe.toml")[1]
    if change == "version":
        monkeypatch.setattr("lagkernels.reproduction.provenance.version", lambda _: "99")
    elif change == "option default":
        monkeypatch.setitem(models.LagNet.__init__.__kwdefaults__, "depth", 3)
    else:
        monkeypatch.setitem(training.recipe._RECIPES, "lagnet", training.Recipe(patience=9))
    assert "/ 0.500 (stale) |" in run_cli("reproduce", "recipe.toml")[1]
    assert "stale" not in run_reproduce("--horizon=2")[1]
    assert len(read_records()) == 2


def test_runner_reruns_for_force_another_device_or_no_checksum(run_reproduce, run_cli):
    run_reproduce("--horizon=2")
    (record,) = read_records()
    run_reproduce("--horizon=2", "--force")
    assert len(read_records()) == 2
    unverified = {name: value for name, value in record.items() if name != "data_sha256"}
    for stored in record | {"device_type": "cuda"}, unverified:
        Path("results.jsonl").write_text(json.dumps(stored))
        run_reproduce("--horizon=2")
        assert len(read_records()) == 2
    assert "needs --data" in run_cli("reproduce", "recipe.toml", "--force")[2]


@pytest.mark.parametrize("written_bytes", [3, 100])
def test_write_error_names_the_file_and_the_next_run_resumes(run_reproduce, written_bytes):
    run_reproduce("--horizon=2")
    path, limits = Path("results.jsonl"), resource.getrlimit(resource.RLIMIT_FSIZE)
    cell, size_limit = (
        reproduction.read_recipes([Path("recipe.toml")])[1],
        path.stat().st_size + written_bytes,
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_limit, limits[1]))
    try:
        with pytest.raises(OSError, match=r"too large: 'results\.jsonl'"):
            reproduction.ResultStore(path).append_record(cell, 0, {})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.stat().st_size == size_limit
    exit_status, _, notices = run_reproduce()
    assert exit_status == 0
    assert "the last line of results.jsonl is an incomplete record" in notices
    assert [record["horizon"] for record in read_records()] == [2, 4]


def test_runner_continues_after_a_failed_cell(run_reproduce):
    exit_status, stdout, stderr = run_reproduce(
        recipe=RECIPE.replace("lookback = 8", "lookback = [500, 8]")
    )
    assert (exit_status, [record["horizon"] for record in read_records()]) == (1, [4])
    assert "| data | 4 | mean |" in stdout
    assert "too short" in stderr


def test_table_leaves_unmeasured_cells_empty(run_reproduce, run_cli):
    Path("sets/absent.csv.gz").write_bytes(Path("sets/here.csv.gz").read_bytes())
    run_reproduce("--on=Here", "--horizon=2")
    run_reproduce("--on=absent", "--horizon=4")
    stdout = run_cli("reproduce", "recipe.toml")[1]
    assert "/ 0.500 |  |" in stdout
    assert "| absent |  |" in stdout
    assert (
        run_cli("reproduce", "recipe.toml", "--seed=9")[1]
        == "Results cover 0 of the 4 recipe cells.\n"
    )


def test_duplicate_cells_require_a_variant(run_reproduce):
    Path("copy.toml").write_text(RECIPE.replace("[2, 3]", "[1, 1]"))
    assert "lagnet on Here at horizon 2 is defined twice" in run_reproduce("copy.toml")[2]
    Path("copy.toml").write_text('variant = "narrow"' + Path("copy.toml").read_text())
    stdout = run_reproduce(".", "--horizon=2")[1]  # the directory lists recipe.toml a second time
    assert (stdout.count("| Here |"), len(read_records())) == (2, 2)


@pytest.mark.parametrize(
    ("change", "option", "message"),
    [
        (("[2, 3]", "[2, 3, 4]"), "--seed=0", "maps of Here has 3 values"),
        (("maps", "mops"), "--seed=0", "no setting 'mops'"),
        (("horizons", "horizon"), "--seed=0", "needs its horizons"),
        (("published.lagnet", "published"), "--seed=0", "needs its scores"),
        (("0.5", "0"), "--seed=0", "expected a number above 0"),
        (("sets.", "set."), "--seed=0", "such as [sets.ETTh1]"),
        (("= 8", "="), "--seed=0", "cannot read recipe.toml"),
        (("Here", "There"), "--seed=0", "no file named after a data set"),
        (("", ""), "--seeds=0", "--seeds is 0; expected at least 1"),
        (("", ""), "--model=tstruct", "no model tstruct; they have lagnet"),
        (("", ""), "--results=recipe.toml", "line 2 of recipe.toml is not a result"),
    ],
)
def test_reproduce_rejects_invalid_input_before_running(run_reproduce, change, option, message):
    exit_status, stdout, stderr = run_reproduce(option, recipe=RECIPE.replace(*change))
    assert (exit_status, stdout) == (1, "")
    assert message in stderr
    assert Path("recipe.toml").read_text() == RECIPE.replace(*change)
    assert not Path("results.jsonl").exists()


def test_documented_table_matches_the_recorded_runs(run_cli):
    results_option = "--results", ROOT / "docs/results.jsonl"
    exit_status, table, _ = run_cli("reproduce", ROOT / "models/recipes", *results_option)
    assert exit_status == 0
    assert "| lagnet | ETTh1 |" in table
    assert table in (ROOT / "docs/results.md").read_text(encoding="utf-8")
