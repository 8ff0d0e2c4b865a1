"""On the public series in the directory that LAGKERNELS_DATA names."""

import json

import pytest

from lagkernels.data import compute_split_boundaries, read_table


@pytest.mark.parametrize(
    ("model", "parameters", "limit"),
    [("lagnet", 3544, 0.397), ("laglayer", 479, 0.397), ("tstruct", 309_728, 0.350)],
)
def test_etth1_reaches_the_papers_score(data_directory, run_cli, model, parameters, limit):
    options = f"--model {model} --horizon 96 --split ett --device cpu --json".split()
    code, out, _ = run_cli("evaluate", data_directory / "ETTh1.csv.gz", *options)
    assert code == 0
    result = json.loads(out)
    assert (result["backend"], result["windows"], result["parameters"]) == ("cpu", 2785, parameters)
    assert result["mse"] <= limit


def test_searchcast_reaches_the_papers_score(data_directory, run_cli):
    options = "--model searchcast --horizon 96 --split ett --as-is --device cpu --json"
    code, out, _ = run_cli("evaluate", data_directory / "ETTh1.csv.gz", *options.split())
    assert code == 0
    assert json.loads(out)["mse"] <= 0.369


def test_ett_split_scales_its_boundaries_for_ettm(data_directory):
    index = read_table(data_directory / "ETTm1.csv.gz").index
    assert compute_split_boundaries("ett", index, 96, 96) == (34_560, 46_080, 57_600)
