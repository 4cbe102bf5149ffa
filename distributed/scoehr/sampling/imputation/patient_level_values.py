"""Keep patient-level columns, such as sex, constant across the partially observed rows of one patient."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from scoehr.common.parsed_column import UNKNOWN_LABEL, ParsedColumns
from scoehr.preprocessing.codec import TableCodec
from scoehr.sampling.parsed_rows import concatenate_parsed_rows, find_non_missing, select_parsed_rows
from scoehr.schema.constraints import ParsedTable


@dataclass(frozen=True)
class PatientLevelColumns:
    """The patient-level columns of an input table that have unobserved values."""

    patient_indices: np.ndarray
    """The patient index of each input row, shape (rows,)."""
    first_rows: ParsedTable
    """Each patient's first row, with the patient-level values that any of the patient's rows has."""
    static_columns: list[str]
    """Columns that are constant across all rows of a patient."""
    nullable_static_columns: list[str]
    """Columns that are constant across the rows of a patient in which they are not missing."""

    @classmethod
    def from_table(cls, arrow_table: pa.Table, parsed_table: ParsedTable, codec: TableCodec) -> Self | None:
        """Return None unless a patient has several rows and a patient-level value is unobserved.

        Args:
            arrow_table: The input rows, which may include the patient key.
            parsed_table: The same rows, with `UNKNOWN_LABEL` for unobserved values.
            codec: The model's codec.
        """
        schema = codec.table_schema
        if not codec.sequence_statistics or not schema.visits or schema.patient_key not in arrow_table.column_names:
            return None
        unobserved_columns = [
            name for name, column in parsed_table.columns.items() if column.has_label(UNKNOWN_LABEL).any()
        ]
        static_columns = [name for name in unobserved_columns if name in schema.visits.fixed]
        nullable_static_columns = [
            name for name in unobserved_columns if name in codec.sequence_statistics.nullable_static_columns
        ]
        patient_ids = schema.compute_patient_ids(arrow_table)
        assert patient_ids is not None
        _, first_indices, patient_indices = np.unique(patient_ids, return_index=True, return_inverse=True)
        if len(first_indices) == len(arrow_table) or not (static_columns or nullable_static_columns):
            return None
        first_columns = select_parsed_rows(parsed_table.columns, first_indices)
        for name in (*static_columns, *nullable_static_columns):
            present_indices = np.flatnonzero(parsed_table.is_present(name))
            patients_with_value, positions = np.unique(patient_indices[present_indices], return_index=True)
            source_indices = first_indices.copy()
            source_indices[patients_with_value] = present_indices[positions]
            first_columns[name] = parsed_table.columns[name].take_rows(source_indices)
        first_rows = ParsedTable(first_columns, parsed_table.column_types)
        return cls(patient_indices, first_rows, static_columns, nullable_static_columns)

    def sample_values(
        self, imputation_count: int, complete_rows: Callable[[ParsedTable], ParsedColumns]
    ) -> ParsedColumns:
        """Return the patient-level columns, with one row for each imputation and patient.

        Args:
            imputation_count: The number of imputations.
            complete_rows: Samples the values that none of a patient's rows has.
        """
        names = [*self.static_columns, *self.nullable_static_columns]
        has_unobserved = np.any([self.first_rows.columns[name].has_label(UNKNOWN_LABEL) for name in names], axis=0)
        has_several_rows = np.bincount(self.patient_indices) > 1
        requires_sample = np.tile(has_unobserved & has_several_rows, imputation_count)
        patient_indices = np.tile(np.arange(len(self.first_rows)), imputation_count)
        values = {name: self.first_rows.columns[name].take_rows(patient_indices) for name in names}
        if not requires_sample.any():
            return values
        sampled_values = complete_rows(self.first_rows.take_rows(patient_indices[requires_sample]))
        source_indices = np.arange(len(patient_indices))
        source_indices[requires_sample] = len(patient_indices) + np.arange(requires_sample.sum())
        return select_parsed_rows(concatenate_parsed_rows([values, sampled_values]), source_indices)

    def select_values(
        self, values: ParsedColumns, imputation_indices: np.ndarray, row_indices: np.ndarray
    ) -> ParsedColumns:
        """Return the patient-level values of some output rows.

        Args:
            values: The result of `sample_values`.
            imputation_indices: The imputation of each output row, shape (rows,).
            row_indices: The input row of each output row, shape (rows,).
        """
        return select_parsed_rows(values, imputation_indices * len(self.first_rows) + self.patient_indices[row_indices])

    def fill_static_columns(self, table: ParsedTable, values: ParsedColumns) -> ParsedTable:
        """Return `table` with unobserved static values taken from `values`, so that they condition the others."""
        columns = dict(table.columns)
        for name in self.static_columns:
            columns[name] = columns[name].replace_rows(columns[name].has_label(UNKNOWN_LABEL), values[name])
        return ParsedTable(columns, table.column_types)

    def replace_non_missing_values(self, sampled_columns: ParsedColumns, values: ParsedColumns) -> ParsedColumns:
        """Return `sampled_columns` with the non-missing values of nullable static columns taken from `values`."""
        columns = dict(sampled_columns)
        for name in self.nullable_static_columns:
            are_both_present = find_non_missing(columns[name]) & find_non_missing(values[name])
            columns[name] = columns[name].replace_rows(are_both_present, values[name])
        return columns
