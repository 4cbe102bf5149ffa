"""Detect columns whose non-missing values are constant within each patient."""

import numpy as np

from scoehr.schema.constraints import ParsedTable

MAX_CHANGE_RATIO = 0.01
"""The maximum rate of change within a patient, relative to the rate between two random rows."""
MIN_EXPECTED_CHANGES = 10


def compute_expected_change_rate(value_indices: np.ndarray) -> float:
    """Return the probability that two random rows of `value_indices`, shape (row_count,), differ (Gini impurity)."""
    return float(1 - np.sum((np.bincount(value_indices) / len(value_indices)) ** 2))


def is_constant_per_patient(
    value_indices: np.ndarray, patient_ids: np.ndarray, min_expected_changes: float = 0
) -> bool:
    """Return whether a column almost never differs between two rows of the same patient.

    Args:
        value_indices: Each row's index into the column's distinct values, shape (row_count,).
        patient_ids: Shape (row_count,).
        min_expected_changes: The result is False unless more than this many patients would have a change by chance.
    """
    sort_order = np.argsort(patient_ids, kind="stable")
    value_indices = value_indices[sort_order]
    patient_ids = patient_ids[sort_order]
    is_same_patient = patient_ids[1:] == patient_ids[:-1]
    if not is_same_patient.any():
        return False
    expected_change_rate = compute_expected_change_rate(value_indices)
    change_rate = np.mean((value_indices[1:] != value_indices[:-1])[is_same_patient])
    expected_changes = expected_change_rate * len(np.unique(patient_ids[1:][is_same_patient]))
    return bool(expected_changes > min_expected_changes and change_rate <= MAX_CHANGE_RATIO * expected_change_rate)


def find_nullable_static_columns(table: ParsedTable, patient_ids: np.ndarray, column_names: list[str]) -> list[str]:
    """Return the columns that have missing values, and whose other values are constant within each patient.

    Args:
        table: All visits.
        patient_ids: Shape (row_count,).
        column_names: The columns to test.
    """
    static_columns = []
    for name in column_names:
        is_present = table.is_present(name)
        if is_present.all():
            continue
        value_indices = table.columns[name].value_indices[is_present]
        if is_constant_per_patient(value_indices, patient_ids[is_present], MIN_EXPECTED_CHANGES):
            static_columns.append(name)
    return static_columns
