"""Split, subsample and count the rows of a table by patient."""

from typing import Literal

import numpy as np
import pandas as pd

_MAX_DENSE_ID_RATIO = 32
"""The maximum ratio of the greatest patient ID to the row count, which bounds the memory of a histogram of the IDs."""


def count_patients(row_count: int, patient_ids: np.ndarray | None) -> int:
    """Return the number of distinct `patient_ids`, or `row_count` if they are None and each row is one patient."""
    return row_count if patient_ids is None else len(np.unique(patient_ids))


def count_distinct_patients(value_indices: np.ndarray, patient_ids: np.ndarray | None, value_count: int) -> np.ndarray:
    """Count the distinct patients who have each value.

    Args:
        value_indices: Each row's value, an integer in [0, `value_count`), shape (row_count,).
        patient_ids: Each row's patient, shape (row_count,), or None if each row is one patient.
        value_count: The number of possible values.

    Returns:
        The patient counts, shape (value_count,).
    """
    if patient_ids is not None and _may_repeat_patients(patient_ids):
        is_duplicate = pd.DataFrame({"value": value_indices, "patient": patient_ids}).duplicated().to_numpy()
        value_indices = value_indices[~is_duplicate]
    return np.bincount(value_indices, minlength=value_count)


def _may_repeat_patients(patient_ids: np.ndarray) -> bool:
    """Return false if `patient_ids` are small, distinct integers, which need no deduplication.

    This test is about 30 times faster than deduplication, which matters to callers that count once per column.
    """
    if not len(patient_ids) or patient_ids.dtype.kind != "i":
        return True
    if patient_ids.min() < 0 or patient_ids.max() > _MAX_DENSE_ID_RATIO * len(patient_ids):
        return True
    return bool(np.bincount(patient_ids).max() > 1)


def split_rows_by_patient(
    row_count: int, patient_ids: np.ndarray | None, holdout_fraction: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Split rows at random, keeping all rows of each patient in the same part.

    Args:
        row_count: The number of rows in the table.
        patient_ids: Each row's patient, shape (row_count,), or None if each row is one patient.
        holdout_fraction: The fraction of patients to hold out.
        rng: The random generator.

    Returns:
        The ascending row indices of the remaining patients, and those of the held-out patients.
    """
    patient_indices = np.arange(row_count) if patient_ids is None else np.unique(patient_ids, return_inverse=True)[1]
    patient_count = count_patients(row_count, patient_ids)
    is_holdout_patient = rng.permutation(patient_count) < round(holdout_fraction * patient_count)
    is_holdout = is_holdout_patient[patient_indices]
    return np.flatnonzero(~is_holdout), np.flatnonzero(is_holdout)


def split_rows_stratified(
    patient_indices: np.ndarray, strata: list[np.ndarray], holdout_fraction: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Split rows by systematic sampling of patients, so that both parts have nearly the same distribution of `strata`.

    Args:
        patient_indices: Each row's patient, an integer in [0, patient_count), shape (row_count,).
        strata: The stratification keys, each of shape (patient_count,). The last is the primary sort key.
        holdout_fraction: The fraction of patients to hold out.
        rng: The random generator.

    Returns:
        The ascending row indices of the remaining patients, and those of the held-out patients.
    """
    patient_count = len(strata[0])
    sorted_patients = np.lexsort([rng.random(patient_count), *strata])
    holdout_count = round(holdout_fraction * patient_count)
    positions = (np.arange(holdout_count) + rng.random()) * patient_count / holdout_count
    is_holdout = np.isin(patient_indices, sorted_patients[positions.astype(int)])
    return np.flatnonzero(~is_holdout), np.flatnonzero(is_holdout)


def cap_rows_per_patient(
    patient_ids: np.ndarray,
    k: int,
    max_row_count: int | Literal["auto"],
    rng: np.random.Generator,
    chronological_indices: np.ndarray | None = None,
) -> np.ndarray:
    """Subsample the rows of the patients who have too many.

    A patient over the limit keeps the last row, which holds the outcome, and a random sample of the other rows.

    Args:
        patient_ids: Each row's patient, shape (row_count,).
        k: The limit is at most the `k`-th largest row count of any patient.
        max_row_count: An additional limit, or `auto` for none.
        rng: The random generator.
        chronological_indices: A permutation that sorts each patient's rows by time. The default is the table's order.

    Returns:
        The ascending indices of the retained rows.
    """
    row_count = len(patient_ids)
    if chronological_indices is None:
        chronological_indices = np.arange(row_count)
    latest_first = chronological_indices[::-1]
    _, last_positions, row_counts = np.unique(patient_ids[latest_first], return_index=True, return_counts=True)
    sort_keys = rng.random(row_count)
    sort_keys[latest_first[last_positions]] = -1
    sorted_indices = np.lexsort([sort_keys, patient_ids])
    rank_within_patient = np.arange(row_count) - np.repeat(row_counts.cumsum() - row_counts, row_counts)
    limit = int(np.sort(row_counts)[-k:][0])
    if max_row_count != "auto":
        limit = min(max_row_count, limit)
    return np.sort(sorted_indices[rank_within_patient < limit])
