import pandas as pd
import pyarrow as pa
import pytest

from scoehr.common.errors import ScoehrError
from scoehr.io.database import TableFormat, is_database, load_database, write_database
from scoehr.io.loading import ReadOptions

PATIENTS = pd.DataFrame({"patient_id": range(100, 130), "age": range(40, 70), "sex": ["F", "M"] * 15})
VISITS = pd.DataFrame({"patient_id": list(range(100, 130)) * 2, "weight": [70.5, 81.5, 64.5] * 20})


@pytest.mark.parametrize("suffix", [".csv", ".tsv.gz", ".parquet", ".xlsx", ".dta", ".sav"])
def test_tables_keep_their_format(tmp_path, suffix):
    tables = {"patients": pa.table(PATIENTS), "visits": pa.table(VISITS)}
    formats = {"patients": TableFormat(suffix=suffix), "visits": TableFormat(suffix=".csv")}
    paths = write_database(tables, formats, tmp_path)
    (tmp_path / "LICENSE.txt").write_text("Terms of use")
    for source in (paths, tmp_path):
        assert is_database(source)
        database = load_database(source)
        assert database.formats == formats
        assert {name: len(table) for name, table in database.tables.items()} == {"patients": 30, "visits": 60}
    assert database.notes == ["Ignored files that are not tables: LICENSE.txt."]


def test_parquet_shards_are_one_table(tmp_path):
    VISITS.to_parquet(tmp_path / "part-0.parquet")
    VISITS.to_parquet(tmp_path / "part-1.parquet")
    (tmp_path / "dictionary.csv").write_text("name,meaning\nweight,kg\n")
    assert not is_database(tmp_path)
    PATIENTS.to_parquet(tmp_path / "patients.parquet")
    assert is_database(tmp_path)


def test_subdirectory_is_a_table_or_a_group(tmp_path):
    for name in ("shards", "parts", "hosp"):
        (tmp_path / name).mkdir()
    for index in range(2):
        VISITS.to_parquet(tmp_path / "shards" / f"{index}.parquet")
        VISITS.to_csv(tmp_path / "parts" / f"{index}.csv", index=False)
    PATIENTS.to_csv(tmp_path / "hosp" / "patients.csv", index=False)
    VISITS.to_csv(tmp_path / "hosp" / "visits.csv", index=False)
    assert is_database(tmp_path)
    row_counts = {name: len(table) for name, table in load_database(tmp_path).tables.items()}
    assert row_counts == {"patients": 30, "visits": 60, "parts": 120, "shards": 120}


def test_workbook_round_trip(tmp_path):
    formats = dict.fromkeys(["patients", "visits"], TableFormat(suffix=".xlsx", workbook="study"))
    [path] = write_database({"patients": pa.table(PATIENTS), "visits": pa.table(VISITS)}, formats, tmp_path)
    assert is_database(path)
    assert not is_database(path, ReadOptions(sheet="visits"))
    database = load_database(path)
    assert database.formats == formats
    assert database.tables["visits"].to_pydict() == VISITS.to_dict("list")


def test_workbook_with_notes_is_one_table(tmp_path):
    formats = dict.fromkeys(["patients", "notes"], TableFormat(suffix=".xlsx", workbook="study"))
    tables = {"patients": pa.table(PATIENTS), "notes": pa.table({"note": ["Exported in May"]})}
    assert not is_database(write_database(tables, formats, tmp_path)[0])


def test_mapping_of_columns_is_no_database():
    assert is_database({"patients": PATIENTS, "visits": pa.table(VISITS)})
    assert not is_database({"age": PATIENTS["age"]})
    assert not is_database({"age": [1, 2]})


@pytest.mark.parametrize("text", ["patient_id,drug\n", "patient_id,drug"])
def test_empty_file_keeps_its_header(tmp_path, text):
    (tmp_path / "drugs.csv").write_text(text)
    table = load_database(tmp_path).tables["drugs"]
    assert (len(table), table.column_names) == (0, ["patient_id", "drug"])


def test_duplicate_table_names_are_refused(tmp_path):
    VISITS.to_csv(tmp_path / "visits.csv", index=False)
    VISITS.to_parquet(tmp_path / "visits.parquet")
    with pytest.raises(ScoehrError, match="Two tables are named 'visits'"):
        load_database(tmp_path)
