"""Long-range autocorrelation, raw and deseasonalised (the SearchCast paper's appendix A)."""

from itertools import chain

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lagkernels.diagnostics.seasonal_adjustment import iterate_adjustments

_MIN_PAIR_COUNT = 8


def autocorrelation(table: pd.DataFrame, lags: int) -> pd.DataFrame:
    """Compute Pearson's autocorrelation of each series, and average it over the series.

    Args:
        table: The series [rows, channels]. Pairs with a missing value are skipped.
        lags: The maximum lag, in rows.

    Returns:
        A row for each lag from 1 to `lags`, and the column "raw". If the dates in the index
        span 4 days, weeks or years, there is also a column per seasonal adjustment: "without daily
        cycle", "without weekly cycle", "without yearly cycle", "without harmonics" and "without
        STL season".
    """
    table = table - table.mean()
    # Below this variance, the remainder of a constant or exactly periodic series is rounding error.
    min_variances = np.where(table.max() > table.min(), 1e-12 * table.var(), np.inf)
    means = {}
    for name, variant in chain([("raw", table)], iterate_adjustments(table)):
        correlations = [
            _compute_lagged_correlations(x, lags, min_variance)
            for x, min_variance in zip(variant.to_numpy(float).T, min_variances, strict=True)
        ]
        means[name] = pd.DataFrame(correlations).mean().to_numpy()
    return pd.DataFrame(means, pd.RangeIndex(1, lags + 1, name="lag"))


def _compute_lagged_correlations(
    x: NDArray[np.float64], max_lag: int, min_variance: float
) -> NDArray[np.float64]:
    """Return [max_lag], with NaN for lags that have too few pairs or too little variance."""
    fft_size = 1 << (len(x) + max_lag).bit_length()
    observed_mask = np.isfinite(x)
    x = np.where(observed_mask, x, 0)
    spectra = np.fft.rfft([observed_mask, x, x * x], fft_size)
    # Sums over the observed pairs: index k holds those of x[t], and index -k those of x[t - k].
    sums = np.fft.irfft(spectra * spectra[0].conj(), fft_size)
    products = np.fft.irfft(spectra[1] * spectra[1].conj(), fft_size)[1 : max_lag + 1]
    pair_counts, current_sums, current_squares = sums[:, 1 : max_lag + 1]
    _, lagged_sums, lagged_squares = sums[:, : -max_lag - 1 : -1]
    with np.errstate(all="ignore"):
        current_scatter = current_squares - current_sums**2 / pair_counts
        lagged_scatter = lagged_squares - lagged_sums**2 / pair_counts
        cross_scatter = products - current_sums * lagged_sums / pair_counts
        valid_mask = pair_counts.round() >= _MIN_PAIR_COUNT
        valid_mask &= np.minimum(current_scatter, lagged_scatter) > min_variance * pair_counts
        return np.where(
            valid_mask, cross_scatter / np.sqrt(current_scatter * lagged_scatter), np.nan
        )
