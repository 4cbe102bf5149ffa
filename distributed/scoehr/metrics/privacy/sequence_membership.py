"""Distance-based membership inference on visit sequences, which can identify a patient when no single visit does."""

import numpy as np

from scoehr.metrics.data.encoded_table import EncodedTable, UndefinedMetricError
from scoehr.metrics.data.matrices import DISTANCE_RATIO_OFFSET, SquaredDistanceIndex
from scoehr.metrics.privacy.nearest_neighbors import MembershipSample
from scoehr.metrics.sequences import VisitSequenceSample

PATIENT_BATCH_SIZE = 128


def compute_sequence_membership_scores(
    real_sample: MembershipSample, synthetic_sample: VisitSequenceSample
) -> tuple[np.ndarray, np.ndarray]:
    """Return the scores of the members and of the controls in `real_sample` who have several visits.

    A score is the distance to the nearest other real patient, divided by the distance to the nearest patient in
    `synthetic_sample`.
    """
    patient_ids = real_sample.encoded_table.patient_ids
    multi_visit_rows = np.flatnonzero(np.bincount(patient_ids)[patient_ids] > 1)
    rows_by_patient = multi_visit_rows[patient_ids[multi_visit_rows].argsort(kind="stable")]
    real_visits = real_sample.encoded_table.take_rows(rows_by_patient)
    is_member = np.unique(real_visits.patient_ids) < real_sample.patients_per_group
    if min(is_member.sum(), (~is_member).sum()) < 2:
        raise UndefinedMetricError("too few real patients have a second visit")
    ordering = synthetic_sample.visit_ordering
    synthetic_row_indices = ordering.row_indices[ordering.visit_counts[ordering.patient_indices] > 1]
    if not len(synthetic_row_indices):
        raise UndefinedMetricError("no synthetic patient has a second visit")
    synthetic_visits = synthetic_sample.encode_rows(synthetic_row_indices)
    real_distances = _compute_nearest_patient_distances(real_visits, real_visits)
    synthetic_distances = _compute_nearest_patient_distances(real_visits, synthetic_visits)
    scores = (real_distances + DISTANCE_RATIO_OFFSET) / (synthetic_distances + DISTANCE_RATIO_OFFSET)
    return scores[is_member], scores[~is_member]


def _compute_nearest_patient_distances(queries: EncodedTable, references: EncodedTable) -> np.ndarray:
    """Return each query patient's one-sided Chamfer distance to the nearest reference patient other than itself.

    That is the mean, over the query patient's visits, of the squared distance to the reference patient's nearest
    visit. Each patient's rows must be contiguous in both tables.
    """
    distance_index = SquaredDistanceIndex.from_encoded_table(references)
    query_starts = _find_patient_start_indices(queries)
    query_ends = np.append(query_starts[1:], len(queries))
    reference_starts = _find_patient_start_indices(references)
    patient_count = len(query_starts)
    min_distance_sums = []
    for first_patient in range(0, patient_count, PATIENT_BATCH_SIZE):
        patient_indices = np.arange(first_patient, min(first_patient + PATIENT_BATCH_SIZE, patient_count))
        first_row = query_starts[first_patient]
        visits = queries.take_rows(np.arange(first_row, query_ends[patient_indices[-1]]))
        visit_to_patient_distances = [
            np.minimum.reduceat(distances, reference_starts, axis=1)
            for _, distances in distance_index.iterate_distance_batches(visits)
        ]
        batch_starts = query_starts[patient_indices] - first_row
        distance_sums = np.add.reduceat(np.concatenate(visit_to_patient_distances), batch_starts)
        if references is queries:
            distance_sums[patient_indices - first_patient, patient_indices] = np.inf
        min_distance_sums.append(distance_sums.min(axis=1))
    return np.concatenate(min_distance_sums) / (query_ends - query_starts)


def _find_patient_start_indices(table: EncodedTable) -> np.ndarray:
    return np.flatnonzero(np.append(True, table.patient_ids[1:] != table.patient_ids[:-1]))
