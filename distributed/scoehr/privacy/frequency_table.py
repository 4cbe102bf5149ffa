"""Row and patient counts per distinct value: the summary on which disclosure control and the codec are fitted."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from scoehr.common.parsed_column import UNKNOWN_LABEL, Label, ParsedColumn, ParsedColumns
from scoehr.schema.patient_groups import count_distinct_patients

_PREFIX_ROWS_PER_PATIENT = 200
"""Multiplied by `max_patients_per_value`, the number of leading rows that are searched for patient IDs first."""


@dataclass(frozen=True)
class FrequencyTable:
    """The row count and a sample of the patient IDs of each distinct value of a column.

    Values are indexed as in `ParsedColumn`: `numbers` followed by `labels`. Distinct patient counts are not additive
    across values, so each value stores up to `max_patients_per_value` patient IDs. That is enough to test whether any
    set of values has that many patients.
    """

    numbers: np.ndarray
    labels: tuple[Label, ...]
    row_counts: np.ndarray
    patient_id_samples: pd.DataFrame | None
    """Distinct pairs (`value`, `patient`), sorted by value index. None if every row is a different patient."""
    max_patients_per_value: int

    @classmethod
    def from_column(cls, column: ParsedColumn, patient_ids: np.ndarray | None, max_patients_per_value: int) -> Self:
        """Count the values of a column, other than `UNKNOWN_LABEL` and values that occur in no row.

        Args:
            column: The values to count.
            patient_ids: The patient of each row, shape (row_count,), or None if every row is a different patient.
            max_patients_per_value: The number of patient IDs to store per value, usually k.
        """
        number_count = len(column.distinct_numbers)
        row_counts = np.bincount(column.value_indices, minlength=number_count + len(column.distinct_labels))
        if UNKNOWN_LABEL in column.distinct_labels:
            row_counts[number_count + column.distinct_labels.index(UNKNOWN_LABEL)] = 0
        is_observed = row_counts > 0
        samples = None
        if patient_ids is not None:
            samples = _sample_patient_ids(column.value_indices, patient_ids, is_observed, max_patients_per_value)
        numbers = column.distinct_numbers[is_observed[:number_count]]
        labels = tuple(column.distinct_labels[index] for index in np.flatnonzero(is_observed[number_count:]).tolist())
        return cls(numbers, labels, row_counts[is_observed], samples, max_patients_per_value)

    def count_patients_per_value(self) -> np.ndarray:
        """Return the number of distinct patients of each value, capped at `max_patients_per_value`."""
        if self.patient_id_samples is None:
            return np.minimum(self.row_counts, self.max_patients_per_value)
        return np.bincount(self.patient_id_samples["value"], minlength=len(self.row_counts))

    def partition_values(
        self, value_indices: np.ndarray, min_patient_count: int, min_row_count: float = 0
    ) -> list[np.ndarray]:
        """Split values greedily into consecutive groups that each reach a minimum size.

        Args:
            value_indices: The values to split, in order.
            min_patient_count: The minimum number of distinct patients per group.
            min_row_count: The minimum number of rows per group.

        Returns:
            The value indices of each group. The remainder is part of the last group. The list is empty if all the
            values together do not reach the minimum size.
        """
        samples = self.patient_id_samples
        if samples is not None:
            patient_ids = samples["patient"].to_numpy()
            sample_offsets = np.searchsorted(samples["value"].to_numpy(), np.arange(len(self.row_counts) + 1))
        group_ends: list[int] = []
        group_patient_ids: set[int] = set()
        group_row_count = 0
        row_counts = self.row_counts[value_indices].tolist()
        for end, (value_index, row_count) in enumerate(zip(value_indices.tolist(), row_counts, strict=True), 1):
            group_row_count += row_count
            if samples is not None and len(group_patient_ids) < min_patient_count:
                value_patient_ids = patient_ids[sample_offsets[value_index] : sample_offsets[value_index + 1]]
                group_patient_ids.update(value_patient_ids.tolist())
            group_patient_count = group_row_count if samples is None else len(group_patient_ids)
            if group_row_count >= min_row_count and group_patient_count >= min_patient_count:
                group_ends.append(end)
                group_patient_ids = set()
                group_row_count = 0
        return np.split(value_indices, group_ends[:-1]) if group_ends else []

    def has_minimum_patients(self, value_indices: np.ndarray, min_patient_count: int) -> bool:
        """Return whether at least `min_patient_count` distinct patients have one of the values at `value_indices`."""
        return bool(self.partition_values(value_indices, min_patient_count))


def _sample_patient_ids(
    value_indices: np.ndarray, patient_ids: np.ndarray, is_observed: np.ndarray, max_patients_per_value: int
) -> pd.DataFrame:
    """Return the first distinct patients of each observed value. Values are renumbered to skip the unobserved ones."""
    # Most values have enough patients in the leading rows, so only the other values need the rest of the table.
    prefix = slice(_PREFIX_ROWS_PER_PATIENT * max_patients_per_value)
    prefix_patient_counts = count_distinct_patients(value_indices[prefix], patient_ids[prefix], len(is_observed))
    row_mask = (prefix_patient_counts < max_patients_per_value)[value_indices]
    row_mask[prefix] = True
    row_mask &= is_observed[value_indices]
    pairs = pd.DataFrame({"value": value_indices[row_mask].astype(np.int64), "patient": patient_ids[row_mask]})
    pairs = pairs.drop_duplicates().groupby("value").head(max_patients_per_value)
    new_value_indices = np.cumsum(is_observed) - 1
    return pairs.assign(value=new_value_indices[pairs["value"]]).sort_values("value", kind="stable")


def build_frequency_tables(columns: ParsedColumns, patient_ids: np.ndarray | None, k: int) -> dict[str, FrequencyTable]:
    """Return the frequency table of each of `columns`, with up to `k` of the `patient_ids` per value."""
    return {name: FrequencyTable.from_column(column, patient_ids, k) for name, column in columns.items()}
