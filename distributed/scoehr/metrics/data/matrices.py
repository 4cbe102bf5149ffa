"""Convert encoded tables to matrices: the paper's features, embeddings for distances, and features for trees."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import sparse

from scoehr.metrics.data.encoded_table import EncodedTable, MetricColumn

MAX_INDICATOR_COUNT = 2_000
"""The maximum number of one-hot features of non-binary columns. Correlations are quadratic in the feature count."""
MISMATCH_DISTANCE = 32
"""The Euclidean distance between record embeddings that differ in one label. Numeric ranks span twice this."""
DISTANCE_RATIO_OFFSET = MISMATCH_DISTANCE**2 / 16
"""Added to both terms of a ratio of squared distances, so that a record with an exact duplicate does not give 0 / 0."""

_MAX_TREE_CODE = 250
"""Larger codes are pooled, because scikit-learn's trees accept at most 255 categories."""
_MAX_SPARSE_FLAG_RATE = 0.015
_MIN_SPARSE_FLAG_COUNT = 64
"""Tables with fewer sparse flags are not bundled."""
_MAX_BUNDLE_RATE = 0.1
"""The maximum expected number of set flags per row in an average bundle."""
_MAX_BUNDLE_SIZE = 32
_DENSE_COLUMN_THRESHOLD = 0.03
"""Columns with a larger fraction of nonzero entries are multiplied as a dense matrix."""
_BATCH_ELEMENT_COUNT = 2**20
_MIN_BATCH_ROW_COUNT = 32


@dataclass(frozen=True)
class MatrixFeature:
    """A column of the paper's feature matrix: the indicator of `code`, or the scaled number if `code` is None."""

    column_index: int
    code: int | None

    def format_name(self, columns: Sequence[MetricColumn]) -> str:
        """Return the feature's display name, given the table's `columns`."""
        column = columns[self.column_index]
        if self.code is None or self.code == column.positive_code:
            return column.name
        return f"{column.name} = {column.get_label(self.code)}"


def list_matrix_features(columns: Sequence[MetricColumn]) -> list[MatrixFeature]:
    """List the features of `columns`: one per numeric column, one per binary column, and one per code of the rest."""
    frequencies = np.concatenate([[0.0], *(column.code_frequencies for column in columns if not column.is_binary)])
    frequency_cutoff = np.sort(frequencies)[-MAX_INDICATOR_COUNT - 1 :][0]
    features = []
    for column_index, column in enumerate(columns):
        if column.scaler:
            features.append(MatrixFeature(column_index, None))
        if not column.is_binary:
            first_label_code = 1 if column.scaler else 0
            features += [
                MatrixFeature(column_index, code)
                for code in range(first_label_code, len(column.code_frequencies))
                if column.code_frequencies[code] > frequency_cutoff
            ]
        elif not column.scaler or column.code_frequencies[0] < 1:
            features.append(MatrixFeature(column_index, _select_indicator_code(column)))
    return features


def _select_indicator_code(binary_column: MetricColumn) -> int:
    """Return a flag's true code if it occurs in the real rows, and otherwise the column's second code."""
    positive_code = binary_column.positive_code
    if positive_code is not None and binary_column.code_frequencies[positive_code]:
        return positive_code
    return min(1, binary_column.other_code)


_SparseColumns = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Consecutive columns of a sparse matrix: the nonzero values, their row indices, and their count in each column."""


def _to_sparse_column(values: np.ndarray) -> _SparseColumns:
    row_indices = np.flatnonzero(values)
    return values[row_indices], row_indices, np.array([len(row_indices)])


def _build_one_hot_columns(codes: np.ndarray, code_count: int, value: int) -> _SparseColumns:
    return np.full(len(codes), value), np.argsort(codes, kind="stable"), np.bincount(codes, minlength=code_count)


def _assemble_sparse_matrix(column_groups: Iterable[_SparseColumns], row_count: int) -> sparse.csr_array:
    value_arrays, index_arrays, count_arrays = zip(*column_groups, strict=True)
    values = np.concatenate(value_arrays, dtype=np.float32)
    row_indices = np.concatenate(index_arrays, dtype=np.int32)
    column_offsets = np.cumsum(np.concatenate([[0], *count_arrays]), dtype=np.int32)
    shape = (row_count, len(column_offsets) - 1)
    return sparse.csc_array((values, row_indices, column_offsets), shape=shape).tocsr()


def build_one_hot_matrix(codes: np.ndarray, code_count: int) -> sparse.csr_array:
    """One-hot encode `codes` as a matrix with one row per entry and `code_count` columns."""
    row_count = len(codes)
    return sparse.csr_array((np.ones(row_count, np.float32), codes, np.arange(row_count + 1)), (row_count, code_count))


def build_bin_indicator_matrix(table: EncodedTable) -> sparse.csr_array:
    """One-hot encode the histogram bins of every column of `table`, shape (row_count, total_bin_count)."""
    column_groups = (
        _build_one_hot_columns(bin_indices, column.bin_count, 1)
        for bin_indices, column in zip(table.compute_bin_indices(), table.columns, strict=True)
    )
    return _assemble_sparse_matrix(column_groups, len(table))


def build_feature_matrix(table: EncodedTable, features: Sequence[MatrixFeature] = ()) -> sparse.csr_array:
    """Build the paper's feature matrix, shape (row_count, feature_count).

    A missing number is imputed with the real median, and has an indicator feature of its own.

    Args:
        table: The rows to convert.
        features: The matrix's columns. By default, all that `list_matrix_features` returns.
    """

    def compute_values(feature: MatrixFeature) -> np.ndarray:
        scaler = table.columns[feature.column_index].scaler
        if feature.code is None and scaler:
            return np.nan_to_num(table.scaled_values[feature.column_index], nan=scaler.scaled_median)
        return table.codes[feature.column_index] == feature.code

    features = features or list_matrix_features(table.columns)
    return _assemble_sparse_matrix((_to_sparse_column(compute_values(feature)) for feature in features), len(table))


def build_record_embeddings(table: EncodedTable) -> sparse.csr_array:
    """Embed the rows of `table` for a Gower-style mixed-type distance, shape (row_count, embedding_size).

    Each differing label adds about `MISMATCH_DISTANCE`² to the squared Euclidean distance. Numbers are embedded by
    quantile rank, relative to the median. Every entry is a small integer, so float32 sums are exact and ties are the
    same on every machine.
    """
    one_hot_value = round(MISMATCH_DISTANCE / 2**0.5)

    def iterate_column_groups() -> Iterator[_SparseColumns]:
        for column_index, column in enumerate(table.columns):
            codes = table.codes[column_index]
            scaler = column.scaler
            if scaler:
                imputed_values = np.nan_to_num(table.scaled_values[column_index], nan=scaler.scaled_median)
                values_and_median = np.concatenate([imputed_values, [scaler.scaled_median]])
                quantile_ranks = np.interp(values_and_median, scaler.quantile_knots, scaler.quantile_ranks)
                integer_ranks = np.rint(2 * MISMATCH_DISTANCE * quantile_ranks)
                yield _to_sparse_column(integer_ranks[:-1] - integer_ranks[-1])
            if column.is_binary:
                yield _to_sparse_column(MISMATCH_DISTANCE * (codes > 0))
            else:
                yield _build_one_hot_columns(codes, len(column.code_frequencies), one_hot_value)

    return _assemble_sparse_matrix(iterate_column_groups(), len(table))


def _bundle_sparse_flags(columns: Sequence[MetricColumn]) -> list[list[int]]:
    """Group the indices of sparse flags into bundles in which a row rarely has two set, the most frequent first."""
    rate_by_index = {
        column_index: 1 - column.code_frequencies[0]
        for column_index, column in enumerate(columns)
        if column.is_binary and not column.scaler
    }
    sparse_indices = [column_index for column_index, rate in rate_by_index.items() if rate < _MAX_SPARSE_FLAG_RATE]
    if len(sparse_indices) < _MIN_SPARSE_FLAG_COUNT:
        return []
    sparse_indices.sort(key=lambda column_index: -rate_by_index[column_index])
    total_rate = sum(rate_by_index[column_index] for column_index in sparse_indices)
    bundle_count = max(math.ceil(total_rate / _MAX_BUNDLE_RATE), math.ceil(len(sparse_indices) / _MAX_BUNDLE_SIZE))
    return [sparse_indices[offset::bundle_count] for offset in range(bundle_count)]


def build_tree_feature_matrix(table: EncodedTable) -> tuple[np.ndarray, list[bool]]:
    """Build dense features of `table` for gradient-boosted trees.

    Training time grows with the feature count however sparse the features are. As in exclusive feature bundling, each
    bundle of sparse flags is therefore one feature: the rank of its rarest set flag.

    Returns:
        The matrix, shape (row_count, feature_count), with NaN for missing numbers, and whether each feature is
        categorical.
    """
    bundles = _bundle_sparse_flags(table.columns)
    feature_values = []
    for bundle in bundles:
        flag_ranks = np.arange(1, len(bundle) + 1)[:, None]
        feature_values.append(((table.codes[bundle] > 0) * flag_ranks).max(axis=0))
    is_categorical = [False] * len(bundles)
    bundled_indices = {column_index for bundle in bundles for column_index in bundle}
    for column_index, column in enumerate(table.columns):
        if column_index in bundled_indices:
            continue
        if column.scaler:
            feature_values.append(table.scaled_values[column_index])
            is_categorical.append(False)
        if not (column.scaler and column.is_binary):
            feature_values.append(np.minimum(table.codes[column_index], _MAX_TREE_CODE))
            is_categorical.append(not column.is_binary)
    return np.array(feature_values, np.float32).T, is_categorical


@dataclass(frozen=True)
class InnerProductIndex:
    """Brute-force inner products with reference rows: BLAS for dense columns, and sparse products for the rest."""

    dense_column_mask: np.ndarray
    dense_matrix: np.ndarray
    """Shape (dense_column_count, reference_count)."""
    sparse_matrix: sparse.csr_array
    """Shape (sparse_column_count, reference_count)."""

    @classmethod
    def from_matrix(cls, references: sparse.csr_array) -> Self:
        """Index `references`, shape (reference_count, column_count)."""
        reference_count, column_count = references.shape
        nonzero_counts = np.bincount(references.indices, minlength=column_count)
        is_dense = nonzero_counts > _DENSE_COLUMN_THRESHOLD * reference_count
        return cls(is_dense, references[:, is_dense].T.toarray(), references[:, ~is_dense].T.tocsr())

    def iterate_product_batches(self, queries: sparse.csr_array) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield each batch's slice of `queries` and its inner products, shape (batch_size, reference_count)."""
        dense_queries = queries[:, self.dense_column_mask].toarray()
        sparse_queries = queries[:, ~self.dense_column_mask]
        batch_size = max(_MIN_BATCH_ROW_COUNT, _BATCH_ELEMENT_COUNT // self.dense_matrix.shape[1])
        for start in range(0, len(dense_queries), batch_size):
            batch = slice(start, start + batch_size)
            products = dense_queries[batch] @ self.dense_matrix
            sparse_products = (sparse_queries[batch] @ self.sparse_matrix).tocoo()
            products[sparse_products.row, sparse_products.col] += sparse_products.data
            yield batch, products


@dataclass(frozen=True)
class SquaredDistanceIndex:
    """Squared Euclidean distances to reference records, as the single product [a, |a|², 1] · [-2b, 1, |b|²]."""

    inner_product_index: InnerProductIndex

    @classmethod
    def from_encoded_table(cls, references: EncodedTable) -> Self:
        """Index the record embeddings of `references`."""
        embeddings, squared_norms, ones = _build_augmented_embeddings(references)
        return cls(InnerProductIndex.from_matrix(sparse.hstack([-2 * embeddings, ones, squared_norms], "csr")))

    def iterate_distance_batches(self, queries: EncodedTable) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield each batch's slice of `queries` and its squared distances, shape (batch_size, reference_count)."""
        query_matrix = sparse.hstack(_build_augmented_embeddings(queries), "csr")
        return self.inner_product_index.iterate_product_batches(query_matrix)


def _build_augmented_embeddings(table: EncodedTable) -> list[sparse.csr_array]:
    embeddings = build_record_embeddings(table)
    squared_norms = (embeddings * embeddings).sum(axis=1)[:, None]
    return [embeddings, sparse.csr_array(squared_norms), sparse.csr_array(np.ones_like(squared_norms))]
