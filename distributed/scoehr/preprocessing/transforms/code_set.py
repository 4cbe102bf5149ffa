"""Encode a long list of codes as one categorical feature for the principal code and multi-hot flags for the rest."""

from functools import cached_property
from typing import ClassVar, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scoehr.common.missing_values import is_blank_label
from scoehr.common.parsed_column import UNKNOWN_LABEL, Label, ParsedColumn, ParsedColumns, factorize_column
from scoehr.preprocessing.transforms.base import ColumnTransform, FitContext, format_feature_name
from scoehr.preprocessing.transforms.code_vocabulary import CodeVocabulary
from scoehr.privacy.frequency_table import FrequencyTable
from scoehr.schema.column_types import CategoryType, CodeListType, ModeledType
from scoehr.schema.constraints import CodeListConstraint, ParsedTable
from scoehr.schema.parsed_table import CodeEntries, compute_within_group_indices

MAX_PRINCIPAL_CARDINALITY = 600
POSITION_NOISE_STD = 0.25
"""The standard deviation of a code's position around its mean, as a fraction of the list's length."""
_MIN_SORTED_PAIR_COUNT = 20
_MIN_SORTED_PAIR_FRACTION = 0.99
_FLAG_LABELS = ("no", "yes", UNKNOWN_LABEL)


class CodeSetTransform(ColumnTransform):
    """Encodes a code list as a set. Reconstructed lists are left-aligned and have no duplicate codes."""

    step: Literal["code_set"] = "code_set"
    columns: list[str]
    principal_vocabulary: CodeVocabulary
    secondary_vocabulary: CodeVocabulary
    sorted_start_index: int | None
    """The index from which the real lists are sorted, or None. If 0, the lists have no principal code."""
    max_list_length: int
    """The length of the k-th longest real list."""
    missing_label: Label
    """The label of an unused column or an empty list."""

    requires_clip_bounds: ClassVar[bool] = False
    encodes_code_set: ClassVar[bool] = True

    @classmethod
    def from_constraint(cls, constraint: CodeListConstraint, context: FitContext, max_flag_count: int) -> Self:
        """Fit the transform.

        Args:
            constraint: Names the columns of the list.
            context: The real rows.
            max_flag_count: The maximum number of flag features for secondary codes.
        """
        entries = context.table.get_code_entries(constraint.columns)
        dtype = context.arrow_schema.field(constraint.columns[0]).type
        list_positions = compute_within_group_indices(entries.row_indices)
        sorted_start_index = _find_sorted_start_index(entries, list_positions)
        is_principal = (list_positions == 0) & (sorted_start_index != 0)
        return cls(
            columns=constraint.columns,
            principal_vocabulary=CodeVocabulary.from_code_entries(
                entries, is_principal, context, dtype, MAX_PRINCIPAL_CARDINALITY
            ),
            secondary_vocabulary=CodeVocabulary.from_code_entries(
                entries, ~is_principal, context, dtype, max_flag_count
            ),
            sorted_start_index=sorted_start_index,
            max_list_length=_compute_max_list_length(entries, context),
            missing_label=_select_missing_label(context.table.columns[constraint.columns[-1]], context),
        )

    @property
    def source_columns(self) -> list[str]:
        return self.columns

    @property
    def _principal_feature_name(self) -> str:
        return format_feature_name(self.columns[0], "principal")

    @cached_property
    def _flag_feature_names(self) -> list[str]:
        buckets = self.secondary_vocabulary.buckets
        return [format_feature_name(self.columns[0], f"has {bucket.name}") for bucket in buckets]

    @property
    def features_apply_to_all_rows(self) -> bool:
        return True

    def get_output_values(self, column_name: str) -> list[Label | float]:
        return [*self.principal_vocabulary.codes, *self.secondary_vocabulary.codes, self.missing_label]

    def find_code_labels(self, codes: frozenset[Label]) -> dict[str, frozenset[Label]]:
        labels_by_feature: dict[str, frozenset[Label]] = {
            name: frozenset({"yes"})
            for name, bucket in zip(self._flag_feature_names, self.secondary_vocabulary.buckets, strict=True)
            if codes.intersection(bucket.codes)
        }
        labels_by_feature[self._principal_feature_name] = frozenset(
            bucket.name for bucket in self.principal_vocabulary.buckets if codes.intersection(bucket.codes)
        )
        return labels_by_feature

    def fill_implied_values(self, columns: ParsedColumns) -> ParsedColumns:
        """Mark the unobserved positions of a multi-column list in `columns` as missing, in rows with a secondary code.

        Only the principal code has its own feature, so a longer list is treated as complete.
        """
        if len(self.columns) <= 1:
            return {}
        is_complete = np.any([~columns[name].has_label(UNKNOWN_LABEL) for name in self.columns[1:]], axis=0)
        return {
            name: columns[name].replace_rows(is_complete & columns[name].has_label(UNKNOWN_LABEL), self.missing_label)
            for name in self.columns
        }

    def get_modified_fractions(self) -> dict[str, float]:
        principal_fraction = self.principal_vocabulary.modified_fraction
        secondary_fraction = self.secondary_vocabulary.modified_fraction
        if len(self.columns) == 1:
            return {self.columns[0]: max(principal_fraction, secondary_fraction)}
        return dict.fromkeys(self.columns, secondary_fraction) | {self.columns[0]: principal_fraction}

    def get_feature_types(self, column_types: dict[str, ModeledType]) -> dict[str, ModeledType]:
        return dict.fromkeys([self._principal_feature_name, *self._flag_feature_names], CategoryType())

    def transform_columns(self, table: ParsedTable) -> ParsedColumns:
        entries = table.get_code_entries(self.columns)
        is_unknown = np.array([table.columns[name].has_label(UNKNOWN_LABEL) for name in self.columns])
        is_principal = (
            (compute_within_group_indices(entries.row_indices) == 0)
            & (self.sorted_start_index != 0)
            & ~is_unknown[0][entries.row_indices]
        )

        principal_buckets = self.principal_vocabulary.buckets
        principal_labels = (*(bucket.name for bucket in principal_buckets), None, UNKNOWN_LABEL)
        label_indices = len(principal_buckets) + is_unknown[0]
        if principal_buckets:
            bucket_indices = self.principal_vocabulary.get_bucket_indices(entries.vocabulary)
            label_indices[entries.row_indices[is_principal]] = bucket_indices[entries.code_indices[is_principal]]
        features = {self._principal_feature_name: ParsedColumn(np.empty(0), principal_labels, label_indices)}

        # In a row with an unknown cell, the absence of a code is unknown too.
        unset_flags = _FLAG_LABELS.index(UNKNOWN_LABEL) * is_unknown.any(0).astype(np.uint8)
        flags = np.tile(unset_flags, (len(self.secondary_vocabulary.buckets), 1))
        if len(flags):
            bucket_indices = self.secondary_vocabulary.get_bucket_indices(entries.vocabulary)
            flag_indices = bucket_indices[entries.code_indices[~is_principal]]
            flags[flag_indices, entries.row_indices[~is_principal]] = _FLAG_LABELS.index("yes")
        for name, flag in zip(self._flag_feature_names, flags, strict=True):
            features[name] = ParsedColumn(np.empty(0), _FLAG_LABELS, flag)
        return features

    def inverse_transform_columns(
        self, features: ParsedColumns, table: ParsedTable, rng: np.random.Generator
    ) -> ParsedColumns:
        codes, row_indices, code_indices = self._sample_code_entries(features, rng)
        list_positions = compute_within_group_indices(row_indices)
        is_within_limit = list_positions < self.max_list_length
        row_indices = row_indices[is_within_limit]
        code_indices = code_indices[is_within_limit]
        row_count = len(features[self._principal_feature_name])

        column_type = table.column_types[self.columns[0]]
        if isinstance(column_type, CodeListType):
            list_offsets = np.searchsorted(row_indices, np.arange(row_count + 1)).astype(np.int32)
            code_lists = pa.ListArray.from_arrays(list_offsets, pa.array(codes, pa.string()).take(code_indices))
            joined_lists = pa.chunked_array([pc.binary_join(code_lists, column_type.separator)])
            distinct_lists, value_indices = factorize_column(joined_lists)
            labels = [text or self.missing_label for text in distinct_lists.to_pylist()]
            return {self.columns[0]: ParsedColumn.from_labels(labels, value_indices)}

        all_labels = np.array([*codes, self.missing_label], object)
        label_matrix = np.full((len(self.columns), row_count), len(codes))
        label_matrix[list_positions[is_within_limit], row_indices] = code_indices
        columns = {}
        for name, label_indices in zip(self.columns, label_matrix, strict=True):
            used_indices, value_indices = np.unique(label_indices, return_inverse=True)
            columns[name] = ParsedColumn(np.empty(0), tuple(all_labels[used_indices]), value_indices)
        return columns

    @cached_property
    def _merged_vocabulary(self) -> tuple[list[str], np.ndarray]:
        """The sorted union of both vocabularies, and the index in it of each principal and then secondary code."""
        all_codes = np.array(self.principal_vocabulary.codes + self.secondary_vocabulary.codes, str)
        codes, merged_indices = np.unique(all_codes, return_inverse=True)
        return codes.tolist(), merged_indices

    def _sample_code_entries(
        self, features: ParsedColumns, rng: np.random.Generator
    ) -> tuple[list[str], np.ndarray, np.ndarray]:
        """Return the merged vocabulary, and the row index and code index of each list entry, in output order."""
        codes, merged_indices = self._merged_vocabulary
        principal = features[self._principal_feature_name]
        index_by_name: dict[Label, int] = {
            bucket.name: index for index, bucket in enumerate(self.principal_vocabulary.buckets)
        }
        bucket_index_by_label = np.array([index_by_name.get(label, -1) for label in principal.distinct_labels])
        principal_bucket_indices = bucket_index_by_label[principal.value_indices]
        has_principal = principal_bucket_indices >= 0
        principal_rows = np.flatnonzero(has_principal)

        buckets = self.secondary_vocabulary.buckets
        flags = np.array([features[name].has_label("yes") for name in self._flag_feature_names], bool)
        flags = flags.reshape(len(buckets), len(principal))
        bucket_indices, secondary_rows = np.nonzero(flags & has_principal if index_by_name else flags)
        mean_extra_counts = np.array([bucket.mean_extra_code_count for bucket in buckets])
        code_counts = 1 + rng.poisson(mean_extra_counts[bucket_indices])
        bucket_indices = np.repeat(bucket_indices, code_counts)
        secondary_rows = np.repeat(secondary_rows, code_counts)
        secondary_codes = merged_indices[
            len(self.principal_vocabulary.codes) + self.secondary_vocabulary.sample_code_indices(bucket_indices, rng)
        ]
        if self.sorted_start_index is None:
            mean_positions = np.array([bucket.relative_position for bucket in buckets])
            secondary_sort_keys: np.ndarray = rng.normal(mean_positions[bucket_indices], POSITION_NOISE_STD)
        else:
            secondary_sort_keys = secondary_codes
        principal_codes = merged_indices[
            self.principal_vocabulary.sample_code_indices(principal_bucket_indices[principal_rows], rng)
        ]

        row_indices = np.concatenate([principal_rows, secondary_rows])
        code_indices = np.concatenate([principal_codes, secondary_codes])
        sort_keys = np.concatenate([np.full(len(principal_rows), -np.inf), secondary_sort_keys])
        unique_entries = np.unique(row_indices * len(codes) + code_indices, return_index=True)[1]
        order = unique_entries[np.lexsort([sort_keys[unique_entries], row_indices[unique_entries]])]
        return codes, row_indices[order], code_indices[order]


def _find_sorted_start_index(entries: CodeEntries, list_positions: np.ndarray) -> int | None:
    """Return 0 if the lists are sorted, 1 if they are sorted after the principal code, and otherwise None."""
    alphabetical_ranks = np.argsort(np.argsort(entries.vocabulary))[entries.code_indices]
    is_ascending = np.diff(alphabetical_ranks, prepend=0) >= 0
    for start_index in (0, 1):
        is_pair_sorted = is_ascending[list_positions > start_index]
        if len(is_pair_sorted) >= _MIN_SORTED_PAIR_COUNT and is_pair_sorted.mean() > _MIN_SORTED_PAIR_FRACTION:
            return start_index
    return None


def _compute_max_list_length(entries: CodeEntries, context: FitContext) -> int:
    """Return the greatest list length that `context.min_patient_count` distinct patients reach."""
    list_lengths = np.bincount(entries.row_indices, minlength=len(context.table))
    negated_lengths = FrequencyTable.from_column(
        ParsedColumn.from_numbers(-list_lengths.astype(float)), context.patient_ids, context.min_patient_count
    )
    groups = negated_lengths.partition_values(np.arange(len(negated_lengths.numbers)), context.min_patient_count)
    return int(-negated_lengths.numbers[groups[0][-1]])


def _select_missing_label(column: ParsedColumn, context: FitContext) -> Label:
    """Return the most frequent blank label of `column` that has minimum support, or None."""
    blank_labels = [
        label
        for label in column.distinct_labels
        if is_blank_label(label) and context.has_minimum_support(column.has_label(label))
    ]
    return max(blank_labels, key=lambda label: column.has_label(label).sum(), default=None)
