"""Parquet and .npy files."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest

from polytorch.data.files import open_inputs, table
from polytorch.data.schema import Column
from polytorch.errors import InputError
from tests.test_files import open_path, values

DATA = np.random.default_rng(0).normal(size=(100, 3))
FRAME = pl.DataFrame(DATA, schema=["a", 'it\'s "b"', "y"])


@pytest.fixture(params=["resident", "streamed"])
def either_size(request, monkeypatch):
    if request.param == "streamed":
        monkeypatch.setattr(table, "RESIDENT_BYTES", 0)


@pytest.mark.usefixtures("either_size")
def test_parquet_files_folders_and_patterns(tmp_path):
    folder = tmp_path / "parts"
    (folder / "_temporary").mkdir(parents=True)
    FRAME[:30].write_parquet(folder / "0's [a]*.parquet", row_group_size=7)
    FRAME[:0].write_parquet(folder / "1.parquet")
    FRAME[30:, ::-1].write_parquet(folder / "2.parquet", row_group_size=7)
    FRAME.write_parquet(folder / "_temporary" / "3.parquet")
    assert (values(open_path(folder / "0's [a]*.parquet")) == DATA[:30]).all()
    for path in (folder, folder / "*.parquet"):
        source = open_path(path)
        assert (values(source) == DATA).all()
        assert source.read(25, 41).y[:, 0].tolist() == DATA[25:41, 2].tolist()
        assert len(source.read(100, 100)) == 0
        assert source.locate(31) == f"row 1 of {folder / '2.parquet'}"


def test_parquet_partitions_are_columns(tmp_path):
    folder = tmp_path / "run=7" / "set"
    pl.DataFrame({"year": [2020, 2021], "y": [1.0, 2.0]}).write_parquet(folder, partition_by="year")
    assert values(open_path(folder, inputs="year")).tolist() == [[2020, 1], [2021, 2]]
    assert values(open_path(folder)).tolist() == [[2020, 1], [2021, 2]]


def test_a_folder_above_the_set_hides_no_column(tmp_path):
    (folder := tmp_path / "a=5" / "set").mkdir(parents=True)
    FRAME.write_parquet(folder / "0.parquet")
    assert (values(open_path(folder)) == DATA).all()


def test_a_folder_above_partitions_may_hide_only_a_constant(tmp_path):
    folder = tmp_path / "a=5" / "set"
    FRAME.with_columns(k=1).write_parquet(folder, partition_by="k")
    with pytest.raises(InputError, match="hides its column 'a'"):
        open_path(folder)
    FRAME.with_columns(k=1, a=5).write_parquet(folder, partition_by="k")
    assert open_path(folder).span == 100


def test_dates_as_text_in_a_later_part(tmp_path):
    pl.DataFrame({"x": [datetime.date(2020, 1, 1)], "y": [1.0]}).write_parquet(tmp_path / "0.parquet")
    pl.DataFrame({"x": ["2020-01-04"], "y": [2.0]}).write_parquet(tmp_path / "1.parquet")
    assert values(open_path(tmp_path)).tolist() == [[0, 1], [3, 2]]


def test_parquet_types(tmp_path):
    frame = pl.DataFrame(
        {
            "day": [datetime.date(2024, 1, 5), datetime.date(2024, 1, 1), None],
            "moment": pl.Series([0, 3 * 86_400 * 10**9, None]).cast(pl.Datetime("ns", "UTC")),
            "flag": [True, False, None],
            "digits": ["1.5", "2", "NA"],
            "note": ["a", "b", "c"],
            "list": [[1], [2], [3]],
            "y": pl.Series([1, 2, None], dtype=pl.UInt8),
        }
    )
    frame.write_parquet(path := tmp_path / "a.parquet")
    assert [column.name for column in open_path(path).schema.inputs] == ["flag", "digits"]
    source = open_path(path, inputs=["Day", "moment", "flag", "digits"])
    assert source.schema.inputs[0] == Column("day", origin="2024-01-01", unit="day")
    np.testing.assert_equal(values(source), [[4, 0, 1, 1.5, 1], [0, 3, 0, 2, 2], [np.nan] * 5])
    np.testing.assert_equal(values(open_inputs(path, source.schema)), values(source)[:, :4])
    for name, message in (("note", r"row 0 of .*'a' is not a number"), ("list", "not numbers")):
        with pytest.raises(InputError, match=message):
            open_path(path, inputs=name)


def test_parquet_files_that_differ_are_refused(tmp_path):
    FRAME.write_parquet(tmp_path / "0.parquet")
    FRAME.drop("a").write_parquet(tmp_path / "1.parquet")
    with pytest.raises(InputError, match="differ in their columns"):
        open_path(tmp_path)


@pytest.mark.parametrize("name", ["a.parquet", "a.npy", "a.xlsx", "a.zip"])
def test_damaged_files_get_one_line(name, tmp_path):
    (tmp_path / name).write_text("x,y\n1,2\n" * 9)
    with pytest.raises(InputError, match=rf"\A.*{name}.*\Z"):
        open_path(tmp_path / name)


@pytest.mark.usefixtures("either_size")
def test_npy_columns_go_by_position(tmp_path):
    np.save(path := tmp_path / "a.npy", np.asfortranarray(DATA))
    assert (values(open_path(path, target=-1)) == DATA).all()
    source = open_path(path, target=0, inputs=[2, 1])
    assert (values(source) == DATA[:, ::-1]).all()
    assert (values(open_inputs(path, source.schema)) == DATA[:, :0:-1]).all()
    assert (values(open_path(path, names=[*"aby"])) == DATA).all()
    with pytest.raises(InputError, match="position from 0 to 2"):
        open_path(path, target=3)


def test_npy_records_have_names_and_objects_are_never_unpickled(tmp_path):
    np.save(path := tmp_path / "a.npy", np.array([(1, 2.5)], [("x", "i2"), ("y", "f4")]))
    assert values(open_path(path)).tolist() == [[1, 2.5]]
    np.save(path, np.array([[1, None]]))
    with pytest.raises(InputError, match=r"not a complete \.npy file of numbers"):
        open_path(path, target=1)


def test_parts_are_in_the_order_of_their_numbers(tmp_path):
    for part in range(12):
        FRAME[part : part + 1].write_parquet(tmp_path / f"part-{part}.parquet")
    assert (values(open_path(tmp_path)) == DATA[:12]).all()


def test_a_folders_key_may_be_whole_in_some_names_only(tmp_path):
    pd.DataFrame({"x": [0, 0.5], "y": [1, 2]}).astype(str).replace("0.0", "0").to_parquet(
        tmp_path, partition_cols=["x"]
    )
    assert values(open_path(tmp_path)).tolist() == [[0, 1], [0.5, 2]]


@pytest.mark.usefixtures("small_blocks")
def test_dates_that_start_late(tmp_path, monkeypatch):
    monkeypatch.setattr("polytorch.data.files.npy.BATCH_BYTES", 160)
    frame = pd.DataFrame({"x": pd.to_datetime([None] * 500 + ["2024-03-01", "2024-03-04"]), "y": 1.0})
    np.save(tmp_path / "a.npy", frame.to_records(index=False))
    assert values(open_path(tmp_path / "a.npy"))[-2:, 0].tolist() == [0, 3]
    frame.to_csv(tmp_path / "a.csv", index=False)
    with pytest.raises(InputError, match=r"line 502 .*dates must start within"):
        open_path(tmp_path / "a.csv", inputs="x")


def test_each_part_is_read_by_its_own_types(tmp_path):
    for part, x in enumerate([["1,5", "2,25"], [4.625, -99.9], np.float32([0.5, -99.9])]):
        frame = pl.DataFrame({"x": x, "y": [1, 1], "unused": pl.Series([1, 1], dtype=pl.Int128)})
        frame.write_parquet(tmp_path / f"{part}.parquet")
    found = values(open_path(tmp_path, inputs="x", missing_values=-99.9))[:, 0]
    np.testing.assert_equal(found, [1.5, 2.25, 4.625, np.nan, 0.5, np.nan])
    with pytest.raises(InputError, match="`footer` leaves out rows of text"):
        open_path(tmp_path, footer=1)


def test_a_marker_matches_float32(tmp_path):
    pl.DataFrame({"x": np.float32([-99.9, 2]), "y": [1, 2]}).write_parquet(path := tmp_path / "a.parquet")
    np.testing.assert_equal(values(open_path(path, missing_values=-99.9)), [[np.nan, 1], [2, 2]])


def test_durations_keep_their_unit(tmp_path):
    days = pd.DataFrame({"x": pd.to_timedelta([0, 1, 5], "D"), "y": 1})
    for unit in ("s", "ms", "us", "ns"):
        days.astype({"x": f"m8[{unit}]"}).to_parquet(path := tmp_path / f"{unit}.parquet")
        source = open_path(path)
        assert source.schema.inputs[0].unit == "day"
        assert values(source)[:, 0].tolist() == [0, 1, 5]
    days.assign(x=np.nan).to_parquet(tmp_path / "empty.parquet")
    days.assign(x=None).rename(columns=str.upper).to_parquet(tmp_path / "gaps.parquet")
    np.testing.assert_equal(values(open_path(tmp_path))[:, 0], [np.nan] * 6 + [0, 1, 5] * 4)
    days.assign(x=4).to_parquet(tmp_path / "whole.parquet")
    with pytest.raises(InputError, match="'x' holds numbers"):
        open_path(tmp_path)
    days.assign(x=pd.period_range("2020-01", periods=3, freq="M")).to_parquet(path)
    with pytest.raises(InputError, match=r"'x' .* holds pandas' periods"):
        open_path(path, inputs="x")


@pytest.mark.parametrize("index", ["id", ["id", "site"]])
def test_a_pandas_index_is_an_input_only_by_name_or_for_want_of_another(index, tmp_path):
    frame = pd.DataFrame({"id": [7, 3, 4], "site": [1, 1, 2], "x": [0.5, 1, 2], "y": 1.0}).set_index(index)
    frame.to_parquet(path := tmp_path / "a.parquet")
    assert (values(open_path(path)) == pd.read_parquet(path).to_numpy()).all()
    assert values(open_path(path, inputs="id"))[:, 0].tolist() == [7, 3, 4]
    frame[["y"]].to_parquet(path)
    assert values(open_path(path))[:, 0].tolist() == [7, 3, 4]


@pytest.mark.parametrize("unit", ["s", "ms", "us", "ns"])
@pytest.mark.parametrize("zone", [None, "Europe/Paris"])
def test_parquet_tells_whether_times_have_a_zone(unit, zone, tmp_path):
    times = pd.date_range("2024-03-01", periods=9, tz=zone, unit=unit)
    pd.DataFrame({"t": times, "y": 1.0}).to_parquet(path := tmp_path / "a.parquet")
    assert open_path(path).schema.inputs[0].zoned == bool(zone)


def test_an_index_of_dates_is_the_input_of_a_time_series(tmp_path):
    series = pd.DataFrame({"y": 1.0}, pd.date_range("2024-03-01", periods=3, name="day"))
    series.to_parquet(path := tmp_path / "a.parquet")
    assert values(open_path(path))[:, 0].tolist() == [0, 1, 2]
    series.assign(due=series.index[::-1]).to_parquet(path)
    assert values(open_path(path)).tolist() == [[2, 1], [1, 1], [0, 1]]


@pytest.mark.parametrize("inputs", [(), "Year"])
def test_an_index_that_pandas_did_not_store(inputs, tmp_path):
    pd.DataFrame({"y": 1.0}, pd.RangeIndex(2000, 2005, name="year")).to_parquet(tmp_path / "a.parquet")
    with pytest.raises(InputError, match=r"index 'year'.*index=True"):
        open_path(tmp_path / "a.parquet", inputs=inputs)
