"""Times the default fits from moments at full size.

    python -m benchmarks.scripts.fit_times DATA_DIRECTORY

Each runs in a new process, whose peak memory includes torch and the data.
"""

import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

HORIZON = 720
# The model and the data set.
CASES = [
    ("laglayer", "ETTh1"),
    ("searchcast", "ETTh1"),
    ("searchcast", "ETTm1"),
    ("searchcast", "weather"),
    ("searchcast", "generated"),
]


def measure_fit(data_directory, model, name):
    """Fit `model` to the data set `name`, and return a Markdown table row."""
    from lagkernels import data, training

    if name == "generated":
        table = data.generated(17_544, 862)
    else:
        table = data.read_table(data_directory / f"{name}.csv.gz", as_is=True)
    train_end, validation_end, _ = data.compute_split_boundaries(
        "ett" if "ETT" in name else "70/10/20", table.index, 96, HORIZON
    )
    series, _ = data.standardised(table.iloc[:validation_end], train_end)
    start_time = time.perf_counter()
    fitted = training.fit(model, series, train_end, HORIZON).model
    seconds = time.perf_counter() - start_time
    peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    size = "{:,} × {}".format(*table.shape)
    return (
        f"| {model} | {name}, {size} | {fitted.lookback} | {seconds:.2f} | {peak_gigabytes:.2f} |"
    )


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    print("| model | series | lookback | seconds | peak GB |\n|" + " --- |" * 5)
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for case in CASES:
            print(pool.submit(measure_fit, Path(sys.argv[1]), *case).result(), flush=True)
