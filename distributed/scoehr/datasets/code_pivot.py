"""Pivot a long table, with one row for each code of each patient, to one row per patient."""

import re
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from scoehr.common.errors import ScoehrError, require_columns
from scoehr.common.limits import check_column_count
from scoehr.datasets import PreparedDataset
from scoehr.io.file_metadata import FileMetadata
from scoehr.schema.column_types import CodeType
from scoehr.schema.column_types.categorical import ICD10_CATEGORY_PATTERN, ICD10_SUFFIX_PATTERN, get_icd_category
from scoehr.schema.table_schema import Schema
from scoehr.schema_inference.column_types import infer_column_type
from scoehr.schema_inference.column_types.profile import normalize_column_name
from scoehr.schema_inference.record_linkage.grouping import PatientGrouping

CodeSystem = Literal["icd9", "icd10", "other"]
CodeRepresentation = Literal["flags", "counts", "list"]
"""One 0/1 column per code group, one count column per code group, or one delimited list column per code system."""

_CODE_PATTERNS: dict[CodeSystem, re.Pattern[str]] = {
    "icd9": re.compile(r"\d{1,3}(\.\d{0,2})?|\d{4,5}|V\d\d(\.?\d{0,2})|E[089]\d\d(\.?\d?)"),
    "icd10": re.compile(rf"{ICD10_CATEGORY_PATTERN}\.?[\dA-Z]{{0,4}}-?{ICD10_SUFFIX_PATTERN}|[\dA-HJ-NP-Z]{{7}}"),
}
_NON_ICD_COLUMN_PATTERN = r"cpt|hcpcs|drg|atc|ndc|loinc|snomed|rx|item|concept"
_VERSION_COLUMN_PATTERN = r"icd_?(version|ver|type|indicator)"
_VERSION_VALUE_PATTERN = re.compile(r"(?i)(?:icd)?[-_ ]?0?(9|10)(?:\.0|[-_ ]?(?:cm|pcs|gm|am|ca))?")
_MIN_ICD_CODE_FRACTION = 0.9
"""A column is inferred to hold ICD codes if this fraction of its distinct codes have an ICD format."""
_GROUP_DESCRIPTIONS = {
    "icd9": "ICD-9 groups",
    "icd10": "ICD-10 groups",
    "other": "codes, treated as non-ICD and not grouped",
}


def prepare_codes(
    code_table: pa.Table,
    patient_column: str | None = None,
    code_column: str | None = None,
    *,
    version_column: str | None = None,
    code_system: CodeSystem | None = None,
    patient_table: pa.Table | None = None,
    representation: CodeRepresentation = "flags",
) -> PreparedDataset:
    """Pivot a long table of codes to one row per patient, with ICD codes grouped by category.

    Args:
        code_table: A table with one row for each code of each patient.
        patient_column: The patient key. Inferred by default.
        code_column: The column of codes. Inferred by default.
        version_column: The column with each code's ICD version, 9 or 10. By default it is inferred from its name.
        code_system: The system of all codes, as an alternative to `version_column`. Without either, the system is
            inferred from the format of the codes.
        patient_table: A table with one row per patient, to which the code columns are appended. The default has only
            the distinct keys of `code_table`.
        representation: The format of the code columns.

    Raises:
        ScoehrError: If a column is absent or cannot be inferred, the ICD version is ambiguous, or the keys of
            `patient_table` are missing, duplicated or disjoint from those of `code_table`.
    """
    for option, name in (("--patient", patient_column), ("--code", code_column), ("--version", version_column)):
        if name is not None:
            require_columns([name], code_table.column_names, option)
    if version_column is not None and code_system is not None:
        raise ScoehrError("Pass --version or --system, not both.")
    patient_column, code_column = _infer_patient_and_code_columns(code_table, patient_column, code_column)
    if version_column is None and code_system is None:
        version_column = _find_version_column(code_table.column_names)

    entry_keys = normalize_to_strings(code_table[patient_column])
    if patient_table is None:
        first_row_indices = np.flatnonzero(entry_keys.notna() & ~entry_keys.duplicated())
        patient_table = code_table.select([patient_column]).take(first_row_indices)
    require_columns([patient_column], patient_table.column_names, "--patient, for the table of --patients,")
    output_keys = normalize_to_strings(patient_table[patient_column])
    is_invalid_key = output_keys.isna() | output_keys.duplicated()
    if is_invalid_key.any():
        raise ScoehrError(
            f"In --patients, the key {patient_column!r} is missing or duplicated in data row "
            f"{is_invalid_key.argmax() + 1}."
        )
    is_matched = entry_keys.isin(output_keys)
    if not is_matched.any():
        raise ScoehrError(f"The table of codes and --patients have no value of {patient_column!r} in common.")

    code_groups = group_codes(code_table, code_column, version_column, code_system)
    table = append_columns(patient_table, build_code_columns(output_keys, entry_keys, code_groups, representation))
    version_clause = f", with ICD versions from {version_column!r}" if version_column else ""
    source_note = f"Read patients from {patient_column!r} and codes from {code_column!r}{version_clause}."
    return PreparedDataset(table, [source_note, *build_code_notes(code_groups, is_matched)])


def _infer_patient_and_code_columns(
    code_table: pa.Table, patient_column: str | None, code_column: str | None
) -> tuple[str, str]:
    if patient_column is None or code_column is None:
        metadata = FileMetadata.from_arrow_schema(code_table.schema)
        column_types = {
            name: infer_column_type(name, code_table[name], metadata.get_column_metadata(name))
            for name in code_table.column_names
        }
        if patient_column is None:
            grouping = PatientGrouping.from_table(code_table, column_types, Schema())
            if patient_key := grouping.select_patient_key(column_types):
                patient_column = patient_key.column
        candidates = [name for name, column_type in column_types.items() if isinstance(column_type, CodeType)]
        if code_column is None and len(candidates) == 1:
            code_column = candidates[0]
    if patient_column is None:
        raise ScoehrError("Cannot infer which column holds the patient key. Specify it with --patient.")
    if code_column is None:
        raise ScoehrError("Cannot infer which column holds the codes. Specify it with --code.")
    return patient_column, code_column


def _find_version_column(column_names: list[str]) -> str | None:
    candidates = (name for name in column_names if re.fullmatch(_VERSION_COLUMN_PATTERN, normalize_column_name(name)))
    return next(candidates, None)


def normalize_to_strings(column: pa.ChunkedArray) -> pd.Series:
    """Return `column` as trimmed strings without a trailing `.0`, so that the keys 7, `7` and `7.0` are equal."""
    return column.cast(pa.string()).to_pandas().str.strip().str.replace(r"^(\d+)\.0$", r"\1", regex=True)


def group_codes(
    code_table: pa.Table, code_column: str, version_column: str | None, code_system: CodeSystem | None
) -> pd.DataFrame:
    """Map each row's code to its system and group: the ICD category, or the whole code in another system.

    Args:
        code_table: A table with one code per row.
        code_column: The column of codes.
        version_column: The column with each code's ICD version, if there is one.
        code_system: The system of all codes. If this and `version_column` are None, the system is inferred.

    Returns:
        The columns `system` and `group`, with one row per row of `code_table`. Both are missing if the row has no
        code, and `group` is missing if the code is invalid in its system.
    """
    texts = code_table[code_column].cast(pa.string()).to_pandas()
    codes = texts.str.strip().str.rstrip("-").replace({"": None, "?": None})
    if not codes.notna().any():
        raise ScoehrError(f"Column {code_column!r} contains no codes.")
    if version_column is not None:
        systems = _parse_code_systems(normalize_to_strings(code_table[version_column]), codes, version_column)
    else:
        systems = pd.Series(code_system or _infer_code_systems(codes, code_column), index=codes.index)
    entries = pd.DataFrame({"system": systems.where(codes.notna()), "code": codes})
    distinct_entries = entries.dropna().drop_duplicates()
    icd9_codes = distinct_entries["code"][distinct_entries["system"] == "icd9"]
    if pa.types.is_integer(code_table[code_column].type) and (icd9_codes.str.len() > 3).any():
        raise ScoehrError(
            f"Column {code_column!r} is stored as numbers, so ICD-9 codes such as 0389 and 389 are "
            "indistinguishable. Export it as text."
        )
    # Every procedure code has two digits before the dot, as in 38.93. A diagnosis that has lost its leading zero, such
    # as 38.9, occurs among codes with three.
    are_procedures = bool(len(icd9_codes) and icd9_codes.str.fullmatch(r"\d\d\.\d\d?").all())
    distinct_entries["group"] = [
        _get_code_group(code, system, are_procedures)
        for code, system in zip(distinct_entries["code"], distinct_entries["system"], strict=True)
    ]
    return entries.merge(distinct_entries, how="left")[["system", "group"]]


def _get_code_group(code: str, system: CodeSystem, is_procedure: bool) -> str | None:
    if system == "other":
        return code
    code = code.upper()
    if not _CODE_PATTERNS[system].fullmatch(code):
        return None
    if system == "icd10":
        return get_icd_category(code, is_icd9=False)
    return get_icd_category(code.replace(".", "") if is_procedure else code, is_icd9=True).zfill(3)


def _parse_code_systems(versions: pd.Series, codes: pd.Series, version_column: str) -> pd.Series:
    system_by_version = {}
    for version in versions.dropna().unique():
        if match := _VERSION_VALUE_PATTERN.fullmatch(version):
            system_by_version[version] = f"icd{match[1]}"
    systems = versions.map(system_by_version)
    is_invalid = systems.isna() & codes.notna()
    if is_invalid.any():
        raise ScoehrError(
            f"The ICD version in column {version_column!r} is neither 9 nor 10 in data row {is_invalid.argmax() + 1}."
        )
    return systems


def _infer_code_systems(codes: pd.Series, code_column: str) -> CodeSystem | pd.Series:
    """Infer one system for all `codes`, or one for each, from their format.

    V codes and some E codes are valid in both ICD versions, so they need other codes that all have one version.
    """
    systems_by_code = {
        code: [system for system, pattern in _CODE_PATTERNS.items() if pattern.fullmatch(code.upper())]
        for code in codes.dropna().unique()
    }
    icd_fraction = np.mean([bool(systems) for systems in systems_by_code.values()])
    if re.search(_NON_ICD_COLUMN_PATTERN, normalize_column_name(code_column)) or icd_fraction < _MIN_ICD_CODE_FRACTION:
        return "other"
    unambiguous_systems = {systems[0] for systems in systems_by_code.values() if len(systems) == 1}
    if len(unambiguous_systems) == 1:
        return unambiguous_systems.pop()
    ambiguous_count = sum(len(systems) == 2 for systems in systems_by_code.values())
    if ambiguous_count:
        raise ScoehrError(
            f"{ambiguous_count:,} of the codes in {code_column!r} could be ICD-9 or ICD-10, with different meanings. "
            "Specify the column of ICD versions with --version, or the code system with --system."
        )
    return codes.map({code: systems[0] if systems else "icd10" for code, systems in systems_by_code.items()})


def build_code_columns(
    output_keys: pd.Series, entry_keys: pd.Series, code_groups: pd.DataFrame, representation: CodeRepresentation
) -> dict[str, pa.Array]:
    """Pivot code groups to columns.

    Args:
        output_keys: The distinct key of each output row.
        entry_keys: The key of each row of `code_groups`. Rows whose key is not in `output_keys` are dropped.
        code_groups: The result of `group_codes`.
        representation: The format of the columns.

    Returns:
        The columns by name, each with one value per output key.
    """
    row_count = len(output_keys)
    entries = code_groups.assign(row_index=pd.Index(output_keys).get_indexer(entry_keys)).dropna()
    entries = entries[entries["row_index"] >= 0]
    if representation == "list":
        return _build_code_list_columns(entries, row_count)
    entry_column_names = entries["system"].replace("other", "code") + "_" + entries["group"]
    column_indices, column_names = pd.factorize(entry_column_names, sort=True)
    check_column_count(len(column_names))
    flat_indices, counts = np.unique(column_indices * row_count + entries["row_index"].to_numpy(), return_counts=True)
    values = counts if representation == "counts" else np.ones_like(counts)
    smallest_signed_dtype = np.min_scalar_type(-values.max(initial=0) - 1)
    matrix = np.zeros((len(column_names), row_count), smallest_signed_dtype)
    matrix.ravel()[flat_indices] = values
    return {name: pa.array(column) for name, column in zip(column_names, matrix, strict=True)}


def _build_code_list_columns(entries: pd.DataFrame, row_count: int) -> dict[str, pa.Array]:
    """Return one column of `a;b;c` lists per code system, in the order of `entries` and without duplicates."""
    columns = {}
    for system, system_entries in entries.drop_duplicates().groupby("system"):
        sorted_entries = system_entries.sort_values("row_index", kind="stable")
        offsets = np.searchsorted(sorted_entries["row_index"], np.arange(row_count + 1)).astype(np.int32)
        is_empty = pa.array(np.diff(offsets) == 0)
        groups = pa.array(sorted_entries["group"].tolist(), pa.string())
        code_lists = pa.ListArray.from_arrays(offsets, groups, mask=is_empty)
        columns["codes" if system == "other" else f"{system}_codes"] = pc.binary_join(code_lists, ";")
    return columns


def build_code_notes(code_groups: pd.DataFrame, is_matched: pd.Series) -> list[str]:
    """Return notes on the number of groups in each system, and on the number of rows dropped for each reason.

    Args:
        code_groups: The result of `group_codes`.
        is_matched: Whether the key of each row of `code_groups` is in the output.
    """
    group_counts = code_groups[is_matched].dropna().drop_duplicates()["system"].value_counts()
    notes = [f"Found {count:,} {_GROUP_DESCRIPTIONS[system]}." for system, count in group_counts.items()]
    has_code = code_groups["system"].notna()
    has_group = code_groups["group"].notna()
    dropped_masks = {
        "have no code": ~has_code,
        "have a code that is invalid in its ICD version": has_code & ~has_group,
        "have a key that is not in the output": has_group & ~is_matched,
    }
    for reason, is_dropped in dropped_masks.items():
        if is_dropped.any():
            notes.append(f"Left out {is_dropped.sum():,} rows that {reason}.")
    return notes


def append_columns(table: pa.Table, columns: dict[str, pa.Array]) -> pa.Table:
    """Return `table` with `columns` appended and its metadata preserved.

    Raises:
        ScoehrError: If `table` already has a column with one of the names.
    """
    for name in table.column_names:
        if name in columns:
            raise ScoehrError(f"The table of patients already has a column {name!r}.")
    column_names = [*table.column_names, *columns]
    return pa.table([*table.columns, *columns.values()], names=column_names, metadata=table.schema.metadata)
