"""The paper's membership inference attack (section 4.5), by a threshold on cosine similarity.

A known record is predicted to be a training record if any synthetic row is at least as similar as the threshold.
"""

from typing import Any

import numpy as np
from sklearn.preprocessing import normalize

from scoehr.metrics.data.context import create_named_rng
from scoehr.metrics.data.encoded_table import EncodedTable, UndefinedMetricError
from scoehr.metrics.data.matrices import InnerProductIndex, build_feature_matrix
from scoehr.metrics.utility.tasks import EvaluationSamples

SIMILARITY_THRESHOLDS = (0.6, 0.7, 0.8, 0.9)
TRIAL_COUNT = 5
CURVE_POINT_COUNT = 10
MAX_KNOWN_RECORDS_PER_GROUP = 2_000
"""The maximum number of members, and of controls, that the attacker knows."""
FIXED_KNOWN_RECORDS_PER_GROUP = 500
"""The number of members, and of controls, that the attacker knows while the synthetic row count varies."""
_SIMILARITY_TOLERANCE = 1e-6
"""Allows for float32 rounding in a similarity that equals a threshold."""


def compute_max_similarities(known_records: EncodedTable, synthetic: EncodedTable, partition_count: int) -> np.ndarray:
    """Return the maximum cosine similarity of each known record within each partition of the synthetic rows.

    Args:
        known_records: The real rows that the attacker knows.
        synthetic: The synthetic rows.
        partition_count: The number of equal parts that `synthetic` is split into.

    Returns:
        An array of shape (partition_count, known_record_count).
    """
    product_index = InnerProductIndex.from_matrix(normalize(build_feature_matrix(known_records)))
    synthetic_matrix = normalize(build_feature_matrix(synthetic))
    max_similarities = np.empty((partition_count, len(known_records)), np.float32)
    for partition_index, row_indices in enumerate(np.array_split(np.arange(len(synthetic)), partition_count)):
        batches = product_index.iterate_product_batches(synthetic_matrix[row_indices])
        batch_maxima: list[np.ndarray] = [similarities.max(axis=0) for _, similarities in batches]
        max_similarities[partition_index] = np.stack(batch_maxima).max(axis=0)
    return max_similarities


def compute_precision_recall(
    member_similarities: np.ndarray, control_similarities: np.ndarray, min_positive_count: int
) -> np.ndarray:
    """Return the precision and the recall at each of `SIMILARITY_THRESHOLDS`, shape (2, threshold_count).

    Args:
        member_similarities: The maximum similarity of each member, shape (member_count,).
        control_similarities: The maximum similarity of each control, shape (control_count,).
        min_positive_count: Precision is NaN if fewer records are predicted to be members.
    """
    thresholds = np.array(SIMILARITY_THRESHOLDS) - _SIMILARITY_TOLERANCE
    true_positives = (member_similarities[:, None] >= thresholds).sum(axis=0)
    false_positives = (control_similarities[:, None] >= thresholds).sum(axis=0)
    predicted_positives = true_positives + false_positives
    precision = true_positives / np.where(predicted_positives >= min_positive_count, predicted_positives, np.nan)
    recall = true_positives / len(member_similarities)
    return np.array([precision, recall])


def _sample_known_records(
    train: EncodedTable, holdout: EncodedTable, rng: np.random.Generator
) -> tuple[EncodedTable, EncodedTable]:
    """Sample equally many members and controls, with one row per patient. No training patient is a control."""
    member_rows = np.unique(train.patient_ids, return_index=True)[1]
    holdout_patient_ids, holdout_rows = np.unique(holdout.patient_ids, return_index=True)
    control_rows = holdout_rows[~np.isin(holdout_patient_ids, train.patient_ids)]
    group_size = min(MAX_KNOWN_RECORDS_PER_GROUP, len(member_rows), len(control_rows))
    members = train.take_rows(rng.permutation(member_rows)[:group_size])
    controls = holdout.take_rows(rng.permutation(control_rows)[:group_size])
    return members, controls


def run_cosine_membership_attack(samples: EvaluationSamples) -> dict[str, Any]:
    """Return the attack's precision and recall on `samples`, as the curves of the paper's figure 2.

    `by_known` varies the number of known patients, and `by_synthetic` the number of synthetic rows.
    """
    synthetic = samples.tables_by_group["synthetic"]
    rng = create_named_rng(samples.seed, "cosine")
    members, controls = _sample_known_records(samples.tables_by_group["real"], samples.holdout, rng)
    group_size = len(members)
    min_size = 2 * CURVE_POINT_COUNT
    if min(group_size, len(synthetic)) < min_size:
        raise UndefinedMetricError(
            f"it needs {min_size} training patients, {min_size} holdout patients and {min_size} synthetic rows"
        )
    known_records = EncodedTable.concatenate_tables([members, controls])
    max_similarities = compute_max_similarities(known_records, synthetic, CURVE_POINT_COUNT)
    max_similarities = max_similarities.reshape(CURVE_POINT_COUNT, 2, group_size)

    def run_trial(known_count: int, partition_count: int) -> np.ndarray:
        partition_indices = rng.permutation(CURVE_POINT_COUNT)[:partition_count]
        record_indices = rng.permutation(group_size)[:known_count]
        member_similarities, control_similarities = max_similarities[partition_indices].max(axis=0)[:, record_indices]
        return compute_precision_recall(member_similarities, control_similarities, samples.min_patient_count)

    def compute_curves(x_values: np.ndarray, trial_arguments: list[tuple[Any, Any]]) -> dict[str, Any]:
        # The shape is (trial_count, point_count, 2, threshold_count).
        trials = np.array([[run_trial(*arguments) for arguments in trial_arguments] for _ in range(TRIAL_COUNT)])
        means = trials.mean(axis=0)
        standard_deviations = trials.std(axis=0, ddof=1)
        curves: dict[str, Any] = {"x": x_values}
        for metric_index, name in enumerate(("precision", "recall")):
            curves[name] = {"value": means[:, metric_index].T, "deviation": standard_deviations[:, metric_index].T}
        return curves

    steps = np.arange(1, CURVE_POINT_COUNT + 1)
    known_counts = steps * group_size // CURVE_POINT_COUNT
    synthetic_row_counts = steps * len(synthetic) // CURVE_POINT_COUNT
    fixed_known_count = min(FIXED_KNOWN_RECORDS_PER_GROUP, group_size)
    return {
        "thresholds": SIMILARITY_THRESHOLDS,
        "known_patients": 2 * fixed_known_count,
        "synthetic_rows": len(synthetic),
        "by_known": compute_curves(2 * known_counts, [(count, CURVE_POINT_COUNT) for count in known_counts]),
        "by_synthetic": compute_curves(synthetic_row_counts, [(fixed_known_count, step) for step in steps]),
    }
