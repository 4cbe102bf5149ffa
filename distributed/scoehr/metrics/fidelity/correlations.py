"""Find the column pairs with the largest error in Pearson correlation, with small-cell suppression."""

from itertools import chain
from typing import Any

import numpy as np

from scoehr.metrics.data.blocks import RowBlock
from scoehr.metrics.data.context import EvaluationContext
from scoehr.metrics.data.encoded_table import EncodedTable
from scoehr.metrics.data.matrices import MatrixFeature, build_feature_matrix, list_matrix_features
from scoehr.metrics.fidelity.distances import MomentSums
from scoehr.schema.patient_groups import count_patients

MAX_REPORTED_PAIR_COUNT = 12
MAX_HEATMAP_FEATURE_COUNT = 20
MIN_PATIENTS_PER_FEATURE = 30
"""The correlations of rarer features are mostly noise."""
_MAX_RANKED_PAIR_COUNT = 2_000


def compute_block_moments(block: RowBlock) -> MomentSums:
    """Return the moments of the feature matrix of `block`."""
    return MomentSums.from_matrix(build_feature_matrix(block.encoded_table))


def _count_minority_patients(train: EncodedTable, feature: MatrixFeature) -> int:
    """Count the patients in an indicator's minority class, or those whose number differs from the median."""
    scaler = train.columns[feature.column_index].scaler
    codes = train.codes[feature.column_index]
    if feature.code is None and scaler:
        is_minority = (train.scaled_values[feature.column_index] != scaler.scaled_median) & (codes == 0)
    else:
        has_code = codes == feature.code
        is_minority = has_code if 2 * has_code.sum() < len(has_code) else ~has_code
    patient_ids = train.patient_ids[is_minority]
    return count_patients(len(patient_ids), patient_ids)


def _compute_suppression_mask(
    moments: MomentSums, feature_indices: np.ndarray, is_indicator: np.ndarray, min_cell_count: int
) -> np.ndarray:
    """Mark the indicator pairs whose 2×2 contingency table has a nonzero cell below `min_cell_count` rows.

    The correlation of two indicators and their two marginals determine all four cells.
    """
    joint_counts = moments.gram_matrix[feature_indices][:, feature_indices].toarray()
    marginal_counts = moments.column_sums[feature_indices]
    contingency_cells = (
        joint_counts,
        marginal_counts - joint_counts,
        marginal_counts[:, None] - joint_counts,
        moments.row_count - marginal_counts - marginal_counts[:, None] + joint_counts,
    )
    has_small_cell = np.any([(counts > 0) & (counts < min_cell_count) for counts in contingency_cells], axis=0)
    return has_small_cell & np.outer(is_indicator, is_indicator)


def compute_correlation_matrices(
    context: EvaluationContext, synthetic_moments: MomentSums
) -> tuple[list[MatrixFeature], dict[str, np.ndarray]]:
    """Return the features that enough patients have, and their correlations in `synthetic_moments` and `context`.

    The matrices are under `synthetic`, `train` and `holdout`. A suppressed real correlation is NaN.
    """
    all_features = list_matrix_features(context.train.columns)
    minority_counts = np.array([_count_minority_patients(context.train, feature) for feature in all_features])
    feature_indices = np.flatnonzero(minority_counts >= max(context.min_patient_count, MIN_PATIENTS_PER_FEATURE))
    features = [all_features[feature_index] for feature_index in feature_indices]
    is_indicator = np.array([feature.code is not None for feature in features], bool)
    submatrix = np.ix_(feature_indices, feature_indices)
    correlations = {"synthetic": synthetic_moments.compute_correlations()[submatrix]}
    for table_name, table in (("train", context.train), ("holdout", context.holdout)):
        moments = MomentSums.from_matrix(build_feature_matrix(table))
        is_suppressed = _compute_suppression_mask(moments, feature_indices, is_indicator, context.min_patient_count)
        correlations[table_name] = np.where(is_suppressed, np.nan, moments.compute_correlations()[submatrix])
    return features, correlations


def summarize_correlation_errors(context: EvaluationContext, synthetic_moments: MomentSums) -> dict[str, Any]:
    """Compare the Pearson correlations of `synthetic_moments` with those of the real tables in `context`.

    Returns:
        Under `pairs`, the feature pairs with the largest errors. Under `correlations`, the training and synthetic
        correlation matrices of the features in the worst pairs, with one feature per column.
    """
    features, correlations = compute_correlation_matrices(context, synthetic_moments)
    feature_names = [feature.format_name(context.train.columns) for feature in features]
    column_indices = np.array([feature.column_index for feature in features], int)
    absolute_errors = np.abs(correlations["synthetic"] - correlations["train"])
    errors = np.where(column_indices[:, None] < column_indices, absolute_errors, np.nan)
    ranked_pairs = _rank_pairs_by_error(errors, column_indices)
    reported_pairs = [
        {"names": [feature_names[first], feature_names[second]]}
        | {table_name: matrix[first, second].round(3) for table_name, matrix in correlations.items()}
        for first, second in ranked_pairs[:MAX_REPORTED_PAIR_COUNT]
    ]

    worst_feature_by_column: dict[int, int] = {}
    for feature_index in chain.from_iterable(ranked_pairs):
        worst_feature_by_column.setdefault(column_indices[feature_index], feature_index)
    heatmap_indices = sorted(list(worst_feature_by_column.values())[:MAX_HEATMAP_FEATURE_COUNT])
    heatmap: dict[str, Any] = {"names": [feature_names[index] for index in heatmap_indices]}
    for table_name in ("train", "synthetic"):
        heatmap[table_name] = correlations[table_name][np.ix_(heatmap_indices, heatmap_indices)].round(2)
    return {"pairs": reported_pairs, "correlations": heatmap}


def _rank_pairs_by_error(errors: np.ndarray, column_indices: np.ndarray) -> list[tuple[int, int]]:
    """Return pairs of feature indices in descending order of error, with one pair for each pair of columns."""
    worst_pair_by_columns: dict[tuple[int, int], tuple[int, int]] = {}
    for flat_index in np.argsort(-errors, axis=None, kind="stable")[:_MAX_RANKED_PAIR_COUNT]:
        first, second = divmod(int(flat_index), len(errors))
        if not np.isnan(errors[first, second]):
            worst_pair_by_columns.setdefault((column_indices[first], column_indices[second]), (first, second))
    return list(worst_pair_by_columns.values())
