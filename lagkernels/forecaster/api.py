"""The `Forecaster` class."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from lagkernels import data, models, training
from lagkernels.data import serialization
from lagkernels.data.io.table_adapter import TableType, convert_frame, get_table_type
from lagkernels.data.splits import ShortSeriesError
from lagkernels.forecaster.backtest import collect_forecasters, run_backtest
from lagkernels.forecaster.backtest_result import Backtest
from lagkernels.forecaster.bounds import Bounds, parse_bounds
from lagkernels.forecaster.checkpoint import Checkpoint, load_checkpoint, serialize_checkpoint
from lagkernels.forecaster.cleaning import report_anomalies
from lagkernels.forecaster.effects import stages
from lagkernels.forecaster.effects.fitting import fit_effects
from lagkernels.forecaster.effects.inputs import trim_covariates
from lagkernels.forecaster.effects.summary import summarize_effects
from lagkernels.forecaster.fit_split import get_interval_row_count
from lagkernels.forecaster.history import extract_tail
from lagkernels.forecaster.intervals import get_level_probabilities, parse_levels, parse_quantiles
from lagkernels.forecaster.pipeline import MAX_HORIZON, Pipeline, fit_pipeline
from lagkernels.forecaster.plots import render_forecast
from lagkernels.forecaster.prediction import predict_values
from lagkernels.forecaster.result import Forecast
from lagkernels.forecaster.truncation import truncate_history
from lagkernels.models.options import allow_unused_options
from lagkernels.utils import files
from lagkernels.utils.formatting import format_names
from lagkernels.utils.runtime import select_device

Level = float | Sequence[float] | None

# These read options describe one file, not the data, so they may differ from the saved ones.
_FILE_OPTION_NAMES = ("encoding", "sheet")
# These change the fit, so they cannot be added to a saved model.
_EFFECT_OPTION_NAMES = ("covariates", "holidays")


class Forecaster:
    """Forecasts the series in a frame, an array or a file, in their own layout and units.

        Forecaster(horizon=96).fit("sales.csv").predict(level=90)

    Args:
        model: A key of `models.MODELS`.
        horizon: The number of forecast steps, at most 4,096.
        covariates: Columns whose future values are known, such as prices or promotions.
        holidays: A country code such as "DE", or "DE-BY" for a region. Only `auto` uses these two.
        bounds: (minimum, maximum) of every forecast, with None for no limit on a side. By default,
            a series that was never negative has the minimum 0.
        seed: Seeds the initial weights, the order of the windows and dropout.
        device: None is a GPU if one is available, else the CPU.
        progress: Whether to report progress on standard error.
        time, id, values, date_format, missing, as_is, decimal, frequency, duplicates, fill_gaps,
            encoding, sheet: How to read the data; see `data.ReadOptions`.
        **settings: `lookback`, the model's options and the fields of `training.Recipe`.

    Raises:
        ValueError: If the model or a setting is unknown, or a value is invalid.
    """

    def __init__(
        self,
        model: str = "auto",
        *,
        horizon: int,
        covariates: Sequence[str] | None = None,
        holidays: str | None = None,
        bounds: Bounds | None = None,
        seed: int = 0,
        device: torch.device | str | None = None,
        progress: bool = False,
        time: str | None = None,
        id: str | None = None,
        values: Sequence[str] | None = None,
        date_format: str | None = None,
        missing: Sequence[str | float] = (),
        as_is: bool = False,
        decimal: str | None = None,
        frequency: str | None = None,
        duplicates: str | None = None,
        fill_gaps: str | None = None,
        encoding: str | None = None,
        sheet: str | None = None,
        **settings: Any,
    ) -> None:
        self.config = training.parse_fit_config(
            model, horizon, settings, seed=int(seed), progress=progress
        )
        if horizon > MAX_HORIZON:
            raise ValueError(
                f"horizon is {horizon:,}, past the limit of {MAX_HORIZON:,} steps; shorten it, or "
                "resample the series to a longer step"
            )
        self.bounds = parse_bounds(bounds)
        self.device = select_device(device)
        self.read_options = data.ReadOptions(
            time=time,
            id=id,
            values=values,
            covariates=covariates,
            holidays=holidays,
            date_format=date_format,
            missing=missing,
            as_is=as_is,
            decimal=decimal,
            frequency=frequency,
            duplicates=duplicates,
            fill_gaps=fill_gaps,
            encoding=encoding,
            sheet=sheet,
        )
        self._state: tuple[Pipeline, data.Dataset] | None = None
        self._source_path: Path | None = None
        self._table_type: TableType | None = None

    @classmethod
    def from_config(
        cls,
        config: training.FitConfig,
        read_options: data.ReadOptions,
        device: torch.device | str | None = None,
        bounds: Bounds | None = None,
    ) -> Self:
        """Return an unfitted forecaster from parsed settings. Raises as the constructor does."""
        forecaster = cls(config.model_name, horizon=config.horizon, bounds=bounds, device=device)
        forecaster.config, forecaster.read_options = config, read_options
        return forecaster

    def __repr__(self) -> str:
        settings = "".join(f", {name}={value!r}" for name, value in self.settings.items())
        bounds = f", bounds={self.bounds}" if self.bounds else ""
        options = {name: getattr(self.read_options, name) for name in _EFFECT_OPTION_NAMES}
        effects = "".join(f", {name}={value!r}" for name, value in options.items() if value)
        return f"Forecaster({self.name!r}, horizon={self.horizon}{effects}{bounds}{settings})"

    @property
    def name(self) -> str:
        """The model's name, in lower case."""
        return self.config.model_name

    @property
    def horizon(self) -> int:
        """The number of forecast steps."""
        return self.config.horizon

    @property
    def settings(self) -> dict[str, Any]:
        """A copy of the settings that were passed, converted to their types."""
        return self.config.get_settings()

    @property
    def model(self) -> models.Model:
        """The fitted module, whose input and output are standardized; any units suit `auto`."""
        return self._get_state()[0].model

    @property
    def options(self) -> dict[str, Any]:
        """Every option of the fitted module, defaults included."""
        return dict(self._get_state()[0].options)

    @property
    def has_intervals(self) -> bool:
        """Whether the fit had enough rows for intervals and quantiles."""
        return self._get_state()[0].intervals is not None

    @property
    def summary(self) -> str:
        """One line on the fitted model; for `auto`, its weights and its validation result."""
        pipeline, _ = self._get_state()
        model = pipeline.model
        line = f"{self.name}, {model.lookback} -> {self.horizon} steps, {model.channels:,} series"
        if pipeline.effects and pipeline.effects.terms:
            line += f", with the effects of {pipeline.effects.format_sources()}"
        return f"{line}: {model.format_selection()}" if isinstance(model, models.Ensemble) else line

    def fit(self, frame: Any) -> Self:
        """Fit the model and calibrate its intervals.

        Args:
            frame: A pandas or polars frame or series, an Arrow table, an array [rows, series], a
                `data.Dataset` or a path.

        Returns:
            This forecaster.

        Raises:
            ValueError: If the data cannot be read, is too short, or exceeds a size limit.
            FloatingPointError: If training diverges.
        """
        read_options = replace(self.read_options, legacy_defaults=False)
        dataset = _read_dataset(frame, read_options)
        _validate_read_options(read_options, dataset.read_options)
        dataset, negative_mask = truncate_history(dataset, self.config)
        effects, table = fit_effects(self.name, dataset)
        pipeline, anomalies = fit_pipeline(
            self.config, table, dataset.calendar_periods, self.device
        )
        del table
        pipeline = stages.attach_effects(pipeline, effects, dataset)
        pipeline = pipeline._replace(nonnegative_mask=pipeline.nonnegative_mask & ~negative_mask)
        report_anomalies(anomalies, dataset, pipeline.tail_length)
        tail = extract_tail(dataset.table.to_numpy(), dataset.ends, pipeline.tail_length)
        tail_dataset = serialization.replace_rows(dataset, tail)
        self._state = pipeline, trim_covariates(dataset, tail_dataset, len(tail), self.horizon)
        self._source_path, self.read_options = _get_source_path(frame), read_options
        self._table_type = get_table_type(frame)
        return self

    def predict(
        self,
        frame: Any = None,
        level: Level = None,
        *,
        quantiles: Level = None,
        future_covariates: Any = None,
    ) -> Any:
        """Forecast the steps after the end of the data, without training.

        Args:
            frame: Other rows of any of the fitted series, as for `fit`. With `auto`, `theta` and
                `seasonal-naive` it may have new series too. None is the fitted data.
            level: One or more interval levels in percent, above 1 and at most 99.9.
            quantiles: One or more probabilities, from 0.0005 to 0.9995.
            future_covariates: A frame or a path with the covariates' next rows, their times and any
                of the id columns. Its values replace those of the trailing rows of the data.

        Returns:
            A frame in the input's layout. Level 90 adds the columns `NAME-lo-90` and `NAME-hi-90`,
            and the quantile 0.1 adds `NAME-q-10`. It is a polars or Arrow table if the input was
            one, and otherwise a pandas frame.

        Raises:
            RuntimeError: If the forecaster is not fitted.
            ValueError: If `frame` has another frequency, or series or a length that the model
                cannot take; if a level or a quantile is invalid; if the fit had too few rows for
                intervals; or if a covariate lacks a future value.
            FloatingPointError: If the forecast overflows.
        """
        result = self.forecast(
            frame, level, quantiles=quantiles, future_covariates=future_covariates
        ).to_frame()
        return convert_frame(result, self._table_type if frame is None else get_table_type(frame))

    def forecast(
        self,
        frame: Any = None,
        level: Level = None,
        *,
        quantiles: Level = None,
        future_covariates: Any = None,
    ) -> Forecast:
        """Run `predict`, and return arrays [horizon, series] instead of a frame."""
        levels, (pipeline, fitted_dataset) = parse_levels(level), self._get_state()
        dataset = fitted_dataset if frame is None else _read_dataset(frame, self.read_options)
        _validate_dataset(dataset, fitted_dataset, pipeline.model)
        requested = parse_quantiles(quantiles)
        edges = {percent: get_level_probabilities(percent) for percent in levels}
        probabilities = [*requested, *(p for pair in edges.values() for p in pair)]
        if probabilities and pipeline.intervals is None:
            raise ShortSeriesError(
                f"the series were too short to hold out rows for intervals: horizon {self.horizon} "
                f"needs {get_interval_row_count(self.config)} rows with values; add rows, or ask "
                "for no level"
            )
        tail = extract_tail(dataset.table.to_numpy(), dataset.ends, pipeline.tail_length)
        adjustment = stages.compute_adjustment(
            pipeline, dataset, len(tail), future_covariates, self.read_options
        )
        values, by_probability, anomalies = predict_values(
            pipeline, dataset.names, tail, probabilities, self.bounds, adjustment
        )
        if frame is not None:  # `fit` has reported those of the fitted data
            anomalies = anomalies.shift_rows(np.subtract(dataset.ends, len(tail)))
            report_anomalies(anomalies, dataset, len(tail))
        bands = {
            percent: (by_probability[lower], by_probability[upper])
            for percent, (lower, upper) in edges.items()
        }
        return Forecast(dataset, values, bands, {p: by_probability[p] for p in requested})

    def backtest(
        self,
        frame: Any,
        origin_count: int = 5,
        origin_stride: int | None = None,
        refit: bool = True,
        *,
        level: float = 90,
        compare: "Sequence[Forecaster | str]" = (),
        align_ends: bool = False,
    ) -> Backtest:
        """Score forecasts from earlier rows, beside seasonal naive. No forecaster is changed.

        Args:
            frame: As for `fit`. The forecast from the last origin ends at its last row.
            origin_count: The number of forecasts per series.
            origin_stride: The number of rows between origins. None is the horizon.
            refit: Whether to fit at every origin, or only at the first.
            level: The level in percent of the intervals whose coverage is scored.
            compare: Other forecasters with the same horizon, or model names.
            align_ends: Whether to count origins from the end of each series, and not from the
                latest date. A model may then see dates of one series after the origin of another.

        Returns:
            The frames `forecasts`, `scores` and `series_scores`.

        Raises:
            ValueError: If an argument is invalid, or too few rows precede the first origin.
            FloatingPointError: If training diverges.
        """
        forecasters = collect_forecasters(self, compare)
        dataset = _read_dataset(frame, replace(self.read_options, legacy_defaults=False))
        run = run_backtest(
            forecasters, dataset, origin_count, origin_stride, refit, level, align_ends
        )
        return Backtest(run, get_table_type(frame), _get_source_path(frame))

    def compute_effects(self, frame: Any) -> Any:
        """Return how much each covariate, holiday and calendar term changed the series.

        Args:
            frame: The fitted data, or other rows of its series, as for `fit`.

        Returns:
            A frame with the columns series, source, value, effect and row_count. The effect is the
            mean change, in the series' units, of the rows in which the source has that value.

        Raises:
            RuntimeError: If the forecaster is not fitted.
            ValueError: If `frame` cannot be read, has another frequency or lacks a covariate.
        """
        pipeline, fitted_dataset = self._get_state()
        dataset = _read_dataset(frame, self.read_options)
        _validate_dataset(dataset, fitted_dataset, pipeline.model)
        dataset = stages.match_covariates(pipeline, dataset)
        table = summarize_effects(pipeline.effects, dataset, pipeline.series_names)
        return convert_frame(table, get_table_type(frame), {})

    def plot(
        self,
        path: str | os.PathLike[str],
        frame: Any = None,
        level: Level = None,
        *,
        future_covariates: Any = None,
    ) -> None:
        """Plot the history, the forecast and the intervals of up to 12 series.

        Args:
            path: A PNG, SVG, PDF or JPEG file to write.
            frame: As for `predict`.
            level: As for `predict`.
            future_covariates: As for `predict`.

        Raises:
            ValueError: If `path` has another suffix, is an input or is not writable.
        """
        output_path = Path(path).expanduser()
        input_paths = map(_get_source_path, (frame, future_covariates))
        files.check_outputs([output_path], [self._source_path, *input_paths])
        forecast = self.forecast(frame, level, future_covariates=future_covariates)
        image = render_forecast(forecast, output_path)
        files.write_files_atomically({output_path: image})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model, its settings and the trailing rows of the fitted data.

        Args:
            path: The safetensors file to write.

        Raises:
            RuntimeError: If the forecaster is not fitted.
            ValueError: If `path` is the fitted file or is not writable.
        """
        output_path = Path(path).expanduser()
        files.check_outputs([output_path], [self._source_path])
        files.write_files_atomically({output_path: self.to_bytes()})

    def to_bytes(self) -> bytes:
        """Return the content of the file that `save` writes."""
        return serialize_checkpoint(
            Checkpoint(self.config, self.read_options, *self._get_state(), self.bounds)
        )

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], *, device: torch.device | str | None = None
    ) -> Self:
        """Return the fitted forecaster that `save` wrote.

        Args:
            path: A file saved by this version or an earlier one.
            device: None is a GPU if one is available, else the CPU.

        Raises:
            ValueError: If the file is damaged, or has a newer format version.
            OSError: If the file cannot be read.
        """
        config, read_options, pipeline, dataset, bounds = load_checkpoint(Path(path).expanduser())
        forecaster = cls.from_config(config, read_options, device, bounds)
        pipeline.model.to(forecaster.device)
        forecaster._state = pipeline, dataset
        return forecaster

    def apply_options(
        self,
        arguments: Mapping[str, Any],
        settings: Mapping[str, Any],
        read_options: data.ReadOptions,
    ) -> None:
        """Check options against a fitted forecaster, and add the read options that it lacks.

        Args:
            arguments: Expected values of any of "model", "horizon" and "seed".
            settings: Expected settings, as for the constructor.
            read_options: Its `encoding` and `sheet`, if set, replace the saved ones.

        Raises:
            ValueError: If a value contradicts the fitted model.
        """
        with allow_unused_options():
            config = training.parse_fit_config(
                self.name, self.horizon, {**self.settings, **settings}
            )
        new_options = {name: value for name, value in vars(read_options).items() if value}
        requested = {**arguments, **new_options}
        requested |= {n: v for n, v in config.get_settings().items() if v != self.settings.get(n)}
        requested["solver"] = config.solver_method

        saved = new_options | {
            name: value
            for name, value in vars(self.read_options).items()
            if (value and name not in _FILE_OPTION_NAMES) or name in _EFFECT_OPTION_NAMES
        }
        saved |= self.config.resolve_settings() | self.options | {"lookback": self.model.lookback}
        saved |= {"model": self.name, "horizon": self.horizon, "seed": self.config.seed}
        for name, value in requested.items():
            if value != saved[name]:
                raise ValueError(
                    f"{name} is {value!r}, but the saved model has {saved[name]!r}; leave the "
                    "option out, or fit again without --load"
                )
        self.read_options = replace(self.read_options, **new_options)

    def _get_state(self) -> tuple[Pipeline, data.Dataset]:
        if self._state is None:
            raise RuntimeError("this Forecaster is not fitted; call fit, or Forecaster.load")
        return self._state


def _read_dataset(frame: Any, read_options: data.ReadOptions) -> data.Dataset:
    return frame if isinstance(frame, data.Dataset) else data.read_series(frame, read_options)


def _validate_read_options(requested: data.ReadOptions, applied: data.ReadOptions) -> None:
    """A `Dataset` has been read already, so an option that it lacks would have no effect."""
    for name, value in vars(requested).items():
        if value and value != getattr(applied, name):
            raise ValueError(
                f"{name} is {value!r}, but the Dataset was read with {getattr(applied, name)!r}; "
                "give the option to read_series, or fit on the file or frame"
            )


def _get_source_path(frame: Any) -> Path | None:
    return Path(frame).expanduser().absolute() if isinstance(frame, str | os.PathLike) else None


def _validate_dataset(
    dataset: data.Dataset, fitted_dataset: data.Dataset, model: models.Model
) -> None:
    # An ensemble normalises each window by itself, so it takes any series of any length.
    is_ensemble, lookback = isinstance(model, models.Ensemble), model.lookback
    new_names = dataset.table.columns.difference(fitted_dataset.table.columns)
    if len(new_names) and not is_ensemble:
        raise ValueError(
            f"the data has series that the model was not fitted to: {format_names(new_names)}; "
            "fit again, or use the model auto, which forecasts new series"
        )
    if dataset.step != fitted_dataset.step:
        raise ValueError(
            "the data has another frequency than the model was fitted to: its step is "
            f"{dataset.step}, not {fitted_dataset.step}; resample it, or fit again"
        )
    if len(dataset.table) < lookback and not is_ensemble:
        raise ShortSeriesError(
            f"the series are too short: the model needs {lookback} rows of history, and there are "
            f"{len(dataset.table)}; add the earlier rows"
        )
