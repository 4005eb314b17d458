"""A sheet reads as it would if it were saved as CSV."""

import datetime
import zipfile
from pathlib import Path

import pytest
from source_checks import load, saved

import kdstore
from kdstore import InputError

openpyxl = pytest.importorskip("openpyxl")
pytest.importorskip("python_calamine")


def workbook(folder, **sheets):
    book = openpyxl.Workbook()  # whose first sheet stays empty
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name == "hidden" else "visible"
        for row in rows:
            sheet.append(row)
    book.save(folder / "book.XLSX")
    return folder / "book.XLSX"


def test_a_sheet_reads_like_its_csv(tmp_path):
    day, moment = datetime.date(2024, 2, 29), datetime.datetime(2024, 3, 1, 9, 5)
    rows = [
        [],
        ["Wells, 2024"],
        ["name", "lat", "lon", "code", "serial", "seen", "dry", "depth", "ratio"],
        [None, "deg", "deg", None, None, None, None, "m"],
        ['a\t"b"\nc', 0.1 + 0.7, "8.5", "007", 123456789012, day, True, "#N/A", "#DIV/0!"],
        [],
        ["'=1", "50°30'N", -1e-7, 12, "5", moment, False, 2.5, 1],
    ]
    text = (
        '\r\n"Wells, 2024",,,,,,,,\r\nname,lat,lon,code,serial,seen,dry,depth,ratio\r\n,deg,deg,,,,,m,\r\n'
        f'"a\t""b""\nc",{0.1 + 0.7},8.5,007,123456789012,2024-02-29,TRUE,#N/A,#DIV/0!\r\n,,,,,,,,\r\n'
        "'=1,50°30'N,-1E-07,12,5,2024-03-01 09:05,FALSE,2.5,1\r\n"
    )
    path = workbook(tmp_path, wells=rows, hidden=[[1]])
    found = load(path)
    assert found == load(saved(tmp_path, text))
    assert (found.columns["code"], found.columns["depth"]) == (["007", "12"], [None, 2.5])
    assert kdstore.build(None, path).info()["column_units"] == {"depth": "m"}


def test_a_long_sheet_keeps_its_values_and_row_numbers(tmp_path):
    rows = [[row / 8, row * 10**8, f"é{row}"] for row in range(12_000)]
    path = workbook(tmp_path, a=[[], ["x", "y", "name"], *rows], b=[[], ["x", "y"], [1, 2], [], ["#REF!", 1]])
    assert load(f"{path}:A")[1:3] == ([row[:2] for row in rows], {"name": [row[2] for row in rows]})
    with pytest.raises(InputError, match=r"line 5\) has '#REF!'.*--skip-invalid"):
        load(f"{path}:b")


def test_angles_that_the_spreadsheet_took_for_times_are_angles(tmp_path):
    rows = [["ra", "dec"], [datetime.time(6, 45), datetime.timedelta(hours=48, minutes=30)]]
    assert load(workbook(tmp_path, stars=rows)).points == [[101.25, 48.5]]


def test_text_with_decimal_commas_needs_the_option(tmp_path):
    path = workbook(tmp_path, a=[["x", "y"], ["1,5", 2.5]])
    with pytest.raises(InputError, match="--decimal ,"):
        kdstore.build(None, path)
    assert kdstore.build(None, path, decimal=",").get([0]).points.tolist() == [[1.5, 2.5]]


@pytest.mark.parametrize(("suffix", "problem"), [("", "which sheet"), (":c", "no sheet 'c'"), (":Sheet", "empty")])
def test_one_of_several_sheets_must_be_chosen(tmp_path, suffix, problem):
    path = workbook(tmp_path, a=[["x", "y"], [1, 2]], b=[["x", "y"], [3, 4]])
    with pytest.raises(InputError, match=f"{problem}.*'a', 'b'.*FILE:Sheet"):
        load(f"{path}{suffix}")


def test_an_open_document_sheet_is_read(tmp_path):
    cell = '<table:table-cell office:value-type="float" office:value="{}"/>'
    row = f"<table:table-row>{cell.format(1.5)}{cell.format(2)}</table:table-row>"
    with zipfile.ZipFile(tmp_path / "a.ods", "w") as file:
        file.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        file.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        file.writestr("content.xml", f'<office:body><table:table table:name="a">{row}</table:table></office:body>')
    assert load(tmp_path / "a.ods", coords="c0,c1").points == [[1.5, 2]]


def test_a_damaged_workbook_is_refused(tmp_path):
    with pytest.raises(InputError, match="cut.xlsx: not a spreadsheet file, or damaged"):
        load(saved(tmp_path, workbook(tmp_path, a=[[1]]).read_bytes()[:-99], "cut.xlsx"))


# The books in books/ have these rows, and a hidden sheet "notes". xlwt wrote the .xls, with days counted from 1904 and
# the table at B2. pyxlsbwriter wrote the .xlsb.
WELLS = [
    ["name", "lat", "lon", "code", "serial", "seen", "dry"],
    ["Zürich", 47.25, 0.1 + 0.7, "007", 123456789012, datetime.datetime(2024, 2, 29), True],
    ["Lima", -12, -77, "12", 5, datetime.datetime(2024, 3, 1, 9, 5), False],
]


def with_macros(path):
    plain = b"openxmlformats-officedocument.spreadsheetml.sheet.main"
    with zipfile.ZipFile(path) as book, zipfile.ZipFile(path.with_suffix(".xlsm"), "w") as copy:
        for name in book.namelist():
            copy.writestr(name, book.read(name).replace(plain, b"ms-excel.sheet.macroEnabled.main"))
        copy.writestr("xl/vbaProject.bin", b"never looked at")
    return path.with_suffix(".xlsm")


@pytest.mark.parametrize("kind", ["xls", "xlsb", "xlsm"])
def test_other_kinds_of_workbook_read_like_xlsx(tmp_path, kind):
    usual = workbook(tmp_path, wells=WELLS, hidden=[["draft"]])
    path = with_macros(usual) if kind == "xlsm" else Path(__file__).parent / "books" / f"wells.{kind}"

    assert load(path) == load(f"{path}:wells") == load(usual)
    with pytest.raises(InputError, match="damaged"):
        load(saved(tmp_path, path.read_bytes()[:-99], f"cut.{kind}"))


def test_text_that_is_named_like_a_workbook_is_not_called_damaged(tmp_path):
    with pytest.raises(InputError, match="a.xls: it is no workbook.*name it .txt"):
        load(saved(tmp_path, "x\ty\n1\t2\n", "a.xls"))
