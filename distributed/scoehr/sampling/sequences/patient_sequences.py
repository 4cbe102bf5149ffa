"""A batch of generated patients, each with a sequence of visits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from scoehr.common.parsed_column import ParsedColumns
from scoehr.sampling.parsed_rows import concatenate_parsed_rows, select_parsed_rows
from scoehr.sampling.rejection import RejectionStatistics


@dataclass(frozen=True)
class PatientSequences:
    """Visits ordered by patient, and then by time."""

    visits: ParsedColumns
    visit_counts: np.ndarray
    """The number of visits of each patient, shape (patients,)."""
    resampled_visit_counts: np.ndarray
    """The number of each patient's visits whose first sample was rejected, shape (patients,)."""
    has_invalid_first_visit: np.ndarray
    """Whether no valid first visit was sampled, shape (patients,)."""
    is_incomplete: np.ndarray
    """Whether the history ends early, because no valid next visit was sampled, shape (patients,)."""

    @classmethod
    def from_visits(
        cls,
        visits: ParsedColumns,
        visit_counts: np.ndarray,
        resampled_indices: Sequence[int] = (),
        incomplete_indices: Sequence[int] = (),
    ) -> Self:
        """Build a batch in which no first visit was rejected.

        Args:
            visits: The visits, ordered by patient.
            visit_counts: The number of visits of each patient, shape (patients,).
            resampled_indices: The patient index of each later visit whose first sample was rejected.
            incomplete_indices: The patients for whom no valid next visit was sampled.
        """
        patient_count = len(visit_counts)
        is_incomplete = np.isin(np.arange(patient_count), incomplete_indices)
        resampled_counts = np.bincount(np.array(resampled_indices, int), minlength=patient_count)
        resampled_counts[is_incomplete] -= 1  # the visit whose attempts were exhausted is not in `visits`
        return cls(visits, visit_counts, resampled_counts, np.zeros(patient_count, bool), is_incomplete)

    @classmethod
    def concatenate_sequences(cls, batches: Sequence["PatientSequences"]) -> Self:
        """Concatenate the patients of `batches`."""
        return cls(
            concatenate_parsed_rows([batch.visits for batch in batches]),
            np.concatenate([batch.visit_counts for batch in batches]),
            np.concatenate([batch.resampled_visit_counts for batch in batches]),
            np.concatenate([batch.has_invalid_first_visit for batch in batches]),
            np.concatenate([batch.is_incomplete for batch in batches]),
        )

    @property
    def rejection_statistics(self) -> RejectionStatistics:
        """The statistics of these patients only, without those of any discarded patient."""
        return RejectionStatistics(
            resampled_row_count=int(self.resampled_visit_counts.sum()),
            invalid_row_count=int(self.has_invalid_first_visit.sum()),
            truncated_patient_count=int(self.is_incomplete.sum()),
        )

    def add_first_visit_statistics(self, statistics: RejectionStatistics) -> Self:
        """Attribute the first visits' `statistics` to the last patients, which is the order of `collect_valid_rows`."""
        reversed_indices = np.arange(len(self.visit_counts))[::-1]
        return replace(
            self,
            resampled_visit_counts=self.resampled_visit_counts + (reversed_indices < statistics.resampled_row_count),
            has_invalid_first_visit=reversed_indices < statistics.invalid_row_count,
        )

    def filter_patients(self, patient_mask: np.ndarray) -> "PatientSequences":
        """Return the patients for which `patient_mask`, shape (patients,), is true."""
        return self.select_patients(np.flatnonzero(patient_mask))

    def select_patients(self, patient_indices: np.ndarray) -> "PatientSequences":
        """Return the patients at `patient_indices`, in that order."""
        visit_counts = self.visit_counts[patient_indices]
        row_offsets = self.visit_counts.cumsum()[patient_indices] - visit_counts.cumsum()
        row_indices = np.arange(visit_counts.sum()) + np.repeat(row_offsets, visit_counts)
        return PatientSequences(
            select_parsed_rows(self.visits, row_indices),
            visit_counts,
            self.resampled_visit_counts[patient_indices],
            self.has_invalid_first_visit[patient_indices],
            self.is_incomplete[patient_indices],
        )


def select_within_row_limit(visit_counts: np.ndarray, max_row_count: int) -> np.ndarray:
    """Return a mask of patients, shape (patients,), whose `visit_counts` total at most `max_row_count`.

    It selects the longest prefix that fits, and then later patients by first fit. If rows remain, it swaps one
    selected patient for a longer one that fills them exactly, where there is one.
    """
    is_selected = visit_counts.cumsum() <= max_row_count
    remaining_count = max_row_count - visit_counts[is_selected].sum()
    while (fits := ~is_selected & (visit_counts <= remaining_count)).any():
        patient_index = fits.argmax()
        is_selected[patient_index] = True
        remaining_count -= visit_counts[patient_index]
    if remaining_count:
        is_swappable = is_selected & np.isin(visit_counts + remaining_count, visit_counts[~is_selected])
        if is_swappable.any():
            removed_index = np.flatnonzero(is_swappable)[-1]
            added_index = np.argmax(~is_selected & (visit_counts == visit_counts[removed_index] + remaining_count))
            is_selected[removed_index] = False
            is_selected[added_index] = True
    return is_selected
