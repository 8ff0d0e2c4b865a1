"""The adapter, run with the installed sktime package."""

import numpy as np
import pandas as pd
import pytest

from lagkernels import Forecaster
from python_tests.forecaster.test_backtest import DATES, generate_sales

pytest.importorskip("sktime", reason="the sktime extra is not installed")

from sktime.forecasting.base import ForecastingHorizon
from sktime.utils.estimator_checks import check_estimator

from lagkernels.integrations.sktime import LagKernelsForecaster

SERIES = pd.Series(generate_sales(a=(0, 120)).sales.to_numpy(), DATES, name="sales")


@pytest.mark.filterwarnings("ignore")
def test_adapter_passes_check_estimator():
    results = check_estimator(LagKernelsForecaster, verbose=False)
    assert len(results) > 100
    assert not {name: result for name, result in results.items() if result != "PASSED"}


def test_selected_steps_and_quantiles_equal_those_of_the_forecaster():
    expected = Forecaster(horizon=5).fit(SERIES).predict(quantiles=[0.1, 0.9]).iloc[[1, 4]]
    adapter = LagKernelsForecaster().fit(SERIES, fh=[2, 5])
    assert list(adapter.predict().items()) == list(expected.sales.items())
    actual = adapter.predict_quantiles(alpha=[0.9, 0.1])
    assert list(actual["sales", 0.1]) == list(expected["sales-q-10"])
    assert list(actual["sales", 0.9]) == list(expected["sales-q-90"])


def test_panel_is_one_fit_and_keeps_each_instance_and_variable():
    frame = generate_sales(b=(0, 120), a=(20, 120)).set_index(["store", "date"])
    frame.loc["b", "sales"] = frame.loc["b", "sales"].to_numpy() + 1000
    frame["returns"] = -frame.sales
    adapter = LagKernelsForecaster("seasonal-naive").fit(frame, fh=[1, 3])
    assert adapter.forecaster_.model.channels == 4
    result = adapter.predict()
    week_earlier = [(store, date - pd.Timedelta(days=7)) for store, date in result.index]
    np.testing.assert_allclose(result, frame.loc[week_earlier])


@pytest.mark.parametrize("update_params", [True, False])
def test_update_forecasts_from_the_new_rows(update_params):
    adapter = LagKernelsForecaster().fit(SERIES[:100], fh=[1, 2])
    adapter.update(SERIES[100:], update_params=update_params)
    forecaster = Forecaster(horizon=2).fit(SERIES if update_params else SERIES[:100])
    assert list(adapter.predict().items()) == list(forecaster.predict(SERIES).sales.items())


def test_absolute_horizon_beyond_the_fitted_steps_is_rejected():
    fh = ForecastingHorizon(DATES[110:112], is_relative=False)
    adapter = LagKernelsForecaster("theta").fit(SERIES[:110], fh=fh)
    with pytest.raises(ValueError, match=r"fh ends 12 steps after .* fitted for 2"):
        adapter.update(SERIES[90:100], update_params=False).predict()
