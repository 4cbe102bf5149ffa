"""Sheet selection and number parsing in workbooks."""

import zipfile
from datetime import datetime

import numpy as np
import pyarrow as pa
import pytest
import xlsxwriter
from python_calamine import CalamineWorkbook

from scoehr.common.errors import ScoehrError
from scoehr.io.files import read_table, write_table
from scoehr.io.loading import ReadOptions, load_table

HEADER = ["sex", "age", "weight"]
PATIENTS = [["FM"[index % 2], 20 + index % 60, 60.5 + index % 17] for index in range(100)]


@pytest.fixture
def save_workbook(tmp_path):
    def write_workbook(sheets):
        with xlsxwriter.Workbook(tmp_path / "in.xlsx") as workbook:
            for name, rows in sheets.items():
                sheet = workbook.add_worksheet(name)
                for index, row in enumerate(rows):
                    sheet.write_row(index, 0, row)
        return tmp_path / "in.xlsx"

    return write_workbook


def write_and_read_cells(table, path, column_index):
    write_table(table, path)
    sheet = CalamineWorkbook.from_path(path).get_sheet_by_index(0, load_merged_cells=False)
    return [row[column_index] for row in sheet.to_python()[1:]]


def test_sheets_with_equal_headers_require_selection(save_workbook):
    path = save_workbook({"2023": [["Year 2023"], HEADER, *PATIENTS], "2024": [["So far"], HEADER, *PATIENTS[:5]]})
    with pytest.raises(ScoehrError, match=r"'2023' and '2024' both contain a table.*--sheet"):
        read_table(path)
    assert load_table(path, ReadOptions(sheet="2024"))["age"].to_pylist() == [20, 21, 22, 23, 24]


def test_larger_lookup_sheet_requires_selection(save_workbook):
    grid = [
        ["height", *(f"{weight} kg" for weight in range(40, 120))],
        *([height, *range(80)] for height in range(140, 210)),
    ]
    path = save_workbook({"patients": [HEADER, *PATIENTS], "bmi": grid})
    with pytest.raises(ScoehrError, match="'bmi' and 'patients'"):
        read_table(path)
    assert read_table(path, sheet="patients").column_names == HEADER


def test_sheet_name_appears_in_note_not_metadata(save_workbook):
    dictionary = [["name", "type", "meaning"], *([name, "x", "y"] for name in [*HEADER, *map(str, range(200))])]
    codes = [["code", "meaning"], *([code, "x"] for code in range(30))]
    path = save_workbook({"dictionary": dictionary, "ward 3": [HEADER, *PATIENTS], "codes": codes})
    notes = []
    table = load_table(path, ReadOptions(note_callback=notes.append))
    assert table.column_names == HEADER
    assert "read sheet 'ward 3' and not 'dictionary', 'codes'" in notes[0]
    assert b"ward" not in table.schema.serialize().to_pybytes()


def test_unknown_sheet_error_lists_sheet_names(save_workbook):
    with pytest.raises(ScoehrError, match=r"no sheet 'Data'\. Its sheets are 'ward'"):
        read_table(save_workbook({"ward": [HEADER, *PATIENTS]}), sheet="Data")


def test_mixed_column_numbers_are_written_as_numbers(save_workbook, round_trip_table, tmp_path):
    scores = [*np.random.default_rng(0).uniform(4, 70, 90).tolist(), *["not done"] * 10]
    path = save_workbook({"data": [["sex", "score"], *zip("FM" * 50, scores, strict=True)]})
    cells = write_and_read_cells(round_trip_table(read_table(path))[0], tmp_path / "out.xlsx", 1)
    assert [cell for cell in cells if isinstance(cell, str)] == ["not done"] * 10


def test_mixed_csv_column_numbers_are_written_as_numbers(tmp_path):
    (tmp_path / "in.csv").write_text("id,lab,dx\n1,0.50,250.00\n2,not done,V57\n3,<0.01,401.9\n4,7.25,038\n")
    table = read_table(tmp_path / "in.csv")
    assert write_and_read_cells(table, tmp_path / "out.xlsx", 1) == [0.5, "not done", "<0.01", 7.25]
    assert write_and_read_cells(table, tmp_path / "out.xlsx", 2) == ["250.00", "V57", "401.9", "038"]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["71,5", "80,25", "64"], [71.5, 80.25, 64]),
        (["71,5", 80.125, "1.064,5"], [71.5, 80.125, 1064.5]),
        (["71,5", "not done", "<0,5"], [71.5, "not done", "<0.5"]),
        (["1,2,3", "1,2", "Hartford, CT"], ["1,2,3", "1,2", "Hartford, CT"]),
        (["250.00", 401.9, "0389"], ["250.00", 401.9, "0389"]),
    ],
)
def test_decimal_comma_text_is_parsed_as_numbers(save_workbook, tmp_path, cells, expected):
    table = read_table(save_workbook({"data": [["id", "value"], *enumerate(cells)]}))
    assert write_and_read_cells(table, tmp_path / "out.xlsx", 1) == expected


@pytest.mark.parametrize("base_value", [1234567890123456780, 9934567890123456780])
def test_integers_of_19_digits_keep_every_digit(save_workbook, tmp_path, base_value):
    source = save_workbook({"data": [["Ward 3"], ["sex", "number"], ["F", 771], [None], ["M", 772]]})
    with zipfile.ZipFile(source) as original, zipfile.ZipFile(tmp_path / "long.xlsx", "w") as edited:
        for name in original.namelist():  # XlsxWriter itself rounds to 16 digits
            edited.writestr(name, original.read(name).replace(b"<v>77", b"<v>%d" % (base_value // 10)))
    table = read_table(tmp_path / "long.xlsx")
    assert table["number"].to_pylist() == [base_value + 1, base_value + 2]
    assert write_and_read_cells(table, tmp_path / "out.xlsx", 1) == [str(base_value + 1), str(base_value + 2)]


@pytest.mark.parametrize(("fractions", "expected"), [((250, 731), (250, 731)), ((3, 21), (0, 0))])
def test_milliseconds_are_preserved_unless_rounding_errors(tmp_path, fractions, expected):
    times = [datetime(2020, 3, 4, 7, 5, 9, 1000 * milliseconds) for milliseconds in fractions]
    write_table(pa.table({"seen": times, "age": [40, 50]}), tmp_path / "out.xlsx")
    assert tuple(time.microsecond // 1000 for time in read_table(tmp_path / "out.xlsx")["seen"].to_pylist()) == expected
