"""Builds offline, then tests and times the GPU kernels. Every step runs, even after one fails.

Python must have torch, Triton, pandas, pyarrow, setuptools, pybind11, pytest, pytest-benchmark,
pytest-xdist and hypothesis, with CMake, ninja and compute-sanitizer on the PATH.
"""

import argparse
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
PYTEST = [sys.executable, "-m", "pytest", "-q"]


class Selection(NamedTuple):
    """Which tests of a step's paths run. test_gpu_check.py verifies `min_test_count`."""

    min_test_count: int
    """When collected with a GPU."""
    keywords: tuple[str, ...] = ()
    """Alternative expressions for pytest's -k. Each must match a test."""
    markers: str = ""
    """An expression for pytest's -m."""

    @property
    def keyword_expression(self):
        return " or ".join(f"({keyword})" for keyword in self.keywords)


class Step(NamedTuple):
    """One pytest process."""

    name: str
    paths: list[str]
    selection: Selection
    dry_run_selection: Selection
    worker_count: int = 0  # most of a test's time goes to compiling kernels
    sanitizer: str | None = None
    is_timed: bool = False

    def build_command(self, output_directory, is_dry_run):
        selection = self.dry_run_selection if is_dry_run else self.selection
        command = [
            *PYTEST,
            *self.paths,
            "-k",
            selection.keyword_expression,
            "-m",
            selection.markers,
        ]
        if self.worker_count:
            # With a full pool of spinning threads each, the workers would starve one another.
            worker_count = 1 if is_dry_run else self.worker_count
            command = ["env", "OMP_NUM_THREADS=1", *command, "-n", str(worker_count)]
        if self.is_timed:
            command += [
                "--benchmark-quiet",
                "--benchmark-json",
                output_directory / f"{self.name}.json",
            ]
        else:
            command += ["--benchmark-disable"]
        if is_dry_run and self.paths == KERNEL_TESTS:
            return ["env", "TRITON_INTERPRET=1", *command]
        if is_dry_run and self.paths[0].startswith("benchmarks"):
            return [*command, "--smallest"]
        if self.sanitizer:
            sanitizer = ["compute-sanitizer", "--tool", self.sanitizer, "--error-exitcode", "1"]
            # Libraries probe the driver with calls that may fail. Our own failures raise.
            sanitizer += ["--report-api-errors", "no"]
            # With one allocation per tensor, the sanitizer detects out-of-bounds accesses.
            return ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", *sanitizer, *command]
        return command


KERNEL_TESTS = [
    "python_tests/contract",
    *(
        f"python_tests/ops/{path.name}"
        for path in sorted(ROOT.glob("python_tests/ops/test_*.py"))
        if path.stem.split("_")[1] in ("conv", "gpu", "lag", "mix", "ridge")
    ),
]
TRAINING_MODULES = ["test_cuda_graph", "test_training", "test_moments", "test_searchcast"]
TRAINING_KEYWORDS = (
    "test_cuda_graph and not (cpu or stand_in or fake)",  # `cuda` would match this module's name
    *(f"cuda and {name}" for name in TRAINING_MODULES[1:]),
)
BENCHMARKS = {
    "mix": "benchmarks/ops/test_mix_speed.py",
    "ridge": "benchmarks/ops/test_ridge_speed.py",
    "conv": "benchmarks/ops/test_conv_speed.py",
    "step": "benchmarks/models/test_step_speed.py",
    "lag": "benchmarks/ops/test_lag_speed.py",
}
# -k matches markers too. `triton` marks every test of a GPU kernel; `gpu_sanitizer` is another
# marker. `cuda` is in the names of the CUDA kernels' tests.
SANITIZED = Selection(
    26,
    (
        "triton and match_the_oracle and bfloat16 and (2to3maps or dropout)"
        " and not (cuda or routed)",
        "cuda and match_the_oracle and (2to3maps or ridge) and (float32 or bfloat16)",
        "tensor_core_fft_at_the_ends",
        "gpu_sanitizer",
    ),
)
SMALLEST = Selection(2, ("triton and match_the_oracle and bfloat16 and 1x1x1",))


def _create_timed_step(name, min_test_count, dry_run_selection):
    selection = Selection(min_test_count, markers="not large_model")
    return Step(f"{name}-speed", [BENCHMARKS[name]], selection, dry_run_selection, is_timed=True)


BUILD_SECONDS = 70  # generous, since every later step needs the build
# Each stage's seconds, which add to what earlier stages left, and its concurrent steps.
STAGES = [
    (
        130,
        [
            Step(
                "contract",
                KERNEL_TESTS,
                Selection(1402, ("triton", "cuda")),
                SMALLEST,
                worker_count=8,
            ),
            Step(
                "training",
                [f"python_tests/training/{name}.py" for name in TRAINING_MODULES],
                Selection(65, TRAINING_KEYWORDS),
                Selection(2, ("fresh_masks",)),
                worker_count=3,
            ),
            # Fills torch.compile's disk cache for the timed steps.
            Step(
                "peers",
                [*BENCHMARKS.values()],
                Selection(22, markers="torch_compile and not large_model"),
                Selection(1, ("LagNet",), markers="torch_compile"),
                worker_count=3,
            ),
        ],
    ),
    (
        45,
        [
            Step(tool, KERNEL_TESTS, SANITIZED, SMALLEST, sanitizer=tool)
            for tool in ("memcheck", "racecheck")
        ],
    ),
    # One stage each, so that a timeout loses only that step's timings. The longest is last, where
    # it gets all unused time.
    (20, [_create_timed_step("mix", 24, Selection(18, markers="not torch_compile"))]),
    (15, [_create_timed_step("ridge", 15, Selection(15))]),
    (15, [_create_timed_step("conv", 30, Selection(6))]),
    (30, [_create_timed_step("step", 8, Selection(4, ("LagNet",)))]),
    (95, [_create_timed_step("lag", 126, Selection(112, markers="not torch_compile"))]),
]
GRACE_SECONDS = 5


def compute_stage_timeouts(stage_seconds, clock=time.monotonic):
    """Yield each stage's timeout as it starts: its own seconds plus those left unused before."""
    deadline = clock()
    for seconds in stage_seconds:
        deadline = max(deadline, clock()) + seconds
        yield round(deadline - clock())


def run_command(name, timeout_seconds, command, output_directory):
    """Run `command` with a timeout and a log. Return whether it passed, and a summary line."""
    start_time, log_path = time.monotonic(), output_directory / f"{name}.log"
    # An interrupt lets pytest report, and save the timings that it has.
    timeout_command = ["timeout", "-s", "INT", "-k", str(GRACE_SECONDS), str(timeout_seconds)]
    with log_path.open("w") as output:
        status = subprocess.call(
            [*timeout_command, *command], cwd=ROOT, stdout=output, stderr=output
        )
    tail = log_path.read_text(errors="replace").splitlines()[-15 if status else -1 :]
    print(f"--- {name}", *tail, sep="\n", flush=True)
    outcome = {0: "passed", 124: "TIMED OUT"}.get(status, "FAILED")
    return not status, f"{name}: {outcome} in {time.monotonic() - start_time:.0f} s"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "results", type=Path, help="the output directory for the logs and the timings"
    )
    parser.add_argument("--rehearse", action="store_true", help="a few tests per step, on the CPU")
    arguments = parser.parse_args()
    output_directory, is_dry_run = arguments.results.resolve(), arguments.rehearse
    os.environ.pop("TRITON_INTERPRET", None)
    # The package is not installed, and some tests start a Python of their own.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (str(ROOT), os.getenv("PYTHONPATH"))))
    if is_dry_run:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    else:
        import torch

        if not torch.cuda.is_available():
            raise SystemExit("gpu-check: torch sees no GPU; REHEARSE=1 runs without one")
    output_directory.mkdir(parents=True, exist_ok=True)
    timing_paths = [
        output_directory / f"{step.name}.json"
        for _, stage in STAGES
        for step in stage
        if step.is_timed
    ]
    for path in timing_paths:  # a stale file must not hide a failed step
        path.unlink(missing_ok=True)

    def run_step(name, seconds, command):
        timeout_seconds = 0 if is_dry_run else seconds  # 0 disables the timeout
        return run_command(name, timeout_seconds, command, output_directory)

    timeouts = compute_stage_timeouts([BUILD_SECONDS, *(seconds for seconds, _ in STAGES)])
    outcomes = [run_step("build", next(timeouts), [sys.executable, "setup.py", "build_ext", "-i"])]
    if is_dry_run:
        outcomes.append(
            run_step("selections", 0, [*PYTEST, "python_tests/project/test_gpu_check.py"])
        )
    for seconds, (_, stage) in zip(timeouts, STAGES, strict=True):
        with ThreadPoolExecutor(1 if is_dry_run else len(stage)) as pool:
            futures = [
                pool.submit(
                    run_step, step.name, seconds, step.build_command(output_directory, is_dry_run)
                )
                for step in stage
            ]
        outcomes += [future.result() for future in futures]

    # One report per file, so that incomplete timings lose only their own tables.
    tables_path = output_directory / "benchmarks.md"
    with tables_path.open("w") as output:
        for path in timing_paths:
            if subprocess.call(
                [sys.executable, ROOT / "benchmarks/report.py", path], stdout=output
            ):
                outcomes.append((False, f"{path.stem}: NO TABLE"))
    summary = "".join(f"{line}\n" for _, line in outcomes)
    summary += "This was a rehearsal: nothing ran on a GPU.\n" * is_dry_run
    (output_directory / "summary.txt").write_text(summary)
    print(tables_path.read_text(), summary, sep="\n", end="")
    raise SystemExit(not all(passed for passed, _ in outcomes))


if __name__ == "__main__":
    main()
