"""Prepare MIMIC-III or MIMIC-IV: by patient, as in Choi et al. (2017) and the paper's Appendix C, or by admission."""

from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow.fs import FileSelector, FileType

from scoehr.common.errors import ScoehrError, require_columns
from scoehr.common.storage import PathOrUri, resolve_filesystem
from scoehr.datasets import PreparedDataset
from scoehr.datasets.code_pivot import (
    CodeRepresentation,
    append_columns,
    build_code_columns,
    build_code_notes,
    group_codes,
    normalize_to_strings,
)
from scoehr.io.files import read_table

_FILE_EXTENSIONS = (".csv", ".csv.gz", ".parquet")
_SUBDIRECTORIES = ("", "/hosp", "/core")
"""MIMIC-III has its tables at the top level, and MIMIC-IV in `hosp` or `core`."""
_ADMISSION_COLUMNS = ("subject_id", "hadm_id", "admittime", "dischtime", "admission_type", "insurance")
_MORTALITY_COLUMN = "hospital_expire_flag"
_MAX_AGE_YEARS = 90
"""MIMIC-III shifts the birth dates of patients over 89, so that their ages are about 300."""


def prepare_mimic(
    directory: PathOrUri,
    granularity: Literal["patient", "admission"] = "patient",
    use_counts: bool = False,
    outcome_column: str | None = None,
) -> PreparedDataset:
    """Build one table of diagnoses, grouped by ICD category, from MIMIC-III or MIMIC-IV.

    Args:
        directory: The directory with ADMISSIONS and DIAGNOSES_ICD, and with PATIENTS if `granularity` is `admission`.
        granularity: `patient` gives one row per patient and one column per code group. `admission` gives one row per
            admission, with its details, the patient's sex and age, and the codes as a list.
        use_counts: Whether the code columns hold counts instead of flags. It requires the `patient` granularity.
        outcome_column: A column of ADMISSIONS to include, in either case.

    Raises:
        ScoehrError: If a table or column is absent, an admission is duplicated, or the options conflict.
    """
    if use_counts and granularity == "admission":
        raise ScoehrError("--counts requires --per patient: with --per admission, the codes are written as one list.")
    admissions = _read_mimic_table(directory, "admissions", ["subject_id", "hadm_id"])
    diagnoses = _read_mimic_table(directory, "diagnoses_icd", ["subject_id", "hadm_id", "seq_num"])
    if outcome_column:
        outcome_column = outcome_column.lower()
        require_columns([outcome_column], admissions.column_names, "--outcome, which is read from ADMISSIONS,")
    principal_first = np.argsort(_to_numeric_series(diagnoses["seq_num"]).to_numpy(), kind="stable")
    diagnoses = diagnoses.take(principal_first)
    if "icd9_code" in diagnoses.column_names:
        code_groups = group_codes(diagnoses, "icd9_code", None, "icd9")
    else:
        require_columns(["icd_code", "icd_version"], diagnoses.column_names, "MIMIC-IV's diagnoses_icd")
        code_groups = group_codes(diagnoses, "icd_code", "icd_version", None)

    representation: CodeRepresentation
    if granularity == "admission":
        key_column = "hadm_id"
        representation = "list"
        patients = _read_mimic_table(directory, "patients", ["subject_id", "gender"])
        table = _build_admission_table(admissions, patients, outcome_column)
    else:
        key_column = "subject_id"
        representation = "counts" if use_counts else "flags"
        table = _build_patient_table(admissions, outcome_column)
    output_keys = normalize_to_strings(table[key_column])
    entry_keys = normalize_to_strings(diagnoses[key_column])
    duplicate_count = output_keys.duplicated().sum()
    if duplicate_count:
        raise ScoehrError(f"In ADMISSIONS, hadm_id is duplicated in {duplicate_count:,} rows.")
    code_columns = build_code_columns(output_keys, entry_keys, code_groups, representation)
    notes = build_code_notes(code_groups, entry_keys.isin(output_keys))
    return PreparedDataset(append_columns(table, code_columns), notes)


def _read_mimic_table(directory: PathOrUri, table_name: str, required_columns: list[str]) -> pa.Table:
    """Read the table `table_name`, whose file name may be in either case, with its column names in lower case."""
    filesystem, path = resolve_filesystem(directory)
    if filesystem.get_file_info(path).type != FileType.Directory:
        raise ScoehrError(
            f"{directory} is not a directory. Pass the directory that contains MIMIC's ADMISSIONS and DIAGNOSES_ICD."
        )
    for subdirectory in _SUBDIRECTORIES:
        entries = filesystem.get_file_info(FileSelector(path + subdirectory, allow_not_found=True))
        filename_by_lowercase = {entry.base_name.lower(): entry.base_name for entry in entries}
        for extension in _FILE_EXTENSIONS:
            if filename := filename_by_lowercase.get(table_name + extension):
                table = read_table(f"{str(directory).rstrip('/')}{subdirectory}/{filename}")
                table = pa.table(table.columns, names=[name.lower() for name in table.column_names])
                require_columns(required_columns, table.column_names, f"The recipe for {filename}")
                return table
    raise ScoehrError(
        f"{directory} has no {table_name}.csv, {table_name}.csv.gz or {table_name}.parquet, in upper or lower case, "
        "at the top level or in hosp/ or core/."
    )


def _to_numeric_series(column: pa.ChunkedArray) -> pd.Series:
    return pd.to_numeric(column.to_pandas(), errors="coerce")


def _to_datetime_series(column: pa.ChunkedArray) -> pd.Series:
    return pd.to_datetime(column.to_pandas(), format="ISO8601", errors="coerce")


def _build_patient_table(admissions: pa.Table, outcome_column: str | None) -> pa.Table:
    """Return one row for each patient in `admissions`.

    A 0/1 outcome is the maximum over the patient's admissions. Any other outcome is that of the last admission.
    """
    visits = pd.DataFrame({"subject_id": _to_numeric_series(admissions["subject_id"]).astype("Int64")})
    if outcome_column is None:
        return pa.table({"subject_id": pa.array(visits["subject_id"].dropna().drop_duplicates().sort_values())})
    visits[outcome_column] = normalize_to_strings(admissions[outcome_column])
    if set(visits[outcome_column].dropna()) <= {"0", "1"}:
        outcomes = visits[outcome_column].astype("Int8").groupby(visits["subject_id"]).max()
    else:
        require_columns(["admittime"], admissions.column_names, "The recipe for ADMISSIONS")
        chronological_order = np.argsort(_to_datetime_series(admissions["admittime"]).to_numpy(), kind="stable")
        outcomes = visits.iloc[chronological_order].groupby("subject_id")[outcome_column].last(skipna=False)
    return pa.table({"subject_id": pa.array(outcomes.index), outcome_column: pa.array(outcomes)})


def _build_admission_table(admissions: pa.Table, patients: pa.Table, outcome_column: str | None) -> pa.Table:
    """Return `admissions` sorted by patient and time, with the patient's sex and age at admission."""
    column_names = [*_ADMISSION_COLUMNS, _MORTALITY_COLUMN]
    if outcome_column and outcome_column not in column_names:
        column_names.append(outcome_column)
    require_columns(column_names, admissions.column_names, "The recipe for ADMISSIONS")
    sort_keys = (_to_datetime_series(admissions["admittime"]), _to_numeric_series(admissions["subject_id"]))
    table = admissions.select(column_names).take(np.lexsort(sort_keys))

    patient_keys = pd.Index(normalize_to_strings(patients["subject_id"]))
    patient_indices = patient_keys.get_indexer(normalize_to_strings(table["subject_id"]))
    demographics = patients.take(pa.array(patient_indices, mask=patient_indices < 0))
    admitted = _to_datetime_series(table["admittime"]).dt
    if "dob" in demographics.column_names:
        born = _to_datetime_series(demographics["dob"]).dt
        is_before_birthday = admitted.month * 100 + admitted.day < born.month * 100 + born.day
        ages = (admitted.year - born.year - is_before_birthday).clip(upper=_MAX_AGE_YEARS)
    else:
        require_columns(["anchor_age", "anchor_year"], demographics.column_names, "The recipe for PATIENTS")
        years_since_anchor = admitted.year - _to_numeric_series(demographics["anchor_year"])
        ages = _to_numeric_series(demographics["anchor_age"]) + years_since_anchor
    table = table.add_column(2, "gender", demographics["gender"])
    return table.add_column(3, "age", pa.array(ages.astype("Int16")))
