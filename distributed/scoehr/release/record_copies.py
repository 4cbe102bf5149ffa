"""Resample synthetic patients who have an exact copy of a record that is unique to one real patient."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
from scipy.ndimage import maximum_filter1d

from scoehr.common.errors import ScoehrError
from scoehr.metrics.data.context import EvaluationContext, EvaluationEncoder
from scoehr.metrics.data.encoded_table import EncodedTable
from scoehr.metrics.database.context import DatabaseContext
from scoehr.metrics.privacy.record_probability import compute_log_probabilities
from scoehr.schema.patient_groups import count_distinct_patients

WINDOW_RECORD_COUNT = 200
"""The size of the sliding window, over records sorted by probability, in which a shared record is evidence that
matches occur by chance."""
MAX_EXPECTED_MATCHES = 1e-9
"""A record with fewer expected matches qualifies even near shared records, which must then be duplicated rows."""
OVERSAMPLING_FACTORS = (1, 4, 16, 64)
"""For each attempt, the multiple of the expected shortfall that is sampled in addition."""
OVERSAMPLING_MARGIN_ROW_COUNT = 100
"""Added to twice the number of copied rows to estimate the shortfall."""


@dataclass(frozen=True)
class UniqueRecords:
    """The records that one real patient has, and that another patient is unlikely to have by chance."""

    encoder: EvaluationEncoder
    hashes: np.ndarray
    """The row hash of each record, shape (record_count,)."""

    @classmethod
    def from_context(cls, context: EvaluationContext) -> Self:
        """Select the unique records of both the training and the held-out rows of `context`.

        If only training records were excluded, the absence of a record would show that it was trained on. Where
        chance matches are common, excluding records would distort the distribution and be detectable as missing mass.
        """
        real = EncodedTable.concatenate_tables([context.train, context.holdout])
        hashes, first_row_indices, record_indices = np.unique(
            real.compute_row_hashes(), return_index=True, return_inverse=True
        )
        patient_counts = count_distinct_patients(record_indices, real.patient_ids, len(hashes))
        log_probabilities = compute_log_probabilities(real)[first_row_indices]
        order = np.argsort(log_probabilities, kind="stable")
        # As in Good-Turing estimation, the fraction of records that several patients have estimates the rate of random
        # matches. Records qualify up to the last one, in order of probability, with no shared record near it.
        is_near_shared_record = maximum_filter1d(patient_counts[order] > 1, WINDOW_RECORD_COUNT, mode="constant")
        is_improbable = log_probabilities + math.log(len(real)) < math.log(MAX_EXPECTED_MATCHES)
        qualifying_count = np.flatnonzero(~is_near_shared_record).max(initial=-1) + 1
        is_improbable[order[:qualifying_count]] = True
        return cls(context.encoder, hashes[is_improbable & (patient_counts == 1)])

    def find_copies(self, synthetic: pa.Table) -> tuple[np.ndarray, np.ndarray]:
        """Find the patients of `synthetic` who have a copy of a unique record.

        Returns:
            Each row's patient ID, and whether any row of that patient is a copy. Both have shape (row_count,).
        """
        encoded = self.encoder(synthetic, 0)
        is_copy = np.isin(encoded.compute_row_hashes(), self.hashes)
        return encoded.patient_ids, np.isin(encoded.patient_ids, encoded.patient_ids[is_copy])


def find_copied_persons(context: DatabaseContext) -> np.ndarray:
    """Return the synthetic people of `context` with a root row, or a summary across tables, equal to a unique one."""
    root = str(context.schema.root)
    comparisons = filter(None, [context.summarize_table(root), context.table_comparisons.get(root)])
    person_ids = []
    for comparison in comparisons:
        synthetic = comparison.synthetic.encoded_table
        is_copy = np.isin(synthetic.compute_row_hashes(), UniqueRecords.from_context(comparison.context).hashes)
        person_ids.append(synthetic.patient_ids[is_copy])
    return np.unique(np.concatenate(person_ids))


def sample_without_copies(
    records: UniqueRecords, sample_table: Callable[[int], pa.Table], row_count: int, copied_row_count: int
) -> pa.Table:
    """Return at most `row_count` rows of whole patients, none of whom has a copy of one of `records`.

    The rows come from one larger sample and not from several, so that their generated identifiers are unique.

    Args:
        records: The records to exclude.
        sample_table: Returns a sample with the given number of rows.
        row_count: The number of rows required.
        copied_row_count: The number of rows that had to be excluded from a sample of `row_count` rows.

    Raises:
        ScoehrError: If even the largest sample has fewer than `row_count` rows without copies.
    """
    for factor in OVERSAMPLING_FACTORS:
        sample = sample_table(row_count + (2 * copied_row_count + OVERSAMPLING_MARGIN_ROW_COUNT) * factor)
        patient_ids, is_copy = records.find_copies(sample)
        row_indices = np.flatnonzero(~is_copy)
        if len(row_indices) >= row_count:
            return sample.take(row_indices[_select_whole_patients(patient_ids[row_indices], row_count)])
    raise ScoehrError(
        "Nearly every synthetic patient equals a unique real record, so nothing was released:"
        f" {len(row_indices):,} of {len(sample):,} sampled rows are usable, and {row_count:,} are required."
    )


def _select_whole_patients(patient_ids: np.ndarray, row_count: int) -> np.ndarray:
    """Return a row mask of the first patients that fit into `row_count` rows."""
    unique_ids, first_row_indices, rows_per_patient = np.unique(patient_ids, return_index=True, return_counts=True)
    selected_indices = []
    for index in np.argsort(first_row_indices).tolist():
        if rows_per_patient[index] <= row_count:
            selected_indices.append(index)
            row_count -= int(rows_per_patient[index])
    return np.isin(patient_ids, unique_ids[selected_indices])
