"""Tests of column type inference from column names and values."""

import calendar

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from scoehr.common.errors import ScoehrError
from scoehr.io.files import read_table
from scoehr.schema.column_types import CategoryType
from scoehr.schema.table_schema import Schema
from scoehr.schema_inference.column_types import LOW_CONFIDENCE_PREFIX
from scoehr.schema_inference.infer import infer_schema

ROW_COUNT = 600
rng = np.random.default_rng(0)


def sample_cells(values, probabilities=None):
    return rng.choice(list(values), ROW_COUNT, p=probabilities)


def infer_type(name, cells):
    return infer_schema(pa.table({name: pa.array(np.asarray(cells).astype(str))})).columns[name]


UNLISTED_NAMES = [
    f"{first} {last}" for first in ("Tavo", "Ysolde", "Quilla", "Bram") for last in ("Okk", "Vey", "Zanu", "Oru")
]
DIAGNOSES = [
    f"{site} {lesion}"
    for site in ("Renal", "Hepatic", "Aortic", "Pulmonary")
    for lesion in ("Stenosis", "Abscess", "Infarction", "Cyst")
]
COLUMN_TYPE_CASES = [
    ("admission_type_id", sample_cells(range(1, 9)), "category"),
    ("condition_concept_id", sample_cells(range(201_800, 201_860)), "category"),
    ("hospital_id", sample_cells(range(1, 9)), "category"),
    ("hadm_id", sample_cells(range(100_000, 100_030)), "identifier"),
    ("source_id", sample_cells(range(100_000, 100_300)), "identifier"),
    ("provider_id", sample_cells(range(1, 9)), "identifier"),
    ("PatientDurableKey", sample_cells(range(300)), "identifier"),
    ("x", rng.permutation(ROW_COUNT), "identifier"),
    ("x", sample_cells(rng.integers(10**6, 10**7, 60)), "identifier"),
    ("x", sample_cells(f"MR{number}" for number in rng.integers(10**6, 10**7, 60)), "identifier"),
    ("x", sample_cells(rng.integers(2 * 10**9, 9 * 10**9, 6)), "identifier"),
    ("visit_number", rng.geometric(0.5, ROW_COUNT), "count"),
    ("number_inpatient", rng.poisson(0.6, ROW_COUNT), "count"),
    ("total_charges", rng.integers(10**5, 10**6, ROW_COUNT), "continuous"),
    ("wbc", rng.integers(150, 450, ROW_COUNT) * 1000, "continuous"),
    ("pt", rng.normal(13, 2, ROW_COUNT).round(1), "continuous"),
    ("pr", rng.integers(50, 130, ROW_COUNT), "continuous"),
    ("lipid", rng.normal(130, 20, ROW_COUNT), "continuous"),
    ("race", sample_cells([1, 2, 3, 4]), "category"),
    ("x", sample_cells([1, 2]), "category"),
    ("x", sample_cells([0, 1, 2, 3], [0.4, 0.02, 0.48, 0.1]), "category"),
    ("x", sample_cells([1, 2, 3, 9], [0.5, 0.3, 0.15, 0.05]), "category"),
    ("zip", sample_cells(range(10_000, 10_100)), "category"),
    ("x", sample_cells(["02116", "10001", "94110"]), "category"),
    ("x", sample_cells(["250.00", "401.9", "428.0"]), "code"),
    ("x", sample_cells(["I10", "E11.9", "J18.9"]), "code"),
    ("pc01", sample_cells(["0012", "3893", "966"]), "code"),
    ("x", sample_cells(["Checked", "Unchecked"]), "flag"),
    (
        "troponin",
        np.where(rng.random(ROW_COUNT) < 0.85, "<0.01", rng.random(ROW_COUNT).round(2).astype(str)),
        "continuous",
    ),
    (
        "k",
        np.where(rng.random(ROW_COUNT) < 0.1, "haemolysed", rng.normal(4, 0.5, ROW_COUNT).round(1).astype(str)),
        "continuous",
    ),
    ("x", [f"${amount:.2f}" for amount in rng.uniform(1, 900, ROW_COUNT)], "continuous"),
    ("x", [f"2020{month:02}{day}" for month, day in rng.integers([1, 10], [13, 28], (ROW_COUNT, 2))], "date"),
    ("dod_ssn", np.datetime64("2020-01-01") + rng.integers(0, 900, ROW_COUNT).astype("timedelta64[D]"), "date"),
    ("x", [f"{hour:02}:{minute}" for hour, minute in rng.integers([0, 10], [24, 60], (ROW_COUNT, 2))], "date"),
    ("x", sample_cells(["John Smith", "Mary Okoro", "Priya Nair"]), "pseudonym"),
    ("x", sample_cells(["GARCIA, LUIS", "CHEN, WEI", "OKK, TAVO"]), "pseudonym"),
    ("x", sample_cells(["Dr Okk", "Dr. Vey"]), "pseudonym"),
    ("x", sample_cells(UNLISTED_NAMES), "pseudonym"),
    ("attending", sample_cells(["Okk", "Vey", "Zanu"]), "pseudonym"),
    ("Last Name", sample_cells(["Okk", "Vey"]), "text"),
    ("x", sample_cells(["none given", "a@example.org"], [0.98, 0.02]), "text"),
    ("x", sample_cells(["(203) 555-0100", "call 203-555-0101"]), "text"),
    ("x", sample_cells(["+442079460000", "+442079460001"]), "text"),
    ("x", sample_cells(["12 Elm Street", "4 Mill Rd"]), "text"),
    ("surgeon_1", sample_cells(["Okk", "Vey", "Zanu"]), "pseudonym"),
    ("Operateur", sample_cells(["Schneider", "Yilmaz", "Hoffmann", "Brinkmann"]), "pseudonym"),
    ("x", sample_cells(["NOWAK", "KOWALCZYK", "MAZUR", "ZANU"]), "pseudonym"),
    ("x", sample_cells(["Иванов", "Петров", "Смирнов"]), "pseudonym"),
    ("x", sample_cells(["王伟", "李娜", "张敏"]), "pseudonym"),
    ("x", sample_cells(["Hill", "Wood", "King", "Cook", "Young", "Baker"]), "pseudonym"),
    ("x", sample_cells(["Smith (1234)", "Patel (2345)", "Jones (777)"]), "pseudonym"),
    ("x", sample_cells(["Ward A", "Ward B", "Ward C"]), "category"),
    ("team", sample_cells(["Cardiology - Dr Okk", "Surgery - Mr Vey", "Emergency"]), "pseudonym"),
    ("cd4", rng.integers(50, 900, ROW_COUNT), "continuous"),
    ("x", rng.normal(4.7e6, 4e5, ROW_COUNT).astype(int), "continuous"),
    ("dose", sample_cells(["1 tablet daily", "2 puffs each way"]), "category"),
    ("mobile", sample_cells(["independent", "aided", "bedbound"]), "category"),
    ("entered_by", sample_cells(["jsmith", "mgarcia", "pnowak"]), "pseudonym"),
    ("account", rng.integers(10**6, 10**7, ROW_COUNT), "identifier"),
    ("payer_member", rng.integers(10**6, 10**7, ROW_COUNT), "identifier"),
    ("pay_ref", rng.integers(10**8, 10**9, ROW_COUNT), "identifier"),
    ("x", 10_000 + rng.permutation(90_000)[:ROW_COUNT], "identifier"),
    ("x", rng.normal(50_000, 8_000, ROW_COUNT).astype(int), "continuous"),
    ("STUDYID", sample_cells(["TRIAL01"]), "category"),
    ("x", sample_cells(DIAGNOSES), "category"),
    ("x", sample_cells(["Parkinson Disease", "Bell Palsy", "Down Syndrome", "Hodgkin Lymphoma"]), "category"),
    ("x", sample_cells(calendar.month_name[1:]), "category"),
    ("x", sample_cells(["Virginia", "Georgia", "Washington", "Montana"]), "category"),
    ("x", sample_cells(["English", "French", "German", "Polish"]), "category"),
    ("x", sample_cells(["Male", "Female"]), "category"),
    ("drug_user", sample_cells(["never", "former", "current"]), "category"),
    ("referred_by", sample_cells(["GP", "Self", "Ambulance", "Other hospital"]), "category"),
    ("provider_type", sample_cells(["Physician", "Midwife", "Dietitian"]), "category"),
    ("drug_name", sample_cells(["Metformin", "Insulin Glargine"]), "category"),
    ("x", sample_cells(["St John Hospital", "Mary Washington Clinic", "Other"]), "category"),
    ("x", sample_cells(["White", "Black", "April", "Christian", "Full Time"]), "category"),
    ("x", sample_cells(["03-06", "07-10", "2011 - 2013"]), "category"),
]


@pytest.mark.parametrize(
    ("name", "cells", "expected_kind"), COLUMN_TYPE_CASES, ids=[f"{name}-{kind}" for name, _, kind in COLUMN_TYPE_CASES]
)
def test_column_type_is_inferred_without_quoting_values(name, cells, expected_kind):
    column_type = infer_type(name, cells)
    assert column_type.kind == expected_kind, column_type.why
    assert column_type.why
    assert not any(str(cell) in column_type.why for cell in cells if len(str(cell)) > 2)


def test_only_weak_evidence_is_marked_low_confidence():
    assert infer_type("x", sample_cells(UNLISTED_NAMES)).why.startswith(LOW_CONFIDENCE_PREFIX)
    assert not infer_type("first_name", sample_cells(UNLISTED_NAMES)).why.startswith(LOW_CONFIDENCE_PREFIX)


def test_unnamed_patient_key_requires_attribute_agreement():
    patient_ids = rng.integers(0, 200, ROW_COUNT)
    columns = {"ref": rng.integers(10**6, 10**7, 200)[patient_ids], "batch": sample_cells(range(10**6, 10**6 + 50))}
    assert infer_schema(pa.table(columns | {"sex": sample_cells("FM")[patient_ids]})).patient_key == "ref"
    assert infer_schema(pa.table(columns | {"sex": sample_cells("FM")})).patient_key is None


def test_repeating_patient_key_is_preferred():
    assert infer_schema(pa.table({"record_id": range(ROW_COUNT), "mrn": sample_cells(range(200))})).patient_key == "mrn"


def test_ambiguous_date_error_names_format_field():
    with pytest.raises(ScoehrError, match=r"'seen'.*`format`"):
        infer_type("seen", sample_cells(["03/04/2020", "05/06/2020"]))


def test_ambiguous_dates_follow_other_date_columns():
    table = pa.table({"admitted": ["25/03/2020", "01/05/2020"], "died": ["03/04/2020", "05/06/2020"]})
    assert infer_schema(table).columns["died"].format == "%d/%m/%Y"


def test_integer_dates_are_detected():
    assert infer_schema(pa.table({"x": [20200131, 20211105]})).columns["x"].format == "%Y%m%d"


@pytest.mark.parametrize(
    ("columns", "declared_schema", "message"),
    [
        ({"note": ["a", "b" * 1_000_001]}, None, "'note': data row 2 is over the limit of 1,000,000 bytes"),
        ({"x": range(50_001)}, Schema(columns={"x": CategoryType()}), "50,001 levels, and the limit is 50,000"),
        ({f"c{number}": pa.nulls(1) for number in range(10_001)}, None, "10,001 columns, and the limit is 10,000"),
    ],
    ids=["cell", "levels", "columns"],
)
def test_table_over_size_limit_raises(columns, declared_schema, message):
    with pytest.raises(ScoehrError, match=message):
        infer_schema(pa.table(columns), declared_schema)


REAL_TABLE_CASES = {
    "diabetes130/diabetic_data.csv.gz": (
        "patient_nbr",
        {
            "identifier": "encounter_id patient_nbr",
            "category": "admission_type_id admission_source_id A1Cresult weight",
        },
    ),
    "support2/support2.csv": (None, {"identifier": "", "continuous": "charges prg6m", "count": "num.co"}),
    "mi_complications/MI.parquet": ("ID", {"identifier": "ID", "category": "LET_IS GB", "count": "INF_ANAM"}),
    "mimic3_demo/DIAGNOSES_ICD.csv": ("subject_id", {"identifier": "row_id subject_id hadm_id", "code": "icd9_code"}),
    "mimic3_demo/PATIENTS.csv": ("subject_id", {"identifier": "row_id subject_id", "date": "dob dod_ssn"}),
    "formats/covican_redcap_data.csv": ("record_id", {"identifier": "record_id", "category": "redcap_event_name"}),
    "formats/electric.sav": (None, {"identifier": "CASEID", "category": "FIRSTCHD DAYOFWK", "flag": "FAMHXCVR"}),
    "formats/mimic3_demo_admissions.xlsx": (
        "subject_id",
        {"identifier": "subject_id hadm_id", "text": "diagnosis", "date": "admittime deathtime"},
    ),
}


@pytest.mark.parametrize("name", REAL_TABLE_CASES)
def test_real_tables_need_no_declared_schema(real_data, name):
    expected_key, columns_by_kind = REAL_TABLE_CASES[name]
    expected = {column: kind for kind, columns in columns_by_kind.items() for column in columns.split(" ")}
    schema = infer_schema(read_table(real_data / name).slice(0, 20_000))
    assert schema.patient_key == expected_key
    assert {column: schema.columns[column].kind for column in expected} == expected
    assert set(schema.unmodeled_columns) <= set(expected)


def test_inspect_reports_types_and_writes_reusable_schema(scoehr, tmp_path):
    ward = ["North"] * 95 + ["SECRET"] * 3 + ["OTHER"] * 2
    frame = pd.DataFrame({"mrn": range(100), "ward": ward, "x": sample_cells(UNLISTED_NAMES)[:100]})
    data_path = tmp_path / "in.csv"
    schema_path = tmp_path / "schema.yaml"
    frame.to_csv(data_path, index=False)
    output = scoehr("inspect", data_path, "--out", schema_path).out
    assert "100 patients by 'mrn'" in output
    assert next(line for line in output.splitlines() if line.startswith("ward")).split()[1:3] == ["category", "5.0%"]
    assert "Unsure of 'x'" in output
    assert "SECRET" not in output + schema_path.read_text()
    assert "--overwrite" in scoehr("inspect", data_path, "--out", schema_path).err

    schema_path.write_text(schema_path.read_text().replace("kind: pseudonym", "kind: category"))
    edited_output = scoehr("inspect", data_path, "--schema", schema_path).out
    assert next(line for line in edited_output.splitlines() if line.startswith("x ")).split()[1] == "category"
