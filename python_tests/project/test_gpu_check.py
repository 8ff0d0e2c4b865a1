"""The timeouts and selections of `make gpu-check`. Run as a module, this collects its tests."""

import subprocess
import sys

import pytest
import torch

from benchmarks import gpu_check

STEPS = [step for _, stage in gpu_check.STAGES for step in stage]


def test_timeouts_total_less_than_eight_minutes():
    timeouts = [gpu_check.BUILD_SECONDS, *(seconds for seconds, _ in gpu_check.STAGES)]
    assert sum(timeouts) + len(timeouts) * gpu_check.GRACE_SECONDS < 8 * 60 - 15


def test_stage_timeout_adds_unused_time_and_ignores_overruns():
    current_time, actual = [100], []
    timeouts = gpu_check.compute_stage_timeouts([90, 30, 20], lambda: current_time[0])
    for timeout, elapsed in zip(timeouts, [40, 85, 0], strict=True):
        actual.append(timeout)
        current_time[0] += elapsed
    assert actual == [90, 80, 20]


def test_each_step_selects_its_minimum_test_count():
    result = subprocess.run(
        [sys.executable, "-m", __name__], cwd=gpu_check.ROOT, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr + result.stdout[-2000:]


class SelectionRecorder:
    """A pytest plugin that applies any number of selections to one collection."""

    def pytest_collection_finish(self, session):
        self._session = session
        self.failures = [failure for step in STEPS for failure in self._find_failures(step)]

    def _count_tests(self, paths, keyword_expression, markers):
        session, config = self._session, self._session.config
        roots = [gpu_check.ROOT / path for path in paths]
        items = [item for item in session.items if any(map(item.path.is_relative_to, roots))]
        config.option.keyword, config.option.markexpr = keyword_expression, markers
        config.hook.pytest_collection_modifyitems(session=session, config=config, items=items)
        return len(items)

    def _find_failures(self, step):
        for selection in step.selection, step.dry_run_selection:
            count = self._count_tests(step.paths, selection.keyword_expression, selection.markers)
            if count < selection.min_test_count:
                yield f"{step.name}: {selection} selects only {count} tests"
            for keyword in selection.keywords:
                if not self._count_tests(step.paths, keyword, selection.markers):
                    yield f"{step.name}: -k {keyword!r} selects no test"


if __name__ == "__main__":
    torch.cuda.is_available = lambda: True
    # gpu-check must run without these packages.
    sys.modules |= dict.fromkeys(["clevercsv", "pydantic", "safetensors", "typer"])
    recorder = SelectionRecorder()
    all_paths = sorted({path for step in STEPS for path in step.paths})
    exit_status = pytest.main(["--collect-only", "-qq", *all_paths], plugins=[recorder])
    sys.exit(exit_status or "\n".join(recorder.failures) or 0)
