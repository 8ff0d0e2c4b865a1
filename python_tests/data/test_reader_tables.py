"""`read_series` selects its reader from the tables in `sources`."""

import pandas as pd
import pytest

from lagkernels.data import ReadOptions, read_table
from lagkernels.data.io import sources

FRAME = pd.DataFrame({"date": pd.date_range("2024-01-01", periods=3), "y": [4.0, 1.0, 8.0]})


class CustomFrame(pd.DataFrame):
    pass


def test_every_table_entry_names_a_function():
    for name in {*sources.READERS_BY_SUFFIX.values(), *sources.READERS_BY_TYPE.values()}:
        assert callable(sources.import_reader(name))


def test_suffix_entry_selects_the_reader_in_any_case(tmp_path, monkeypatch):
    FRAME.to_parquet(path := tmp_path / "table.JSON")
    with pytest.raises(ValueError, match=r"\.JSON files are not supported"):
        read_table(path)
    monkeypatch.setitem(sources.READERS_BY_SUFFIX, ".json", "parquet_reader.read_parquet")
    assert list(read_table(path).y) == list(FRAME.y)


@pytest.mark.parametrize("convert", [CustomFrame, dict, lambda frame: frame.set_index("date").y])
def test_type_entry_selects_the_reader_also_for_subclasses(convert):
    pd.testing.assert_frame_equal(read_table(convert(FRAME)), read_table(FRAME))


def test_read_options_reject_positional_arguments():
    with pytest.raises(TypeError, match="positional"):
        ReadOptions("date")
