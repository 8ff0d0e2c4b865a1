"""From a user's series to a dated forecast with intervals, and to a saved model and back."""

from lagkernels.forecaster.api import Forecaster
from lagkernels.forecaster.backtest_result import Backtest
from lagkernels.forecaster.result import Forecast

__all__ = ["Backtest", "Forecast", "Forecaster"]
