import json
import re
import signal
import subprocess
import sys

import pytest
import torch

from lagkernels import data, models, training
from lagkernels.cli import demo_benchmark
from lagkernels.nn import LagLayer
from lagkernels.ops.common import backends

FAST_OPTIONS = "--horizon", 4, "--lookback", 8, "--epochs", 1, "--device", "cpu"


@pytest.fixture
def input_path(tmp_path):
    data.generated(200, 2).to_csv(tmp_path / "series.csv")
    return tmp_path / "series.csv"


def test_evaluate_json_is_the_only_standard_output(run_cli, input_path):
    options = "--set", "depth=3", "--set=maps=2", "--set=Per-Variable=true", "--json"
    options += ("--set=backend=reference",)
    code, out, err = run_cli("evaluate", input_path, *FAST_OPTIONS, *options)
    result = json.loads(out)
    assert (code, result["backend"], result["windows"], result["epochs"]) == (0, "reference", 37, 1)
    assert result["parameters"] == 2 * (2 * 23 + 4 * 15 + 2 * 15 + 5 * 4)
    assert min(result["mse"], result["mae"], result["seconds"]) > 0
    assert "epoch 1/1" in err


def get_cli_mse(run_cli, input_path, *options):
    return json.loads(run_cli("evaluate", input_path, *FAST_OPTIONS, *options, "--json")[1])["mse"]


def test_evaluate_reports_the_mean_and_deviation_over_seeds(run_cli, input_path):
    first, second = (get_cli_mse(run_cli, input_path, f"--seed={seed}") for seed in (3, 4))
    mean, std = (first + second) / 2, abs(first - second) / 2**0.5
    arguments = "evaluate", input_path, *FAST_OPTIONS, "--seed=3", "--seeds=2"
    result = json.loads(run_cli(*arguments, "--json")[1])
    assert [run["mse"] for run in result["runs"]] == [first, second]
    assert (result["mse"], result["mse_std"]) == pytest.approx((mean, std))
    assert f"seeds 3 to 4\ntest MSE {mean:.4f} ± {std:.4f}" in run_cli(*arguments)[1]


@pytest.mark.parametrize(
    ("options", "recipe_fields", "keywords"),
    [
        ("--seed=1", {}, {"seed": 1}),
        ("--set=batch_size=64", {"batch_size": 64}, {}),
        ("--set=max_batch_size=2", {"max_batch_size": 2}, {}),
        ("--set=learning_rate=0.01", {"learning_rate": 0.01}, {}),
        ("--set=maps=2", {}, {"maps": 2}),
        ("--noise=0.5", {}, {"test_noise": training.Noise(0.5)}),
        (
            "--noise=1 --noise-strength=2 --seed=3",
            {},
            {"test_noise": training.Noise(1, 2, 3), "seed": 3},
        ),
    ],
)
def test_evaluate_options_match_the_python_api(
    run_cli, input_path, options, recipe_fields, keywords
):
    recipe = training.Recipe(epochs=1, **recipe_fields)
    expected, _ = training.evaluate(
        data.read_table(input_path),
        "lagnet",
        4,
        lookback=8,
        recipe=recipe,
        device="cpu",
        **keywords,
    )
    assert (
        get_cli_mse(run_cli, input_path, *options.split())
        == expected.mse
        != get_cli_mse(run_cli, input_path)
    )


def test_evaluate_score_is_independent_of_dates_and_zero_noise(run_cli, input_path):
    expected = get_cli_mse(run_cli, input_path)
    assert get_cli_mse(run_cli, input_path, "--noise=0.5", "--noise-strength=0") == expected
    data.generated(200, 2).to_csv(input_path, index=False)
    assert get_cli_mse(run_cli, input_path) == expected
    data.generated(200, 2)[::-1].to_csv(input_path)
    assert (
        get_cli_mse(run_cli, input_path) == expected != get_cli_mse(run_cli, input_path, "--as-is")
    )


def test_help_lists_every_model(run_cli):
    help_text = re.sub(r"\s", "", run_cli("forecast", "--help")[1])
    assert ",".join(models.MODELS) in help_text


def test_evaluate_logs_notices_to_standard_error(run_cli, input_path):
    data.generated(200, 2).reset_index(drop=True).to_csv(input_path, index_label="n")
    _, out, err = run_cli("evaluate", input_path, *FAST_OPTIONS)
    assert "of 2 series" in out
    assert "note: column 'n' counts rows" in err


def test_evaluate_accepts_the_reported_row_count(run_cli, input_path):
    arguments = "evaluate", input_path, "--horizon", 96, "--epochs", 1
    code, _, err = run_cli(*arguments)
    assert code == 1
    data.generated(int(re.search(r"needs (\d+) rows", err)[1]), 2).to_csv(input_path)
    assert run_cli(*arguments)[0] == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--model lagnot", "expected one of"),
        ("--model linear --set depth=2", "no setting 'depth'"),
        ("--horizon 0", "horizon is 0"),
        ("--horizon soon", "--horizon"),
        ("--lookback 0", "lookback is 0"),
        ("--set maps=-1", "maps is -1"),
        ("--set batch_size=0", "batch_size is 0"),
        ("--seed -1", "seed is -1"),
        ("--split 50/50", "split is '50/50'"),
        ("--split ett", "needs 14400 rows"),
        ("--device abacus", "device is 'abacus'"),
        ("--device cuda:99", "device is 'cuda:99'"),
        ("--set backend=abacus", "backend is 'abacus'"),
        ("--noise-strength 1", "needs --noise"),
        ("--set huber_weight=0.5", "huber_weight has no effect"),
        ("--set learning_rate=1e6", "diverged"),
    ],
)
def test_evaluate_rejects_an_invalid_option(run_cli, input_path, options, message):
    code, out, err = run_cli("evaluate", input_path, *FAST_OPTIONS, *options.split())
    assert (code != 0, out) == (True, "")
    assert message in err


@pytest.mark.parametrize("name", ["missing.csv", "", "binary.csv", "binary.csv.bz2"])
def test_evaluate_rejects_an_unreadable_file(run_cli, tmp_path, name):
    if name.startswith("binary"):
        (tmp_path / name).write_bytes(bytes(range(256)))
    code, out, err = run_cli("evaluate", tmp_path / name, *FAST_OPTIONS)
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert str(tmp_path / name) in err


def test_sigint_exits_with_130(input_path):
    arguments = map(
        str, ("evaluate", input_path, *FAST_OPTIONS, "--epochs", 10**6, "--set=learning_rate=1e-6")
    )
    with subprocess.Popen(
        [sys.executable, "-m", "lagkernels", *arguments],
        stderr=subprocess.PIPE,
        text=True,
        # A background pytest ignores SIGINT, and the child would inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        next(line for line in process.stderr if line.startswith("epoch"))
        process.send_signal(signal.SIGINT)
        err = process.stderr.read()
    assert process.returncode == 130
    assert err.endswith("interrupted\n")
    assert "Traceback" not in err


def test_info_lists_versions_and_backends(run_cli):
    from lagkernels import _native

    code, out, _ = run_cli("info")
    assert code == 0
    assert torch.__version__ in out
    assert re.search(f"instruction set +{_native.get_instruction_sets()[0]}", out)
    for name in backends.BACKEND_NAMES:
        assert (backends.get_unavailable_reason(name) or "ready") in re.search(
            f"end {name}.*", out
        )[0]


def test_demo_reports_scores_and_timings(run_cli, monkeypatch):
    table = data.generated(2000, 2)
    monkeypatch.setattr(data, "generated", lambda: table)
    monkeypatch.setattr(demo_benchmark, "SHAPES", [(8, 1, 96), (8, 2, 100)])
    code, out, _ = run_cli("demo")
    assert code == 0
    assert "generated data" in out
    lagnet, *naive = map(float, re.findall(r"^(?:LagNet|naive).*? (\d\.\d{3}) ", out, re.M))
    assert lagnet < min(naive)
    assert len(re.findall(r"ms +[\d.]+x$", out, re.M)) == 2


def test_demo_benchmark_rejects_wrong_values(monkeypatch):
    monkeypatch.setattr(LagLayer, "forward", lambda _, x: x)
    with pytest.raises(RuntimeError, match=r"differs from nn\.Linear"):
        demo_benchmark.time_forward(2, 1, 8, torch.device("cpu"))
