"""Users' text stays text in the output, and incomplete output is an error."""

import csv
import io
import os
import resource
import subprocess
import sys

import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from lagkernels.data import to_csv


@settings(max_examples=60)
@given(
    name=st.text('a1 ,"=+@\t\r\n\x00\x1b\x9b', min_size=1, max_size=6),
    dtype=st.sampled_from([object, "string", "category", "utf8[pyarrow]"]),
)
@example(name="a\r=1+1", dtype=object)
@example(name="=1+1", dtype="utf8[pyarrow]")
def test_csv_has_no_formula_control_character_or_broken_row(name, dtype):
    text = to_csv(pd.DataFrame({"step": [0], "id": pd.Series([name], dtype=dtype), name: [1.5]}))
    header, row = csv.reader(io.StringIO(text, newline=""))
    assert (len(header), row[0], row[1:]) == (3, "0", [header[2], "1.5"])
    assert not set(text) & set("\r\x00\x1b\x9b")
    assert not row[1].lstrip().startswith(("=", "+", "@")) or row[1][1:].isdigit()


def test_csv_escapes_visibly_and_keeps_names_unique():
    frame = pd.DataFrame([[1, 2, 3]], pd.to_datetime(["2024-01-01"]), ["date", "a\r", "a\\r"])
    assert to_csv(frame).splitlines()[0] == "date,date (2),a\\r,a\\r (2)"


def test_csv_keeps_durations():
    frame = pd.DataFrame({"y": [1.5]}, pd.to_timedelta(["60h"]))
    assert to_csv(frame) == "time,y\n2 days 12:00:00,1.5\n"


@pytest.mark.parametrize("unbuffered", ["1", ""])
def test_truncated_standard_output_exits_with_1(tmp_path, unbuffered):
    # All commands print through one stream, and help needs no torch.
    with open(tmp_path / "output", "w") as output:
        result = subprocess.run(
            [sys.executable, "-B", "-m", "lagkernels", "forecast", "--help"],
            stdout=output,
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | {"PYTHONUNBUFFERED": unbuffered},
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (300, 300)),
        )
    assert (result.returncode, result.stderr) == (1, "error: standard output: File too large\n")
