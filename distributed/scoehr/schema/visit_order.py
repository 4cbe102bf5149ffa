"""Sort the rows of a table by patient and by visit."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa

from scoehr.common.number_parsing import coerce_to_floats
from scoehr.common.parsed_column import ParsedColumn, factorize_column
from scoehr.schema.column_types import CategoryType
from scoehr.schema.parsed_table import ParsedTable, compute_within_group_indices
from scoehr.schema.table_schema import Schema
from scoehr.schema.visit_spec import compute_ordinal_values


@dataclass(frozen=True)
class VisitOrdering:
    """The rows of a table, sorted by patient and then by visit. Per-row arrays are aligned with `row_indices`."""

    row_indices: np.ndarray
    """The table's row indices in sorted order, shape (row_count,)."""
    visit_indices: np.ndarray
    """The zero-based index of each visit in its patient's sequence, shape (row_count,)."""

    @classmethod
    def from_table(cls, table: pa.Table, schema: Schema, order_column: str | None) -> Self:
        """Sort the rows of a table. The sort is stable, and a missing sort key is forward-filled within the patient.

        Args:
            table: The table to sort.
            schema: Supplies the patient key and the column types.
            order_column: The column that orders a patient's visits. If it is None or absent, the table's order is kept.
        """
        patient_ids = schema.compute_patient_ids(table)
        patient_indices = np.arange(len(table)) if patient_ids is None else pd.factorize(patient_ids)[0]
        sort_keys = [patient_indices]
        if order_column in table.column_names:
            visit_keys = pd.Series(_compute_sort_keys(table, schema, str(order_column)))
            sort_keys.insert(0, visit_keys.groupby(patient_indices).ffill().fillna(-np.inf).to_numpy())
        row_indices = np.lexsort(sort_keys)
        return cls(row_indices, compute_within_group_indices(patient_indices[row_indices]))

    @property
    def has_next_visit(self) -> np.ndarray:
        """Whether the patient has a later visit, shape (row_count,)."""
        return np.append(self.visit_indices[1:] > 0, False)[: len(self.visit_indices)]

    @property
    def patient_indices(self) -> np.ndarray:
        """The zero-based index of each visit's patient, shape (row_count,)."""
        return np.cumsum(self.visit_indices == 0) - 1

    @property
    def visit_counts(self) -> np.ndarray:
        """The number of visits of each patient, shape (patient_count,)."""
        return np.bincount(self.patient_indices)

    @property
    def consecutive_row_pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """The table's row indices of the earlier and of the later visit in each consecutive pair."""
        later_positions = np.flatnonzero(self.visit_indices)
        return self.row_indices[later_positions - 1], self.row_indices[later_positions]

    def take_first_visits(self, visit_count: int) -> "VisitOrdering":
        """Return the ordering of each patient's first `visit_count` visits."""
        is_retained = self.visit_indices < visit_count
        return VisitOrdering(self.row_indices[is_retained], self.visit_indices[is_retained])


def select_first_visits(table: pa.Table, schema: Schema, order_column: str | None) -> pa.Table:
    """Return each patient's first visit, in the table's row order.

    Args:
        table: A table with one row per visit.
        schema: Supplies the patient key and the column types.
        order_column: The column that orders a patient's visits, or None for the table's order.
    """
    ordering = VisitOrdering.from_table(table, schema, order_column)
    return table.take(np.sort(ordering.take_first_visits(1).row_indices))


def _compute_sort_keys(table: pa.Table, schema: Schema, column_name: str) -> np.ndarray:
    """Return a numeric sort key for each row, or NaN where the column is missing, shape (row_count,)."""
    column = table[column_name]
    column_type = schema.modeled_columns.get(column_name)
    if column_type is None:
        values, value_indices = factorize_column(column)
        numbers = coerce_to_floats(values)
        if np.isnan(numbers[:-1]).any():  # keys such as `E0012` are sorted lexicographically
            numbers[:-1] = np.arange(len(values) - 1)
        return numbers[value_indices]
    parsed_column = column_type.parse_column(column)
    if isinstance(column_type, CategoryType):
        non_null_values = factorize_column(column)[0][:-1]
        has_text_labels = np.isnan(coerce_to_floats(non_null_values)).any()
        # The numbers in labels such as `baseline_arm_1` and `week_4_arm_1` do not define an order.
        if has_text_labels and not _has_numbered_labels(parsed_column):
            return np.zeros(len(table))
    return compute_ordinal_values(ParsedTable({column_name: parsed_column}, schema.modeled_columns), column_name)


def _has_numbered_labels(column: ParsedColumn) -> bool:
    """Return whether the labels of `column` differ only in their digits, as `V1` and `V12` do."""
    stems = {"".join(char for char in label if not char.isdigit()) for label in column.distinct_labels if label}
    return len(stems) == 1
