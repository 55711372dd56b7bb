import datetime
import decimal
import gc
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
import torch

import polytorch
from polytorch import fit
from polytorch.data import adapters, arrays, frames
from polytorch.data.arrays import as_inputs, as_source
from polytorch.data.schema import Column
from polytorch.errors import InputError

X = np.arange(1.0, 13.0).reshape(6, 2)
Y = np.arange(6.0)
DATES = [datetime.date(2024, 2, 25) + datetime.timedelta(days) for days in range(10)]


def everything(source):
    return source.read(0, source.span)


def names(columns):
    return [column.name for column in columns]


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def packed(array):
    records = np.zeros(len(array), [("flag", "u1"), ("x", "f8", 2)])
    records["x"] = array
    return records["x"]


VIEWED = {
    "plain": np.copy,
    "float32": lambda x: x.astype(np.float32),
    "read-only": read_only,
    "fortran": np.asfortranarray,
    "strided": lambda x: np.repeat(x, 2, axis=0)[::2],
    "tensor": lambda x: torch.tensor(x, requires_grad=True),
}
CONVERTED = {
    "reversed": lambda x: x[::-1].copy()[::-1],
    "swapped": lambda x: x.astype(">f8"),
    "unaligned": packed,
    "integer": lambda x: x.astype(np.uint16),
    "half": lambda x: x.astype(np.float16),
    "objects": lambda x: x.astype(object),
    "integer tensor": lambda x: torch.tensor(x).long(),
    "bfloat16": lambda x: torch.tensor(x).bfloat16(),
    "mixed pandas": lambda x: pd.DataFrame(x).astype({0: "Int64"}),
    "sparse pandas": lambda x: pd.DataFrame(x).astype(pd.SparseDtype(int, 1)),
    "records": lambda x: np.rec.fromarrays(x.T, formats="i4,f8"),
    "polars": lambda x: pl.DataFrame(x),
}


@pytest.mark.parametrize("form", VIEWED)
def test_floats_are_viewed_in_place(form):
    x = VIEWED[form](X)
    rows = everything(as_source(x, Y))
    assert rows.x.tolist() == X.tolist()
    assert rows.x.data_ptr() == (x.data_ptr() if form == "tensor" else x.ctypes.data)
    assert not rows.x.requires_grad


def test_a_view_keeps_its_array_alive():
    source = as_source(read_only(np.ones(10**6)), np.ones(10**6))
    gc.collect()
    assert everything(source).x.sum() == 10**6


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("form", CONVERTED)
def test_other_types_are_converted_once_or_by_batch(form, large, monkeypatch):
    if large:
        monkeypatch.setattr(arrays, "CACHE_BYTES", 8)
        monkeypatch.setattr(frames, "PIECE_VALUES", 2)
        monkeypatch.setattr(frames, "SHARED_ROWS", 2)
        monkeypatch.setattr(adapters, "FEW_VALUES", 0)
    source = as_source(CONVERTED[form](X), Y.tolist(), Y.astype(np.float32))
    rows = source.read(2, 5)
    assert source.resident != large
    assert (rows.x.tolist(), rows.y.tolist()) == (X[2:5].tolist(), [[2], [3], [4]])
    assert (rows.weight.tolist(), rows.weight.dtype) == ([2, 3, 4], torch.float64)


def test_masked_values_and_none_become_nan():
    rows = everything(as_source(np.ma.masked_equal([1, 2, 3], 2), [None, decimal.Decimal("0.5"), True]))
    np.testing.assert_equal(rows.x[:, 0].numpy(), [1, np.nan, 3])
    np.testing.assert_equal(rows.y[:, 0].numpy(), [np.nan, 0.5, 1])


def test_default_names_and_flat_targets():
    one, several = as_source(Y, Y).schema, as_source(X, X).schema
    assert (names(one.inputs + one.targets), one.flat, one.named) == (["x", "y"], True, False)
    assert (names(several.inputs + several.targets), several.flat) == (["x0", "x1", "y0", "y1"], False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([], []), "no rows"),
        ((X, Y[:5]), "x has 6 rows but y has 5"),
        ((X, Y, [1]), "sample_weight has 1"),
        ((X, Y, X), "one weight per row"),
        ((X[None], Y), r"shape \(1, 6, 2\)"),
        ((3.0, 4.0), r"shape \(\)"),
        (([[1, 2], [3]], [1, 2]), "differ in length"),
        ((["1", "2"], [1, 2]), "text"),
        (([None, "a"], [1, 2]), "row 1, column 'x': 'a'"),
        ((X * 1j, Y), "complex"),
        ((X, torch.ones(6, dtype=torch.complex64)), "complex"),
        ((X, None), "y is missing"),
        ((range(10), DATES), "can only be inputs"),
        ((pd.DataFrame({"a": [1], "city": ["Oslo"]}), [1]), "column 'city': 'Oslo'"),
        ((pd.DataFrame(X, columns=["a", "a"]), Y), "share a name"),
        ((np.arange(6).astype("m8[M]"), Y), "months or years"),
        ((np.arange(6).astype("m8[Y]"), Y), "months or years"),
        (({"a": Y}, Y), "x is a dict.*a data frame"),
        ((pl.LazyFrame({"a": Y}), Y), r"x\.collect\(\)"),
        ((scipy.sparse.csr_matrix(X), Y), r"x\.toarray\(\)"),
        ((torch.tensor(X).to_sparse(), Y), r"x\.to_dense\(\)"),
        ((np.zeros(6, [("a", "f8", 2)]), Y), "one value in each field"),
        ((np.zeros((6, 2), [("a", "f8")]), Y), "one record to a row"),
    ],
)
def test_bad_input_names_its_cause(arguments, message):
    with pytest.raises(InputError, match=message):
        as_source(*arguments)


def test_prediction_checks_the_width_and_allows_no_rows():
    source = as_source(X, Y)
    assert everything(as_inputs(X[:0], source.schema)).y.shape == (0, 0)
    assert as_inputs(source, source.schema) is source is as_source(source, None)
    with pytest.raises(InputError, match="1 columns but the model takes 2"):
        as_inputs(Y, source.schema)


def mapped_kilobytes(path):
    maps = Path("/proc/self/smaps")
    if not maps.exists():
        pytest.skip("needs /proc")
    return int(maps.read_text().split(str(path))[1].split("Rss:")[1].split()[0])


def test_a_memory_map_gives_its_pages_back(tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "CACHE_BYTES", 2**16)
    np.save(tmp_path / "x.npy", np.ones((2**18, 2)))
    table = np.load(tmp_path / "x.npy", mmap_mode="r+")
    table[0, 0] = 2
    source = as_source(np.asarray(table)[:, 0], table[:, 1])
    assert sum(source.read(start, start + 2**15).x.sum() for start in range(0, 2**18, 2**15)) == 2**18 + 1
    assert mapped_kilobytes(tmp_path / "x.npy") < 100
    assert table[0, 0] == 2


def test_a_copy_on_write_map_keeps_its_edits(tmp_path):
    np.save(tmp_path / "x.npy", np.zeros(6, int))
    x = np.load(tmp_path / "x.npy", mmap_mode="c")
    x[:] = 7
    assert everything(as_source(x, Y)).x.sum() == x.sum() == 42


@pytest.mark.parametrize("library", [pd, pl])
def test_frames_carry_names_and_are_matched_by_them(library):
    frame = library.DataFrame({"Temp": [1.0, 2.0], "load": [3, None], "out": [5.0, 6.0], "note": ["a", "b"]})
    schema = as_source(frame[["load", "Temp"]], frame["out"]).schema
    assert (names(schema.inputs + schema.targets), schema.named) == (["load", "Temp", "out"], True)
    np.testing.assert_equal(everything(as_inputs(frame, schema)).x.numpy(), [[3, 1], [np.nan, 2]])
    assert everything(as_inputs(library.DataFrame({"TEMP": [1], "load": [2]}), schema)).x.tolist() == [[2, 1]]
    with pytest.raises(InputError, match="no column 'load'"):
        as_inputs(frame[["Temp", "out"]], schema)


def test_a_structured_array_is_a_frame():
    table = np.array(list(zip(DATES, range(10), strict=True)), [("day", "M8[D]"), ("load", "i8")])
    schema = as_source(table, range(10)).schema
    assert schema.inputs == (Column("day", origin="2024-02-25", unit="day"), Column("load"))
    later = np.ma.array(table[["load", "day"]][2:4], mask=[(True, False), (False, False)])
    np.testing.assert_equal(everything(as_inputs(later, schema)).x.numpy(), [[2, np.nan], [3, 3]])


@pytest.mark.parametrize("few", [0, adapters.FEW_VALUES])
def test_a_pandas_frame_of_floats_is_not_copied(few, monkeypatch):
    monkeypatch.setattr(adapters, "FEW_VALUES", few)
    frame = pd.DataFrame(X, columns=["a", "b"])
    assert np.shares_memory(everything(as_source(frame, Y)).x.numpy(), frame.to_numpy())
    assert not as_source(pd.DataFrame(X), Y).schema.named


@pytest.mark.parametrize("dtype", ["Int32", "Float64", "boolean", "category", "object", "double[pyarrow]"])
def test_pandas_nullable_types(dtype):
    if "pyarrow" in dtype:
        pytest.importorskip("pyarrow")
    rows = everything(as_source(pd.Series([1, None, 0], dtype=dtype), [1, 2, 3]))
    np.testing.assert_equal(rows.x[:, 0].numpy(), [1, np.nan, 0])


@pytest.mark.parametrize(
    "dates",
    [
        DATES,
        np.array(DATES, "M8[D]"),
        np.array(DATES, "M8[ns]"),
        pd.Series(DATES),
        pd.date_range("2024-02-25", periods=10),
        pd.period_range("2024-02-25", periods=10),
        pl.Series(DATES),
    ],
)
def test_dates_count_days_from_the_first(dates):
    source = as_source(dates, range(10))
    assert source.schema.inputs == (Column("x", origin="2024-02-25", unit="day"),)
    assert everything(source).x[:, 0].tolist() == list(range(10))
    later = everything(as_inputs([datetime.datetime(2024, 3, 25, 12), None], source.schema))
    np.testing.assert_equal(later.x[:, 0].numpy(), [29.5, np.nan])


def test_short_spans_and_times_take_smaller_units():
    moments = np.datetime64("2024-05-01T10:00:03") + np.arange(3) * np.timedelta64(1500, "ms")
    source = as_source(moments, range(3))
    assert source.schema.inputs == (Column("x", origin="2024-05-01T10:00:03", unit="second"),)
    assert everything(source).x[:, 0].tolist() == [0, 1.5, 3]
    assert everything(as_source([datetime.time(6), datetime.time(9, 30)], [1, 2])).x.tolist() == [[6], [9.5]]


def test_dates_and_numbers_are_not_exchanged_at_prediction():
    with pytest.raises(InputError, match="holds numbers, but the model needs dates"):
        as_inputs([1.0], as_source(DATES, range(10)).schema)
    with pytest.raises(InputError, match="holds dates, but the model needs numbers"):
        as_inputs(DATES, as_source(Y, Y).schema)
    with pytest.raises(InputError, match="months or years"):
        as_inputs(np.ones(2, "m8[M]"), as_source(Y.astype("m8[D]"), Y).schema)


def test_logarithms_apply_in_training_and_prediction():
    x = X.copy()
    source = as_source(x, Y + 1, log=["x1", "y"])
    expected = np.column_stack([X[:, 0], np.log(X[:, 1])])
    np.testing.assert_allclose(everything(source).x, expected)
    np.testing.assert_allclose(everything(source).y[:, 0], np.log(Y + 1))
    np.testing.assert_allclose(everything(as_inputs(x, source.schema)).x, expected)
    assert (x == X).all()
    with pytest.raises(InputError, match="row 0, column 'y': 0 has no logarithm"):
        as_source(X, Y, log="y")
    with pytest.raises(InputError, match="no column 'z'"):
        as_source(X, Y, log="z")


@pytest.mark.cuda
def test_cuda_tensors_stay_on_their_device():
    rows = everything(as_source(torch.tensor(X).cuda(), Y, Y))
    assert rows.x.is_cuda == rows.y.is_cuda == rows.weight.is_cuda is True


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_long_integers_are_refused_only_where_rounding_would_hide_their_differences(convert):
    steps = np.arange(50)
    with pytest.raises(InputError, match="'x' has whole numbers near 1700000000000000000"):
        fit(convert(17 * 10**17 + 100 * steps), steps, degree=1)
    assert fit(convert(17 * 10**17 + 10**9 * steps), steps, degree=1).rmse < 1e-9


RECORDS = {
    "named tuples": lambda frame: list(frame.itertuples(index=False)),
    "dicts": lambda frame: frame.to_dict("records"),
    "pandas rows": lambda frame: [row for _, row in frame.iterrows()],
}


@pytest.mark.parametrize("form", RECORDS.values(), ids=RECORDS)
def test_records_are_matched_by_name(form):
    frame = pd.DataFrame(X, columns=["a", "b"])
    for training in (frame, form(frame)):
        schema = as_source(training, Y).schema
        mixed = form(frame[["b", "a"]][:3]) + form(frame.assign(note="text")[3:])
        for rows in (form(frame[["b", "a"]]), mixed):
            assert everything(as_inputs(rows, schema)).x.tolist() == X.tolist()
        with pytest.raises(InputError, match="no column 'b'"):
            as_inputs(form(frame.rename(columns={"b": "c"})), schema)
    assert everything(as_inputs(form(frame), as_source(X, Y).schema)).x.tolist() == X.tolist()
    with pytest.raises(InputError, match="only some rows have names"):
        as_inputs([*form(frame), (1, 2)], schema)


@pytest.mark.parametrize("inputs", [["a"], ["a", "b"]])
@pytest.mark.parametrize("row", [0, 3])
def test_one_row_of_a_frame_is_not_taken_for_a_column(inputs, row):
    frame = pd.DataFrame(X, columns=["a", "b"])
    schema = as_source(frame[inputs], Y).schema
    with pytest.raises(InputError, match=r"one row.*\[x\]"):
        as_inputs(frame.iloc[row], schema)
    assert everything(as_inputs([frame.iloc[row]], schema)).x.tolist() == [X[row, : len(inputs)].tolist()]
    with pytest.raises(InputError, match=r"one row.*\[x\]"):
        as_inputs(frame.iloc[row], as_source(X, Y).schema)


def test_what_can_be_read_in_only_one_way_is():
    frame = pd.DataFrame({"a": [1.0, 2.0]}, index=["a", "z"])
    schema = as_source(frame, [0, 1]).schema
    assert everything(as_inputs(frame["a"], schema)).x.tolist() == [[1], [2]]
    assert everything(as_inputs(frame.iloc[1], schema)).x.tolist() == [[2]]
    frame = pd.DataFrame(X, columns=["temp (C)", "b"])
    rows = list(frame.itertuples(index=False))  # which renames the first field
    assert everything(as_inputs(rows, as_source(frame, Y).schema)).x.tolist() == X.tolist()


@pytest.mark.parametrize("library", [pd, pl])
def test_dates_as_text_are_named_as_such(library):
    with pytest.raises(InputError, match=r"'2024-02-25' is a date written as text.*to_datetime"):
        as_source(library.DataFrame({"day": list(map(str, DATES))}), range(10))


def test_a_tensor_that_is_negated_lazily():
    z = torch.complex(line := torch.arange(9.0), 2 * line)
    assert as_source(z.real, z.conj().imag).read(0, 9).y.numpy()[:, 0].tolist() == (-2 * line).tolist()


def test_a_grid_may_be_an_index():
    grid = pd.MultiIndex.from_product([[1, 2, 3], [5, 7]], names=["a", "b"])
    result = polytorch.fit(grid, [a + 2 * b for a, b in grid], degree=1)
    assert list(result.coefficients().values()) == pytest.approx([0, 1, 2], abs=1e-9)


def test_a_column_of_arrays_is_refused():
    with pytest.raises(InputError, match="'v' holds several values"):
        polytorch.fit(pl.DataFrame({"v": np.eye(3)}), [1, 2, 3], degree=1)


def test_rows_that_were_sorted_on_one_side_only_are_pointed_out():
    frame = pd.DataFrame({"a": [3.0, 1, 2], "y": [6.0, 2, 4]})
    with pytest.warns(polytorch.PolytorchWarning, match="same index in another order"):
        polytorch.fit(frame.a.sort_values(), frame.y, degree=1)
    assert polytorch.fit(frame.a[1:], frame.y[:-1], degree=1).rows == 2
    assert polytorch.fit(frame.set_index(["a", "y"], drop=False).a, frame.y, degree=1).rows == 3
