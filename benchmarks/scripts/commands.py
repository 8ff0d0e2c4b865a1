"""Times the imports and each command, at ETTh1's size and at ten times that.

python -m benchmarks.scripts.commands
"""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

SIZES = [(17_420, 7), (174_200, 7), (17_420, 70)]
IMPORT_STATEMENTS = ["import lagkernels", "import torch", "from lagkernels import lag_linear"]
COMMANDS_WITHOUT_INPUT = ["--help", "info", "demo"]
COMMANDS_WITH_INPUT = [
    "forecast data.csv --horizon 96 --model searchcast --level 90 --save model.safetensors",
    "forecast data.csv --load model.safetensors --level 90 --plot out.png",
    "evaluate data.csv --horizon 96 --model laglayer",
    "evaluate data.csv --horizon 96 --model lagnet --epochs 1",
    "evaluate data.csv --horizon 96 --model tstruct --epochs 1",
    "explain data.csv --horizon 96 --model laglayer",
]


def measure_command(working_directory, *arguments):
    """Run Python with `arguments`, and return its seconds and peak memory as a table cell."""
    with open(working_directory / "log", "w+") as log:
        start_time = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, *arguments], cwd=working_directory, stdout=log, stderr=log
        )
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise SystemExit(
                f"{' '.join(arguments)} failed:\n{(working_directory / 'log').read_text()}"
            )
    return f"{time.perf_counter() - start_time:.2f} s, {usage.ru_maxrss / 1e6:.2f} GB"


def write_series(working_directory, size):
    from lagkernels import data

    working_directory.mkdir()
    data.generated(*size).to_csv(working_directory / "data.csv", float_format="%.4f")


def main(root_directory):
    directories = [root_directory / str(i) for i in range(len(SIZES))]
    # In another process, because a command's peak memory starts from that of its parent.
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        list(pool.map(write_series, directories, SIZES))
    print("| command |", " | ".join("{:,} × {}".format(*size) for size in SIZES), "|")
    print("| --- |" + " ---: |" * len(SIZES))
    for statement in IMPORT_STATEMENTS:
        print(
            f"| `{statement}` | {measure_command(root_directory, '-c', statement)} | | |",
            flush=True,
        )
    for command in COMMANDS_WITHOUT_INPUT:
        print(
            f"| `{command}` | {measure_command(root_directory, '-m', 'lagkernels', command)} | | |",
            flush=True,
        )
    for command in COMMANDS_WITH_INPUT:
        cells = [
            measure_command(working_directory, "-m", "lagkernels", *command.split())
            for working_directory in directories
        ]
        print(f"| `{command}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root_directory:
        main(Path(root_directory))
