"""The sufficient statistics of least squares on sliding windows, with no window materialised.

Inputs are standardised float64 series: centring the raw moments subtracts nearly equal sums.
"""

from lagkernels.training.solvers.moments.centering import center_moments, compute_frequency_noise
from lagkernels.training.solvers.moments.segments import Segments
from lagkernels.training.solvers.moments.window_sums import Moments, compute_window_moments

__all__ = [
    "Moments",
    "Segments",
    "center_moments",
    "compute_frequency_noise",
    "compute_window_moments",
]
