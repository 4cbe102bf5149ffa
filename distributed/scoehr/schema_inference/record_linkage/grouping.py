"""Assign each row to a patient, select the patient key, and find the columns that would identify a patient."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from scoehr.schema.column_types import AnyColumnType, IdentifierType, PseudonymType, TextType, UnmodeledType
from scoehr.schema.table_schema import Schema
from scoehr.schema_inference.column_types.profile import format_reason
from scoehr.schema_inference.record_linkage.agreement import AgreementTest
from scoehr.schema_inference.record_linkage.attribute_combinations import AttributeCombinations
from scoehr.schema_inference.record_linkage.factorized_columns import MISSING_CODE, FactorizedColumn, count_groups
from scoehr.schema_inference.record_linkage.key_candidates import KeyCandidate, KeyFormat
from scoehr.schema_inference.record_linkage.key_search import MAX_MERGE_RATIO, PatientKeySearch
from scoehr.schema_inference.record_linkage.links import ColumnGetter, KeyLink, compute_connected_components
from scoehr.schema_inference.record_linkage.stable_attributes import find_stable_columns

_MAX_PATIENTS_PER_VALUE = 1.05
"""A linking column with at most this many patients per distinct value identifies patients."""


@dataclass(frozen=True)
class RecordLinkage:
    """The criteria that group a table's rows into patients. They contain column names and no cell values."""

    links: tuple[KeyLink, ...] = ()
    stable_columns: tuple[str, ...] = ()
    """Rows that no link covers belong to one patient if they have the same rare combination of these columns."""

    @classmethod
    def from_columns(
        cls, columns: Mapping[str, FactorizedColumn], declared_schema: Schema, dropped_columns: Collection[str] = ()
    ) -> Self:
        """Search for key columns and, if there are none, for stable attributes.

        Args:
            columns: The table's columns by name.
            declared_schema: The user's schema. Its patient key, if any, is the first link.
            dropped_columns: The columns that the user drops. They need less evidence to be keys.
        """
        if declared_schema.declares_distinct_patients:
            return cls()
        agreement_test = AgreementTest(columns)
        declared_link = None
        if declared_schema.patient_key is not None:
            declared_link = KeyLink(declared_schema.patient_key, tuple(declared_schema.patient_key_within))
        key_search = PatientKeySearch(agreement_test, declared_link, dropped_columns)
        links = key_search.find_links()
        if links:
            key_columns = {link.column for link in links}
            return cls(tuple(links), tuple(name for name in links[0].stable_columns if name not in key_columns))
        if any(key.has_patient_name for key in key_search.unique_patient_keys):
            return cls()
        matched_set_columns = [
            name for name, candidate in key_search.candidates.items() if key_search.is_matched_set_key(candidate)
        ]
        excluded_columns = [*matched_set_columns, *key_search.parts_by_concatenation]
        return cls(stable_columns=tuple(find_stable_columns(agreement_test, excluded_columns)))

    def group_rows(self, get_column: ColumnGetter, row_count: int) -> np.ndarray:
        """Return each row's patient ID, numbered from 0, shape (row_count,).

        Args:
            get_column: Returns the table's column with a given name.
            row_count: The number of rows in the table.
        """
        groupings = [link.compute_group_ids(get_column) for link in self.links]
        is_linked = np.zeros(row_count, bool)
        for group_ids in groupings:
            is_linked |= group_ids != MISSING_CODE
        if self.stable_columns and not is_linked.all():
            combinations = AttributeCombinations.from_columns([get_column(name) for name in self.stable_columns])
            attribute_group_ids = compute_connected_components(combinations.iterate_groupings(), row_count)
            groupings.append(np.where(is_linked, MISSING_CODE, attribute_group_ids))
        return compute_connected_components(groupings, row_count)

    def describe_links(self) -> str:
        """Return a description of the linkage criteria, such as `'subject_id' within 'site'`."""
        if not self.links:
            return "rare combinations of stable attributes" if self.stable_columns else ""
        return ", ".join(" within ".join(map(repr, [link.column, *link.scope_columns])) for link in self.links)


@dataclass(frozen=True)
class PatientGrouping:
    """The result of record linkage on one table."""

    columns: Mapping[str, FactorizedColumn]
    linkage: RecordLinkage
    patient_ids: np.ndarray
    """Each row's patient, numbered from 0, shape (row_count,)."""

    @classmethod
    def from_table(
        cls,
        table: pa.Table,
        column_types: Mapping[str, AnyColumnType],
        declared_schema: Schema,
        dropped_columns: Collection[str] = (),
    ) -> Self:
        """Group the rows of a table by patient.

        Args:
            table: The real data.
            column_types: The type of each column to use.
            declared_schema: The user's schema. Its patient key, if any, is the first link.
            dropped_columns: The columns that the user drops. They need less evidence to be keys.
        """
        columns = {
            name: FactorizedColumn.from_column(name, table[name], column_type)
            for name, column_type in column_types.items()
        }
        linkage = RecordLinkage.from_columns(columns, declared_schema, dropped_columns)
        return cls(columns, linkage, linkage.group_rows(columns.__getitem__, len(table)))

    def infer_identifying_column_types(self) -> dict[str, AnyColumnType]:
        """Return a type that stores no values for each modeled column whose values may identify a patient."""
        if not self.linkage.links:
            # Without a key, the number of patients per value is unknown.
            candidates = list(filter(None, map(KeyCandidate.from_column, self.columns.values())))
            if any(key.has_patient_name for key in candidates):
                return {}
            reason = format_reason("long codes of uniform length, which may be record numbers")
            return {key.name: PseudonymType(why=reason) for key in candidates if key.resembles_record_numbers}
        column_types: dict[str, AnyColumnType] = {}
        reason = "each value identifies one patient: other columns are constant across its rows"
        for link in self.linkage.links:
            column = self.columns[link.column]
            candidate = KeyCandidate.from_column(column)
            if candidate is None or isinstance(column.column_type, UnmodeledType):
                continue
            is_primary = link is self.linkage.links[0]
            if candidate.resembles_measurement and not (is_primary and candidate.is_contiguous):
                continue
            if is_primary or self._count_patients(column) <= _MAX_PATIENTS_PER_VALUE * len(column.distinct_values):
                is_text = candidate.key_format is KeyFormat.NATURAL_LANGUAGE
                column_types[column.name] = TextType(why=reason) if is_text else IdentifierType(why=reason)
        return column_types

    def select_patient_key(self, column_types: Mapping[str, AnyColumnType]) -> KeyLink | None:
        """Return the key among `column_types` that best matches `patient_ids`, to number the synthetic patients."""
        links = [link for link in self.linkage.links if isinstance(column_types.get(link.column), UnmodeledType)]
        links.sort(key=lambda link: isinstance(column_types[link.column], TextType))
        for link in links:
            if self._is_patient_key(link.compute_group_ids(self.columns.__getitem__)):
                return link
        candidates = filter(None, (KeyCandidate.from_column(self.columns[name]) for name in column_types))
        named_keys = [candidate for candidate in candidates if candidate.has_patient_name or candidate.has_generic_name]
        for key in sorted(named_keys, key=lambda candidate: not candidate.has_patient_name):
            if key.is_unique and self._is_patient_key(key.column.codes):
                return KeyLink(key.name)
        return None

    def _is_patient_key(self, group_ids: np.ndarray) -> bool:
        """Return whether `group_ids`, shape (row_count,), covers most rows with about one group per patient."""
        is_present = group_ids != MISSING_CODE
        patient_count = count_groups(self.patient_ids[is_present])
        return is_present.mean() > 0.5 and count_groups(group_ids) <= MAX_MERGE_RATIO * patient_count

    def _count_patients(self, column: FactorizedColumn) -> int:
        return count_groups(self.patient_ids[column.codes != MISSING_CODE])
