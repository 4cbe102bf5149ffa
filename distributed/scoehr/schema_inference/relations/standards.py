"""The keys and reference tables of the common data models. Names are compared without regard to case."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Standard:
    """A data model. A column with the name of one of `primary_keys` is a foreign key in any other table."""

    name: str
    root: str
    root_columns: frozenset[str]
    """The columns of `root` by which the standard is recognized."""
    primary_keys: Mapping[str, str]
    """The primary key of each table that others reference."""
    reference_pattern: str
    """Matches the names of the tables that describe no person. Tables of staff and of addresses are not among them."""
    key_suffixes: tuple[tuple[str, str], ...] = ()
    """Pairs of a column name suffix and the table that such columns reference."""

    def is_reference_table(self, table_name: str) -> bool:
        """Return whether the standard defines `table_name` as a table that describes no person."""
        return re.fullmatch(self.reference_pattern, table_name.lower()) is not None

    def is_foreign_key(self, column_name: str, target_table: str, target_column: str) -> bool:
        """Return whether the standard defines `column_name` as a reference to `target_column` of `target_table`."""
        if self.primary_keys.get(target_table.lower()) != target_column.lower():
            return False
        name = column_name.lower()
        has_suffix = any(name.endswith(suffix) and table == target_table.lower() for suffix, table in self.key_suffixes)
        return has_suffix or name == target_column.lower()


_OMOP_REFERENCED_TABLES = ("person", "visit_occurrence", "visit_detail", "note", "episode", "concept", "care_site")
_MIMIC_KEYS = {"patients": "subject_id", "admissions": "hadm_id", "d_items": "itemid", "d_labitems": "itemid"}
_MIMIC_REFERENCE_PATTERN = r"d_(cpt|hcpcs|icd_diagnoses|icd_procedures|items|labitems)"
STANDARDS = (
    Standard(
        "OMOP CDM",
        "person",
        frozenset({"person_id", "gender_concept_id"}),
        {table: f"{table}_id" for table in _OMOP_REFERENCED_TABLES},
        r"concept(_class|_relationship|_synonym|_ancestor)?|vocabulary|domain|relationship|drug_strength|care_site"
        r"|cdm_source",
        (("_concept_id", "concept"),),
    ),
    Standard(
        "MIMIC-III",
        "patients",
        frozenset({"subject_id", "dob", "expire_flag"}),
        _MIMIC_KEYS | {"icustays": "icustay_id"},
        _MIMIC_REFERENCE_PATTERN,
    ),
    Standard(
        "MIMIC-IV",
        "patients",
        frozenset({"subject_id", "anchor_age"}),
        _MIMIC_KEYS | {"icustays": "stay_id"},
        _MIMIC_REFERENCE_PATTERN,
    ),
    Standard(
        "eICU",
        "patient",
        frozenset({"patientunitstayid", "uniquepid"}),
        {"patient": "patientunitstayid", "hospital": "hospitalid"},
        "hospital",
    ),
    Standard("CDISC SDTM", "dm", frozenset({"studyid", "usubjid"}), {"dm": "usubjid"}, "t[adeimsv]"),
)


def find_standard(columns_by_table: Mapping[str, Collection[str]]) -> Standard | None:
    """Return the standard whose root table is in `columns_by_table`, the column names of each table, or None."""
    lowercase_columns = {table.lower(): set(map(str.lower, names)) for table, names in columns_by_table.items()}
    for standard in STANDARDS:
        if standard.root_columns <= lowercase_columns.get(standard.root, set()):
            return standard
    return None
