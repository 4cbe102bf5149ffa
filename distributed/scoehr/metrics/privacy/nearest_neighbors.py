"""A balanced sample of members and controls, and the aggregators that search the synthetic table for its rows."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from scoehr.metrics.data.blocks import RowBlock
from scoehr.metrics.data.context import EvaluationContext
from scoehr.metrics.data.encoded_table import EncodedTable
from scoehr.metrics.data.matrices import SquaredDistanceIndex
from scoehr.metrics.privacy.hypothesis_tests import AttackResult

MAX_VISITS_PER_PATIENT = 10
MAX_REFERENCE_ROW_COUNT = 6_000
NEAR_COPY_DISTANCE_RATIO = 1 / 3
"""A near copy's squared distance to a real record is at most this fraction of the nearest other real patient's."""


@dataclass(frozen=True)
class MembershipSample:
    """The rows of equally many training patients (members) and holdout patients (controls)."""

    encoded_table: EncodedTable
    """The members' rows, then the controls'. Members are numbered from 0, and controls from `patients_per_group`."""
    patients_per_group: int
    source_row_indices: tuple[np.ndarray, np.ndarray]
    """The indices of the rows in the training table and in the holdout table."""

    @classmethod
    def from_context(cls, context: EvaluationContext, rows_per_group: int, rng: np.random.Generator) -> Self:
        """Sample both groups by the same procedure. A patient who is in both tables is not eligible as a control.

        Args:
            context: The real tables.
            rows_per_group: The approximate upper limit on each group's row count.
            rng: Samples the patients and their visits.
        """
        train_ids = context.train.patient_ids
        holdout_ids = context.holdout.patient_ids
        member_visits = _shuffle_and_cap_visits(train_ids, np.arange(len(train_ids)), rng)
        control_visits = _shuffle_and_cap_visits(holdout_ids, np.flatnonzero(~np.isin(holdout_ids, train_ids)), rng)
        member_count = member_visits["patient_id"].nunique()
        control_count = control_visits["patient_id"].nunique()
        visit_count = len(member_visits) + len(control_visits)
        patient_limit = rows_per_group * (member_count + control_count) // visit_count
        patients_per_group = min(member_count, control_count, patient_limit)
        member_rows, member_ids = member_visits[member_visits["patient_id"] < patients_per_group].to_numpy().T
        control_rows, control_ids = control_visits[control_visits["patient_id"] < patients_per_group].to_numpy().T
        table = EncodedTable.concatenate_tables(
            [context.train.take_rows(member_rows), context.holdout.take_rows(control_rows)]
        )
        patient_ids = np.concatenate([member_ids, patients_per_group + control_ids])
        return cls(replace(table, patient_ids=patient_ids), patients_per_group, (member_rows, control_rows))

    def sum_by_patient(self, row_values: np.ndarray) -> np.ndarray:
        """Sum `row_values` over each patient's rows, shape (2, patients_per_group), with the members first."""
        sums = np.bincount(self.encoded_table.patient_ids, row_values, 2 * self.patients_per_group)
        return sums.reshape(2, self.patients_per_group)

    def compute_max_by_patient(self, row_values: np.ndarray) -> np.ndarray:
        """Return each patient's maximum of `row_values`, shape (2, patients_per_group), with the members first."""
        maxima = np.full(2 * self.patients_per_group, -np.inf)
        np.maximum.at(maxima, self.encoded_table.patient_ids, row_values)
        return maxima.reshape(2, self.patients_per_group)

    def compare_accuracies(self, correct_counts: np.ndarray, target_counts: np.ndarray) -> AttackResult:
        """Test whether members have a higher per-patient accuracy than controls.

        Args:
            correct_counts: The correctly inferred cells of each row, shape (row_count,).
            target_counts: The cells to infer in each row, shape (row_count,).
        """
        accuracies = self.sum_by_patient(correct_counts) / np.maximum(self.sum_by_patient(target_counts), 1)
        member_accuracies, control_accuracies = accuracies
        return AttackResult.from_patient_successes(member_accuracies, control_accuracies, self.patients_per_group)

    def compute_reference_distances(self, rng: np.random.Generator) -> np.ndarray:
        """Return each row's squared distance to the nearest other patient of either group, shape (row_count,).

        This calibrates the attacks: it is how close an unrelated record comes. The candidates are at most
        `MAX_REFERENCE_ROW_COUNT` rows, sampled with `rng`.
        """
        references = self.encoded_table.sample_rows(MAX_REFERENCE_ROW_COUNT, rng)
        distance_index = SquaredDistanceIndex.from_encoded_table(references)
        min_distances = np.empty(len(self.encoded_table), np.float32)
        for batch, distances in distance_index.iterate_distance_batches(self.encoded_table):
            is_same_patient = self.encoded_table.patient_ids[batch, None] == references.patient_ids
            distances[is_same_patient] = np.inf
            min_distances[batch] = distances.min(axis=1)
        return min_distances


def _shuffle_and_cap_visits(
    patient_ids: np.ndarray, eligible_rows: np.ndarray, rng: np.random.Generator
) -> pd.DataFrame:
    """Return at most `MAX_VISITS_PER_PATIENT` random rows per patient, with patients renumbered randomly from 0."""
    row_indices = rng.permutation(eligible_rows)
    distinct_ids, patient_indices = np.unique(patient_ids[row_indices], return_inverse=True)
    random_ids = rng.permutation(len(distinct_ids))[patient_indices]
    visits = pd.DataFrame({"row_index": row_indices, "patient_id": random_ids})
    return visits.groupby("patient_id").head(MAX_VISITS_PER_PATIENT)


@dataclass(frozen=True)
class NearestNeighborStatistics:
    """Statistics of each row of a `MembershipSample`, each of shape (row_count,). Blocks are merged with `+`."""

    min_distances: np.ndarray
    """The squared distance to the closest synthetic record (DCR)."""
    nearest_neighbor_counts: np.ndarray
    """The number of synthetic rows whose nearest real row this is. Tied real rows get equal fractions."""
    near_copy_counts: np.ndarray
    """The number of those synthetic rows that are near copies."""

    def __add__(self, other: "NearestNeighborStatistics") -> "NearestNeighborStatistics":
        return NearestNeighborStatistics(
            np.minimum(self.min_distances, other.min_distances),
            self.nearest_neighbor_counts + other.nearest_neighbor_counts,
            self.near_copy_counts + other.near_copy_counts,
        )


def compute_neighbor_statistics(
    distance_index: SquaredDistanceIndex, reference_distances: np.ndarray, block: RowBlock
) -> NearestNeighborStatistics:
    """Run a brute-force nearest-neighbor search between real and synthetic rows, in both directions.

    Args:
        distance_index: The real rows.
        reference_distances: Each real row's squared distance to the nearest other patient, shape (row_count,).
        block: The synthetic rows.
    """
    real_row_count = len(reference_distances)
    min_distances = np.full(real_row_count, np.inf, np.float32)
    neighbor_counts = np.zeros(real_row_count)
    near_copy_counts = np.zeros(real_row_count)
    for _, distances in distance_index.iterate_distance_batches(block.encoded_table):
        np.minimum(min_distances, distances.min(axis=0), out=min_distances)
        distances_to_real = distances.min(axis=1)
        is_nearest = distances == distances_to_real[:, None]
        synthetic_rows, real_rows = np.divmod(np.flatnonzero(is_nearest), real_row_count)
        tie_weights = 1 / np.bincount(synthetic_rows)[synthetic_rows]
        is_near_copy = distances_to_real[synthetic_rows] <= NEAR_COPY_DISTANCE_RATIO * reference_distances[real_rows]
        neighbor_counts += np.bincount(real_rows, tie_weights, real_row_count)
        near_copy_counts += np.bincount(real_rows, tie_weights * is_near_copy, real_row_count)
    return NearestNeighborStatistics(min_distances, neighbor_counts, near_copy_counts)


def count_exact_matches(real_hashes: np.ndarray, block: RowBlock) -> np.ndarray:
    """Count the rows of `block` with each of `real_hashes`, which must be sorted and distinct."""
    synthetic_hashes = block.encoded_table.compute_row_hashes()
    hash_indices: np.ndarray = np.searchsorted(real_hashes, synthetic_hashes).clip(max=len(real_hashes) - 1)
    is_match = real_hashes[hash_indices] == synthetic_hashes
    return np.bincount(hash_indices[is_match], minlength=len(real_hashes))


@dataclass(frozen=True)
class AttributeInferenceResult:
    """Each real row's nearest synthetic row, as arrays of shape (row_count,). Blocks are merged with `+`."""

    min_distances: np.ndarray
    """The squared distance to that row in the known columns."""
    correct_counts: np.ndarray
    """The number of target cells that it predicts correctly."""

    def __add__(self, other: "AttributeInferenceResult") -> "AttributeInferenceResult":
        is_other_closer = other.min_distances < self.min_distances
        return AttributeInferenceResult(
            np.minimum(self.min_distances, other.min_distances),
            np.where(is_other_closer, other.correct_counts, self.correct_counts),
        )


@dataclass(frozen=True)
class AttributeInferenceAttack:
    """A 1-nearest-neighbor attribute inference attack, as a block aggregator.

    The attacker knows some columns of a real row, and predicts the others from the nearest synthetic row.
    """

    known_column_indices: np.ndarray
    target_column_indices: np.ndarray
    distance_index: SquaredDistanceIndex
    target_bins: np.ndarray
    """The result of `compute_non_modal_bins`, shape (target_column_count, row_count)."""

    @classmethod
    def from_encoded_table(
        cls, table: EncodedTable, known_column_indices: np.ndarray, target_column_indices: np.ndarray
    ) -> Self:
        """Create an attack on `table` that infers `target_column_indices` from `known_column_indices`."""
        distance_index = SquaredDistanceIndex.from_encoded_table(table.select_columns(known_column_indices))
        target_bins = compute_non_modal_bins(table.select_columns(target_column_indices))
        return cls(known_column_indices, target_column_indices, distance_index, target_bins)

    def __call__(self, block: RowBlock) -> AttributeInferenceResult:
        real_row_count = self.target_bins.shape[1]
        min_distances = np.full(real_row_count, np.inf, np.float32)
        nearest_rows = np.zeros(real_row_count, int)
        known_columns = block.encoded_table.select_columns(self.known_column_indices)
        for batch, distances in self.distance_index.iterate_distance_batches(known_columns):
            batch_minima = distances.min(axis=0)
            improved_rows = np.flatnonzero(batch_minima < min_distances)
            min_distances[improved_rows] = batch_minima[improved_rows]
            nearest_rows[improved_rows] = batch.start + distances[:, improved_rows].argmin(axis=0)
        predictions = block.encoded_table.take_rows(nearest_rows).select_columns(self.target_column_indices)
        correct_counts = (predictions.compute_bin_indices() == self.target_bins).sum(axis=0)
        return AttributeInferenceResult(min_distances, correct_counts)


def compute_non_modal_bins(table: EncodedTable) -> np.ndarray:
    """Return the histogram bin of each cell of `table`, shape (column_count, row_count).

    A cell in its column's modal bin is -1, because predicting the mode needs no knowledge of the patient.
    """
    bin_indices: np.ndarray = table.compute_bin_indices().astype(np.int32)
    modal_bins: np.ndarray = np.array([np.bincount(column_bins).argmax() for column_bins in bin_indices])
    return np.where(bin_indices == modal_bins[:, None], -1, bin_indices)
