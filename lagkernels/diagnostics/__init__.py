"""The papers' analyses, as functions that return tensors or tables. `plots` draws the tables."""

from lagkernels.diagnostics.correlation import autocorrelation
from lagkernels.diagnostics.explanation import Explanation, explain
from lagkernels.diagnostics.lookback_analysis import power_law
from lagkernels.diagnostics.residuals import compute_bds_statistic, run_bds_test
from lagkernels.diagnostics.sensitivity import (
    effective_matrix,
    error_by_step,
    history_importance,
    mean_jacobian,
    scale_profiles,
)
from lagkernels.diagnostics.structures import learned_structures, patch_spectra

__all__ = [
    "Explanation",
    "autocorrelation",
    "compute_bds_statistic",
    "effective_matrix",
    "error_by_step",
    "explain",
    "history_importance",
    "learned_structures",
    "mean_jacobian",
    "patch_spectra",
    "power_law",
    "run_bds_test",
    "scale_profiles",
]
