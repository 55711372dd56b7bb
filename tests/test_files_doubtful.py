"""Files that could lose a row or be misread without a word."""

import re

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import polytorch
from polytorch.data.arrays import as_inputs, as_source
from polytorch.data.files import open_inputs
from polytorch.data.schema import Column, Schema
from polytorch.data.settings import ReadSettings
from polytorch.errors import InputError
from tests.test_files import NAN, open_path, values

SQUARES = "".join(f"r{x},{x},{x * x}\n" for x in range(1, 13))
ROWS = [[x, x * x] for x in range(1, 13)]


def inputs(path, names, **reading):
    schema = Schema(tuple(map(Column, names)), (), named=True)
    return values(open_inputs(path, schema, ReadSettings.parse(reading)))


@pytest.mark.parametrize(
    ("text", "names", "expected"),
    [
        ("a,b\n,\n1,1\n2,2\n,\n", "ab", [[NAN, NAN], [1, 1], [2, 2], [NAN, NAN]]),
        ("a,b\nm,kg\n,\n\n1,1\n\n", "ab", [[NAN, NAN], [1, 1]]),
        ("a,b\n,\n", "ab", [[NAN, NAN]]),
        (",\nNA,NA\n1,1\n", "ab", [[NAN, NAN], [NAN, NAN], [1, 1]]),
        ("Title,\n,\n1,1\n", "ab", [[1, 1]]),
        ("NA\n3\n4\n", "a", [[NAN], [3], [4]]),
        ('a\n3\n""\n', "a", [[3], [NAN]]),
        ("id,a\n# 1,5\n# 2,6\n", "a", [[5], [6]]),
        ("id,a\n#1,5\n#2\n#3,6\n", "a", [[5], [NAN], [6]]),
        ("a\n1,5\nNA\n2\n", "a", [[1.5], [NAN], [2]]),
    ],
)
def test_each_row_gets_a_prediction(text, names, expected, save):
    np.testing.assert_equal(inputs(save(text), names), expected)


def test_one_column_of_decimal_commas_without_a_name(save):
    assert inputs(save("1,5\n2,5\n"), "a", decimal=",").tolist() == [[1.5], [2.5]]


@pytest.mark.parametrize(
    ("below", "footer"),
    [
        ("Total,6,50\n" + "Note: rounded\n" * 14, 15),
        (",78,650\nSource: ONS\n", 2),
        ("Total sales,6.5,650\n", 1),
        ("Company total,1,650\n", 1),
        ("Toplam,6.5,650\n", 1),
        ("Toplam,78.01,650.2\n", 1),
        (",78,650\n,6.5,54.17\n", 2),
        (",6.5,54.17\n,78,650\n", 2),
        ("All stores,78,8.33\n", 1),
        ("Max,12,144\nMin,1,1\nStd dev,3.6,48\n", 3),
        ("Mean,6.5,54\nSD,3.6,48\nMin,1,1\nMax,12,144\nN,12,12\n", 5),
        ("Mean,6.5,54\nSD,3.6,48\nQ1,3,9\nMin,1,1\nMax,12,144\nSkew,0,0.6\n", 6),
        ("Min,1,1\nMax,12,144\nSD,3.6,48\nn,12,12\n", 4),
        ("SD,3.6,48\n%RSD,55,89\n", 2),
        ("Mittelwert,6.5,54\nStabw,3.6,48\n", 2),
    ],
)
def test_totals_below_the_table(below, footer, save):
    path = save("n,x,y\n" + SQUARES + below)
    with pytest.raises(InputError, match=f"line 14 .*`footer` to {footer} "):
        open_path(path)
    assert values(open_path(path, footer=footer)).tolist() == ROWS


@pytest.mark.parametrize("total", ["Sum,6.5,650", "Europe,78,650"])
def test_totals_below_the_header(total, save):
    path = save(f"n,x,y\n{total}\n{SQUARES}")
    with pytest.raises(InputError, match=r"line 2 .*totals.*`skip` to 2"):
        open_path(path)
    assert values(open_path(path, skip=2, names="n,x,y")).tolist() == ROWS
    assert open_path(path, footer=0).span == 13


@pytest.mark.parametrize(
    "text",
    [
        "n,x,y\n" + SQUARES.replace("r12", "Sumatra"),
        "n,x,y\n" + SQUARES.replace("r", "Mean "),
        "n,x,y\n" + SQUARES.replace("r12", "Std 5"),
        "n,x,y\n" + SQUARES.replace("r12", "Max"),
        "n,x,y\n" + SQUARES.replace("r10", "Max").replace("r12", "Min"),
        "n,x,y\n" + SQUARES.replace("r10", "N").replace("r11", "SD").replace("r12", "SE"),
        "n,x,y\n" + SQUARES.replace("r10", "Max").replace("r1,", "Median income,"),
        "n,x,y\n" + SQUARES.replace("r5", "paid in total"),
        "n,x,y\n" + SQUARES.replace("r2", "Total cholesterol"),
        "n,x,y\n" + re.sub(r"r\d+", "Rain total", SQUARES),
        "n,x,y,note\n" + SQUARES.replace("\n", ",\n").replace("81,", "81,not in the total"),
        "n,x,y,note\n" + SQUARES.replace("\n", ",\n").replace("144,", "144,mean of two"),
        "n,x,y\n,1/s,m\n" + SQUARES,
        "n,x,y\n" + SQUARES.replace("r", "# "),
        "n,x,y\n" + SQUARES.replace("r", "1_"),
    ],
)
def test_rows_that_only_seem_doubtful(text, save):
    assert values(open_path(save(text), inputs="x")).tolist() == ROWS


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        ("x,y\n<1,<2\n2,2\n3,3\n4,4\n", {}, "line 2 .*'<1'"),
        ("x,y\n<1,<2\n2,2\n3,3\n4,4\n", {"target": 1}, "line 2 .*'<1'"),
        ("x,y\n1,2\n", {"missing_values": "-200,-999"}, "repeat --missing-values"),
        ("x,y\n1,2\n", {"missing_values": "999,9999"}, "repeat --missing-values"),
        ("x,y\n1,2\n", {"missing_values": "[-999]"}, "repeat --missing-values"),
        ("x,y\n1,2\n", {"missing_values": "-999 -9999"}, "repeat --missing-values"),
        ("x,y\n1,2\n", {"missing_values": "NA;-999"}, "repeat --missing-values"),
        ('n,x,y\na,1,2\n",2,3\nb,3,4\n",4,5\nc,5,6\n', {}, "line 3 .* up to line 5"),
        ("x,y\n" + "".join(f"15/06/{year},1\n" for year in range(61, 73)), {}, "`first_year`"),
        ("x,y\n" + "".join(f"24/03/{day},1\n" for day in range(13, 25)), {}, "`date_format`.*%y/%m/%d"),
        ("x,y\n1,2\n1_1,3\n4,5\n", {}, "line 3 .*'1_1' is not a number"),
        ("température,y\n1,2\n".encode("cp1252"), {}, "`encoding`"),
        ("température,y\n1,2\n".encode("cp1252"), {"inputs": "température"}, "`encoding`"),
        ("x,y\n01/2020,1\n02/2020,2\n", {"inputs": "x"}, "`date_format`"),
    ],
)
def test_doubtful_files_are_refused(text, settings, message, save):
    with pytest.raises(InputError, match=message):
        open_path(save(text), **settings)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize(
    ("lines", "message"),
    [("a,1_1,2", "'1_1'"), ('",1,2\n",3,4', "ditto"), ("# 3,1,2", "`comments`")],
)
def test_doubts_deep_in_a_large_file(lines, message, save):
    with pytest.raises(InputError, match=f"line 502 .*{message}"):
        open_path(save("n,x,y\n" + "a,1.5,2\n" * 500 + lines + "\n" + "a,1.5,2\n" * 500))


def test_two_digit_years_may_cross_2000(save):
    assert values(open_path(save("x,y\n31/12/99,1\n01/01/00,2\n")))[:, 0].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("text", "marker"),
    [
        ('x,y\n"-9,999.0",1\n2.5,3\n', "-9,999"),
        ("x;y\n-9.999,0;1\n2,5;3\n", "-9.999"),
        ("x;y\n-99,50;1\n2,5;3\n", "-99.5"),
    ],
)
def test_markers_are_read_as_their_column_is(text, marker, save):
    np.testing.assert_equal(values(open_path(save(text), missing_values=marker)), [[NAN, 1], [2.5, 3]])


def test_a_row_or_a_comment(save):
    path = save("n,x,y\n# 3,1,2\nb,3,4\n")
    with pytest.raises(InputError, match=r"line 2 .*`comments`"):
        open_path(path)
    assert values(open_path(path, comments=True)).tolist() == [[3, 4]]
    assert values(open_path(path, comments=False)).tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize(("name", "settings"), [("# of rooms", {}), ("# beds", {"inputs": "# beds"})])
def test_a_name_may_start_with_a_hash(name, settings, save):
    assert open_path(save(f"{name},y\n1,2\n3,4\n"), **settings).schema.inputs == (Column(name),)


@pytest.mark.parametrize(
    "text",
    [
        "Country,2019,2020\nA,5,7\nB,6,9\n",
        "Title,,\nCountry,2019,2020\nA,5,7\nB,6,9\n",
        ",0,1\n0,5,7\n1,6,9\n",
        "0,1\n5,7\n6,9\n",
    ],
)
def test_a_header_of_numbers(text, save):
    with pytest.raises(InputError, match="`header`"):
        open_path(save(text), target=-1)
    assert values(open_path(save(text), target=-1, header=True)).tolist() == [[5, 7], [6, 9]]


@pytest.mark.parametrize(
    ("training", "new", "expected"),
    [
        ("x;y\n920;1,5\n1.020;6,5\n1.120;7\n", "x\n1.020\n", 1020),
        ("x;y\n920;1,5\n1.020;6,5\n1.120;7\n", "x\n1.25\n", 1.25),
        ("x,y\n01/01/2024,1\n13/01/2024,2\n20/03/2024,4\n", "x\n01/02/2024\n", 31),
        ("x,y\n01/01/2024,1\n13/01/2024,2\n20/03/2024,4\n", "x\n02/13/2024\n", 43),
    ],
)
def test_a_saved_model_breaks_ties_as_in_training(training, new, expected, save, tmp_path):
    schema = polytorch.load(
        polytorch.fit(open_path(save(training)), degree=1).save(tmp_path / "model")
    ).schema
    assert values(open_inputs(save(new), schema)).tolist() == [[expected]]


def test_a_point_between_commas_is_not_taken_for_thousands_as_in_training(save):
    schema = open_path(save("x;y\n1,5;1\n2,5;6\n")).schema
    with pytest.raises(InputError, match=r"'1.250' can be read in two ways"):
        open_inputs(save("x,id\n1.250,a\n2.375,b\n"), schema)


def test_one_column_cannot_stand_for_two_whose_names_differ_in_case(save):
    schema = open_path(save("T,t,y\n1,2,3\n2,1,5\n")).schema
    with pytest.raises(InputError, match="no column 't'"):
        open_inputs(save("T\n2\n3\n"), schema)
    with pytest.raises(InputError, match="no column 'T'"):
        as_inputs(pd.DataFrame({"t": [0.5]}), schema)


@pytest.mark.parametrize("doses", [[1] * 10 + [10] * 3, [*range(16), 120]])
def test_a_level_that_is_the_sum_of_the_lower_ones_is_no_total(doses, save):
    assert open_path(save("x,y\n" + "".join(f"{x},{at}\n" for at, x in enumerate(doses)))).span == len(doses)


def test_rows_without_numbers_do_not_hide_totals_at_the_top(save):
    path = save("n,x,y\nAll,3,50\n" + "".join(f"r,{x},10\n" for x in range(1, 6)) + "Source: lab,,\n" * 2)
    with pytest.raises(InputError, match=r"line 2 .*totals"):
        open_path(path)


def test_a_default_input_may_not_take_most_of_the_rows(save):
    path = save("n,x,y,,value\n" + SQUARES.replace("\n", ",,\n").replace(",,\n", ",,0.5\n", 3))
    with pytest.raises(InputError, match=r"'value' .*blank in most.*`inputs`"):
        open_path(path)
    assert values(open_path(path, inputs="x")).tolist() == ROWS
    assert open_path(path, inputs=["x", "value"]).span == 12


def test_unused_columns_are_named(save, tmp_path):
    path = save(",date,x,age,y\n0,2024-01-01,1,3 months,2\n1,2024-01-02,2,4 months,5\n2,2024-01-03,4,-,6\n")
    result = polytorch.load(polytorch.fit(open_path(path), degree=1).save(tmp_path / "model"))
    assert result.schema.unused == ("0", "date", "age")
    assert "\nunused '0', 'date', 'age'" in str(result)
    assert open_path(path, inputs="x").schema.unused == ()


@pytest.mark.parametrize("labels", [[2019, 2020], [1, 0]])
def test_integer_labels_of_a_frame_are_names(labels):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(9, 2)), columns=labels)
    y = (frame[labels[0]] + 5 * frame[labels[1]]).to_numpy()
    np.testing.assert_allclose(polytorch.fit(frame, y, degree=1).predict(frame[labels[::-1]]), y, atol=1e-5)


def test_an_arrow_table_is_matched_by_name_and_an_unknown_kind_is_refused():
    table = pa.table({"a": [0, 1, 2, 4], "b": [1.0, 3.0, 2.0, None], "y": [10, 32, 24, 0]})
    result = polytorch.fit(table.select(["a", "b"]), table["y"], degree=1, missing="drop")
    assert [column.name for column in result.schema.inputs] == ["a", "b"]
    np.testing.assert_allclose(result.predict(table.select(["b", "a"]).to_batches()[0][:3]), [10, 32, 24])

    coded = pa.table(pd.DataFrame({"a": pd.Categorical([1, None]), "b": 2.0}, index=[7, 3]))
    np.testing.assert_allclose(result.predict(coded), [22, np.nan])
    assert len(as_source(coded, [1, 2]).schema.inputs) == 2

    class Unknown(list):
        columns = ("b", "a")

    with pytest.raises(InputError, match="cannot be matched by name"):
        result.predict(Unknown([[1.0, 0.0]]))


def test_default_labels_in_another_order_are_refused():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(9, 2)))
    result = polytorch.fit(frame, frame[0] + 5 * frame[1], degree=1)
    with pytest.raises(InputError, match=r"'1', '0'.*sort_index"):
        result.predict(frame[[1, 0]])
    np.testing.assert_allclose(result.predict(frame), frame[0] + 5 * frame[1], atol=1e-5)


@pytest.mark.parametrize("line", ["[s],[N]", "°C,MW", "years,people", "mg/l,pH", "-----,-----"])
def test_units_need_no_setting(line, save):
    assert inputs(save(f"a,b\n{line}\n1,2\n3,4\n"), "ab").tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize(("line", "marker"), [("error,error", "error"), ("-,-", "-")])
def test_units_or_a_row_of_words(line, marker, save):
    path = save(f"a,b\n{line}\n1,2\n3,4\n")
    with pytest.raises(InputError, match=r"line 2 .*`units`"):
        inputs(path, "ab")
    with pytest.raises(InputError, match=r"line 2 .*is not a number"):
        inputs(path, "ab", units=False)
    assert inputs(path, "ab", units=True).tolist() == [[1, 2], [3, 4]]
    np.testing.assert_equal(inputs(path, "ab", missing_values=marker), [[NAN, NAN], [1, 2], [3, 4]])


@pytest.mark.parametrize("line", ["# 3,9,9", "#3,9,9"])
@pytest.mark.parametrize("at", [0, 1, 3])
def test_a_row_that_starts_with_a_number_can_be_commented_out(line, at, save):
    lines = ["1,1,2", "2,3,4", "#N/A,5,6", "5,7,8"]
    lines.insert(at, line)
    source = open_path(save("\n".join(["id,x,y", *lines])), inputs="x")
    assert values(source).tolist() == [[1, 2], [3, 4], [5, 6], [7, 8]]


def test_comments_may_have_no_space(save):
    assert values(open_path(save("n,x,y\na,1,2\n#b,9,9\nc,3,4\n"), comments=True)).tolist() == [
        [1, 2],
        [3, 4],
    ]


@pytest.mark.parametrize("years", [(1955, 1962), (1961, 1972), (1945, 1975), (1999, 2055)])
def test_first_year_settles_the_century(years, save):
    path = save("x,y\n" + "".join(f"15/06/{year % 100:02},1\n" for year in years))
    with pytest.raises(InputError, match="`first_year`"):
        open_path(path)
    source = open_path(path, first_year=years[0])
    days = np.diff(np.array([f"{year}-06-15" for year in years], "M8[D]")).astype(int)
    assert source.schema.inputs[0].origin == f"{years[0]}-06-15"
    assert values(source)[:, 0].tolist() == [0, *days]


def test_a_century_that_does_not_suit_the_model_is_refused(save):
    schema = open_path(save("x,y\n15/06/1920,1\n15/06/1930,2\n")).schema
    with pytest.raises(InputError, match="`first_year`"):
        open_inputs(save("x\n15/06/21\n"), schema, ReadSettings(date_format="%d/%m/%y"))


@pytest.mark.usefixtures("small_blocks")
def test_a_doubtful_century_deep_in_a_large_file(save):
    with pytest.raises(InputError, match="`first_year`"):
        open_path(save("x,y\n" + "".join(f"15/06/{year},1\n" * 50 for year in range(40, 80))))


@pytest.mark.parametrize(("cells", "grouped"), [("920 1.025", [920, 1025]), ("7 1.020", [7, 1020])])
def test_a_point_among_whole_numbers(cells, grouped, save):
    path = save("\n".join(["a", *cells.split()]))
    with pytest.raises(InputError, match="`decimal`"):
        inputs(path, "a")
    assert inputs(path, "a", decimal=",")[:, 0].tolist() == grouped


@pytest.mark.parametrize("cells", ["1.020 2.500", "0 1.020", "2 1.125", "920 1.020 1.5", "1500 1.020"])
def test_a_point_that_is_plainly_decimal(cells, save):
    assert inputs(save("\n".join(["a", *cells.split()])), "a")[:, 0].tolist() == list(
        map(float, cells.split())
    )


@pytest.mark.parametrize("form", ["pandas", "nullable", "polars", "csv", "parquet", "npy"])
def test_long_whole_numbers_are_refused_where_rounding_would_matter(form, tmp_path):
    def fit(step):
        frame = pd.DataFrame({"t": 1_700_000_000_000_000_001 + step * np.arange(9), "y": np.arange(9.0)})
        frames = {"pandas": frame, "nullable": frame.convert_dtypes(), "polars": pl.from_pandas(frame)}
        if form in frames:
            return polytorch.fit(frames[form][["t"]], frame["y"], degree=1)
        frame.to_csv(tmp_path / "a.csv", index=False)
        frame.to_parquet(tmp_path / "a.parquet")
        np.save(tmp_path / "a.npy", frame.to_records(index=False))
        return polytorch.fit(open_path(tmp_path / f"a.{form}"), degree=1)

    with pytest.raises(InputError, match=r"'t'.*multiples of 256.*span only 800;"):
        fit(100)
    assert fit(10**9).rmse < 1e-6


def test_logarithms_do_not_hide_totals(save):
    with pytest.raises(InputError, match=r"line 14 .*totals"):
        open_path(save("n,x,y\n" + SQUARES + ",78,650\n"), log="y")


@pytest.mark.parametrize("label", ["Subtotal", "North Total", "TOTAL:", "Total (North)", "north_total"])
@pytest.mark.parametrize("repeats", [2, 40])
@pytest.mark.usefixtures("small_blocks")
def test_totals_among_the_rows(label, repeats, save):
    path = save("n,x,y\n" + f"{SQUARES}{label},78,650\n" * repeats + "Grand Total,156,1300\n")
    with pytest.raises(InputError, match=r"line 14 .*`totals`"):
        open_path(path, footer=1)
    assert values(open_path(path, totals=True)).tolist() == ROWS * repeats
    assert open_path(path, totals=False).span == len(inputs(path, "x", totals=True)) == 13 * repeats + 1


@pytest.mark.parametrize("group", [ROWS[1:2], ROWS[:6]], ids=["one row", "six rows"])
def test_totals_with_a_column_of_their_own(group, save):
    rows = "".join(f",{x},{y}\n" for x, y in group)
    x, y = np.sum(group, axis=0)
    path = save("n,x,y\n" + "".join(f"{rows}G{at} Total,{x},{y}\n" for at in range(12)))
    with pytest.raises(InputError, match="`totals`"):
        open_path(path, footer=1)
    assert values(open_path(path, totals=True)).tolist() == group * 12


def test_totals_that_are_over_half_the_rows(save):
    path = save("n,x,y\n" + "".join(f",{x},{y}\nTotal,{x},{y}\n" for x, y in ROWS) + "Grand Total,78,650\n")
    assert values(open_path(path, totals=True)).tolist() == ROWS


def test_one_subtotal_among_names_with_the_word(save):
    names = "Total Wine,5,9\nShell,7,2\n" * 3
    with pytest.raises(InputError, match=r"line 14 .*`totals`"):
        open_path(save(f"n,x,y\n{SQUARES}North total,78,650\n{names}{SQUARES}"))
    assert open_path(save(f"n,x,y\nShell,5,9\nTotal Wine,5,9\n{SQUARES}")).span == 14


@pytest.mark.parametrize("names", [["Total nitrogen", "Nitrate", "Ammonia"], ["total"]])
def test_a_name_with_the_word_is_no_total_though_some_rows_add_up(names, save):
    numbers = np.random.default_rng(0).integers(2, 30, (3_000, 2))
    lines = (f"{names[(at + 1) % len(names)]},{x},{y}\n" for at, (x, y) in enumerate(numbers))
    assert open_path(save("n,x,y\n" + "".join(lines))).span == 3_000


def test_totals_above_their_rows_and_beside_a_usual_word(save):
    group = re.sub(r"r\d+", "Rain total,", f"r0North total,78,650\n{SQUARES}")
    path = save("what,where,x,y\n" + group * 3)
    with pytest.raises(InputError, match=r"line 2 .*`totals`"):
        open_path(path)
    assert values(open_path(path, totals=True)).tolist() == ROWS * 3


@pytest.mark.parametrize("order", [1, -1])
def test_a_series_that_doubles_has_no_total(order, save):
    assert open_path(save("x,y\n" + "".join(f"{2**n},{3 * 2**n}\n" for n in range(24)[::order]))).span == 24
    assert open_path(save("x,y\n" + "".join(f"{2000 + n},{2**n}\n" for n in range(12)[::order]))).span == 12


def test_a_footer_is_not_advised_where_it_would_take_rows(save):
    path = save(f"n,x,y\nTotal,79,651\n{SQUARES}")
    assert values(open_path(path, totals=True)).tolist() == ROWS
    with pytest.raises(InputError, match=r"line 14 .*`totals`"):
        open_path(save(f"n,x,y\n{SQUARES}Subtotal,78,650\nother,1,1\n"))


@pytest.mark.usefixtures("small_blocks")
def test_the_order_of_day_and_month_may_matter_only_deep_in_a_large_file(save):
    moments = pd.date_range("2024-01-01", periods=600, freq="5min")
    path = save("x,y\n" + "".join(moments.strftime("%m/%d/%Y %H:%M,1\n")))
    with pytest.raises(InputError, match=r"line 290 .*differ on '01/02/2024 00:00'.*%m/%d/%Y"):
        open_path(path)
    assert values(open_path(path, date_format="%m/%d/%Y"))[-1, 0] == 599 * 300
    assert open_path(save("x,y\n" + "".join(moments[:288].strftime("%m/%d/%Y %H:%M,1\n")))).span == 288


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize(
    ("first", "later", "mark"),
    [("7;1", "1.025;1", ","), ("40,1", "1.025,1", ","), ("7,1", '"1,025",1', ".")],
)
def test_thousands_may_start_only_deep_in_a_large_file(first, later, mark, save):
    path = save("\n".join([f"x{first[-2]}y", *[first] * 500, *[later] * 500]))
    with pytest.raises(InputError, match=r"line 502 .*two ways; set `decimal`"):
        open_path(path)
    assert values(open_path(path, decimal=mark))[-1, 0] == 1025


@pytest.mark.usefixtures("small_blocks")
def test_plain_decimals_may_start_deep_in_a_large_file(save):
    assert values(open_path(save("x,y\n" + "0,1\n" * 500 + "1.025,2.5\n" * 500)))[-1].tolist() == [1.025, 2.5]


def test_a_date_format_leaves_amounts_alone(save):
    rows = "".join(f"2020{month:02},{20_000 + month},{199_901 + 7 * month},1\n" for month in range(1, 13))
    schema = open_path(save("t,a,b,y\n" + rows), date_format="%Y%m", inputs=["t", "a", "b"]).schema
    assert [column.origin for column in schema.inputs] == ["2020-01-01", None, None]
    with pytest.raises(InputError, match="fits no column"):
        open_path(save("t,y\n20241,1\n20249,2\n202410,3\n"), date_format="%Y%m")
    with pytest.raises(InputError, match=r"several columns.*2020 and 1550"):
        open_path(save("t,a,y\n2020,1550,1\n2021,1950,2\n"), date_format="%Y")


def test_durations_may_pass_a_day(save):
    assert values(open_path(save("x,y\n06:00:00,1\n30:00:00,2\n144:00:00,3\n")))[:, 0].tolist() == [
        0.25,
        1.25,
        6,
    ]


@pytest.mark.parametrize("cells", [["1:30", "12:00", "25:30"], ["25:30", "100:00", "48:15"]])
def test_a_duration_past_a_day_needs_its_seconds(cells, save):
    with pytest.raises(InputError, match=r"'25:30' may be hours and minutes.*25:30:00 or 0:25:30"):
        open_path(save("x,y\n" + "".join(f"{cell},1\n" for cell in cells)), inputs="x")
    source = open_path(save("x,y\n" + "".join(f"{cell}:00,1\n" for cell in cells)))
    per_hour = {"hour": 1, "day": 1 / 24}[source.schema.inputs[0].unit]
    assert values(source)[cells.index("25:30"), 0] == pytest.approx(25.5 * per_hour)


@pytest.mark.parametrize(
    "summary", ["Sum,78,650", "Average,6.5,54.17", "North Average,6.5,54.2", "SUM,78,650\nAVG,6.5,54.17"]
)
@pytest.mark.parametrize("repeats", [1, 40])
@pytest.mark.usefixtures("small_blocks")
def test_sums_and_averages_among_the_rows(summary, repeats, save):
    path = save("n,x,y\n" + f"{SQUARES}{summary}\n" * repeats + SQUARES)
    for totals in (None, True):
        with pytest.raises(InputError, match=r"line 14 .*sum or the average"):
            open_path(path, totals=totals)
    assert open_path(path, totals=False).span == len(path.read_text().splitlines()) - 1


@pytest.mark.parametrize("totals", [None, True])
def test_a_grade_called_average_is_a_row(totals, save):
    random = np.random.default_rng(0)
    grades, numbers = random.choice(["Good", "Average", "Poor"], 3_000), random.integers(1, 4, (3_000, 2))
    lines = (f"{grade},{2000 + x},{y}\n" for grade, (x, y) in zip(grades, numbers, strict=True))
    assert open_path(save("n,x,y\n" + "".join(lines)), totals=totals).span == 3_000


def test_a_row_of_totals_in_parquet(tmp_path):
    frame = pd.DataFrame(ROWS, list("abcdefghijkl"), ["x", "y"])
    frame.loc["Total"] = frame.sum()
    frame.to_parquet(path := tmp_path / "a.parquet")
    with pytest.raises(InputError, match=r"row 12 .*totals"):
        open_path(path, log="y")
    assert open_path(path, totals=False).span == len(inputs(path, "x")) == 13


def run_with(save, row, **data):
    path = save("x,y\n" + "".join(f"{x},{x % 7}\n" for x in range(1, 41)) + f"{row}\n1,1\n")
    config = {"output": str(path.parent), "data": {"path": str(path), "target": "y"} | data}
    return polytorch.run(config)


@pytest.mark.parametrize("validation", [0, 0.9])
@pytest.mark.parametrize(
    ("row", "name", "marker"),
    [
        ("3,-999", "y", "-999"),
        ("-99.99,3", "x", "-99.99"),
        ("3,9999.90", "y", "9999.9"),
        ("3,-999.900024", "y", "-999.900024"),
        ("3,999999999", "y", "999999999"),
    ],
)
def test_a_far_run_of_nines_is_refused_until_the_user_decides(
    save, no_pictures, validation, row, name, marker
):
    with pytest.raises(InputError, match=f"column '{name}' holds {marker}, .*`missing_values`.*`keep_nines`"):
        run_with(save, row, validation=validation)
    assert run_with(save, row, validation=0, missing_values=marker).rows == 41
    assert run_with(save, row, validation=0, keep_nines=True).rows == 42


@pytest.mark.parametrize("row", ["3,-998", "3,99", "-99,3\n-90,3", "999,3\n200,3", "3,-9"])
def test_other_outliers_and_nines_among_their_like_are_fitted(save, no_pictures, row):
    assert run_with(save, row, validation=0).rows == 42 + row.count("\n")


def test_polars_widest_integers_are_numbers():
    frame = pl.DataFrame({"a": pl.Series([1, 2, None, 4], dtype=pl.Int128)})
    result = polytorch.fit(frame, [3, 5, 0, 9], 1, missing="drop")
    assert result.coefficients() == pytest.approx({(0,): 1, (1,): 2})


@pytest.mark.parametrize(
    ("row", "data"),
    [("3,-999\n4,-888", {}), ("3,999\n4,998", {}), ("3,-999\n4,9999", {}), ("9999,3", {"log": "x"})],
)
def test_a_marker_shows_beside_other_codes_and_under_a_logarithm(save, row, data):
    with pytest.raises(InputError, match=r"holds -?9+, far"):
        run_with(save, row, **data)


def test_a_marker_shows_among_longitudes_near_minus_99(save):
    path = save("x,y\n" + "".join(f"-99.{x},{x % 7}\n" for x in range(10, 40)) + "-9999,3\n-99.5,1\n")
    with pytest.raises(InputError, match="holds -9999, far"):
        polytorch.run({"output": path.parent, "data": {"path": path, "target": "y"}})


@pytest.mark.parametrize("rare", [[999, 949], [999, 999]], ids=["neighbour", "fee"])
def test_rare_values_that_a_sample_misses_are_no_markers(tmp_path, no_pictures, rare):
    table = np.zeros((400_000, 2))
    table[:, 0], table[[1_000, 2_000], 1] = np.linspace(0, 1, len(table)), rare
    np.save(tmp_path / "rows.npy", table)
    data = {"path": tmp_path / "rows.npy", "target": -1, "validation": 0}
    assert polytorch.run({"output": tmp_path, "data": data}).rows == len(table)


def test_another_far_number_that_repeats_gets_a_warning(save, no_pictures):
    with pytest.warns(polytorch.errors.PolytorchWarning, match="'x' holds -200, far.*`missing_values`"):
        run_with(save, "-200,1\n-200,2\n-200,3")


@pytest.mark.parametrize("first", ["1", ""])
def test_row_names_from_r_do_not_shift_the_columns(first, save):
    path = save(f'"x","y","z"\n"a",{first},2,\n"b",3,4,\n')
    with pytest.raises(InputError, match=r"3 names but the rows have 4.*`names`"):
        open_path(path)
    assert values(open_path(path, names="row,x,y,z"))[-1].tolist() == [3, 4]


@pytest.mark.parametrize(
    "text",
    [
        '"id","x","y"\n"a",1,2,\n"a",3,4,\n',
        'id,x,y\n"a",1,2,\n"b",3,4,\n',
        '"id","x","y"\n"a","1","2",\n"b","3","4",\n',
    ],
    ids=["repeated labels", "bare names", "quoted numbers"],
)
def test_a_separator_at_the_end_of_rows_that_r_would_not_write(text, save):
    assert values(open_path(save(text))).tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("gap", "below"),
    [("", ",6.5,54.1666666666667\n"), ("", ",6.5,54.166667\n,3.61,48.15\n"), ("r,,67\n", ",6.5,55.153846\n")],
)
def test_a_row_of_means_without_a_label(gap, below, save):
    with pytest.raises(InputError, match=f"line {14 + bool(gap)} .*`footer` to {below.count('\n')} "):
        open_path(save("n,x,y\n" + SQUARES + gap + below))


@pytest.mark.parametrize("centre", ["30.121", "30.1"], ids=["off the mean", "on it by chance"])
def test_the_centre_of_a_design_is_no_row_of_means(centre, save):
    assert open_path(save(f"x,y\n0.125,20.1\n0.5,40.2\n0.125,19.8\n0.5,40.3\n0.3125,{centre}\n")).span == 5


@pytest.mark.parametrize("label", ["Total", "Grand Total"])
def test_totals_in_a_short_parquet_table_are_known_by_their_label(label, tmp_path):
    frame = pd.DataFrame(ROWS[:5], list("abcde"), ["x", "y"])
    frame.loc[label] = frame.sum()
    frame["ratio"] = frame["y"] / frame["x"]
    frame.to_parquet(path := tmp_path / "a.parquet")
    with pytest.raises(InputError, match=r"row 5 .*totals"):
        open_path(path)
    assert open_path(path, totals=False).span == 6


@pytest.mark.parametrize("texts", [["Good", None, "Average"] * 4, [*"abcdefghijk", "Cholesterol, total"]])
def test_other_words_may_end_a_parquet_table(texts, tmp_path):
    frame = pd.DataFrame(ROWS, columns=["x", "y"]).assign(text=texts)
    frame.to_parquet(path := tmp_path / "a.parquet")
    assert open_path(path).span == 12


@pytest.mark.usefixtures("small_blocks")
def test_the_only_input_may_start_deep_in_a_large_file(save):
    assert values(open_path(save("x,y\n" + ",1\n" * 500 + "2.5,3\n")))[-1].tolist() == [2.5, 3]


@pytest.mark.parametrize("quote", ['"', ""], ids=["from the logger", "saved again"])
def test_a_campbell_logger_file(quote, save):
    text = (
        '"TOA5","Mast","CR1000","1234","CR1000.Std.32","CPU:mast.CR1","5678","Hourly"\n'
        '"TIMESTAMP","RECORD","x","y"\n"TS","RN","Deg C","Volts"\n"","","Avg","Smp"\n'
        '"2024-01-01 00:00:00",0,"NAN",2\n"2024-01-01 01:00:00",1,1.5,3\n"2024-01-01 02:00:00",2,2.5,5\n'
    )
    path = save(text.replace('"', quote))
    np.testing.assert_equal(values(open_path(path)), [[NAN, 2], [1.5, 3], [2.5, 5]])
    assert inputs(path, ["RECORD"]).tolist() == [[0], [1], [2]]


@pytest.mark.parametrize("units", ["", "TS,RN,Deg C,Volts\n"])
def test_a_logger_file_loses_no_row_where_its_other_headings_were_deleted(units, save):
    rows = "".join(f"2024-01-01 0{hour}:00:00,{hour},1.5,3\n" for hour in range(5))
    assert open_path(save(f"TOA5,Mast\nTIMESTAMP,RECORD,x,y\n{units}{rows}")).span == 5


def test_numbered_rows_from_r_are_known_under_an_edited_header(save):
    with pytest.raises(InputError, match="3 names but the rows have 4"):
        open_path(save('x,y,z\n"1",2,1.5,\n"2",3,2.5,\n'))


@pytest.mark.parametrize("amount", ["12,50\u00a0€", "1\u202f200,50 €", "CHF 1’200.50", "R$ 12,50", "₹12"])
def test_a_column_of_money_is_not_passed_over_as_text(amount, save):
    with pytest.raises(InputError, match=r"line 2 .*'price'.* is not a number"):
        open_path(save(f"x;price;y\n1;{amount};2\n3;{amount};4\n"))


def test_heights_in_feet_are_text(save):
    assert values(open_path(save("x,height,y\n1,5'11,2\n"))).tolist() == [[1, 2]]


def test_swiss_thousands(save):
    assert values(open_path(save("x;z;y\n1;1’200.5;2\n"))).tolist() == [[1, 1200.5, 2]]


def test_an_index_that_pandas_saved_again_and_again_is_no_input(save):
    path = save(",Unnamed: 0.1,Unnamed: 0,x,y\n0,0,0,1,2\n1,1,1,3,4\n")
    assert values(open_path(path)).tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
@pytest.mark.parametrize("zone", [None, "UTC", "Etc/GMT-2"])
def test_a_date_marks_a_missing_one_however_it_is_stored(name, zone, tmp_path):
    days = pd.to_datetime(["1900-01-01 01:00", "2024-01-01 12:00", "2024-01-05 00:00"]).tz_localize(zone)
    frame, path = pd.DataFrame({"day": days, "y": [1, 2, 3]}), tmp_path / name
    (frame.to_csv if name == "a.csv" else frame.to_parquet)(path, index=False)
    source = open_path(path, missing_values=["-999", "1900-01-01"])
    for read in (values(source)[:, 0], values(open_inputs(path, source.schema))[:, 0]):
        np.testing.assert_allclose(read - read[1], [NAN, 0, 3.5])
    assert source.schema.inputs[0].origin == "2024-01-01"


def test_a_marker_may_lie_beyond_the_dates_that_a_file_can_hold(tmp_path):
    rows = np.array([("2024-01-01", 1), ("2024-01-05", 2)], [("day", "M8[ns]"), ("y", float)])
    np.save(path := tmp_path / "a.npy", rows)
    assert values(open_path(path, missing_values="9999-12-31")).tolist() == [[0, 1], [4, 2]]


def test_without_names_a_weight_that_has_gone_cannot_shift_the_inputs(save):
    schema = open_path(save("5,6,7,8\n4,3,9,1\n"), target=-1, weight=0).schema
    with pytest.raises(InputError, match="columns but the model takes 2"):
        open_inputs(save("1,2,9"), schema)


@pytest.mark.parametrize("title", ["# y vs x", "# y | x | run 3"])
def test_a_title_that_holds_the_names_is_no_header(title, save):
    with pytest.raises(InputError, match="have no names"):
        open_path(save(f"{title}\n1.5,2.5,3\n4.5,5.5,6\n"), inputs="x")


def test_a_unit_in_brackets_counts_under_any_column(save):
    assert values(open_path(save("site,x,y\n[-],Celsius,percent\nA,1,2\n"))).tolist() == [[1, 2]]


@pytest.mark.parametrize(
    ("target", "trained", "fitting", "refused"),
    [
        (0, [1, 2], ["9,1,2,9", "9.5,1,2,"], ["1,2,9", "9,9,1,2,9"]),
        (-1, [1, 2], ["9,1,2,9", "9,1,2"], ["9,9,1,2,9"]),
    ],
)
def test_without_names_another_width_cannot_shift_the_inputs(target, trained, fitting, refused, save):
    schema = open_path(save("5,6,7,8\n4,3,9,1\n"), target=target, inputs=trained).schema
    for row in fitting:
        assert values(open_inputs(save(row), schema)).tolist() == [[1, 2]]
    for row in refused:
        with pytest.raises(InputError, match="columns but the model takes 2"):
            open_inputs(save(row), schema)


@pytest.mark.parametrize(
    "text", ["# b,a\n2 1\n4 3\n", "# b a\n2,1\n4,3\n", "b,a\n2\t1\n4\t3\n", '"b,a"\n2,1\n4,3\n']
)
def test_a_header_with_another_separator_still_names_the_columns(text, save):
    assert inputs(save(text), "ab").tolist() == [[1, 2], [3, 4]]


def test_a_label_like_a_unit_takes_no_row(save):
    with pytest.raises(InputError, match=r"line 2 .* may be units or a row"):
        inputs(save("site,a,b\nA,-,-\nB,1,2\nC,3,4\n"), "ab")


def test_commas_between_semicolons_are_not_taken_for_thousands(save):
    schema = open_path(save("a,b,y\n1.5,2.5,3\n2.5,1.5,4\n")).schema
    with pytest.raises(InputError, match="two ways"):
        open_inputs(save("a;b\n1,500;2,125\n"), schema)
