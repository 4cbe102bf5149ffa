"""Metrics that compare two subsamples of equal size. Equation numbers refer to the ScoEHR paper.

To add a metric, write its function and list it in `SUBSAMPLE_METRICS` in `metrics/utility/tasks.py`.
"""

import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse
from scipy.stats import wasserstein_distance
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning

from scoehr.metrics.data.encoded_table import EncodedTable, UndefinedMetricError
from scoehr.metrics.data.matrices import build_feature_matrix, list_matrix_features

CLUSTER_COUNT = 20
RARE_FREQUENCY_THRESHOLD = 0.01

_DENSE_THRESHOLD = 0.2
"""The fraction of nonzero entries above which dense arithmetic is used."""
_MIN_RELATIVE_VARIANCE = 1e-11
"""A variance below this multiple of the mean square is rounding error, and the feature is constant."""
_SHIFTED_FEATURE_THRESHOLD = 0.8
"""Features with a larger mean are shifted by -1 before clustering."""


@dataclass(frozen=True)
class MomentSums:
    """Sufficient statistics for means and correlations. Those of two blocks are merged with `+`."""

    row_count: int
    column_sums: np.ndarray
    """Shape (feature_count,)."""
    gram_matrix: sparse.csr_array
    """XᵀX, shape (feature_count, feature_count)."""

    @classmethod
    def from_matrix(cls, matrix: sparse.csr_array) -> Self:
        """Compute the sums of `matrix`, shape (row_count, feature_count)."""
        matrix = matrix.astype(np.float64)
        row_count, feature_count = matrix.shape
        is_dense_feature = np.bincount(matrix.indices, minlength=feature_count) > _DENSE_THRESHOLD * row_count
        if is_dense_feature.mean() > 0.5:
            dense_matrix = matrix.toarray()
            return cls(row_count, dense_matrix.sum(axis=0), sparse.csr_array(dense_matrix.T @ dense_matrix))
        return cls(row_count, matrix.sum(axis=0), (matrix.T @ matrix).tocsr())

    def __add__(self, other: "MomentSums") -> "MomentSums":
        return MomentSums(
            self.row_count + other.row_count, self.column_sums + other.column_sums, self.gram_matrix + other.gram_matrix
        )

    @property
    def means(self) -> np.ndarray:
        return self.column_sums / self.row_count

    def compute_correlations(self) -> np.ndarray:
        """Return the Pearson correlation matrix. A constant feature has correlation 0 with every other."""
        mean_squares = self.gram_matrix.diagonal() / self.row_count
        variances = mean_squares - self.means**2
        inverse_stds = np.where(variances > _MIN_RELATIVE_VARIANCE * mean_squares, variances, np.inf) ** -0.5
        standardized_means = self.means * inverse_stds
        correlations = self.gram_matrix.toarray()
        correlations *= inverse_stds / self.row_count
        correlations *= inverse_stds[:, None]
        correlations -= np.outer(standardized_means, standardized_means)
        np.fill_diagonal(correlations, 1)
        return correlations


@dataclass(frozen=True)
class Subsample:
    """Encoded rows, with cached matrices that several metrics use."""

    encoded_table: EncodedTable
    seed: int = 0
    """The seed of the models that are fitted when this is the real subsample."""

    @cached_property
    def feature_matrix(self) -> sparse.csr_array:
        return build_feature_matrix(self.encoded_table)

    @cached_property
    def correlation_matrix(self) -> np.ndarray:
        return MomentSums.from_matrix(self.feature_matrix).compute_correlations()


def compute_dimensionwise_distance(real: Subsample, other: Subsample) -> float:
    """Return the dimension-wise distance between `real` and `other` (equation 14).

    It is the mean over features of the absolute difference in means for a binary feature, and of the 1-Wasserstein
    distance for a numeric one.
    """
    real_means = real.feature_matrix.astype(float).mean(axis=0)
    other_means = other.feature_matrix.astype(float).mean(axis=0)
    feature_distances = np.abs(real_means - other_means)
    features = list_matrix_features(real.encoded_table.columns)
    numeric_indices = [feature_index for feature_index, feature in enumerate(features) if feature.code is None]
    # Between samples of equal size, the 1-Wasserstein distance is the mean difference of the order statistics.
    sorted_real_values = np.sort(real.feature_matrix[:, numeric_indices].T.toarray())
    sorted_other_values = np.sort(other.feature_matrix[:, numeric_indices].T.toarray())
    feature_distances[numeric_indices] = np.abs(sorted_real_values - sorted_other_values).mean(axis=1)
    return float(feature_distances.mean())


def compute_correlation_difference(real: Subsample, other: Subsample) -> float:
    """Return the pairwise correlation difference (PCD, equation 15): ‖Corr(`real`) − Corr(`other`)‖_F."""
    return float(np.linalg.norm(real.correlation_matrix - other.correlation_matrix))


def compute_log_cluster_score(real: Subsample, other: Subsample) -> float:
    """Return the log-cluster metric (equation 16), from k-means on the pooled rows of `real` and `other`.

    It is the log of the mean over clusters of (the fraction of real rows in the cluster − that fraction overall)².
    """
    pooled = sparse.vstack([real.feature_matrix, other.feature_matrix], "csr")
    if pooled.shape[0] < 2 * CLUSTER_COUNT:
        raise UndefinedMetricError(f"{CLUSTER_COUNT} clusters need at least {CLUSTER_COUNT} rows in each table")
    # k-means is invariant to translation, and the shift makes features that are mostly 1 sparse.
    is_shifted = pooled.mean(axis=0) > _SHIFTED_FEATURE_THRESHOLD
    pooled = sparse.hstack([pooled[:, ~is_shifted], sparse.csr_array(pooled[:, is_shifted].toarray() - 1)], "csr")
    is_dense = pooled.nnz > _DENSE_THRESHOLD * np.prod(pooled.shape)
    # scikit-learn warns if there are fewer distinct rows than clusters.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model = KMeans(CLUSTER_COUNT, n_init=1, max_iter=10, random_state=real.seed)
        cluster_labels = model.fit_predict(pooled.toarray() if is_dense else pooled)
    real_row_count = len(real.encoded_table)
    cluster_sizes = np.bincount(cluster_labels)
    real_counts = np.bincount(cluster_labels[:real_row_count], minlength=len(cluster_sizes))
    is_nonempty = cluster_sizes > 0
    real_fractions = real_counts[is_nonempty] / cluster_sizes[is_nonempty]
    mean_squared_deviation = np.mean((real_fractions - real_row_count / len(cluster_labels)) ** 2)
    if not mean_squared_deviation:
        raise UndefinedMetricError("every cluster is exactly half real, and the logarithm of 0 is undefined")
    return float(np.log(mean_squared_deviation))


def compute_rare_code_coverage(real: Subsample, other: Subsample) -> float:
    """Return the category coverage of rare codes: the fraction of those in `real` that also occur in `other`.

    A code is rare if its real frequency is below `RARE_FREQUENCY_THRESHOLD`.
    """
    real_code_count = 0
    covered_code_count = 0
    for column_index, column in enumerate(real.encoded_table.columns):
        rare_codes = np.flatnonzero(column.code_frequencies[: column.other_code] < RARE_FREQUENCY_THRESHOLD)
        if len(rare_codes) and not column.scaler:
            real_counts = np.bincount(real.encoded_table.codes[column_index], minlength=column.other_code)[rare_codes]
            other_counts = np.bincount(other.encoded_table.codes[column_index], minlength=column.other_code)[rare_codes]
            real_code_count += int(np.count_nonzero(real_counts))
            covered_code_count += int(np.count_nonzero(real_counts * other_counts))
    if not real_code_count:
        raise UndefinedMetricError(
            f"no category has a frequency below {RARE_FREQUENCY_THRESHOLD:.0%} and at least k patients"
        )
    return covered_code_count / real_code_count


def _count_codes_per_row(table: EncodedTable) -> np.ndarray:
    """Count the set flags and the non-missing code columns in each row."""
    presence_masks = []
    for column, codes in zip(table.columns, table.codes, strict=True):
        if column.type_name == "flag":
            presence_masks.append(codes == column.positive_code)
        elif column.type_name == "code":
            missing_code = column.code_by_label.get(None, column.code_by_label.get("?", -1))
            presence_masks.append(codes != missing_code)
    if not presence_masks:
        raise UndefinedMetricError("the table has no flag or code columns")
    return np.sum(presence_masks, axis=0)


def compute_mean_codes_per_row(real: Subsample, other: Subsample) -> float:
    """Return the mean number of codes per row of `other`. `real` is unused, but every metric receives it."""
    return float(_count_codes_per_row(other.encoded_table).mean())


def compute_code_count_distance(real: Subsample, other: Subsample) -> float:
    """Return the 1-Wasserstein distance between the codes per row of `real` and of `other`.

    Unlike the mean count, it detects independently shuffled columns.
    """
    real_counts = _count_codes_per_row(real.encoded_table)
    other_counts = _count_codes_per_row(other.encoded_table)
    return float(wasserstein_distance(real_counts, other_counts))
