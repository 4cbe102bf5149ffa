"""The vocabulary of a code list: rare codes are suppressed, and the rest are grouped into a limited set of buckets."""

import re
from collections import defaultdict
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa

from scoehr.common.frozen_model import FrozenModel
from scoehr.common.parsed_column import Label, ParsedColumn
from scoehr.preprocessing.transforms.base import FitContext
from scoehr.privacy.disclosure_control import compute_label_replacements
from scoehr.privacy.frequency_table import FrequencyTable
from scoehr.schema.column_types import CategoryType, CodeType
from scoehr.schema.parsed_table import CodeEntries, compute_within_group_indices

MIN_ROWS_PER_BUCKET = 10
_BUCKET_THRESHOLD_GROWTH_FACTOR = 1.15
_MEDICAL_CODE_PATTERN = r"[A-Z]?\d"
_MIN_MEDICAL_CODE_FRACTION = 0.9


class CodeBucket(FrozenModel):
    """One token or flag of the model: a frequent code, or the rarer codes of a group. Each code has k patients."""

    name: str
    codes: list[str]
    code_frequencies: list[float]
    mean_extra_code_count: float
    """The mean number of additional codes from this bucket in a row that has at least one."""
    relative_position: float
    """The mean position of the bucket's codes in a list, from 0 to 1."""


class CodeVocabulary(FrozenModel):
    """The buckets of either the principal or the secondary codes of a list."""

    buckets: list[CodeBucket]
    """In descending order of frequency."""
    suppression_label: Label
    """The label that replaces a rare code whose parent is rare too."""
    modified_fraction: float
    """The fraction of code occurrences that rare value suppression replaced."""

    @classmethod
    def from_code_entries(
        cls,
        entries: CodeEntries,
        entry_mask: np.ndarray,
        context: FitContext,
        dtype: pa.DataType,
        max_bucket_count: int,
    ) -> Self:
        """Suppress rare codes and group the others into buckets.

        Args:
            entries: All code occurrences of the list.
            entry_mask: Selects the occurrences to fit on, shape (entry_count,).
            context: The real rows.
            dtype: The Arrow type of the list's columns, which the suppression label must fit.
            max_bucket_count: The maximum number of buckets.
        """
        row_indices = entries.row_indices[entry_mask]
        if not len(row_indices):
            return cls(buckets=[], suppression_label=None, modified_fraction=0)
        code_type = _infer_code_type(entries.vocabulary)
        original = ParsedColumn(np.empty(0), tuple(entries.vocabulary), entries.code_indices[entry_mask])
        # Even without a patient key, a row counts as one patient, however often it repeats a code.
        patient_ids = row_indices if context.patient_ids is None else context.patient_ids[row_indices]
        frequencies = FrequencyTable.from_column(original, patient_ids, context.privacy_config.k)
        replacements = compute_label_replacements(frequencies, code_type, dtype, context.privacy_config)
        protected_labels = [replacements.get(code, code) for code in original.distinct_labels]
        protected = ParsedColumn.from_labels(protected_labels, original.value_indices)  # type: ignore[arg-type]
        is_replaced = np.array([code in replacements for code in original.distinct_labels])
        return cls(
            buckets=_build_buckets(protected, row_indices, code_type, max_bucket_count),
            suppression_label=code_type.select_rare_label(frequencies.labels, dtype),
            modified_fraction=is_replaced[original.value_indices].mean(),
        )

    def get_bucket_indices(self, codes: list[str]) -> np.ndarray:
        """Return the bucket of each of `codes`, in agreement with rare value suppression.

        A code that is in no bucket gets its parent's bucket, or else the suppression label's, or else the most
        frequent one.
        """
        index_by_code: dict[Label, int] = {
            code: index for index, bucket in enumerate(self.buckets) for code in bucket.codes
        }
        default_index = index_by_code.get(self.suppression_label, 0)
        parent_codes = _infer_code_type(codes).get_parent_labels(codes)
        bucket_indices = [
            index_by_code.get(code, index_by_code.get(parent_code, default_index))
            for code, parent_code in zip(codes, parent_codes, strict=True)
        ]
        return np.array(bucket_indices, np.int64)

    @cached_property
    def codes(self) -> list[str]:
        """The codes of all buckets, in bucket order."""
        return [code for bucket in self.buckets for code in bucket.codes]

    @cached_property
    def _cumulative_frequencies(self) -> np.ndarray:
        """The concatenated CDFs of the buckets, offset so that the codes of bucket i partition [i, i + 1]."""
        edges = [
            index + edge
            for index, bucket in enumerate(self.buckets)
            for edge in [*np.cumsum(bucket.code_frequencies)[:-1], 1]
        ]
        return np.array(edges)

    def sample_code_indices(self, bucket_indices: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Sample an index into `codes` for each of `bucket_indices`, by inverse transform sampling with `rng`."""
        uniform_samples = rng.uniform(0, 1 - 1e-9, len(bucket_indices))
        return np.searchsorted(self._cumulative_frequencies, bucket_indices + uniform_samples, "right")


def _infer_code_type(codes: list[str]) -> CategoryType:
    """Return `CodeType` for medical codes, which have parents, and `CategoryType` for others, such as drug names."""
    medical_code_count = sum(bool(re.match(_MEDICAL_CODE_PATTERN, code)) for code in codes)
    return CodeType() if medical_code_count >= _MIN_MEDICAL_CODE_FRACTION * len(codes) else CategoryType()


def _build_buckets(
    occurrences: ParsedColumn, row_indices: np.ndarray, code_type: CategoryType, max_bucket_count: int
) -> list[CodeBucket]:
    """Return the buckets with their statistics, given the code and the row index of each occurrence."""
    codes = occurrences.distinct_labels
    occurrence_counts = np.bincount(occurrences.value_indices, minlength=len(codes))
    count_by_code = {code: int(count) for code, count in zip(codes, occurrence_counts, strict=True) if code and count}
    groups = sorted(
        _group_codes_into_buckets(count_by_code, code_type, max_bucket_count).items(),
        key=lambda group: (-sum(count_by_code[code] for code in group[1]), group),
    )
    index_by_code: dict[Label, int] = {code: index for index, (_, members) in enumerate(groups) for code in members}
    # The extra last index collects the codes that suppression replaced with a missing value.
    index_count = len(groups) + 1
    bucket_indices = np.array([index_by_code.get(code, len(groups)) for code in codes])[occurrences.value_indices]
    bucket_totals = np.bincount(bucket_indices, minlength=index_count)
    row_counts = np.bincount(np.unique(row_indices * index_count + bucket_indices) % index_count)
    relative_positions = (compute_within_group_indices(row_indices) + 0.5) / np.bincount(row_indices)[row_indices]
    position_sums = np.bincount(bucket_indices, relative_positions)
    return [
        CodeBucket(
            name=name,
            codes=members,
            code_frequencies=[count_by_code[code] / bucket_totals[index] for code in members],
            mean_extra_code_count=round(bucket_totals[index] / row_counts[index] - 1, 3) if len(members) > 1 else 0,
            relative_position=round(position_sums[index] / bucket_totals[index], 2),
        )
        for index, (name, members) in enumerate(groups)
    ]


def _group_codes_into_buckets(
    count_by_code: dict[str, int], code_type: CategoryType, max_bucket_count: int
) -> dict[str, list[str]]:
    """Return the codes of at most `max_bucket_count` buckets, by bucket name.

    A code that is too rare for its own bucket is grouped by its parent, and then by ever shorter prefixes of the
    parent. The minimum bucket size is increased until there are few enough buckets.
    """
    parent_by_code = dict(zip(count_by_code, map(str, code_type.get_parent_labels(list(count_by_code))), strict=True))
    min_count = float(MIN_ROWS_PER_BUCKET)
    while True:
        buckets = {code: [code] for code, count in count_by_code.items() if count >= min_count}
        unassigned_codes = [code for code in count_by_code if code not in buckets]
        for prefix_length in (None, 2, 1, 0):
            wildcard = "*" if prefix_length is None else "**"
            candidates = defaultdict(list)
            for code in unassigned_codes:
                candidates[parent_by_code[code][:prefix_length] + wildcard].append(code)
            unassigned_codes = []
            for name, codes in candidates.items():
                if prefix_length == 0 or sum(count_by_code[code] for code in codes) >= min_count:
                    buckets[name] = sorted(buckets.get(name, []) + codes)
                else:
                    unassigned_codes += codes
        if len(buckets) <= max_bucket_count:
            return buckets
        min_count *= _BUCKET_THRESHOLD_GROWTH_FACTOR
