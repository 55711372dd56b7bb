import datetime
import zipfile

import numpy as np
import pytest

from polytorch.cli import main
from polytorch.errors import InputError
from tests.test_files import open_path, values


def save_workbook(path, hidden=(), merged=(), **sheets):
    """The least that makes an .xlsx file."""

    def cell(value):
        if isinstance(value, datetime.date):
            return f'<c s="1"><v>{(value - datetime.date(1899, 12, 30)).days}</v></c>'
        return (
            f'<c t="inlineStr"><is><t>{value}</t></is></c>'
            if isinstance(value, str)
            else f"<c><v>{value}</v></c>"
        )

    kind = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
    states = {name: "hidden" if name in hidden else "visible" for name in sheets}
    listed = "".join(f'<sheet name="{name}" state="{states[name]}" r:id="{name}"/>' for name in sheets)
    merges = "".join(f'<mergeCell ref="{each}"/>' for each in merged)
    links = "".join(
        f'<Relationship Id="{name}" Type="{kind}/worksheet" Target="worksheets/{name}.xml"/>'
        for name in sheets
    )
    root = f'<Relationship Id="w" Type="{kind}/officeDocument" Target="xl/workbook.xml"/>'
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("_rels/.rels", f"<Relationships>{root}</Relationships>")
        archive.writestr(
            "xl/workbook.xml", f'<workbook xmlns:r="{kind}"><sheets>{listed}</sheets></workbook>'
        )
        archive.writestr("xl/_rels/workbook.xml.rels", f"<Relationships>{links}</Relationships>")
        archive.writestr(
            "xl/styles.xml", '<styleSheet><cellXfs><xf/><xf numFmtId="14"/></cellXfs></styleSheet>'
        )
        for name, rows in sheets.items():
            body = "".join(f"<row>{''.join(map(cell, row))}</row>" for row in rows)
            content = f"<sheetData>{body}</sheetData><mergeCells>{merges}</mergeCells>"
            archive.writestr(f"xl/worksheets/{name}.xml", f"<worksheet>{content}</worksheet>")
    return path


def test_a_workbook_with_a_title_dates_and_notes(tmp_path):
    rows = [[], ["Results"], [], ["day", "x", "y"], [datetime.date(2024, 1, 1), 1.234, 1 / 3], []]
    rows += [[datetime.date(2024, 1, 8), "2", "n/a"]]
    path = save_workbook(tmp_path / "a.xlsx", Notes=[["Read me"]], Data=rows)
    source = open_path(path, inputs=["day", "x"])
    np.testing.assert_equal(values(source), [[0, 1.234, 1 / 3], [7, 2, np.nan]])
    assert source.locate(1) == f"line 7 of {path}"


def test_true_numbers_do_not_decide_the_decimal_mark_of_typed_ones(tmp_path):
    path = save_workbook(tmp_path / "a.xlsx", Data=[["x", "y"], [1.5, -1e-7 / 3], ["2,125", 0.25]])
    with pytest.raises(InputError, match="'2,125' can be read in two ways"):
        open_path(path)
    assert values(open_path(path, decimal=",")).tolist() == [[1.5, -1e-7 / 3], [2.125, 0.25]]
    path = save_workbook(tmp_path / "a.xlsx", Data=[["x", "y"], [1.5, 1], [3.5, 1], ["2,5", 1]])
    assert values(open_path(path))[:, 0].tolist() == [1.5, 3.5, 2.5]


def test_two_likely_sheets_need_the_option(tmp_path):
    path = save_workbook(tmp_path / "a.xlsx", Old=[["x", "y"], [1, 2]], New=[["x", "y"], [3, 4]])
    with pytest.raises(InputError, match=r"set `sheet`.*'Old', 'New'"):
        open_path(path)
    assert values(open_path(path, sheet="new")).tolist() == [[3, 4]]


def test_hidden_sheets_and_lists_of_names_are_passed_over(tmp_path):
    sheets = {
        "Old": [["x", "y"], [1, 2]],
        "About": [["x"], ["y", "yield"]],
        "New": [["x", "y"], [3, 4]],
    }
    path = save_workbook(tmp_path / "a.xlsx", hidden=["Old"], **sheets)
    assert values(source := open_path(path)).tolist() == [[3, 4]]
    assert source.schema.sheet == "New"
    assert values(open_path(path, sheet="old")).tolist() == [[1, 2]]


def test_a_merged_cell_counts_for_each_of_its_rows(tmp_path):
    rows = [["x", "Reading", ""], ["", "z", "y"], [1, 5, 6], ["", 7, 8], ["", 2, 3], [4, 9, 1]]
    path = save_workbook(tmp_path / "a.xlsx", merged=["A1:A2", "B1:C1", "A3:A5", "F20:F30"], Data=rows)
    assert values(open_path(path)).tolist() == [[1, 5, 6], [1, 7, 8], [1, 2, 3], [4, 9, 1]]


def test_a_merged_target_is_one_observation(tmp_path):
    rows = [["x", "reading", "y"], [1, 5, 6], ["", 7, ""], [2, 8, 9], ["", "", ""], [3, 1, 1]]
    path = save_workbook(tmp_path / "a.xlsx", merged=["A2:A3", "C2:C3", "A4:A5", "B4:B5", "C4:C5"], Data=rows)
    for target in ("y", -1):
        found = values(open_path(path, inputs="x", target=target))
        np.testing.assert_equal(found, [[1, 6], [1, np.nan], [2, 9], [3, 1]])


def test_merged_names_and_notes_are_not_repeated(tmp_path):
    rows = [["x", "y"], ["(m)", ""], [1, 2], [3, 4], ["A note", ""], ["", ""], ["Source: lab", ""]]
    path = save_workbook(tmp_path / "a.xlsx", merged=["B1:B2", "A5:B6"], Data=rows)
    assert values(open_path(path, inputs="x", units=True, footer=2)).tolist() == [[1, 2], [3, 4]]


def test_another_sheet_is_not_read_as_the_training_one_was(tmp_path, monkeypatch, capsys, no_pictures):
    monkeypatch.chdir(tmp_path)
    trained = [["x", "y"], [1, 2], [2, 4], [4, 8], ["Total", 14]]
    save_workbook("a.xlsx", Old=trained, New=[["x"], [1.5], [3]])
    main(["fit", "a.xlsx", "--target", "y", "--degree", "1", "--footer", "1"])
    assert "sheet  'Old'" in capsys.readouterr().out
    for flags, expected in ([], [2, 4, 8]), (["--sheet", "old"], [2, 4, 8]), (["--sheet", "New"], [3, 6]):
        main(["predict", "runs/a", "a.xlsx", *flags])
        assert list(map(float, capsys.readouterr().out.split()[1:])) == pytest.approx(expected)


def save_open_document(path, **sheets):
    """Each sheet is the XML of its rows."""
    spaces = (
        f'xmlns:{each}="urn:oasis:names:tc:opendocument:xmlns:{each}:1.0"' for each in ("office", "table")
    )
    tables = "".join(
        f'<table:table table:name="{name}">{rows}</table:table>' for name, rows in sheets.items()
    )
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr("content.xml", f"<office:body {' '.join(spaces)}>{tables}</office:body>")
    return path


def open_row(*cells, repeats=1):
    return f'<table:table-row table:number-rows-repeated="{repeats}">{"".join(cells)}</table:table-row>'


def open_cell(value, kind="float", rows=1):
    attribute = "value" if kind == "float" else f"{kind}-value"
    spanned = f'table:number-rows-spanned="{rows}"'
    return f'<table:table-cell {spanned} office:value-type="{kind}" office:{attribute}="{value}"/>'


def test_an_open_document_with_durations_past_a_day(tmp_path):
    rows = open_row(open_cell("t", "string"), open_cell("y", "string"))
    for hours in (0, 12, 30):
        rows += open_row(open_cell(f"PT{hours:02}H30M00S", "time"), open_cell(hours))
    path = save_open_document(tmp_path / "a.ods", Data=rows)
    assert values(open_path(path)).tolist() == [[0.5, 0], [12.5, 12], [30.5, 30]]


def test_an_open_document_with_merged_cells(tmp_path):
    margin, covered = '<table:table-cell table:number-columns-repeated="2"/>', "<table:covered-table-cell/>"
    names = open_row(margin, *(open_cell(name, "string") for name in "xzy"))
    rows = open_row(margin, repeats=3) + f"<table:table-header-rows>{names}</table:table-header-rows>"
    rows += open_row(margin, open_cell(1, rows=3), open_cell(5), open_cell(6))
    rows += open_row(margin, covered, open_cell(7, rows=2), open_cell(8))
    rows += open_row(margin, covered, covered, open_cell(3))
    notes = open_row(open_cell("Read me", "string", rows=9))
    path = save_open_document(tmp_path / "a.ods", Notes=notes, Data=rows)
    assert values(open_path(path)).tolist() == [[1, 5, 6], [1, 7, 8], [1, 7, 3]]
