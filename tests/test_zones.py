"""Times with a zone and times without one lie an unknown number of hours apart."""

from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import polytorch
from polytorch.data.files import open_inputs
from polytorch.errors import InputError
from polytorch.sklearn import PolynomialRegressor
from tests.test_files import open_path, values

HOURS = np.arange(10.0)
NAIVE = pd.DataFrame({"t": pd.date_range("2024-03-01", periods=10, freq="h")})
ZONED = NAIVE.assign(t=NAIVE.t.dt.tz_localize("Asia/Tokyo"))
EITHER_WAY = pytest.mark.parametrize(("own", "other"), [(NAIVE, ZONED), (ZONED, NAIVE)])
FORMS = {
    "pandas": lambda frame: frame,
    "backed by Arrow": lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
    "polars": pl.from_pandas,
    "polars column": lambda frame: pl.from_pandas(frame)["t"],
    "arrow": pa.table,
    "arrow column": lambda frame: pa.table(frame)["t"],
    "list": lambda frame: [each.to_pydatetime() for each in frame.t],
}


def write(frame, path):
    frame = frame.assign(y=HOURS)
    frame.to_csv(path, index=False) if path.suffix == ".csv" else frame.to_parquet(path)
    return path


@EITHER_WAY
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_saved_model_takes_only_its_own_kind(form, own, other, tmp_path):
    result = polytorch.load(polytorch.fit(form(own), HOURS, degree=1).save(tmp_path))
    assert result.predict(own) == pytest.approx(HOURS)
    assert result.predict(form(own)) == pytest.approx(HOURS)
    assert np.isnan(result.predict(np.array(["NaT"], "M8[s]"))).all()
    with pytest.raises(InputError, match="time zone"):
        result.predict(form(other))


@EITHER_WAY
def test_the_estimator_takes_only_its_own_kind(own, other):
    with pytest.raises(InputError, match="time zone"):
        PolynomialRegressor(degree=1).fit(own, HOURS).predict(other)


@EITHER_WAY
@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
def test_files_and_frames_agree(name, own, other, tmp_path):
    result = polytorch.fit(open_path(write(own, tmp_path / name)), None, degree=1)
    assert result.predict(own) == pytest.approx(HOURS)
    assert result.predict(open_inputs(tmp_path / name, result.schema)) == pytest.approx(HOURS)
    with pytest.raises(InputError, match="time zone"):
        open_inputs(write(other, tmp_path / name), result.schema)


def test_any_zone_serves_and_a_model_that_recorded_none_takes_both_kinds():
    result = polytorch.fit(ZONED, HOURS, degree=1)
    assert result.predict(ZONED.t.dt.tz_convert("America/Lima")) == pytest.approx(HOURS)
    result.schema = replace(result.schema, inputs=(replace(result.schema.inputs[0], zoned=None),))
    assert result.predict(ZONED.t.dt.tz_convert(None)) == pytest.approx(result.predict(ZONED))


@pytest.mark.parametrize("form", ["%d/%m/%Y %H:%M%z", "%d/%m/%Y %H:%MZ"])
def test_a_date_format_may_have_a_zone(form, save):
    path = save("t,y\n" + "".join(ZONED.t.dt.tz_convert("UTC").dt.strftime(f"{form},1\n")))
    schema = open_path(path, date_format=form).schema
    assert schema.inputs[0].zoned
    assert values(open_inputs(path, schema))[:, 0].tolist() == HOURS.tolist()


@EITHER_WAY
@pytest.mark.parametrize("repeats", [1, 30])
@pytest.mark.usefixtures("small_blocks")
def test_training_rows_may_not_mix_the_kinds(repeats, own, other, save, tmp_path):
    moments = [*own.t] * repeats + [*other.t[:3]]
    with pytest.raises(InputError, match=rf"row {10 * repeats}, .*time zone"):
        polytorch.fit(moments, range(len(moments)))
    with pytest.raises(InputError, match=rf"line {10 * repeats + 2} .*time zone"):
        open_path(save("t,y\n" + "".join(f"{each},1\n" for each in moments)))
    write(own, tmp_path / "0.parquet")
    write(other, tmp_path / "1.parquet")
    with pytest.raises(InputError, match=r"1\.parquet.*time zone"):
        values(open_path(tmp_path))
