"""The search for real values covers every table of a database, and keys that are embedded in values."""

import numpy as np
import pandas as pd
import pytest

from scoehr.config.root import Config
from scoehr.io.database import TableFormat, load_database, write_database
from scoehr.preprocessing.database import prepare_database
from scoehr.release.database_values import collect_database_values, decode_database
from scoehr.release.value_search import ProtectedValueScanner

PATIENT_COUNT = 300
SCHEMA = {
    "tables": {
        "codes": {"reference": True, "primary_key": "code"},
        "notes": {"columns": {"note": {"kind": "text"}}, "foreign_keys": {"record": "patients", "code": "codes"}},
    }
}
RARE_CODE = "Erdheim-Chester"


def create_tables(first_key, seed):
    """The keys are consecutive, and the measurements and the small integers overlap those of the real tables."""
    rng = np.random.default_rng(seed)
    keys = first_key + np.arange(PATIENT_COUNT)
    items = np.tile(["record", "pulse", "platelets", "pulse"], PATIENT_COUNT)
    values = np.select(
        [items == "record", items == "pulse"],
        [keys.repeat(4), rng.integers(50, 120, len(items))],
        rng.integers(131_000, 134_000, len(items)),
    )
    return {
        "patients": pd.DataFrame({"record": keys, "age": rng.integers(20, 80, PATIENT_COUNT)}),
        "values": pd.DataFrame(
            {"record": keys.repeat(4), "hour": np.tile([0, 1, 1, 2], PATIENT_COUNT), "item": items, "value": values}
        ),
        "notes": pd.DataFrame(
            {"record": keys.repeat(2), "code": rng.choice(["Asthma", "Gout"], 2 * PATIENT_COUNT), "note": "(withheld)"}
        ),
        "codes": pd.DataFrame({"code": ["Asthma", "Gout", RARE_CODE], "chapter": [1, 2, 3]}),
    }


@pytest.fixture(scope="module")
def search(tmp_path_factory):
    real = create_tables(132_001, 0)
    real["notes"]["note"] = [f"Seen by Okonkwo-Vasquez in bay Z{index}" for index in range(2 * PATIENT_COUNT)]
    real["notes"].loc[:5, "code"] = RARE_CODE  # six rows of three patients
    database = prepare_database(real, SCHEMA, Config())
    assert database.schema.tables["values"].embedded_keys
    scanner = ProtectedValueScanner(
        collect_database_values(load_database(real).tables, database.schema, Config().privacy, SCHEMA)
    )

    def find_disclosures(synthetic, table_format=TableFormat(suffix=".csv")):  # noqa: B008
        directory = tmp_path_factory.mktemp("release")
        tables = load_database(synthetic).tables
        formats = dict.fromkeys(tables, table_format)
        write_database(tables, formats, directory)
        disclosures = scanner.find_disclosures(decode_database(directory, tables, formats, database.schema))
        return {disclosure.column: disclosure.files for disclosure in disclosures}

    return find_disclosures


def test_measurements_that_equal_keys_and_a_dictionarys_rare_codes_are_no_disclosure(search):
    assert search(create_tables(900_001, 1)) == {}


def test_one_real_key_among_the_values_is_found(search):
    synthetic = create_tables(900_001, 1)
    synthetic["values"].loc[0, "value"] = 132_007
    assert search(synthetic) == {"patients.record": ["values.csv"]}


def test_a_code_of_fewer_than_k_people_is_found_although_it_has_k_rows(search):
    synthetic = create_tables(900_001, 1)
    synthetic["notes"].loc[0, "code"] = RARE_CODE
    assert search(synthetic) == {"notes.code": ["notes.csv"]}


def test_withheld_text_is_found_in_another_sheet_of_a_workbook(search):
    synthetic = create_tables(900_001, 1)
    synthetic["values"].loc[1, "item"] = "Seen by Okonkwo-Vasquez in bay Z12"
    assert search(synthetic, TableFormat(suffix=".xlsx", workbook="study")) == {"notes.note": ["study.xlsx"]}
