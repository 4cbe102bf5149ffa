"""Parquet, workbook, SAS, SPSS and Stata files are written back in their own format, including labels."""

import zipfile
from datetime import date, datetime, time

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest
import xlsxwriter
from python_calamine import CalamineWorkbook

from scoehr.common.errors import ScoehrError
from scoehr.io.dataframes import convert_frame_to_arrow
from scoehr.io.files import get_writable_suffix, infer_output_suffix, read_table, write_table
from scoehr.schema_inference.infer import infer_schema

CELLS = {
    "n": [1, None, 3],
    "x": [0.5, 1.25, None],
    "dx": ["0389", None, "Köln"],
    "day": [date(2020, 1, 31), None, date(2164, 10, 23)],
    "at": [datetime(2020, 1, 31, 8, 15, 7), datetime(2020, 2, 1), None],
    "clock": [time(8, 15), None, time(23, 59, 1)],
}


def write_workbook(path, **sheets):
    with xlsxwriter.Workbook(path, {"default_date_format": "yyyy-mm-dd"}) as workbook:
        for name, rows in sheets.items():
            sheet = workbook.add_worksheet(name)
            for row_index, row in enumerate(rows):
                sheet.write_row(row_index, 0, row)
    return path


@pytest.mark.parametrize("suffix", [".parquet", ".xlsx", ".sav", ".zsav", ".dta", ".xpt"])
def test_values_and_types_survive_two_round_trips(tmp_path, suffix):
    table = pa.table(CELLS).rename_columns({"at": "moment"})
    write_table([table.slice(0, 1), table.slice(1)], tmp_path / f"a{suffix}")
    first_result = read_table(tmp_path / f"a{suffix}")
    write_table(first_result, tmp_path / f"b{suffix}")
    assert first_result.to_pydict() == table.to_pydict()
    assert read_table(tmp_path / f"b{suffix}").equals(first_result)


@pytest.mark.parametrize("suffix", [".xlsx", ".sav", ".dta", ".xpt"])
def test_typed_output_casts_csv_numbers_but_not_codes(tmp_path, suffix):
    (tmp_path / "in.csv").write_text("age,zip,dx\n54,02116,250.00\n61,10001,401.9\n")
    write_table(read_table(tmp_path / "in.csv"), tmp_path / f"out{suffix}")
    expected = {"age": [54, 61], "zip": ["02116", "10001"], "dx": ["250.00", "401.9"]}
    assert read_table(tmp_path / f"out{suffix}").to_pydict() == expected


@pytest.mark.parametrize("suffix", [".sav", ".zsav", ".dta", ".xpt"])
def test_readstat_header_timestamp_is_constant(tmp_path, suffix):
    path = tmp_path / f"out{suffix}"
    write_table(pa.table({"x": [1.0]}), path)
    metadata = {".dta": pyreadstat.read_dta, ".xpt": pyreadstat.read_xport}.get(suffix, pyreadstat.read_sav)(path)[1]
    assert metadata.creation_time == metadata.modification_time == datetime(2000, 1, 1)


def test_read_only_format_has_fallback_suffix(tmp_path):
    assert [infer_output_suffix(name) for name in ("a.sas7bdat", "a.XLS", tmp_path)] == [".xpt", ".xlsx", ".parquet"]
    with pytest.raises(ScoehrError, match=r"use \.xpt"):
        get_writable_suffix("a.sas7bdat")


def test_parquet_directory_includes_partition_columns(tmp_path):
    pq.write_to_dataset(pa.table({"site": ["a", "b", "b"], "age": [50, 60, 70]}), tmp_path, ["site"])
    (tmp_path / "_SUCCESS").touch()
    assert read_table(tmp_path).to_pydict() == {"age": [50, 60, 70], "site": ["a", "b", "b"]}


def test_parquet_files_with_different_columns_are_rejected(tmp_path):
    pq.write_table(pa.table({"a": [1]}), tmp_path / "1.parquet")
    pq.write_table(pa.table({"a": [2], "b": [3]}), tmp_path / "2.parquet")
    with pytest.raises(ScoehrError, match="different columns"):
        read_table(tmp_path)


def test_table_is_located_among_notes_and_titles(tmp_path):
    rows = [["Ward 3"], [], ["id ", "lab"], [1, 0.5], [], [2, "<0.01"], [3, 7]]
    table = read_table(write_workbook(tmp_path / "in.xlsx", notes=[["Read me"]], data=rows))
    assert table.to_pydict() == {"id": [1, 2, 3], "lab": ["0.5", "<0.01", "7"]}
    write_table(table, tmp_path / "out.xlsx")
    sheet = CalamineWorkbook.from_path(tmp_path / "out.xlsx").get_sheet_by_index(0, load_merged_cells=False)
    assert [row[1] for row in sheet.to_python()] == ["lab", 0.5, "<0.01", 7]


def test_table_spanning_two_sheets_is_rejected(tmp_path):
    path = write_workbook(tmp_path / "in.xlsx", one=[["a", "b"], *[[1, 2]] * 20], two=[["a", "b"], [1, 2]])
    with pytest.raises(ScoehrError, match="'one' and 'two' both contain a table"):
        read_table(path)


def test_workbook_text_is_written_as_literal_strings(tmp_path):
    cells = {"=a": ["=1+1", "{=A1}", "http://example.org", "007"]}
    write_table(pa.table(cells), tmp_path / "out.xlsx")
    sheet = zipfile.ZipFile(tmp_path / "out.xlsx").read("xl/worksheets/sheet1.xml")
    assert b"<f" not in sheet
    assert b"hyperlink" not in sheet
    assert read_table(tmp_path / "out.xlsx").to_pydict() == cells


def test_spss_format_fits_long_integers(tmp_path):
    write_table(pa.table({"mrn": [3_000_000_000], "x": [0.5]}), tmp_path / "out.sav")
    assert pyreadstat.read_sav(tmp_path / "out.sav")[1].original_variable_types == {"mrn": "F11.0", "x": "F8.2"}


def test_invalid_spss_name_error_names_column(tmp_path):
    with pytest.raises(ScoehrError, match="heart rate"):
        write_table(pa.table({"heart rate": [1.0]}), tmp_path / "out.sav")


@pytest.mark.parametrize("suffix", [".sav", ".dta"])
def test_value_labels_are_preserved_except_rare_levels(tmp_path, round_trip_table, stored_bytes, suffix):
    write_file = getattr(pyreadstat, f"write_{suffix[1:]}")
    read_file = getattr(pyreadstat, f"read_{suffix[1:]}")
    frame = pd.DataFrame({"cause": [1] * 30 + [2] * 24 + [3] * 3 + [4] * 3, "patient_id": range(60), "dropped": 1})
    labels = {
        "cause": {1: "Stroke", 2: "Sepsis", 3: "SECRET a", 4: "SECRET b", -1: "SECRET held by nobody"},
        "patient_id": {7: "SECRET person"},
        "dropped": {1: "SECRET of a dropped column"},
    }
    path = tmp_path / f"in{suffix}"
    write_file(
        frame, path, file_label="SECRET", column_labels={"cause": "Cause of death"}, variable_value_labels=labels
    )
    table = read_table(path).drop_columns("dropped")
    assert infer_schema(table).columns["cause"].why == "every value has a value label"
    synthetic, codec = round_trip_table(table)
    write_table(synthetic, tmp_path / f"out{suffix}")
    metadata = read_file(tmp_path / f"out{suffix}")[1]
    assert metadata.variable_value_labels == {"cause": {1: "Stroke", 2: "Sepsis", -1: "(rare)"}}
    assert metadata.column_names_to_labels["cause"] == "Cause of death"
    assert b"SECRET" not in stored_bytes(codec) + (tmp_path / f"out{suffix}").read_bytes()


def test_label_suppression_counts_patients_not_rows(tmp_path, round_trip_table, stored_bytes):
    frame = pd.DataFrame({"patient_id": np.repeat(range(30), 6), "dose": [77] * 6 + [*range(10, 184)]})
    pyreadstat.write_sav(frame, tmp_path / "in.sav", variable_value_labels={"dose": {77: "SECRET"}})
    assert b"SECRET" not in stored_bytes(round_trip_table(read_table(tmp_path / "in.sav"))[1])


def test_spss_missing_codes_remain_distinct_from_measurements(tmp_path, round_trip_table):
    frame = pd.DataFrame({"weight": [*np.linspace(50, 100, 180).round(2), *[999] * 20]})
    options = {"variable_value_labels": {"weight": {999: "Refused"}}, "missing_ranges": {"weight": [999]}}
    pyreadstat.write_sav(frame, tmp_path / "in.sav", variable_format={"weight": "F6.2"}, **options)
    write_table(round_trip_table(read_table(tmp_path / "in.sav"))[0], tmp_path / "out.sav")
    output_frame, metadata = pyreadstat.read_sav(tmp_path / "out.sav")
    assert output_frame["weight"].isna().sum() == 20
    assert output_frame["weight"].max() < 100
    assert metadata.variable_value_labels == {"weight": {999: "Refused"}}
    assert metadata.original_variable_types == {"weight": "F6.2"}


def test_titles_and_notes_are_not_stored(tmp_path, round_trip_table, stored_bytes):
    frame = pd.DataFrame({"ward": pd.Categorical(["a", "b"] * 20, ["a", "b", "SECRET"]), "age": range(20, 100, 2)})
    frame.attrs["note"] = "SECRET"
    frame.to_parquet(tmp_path / "in.parquet")
    (tmp_path / "in.csv").write_text("SECRET\n" + frame.to_csv(index=False))
    write_workbook(tmp_path / "in.xlsx", SECRET=[["SECRET"], list(frame), *frame.to_numpy().tolist()])
    for table in (*(read_table(path) for path in tmp_path.iterdir()), convert_frame_to_arrow(frame)):
        assert b"SECRET" not in stored_bytes(round_trip_table(table)[1])


@pytest.mark.parametrize("unit", ["ms", "us", "ns"])
def test_durations_are_written_to_csv_as_seconds(tmp_path, unit):
    durations = pa.array([4_737, None, 3_600_000], pa.duration("ms")).cast(pa.duration(unit))
    write_table(pa.table({"wait": durations, "age": [40, 50, 60]}), tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text() == "wait,age\n4.737,40\n,50\n3600,60\n"


def test_fractional_timestamps_use_one_format(tmp_path):
    write_table(pa.table({"seen": pa.array([1_000, 1_250], pa.timestamp("ms"))}), tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text() == "seen\n1970-01-01 00:00:01.000\n1970-01-01 00:00:01.250\n"
