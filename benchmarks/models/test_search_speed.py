"""Times SearchCast's search from moments and a search that builds windows."""

import itertools

import pytest
import torch
from torch.testing import assert_close

from lagkernels import data, models, training
from lagkernels.models.searchcast import Setting
from lagkernels.training.solvers.moments import Segments
from lagkernels.training.solvers.searchcast.folds import Folds
from python_tests.support import reference_searchcast as plain
from python_tests.support.cases import HAS_GPU

LOOKBACKS, TAILS, PENALTIES = (192, 256, 384), (1, 4, 16, 64), (1e-3, 1e-2, 0.1, 1.0)


def search_with_windows(series, horizon):
    """Return the lowest validation MSE per group of 24 steps. Penalties share a Gram matrix."""
    x, row_count, max_lookback = series.T, len(series), LOOKBACKS[-1]
    space = models.SearchCast(max_lookback, horizon, len(x), lookbacks=LOOKBACKS)
    folds, errors, window_count = (
        Folds(Segments(series), space.search_space, horizon, row_count),
        0,
        0,
    )
    for fold_index in range(3):
        train, valid, _ = folds.compute_masks(fold_index, max_lookback, list(range(len(x))))
        history, target, _ = plain.build_windows(x, train, max_lookback, horizon)
        validation_history, validation_target, _ = plain.build_windows(
            x, valid, max_lookback, horizon
        )
        squared_errors = []
        for lookback, tail in itertools.product(LOOKBACKS, TAILS):
            setting = Setting(max_lookback, lookback, "local", "standard", tail, "none", 0, 0)
            predict = plain.fit_regression(history, target, None, setting, PENALTIES)
            squared_errors.append(
                predict(validation_history, None).sub_(validation_target).square_().sum(1)
            )
        errors = errors + torch.cat(squared_errors)
        window_count = window_count + len(validation_history)
    return (errors / window_count).unflatten(1, (-1, 24)).mean(2).amin(0).tolist()


def search_with_moments(series, horizon):
    space = {"lookbacks": LOOKBACKS, "tail": TAILS, "penalty": PENALTIES, "noise": "none"}
    model = training.fit("searchcast", series, len(series), horizon, pooled=True, **space).model
    return model.cells.validation_mse.tolist()


@pytest.mark.skipif(HAS_GPU, reason="the window-based search supports only the CPU")
@pytest.mark.parametrize("implementation", ["lagkernels", "windows"])
def test_search_speed(measure_call, implementation):
    series = data.standardised(data.generated(5760), 5760)[0].double()
    call = {"lagkernels": search_with_moments, "windows": search_with_windows}[implementation]
    if implementation == "lagkernels":
        assert_close(search_with_moments(series, 96), search_with_windows(series, 96))
    case = "5,760 rows × 7, horizon 96, 48 settings"
    labels = {"table": "SearchCast's search", "case": case}
    measure_call(lambda: call(series, 96), contender=implementation, **labels)
