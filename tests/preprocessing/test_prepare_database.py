import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from scoehr.common.errors import ScoehrError
from scoehr.config.root import Config
from scoehr.datasets.simulated_database import SIMULATED_DATABASE_SCHEMA, simulate_database
from scoehr.preprocessing.database import prepare_database
from scoehr.schema.database_schema import EmbeddedKey, LongFormat, TimeSpec, load_database_schema
from scoehr.schema.event_times import format_elapsed_times, parse_times


@pytest.fixture
def frames():
    return simulate_database(120)


def prepare_frames(frames, schema=SIMULATED_DATABASE_SCHEMA, **config):
    return prepare_database(frames, schema, Config(**config))


def assert_indices_match_keys(database):
    for name, indices_by_column in database.key_indices.items():
        for column, indices in indices_by_column.items():
            target = database.schema.tables[name].foreign_keys[column]
            target_keys = database.tables[target][database.schema.tables[target].primary_key]
            expected_keys = target_keys.take(pa.array(indices, mask=indices < 0))
            assert database.tables[name][column].to_pylist() == expected_keys.to_pylist()
            persons = database.get_person_indices(name)[indices >= 0]
            assert np.array_equal(persons, database.get_person_indices(target)[indices[indices >= 0]])


def test_three_levels_are_described(frames):
    database = prepare_frames(frames)
    schema = database.schema
    parents = {name: schema.get_parent(name) for name in schema.patient_tables}
    assert parents == {
        "patients": None,
        "histories": "patients",
        "stays": "patients",
        "labs": "stays",
        "diagnoses": "stays",
    }
    assert [name for name, table in schema.tables.items() if table.one_to_one] == ["histories"]
    assert schema.get_key_role("labs", "patient_id") == "ancestor"
    assert schema.tables["stays"].columns["ward_id"].kind == "category"
    assert schema.tables["labs"].time == TimeSpec(column="charttime", kind="date", start="admitted", end="discharged")
    assert schema.tables["labs"].long == LongFormat(item="test", values=["value", "flag"], attributes=["unit"])
    assert (database.person_count, database.notes) == (120, [])
    assert_indices_match_keys(database)


def test_unmarked_lookup_table_is_not_copied(frames):
    database = prepare_frames(frames, None)
    assert database.schema.root == "patients"
    assert "wards" not in database.tables
    assert "'wards' (4 rows)" in database.notes[0]


@pytest.mark.parametrize("name", ["diagnoses", "patients"])
def test_patient_data_cannot_be_a_reference_table(frames, name):
    with pytest.raises(ScoehrError, match=f"{name!r} cannot be a reference table"):
        prepare_frames(frames, {"tables": {name: {"reference": True}}})


def test_invalid_foreign_keys(frames):
    labs = frames["labs"].astype({"patient_id": "Int64", "stay_id": "Int64"})
    labs.loc[0:1, "stay_id"] = 999_999
    labs.loc[2:4, "patient_id"] = None
    labs.loc[5:8, ["patient_id", "stay_id"]] = [99_999, 999_999]
    labs.loc[9, "stay_id"] = labs["stay_id"].iloc[-1]
    database = prepare_frames(frames | {"labs": labs})
    assert len(database.tables["labs"]) == len(labs) - 4
    assert (database.get_parent_indices("labs") == -1).sum() == 3
    assert database.tables["labs"]["patient_id"].null_count == 0
    notes = "\n".join(database.notes)
    assert "2 rows whose 'stay_id' is not in 'stays': kept" in notes
    assert "3 rows whose 'patient_id' is null: kept" in notes
    assert "4 rows whose 'stay_id' is not in 'stays': removed" in notes
    assert "1 row whose 'stay_id' is the key of another patient's" in notes
    assert_indices_match_keys(database)


def test_mostly_orphaned_key_is_not_the_parent(frames):
    frames["labs"].loc[frames["labs"]["stay_id"] % 4 > 0, "stay_id"] += 100_000
    database = prepare_frames(frames)
    assert database.schema.get_parent("labs") == "patients"
    assert database.schema.get_key_role("labs", "stay_id") == "second_parent"
    assert len(database.tables["labs"]) == len(frames["labs"])


def test_repeated_keys_and_empty_table(frames):
    patients = frames["patients"]
    frames["patients"] = pd.concat([patients, patients[:2], patients[2:3].assign(age=50)], ignore_index=True)
    frames["drugs"] = pd.DataFrame({"stay_id": [], "drug": []})
    database = prepare_frames(frames)
    assert (len(database.tables["patients"]), database.person_count) == (121, 120)
    assert list(database.empty_tables) == ["drugs"]
    assert "2 rows with a repeated primary key 'patient_id' and identical values" in "".join(database.notes)
    assert_indices_match_keys(database)


def test_key_in_values_is_removed(frames):
    key_rows = frames["labs"].drop_duplicates("stay_id").assign(test="record", value=lambda rows: rows["patient_id"])
    database = prepare_frames(frames | {"labs": pd.concat([frames["labs"], key_rows], ignore_index=True)})
    expected = EmbeddedKey(column="value", table="patients", key="patient_id", when={"test": "record"})
    assert database.schema.tables["labs"].embedded_keys == [expected]
    assert database.tables["labs"]["value"].null_count == len(key_rows)
    assert np.nanmax(database.tables["labs"]["value"].to_numpy()) < 200


def test_elapsed_times(frames):
    minutes = np.random.default_rng(0).integers(48 * 60, size=len(frames["labs"]))
    frames["labs"]["charttime"] = [f"{minute // 60:02}:{minute % 60:02}" for minute in minutes]
    database = prepare_frames(frames)
    schema = database.schema.tables["labs"]
    assert schema.time.kind == "elapsed"
    seconds = parse_times(database.tables["labs"]["charttime"], schema.columns["charttime"], "elapsed")
    assert np.array_equal(seconds, 60 * minutes)
    assert format_elapsed_times(np.append(seconds, np.nan)).to_pylist() == [*frames["labs"]["charttime"], None]


def test_selection_keeps_whole_persons(frames):
    database = prepare_frames(frames)
    is_selected = np.arange(120) % 3 == 1
    selected = database.select_persons(is_selected)
    patient_ids = frames["patients"]["patient_id"][is_selected]
    assert selected.person_count == 40
    assert len(selected.tables["labs"]) == frames["labs"]["patient_id"].isin(patient_ids).sum()
    assert len(selected.tables["wards"]) == 4
    assert_indices_match_keys(selected)


def test_drop_takes_column_or_table_and_column(frames):
    frames["stays"]["unit"] = "A"
    frames["stays"]["flag"] = "B"
    database = prepare_frames(frames, drop=["unit", "labs.flag"])
    assert {"unit", "flag"} & set(database.tables["stays"].column_names) == {"flag"}
    assert {"unit", "flag"}.isdisjoint(database.tables["labs"].column_names)
    for entry, message in [("labs.age", "no COLUMN or TABLE.COLUMN"), ("stay_id", "links tables")]:
        with pytest.raises(ScoehrError, match=message):
            prepare_frames(frames, drop=[entry])


def test_generalization_applies_to_every_table(frames):
    database = prepare_frames(frames, privacy={"age_cap": 70, "date_precision": "month"})
    assert database.tables["patients"]["age"].to_numpy().max() == 70
    assert set(database.tables["labs"]["charttime"].to_pandas().dt.day) == {1}
    assert_indices_match_keys(database)


def test_inspect_writes_a_schema_that_loads_unchanged(frames, tmp_path, scoehr):
    directory = tmp_path / "hospital"
    directory.mkdir()
    for name, frame in frames.items():
        frame.to_csv(directory / f"{name}.csv", index=False)
    first = scoehr("inspect", directory, "--out", tmp_path / "first.yaml")
    assert first.code == 0
    assert "120 patients by 'patient_id'" in first.out
    assert "long: value, flag, unit by test" in first.out
    assert (
        load_database_schema(tmp_path / "first.yaml").model_dump()
        == prepare_frames(directory, None).schema.model_dump()
    )
    scoehr("inspect", *directory.iterdir(), "--schema", tmp_path / "first.yaml", "--out", tmp_path / "second.yaml")
    assert load_database_schema(tmp_path / "second.yaml") == load_database_schema(tmp_path / "first.yaml")


@pytest.mark.parametrize(
    ("name", "root", "person_count", "table_count"),
    [("mimic3_demo", "PATIENTS", 100, 4), ("mimic4_demo", "patients", 100, 3), ("nafld", "nafld1", 17_549, 3)],
)
def test_public_databases(real_data, name, root, person_count, table_count):
    database = prepare_frames(real_data / name, None)
    assert (database.schema.root, database.person_count, len(database.tables)) == (root, person_count, table_count)
    assert not any(table.embedded_keys for table in database.schema.tables.values())


def test_only_child_is_empty(frames):
    with pytest.raises(ScoehrError, match="no rows in 'stays'"):
        prepare_frames({"patients": frames["patients"], "stays": frames["stays"][:0]}, None)
