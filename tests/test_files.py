"""Text tables as people save them."""

import bz2
import gzip
import lzma
import tempfile
import zipfile
from concurrent.futures import wait

import numpy as np
import pandas as pd
import pytest

from polytorch.data.files import open_file, open_inputs
from polytorch.data.opening import open_source
from polytorch.data.schema import Column
from polytorch.data.settings import DataSettings
from polytorch.errors import InputError

NAN = np.nan
CLEAN = "x,y\n1.5,10\n-2,2000.5\n3,30\n"
VALUES = [[1.5, 10], [-2, 2000.5], [3, 30]]


def open_path(path, **settings):
    return open_source(DataSettings.parse({"path": path, "target": "y"} | settings))


def values(source):
    rows = source.read(0, source.span)
    return np.hstack([rows.x, rows.y])


SAME = {
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", " | "),
    "aligned": "   x      y\n 1.5     10\n  -2 \t2000.5\n   3     30\n",
    "decimal commas": "x;y\n1,5;10\n-2;2.000,5\n3;30\n",
    "decimal commas and spaces": "x y\n1,5 10\n-2 2000,5\n3 30\n",
    "quoted decimal commas": 'x,y\n"1,5",10\n-2,"2000,5"\n3,30\n',
    "thousands": 'x,y\n1.5,10\n−2,"2,000.5"\n3,30\n',
    "fortran": "x y\n1.5D0 1.0D+01\n-2. 2000.5\n3 30",
    "byte-order mark": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "mixed line ends": "x,y\r1.5,10\r\n-2,2000.5\n3,30",
    "comments": '# a "note, 1\n#\nx,y\n1.5,10\n# 7,8\n-2,2000.5\n#off\n3,30\n',
    "commented header": "# x y\n1.5 10\n-2 2000.5\n3 30\n",
    "commented header and more": '# A 5" pipe\n# y values\n# x y\n# m kg\n1.5 10\n-2 2000.5\n# x y\n3 30\n',
    "titles": "Plant data, March\nRows,3\nTarget,y\n\n" + CLEAN,
    "units": CLEAN.replace("y\n", "y\n(m),kg\n"),
    "empty rows and columns": ",,,\n,x,y,\n,1.5,10,\n\n,,,\n,-2,2000.5,\n  \n,3,30,\n,,,\n",
    "padding and case": ' X , "Y"\n 1.5 , 10 \n-2, "2000.5"\n3 ,30\n',
    "saved index": ",x,y\n0,1.5,10\n1,-2,2000.5\n2,3,30\n",
    "unused text": 'x,y,note\n1.5,10,"two\nlines, 3"\n-2,2000.5\n3,30,5" pipe\n',
    "unused bytes": b"x,y,note\n1.5,10,caf\xe9\n-2,2000.5,a\x00b\n3,30,c\n",
    "labels with #": "id,x,y\n#1,1.5,10\n#2,-2,2000.5\n#3,3,30\n",
}


@pytest.mark.parametrize("form", SAME)
def test_untidy_files_read_like_the_clean_one(form, save):
    source = open_path(save(SAME[form]))
    assert values(source).tolist() == VALUES
    assert [column.name.lower() for column in source.schema.inputs] == ["x"]


@pytest.mark.parametrize(("suffix", "library"), [("gz", gzip), ("bz2", bz2), ("XZ", lzma)])
def test_compressed_files(suffix, library, save):
    packed = library.compress(CLEAN.encode())
    assert values(open_path(save(packed, f"a.csv.{suffix}"))).tolist() == VALUES
    with pytest.raises(InputError, match="cannot read"):
        open_path(save(packed[:-9], f"a.csv.{suffix}"))


def test_a_zip_archive(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.csv", CLEAN)
    assert values(open_path(tmp_path / "a.zip")).tolist() == VALUES


def test_odd_names_stay_text(save):
    name = "a'); --\"[*"
    path = save(CLEAN.replace("x", '"' + name.replace('"', '""') + '"'), "it's [1]*.csv")
    assert values(open_path(path, inputs=name, missing_values="') OR true")).tolist() == VALUES


@pytest.mark.parametrize(
    ("text", "message", "option", "expected"),
    [
        (
            "x,y\n1,2,3\n4,5,6\n",
            "2 names but the rows have 3.*`names`",
            {"names": [*"xyz"]},
            [[1, 3, 2], [4, 6, 5]],
        ),
        (
            '"x","y","note"\n"1",5,2,\n"2",7,4,\n',
            "3 names but the rows have 4.*`names`",
            {"names": ["row", "x", "y", "note"], "inputs": "x"},
            [[5, 2], [7, 4]],
        ),
        ('x,y\n1,"1,234"\n', "'1,234'.*`decimal`", {"decimal": "."}, [[1, 1234]]),
        ("x;y\n1;1.234\n", "'1.234'.*`decimal`", {"decimal": ","}, [[1, 1234]]),
        (
            "x,y\n01/02/2024,1\n01/03/2024,2\n",
            "`date_format`",
            {"date_format": "%d/%m/%Y"},
            [[0, 1], [29, 2]],
        ),
        ("n,x,y\na,1,2\nb,3,5\nTotal,4,7\n", "line 4 .*`footer` to 1", {"footer": 1}, [[1, 2], [3, 5]]),
        ("x,y\n" + "1,2\n" * 4 + "4,8\n", "line 6 .*`footer`", {"footer": 0}, [[1, 2]] * 4 + [[4, 8]]),
        ("x,y\n1,2\n3,ERR\n", "`missing_values`", {"missing_values": "err"}, [[1, 2], [3, NAN]]),
        ("x,y\n1,2\n".encode("utf-16"), "`encoding`", {"encoding": "utf-16"}, [[1, 2]]),
        (
            "x,y\n1,2\nx,y,n\n3,4,a\n5,6,7\n8,9,1\n",
            "line 3 .*`skip` to 2",
            {"skip": 2, "inputs": "x"},
            [[3, 4], [5, 6], [8, 9]],
        ),
        ("x:y\n1:2\n", "no column 'y'", {"separator": ":"}, [[1, 2]]),
        ('"Open\nx,y\n1,2\n', "line 1 has a quote", {"skip": 1}, [[1, 2]]),
    ],
)
def test_an_ambiguous_file_is_refused_until_an_option_settles_it(text, message, option, expected, save):
    with pytest.raises(InputError, match=message):
        open_path(save(text))
    np.testing.assert_equal(values(open_path(save(text), **option)), expected)


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        ("", {}, "is empty"),
        ("x,y\n", {"inputs": "x"}, "has no rows"),
        ("x,y\n", {}, "has no rows"),
        ("Temp C   y\n1   2\n3   4\n", {}, "3 names but the rows have 2"),
        (CLEAN, {"separator": "::"}, "separator: should be one"),
        ("x,z,y\n1,1,2\n\n3,oops,4\n5,2,6\n", {}, r"line 4 of .*, column 'z': 'oops' is not a number"),
        ("x,y\nabc,2\n3,4\n5,6\n", {}, "line 2 .*'abc'"),
        ("x,z,y\n1,$5,2\n3,$6,4\n", {}, r"column 'z': '\$5'"),
        ("x,y\n1,2\n3,4,5\n6,7\n", {}, "line 3 .* has 3 fields but the table has 2"),
        ("x y z\n1 2 3\n4 6\n7 8 9\n", {"inputs": "x"}, "line 3 .* has 2 fields"),
        ('x,y,n\n1,2,a\n3,4,"b\n5,6,c\n7,8,"d"\n', {}, "line 3 has a quote"),
        ("x,yield\n1,2\n", {"target": "yeild"}, "did you mean 'yield'"),
        ("x y h n\n1 2 3 a\n4 6 a\n7 8 9 b\n5 2 1 b\n", {"inputs": "x"}, "line 3 .* has 3 fields"),
        ("# x y\n1 10\n2 20\n\n# y x\n40 4\n", {}, "line 5 .* another order"),
        ("x,x,y\n1,2,3\n", {}, "2 columns are called 'x'"),
        ("1,2\n3,4\n", {}, "have no names; give a position"),
        ("0,1\n0.5,1.5\n", {"target": 1}, "set `header`"),
        (CLEAN, {"inputs": ["x", "y"]}, "used twice"),
        (CLEAN, {"log": "x"}, "line 3 .*'x': -2 has no logarithm"),
        (CLEAN, {"names": "a"}, "lists 1 names"),
        (CLEAN, {"date_format": "%Y%Q"}, "`date_format`"),
        ("x,y\n2024-01-01,1\n2024-02-30,2\n2024-03-01,3\n", {}, "line 3 .*'2024-02-30' is not a date"),
        ("x,y\n1,2024-01-01\n", {}, "only be among the `inputs`"),
    ],
)
def test_bad_files_name_the_cause(text, settings, message, save):
    with pytest.raises(InputError, match=message):
        open_path(save(text), **settings)


@pytest.mark.parametrize("name", ["absent.csv", "absent.npy", "absent.xlsx", "absent.parquet", "*.parquet"])
def test_absent_files(name, tmp_path):
    with pytest.raises(InputError, match=r"No such file|no Parquet file"):
        open_path(tmp_path / name)


def test_missing_values_become_nan_and_rows_know_their_lines(save):
    source = open_path(save("# note\nx,y\n1,\n\n#N/A,2\n?,-200.0\n4,5\n"), missing_values=-200)
    np.testing.assert_equal(values(source), [[1, NAN], [NAN, 2], [NAN, NAN], [4, 5]])
    assert [source.locate(row).split()[1] for row in range(4)] == ["3", "5", "6", "7"]
    assert source.missing == "drop"


def test_positions_weights_and_logarithms(save):
    source = open_path(save("Title\n\n1 2 10\n3 4 100\n"), target=-1, weight=0, log=2)
    assert source.schema.inputs == (Column("x", position=1),)
    np.testing.assert_allclose(values(source), [[2, np.log(10)], [4, np.log(100)]])
    assert source.read(0, 2).weight.tolist() == [1, 3]


def test_a_numeric_name_is_a_name(save):
    assert values(open_path(save("2019,2020\n1,2\n3,4\n"), target=2020)).tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    "days",
    [
        ("2024-01-31", "2024-02-03 12:00"),
        ("2024-01-31T01:00:00+01:00", "2024-02-03T12:00:00Z"),
        ("31/01/2024", "03/02/2024 12:00"),
        ("1/31/24", "2/3/24 12:00 PM"),
        ("31.01.2024", "3.2.2024 12:00:00"),
        ("31 Jan 2024", "3 Feb 2024 12:00"),
    ],
)
def test_dates(days, save):
    source = open_path(save("x,y\n{},1\n{},2\n,3\n".format(*days)))
    assert source.schema.inputs == (Column("x", origin="2024-01-31", unit="day"),)
    np.testing.assert_equal(values(source)[:, 0], [0, 3.5, NAN])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("B,note,a\n1,p,2\n,q,-200\n", [[2, 1], [NAN, NAN]]),
        ("a,b\n1,2\n,\n\n3,4\n,\n", [[1, 2], [NAN, NAN], [3, 4], [NAN, NAN]]),
        ("a,b,y\n1,2,soon\n3,4,\n", [[1, 2], [3, 4]]),
        ("1,2\n", [[1, 2]]),
        ("a,b\n", np.empty((0, 2))),
    ],
)
def test_prediction_keeps_every_row(text, expected, save):
    schema = open_path(save("a,b,y\n1,2,3\n"), missing_values=-200).schema
    np.testing.assert_equal(values(open_inputs(save(text), schema)), expected)


def test_prediction_from_one_column_keeps_blank_lines(save):
    schema = open_path(save("x,y\n2024-01-01,1\n2024-01-09,2\n")).schema
    source = open_inputs(save('x\n\n2024-01-03\n""\n2023-12-31\n\n'), schema)
    np.testing.assert_equal(values(source)[:, 0], [NAN, 2, NAN, -1])


def test_prediction_without_names_goes_by_position(save):
    schema = open_path(save("1,2,3\n4,5,6\n"), target=0).schema
    assert values(open_inputs(save("7,8,9\n"), schema)).tolist() == [[8, 9]]
    assert values(open_inputs(save("8,9\n"), schema)).tolist() == [[8, 9]]
    with pytest.raises(InputError, match="1 columns but the model takes 2"):
        open_inputs(save("8\n"), schema)


def test_prediction_by_position_takes_no_index_and_no_decimals_for_a_column(save):
    schema = open_path(save("1,2,3\n4,5,6\n"), target=-1).schema
    assert values(open_inputs(save(",a,b\n0,8,9\n"), schema)).tolist() == [[8, 9]]
    with pytest.raises(InputError, match="4 columns but the model takes 2"):
        open_inputs(save(",a,b,y\n0,8,9,1\n"), schema)
    schema = open_path(save("1,5;3\n2,5;5\n"), target=-1).schema
    with pytest.raises(InputError, match="may be decimal"):
        open_inputs(save("2,5\n3,75\n"), schema)
    assert values(open_inputs(save('"2,5",1\n"3,75",2\n'), schema)).tolist() == [[2.5], [3.75]]


def test_a_distant_comment_is_the_header_only_if_it_holds_just_the_names(save):
    schema = open_path(save("a,b,y\n1,2,3\n")).schema
    assert values(open_inputs(save("# b, a\n# logger v2\n2,8\n"), schema)).tolist() == [[8, 2]]
    with pytest.raises(InputError, match="have no names"):
        open_path(save("# y against x\n#\n1 3 0.1\n2 5 0.3\n"), inputs="x")


@pytest.mark.usefixtures("small_blocks")
def test_a_large_file_streams_exactly_and_leaves_nothing_behind(save, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    expected = np.random.default_rng(0).normal(size=(300, 2))
    text, lines = "x,note,y\n", []
    for row, (x, y) in enumerate(expected.tolist()):
        text += {70: "\n", 140: "# pause,1,2\n", 141: ",,\n"}.get(row, "")
        lines.append(text.count("\n") + 1)
        text += f"{x!r}," + ('"a\nb"' if row % 50 == 49 else "c") + f",{y!r}\n"
    source = open_path(save(text + "Source: us\n"), footer=1)
    assert not source.resident
    assert (values(source) == expected).all()
    assert source.read(290, 400).x[:, 0].tolist() == expected[290:, 0].tolist()
    assert [int(source.locate(row).split()[1]) for row in range(300)] == lines
    assert [path.name for path in tmp_path.iterdir()] == ["data.csv"]


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("blocks", [0, 2, 100])
def test_reading_ahead_can_stop_anywhere(blocks, save):
    path = save("x,y\n" + "".join(f"{row},{-row}\n" for row in range(1000)))
    with open_file(DataSettings.parse({"path": path, "target": "y"})) as file:
        file.table.read_ahead(file.selection, iter([False] * blocks + [True]).__next__)
        source = file.source()
    assert values(source).tolist() == [[row, -row] for row in range(1000)]
    assert source.locate(700) == f"line 702 of {path}"


def test_a_fault_met_in_reading_ahead_is_raised(save):
    settings = DataSettings.parse({"path": save("x,y\n1,2\n3,oops\n5,6\n"), "target": "y"})
    with (
        open_file(settings) as file,
        pytest.raises(InputError, match="oops"),
        file.reading_ahead() as reading,
    ):
        wait([reading])


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize(
    ("header", "lines", "expected"),
    [
        ("x y", "   1.5 \t   2 \n NA 3\n", [[1.5, 2], [NAN, 3]]),
        ("x;y;", "1,5;1.002,5;\n n/a ;3;\n", [[1.5, 1002.5], [NAN, 3]]),
        ("x,y", "2024-01-05,1\n1900-01-01,2\n", [[0, 1], [NAN, 2]]),
    ],
)
def test_large_untidy_files(header, lines, expected, save):
    source = open_path(save(f"{header}\n{lines * 200}"), missing_values="1900-01-01")
    np.testing.assert_equal(values(source), expected * 200)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize(
    ("line", "message"),
    [("1.5,,oops", "'oops'"), ("1.5,,2,3", "4 fields"), ("1.5,7,2", "empty at the top")],
)
def test_a_fault_deep_in_a_large_file_is_located(line, message, save):
    with pytest.raises(InputError, match=f"line 502 .*{message}"):
        open_path(save("x,z,y\n" + "1.5,,2\n" * 500 + line + "\n" + "1.5,,2\n" * 500))


REAL = {
    "AirQualityUCI.csv": {"sep": ";", "decimal": ","},
    "Auto.data": {"sep": r"\s+", "na_values": "?"},
    "bluegills.txt": {"sep": "\t", "header": None},
    "winequality-red.csv": {"sep": ";"},
    "co2_mm_mlo.csv": {"skiprows": 52, "header": None},
}


def test_real_files_read_as_pandas_reads_them_when_told_how(shared):
    paths = sorted([*(shared / "real").iterdir(), *(shared / "nist").glob("*.csv")])
    assert len(paths) > 20
    for path in paths:
        frame = pd.read_csv(path, **REAL.get(path.name, {}))
        numbers = frame.dropna(how="all").dropna(axis=1, how="all").select_dtypes("number")
        names = [*"abcdefgh"] if path.name.startswith("co2") else []
        source = open_path(path, target=numbers.columns.tolist()[-1], names=names)
        np.testing.assert_allclose(values(source), numbers.to_numpy(float), rtol=1e-15, err_msg=path.name)


def test_the_short_header_of_the_co2_file_is_refused(shared):
    with pytest.raises(InputError, match=r"line 52 .* 7 names but the rows have 8 fields.*`names`"):
        open_path(shared / "real" / "co2_mm_mlo.csv", target="average")
