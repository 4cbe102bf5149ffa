import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from scoehr.common.errors import ScoehrError
from scoehr.datasets.simulated_database import simulate_database
from scoehr.io.loading import load_table
from scoehr.schema.database_schema import load_database_schema
from scoehr.schema_inference.infer import infer_schema
from scoehr.schema_inference.relations.joined_table import detect_joined_table, join_tables, split_joined_table
from scoehr.schema_inference.relations.keys import infer_keys
from scoehr.schema_inference.relations.long_format import detect_long_table


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def infer_foreign_keys(columns_by_table, schema=None):
    tables = {name: pa.table(columns) for name, columns in columns_by_table.items()}
    inferred = infer_keys(tables, load_database_schema(schema)).schema
    return {name: table.foreign_keys for name, table in inferred.tables.items()}


@pytest.mark.parametrize("convert", [int, float, str, "{}.0".format, " {:012}".format])
def test_values_link_columns_with_other_names_and_types(rng, convert):
    keys = rng.choice(10**11, 100, replace=False)
    tables = {"a": {"x": keys}, "b": {"y": [convert(int(key)) for key in rng.choice(keys, 300)]}}
    assert infer_foreign_keys(tables) == {"a": {}, "b": {"y": "a"}}


def test_consecutive_integers_need_names(rng):
    tables = {
        "patients": {"id": np.arange(1, 101), "age": rng.integers(18, 90, 100)},
        "visits": {"id": np.arange(1, 301), "patient_id": rng.integers(1, 101, 300), "pain": rng.integers(1, 101, 300)},
        "drugs": {"id": np.arange(1, 251), "visit_id": rng.integers(1, 301, 250), "dose": rng.integers(1, 50, 250)},
        "rooms": {"id": np.arange(1, 11)},
    }
    assert infer_foreign_keys(tables) == {
        "patients": {},
        "visits": {"patient_id": "patients"},
        "drugs": {"visit_id": "visits"},
    }


def test_children_reference_the_parent_of_a_one_to_one_table(rng):
    keys = np.arange(1, 101)
    tables = {
        "baseline": {"id": keys, "smoker": keys % 2},
        "patients": {"id": keys, "age": rng.integers(18, 90, 100)},
        "events": {"id": rng.choice(keys, 400)},
    }
    assert infer_foreign_keys(tables) == {"patients": {}, "baseline": {"id": "patients"}, "events": {"id": "patients"}}


def test_ambiguous_key_is_named_and_can_be_declared(rng):
    keys = rng.choice(10**6, 100, replace=False)
    tables = {"patients": {"mrn": keys}, "grafts": {"donor": np.tile(keys, 2), "recipient": np.repeat(keys, 2)}}
    with pytest.raises(ScoehrError, match=r"grafts\.donor -> patients\.mrn and grafts\.recipient"):
        infer_foreign_keys(tables)
    declared = {"tables": {"grafts": {"foreign_keys": {"recipient": "patients"}}}}
    assert infer_foreign_keys(tables, declared)["grafts"] == {"recipient": "patients"}
    inference = infer_keys({name: pa.table(table) for name, table in tables.items()}, load_database_schema(declared))
    assert inference.identifier_columns["grafts"] == {"donor", "recipient"}


def test_cycle_is_named(rng):
    patient_ids, stay_ids = rng.choice(10**6, (2, 100), replace=False)
    tables = {
        "patients": {"patient_id": patient_ids, "last_stay": rng.choice(stay_ids, 100)},
        "stays": {"stay_id": stay_ids, "patient_id": rng.choice(patient_ids, 100)},
    }
    with pytest.raises(ScoehrError, match="cycle: 'patients' -> 'stays' -> 'patients'"):
        infer_foreign_keys(tables)
    assert infer_foreign_keys(tables, {"root": "patients"})["stays"] == {"patient_id": "patients"}


def test_unrelated_tables_are_refused():
    with pytest.raises(ScoehrError, match="No key links the tables 'a', 'b'"):
        infer_foreign_keys({"a": {"x": [1, 2, 3]}, "b": {"y": ["u", "v"]}})


def test_sdtm_needs_no_schema():
    subjects = [f"S1-{index:03}" for index in range(30)]
    tables = {
        "DM": {"STUDYID": ["S1"] * 30, "USUBJID": subjects},
        "AE": {"STUDYID": ["S1"] * 3, "USUBJID": subjects[:3]},
        "TA": {"STUDYID": ["S1"], "ARMCD": ["A"]},
    }
    assert infer_foreign_keys(tables) == {"DM": {}, "AE": {"USUBJID": "DM"}, "TA": {}}


def test_long_table_is_detected_without_names():
    labs = simulate_database(100)["labs"][["patient_id", "charttime", "test", "value"]]
    table = load_table(labs.rename(columns={"test": "x", "value": "y"}))
    long_format = detect_long_table(table, infer_schema(table))
    assert (long_format.item, long_format.values) == ("x", ["y"])
    wide_table = load_table(labs.pivot(index=["patient_id", "charttime"], columns="test", values="value").reset_index())
    assert detect_long_table(wide_table, infer_schema(wide_table)) is None


def test_joined_table_splits_losslessly():
    frames = simulate_database(100)
    visits = frames["patients"].merge(frames["stays"][:-10].convert_dtypes(), how="left")
    table = load_table(visits.merge(frames["diagnoses"].convert_dtypes(), how="left"))
    layout = detect_joined_table(table, infer_schema(table))
    tables = split_joined_table(table, layout)
    diagnosis_count = frames["diagnoses"]["stay_id"].isin(visits["stay_id"].dropna()).sum()
    assert [len(part) for part in tables.values()] == [100, len(frames["stays"]) - 10, diagnosis_count]
    assert join_tables(tables, layout).equals(table)
    assert infer_keys(tables, layout.to_database_schema()).schema.patient_tables == list(tables)
    visits_table = load_table(pd.DataFrame(visits))
    assert detect_joined_table(visits_table, infer_schema(visits_table)) is None
