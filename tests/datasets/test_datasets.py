"""Pivoting tables of codes, and the MIMIC and Yale recipes."""

import csv

import pandas as pd
import pyarrow as pa
import pytest
import rdata

from scoehr.common.errors import ScoehrError
from scoehr.datasets.code_pivot import prepare_codes
from scoehr.datasets.mimic import prepare_mimic
from scoehr.datasets.yale_ed import assign_column_groups, prepare_yale
from scoehr.io.files import read_table


def build_code_table(codes, **extra_columns):
    return pa.table({"patient": ["a"] * len(codes), "code": codes, **extra_columns})


@pytest.mark.parametrize(
    ("codes", "expected_columns"),
    [
        (["0389", "E8790", "V3001", "496-"], ["icd9_038", "icd9_496", "icd9_E879", "icd9_V30"]),
        (["38", "38.9", "250.83", "E879.0", "v57"], ["icd9_038", "icd9_250", "icd9_E879", "icd9_V57"]),
        (["38.93", "00.17"], ["icd9_001", "icd9_389"]),
        (["I10", "E8790", "E11.9", "V43.52XA"], ["icd10_E11", "icd10_E87", "icd10_I10", "icd10_V43"]),
        (["4019", "I10", "E119"], ["icd10_E11", "icd10_I10", "icd9_401"]),
        (["2160-0", "718-7"], ["code_2160-0", "code_718-7"]),
    ],
)
def test_codes_are_grouped_per_code_system(codes, expected_columns):
    assert prepare_codes(build_code_table(codes), "patient", "code").table.column_names == [
        "patient",
        *expected_columns,
    ]


def test_ambiguous_icd_code_requires_version_column():
    codes = ["4019", "I10", "V581", "V581"]
    with pytest.raises(ScoehrError, match="--version"):
        prepare_codes(build_code_table(codes), "patient", "code")
    table = prepare_codes(
        build_code_table(codes, icd_version=["9", "ICD-10-CM", "ICD9", "10"]), "patient", "code"
    ).table
    assert table.column_names == ["patient", "icd10_I10", "icd10_V58", "icd9_401", "icd9_V58"]


def test_integer_icd9_codes_are_rejected():
    with pytest.raises(ScoehrError, match="stored as numbers"):
        prepare_codes(build_code_table([389, 4019]), "patient", "code")


@pytest.mark.parametrize(
    ("representation", "expected"),
    [
        ("flags", {"icd10_E11": [0, 1, 0], "icd10_I10": [1, 1, 0]}),
        ("counts", {"icd10_E11": [0, 2, 0], "icd10_I10": [1, 1, 0]}),
        ("list", {"icd10_codes": ["I10", "I10;E11", None]}),
    ],
)
def test_output_has_one_row_per_patient(representation, expected):
    code_table = pa.table({"patient_id": list("111291"), "dx": ["I10", "E11.9", "E11.2", "I10", "J18.9", None]})
    patients = {"patient_id": [2, 1, 3], "sex": ["F", "M", "F"]}
    prepared = prepare_codes(code_table, patient_table=pa.table(patients), representation=representation)
    assert prepared.table.to_pydict() == patients | expected
    assert [note for note in prepared.notes if "Left out 1 " in note] == prepared.notes[-2:]


@pytest.fixture
def mimic3_directory(tmp_path):
    """Write MIMIC-III tables formatted like the full database: upper-case names and quoted strings."""
    (tmp_path / "ADMISSIONS.csv").write_text(
        '"SUBJECT_ID","HADM_ID","ADMITTIME","DISCHTIME","ADMISSION_TYPE","INSURANCE","HOSPITAL_EXPIRE_FLAG"\n'
        '10,102,2151-03-01 08:00:00,2151-03-05 10:00:00,"EMERGENCY","Medicare",1\n'
        '10,101,2150-01-01 08:00:00,2150-01-05 10:00:00,"ELECTIVE","Private",0\n'
        '9,103,2160-06-01 08:00:00,2160-06-02 10:00:00,"URGENT","Medicare",0\n'
    )
    (tmp_path / "DIAGNOSES_ICD.csv").write_text(
        '"SUBJECT_ID","HADM_ID","SEQ_NUM","ICD9_CODE"\n'
        '10,101,10,"4011"\n10,101,2,"4019"\n10,101,1,"0389"\n10,102,1,"E8790"\n9,103,,\n'
    )
    (tmp_path / "PATIENTS.csv").write_text('"SUBJECT_ID","GENDER","DOB"\n9,"M",1860-06-01\n10,"F",2100-02-01\n')
    return tmp_path


def test_mimic_includes_patients_without_codes(mimic3_directory, scoehr):
    output_path = mimic3_directory / "out.parquet"
    options = ["--out", output_path, "--counts", "--outcome", "HOSPITAL_EXPIRE_FLAG"]
    assert scoehr("prepare", "mimic", mimic3_directory, *options).code == 0
    assert read_table(output_path).to_pydict() == {
        "subject_id": [9, 10],
        "hospital_expire_flag": [0, 1],
        "icd9_038": [0, 1],
        "icd9_401": [0, 2],
        "icd9_E879": [0, 1],
    }
    assert prepare_mimic(mimic3_directory, outcome_column="insurance").table["insurance"].to_pylist() == [
        "Medicare",
        "Medicare",
    ]


def test_mimic_admissions_and_codes_are_sorted(mimic3_directory):
    table = prepare_mimic(mimic3_directory, granularity="admission").table.select(["hadm_id", "age", "icd9_codes"])
    assert table.to_pydict() == {
        "hadm_id": ["103", "101", "102"],
        "age": [90, 49, 51],
        "icd9_codes": [None, "038;401", "E879"],
    }


def test_mimic_demos_have_expected_shapes(real_data):
    flags = prepare_mimic(real_data / "mimic3_demo").table.drop_columns("subject_id").to_pandas()
    assert (flags.shape, flags.sum().sum()) == ((100, 275), 1330)
    visits = prepare_mimic(real_data / "mimic4_demo", granularity="admission").table.to_pandas()
    assert len(visits) == 275
    assert (visits["icd9_codes"].isna() != visits["icd10_codes"].isna()).all()


def test_yale_recipe_reads_r_workspace(tmp_path):
    names = ["esi", "age", "2ndarymalig", "asthma", "whtblooddx", "albumin_last", "triage_vital_hr", "cc_fall"]
    frame = pd.DataFrame({name: [1.0, 0.0] for name in names}).assign(disposition=pd.Categorical(["Admit", "Home"]))
    rdata.write_rda(tmp_path / "5v_cleandf.RData", {"df": frame})
    table = prepare_yale(tmp_path / "5v_cleandf.RData", ["vitals"]).table
    assert table.column_names == [name for name in frame if name not in ("esi", "albumin_last")]
    assert table["disposition"].to_pylist() == ["Admit", "Home"]


def test_yale_column_groups_match_published_groups(real_data):
    with (real_data / "yale_ed" / "columns_972.csv").open() as file:
        published_groups = {row["name"]: row["group"] for row in csv.DictReader(file)}
    assigned_groups = assign_column_groups(list(published_groups))
    assert pd.Series(assigned_groups).value_counts().to_dict() == {
        **{"labs": 379, "history": 281, "complaint": 200, "medications": 48, "past-vitals": 28, "demographics": 9},
        **{"imaging": 9, "vitals": 7, "usage": 4, "triage": 3, "arrival": 3, "outcome": 1},
    }
    assert len({(assigned_groups[name], published_groups[name]) for name in published_groups}) == len(
        set(assigned_groups.values())
    )
