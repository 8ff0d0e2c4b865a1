"""A polars or Arrow table gives a result of the same type."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from lagkernels import Forecaster
from python_tests.forecaster.test_backtest import generate_sales

FRAME = generate_sales(north=(0, 60), south=(0, 60))
FRAME.loc[10, "sales"] = np.nan
POLARS_FRAME, ARROW_TABLE = pl.from_pandas(FRAME), pa.table(FRAME).replace_schema_metadata()


def create_forecaster(**options):
    return Forecaster("seasonal-naive", horizon=3, **options)


def cast_arrow_table(time_type, id_type):
    return ARROW_TABLE.cast(pa.schema({"date": time_type, "store": id_type, "sales": pa.float64()}))


@pytest.mark.parametrize(
    "table",
    [
        POLARS_FRAME.cast({"date": pl.Date}),
        POLARS_FRAME.cast({"date": pl.Datetime("ns"), "store": pl.Categorical}),
        POLARS_FRAME.cast({"store": pl.Enum(["west", "south", "north"])}),
        cast_arrow_table(pa.date32(), pa.string()),
        cast_arrow_table(pa.timestamp("s"), pa.dictionary(pa.int16(), pa.string())),
    ],
)
def test_forecast_has_the_type_and_the_schema_of_the_input(table):
    expected = create_forecaster().fit(FRAME).predict(level=80)
    forecaster = create_forecaster().fit(table)
    assert forecaster.predict().schema == table.schema
    result = forecaster.predict(level=80)
    assert type(result) is type(table)
    actual = result.to_pandas().astype(expected.dtypes.to_dict())
    pd.testing.assert_frame_equal(actual, expected)
    assert isinstance(forecaster.predict(FRAME), pd.DataFrame)
    assert type(forecaster.fit(FRAME).predict(table)) is type(table)


def test_date_column_of_a_wide_frame_is_the_time():
    frame = POLARS_FRAME.cast({"date": pl.Date}).pivot("store", index="date")
    result = create_forecaster().fit(frame).predict()
    assert result.columns == ["date", "north", "south"]
    assert result["date"][0] == datetime.date(2024, 3, 1)


def test_time_zone_and_integer_ids_are_kept():
    frame = POLARS_FRAME.with_columns(
        pl.col("date").dt.replace_time_zone("Asia/Tokyo"),
        (pl.col("store") == "north").cast(pl.UInt8),
    )
    assert create_forecaster(id="store").fit(frame).predict().schema == frame.schema


def test_dtype_that_cannot_hold_the_result_is_widened():
    values = pl.Series(np.arange(28) % 4 + 0.5).cast(pl.Float32)
    frame = pl.DataFrame({"step": np.arange(100, 128, dtype=np.int8), "y": values})
    result = create_forecaster().fit(frame).predict()
    assert result.schema == {"step": pl.Int64, "y": pl.Float64}
    assert result["step"].to_list() == [128, 129, 130]


def test_series_and_table_with_a_pandas_index_give_tables():
    assert create_forecaster().fit(POLARS_FRAME["sales"]).predict().columns == ["step", "sales"]
    table = pa.table(FRAME.set_index(["date", "store"]))
    assert create_forecaster().fit(table).predict().column_names == ["date", "store", "sales"]


def test_backtest_returns_frames_of_the_input_type():
    backtest = create_forecaster().backtest(POLARS_FRAME.cast({"date": pl.Date}), 2)
    assert backtest.forecasts.schema["time"] == backtest.forecasts.schema["origin"] == pl.Date
    assert backtest.series_scores["series"].to_list() == ["north", "south"]
    assert isinstance(backtest.scores, pl.DataFrame)
    assert backtest.scores["mae"][0] == create_forecaster().backtest(FRAME, 2).scores.mae[0]


@pytest.mark.parametrize(
    ("source", "message"),
    [(POLARS_FRAME.lazy(), "LazyFrame; call collect"), (ARROW_TABLE.to_batches()[0], "pyarrow.t")],
    ids=["lazy", "batch"],
)
def test_unsupported_type_names_its_conversion(source, message):
    with pytest.raises(ValueError, match=message):
        create_forecaster().fit(source)
