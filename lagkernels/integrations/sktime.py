"""`Forecaster` as an sktime forecaster. It needs the `sktime` extra."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sktime.forecasting.base import BaseForecaster, ForecastingHorizon

from lagkernels.forecaster import Forecast, Forecaster
from lagkernels.forecaster.bounds import Bounds
from lagkernels.utils.array_types import FloatArray
from lagkernels.utils.formatting import format_names


class LagKernelsForecaster(BaseForecaster):
    """Fits one `lagkernels.Forecaster` to all variables and instances of `y`.

    Each row of `y` is one step. `fit` needs the forecasting horizon, which must be out of sample.
    Exogenous variables are ignored.

    Args:
        model: A key of `lagkernels.models.MODELS`.
        bounds, seed, device: As for `Forecaster`.
        settings: `lookback`, the model's options and the fields of `training.Recipe`.

    Attributes:
        forecaster_: The fitted `Forecaster`. Its series are numbered by instance, then by variable.

    Examples:
        >>> from sktime.datasets import load_airline
        >>> from lagkernels.integrations.sktime import LagKernelsForecaster
        >>> forecaster = LagKernelsForecaster().fit(load_airline(), fh=[1, 2, 3])
        >>> len(forecaster.predict())
        3
    """

    _tags: ClassVar[dict[str, Any]] = {
        "authors": "lagkernels developers",
        "maintainers": "lagkernels developers",
        "y_inner_mtype": ["pd.DataFrame", "pd-multiindex", "pd_multiindex_hier"],
        "X_inner_mtype": ["pd.DataFrame", "pd-multiindex", "pd_multiindex_hier"],
        "requires-fh-in-fit": True,
        "capability:multivariate": True,
        "capability:exogenous": False,
        "capability:insample": False,
        "capability:pred_int": True,
        "capability:pred_int:insample": False,
        "capability:missing_values": True,
        "capability:update": True,
    }

    def __init__(
        self,
        model: str = "auto",
        bounds: Bounds | None = None,
        seed: int = 0,
        device: str | None = None,
        settings: dict[str, Any] | None = None,
    ) -> None:
        self.model, self.bounds, self.seed = model, bounds, seed
        self.device, self.settings = device, settings
        super().__init__()

    @classmethod
    def get_test_params(cls, parameter_set: str = "default") -> list[dict[str, Any]]:
        """Return the constructor arguments that sktime's `check_estimator` uses."""
        return [{}, {"model": "theta", "settings": {"periods": 2}}]

    def _fit(self, y: pd.DataFrame, X: Any, fh: ForecastingHorizon) -> Self:
        self._history = y.astype(np.float64)
        table = self._build_table()
        # sktime infers no frequency for some panels, and could then not date the forecast.
        if isinstance(table.index, pd.DatetimeIndex) and fh.freq is None:
            if (frequency := pd.DatetimeIndex(table.index, freq="infer").freq) is None:
                raise ValueError("the dates of y have no regular frequency; set one with asfreq")
            fh.freq = frequency
        self.forecaster_ = Forecaster(
            self.model,
            horizon=int(self._get_step_indices(fh).max()) + 1,
            bounds=self.bounds,
            seed=self.seed,
            device=self.device,
            as_is=True,  # sktime counts steps in rows, so none may be inserted or merged.
            **(self.settings or {}),
        ).fit(table)
        return self

    def _update(self, y: pd.DataFrame, X: Any = None, update_params: bool = True) -> Self:
        self._history = y.astype(np.float64).combine_first(self._history)[self._history.columns]
        if update_params:
            self.forecaster_.fit(self._build_table())
        return self

    def _predict(self, fh: ForecastingHorizon, X: Any) -> pd.DataFrame:
        return self._build_frame([self._forecast().values], fh, self._history.columns)

    def _predict_quantiles(
        self, fh: ForecastingHorizon, X: Any, alpha: Sequence[float]
    ) -> pd.DataFrame:
        quantiles = self._forecast(alpha).quantiles
        columns = self._get_columns("predict_quantiles", alpha=alpha)
        return self._build_frame([quantiles[probability] for probability in alpha], fh, columns)

    def _forecast(self, quantiles: Sequence[float] | None = None) -> Forecast:
        return self.forecaster_.forecast(self._build_table(), quantiles=quantiles)

    def _get_step_indices(self, fh: ForecastingHorizon) -> np.ndarray:
        return np.asarray(fh.to_relative(self.cutoff), np.int64) - 1

    def _get_instances(self) -> pd.Index | None:
        index = self._history.index
        if not isinstance(index, pd.MultiIndex):
            return None
        return index.droplevel(-1).unique().sort_values()  # The order of sktime's forecast index.

    def _build_table(self) -> pd.DataFrame:
        """The rows up to the cutoff, which sktime can move back, as [rows, series]."""
        table = self._history
        if (instances := self._get_instances()) is not None:
            table = pd.concat({key: table.loc[key] for key in instances}, axis=1, sort=False)
            table = table.sort_index()
        table = table[table.index <= self.cutoff[0]]
        if (is_empty := table.isna().all()).any():
            raise ValueError(
                f"y has no value up to the cutoff {self.cutoff[0]} for "
                f"{format_names(table.columns[is_empty])}"
            )
        # Without labels, no column can be taken for a time or an id.
        return pd.DataFrame(table.to_numpy(), table.index.rename(None))

    def _build_frame(
        self, arrays: Sequence[FloatArray], fh: ForecastingHorizon, columns: pd.Index
    ) -> pd.DataFrame:
        """Convert arrays [horizon, series] to a frame with a column per variable and array."""
        step_indices, horizon = self._get_step_indices(fh), self.forecaster_.horizon
        if step_indices.max() >= horizon:
            raise ValueError(
                f"fh ends {step_indices.max() + 1} steps after the cutoff {self.cutoff[0]}, but "
                f"the model was fitted for {horizon}; fit again"
            )
        values = np.stack(arrays, axis=-1)[step_indices].reshape(len(fh), -1, len(columns))
        index = fh.get_expected_pred_idx(self._history, cutoff=self.cutoff)
        return pd.DataFrame(values.swapaxes(0, 1).reshape(-1, len(columns)), index, columns)
